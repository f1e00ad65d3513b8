"""`moeway.shmem`, the device library and `moeway.mori`, with the arrays on GPUs."""

import functools
import runpy
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from mori import test_exported

import moeway
import multi_gpu
from moeway import mori, rocm, shmem
from moeway._jax import private
from support import ROOT, TESTS, WHOLE, drop_in, harness, launch, pes, shared_job

#: Words from the names of the CPU's tests that are repeated here: `SHORT` always, and `REST` in the
#: long form. The CPU's other tests write through host pointers, need more GPUs or heap, or expect
#: the CPU's own messages. The checks in this file take their place.
SHORT = """
    ring_of_puts[3] signal_announces each_comparison atomics_give one_program_serves 64_bits
    traced_numbers bfloat16-7-16 quantisation_hides ops_latest the_cap_is custom_vjp
    written_order written_last round_trip_of_release
"""
REST = """
    ring_of_puts[1] every_dtype bad_arguments constants_are_put scan_keeps grad_keeps
    operations_of_one handles_order float32-1-1 3584-2 kernel_types quantisation_affects
    independent_rounds received_ids_order left_out exported_program refused_then while_tracing
    wide_index
"""


def repeat_the_tests_of_the_cpu():
    rocm.set_blocking(True)
    moeway.configure(heap_size="64M")

    def copy(array):
        """The host cannot view a GPU's memory."""
        return view(array) if private.is_tracing() else shmem.get(array, shmem.my_pe())[1]

    view, shmem.view = shmem.view, copy
    names = ("shmem/test_host", "shmem/test_jit", "mori/test_op", "mori/test_exported")
    files = [TESTS / f"{name}.py" for name in names]
    chosen = " or ".join((SHORT + REST * WHOLE).split())
    assert pytest.main([*map(str, files), "-xv", "-p", "no:cacheprovider", "-k", chosen]) == 0


def test_the_tests_of_the_cpu_pass():
    launch.run(repeat_the_tests_of_the_cpu, **multi_gpu.options(at_least=3))


def error_of(call):
    return harness.error_of(call, (RuntimeError, ValueError, TimeoutError, MemoryError))


def a_gpus_heap_aligns_its_arrays_and_zeroes_those_that_it_reuses():
    def body(pe):
        array = shmem.malloc(600_001, alignment=1 << 21)
        address = shmem.ptr(array)
        assert address % (1 << 21) == 0 and shmem.ptr(array, 1 - pe) not in (0, address)

        @jax.jit
        def send(array, row):
            return shmem.barrier_all(shmem.put(array, row, 1 - pe, offset=3))

        message = np.random.default_rng(0).integers(0, 256, (2, array.size - 3), np.uint8)
        array = send(array, message[pe])
        np.testing.assert_array_equal(shmem.get(array, pe)[1], [0, 0, 0, *message[1 - pe]])
        shmem.free(array)
        array = shmem.malloc(600_001, alignment=1 << 21)
        assert shmem.ptr(array) == address and not shmem.get(array, pe)[1].any()

    pes.run(body, 2, heap_size="4M")


def what_a_gpus_heap_cannot_do_is_explained():
    def body(_):
        array = shmem.malloc(1)
        assert "use shmem.get" in error_of(lambda: shmem.view(array))
        assert "MOEWAY_HEAP_SIZE" in error_of(lambda: shmem.malloc(4 << 20))
        assert "the module is null" in error_of(lambda: shmem.module_init(None))
        # The heap still works after these errors.
        assert not shmem.get(shmem.malloc(1), 0)[1].any()

    pes.run(body, 2, heap_size="4M")


def contended_atomics_lose_nothing():
    def body(_):
        counter = shmem.malloc(1, np.int64)
        return [int(shmem.atomic_fetch_add(counter, 1, 0)[1]) for _ in range(50)]

    assert sorted(np.ravel(pes.run(body, 2, heap_size="1M"))) == list(range(100))


def a_large_put_of_the_host_goes_in_pieces():
    def body(pe):
        array = shmem.malloc((1 << 20) + 5, np.int32)
        shmem.barrier_all(shmem.put(array, np.arange(array.size, dtype=np.int32), 1 - pe))
        np.testing.assert_array_equal(shmem.get(array, 1 - pe)[1], np.arange(array.size))

    pes.run(body, 2, heap_size="5M")


def a_bad_request_gives_nan_and_the_next_call_raises():
    def body(pe):
        array, signal = shmem.malloc(4, np.float32), shmem.malloc(1, np.int64)

        @jax.jit
        def program(array, offset):
            array = shmem.put(array, jnp.ones(2), pe, offset=offset)
            return shmem.get(shmem.put(array, jnp.full(1, 7.0), pe, offset=3), pe)[1]

        assert np.isnan(program(array, 3)).all()
        error = error_of(lambda: program(array, 0))
        assert f"shmem.put: rank {pe}: 2 elements at offset 3" in error
        assert not shmem.get(array, pe)[1].any(), "nothing is written after the request that failed"
        assert program(array, 0).tolist() == [1, 1, 0, 7]

        wait = jax.jit(lambda signal: shmem.wait_until(signal, "==", 1)).lower(signal).compile()
        with pes.timeout(0.2):
            jax.block_until_ready(wait(signal))
            assert "shmem.wait_until: rank 0: timed out after 0.2 s" in error_of(shmem.quiet)

    pes.run(body, 1, heap_size="1M")


