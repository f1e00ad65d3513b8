"""More launches than JAX 0.9.1 can queue on the CPU."""

import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import moeway
from support import harness, launch

TIMEOUT = 2


def queue_200(is_chained):
    def layer(x, ids):
        routing = harness.route(ids, num_experts=8)
        return moeway.combine(jnp.tanh(moeway.dispatch(x, routing)), routing)

    step = harness.Program(layer, harness.mesh(ep=8))
    x, ids = step.put(np.ones((32, 4096), np.float32), np.zeros((32, 1), np.int32))
    step.jitted(x, ids).block_until_ready()
    moeway.configure(timeout=TIMEOUT)
    start, results = time.monotonic(), [x]
    try:
        for _ in range(200):
            results.append(step.jitted(results[-1] if is_chained else x, ids))
        jax.block_until_ready(results)
    except jax.errors.JaxRuntimeError as error:
        return str(error), time.monotonic() - start
    return None, time.monotonic() - start


@pytest.mark.once
@pytest.mark.parametrize("is_chained", [True, False])
def test_many_queued_launches_run_or_one_timeout_names_the_limit_and_its_cure(is_chained):
    message, seconds = launch.alone(queue_200, is_chained, devices=8)
    if message:
        assert "once 32 launches are queued" in message and "PJRT_NPROC" in message
        assert seconds < 5 * TIMEOUT


@pytest.mark.once
def test_many_queued_launches_run_with_a_larger_pjrt_nproc():
    assert launch.alone(queue_200, False, devices=8, env={"PJRT_NPROC": "17"})[0] is None
