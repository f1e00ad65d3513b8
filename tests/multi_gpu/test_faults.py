"""Peers that die or stall, Ctrl-C, and exit with calls in flight."""

import contextlib
import functools
import os
import signal
import time
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import moeway
import multi_gpu
from moeway import _native, rocm
from moeway._backends.gpu import exchange as gpu
from moeway._backends.gpu import members
from support import harness, launch, model, shared_job


def round_trip(x, ids):
    routing = harness.route(ids, num_experts=jax.device_count(), backend="native")
    return moeway.combine(moeway.dispatch(x, routing), routing)


def operands(width=4):
    size = jax.device_count()
    ids = np.arange(2 * size, dtype=np.int32)[:, None] % size
    return np.ones((2 * size, width), np.float32), ids


def raised(call):
    """The message of the error that a call raises or leaves pending, or "" if there is none."""
    try:
        jax.block_until_ready(call())
        rocm.check()
    except (RuntimeError, TimeoutError, ValueError) as error:
        return str(error)
    return ""


def disagree_then_recover():
    if jax.__version__ != "0.9.1" and not multi_gpu.wants_real_gpus():
        # Gloo, which the emulator has in place of RCCL, stalls there between unlike programs. So
        # the gathers are answered here: a chain of calls needs no tickets.
        mock.patch.object(gpu, "_gather", lambda *_: jnp.arange(2, dtype=jnp.int32)).start()
    program = harness.Program(round_trip)
    # Each process believes that the other's rows are as wide as its own.
    out = program.jitted(*program.put(*operands(width=4 + launch.index())))
    poisoned = bool(np.isnan(out.addressable_data(0)).all())
    return poisoned, raised(lambda: None), bool((program(*operands()) == 1).all())


def test_ranks_that_disagree_get_nan_and_one_error_and_then_work():
    cause = "rank 0 has rows of 16 bytes, but rank 1 has rows of 20 bytes"
    cause = f"moeway.dispatch: ranks disagree: {cause}"
    assert launch.run(disagree_then_recover, **multi_gpu.options(2, 1)) == [(True, cause, True)] * 2


def lose_a_peer_between_the_verbs():
    def first_half(x, ids):
        routing = harness.route(ids, num_experts=2)
        return moeway.dispatch(x, routing), routing

    program, (x, ids) = harness.Program(first_half), operands()
    rows, routing = jax.block_until_ready(program.jitted(*program.put(x, ids)))
    combine = harness.Program(moeway.combine).jitted.lower(rows, routing).compile()
    if launch.index() == 1:
        # After this error it still joins the emulator's gathers, but starts no kernel.
        _native.rocm_set_numbers({device.id: 77 for device in jax.devices()})
        alone = harness.Program(first_half, jax.sharding.Mesh(jax.local_devices(), "ep"))
        assert "table of members" in raised(lambda: alone.jitted(x, ids))
        _native.rocm_set_numbers({device.id: idx for idx, device in enumerate(jax.devices())})
        print(raised(lambda: combine(rows, routing)), flush=True)
        time.sleep(200)
    with contextlib.suppress(KeyboardInterrupt):
        raised(lambda: combine(rows, routing))
    print(raised(lambda: None), flush=True)
    os._exit(0)


@pytest.mark.parametrize(
    ("victim", "sent", "cause"),
    [
        (1, signal.SIGKILL, "rank 1 has died or exited"),
        (0, signal.SIGINT, "Ctrl-C or the exit of the process ended the wait for rank 1"),
    ],
)
def test_a_kernel_stops_waiting_when_its_peer_dies_or_at_ctrl_c(victim, sent, cause):
    before = set(os.listdir("/dev/shm"))
    with launch.start(lose_a_peer_between_the_verbs, **multi_gpu.options(2, 1)) as job:
        job.wait_for_output(1, "the table of members on GPU 1 names a GPU that is not connected")
        time.sleep(1)
        job.processes[victim].send_signal(sent)
        start = time.monotonic()
        job.wait_for_output(0, f"moeway.combine: {cause}")
        assert time.monotonic() - start < 10
    assert not any("moeway" in name for name in set(os.listdir("/dev/shm")) - before)


def one_process_has_no_room():
    moeway.configure(heap_size="1T" if launch.index() == 1 else "8M")
    first = raised(rocm.connect)
    moeway.configure(heap_size="8M")
    rocm.connect()
    return first, bool((harness.run(round_trip, *operands()) == 1).all())


def test_a_failure_to_connect_reaches_every_process_and_can_be_mended():
    results = launch.run(one_process_has_no_room, **multi_gpu.options(2, 1))
    assert results[0] == results[1]
    error, works = results[0]
    assert "GPU 1 of the job" in error and "XLA_PYTHON_CLIENT_MEM_FRACTION" in error and works


def connect():
    return raised(rocm.connect)


def test_processes_that_share_a_gpu_are_refused():
    options = multi_gpu.options(2, 1, MOEWAY_EMULATOR_SHARED="1", JAX_LOCAL_DEVICE_IDS="0")
    assert all("shares the GPU at" in error for error in launch.run(connect, **options))


@functools.cache
def layer_and_operands():
    return harness.Program(model.layer), model.operands(0, tokens=200, hidden=32)


def a_blocking_call_raises_its_own_error():
    program, (x, ids, weights, experts) = layer_and_operands()
    rocm.set_blocking(True)
    with pytest.raises((RuntimeError, ValueError), match=r"expert_ids.* is 999"):
        program(x, np.full_like(ids, 999), weights, experts)
    rocm.set_blocking(False)


def exit_with_work_in_flight_is_clean():
    """This must be the last check, because the exit of the job counts as part of that one."""
    program, arrays = layer_and_operands()
    arguments = program.put(*arrays)
    for _ in range(4):
        program.jitted(*arguments)


CHECKS = [a_blocking_call_raises_its_own_error, exit_with_work_in_flight_is_clean]


@pytest.fixture(scope="module")
def job():
    return shared_job.run(CHECKS, **multi_gpu.options())


@pytest.mark.parametrize("check", CHECKS)
def test_in_one_process(job, check):
    job.assert_passed(check)


def gather_the_members():
    with mock.patch.object(members, "CAN_BE_LISTED", False):
        program = harness.Program(round_trip)
        compiled = program.jitted.lower(*program.put(*operands())).compile().as_text()
        assert compiled.count('_pe"') == 1, "the verbs of a program share one look-up"
        assert (program(*operands()) == 1).all()


def test_a_jax_that_does_not_say_which_devices_it_compiles_for_still_works():
    launch.run(gather_the_members, **multi_gpu.options(devices=2))
