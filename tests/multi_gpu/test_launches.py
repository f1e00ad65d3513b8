"""What a launch on the GPUs of one host holds, and in which order XLA runs it."""

import os
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import moeway
import multi_gpu
from moeway import _native, rocm
from support import harness, launch, model

#: With this, XLA records even the shortest run of kernels in a command buffer.
RECORD_ALL = {"XLA_FLAGS": f"{os.environ.get('XLA_FLAGS', '')} --xla_gpu_graph_min_graph_size=1"}


def launch_again_and_again():
    # The second mesh has the same shape, so JAX may use one lowering for both.
    for devices in (jax.devices()[:2], jax.devices()[1::-1]):
        program = harness.Program(model.layer, jax.sharding.Mesh(devices, "ep"))
        for step in range(4):
            x, ids, weights, experts = operands = model.operands(step, 2)
            waits = _native.rocm_num_waits()
            got = harness.fetch(program.jitted(*program.put(*operands)))
            assert step == 0 or _native.rocm_num_waits() == waits
            model.assert_close(got, jax.jit(model.dense)(*operands))

    bad = program.put(x, np.full_like(ids, 999), weights, experts)
    assert np.isnan(harness.fetch(program.jitted(*bad))).all()
    with pytest.raises((RuntimeError, ValueError), match=r"expert_ids.* is 999"):
        jax.block_until_ready(program.jitted(*program.put(*operands)))
    harness.assert_same_bits(program(*operands), got)
    return program.jitted.lower(*bad).compile().as_text()


@pytest.mark.parametrize(("processes", "devices"), [(1, 2), (2, 1)])
def test_good_launches_never_wait_and_a_fault_is_raised_by_the_next(processes, devices):
    options = multi_gpu.options(processes, devices, **RECORD_ALL)
    text = launch.run(launch_again_and_again, **options)[0]
    if multi_gpu.real_gpus():
        assert text.count('"moeway_rocm_recorded_') == 3 and "all-gather" not in text


def with_shared_experts(x, ids, weights, experts):
    routing = harness.route(ids, num_experts=jax.lax.axis_size("ep") * len(experts))
    rows, shared = moeway.dispatch(x, routing, meanwhile=lambda: jnp.sinh(x))
    out, shared = moeway.combine(rows**2, routing, weights, meanwhile=lambda: jnp.arctan(shared))
    return out + shared


def programs():
    program = harness.Program(model.with_gradients(with_shared_experts))
    traced = program.jitted.trace(*program.put(*model.operands(0)))
    jax.block_until_ready(program(*model.operands(0)))
    rocm.check()
    for_rocm = traced.lower(lowering_platforms=("rocm",)).as_text()
    return for_rocm, traced.lower().compile().as_text()


def test_the_other_work_lies_between_the_beginning_and_the_end_of_each_exchange():
    lowered, scheduled = launch.run(programs, **multi_gpu.options(devices=2))[0]
    # Each verb of both passes is begun, and two barriers hold the other work before its end.
    marks = r"(beside = dense<1>)|(optimization_barrier)|(moeway_rocm_finish)"
    assert [match.lastindex for match in re.finditer(marks, lowered)] == [1, 2, 2, 3] * 4
    if not multi_gpu.real_gpus():
        return
    # XLA prints a scheduled computation in the order in which it runs.
    steps = ""
    for line in scheduled.partition("ENTRY")[2].splitlines():
        if "custom-call(" in line:
            steps += "[" if "beside = dense<1>" in line else "]" if "_finish" in line else ""
        elif " fusion(" in line:
            steps += "w"
    assert re.fullmatch(r"(w*\[w+\]){4}w*", steps), steps
