"""PEs as processes: what they hold, and what happens when one is killed, stopped or leaves."""

import contextlib
import os
import re
import signal
import stat
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pytest

import moeway
from moeway import mori, shmem
from moeway.shmem import _bootstrap
from support import drop_in, hosts, launch, pes
from support.harness import error_of


def start(body, *args, processes=2, **options):
    """A job that meets by unique id, with no `jax.distributed`."""
    job = (shmem.get_unique_id(), processes, body.__name__, args)
    return launch.start(as_pe, *job, processes=processes, distributed=False, **options)


def as_pe(unique_id, n_pes, name, args):
    shmem.init(unique_id, pe=launch.index(), n_pes=n_pes)
    return globals()[name](launch.index(), *args)


def heaps_in(pid):
    """The paths of the descriptors of a process that are moeway's shared memory."""
    found = []
    for path in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            found += [path] if "memfd:moeway" in os.readlink(path) else []
    return found


def lose_rank_2(pe):
    config = drop_in.config(pe, 3)
    op, never_set = mori.jax.EpDispatchCombineOp(config), shmem.malloc(1, np.int64)
    rows, ids, *_ = op.dispatch(*drop_in.inputs(config, [9, 9, 9])[pe])
    wait = jax.jit(lambda word: shmem.wait_until(word, "==", 1)).lower(never_set).compile()
    combine = jax.jit(op.combine).lower(rows, None, ids).compile()
    shmem.barrier_all()
    print("dispatched")
    if pe == 2:
        time.sleep(200)
    messages = [error_of(lambda: combine(rows, None, ids) if pe == 0 else wait(never_set))]
    noticed = time.monotonic()
    messages += [error_of(shmem.barrier_all), error_of(lambda: shmem.malloc(1))]
    shmem.finalize()
    shmem.init(shmem.get_unique_id(), pe=0, n_pes=1)
    drop_in.check_round_trip(alone := drop_in.config(0, 1), drop_in.inputs(alone, [9]))
    return messages, noticed


def test_a_rank_killed_between_dispatch_and_combine_is_named_and_leaves_nothing():
    with start(lose_rank_2, processes=3) as job:
        for idx in range(3):
            job.wait_for_output(idx, "dispatched")
        victim = job.processes[2].pid
        # The kernel frees a file with no name when its last holder ends, however that happens.
        heaps = [path.stat() for path in heaps_in(victim)]
        assert {(heap.st_nlink, stat.S_IMODE(heap.st_mode)) for heap in heaps} == {(0, 0o600)}
        assert "/dev/shm" not in Path(f"/proc/{victim}/maps").read_text()
        assert not [fd for fd in heaps_in(victim)[0].parent.iterdir() if fd.is_socket()]
        job.processes[2].kill()
        killed = time.monotonic()
        for idx in range(2):
            messages, noticed = job.value(idx)
            assert all("rank 2 has died" in message for message in messages), messages
            assert noticed - killed < 10 and job.wait(idx) == 0


def test_a_rank_killed_as_it_waits_in_init_is_named():
    unique_id = shmem.get_unique_id()
    with (
        launch.start(as_pe, unique_id, 2, "", (), processes=1, distributed=False) as job,
        _bootstrap.by_unique_id(unique_id) as directory,
    ):
        while not directory.lookup("card/0") and job.processes[0].poll() is None:
            time.sleep(0.02)
        job.processes[0].kill()
        job.wait(0)
        with pytest.raises(RuntimeError, match=r"shmem\.init: rank 1: rank 0 has died"):
            shmem.init(unique_id, pe=1, n_pes=2)


def stall_rank_1(pe):
    never_set = shmem.malloc(1, np.int64)
    if pe == 1:
        os.kill(os.getpid(), signal.SIGSTOP)
        return error_of(lambda: shmem.wait_until(never_set, "==", 1))
    moeway.configure(timeout=1)
    began = time.monotonic()
    messages = [error_of(lambda: shmem.wait_until(never_set, "==", 1)), error_of(shmem.barrier_all)]
    return messages, time.monotonic() - began


def test_a_stalled_rank_is_named_at_the_timeout_and_told_when_it_wakes():
    with start(stall_rank_1) as job:
        (wait, barrier), seconds = job.value(0)
        assert re.search(r"rank 0: timed out after 1 s .* to be == 1 \(it is 0; .*rank 1\)", wait)
        assert "shmem.barrier_all: rank 0: timed out after 1 s waiting for rank 1" in barrier
        assert seconds >= 2
        job.processes[1].send_signal(signal.SIGCONT)
        assert "rank 0 gave up: timed out" in job.value(1)


