"""mori's symmetric heap. Pointers are plain integers, and a call with nothing to return gives 0."""

import os
from typing import Any

import numpy as np

from moeway import shmem
from moeway._jax import effects
from moeway._settings import parse_size
from moeway.shmem import _session

MORI_SHMEM_INIT_WITH_MPI_COMM = 0
MORI_SHMEM_INIT_WITH_UNIQUEID = 1


def shmem_get_unique_id() -> bytes:
    """The id that all ranks pass to `shmem_init_attr`; see `moeway.shmem.get_unique_id`."""
    return shmem.get_unique_id()


def shmem_init_attr(flags: int, rank: int, nranks: int, unique_id: bytes) -> int:
    """Connects the ranks that hold `unique_id`, on HIP's current GPU if there are GPUs.

    `MORI_SHMEM_HEAP_SIZE` sets the heap's size.
    """
    if flags != MORI_SHMEM_INIT_WITH_UNIQUEID:
        raise ValueError(f"flags must be MORI_SHMEM_INIT_WITH_UNIQUEID, not {flags!r}")
    shmem.init(unique_id, pe=rank, n_pes=nranks, heap_size=_heap_size(), device="current")
    return 0


def shmem_mpi_init() -> int:
    """Connects the ranks of `MPI_COMM_WORLD`. It needs mpi4py."""
    try:
        from mpi4py import MPI  # type: ignore[import-not-found, unused-ignore]
    except ImportError as error:
        raise ImportError("shmem_mpi_init needs mpi4py. Run: pip install mpi4py") from error
    world = MPI.COMM_WORLD
    unique_id = world.bcast(shmem.get_unique_id() if world.rank == 0 else None)
    return shmem_init_attr(MORI_SHMEM_INIT_WITH_UNIQUEID, world.rank, world.size, unique_id)


def shmem_finalize() -> int:
    """Waits for all ranks, and frees the heap."""
    shmem.finalize()
    return 0


def shmem_module_init(hip_module: int) -> int:
    """Lets the kernels of a loaded HIP module reach the heap."""
    shmem.module_init(hip_module)
    return 0


def shmem_mype() -> int:
    """The number of this rank."""
    return shmem.my_pe()


def shmem_npes() -> int:
    """The number of ranks."""
    return shmem.n_pes()


def shmem_num_qp_per_pe() -> int:
    """The number of connections to each other rank, which is always 1."""
    _session.current()
    return 1


def shmem_ptr_p2p(ptr: int, my_pe: int, dest_pe: int) -> int:
    """The address of rank `dest_pe`'s copy of what is at `ptr`, or 0 if it is on another host."""
    if my_pe != shmem.my_pe():
        raise ValueError(f"my_pe is {my_pe}, but this is rank {shmem.my_pe()}")
    array, distance = _array_at(ptr)
    start = shmem.ptr(array, dest_pe)
    return start and start + distance


def shmem_barrier_all() -> None:
    """Waits until all ranks are here, and their earlier writes have arrived."""
    shmem.barrier_all()


def shmem_barrier_on_stream(stream: Any = None) -> None:
    """Queues a barrier on a GPU stream. On the CPU it is the same as `shmem_barrier_all`."""
    shmem.barrier_on_stream(stream)


def shmem_malloc(size: int) -> int:
    """Allocates `size` bytes of zeros on every rank, and returns their address on this one."""
    return shmem.ptr(shmem.malloc(size))


def shmem_malloc_align(alignment: int, size: int) -> int:
    """Like `shmem_malloc`, at a multiple of `alignment`."""
    return shmem.ptr(shmem.malloc(size, alignment=alignment))


def shmem_ext_malloc_with_flags(size: int, flags: int) -> int:
    """The same as `shmem_malloc`: the whole heap is one kind of memory."""
    return shmem_malloc(size)


def shmem_free(ptr: int) -> None:
    """Frees a block on every rank. 0 is ignored."""
    if ptr:
        array, distance = _array_at(ptr)
        if distance:
            raise ValueError(f"{ptr:#x} is {distance} bytes into a block, not its start")
        shmem.free(array)


def shmem_buffer_register(ptr: int, size: int) -> int:
    """Does nothing: any buffer can be the source of a put."""
    _session.current()
    return 0


def shmem_buffer_deregister(ptr: int, size: int) -> int:
    """Does nothing, like `shmem_buffer_register`."""
    return shmem_buffer_register(ptr, size)


def _array_at(ptr: int) -> tuple[shmem.SymmetricArray, int]:
    effects.finish()
    found = _session.current().array_at(ptr) if 0 <= ptr < 1 << 64 else None
    if found is None:
        raise ValueError(f"{ptr:#x} is not in a block of this rank's heap; was it freed?")
    handle, distance = found
    return shmem.SymmetricArray(np.array(handle, np.uint32), (), np.dtype(np.uint8)), distance


def _heap_size() -> int | None:
    text = os.environ.get("MORI_SHMEM_HEAP_SIZE")
    return parse_size("MORI_SHMEM_HEAP_SIZE", text) if text else None
