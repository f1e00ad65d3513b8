"""An error is raised soon, whatever else the processes are busy with."""

import threading
import time
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from processes.test_verbs import expected, operands, round_trip

from support import harness, launch, model

DATA = np.random.default_rng(0).bytes(1 << 20)
MATRIX = np.ones((600, 600), np.float32)


def on_the_last_device(x):
    return jax.device_put(x, jax.local_devices()[-1])


CHORES = {
    "zlib": lambda: zlib.compress(DATA),
    "BLAS": lambda: MATRIX @ MATRIX,
    "JAX": lambda: jax.jit(model.late)(on_the_last_device(jnp.ones(8)), 10**8).block_until_ready(),
}


def repeat_until(chore, event):
    while not event.is_set():
        chore()


def fail_beside(chore):
    x, ids = operands(jax.device_count())
    program, done = harness.Program(round_trip), threading.Event()
    program(x, ids)
    if jax.process_index() == jax.process_count() - 1:
        threading.Thread(target=repeat_until, args=(CHORES[chore], done)).start()
        time.sleep(0.3)
    harness.all_gather(None)
    start = time.monotonic()
    with pytest.raises(Exception, match=r"expert_ids\[0, 0\] is 99"):
        program(x, ids * 0 + 99)
    seconds = time.monotonic() - start
    harness.assert_same_bits(program(x, ids), expected(x, ids, jax.device_count()))
    done.set()
    return seconds


@pytest.mark.parametrize(("chore", "processes"), [*((chore, 2) for chore in CHORES), ("JAX", 1)])
def test_every_process_raises_within_five_seconds_and_the_next_call_works(chore, processes):
    assert max(launch.run(fail_beside, chore, processes=processes, devices=2)) < 5
