"""The operations on the host, with threads as PEs."""

import ctypes
import time

import jax.numpy as jnp
import numpy as np
import pytest

from moeway import shmem
from support import pes


@pytest.mark.parametrize("n_pes", [1, 3, 12])
def test_each_pe_gets_its_neighbours_values_in_a_ring_of_puts(n_pes):
    def body(pe):
        assert (shmem.my_pe(), shmem.n_pes()) == (pe, n_pes)
        array = shmem.malloc((2, 3), np.int32)
        shmem.put(array, [pe, pe + 100], (pe + 1) % n_pes, offset=2)
        shmem.barrier_all()
        return shmem.get(array, pe)[1].tolist(), shmem.get(array, 0, offset=3, shape=())[1]

    for pe, (own, first) in enumerate(pes.run(body, n_pes)):
        left = (pe - 1) % n_pes
        assert own == [[0, 0, left], [left + 100, 0, 0]]
        assert first == n_pes - 1 + 100


def test_every_dtype_of_whole_bytes_arrives_bit_for_bit():
    dtypes = [bool, np.int8, np.uint64, np.float64, np.complex64, jnp.bfloat16, jnp.float8_e4m3fnuz]

    def body(pe):
        for dtype in map(np.dtype, dtypes):
            raw = np.random.default_rng(0).integers(0, 2, (7, 2 * dtype.itemsize), np.uint8)
            strided = raw.view(dtype)[:, ::2]
            array = shmem.malloc((7, 1), dtype)
            shmem.barrier_all(shmem.put(array, strided, 1 - pe))
            got = shmem.get(array, pe)[1]
            assert (got.dtype, got.tobytes()) == (dtype, strided.tobytes())

    pes.run(body, 2)


def test_a_signal_announces_its_data():
    def body(pe):
        inbox, count = shmem.malloc((3, 1000), np.float32), shmem.malloc(2, np.uint64)
        time.sleep(0.05 * pe)
        row = np.full(1000, pe + 1, np.float32)
        shmem.put_signal(
            inbox, row, count, 1, 0, offset=1000 * pe, signal_offset=1, signal_op="add"
        )
        if pe == 0:
            shmem.wait_until(count, ">=", 3, offset=1)
            return shmem.view(inbox).sum(1).tolist(), shmem.view(count).tolist()

    assert pes.run(body)[0] == ([1000, 2000, 3000], [0, 3])


@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_each_comparison_waits_exactly_while_it_is_false(dtype):
    word = -5 if dtype == np.int64 else (1 << 63) + 5

    def body(pe):
        signal = shmem.atomic_set(shmem.malloc(1, dtype), word, 0)
        for comparison in ("==", "!=", ">", ">=", "<", "<="):
            for value in (word - 1, word, word + 1, 3):
                try:
                    with pes.timeout(0.001):
                        held = bool(shmem.wait_until(signal, comparison, value))
                except TimeoutError as error:
                    assert f"element 0 to be {comparison} {value} (it is {word}" in str(error)
                    held = False
                assert held == eval(f"{word} {comparison} {value}")

    pes.run(body, 1)


def test_atomics_give_the_old_word_and_leave_the_new():
    def body(pe):
        words = shmem.malloc(2, np.int64)
        steps = [
            (shmem.atomic_swap, (1 << 40,), 0),
            (shmem.atomic_fetch_add, (-1,), 1 << 40),
            (shmem.atomic_fetch_and, (0b1100,), (1 << 40) - 1),
            (shmem.atomic_fetch_or, (0b0110,), 0b1100),
            (shmem.atomic_fetch_xor, (0b0011,), 0b1110),
            (shmem.atomic_compare_swap, (0, -7), 0b1101),
            (shmem.atomic_compare_swap, (0b1101, -9), 0b1101),
            (shmem.atomic_fetch, (), -9),
        ]
        for operation, values, old in steps:
            assert operation(words, *values, 1 - pe, offset=1)[1] == old
        shmem.barrier_all()
        return shmem.view(words).tolist()

    assert pes.run(body, 2) == [[0, -9]] * 2


def test_contended_atomics_lose_nothing():
    def body(pe):
        counter = shmem.malloc(1, np.int64)
        return [int(shmem.atomic_fetch_add(counter, 1, 0)[1]) for _ in range(500)]

    assert sorted(np.ravel(pes.run(body, 4))) == list(range(2000))


