"""Symmetric memory: arrays that every PE allocates, and that any PE can read and write.

A PE (processing element) is a process or a thread. The names and meanings are OpenSHMEM's. Here
each PE writes a message into the next one's inbox, sets a flag there, and waits for its own flag:

    shmem.init()
    inbox, flag = shmem.malloc(4, np.float32), shmem.malloc(1, np.int64)
    right = (shmem.my_pe() + 1) % shmem.n_pes()

    inbox, flag = shmem.put_signal(inbox, message, flag, 1, right)
    flag, inbox = shmem.wait_until(flag, "==", 1, inbox)
    inbox, received = shmem.get(inbox, shmem.my_pe())
    shmem.finalize()

`put_signal`, `wait_until` and `get` work both in plain Python and inside `jax.jit`. An operation
returns the symmetric arrays that you passed, followed by any values that it read. Inside `jit` the
operations run in the order written, also through loops and inner functions.
"""

from moeway.shmem._array import SymmetricArray
from moeway.shmem._atomics import (
    atomic_add,
    atomic_compare_swap,
    atomic_fetch,
    atomic_fetch_add,
    atomic_fetch_and,
    atomic_fetch_or,
    atomic_fetch_xor,
    atomic_set,
    atomic_swap,
)
from moeway.shmem._bootstrap import get_unique_id
from moeway.shmem._memory import free, malloc, ptr, view
from moeway.shmem._operations import barrier_all, fence, get, put, put_signal, quiet, wait_until
from moeway.shmem._session import (
    barrier_on_stream,
    finalize,
    init,
    is_initialized,
    module_init,
    my_pe,
    n_pes,
)

__all__ = [
    "SymmetricArray",
    "atomic_add",
    "atomic_compare_swap",
    "atomic_fetch",
    "atomic_fetch_add",
    "atomic_fetch_and",
    "atomic_fetch_or",
    "atomic_fetch_xor",
    "atomic_set",
    "atomic_swap",
    "barrier_all",
    "barrier_on_stream",
    "fence",
    "finalize",
    "free",
    "get",
    "get_unique_id",
    "init",
    "is_initialized",
    "malloc",
    "module_init",
    "my_pe",
    "n_pes",
    "ptr",
    "put",
    "put_signal",
    "quiet",
    "view",
    "wait_until",
]
