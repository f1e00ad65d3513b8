"""Derivatives of any order, against a dense model and against the reference."""

import collections
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import moeway
from support import WHOLE, harness, inputs, model, reference


@pytest.mark.parametrize(
    ("gate_first", "options"),
    [
        pytest.param(False, {"capacity": 8, "alignment": 2}, marks=pytest.mark.quick, id="drops"),
        pytest.param(True, {}, id="gate first"),
    ],
)
def test_gradients_match_a_dense_model_for_one_cotangent_after_another(gate_first, options):
    options = {"on_overflow": "drop", **options}
    program = harness.Program(functools.partial(model.layer, gate_first=gate_first, **options))
    sharded = jax.jit(model.with_gradients(program.mapped))
    dense = jax.jit(model.with_gradients(functools.partial(model.dense, gate_first=gate_first)))
    for seed in range(3):
        x, ids, weights, experts = model.operands(seed)
        kept = reference.route(ids, harness.num_ranks(), num_experts=len(experts), **options).kept
        assert gate_first or (kept != (ids >= 0)).any()
        weights[~kept] = np.nan

        got = harness.fetch(sharded(*program.put(x, ids, weights, experts)))
        model.assert_close(got, dense(x, np.where(kept, ids, -1), weights, experts))
        assert not got[2][~kept].any()


def test_ids_and_routings_may_come_out_of_a_custom_vjp():
    @jax.custom_vjp
    def gate(weights, tables):
        return weights, tables

    gate.defvjp(lambda *args: (args, None), lambda _, cotangents: (cotangents[0], None))

    def layer(x, ids, weights, experts):
        weights, ids = gate(weights, ids)
        routing = harness.route(ids, num_experts=len(experts) * jax.lax.axis_size("ep"))
        weights, routing = gate(weights, routing)
        rows = jnp.einsum("ri,rio->ro", moeway.dispatch(x, routing), experts[routing.expert])
        return moeway.combine(jnp.tanh(rows), routing, weights)

    operands = model.operands(0)
    with jax.default_matmul_precision("highest"):
        got = harness.run(model.with_gradients(layer), *operands)
    model.assert_close(got, jax.jit(model.with_gradients(model.dense))(*operands))


@pytest.mark.parametrize("gate_first", [False, True][: 1 + WHOLE])
def test_derivatives_of_higher_order_match_a_dense_model(gate_first):
    def derivatives(layer):
        def loss(params, ids):
            x, weights, experts = params
            return jnp.sum(layer(x, ids, weights, experts) ** 2)

        def compute(x, ids, weights, experts):
            params = (x, weights, experts)
            tangents = jax.tree.map(jnp.sin, params)
            gradient = functools.partial(jax.grad(loss), ids=ids)
            return {
                "jvp": jax.jvp(lambda x, w, e: layer(x, ids, w, e), params, tangents)[1],
                "jvp of grad": jax.jvp(gradient, (params,), (tangents,))[1],
                "grad of grad": jax.vjp(gradient, params)[1](tangents),
            }

        return jax.jit(compute)

    layer, dense = (functools.partial(f, gate_first=gate_first) for f in (model.layer, model.dense))
    program, operands = harness.Program(layer), model.operands(0)
    got = harness.fetch(derivatives(program.mapped)(*program.put(*operands)))
    model.assert_close(got, derivatives(dense)(*operands))


@pytest.mark.quick
def test_asking_for_the_gradient_of_the_weights_changes_no_other_bits():
    rng, num_ranks = np.random.default_rng(9), harness.num_ranks()
    options = {"num_experts": 2 * num_ranks, "alignment": 2}
    ids = rng.integers(-1, 2 * num_ranks, (num_ranks * 5, 3), np.int32)
    plan = reference.route(ids, num_ranks, **options)
    x, rows = (inputs.normal(rng, (n, 2, 301), jnp.bfloat16) for n in (len(ids), len(plan.source)))
    weights = inputs.normal(rng, ids.shape)
    rows[plan.source < 0], weights[~plan.kept] = np.nan, np.nan

    def gradients(ids, x, rows, weights):
        routing = harness.route(ids, **options)
        both = jax.vjp(lambda r, w: moeway.combine(r, routing, w), rows, weights)[1](x)
        (alone,) = jax.vjp(lambda w: moeway.combine(rows, routing, w), weights)[1](x)
        scaled, _ = jax.vjp(lambda w: moeway.dispatch(x, routing, w), weights)
        return *both, alone, scaled.astype(np.float32)

    to_rows, to_weights, alone, scaled = harness.run(gradients, ids, x, rows, weights)
    want = reference.dispatch(x, plan, weights)
    harness.assert_sums(to_rows, want)
    harness.assert_sums(scaled, want.astype(np.float32))
    harness.assert_sums(to_weights, alone)
    model.assert_close(to_weights, reference.dot(x, rows, plan).astype(np.float32))