def test_peer_pointers_reach_the_peer_and_views_outlive_finalize():
    def body(pe):
        array = shmem.malloc(2, np.int32, alignment=1 << 20)
        assert shmem.ptr(array) == shmem.ptr(array, pe) != shmem.ptr(array, 1 - pe)
        assert shmem.ptr(array) % (1 << 20) == 0
        ctypes.c_int32.from_address(shmem.ptr(array, 1 - pe)).value = 10 + pe
        shmem.view(array, 1 - pe)[1] = 20 + pe
        return shmem.view(array)

    assert [view.tolist() for view in pes.run(body, 2)] == [[11, 21], [10, 20]]


def test_freed_blocks_are_reused_and_read_as_zeros():
    def body(pe):
        first, kept = shmem.malloc(600_001), shmem.malloc(5)
        shmem.view(kept)[:] = 9
        address = shmem.ptr(first)
        for _ in range(5):
            shmem.put(first, np.ones(600_001, np.uint8), 1 - pe)
            shmem.free(first)
            first = shmem.malloc(600_001)
            assert shmem.ptr(first) == address and not shmem.view(first).any()
            shmem.barrier_all()
        assert shmem.view(kept).tolist() == [9] * 5

    pes.run(body, 2, heap_size="1M")


def test_an_offset_past_32_bits_is_not_cut_down():
    def body(pe):
        array, far = shmem.malloc(5 << 30), (1 << 32) + 3
        shmem.barrier_all(shmem.put(array, [pe + 1], 1 - pe, offset=far))
        return shmem.view(array)[[3, far]].tolist()

    assert pes.run(body, 2) == [[0, 2], [0, 1]]


def test_bad_arguments_are_refused_and_write_nothing():
    def body(pe):
        before, array, after = (shmem.malloc(32, np.float32) for _ in range(3))
        signal, freed, row = shmem.malloc(1, np.int64), shmem.malloc(4), np.ones(32, np.float32)
        shmem.free(freed)
        shmem.malloc(4)
        cases = [
            (ValueError, "no PE 2 among 2", lambda: shmem.put(array, row, 2)),
            (ValueError, "no PE -1 among 2", lambda: shmem.get(array, -1)),
            (ValueError, "no PE 2 among 2", lambda: shmem.ptr(array, 2)),
            (ValueError, "no PE 5 among 2", lambda: shmem.atomic_add(signal, 1, 5)),
            (ValueError, "does not fit in int64", lambda: shmem.put(array, row, 1 << 64)),
            (ValueError, "32 elements at offset 1 ", lambda: shmem.put(array, row, 0, offset=1)),
            (ValueError, "offset -1 ", lambda: shmem.put(array, 1.0, 0, offset=-1)),
            (ValueError, "33 elements", lambda: shmem.get(array, 0, shape=33)),
            (ValueError, "offset 1 ", lambda: shmem.atomic_fetch(signal, 0, offset=1)),
            (
                ValueError,
                "offset 1 ",
                lambda: shmem.put_signal(array, row, signal, 1, 0, signal_offset=1),
            ),
            (ValueError, "does not fit in int64", lambda: shmem.atomic_set(signal, 1 << 63, 0)),
            (ValueError, "comparison must be", lambda: shmem.wait_until(signal, "eq", 0)),
            (ValueError, "has been freed", lambda: shmem.put(freed, [1], 0)),
            (ValueError, "has been freed", lambda: shmem.view(freed)),
            (ValueError, "has been freed", lambda: shmem.free(freed)),
            (ValueError, "cannot be negative", lambda: shmem.malloc(-1)),
            (ValueError, "power of two", lambda: shmem.malloc(1, alignment=3)),
            (ValueError, "at most 2097152", lambda: shmem.malloc(1, alignment=1 << 22)),
            (TypeError, "whole bytes", lambda: shmem.malloc(2, jnp.int4)),
            (TypeError, "whole bytes", lambda: shmem.malloc(2, object)),
            (TypeError, "is float64, but", lambda: shmem.put(array, np.ones(2), 0)),
            (TypeError, "is float64, but", lambda: shmem.put(signal, 0.5, 0)),
            (TypeError, "pe must be an integer", lambda: shmem.put(array, row, 0.0)),
            (TypeError, "int64 or uint64", lambda: shmem.atomic_add(array, 1, 0)),
            (TypeError, "from shmem.malloc", lambda: shmem.put(row, row, 0)),
            (RuntimeError, "a PE already", lambda: shmem.init(pe=0, n_pes=1)),
        ]
        for kind, message, call in cases:
            with pytest.raises(kind, match=message):
                call()
        shmem.barrier_all()
        assert not any(shmem.view(each).any() for each in (before, array, after, signal))
        return array

    stale = pes.run(body, 2)[0]
    with pytest.raises(ValueError, match="has been finalized"):
        shmem.get(stale, 0)
    with pytest.raises(RuntimeError, match=r"call shmem\.init first"):
        shmem.my_pe()
