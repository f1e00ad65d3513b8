"""`jax.export`, and the programs that an earlier release exported.

The fixtures are never regenerated: users' saved programs cannot be either. Each holds `everything`
for two ranks, as release 0.1.0 exported it from one process, from two, with `backend="xla"`, for
ROCm, and on the emulator. `python -m contract.test_export FILE`, run in tests/, writes another.
The fixture `takes_routing` differs: it holds only `moeway.dispatch`, and takes the routing that the
others return.
"""

import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest

import moeway
from support import harness, launch, model, reference

FIXTURES = Path(__file__).with_name("exported-0.1.0")
OPTIONS = {"capacity": 12, "alignment": 2, "on_overflow": "drop"}


def everything(x, ids, weights):
    """A rank's function that binds all four primitives."""
    routing = harness.route(ids, num_experts=2 * jax.lax.axis_size("ep"), **OPTIONS)
    rows = moeway.dispatch(x, routing, wire="fp8")
    out, pull_back = jax.vjp(lambda rows, w: moeway.combine(rows, routing, w), rows, weights)
    return routing, rows, out, *pull_back(x)


def export(num_ranks):
    program = harness.Program(everything, harness.mesh(ep=num_ranks))
    checks = moeway.export_checks()
    operands = program.put(*model.operands(0, num_ranks)[:3])
    return jax.export.export(program.jitted, disabled_checks=checks)(*operands).serialize()


def check(serialized, num_ranks, edit=lambda exported: exported):
    """Runs an exported `everything`, after `edit` has changed it, against the reference."""
    x, ids, weights, _ = model.operands(1, num_ranks)
    operands = harness.put((x, ids, weights), harness.mesh(ep=num_ranks))
    got = edit(jax.export.deserialize(bytearray(serialized))).call(*operands)
    routing, rows, out, to_rows, to_weights = harness.fetch(got)
    plan = reference.route(ids, num_ranks, num_experts=2 * num_ranks, **OPTIONS)
    harness.assert_routing(routing, plan, reference.FIELDS[: 6 if routing.ok is None else None])
    harness.assert_sums(rows, reference.dispatch(x, plan, wire="fp8"))
    harness.assert_sums(out, reference.combine(rows, plan, weights))
    harness.assert_sums(to_rows, reference.dispatch(x, plan, weights))
    model.assert_close(to_weights, reference.dot(x, rows, plan).astype(np.float32))


def test_an_exported_program_runs_after_serialisation():
    check(export(harness.num_ranks()), harness.num_ranks())


@pytest.mark.once
def test_an_exported_layer_may_take_rounds_and_return_stats():
    mesh, (x, ids, _, _) = harness.mesh(ep=2), model.operands(0, 2)
    options = {"num_experts": 4, "on_overflow": "repeat", "capacity": 2, "return_stats": True}

    @jax.jit
    def layer(x, ids):
        return moeway.moe(
            lambda _, rows, sizes: rows, (), x, ids, None, axis_name="ep", mesh=mesh, **options
        )

    operands = harness.put((x, ids), mesh)
    saved = jax.export.export(layer, disabled_checks=moeway.export_checks())(*operands).serialize()
    out, stats = jax.export.deserialize(saved).call(*operands)
    asked = (ids[..., None] == np.arange(4)).any(1)
    model.assert_close(out, x * asked.sum(1, np.float32)[:, None])
    assert stats.expert_demand.tolist() == asked.sum(0).tolist()


def check_fixtures(*names):
    for name in names:
        # XLA's back end adds in another order.
        with mock.patch.object(harness, "EXACT", name != "xla"):
            check((FIXTURES / f"{name}.jax").read_bytes(), 2)


@pytest.mark.once
def test_the_programs_that_release_0_1_0_exported_run_in_one_process():
    check_fixtures("one_process", "two_processes", "xla")


@pytest.mark.once
def test_the_programs_that_release_0_1_0_exported_run_in_two_processes():
    launch.run(check_fixtures, "one_process", "two_processes", "xla")


@pytest.mark.once
def test_routings_pass_both_ways_between_this_release_and_programs_of_0_1_0():
    def load(name):
        return jax.export.deserialize(bytearray((FIXTURES / f"{name}.jax").read_bytes())).call

    mesh, (x, ids, weights, _) = harness.mesh(ep=2), model.operands(1, 2)
    want = reference.dispatch(x, reference.route(ids, 2, num_experts=4, **OPTIONS))
    x, ids, weights = harness.put((x, ids, weights), mesh)
    new = harness.Program(lambda ids: harness.route(ids, num_experts=4, **OPTIONS), mesh).jitted(
        ids
    )
    old = load("one_process")(x, ids, weights)[0]
    for dispatch in load("takes_routing"), harness.Program(moeway.dispatch, mesh).jitted:
        for routing in old, new:
            harness.assert_same_bits(np.asarray(dispatch(x, routing)), want)


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 2)
    # Otherwise the program records the paths of its source files.
    jax.config.update("jax_traceback_in_locations_limit", 0)
    Path(sys.argv[1]).write_bytes(export(2))