@pytest.mark.once
@pytest.mark.parametrize(
    ("gate_first", "used", "want"),
    [
        (False, slice(None), {"dispatch": 2, "combine": 2}),
        (True, slice(None), {"dispatch": 2, "combine": 2}),
        (False, slice(1, 2), {"dispatch": 2, "combine": 1}),
        (False, slice(2, 3), {"dispatch": 1, "dot": 1}),
    ],
    ids=["all", "all, gate first", "tokens alone", "weights alone"],
)
def test_the_gradient_of_the_weights_adds_no_call_at_full_width(gate_first, used, want):
    layer = model.with_gradients(functools.partial(model.layer, gate_first=gate_first))
    program = harness.Program(lambda *operands: layer(*operands)[used])
    text = program.jitted.lower(*model.operands(0, hidden=77)).compile().as_text()
    # An operand's shape is among the call's layouts.
    calls = re.findall(r'custom_call_target="moeway_(\w+)".*f32\[\d+,77\]', text)
    assert collections.Counter(calls) == want
    assert ("moeway_dot" in text) == (used != slice(1, 2))


@pytest.mark.parametrize(
    ("layout", "dtype", "width"), [("expert", jnp.bfloat16, 600), ("rank", jnp.float64, 5)]
)
def test_dispatch_and_combine_are_each_others_transpose(layout, dtype, width):
    rng, num_ranks = np.random.default_rng(6), harness.num_ranks()
    options = {"num_experts": 2 * num_ranks, "layout": layout}
    ids = inputs.expert_ids(rng, (num_ranks * 7, 4), 2 * num_ranks)
    plan = reference.route(ids, num_ranks, **options)
    x, rows = (inputs.normal(rng, (n, width), dtype) for n in (len(ids), len(plan.source)))
    weights = inputs.normal(rng, ids.shape)
    rows[plan.source < 0] = np.nan

    def transposes(ids, x, rows, weights):
        routing = harness.route(ids, **options)
        (to_x,) = jax.linear_transpose(lambda x: moeway.dispatch(x, routing), x)(rows)
        (to_rows,) = jax.linear_transpose(lambda rows: moeway.combine(rows, routing), rows)(x)
        _, weighted = jax.vjp(lambda x, w: moeway.dispatch(x, routing, w), x, weights)
        return to_x, to_rows, *weighted(rows)

    with jax.enable_x64(dtype == jnp.float64):
        to_x, to_rows, weighted_to_x, to_weights = harness.run(transposes, ids, x, rows, weights)
    harness.assert_sums(to_x, reference.combine(rows, plan))
    harness.assert_same_bits(to_rows, reference.dispatch(x, plan))
    harness.assert_sums(weighted_to_x, reference.combine(rows, plan, weights))
    model.assert_close(to_weights, reference.dot(x, rows, plan).astype(np.float32))


@pytest.mark.once
@pytest.mark.parametrize("sizes", [{"tokens": 0}, {"top_k": 0}, {"hidden": 0}])
def test_empty_operands_have_gradients_of_their_own_shapes(sizes):
    layer = model.with_gradients(functools.partial(model.layer, gate_first=True))
    x, ids, weights, experts = model.operands(0, **sizes)
    got = jax.eval_shape(harness.Program(layer).mapped, x, ids, weights, experts)
    assert [array.shape for array in got] == [x.shape, x.shape, weights.shape, experts.shape]


def test_gradients_reach_each_inexact_leaf_of_a_pytree():
    rng, num_ranks = np.random.default_rng(7), harness.num_ranks()
    ids = rng.integers(-1, 2 * num_ranks, (num_ranks * 4, 2), np.int32)
    plan = reference.route(ids, num_ranks, num_experts=2 * num_ranks)
    ones = [np.ones((len(ids), 2), d) for d in (np.float32, np.complex64, jnp.float8_e4m3fn)]

    def count_rows(ids, leaves, unused):
        routing = harness.route(ids, num_experts=2 * num_ranks)
        rows, pull_back = jax.vjp(
            lambda *xs: moeway.dispatch((ids, *xs), routing)[1], leaves, unused
        )
        return pull_back(rows)

    with pytest.warns(UserWarning, match="is rounded to float8_e4m3fn"):
        gradients, unused = harness.run(count_rows, ids, ones, ones[0])
    counts = reference.combine(np.ones((len(plan.source), 2), np.float32), plan)
    for gradient, leaf in zip(gradients, ones, strict=True):
        harness.assert_same_bits(gradient, counts.astype(leaf.dtype))
    assert not unused.any()
