"""One of four processes is killed or stopped at a random moment, and every survivor names it."""

import os
import random
import signal
import time

import jax
import pytest
from processes.test_verbs import operands, round_trip

import moeway
from support import harness, launch

#: `make soak-verbs` raises it.
TRIALS = int(os.environ.get("MOEWAY_TEST_TRIALS", "3"))
FAULTS = ("kill", "kill a parent", "stop")


def loop_until_an_error(has_worker, timeout):
    def layers(x, ids):
        return jax.lax.fori_loop(0, 3, lambda _, x: round_trip(x, ids) * 0 + x, x)

    program = harness.Program(layers)
    arrays = program.put(*operands(4, hidden=2048))
    program.jitted(*arrays).block_until_ready()
    # A forked worker, as of a data loader, keeps its parent's sockets and memory open.
    if has_worker and os.fork() == 0:
        time.sleep(100)
        os._exit(0)
    harness.all_gather(None)
    moeway.configure(timeout=timeout)
    print("looping")
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError)) as caught:
        while True:
            program.jitted(*arrays).block_until_ready()
    return str(caught.value)


@pytest.mark.parametrize("trial", range(TRIALS))
def test_every_survivor_names_the_rank(trial):
    rng, fault = random.Random(trial), FAULTS[trial % len(FAULTS)]
    # JAX itself ends the others when process 0, its coordinator, dies.
    victim = rng.randrange(0 if fault == "stop" else 1, 4)
    options = fault == "kill a parent", 1 if fault == "stop" else 60
    with launch.start(loop_until_an_error, *options, processes=4, timeout=100) as job:
        for idx in range(4):
            job.wait_for_output(idx, "looping")
        time.sleep(rng.uniform(0, 0.1))
        job.processes[victim].send_signal(signal.SIGSTOP if fault == "stop" else signal.SIGKILL)
        messages = [job.value(idx) for idx in range(4) if idx != victim]
        os.killpg(job.processes[victim].pid, signal.SIGKILL)
    for message in messages:
        assert f"rank {victim} (process {victim})" in message
        assert ("timed out" if fault == "stop" else "has died") in message
