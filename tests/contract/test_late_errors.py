"""An error that is found while another rank is seconds away from an independent collective."""

import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import moeway
from support import harness, launch, model

pytestmark = pytest.mark.once

#: This is longer than one of Python's own threads can hold an error back.
DELAY_SECONDS = 4
#: A stranded rank would make XLA abort the process after this long.
SHORT_FUSE = "--xla_cpu_collective_call_terminate_timeout_seconds=20"


def sleep(x, seconds):
    zero = jax.ShapeDtypeStruct((), x.dtype)
    return x + jax.pure_callback(lambda s: time.sleep(float(s)) or np.float32(0), zero, seconds)


def spin_until(event):
    while not event.is_set():
        np.sort(np.arange(1e6)[::-1])


def seconds_to_fail(program, x, delay, read=jax.block_until_ready):
    delays, ids = np.array([delay, 0], np.float32), np.full((4, 1), 77, np.int32)
    start = time.monotonic()
    with pytest.raises(jax.errors.JaxRuntimeError, match="is 77"):
        read(program.jitted(*program.put(ids, x, delays))[0])
    return time.monotonic() - start


def time_the_errors():
    """The seconds that an error takes in each case that the tests name."""

    def with_delay(late):
        def layer(ids, x, delays):
            # Both branches have work of their own, so that XLA runs them side by side.
            y, z = x, jnp.tanh(x @ x.T) @ x
            for _ in range(3):
                y = jnp.tanh(y @ x)
            rows = moeway.dispatch(z[:2], harness.route(ids + (z[0, 0] > 1e9), num_experts=2))
            return lax.psum(late(y, delays[0] + (y[0, 0] > 5)) @ x, "ep") + x, rows

        return harness.Program(layer, check_vma=False)

    x = np.ones((128, 64), np.float32)
    computing = with_delay(lambda y, steps: model.late(y, steps.astype(jnp.int32)))
    steps = 1e6
    # The late rank's work grows until it lasts long enough, or until an int32 can count no more.
    while (seconds := seconds_to_fail(computing, x, steps)) < DELAY_SECONDS and steps < 2e9:
        steps = min(2e9, steps * min(10, 1.2 * DELAY_SECONDS / seconds))
    times = {"computing": seconds, "reading": seconds_to_fail(computing, x, steps, np.asarray)}

    sleeping = with_delay(sleep)
    seconds_to_fail(sleeping, x, 0)  # This call compiles the program, so its time does not count.
    times["sleeping"] = seconds_to_fail(sleeping, x, 1)

    done = threading.Event()
    threading.Thread(target=spin_until, args=(done,), daemon=True).start()
    times["beside a busy thread"] = seconds_to_fail(computing, x, 0)
    done.set()
    return times


@pytest.fixture(scope="module")
def seconds():
    return launch.alone(time_the_errors, devices=2, env={"XLA_FLAGS": SHORT_FUSE})


def test_an_error_waits_for_a_rank_that_computes(seconds):
    assert seconds["computing"] >= DELAY_SECONDS


def test_an_error_still_waits_while_the_result_is_being_read(seconds):
    # Reading a result makes views of its shards, which must not be taken for another launch's.
    assert seconds["reading"] > DELAY_SECONDS / 2


def test_an_error_waits_for_a_rank_that_sleeps_in_a_callback(seconds):
    assert seconds["sleeping"] >= 1


def test_a_thread_that_never_rests_does_not_hold_an_error_until_the_timeout(seconds):
    assert seconds["beside a busy thread"] < moeway.configure().timeout / 2