def the_drop_in_gives_nan_and_the_next_call_raises():
    def body(rank):
        config = drop_in.config(rank, 2, max_total_recv_tokens=4)
        op = mori.jax.EpDispatchCombineOp(config)
        crowd = [(*rest, np.zeros_like(ids)) for *rest, ids in drop_in.inputs(config, [3, 2])]
        rows, ids, count, *_ = op.dispatch(*crowd[rank])
        assert np.isnan(rows).all() and count == 0
        combine = functools.partial(op.combine, rows, None, ids)
        errors = [error_of(combine), error_of(combine)]

        few = [(*rest, np.full_like(ids, 2)) for *rest, ids in drop_in.inputs(config, [1, 2])]
        rows, ids, *_ = op.dispatch(*few[rank])
        assert np.isnan(op.combine(rows[:2], None, ids)[0]).all()
        errors.append(error_of(combine))
        assert not np.isnan(op.combine(rows[:3], None, ids)[0]).any()

        assert np.isnan(op.combine(rows, np.ones((4, 4), "f4") if rank else None, ids)[0]).all()
        errors.append(error_of(combine))
        drop_in.check_round_trip(config, few)
        return errors

    for errors in pes.run(body, 2, heap_size="1M"):
        assert "mori.dispatch: rank 0 would receive 5 tokens" in errors[0]
        assert "its latest one failed" in errors[1]
        assert "mori.combine: rank 1: the dispatch gave it 3 rows" in errors[2]
        assert "mori.combine: ranks disagree" in errors[3]


def wide_rows_take_several_rounds():
    def body(rank):
        sizes = {
            "hidden_dim": 7001,
            "max_num_inp_token_per_rank": 150,
            "block_num": 5,
            "warp_num_per_block": 99,
        }
        config = drop_in.config(rank, 2, quant_type=drop_in.Quant.Fp4BlockwiseQuant, **sizes)
        drop_in.check_round_trip(config, drop_in.inputs(config, [37, 5]))

    pes.run(body, 2, heap_size="1M")


def a_gpu_that_is_taken_or_absent_is_refused_on_every_pe():
    def init(unique_id, devices, pe):
        return error_of(lambda: shmem.init(unique_id, pe=pe, n_pes=2, device=devices[pe]))

    for devices, cause in [([0, 0], "has GPU 0 already"), ([0, 999], "there is no GPU 999")]:
        errors = pes.on_threads(functools.partial(init, shmem.get_unique_id(), devices), 2)
        assert all(cause in error for error in errors), errors


def arrays_may_stay_on_the_host_beside_gpus():
    assert pes.run(lambda _: shmem.view(shmem.malloc(1)).size, 1, device="cpu") == [1]


def the_hip_ring_put_runs():
    # The emulator runs its own build of the kernels, so any module that names them will do.
    module = (
        [] if multi_gpu.real_gpus() else ["--module", str(ROOT / "build/emulator/guests.hipfb")]
    )
    runpy.run_path(str(ROOT / "examples/device/ring_put.py"))["main"](module)


CHECKS = [
    a_gpus_heap_aligns_its_arrays_and_zeroes_those_that_it_reuses,
    what_a_gpus_heap_cannot_do_is_explained,
    contended_atomics_lose_nothing,
    a_bad_request_gives_nan_and_the_next_call_raises,
    test_exported.test_calls_of_release_0_1_0_that_xla_may_have_reordered_are_refused,
    a_large_put_of_the_host_goes_in_pieces,
    wide_rows_take_several_rounds,
    the_drop_in_gives_nan_and_the_next_call_raises,
    a_gpu_that_is_taken_or_absent_is_refused_on_every_pe,
    arrays_may_stay_on_the_host_beside_gpus,
    the_hip_ring_put_runs,
]


@pytest.fixture(scope="module")
def job():
    return shared_job.run(CHECKS, **multi_gpu.options())


@pytest.mark.parametrize("check", CHECKS)
def test_in_one_process(job, check):
    job.assert_passed(check)


def run_the_drop_in_then_wait():
    rank, size = jax.process_index(), jax.process_count()
    mori.jax.shmem_init_attr(rank, size)
    sizes = {
        "hidden_dim": 7168,
        "num_experts_per_token": 56,
        "num_experts_per_rank": 32,
        "scale_dim": 32,
    }
    config = drop_in.config(rank, size, quant_type=drop_in.Quant.Fp8BlockwiseQuant, **sizes)
    drop_in.check_round_trip(config, drop_in.inputs(config, [9, 4]))
    drop_in.check_global_arrays(drop_in.config(rank, size), [3, 9])

    signal = shmem.malloc(1, np.int64)
    wait = jax.jit(lambda signal: shmem.wait_until(signal, "==", 1)).lower(signal).compile()
    harness.all_gather(None)
    print("waiting", flush=True)
    if rank == 1:
        time.sleep(200)
    jax.block_until_ready(wait(signal))
    print(error_of(shmem.quiet), flush=True)


@pytest.fixture(scope="module")
def two_processes():
    with launch.start(run_the_drop_in_then_wait, **multi_gpu.options(2, 1)) as job:
        yield job


def test_the_drop_in_has_the_references_bits_between_processes(two_processes):
    # The first process prints this once both have passed their checks.
    two_processes.wait_for_output(0, "waiting")


def test_a_process_that_dies_is_named_by_one_that_waits(two_processes):
    two_processes.wait_for_output(0, "waiting")
    two_processes.processes[1].kill()
    two_processes.wait_for_output(0, "shmem.wait_until: rank 0: PE 1 has died or exited")
