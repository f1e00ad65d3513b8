"""`mori.shmem`, which names the blocks of the symmetric heap by their addresses."""

import ctypes
import functools
import sys

import pytest

from moeway.mori import shmem
from support import pes


@pytest.fixture
def run(monkeypatch):
    """Calls `body(rank)` on two ranks, each with a heap of 4 MiB."""
    monkeypatch.setenv("MORI_SHMEM_HEAP_SIZE", "4M")
    unique_id = shmem.shmem_get_unique_id()

    def as_rank(body, rank):
        assert shmem.shmem_init_attr(shmem.MORI_SHMEM_INIT_WITH_UNIQUEID, rank, 2, unique_id) == 0
        body(rank)
        assert shmem.shmem_finalize() == 0

    return lambda body: pes.on_threads(functools.partial(as_rank, body), 2)


def test_a_rank_knows_its_place_in_the_job(run):
    def body(rank):
        assert (shmem.shmem_mype(), shmem.shmem_npes(), shmem.shmem_num_qp_per_pe()) == (rank, 2, 1)

    run(body)


def test_each_way_to_allocate_gives_a_block_of_its_own(run):
    def body(_):
        plain, flagged = shmem.shmem_malloc(100), shmem.shmem_ext_malloc_with_flags(8, 3)
        aligned = shmem.shmem_malloc_align(1 << 16, 8)
        assert aligned % (1 << 16) == 0 and len({plain, flagged, aligned}) == 3

    run(body)


def test_registering_a_buffer_and_freeing_null_succeed(run):
    def body(_):
        block = shmem.shmem_malloc(100)
        assert shmem.shmem_buffer_register(block, 100) == 0
        assert shmem.shmem_buffer_deregister(block, 100) == 0
        shmem.shmem_free(0)

    run(body)


def test_a_peer_pointer_reaches_the_same_place_in_the_peers_block(run):
    def body(rank):
        here = shmem.shmem_malloc(100) + 96
        assert shmem.shmem_ptr_p2p(here, rank, rank) == here
        ctypes.c_int32.from_address(shmem.shmem_ptr_p2p(here, rank, 1 - rank)).value = 7 + rank
        shmem.shmem_barrier_on_stream()
        assert ctypes.c_int32.from_address(here).value == 8 - rank
        shmem.shmem_barrier_all()

    run(body)


def test_bad_arguments_are_named(run):
    def body(rank):
        block, freed = shmem.shmem_malloc(100), shmem.shmem_ext_malloc_with_flags(8, 3)
        shmem.shmem_free(freed)
        cases = [
            (ValueError, "not in a block", lambda: shmem.shmem_free(freed)),
            (ValueError, "4 bytes into a block", lambda: shmem.shmem_free(block + 4)),
            (ValueError, "not in a block", lambda: shmem.shmem_ptr_p2p(block + 100, rank, 0)),
            (ValueError, "no PE 2", lambda: shmem.shmem_ptr_p2p(block, rank, 2)),
            (ValueError, "my_pe is", lambda: shmem.shmem_ptr_p2p(block, 1 - rank, 0)),
            (MemoryError, "heap of 4194304 bytes", lambda: shmem.shmem_malloc(5 << 20)),
            (ValueError, "not on a GPU", lambda: shmem.shmem_module_init(0)),
        ]
        for kind, message, call in cases:
            with pytest.raises(kind, match=message):
                call()

    run(body)


def test_bad_settings_are_named(monkeypatch):
    with pytest.raises(ValueError, match="flags must be"):
        shmem.shmem_init_attr(0, 0, 1, b"")
    monkeypatch.setenv("MORI_SHMEM_HEAP_SIZE", "big")
    with pytest.raises(ValueError, match="MORI_SHMEM_HEAP_SIZE must be a size"):
        shmem.shmem_init_attr(shmem.MORI_SHMEM_INIT_WITH_UNIQUEID, 0, 1, b"")


def test_without_mpi4py_the_mpi_init_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    with pytest.raises(ImportError, match="pip install mpi4py"):
        shmem.shmem_mpi_init()
