"""Starting and ending a PE, and finding the PE that the calling thread acts as."""

import operator
import threading
import weakref

from moeway import _native
from moeway._jax import effects, private
from moeway._settings import parse_size
from moeway.shmem import _bootstrap, _gpu

#: The PEs of this process, by the thread that made each.
_pes: dict[threading.Thread, _native.ShmemPe] = {}
#: The threads that have called `init`.
_former: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


def init(
    unique_id: bytes | None = None,
    *,
    pe: int | None = None,
    n_pes: int | None = None,
    heap_size: int | str | None = None,
    name: str = "default",
    device: _gpu.Device = None,
) -> None:
    """Makes the calling thread a PE, and waits for the others.

    With no arguments, each process of a `jax.distributed` job is one PE. If a process has one PE,
    all its threads act as that one.

    Args:
        unique_id: An id from `get_unique_id`, the same for all PEs. On one host it lets them find
            each other without `jax.distributed`.
        pe: This PE's number; by default the process's index.
        n_pes: The number of PEs; by default the number of processes.
        heap_size: The room for arrays on each PE; by default what `moeway.configure` says, or 16G.
            Only the pages that are touched take memory. On a GPU the default is 2G, and all of it
            is allocated at once.
        name: Without a unique id, the PEs of a job that pass the same name are connected.
        device: Where the arrays are: a JAX device, HIP's number for a GPU, `"current"` for HIP's
            current one, or `"cpu"`. By default, on JAX's default device if that is an AMD GPU.
    """
    if threading.current_thread() in _pes:
        raise RuntimeError("this thread is a PE already; call shmem.finalize() first")
    if pe is None or n_pes is None:
        place = private.distributed_place()
        if place is None or pe is not None or n_pes is not None:
            raise ValueError(
                "shmem.init needs both pe and n_pes, or neither after jax.distributed.initialize"
            )
        pe, n_pes = place
    pe, n_pes = operator.index(pe), operator.index(n_pes)
    if not 0 <= pe < n_pes <= _native.MAX_DEVICES:
        limits = f"0 <= pe < n_pes <= {_native.MAX_DEVICES}"
        raise ValueError(f"shmem.init needs {limits}, not pe={pe} and n_pes={n_pes}")
    size = None if heap_size is None else parse_size("heap_size", heap_size)
    gpu = _gpu.choose(device)
    if unique_id is None:
        meeting = _bootstrap.by_name(name, pe, n_pes)
    else:
        meeting = _bootstrap.by_unique_id(unique_id)
    with meeting as directory:
        joined = _native.ShmemPe(pe, n_pes, size, directory, gpu)
    _pes[threading.current_thread()] = joined
    _former.add(threading.current_thread())


def finalize() -> None:
    """Waits for all PEs, and frees this one's arrays. `init` can then be called again.

    It does nothing if this thread is not a PE. If a call that all PEs make, such as a barrier, has
    failed earlier, it does not wait.
    """
    if thread := _owner():
        effects.finish()
        _pes.pop(thread).finalize()


def is_initialized() -> bool:
    """Whether the calling thread is a PE."""
    return _owner() is not None


def my_pe() -> int:
    """This PE's number."""
    return current().my_pe


def n_pes() -> int:
    """The number of PEs."""
    return current().n_pes


def module_init(module: object) -> None:
    """Lets the kernels of a loaded HIP module use the device library, with the current timeout.

    `module` is the `hipModule_t`, loaded on this PE's GPU. Call it before the first launch, and
    again after another `init`.
    """
    current().module_init(_gpu.as_handle("module", module))


def barrier_on_stream(stream: object = None) -> None:
    """Queues a barrier between all PEs on a `hipStream_t`, by default the GPU's null stream.

    If the arrays are in host memory there is no stream, and it is the same as `barrier_all`.
    """
    effects.finish()
    current().barrier_on_stream(_gpu.as_handle("stream", stream))


def current() -> _native.ShmemPe:
    """The PE that the calling thread acts as."""
    if thread := _owner():
        return _pes[thread]
    raise RuntimeError("this thread is not a PE; call shmem.init first")


def _owner() -> threading.Thread | None:
    thread, threads = threading.current_thread(), list(_pes)
    if thread in threads:
        return thread
    # Other threads act as the process's only PE. But a thread that has been a PE itself must not:
    # the one that is left may just be slower to finalize.
    if len(threads) == 1 and thread not in _former:
        return threads[0]
    return None