def wait_in_each_way(pe):
    never_set = shmem.malloc(1, np.int64)
    compiled = jax.jit(lambda word: shmem.wait_until(word, "==", 1)).lower(never_set).compile()
    if pe == 1:
        time.sleep(200)
    waits = [
        lambda: shmem.wait_until(never_set, "==", 1),
        lambda: jax.block_until_ready(compiled(never_set)),
        shmem.barrier_all,
    ]
    for idx, wait in enumerate(waits):
        try:
            print(f"wait {idx}")
            with contextlib.suppress(jax.errors.JaxRuntimeError):
                wait()
            # The signal is pending by now, and Python raises it at its next step.
            time.sleep(100)
        except KeyboardInterrupt:
            print(f"interrupted {idx}")


def test_ctrl_c_ends_every_kind_of_wait():
    with start(wait_in_each_way, timeout=90) as job:
        for idx in range(3):
            job.wait_for_output(0, f"wait {idx}")
            time.sleep(0.5)
            job.processes[0].send_signal(signal.SIGINT)
            job.wait_for_output(0, f"interrupted {idx}")
        assert job.wait(0) == 0


def exit_with_a_dispatch_in_flight(pe):
    config = drop_in.config(pe, 2)
    op, (rows, *rest) = mori.jax.EpDispatchCombineOp(config), drop_in.inputs(config, [9])[0]
    # A program with enough arithmetic is launched without waiting for it.
    program = jax.jit(lambda x: op.dispatch(jax.numpy.tanh(x @ x.T @ x), *rest))
    program = program.lower(rows).compile()
    shmem.barrier_all()
    program(rows)
    if pe == 0:
        program(rows)
        return time.monotonic()
    time.sleep(200)


def test_exit_with_work_in_flight_is_prompt_and_clean():
    with start(exit_with_a_dispatch_in_flight) as job:
        returned = job.value(0)
        assert (job.wait(0), job.output(0)) == (0, "")
        assert time.monotonic() - returned < 30


def test_an_exit_hook_that_was_registered_before_the_import_can_still_wait():
    script = """if True:
        import atexit, threading, time, moeway

        @atexit.register
        def finish():
            leaving.set()
            moeway.shmem.finalize()
            print("finalized")

        def late_pe():
            moeway.shmem.init(unique_id, pe=1, n_pes=2)
            leaving.wait()
            time.sleep(0.3)
            moeway.shmem.finalize()

        unique_id, leaving = moeway.shmem.get_unique_id(), threading.Event()
        threading.Thread(target=late_pe, daemon=True).start()
        moeway.shmem.init(unique_id, pe=0, n_pes=2)
    """
    ran = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=200)
    assert (ran.returncode, ran.stdout, ran.stderr) == (0, b"finalized\n", b"")


def test_eight_ranks_of_16g_take_only_the_pages_that_they_touch():
    def body(pe):
        array = shmem.malloc(15 << 30)
        shmem.barrier_all(shmem.put(array, [pe + 1], (pe + 1) % 8, offset=array.size - 1))
        used = sum(512 * path.stat().st_blocks for path in heaps_in("self")) if pe == 0 else 0
        assert shmem.view(array)[-1] == (pe - 1) % 8 + 1 and used < 256 << 20

    pes.run(body, 8, heap_size="16G")


def in_a_container(foreign_id):
    refusal = error_of(lambda: shmem.init(foreign_id, pe=0, n_pes=1))
    shmem.init(shmem.get_unique_id(), pe=0, n_pes=1)
    array, room = shmem.malloc(96 << 20), os.statvfs("/dev/shm")
    shmem.put(array, np.ones(array.size, np.uint8), 0)
    return refusal, room.f_blocks * room.f_frsize, shmem.view(array).all()


def test_other_hosts_refuse_a_plain_id_and_need_no_room_in_dev_shm():
    mount = 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"'
    with hosts.make(1) as network:
        got = launch.alone(
            in_a_container,
            shmem.get_unique_id(),
            host=lambda idx: network.made.hosts[idx],
            prefix=lambda _: ["unshare", "--mount", "sh", "-c", mount, "sh"],
        )
    assert re.search(r"made on another host.*call jax\.distributed\.initialize", got[0])
    assert got[1:] == (64 << 20, True)
