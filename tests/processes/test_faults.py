"""A peer of the verbs that is killed, stalls or is absent; Ctrl-C; and exit with work in flight."""

import os
import signal
import time
from pathlib import Path

import jax
import numpy as np
import pytest

import moeway
from support import harness, launch


def dispatched():
    """Runs a dispatch, and returns a function that launches its combine."""
    ids = np.arange(4 * jax.device_count(), dtype=np.int32)[:, None] % 6

    def send(x, ids):
        routing = harness.route(ids, num_experts=6)
        return moeway.dispatch(x, routing), routing

    program = harness.Program(send)
    state = jax.block_until_ready(program.jitted(*program.put(np.ones((len(ids), 1024)), ids)))
    # The product lets the launch return at once. Without arithmetic, XLA would finish it first.
    program = harness.Program(lambda rows, routing: moeway.combine(rows * 2, routing))
    combine = program.jitted.lower(*state).compile()
    harness.all_gather(None)
    return lambda: combine(*state)


def failure_of(call):
    """The message of the error that a call raises, and the time at which it does."""
    return harness.error_of(call, (jax.errors.JaxRuntimeError, ValueError)), time.monotonic()


def lose_the_last_rank(it_had_posted):
    combine = dispatched()
    if jax.process_index() == 2:
        if it_had_posted:
            combine()
            time.sleep(0.5)
        print(f"killed at {time.monotonic()}")
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(2 if it_had_posted else 0)
    return failure_of(combine)


def segments():
    """The inodes of every heap that a process of this machine maps."""
    found = set()
    for maps in Path("/proc").glob("[0-9]*/maps"):
        try:
            lines = maps.read_text().splitlines()
        except OSError:
            continue
        found |= {line.split()[4] for line in lines if "memfd:moeway" in line}
    return found


@pytest.mark.parametrize("it_had_posted", [False, True])
def test_a_killed_rank_is_named_within_seconds_and_nothing_is_left(it_had_posted):
    files = set(os.listdir("/dev/shm"))
    with launch.start(lose_the_last_rank, it_had_posted, processes=3) as job:
        failures = [job.value(idx) for idx in (0, 1)]
        killed_at = float(job.output(2).split("killed at ")[1].split()[0])
        lines = Path(f"/proc/{job.processes[0].pid}/maps").read_text().splitlines()
        used = {line.split()[4] for line in lines if "memfd:moeway" in line}
    for message, failed_at in failures:
        assert "moeway.combine" in message and "rank 2 (process 2) has died" in message
        assert failed_at - killed_at < 10
    assert len(used) == 3 and not used & segments()
    assert set(os.listdir("/dev/shm")) <= files


def stall_the_last_rank():
    combine = dispatched()
    moeway.configure(timeout=1.5)
    if jax.process_index() == 1:
        harness.all_gather(None)
        return failure_of(combine)[0]
    start = time.monotonic()
    message, failed_at = failure_of(combine)
    assert failed_at - start >= 1.5
    harness.all_gather(None)
    return message, failure_of(combine)[0]


def test_a_late_rank_is_named_at_the_timeout_and_no_later_call_can_meet_the_wrong_one():
    (first, second), late = launch.run(stall_the_last_rank)
    assert "moeway.combine: rank 0: timed out after 1.5 s waiting for rank 1 (process 1)" in first
    for message in (second, late):
        assert "timed out after 1.5 s waiting for rank 1" in message
        assert "restart the job" in message


def suspend_the_last_rank_after_it_has_posted():
    combine = dispatched()
    if jax.process_index() == 1:
        combine()
        time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGSTOP)
    moeway.configure(timeout=1)
    time.sleep(2)
    return failure_of(combine)[0]


def test_a_suspended_rank_is_named_at_the_timeout():
    with launch.start(suspend_the_last_rank_after_it_has_posted) as job:
        assert "timed out after 1 s waiting for rank 1 (process 1)" in job.value(0)


def wait_for_a_rank_that_waits_for_a_suspended_one():
    combine = dispatched()
    moeway.configure(timeout=2 if jax.process_index() == 0 else 60)
    if jax.process_index() == 1:
        # By now rank 2 is suspended, so this rank does not join the call.
        time.sleep(1.5)
    result = combine()
    if jax.process_index() == 2:
        time.sleep(0.7)
        os.kill(os.getpid(), signal.SIGSTOP)
    return failure_of(lambda: result)[0]


def test_a_suspended_rank_is_named_by_one_that_only_waits_for_another():
    with launch.start(wait_for_a_rank_that_waits_for_a_suspended_one, processes=3) as job:
        for idx in (0, 1):
            assert "waiting for rank 2 (process 2)" in job.value(idx)


def wait_for_a_rank_that_sleeps():
    combine = dispatched()
    if jax.process_index() == 1:
        time.sleep(600)
    result = combine()
    print("waiting")
    try:
        # Unlike block_until_ready, this does not look for signals by itself.
        np.asarray(result.addressable_shards[0].data)
    except BaseException:
        try:
            time.sleep(0.1)
            raise
        except KeyboardInterrupt:
            return "interrupted"


def test_ctrl_c_ends_a_wait():
    with launch.start(wait_for_a_rank_that_sleeps, timeout=100) as job:
        job.wait_for_output(0, "waiting")
        time.sleep(0.5)
        job.processes[0].send_signal(signal.SIGINT)
        assert job.value(0) == "interrupted"


def launch_and_exit(num_launching):
    combine = dispatched()
    if jax.process_index() < num_launching:
        for _ in range(5):
            combine()


@pytest.mark.parametrize("num_launching", [1, 2])
def test_exit_with_work_in_flight_is_clean(num_launching):
    with launch.start(launch_and_exit, num_launching, timeout=100) as job:
        job.results()
        assert "Traceback" not in job.output(0) + job.output(1)
