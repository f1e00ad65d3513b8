"""`mori.shmem`, which names the blocks of the symmetric heap by their addresses."""

import ctypes
import sys

import pytest

from moeway.mori import shmem
from support import pes


def test_the_heap_by_address(monkeypatch):
    monkeypatch.setenv("MORI_SHMEM_HEAP_SIZE", "4M")
    unique_id = shmem.shmem_get_unique_id()

    def body(rank):
        assert shmem.shmem_init_attr(shmem.MORI_SHMEM_INIT_WITH_UNIQUEID, rank, 2, unique_id) == 0
        assert (shmem.shmem_mype(), shmem.shmem_npes(), shmem.shmem_num_qp_per_pe()) == (rank, 2, 1)
        plain, flagged = shmem.shmem_malloc(100), shmem.shmem_ext_malloc_with_flags(8, 3)
        aligned = shmem.shmem_malloc_align(1 << 16, 8)
        assert aligned % (1 << 16) == 0 and len({plain, flagged, aligned}) == 3
        assert shmem.shmem_buffer_register(plain, 100) == shmem.shmem_buffer_deregister(plain, 100)
        assert shmem.shmem_ptr_p2p(plain + 96, rank, rank) == plain + 96

        there = shmem.shmem_ptr_p2p(plain + 96, rank, 1 - rank)
        ctypes.c_int32.from_address(there).value = 7 + rank
        shmem.shmem_barrier_on_stream()
        assert ctypes.c_int32.from_address(plain + 96).value == 8 - rank
        shmem.shmem_barrier_all()

        shmem.shmem_free(flagged)
        shmem.shmem_free(0)
        cases = [
            (ValueError, "not in a block", lambda: shmem.shmem_free(flagged)),
            (ValueError, "4 bytes into a block", lambda: shmem.shmem_free(plain + 4)),
            (ValueError, "not in a block", lambda: shmem.shmem_ptr_p2p(plain + 100, rank, 0)),
            (ValueError, "no PE 2", lambda: shmem.shmem_ptr_p2p(plain, rank, 2)),
            (ValueError, "my_pe is", lambda: shmem.shmem_ptr_p2p(plain, 1 - rank, 0)),
            (MemoryError, "heap of 4194304 bytes", lambda: shmem.shmem_malloc(5 << 20)),
            (ValueError, "not on a GPU", lambda: shmem.shmem_module_init(0)),
        ]
        for kind, message, call in cases:
            with pytest.raises(kind, match=message):
                call()
        assert shmem.shmem_finalize() == 0

    pes.on_threads(body, 2)


def test_bad_settings_are_named(monkeypatch):
    with pytest.raises(ValueError, match="flags must be"):
        shmem.shmem_init_attr(0, 0, 1, b"")
    monkeypatch.setenv("MORI_SHMEM_HEAP_SIZE", "big")
    with pytest.raises(ValueError, match="MORI_SHMEM_HEAP_SIZE must be a size"):
        shmem.shmem_init_attr(shmem.MORI_SHMEM_INIT_WITH_UNIQUEID, 0, 1, b"")
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    with pytest.raises(ImportError, match="pip install mpi4py"):
        shmem.shmem_mpi_init()
