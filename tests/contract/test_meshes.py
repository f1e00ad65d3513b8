"""The expert axis as any part of a larger mesh."""

import functools
import re

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh
from jax.sharding import PartitionSpec as P

import moeway
from support import harness, inputs, model, reference

dense = jax.jit(model.with_gradients(model.dense))


@pytest.mark.parametrize(
    ("sizes", "axis_name"),
    [
        pytest.param({"dp": 2, "ep": 2}, "ep", marks=[pytest.mark.devices(4), pytest.mark.quick]),
        pytest.param({"ep": 2, "dp": 2}, "ep", marks=pytest.mark.devices(4)),
        pytest.param({"a": 2, "b": 2}, ("b", "a"), marks=pytest.mark.devices(4)),
        pytest.param({"dp": 2, "ep": 1}, "ep", marks=pytest.mark.devices(2)),
        pytest.param({"a": 2, "dp": 2, "b": 3}, ("b", "a"), marks=pytest.mark.devices(12)),
    ],
    ids=str,
)
def test_a_layer_trains_when_all_axes_are_manual(sizes, axis_name):
    mesh, num_groups = harness.mesh(**sizes), sizes.get("dp", 1)
    tokens = P(mesh.axis_names)
    layer = functools.partial(model.layer, axis_name=axis_name)
    program = harness.Program(layer, mesh, in_specs=(tokens, tokens, tokens, P(axis_name)))
    operands = model.operands(0, mesh.size // num_groups, num_groups)
    got = jax.jit(model.with_gradients(program.mapped))(*program.put(*operands))
    model.assert_close(harness.fetch(got), dense(*operands))


@pytest.mark.devices(2)
@pytest.mark.once
@pytest.mark.parametrize("sizes", [{"dp": 1, "ep": 2}, {"dp": 2, "ep": 1}], ids=str)
def test_collectives_serve_where_axes_of_size_one_are_dropped_from_types(sizes):
    x = np.arange(4, dtype=np.float32)

    def round_trip(x):
        routing = harness.route(x.astype(np.int32)[:, None], num_experts=4, backend="xla")
        return moeway.combine(moeway.dispatch(x, routing), routing)

    with jax.remove_size_one_mesh_axis_from_type(True):
        np.testing.assert_array_equal(harness.run(round_trip, x, on=harness.mesh(**sizes)), x)


@pytest.mark.devices(4)
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize("names", [("tp", "ep"), ("ep", "tp")], ids=str)
def test_another_axis_may_stay_automatic_or_explicit_and_split_the_rows(names, axis_type):
    mesh = harness.mesh((axis_type,) * 2, **dict.fromkeys(names, 2))
    x, ids, weights, _ = model.operands(1, 2)

    def round_trip(x, ids, weights):
        routing = harness.route(ids, num_experts=4)
        return moeway.combine(moeway.dispatch(x, routing) ** 2, routing, weights)

    mapped = jax.shard_map(
        round_trip, mesh=mesh, in_specs=P("ep"), out_specs=P("ep"), axis_names={"ep"}
    )

    @jax.jit
    def both_ways(x, ids, weights):
        out, pull_back = jax.vjp(lambda x, weights: mapped(x, ids, weights), x, weights)
        return out, *pull_back(out)

    with jax.set_mesh(mesh):
        operands = harness.put((x, ids, weights), mesh, (P("ep", "tp"), P("ep"), P("ep")))
        got = harness.fetch(both_ways(*operands))
    gain = np.where(ids >= 0, weights, 0).sum(axis=1, keepdims=True)
    out = gain * x**2
    to_weights = np.where(ids >= 0, (out * x**2).sum(axis=1, keepdims=True), 0)
    model.assert_close(got, (out, 2 * gain * x * out, to_weights))


@pytest.mark.devices(4)
def test_one_routing_serves_rows_that_another_manual_axis_splits():
    x, ids, weights, _ = model.operands(2, 2)
    plan = reference.route(ids, 2, num_experts=4)

    def verbs(x, ids, weights):
        routing = harness.route(ids, num_experts=4)
        rows = moeway.dispatch(x, routing)
        return routing, rows, moeway.combine(rows, routing, weights)

    split, whole = P("ep", "tp"), P("ep")
    specs = {"in_specs": (split, whole, whole), "out_specs": (whole, split, split)}
    routing, rows, out = harness.run(verbs, x, ids, weights, on=harness.mesh(ep=2, tp=2), **specs)
    harness.assert_routing(routing, plan)
    harness.assert_same_bits(rows, reference.dispatch(x, plan))
    harness.assert_sums(out, reference.combine(rows, plan, weights))


@pytest.mark.devices(4)
def test_a_layer_works_in_nested_shard_maps():
    mesh, operands = harness.mesh(dp=2, ep=2), model.operands(3, 2, 2)
    inner = jax.shard_map(model.layer, in_specs=P("ep"), out_specs=P("ep"), axis_names={"ep"})
    specs = {"in_specs": (P("dp"), P("dp"), P("dp"), P()), "out_specs": P("dp")}
    got = harness.run(inner, *operands, on=mesh, axis_names={"dp"}, **specs)
    model.assert_close(got, dense(*operands)[0])


def test_a_rank_is_a_position_in_the_mesh_and_not_a_device_id():
    devices = np.roll(harness.mesh().devices, 1)
    ids = inputs.expert_ids(np.random.default_rng(9), (len(devices) * 5, 2), len(devices))
    route = functools.partial(harness.route, num_experts=len(devices))
    got = harness.run(route, ids, on=Mesh(devices, "ep"))
    harness.assert_routing(got, reference.route(ids, len(devices), num_experts=len(devices)))


@pytest.mark.native
def test_a_compiled_layer_gathers_no_tokens():
    program, operands = harness.Program(model.layer), model.operands(0)
    lowered = jax.jit(model.with_gradients(program.mapped)).lower(*program.put(*operands))
    text = lowered.compile().as_text()
    assert "moeway" in text
    # Processes may share a few integers, to match their calls.
    assert not re.search(r"f32\[.*\b(all-gather|all-to-all|collective-permute)(-start)?\(", text)
