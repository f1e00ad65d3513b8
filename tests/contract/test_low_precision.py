"""Rows that stay quantised, and gradients that travel quantised."""

import functools
import types
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import moeway
from support import harness, inputs, reference


def problem(dtype, row, rounding="once", **options):
    """Operands for the verbs, with the routing's `options` and the reference's plan."""
    rng, num_ranks = np.random.default_rng(7), harness.num_ranks()
    options = {"num_experts": 2 * num_ranks, "alignment": 2, **options}
    ids = inputs.expert_ids(rng, (num_ranks * 5, 3), 2 * num_ranks)
    plan = reference.route(ids, num_ranks, **options)
    x, rows = (inputs.normal(rng, (n, *row), dtype) for n in (len(ids), len(plan.source)))
    operands = ids, x, rows, inputs.normal(rng, ids.shape)
    route = functools.partial(harness.route, rounding=rounding, **options)
    return types.SimpleNamespace(operands=operands, plan=plan, route=route)


@pytest.mark.parametrize(
    ("wire", "dtype", "row"),
    [
        pytest.param("mxfp8", jnp.bfloat16, (600,), marks=pytest.mark.quick),
        ("fp4", jnp.bfloat16, (2, 32)),
        ("mxfp4", jnp.float16, (3, 23)),
        ("fp8", jnp.float32, ()),
    ],
)
def test_rows_stay_as_they_travelled_and_their_gradient_is_wide(wire, dtype, row):
    job = problem(dtype, row)
    _, x, rows, _ = job.operands
    x[1:2].flat[0], cotangent = np.inf, (rows * 2**-12).astype(dtype)

    def verbs(ids, x, cotangent):
        def send(x):
            got, same = moeway.dispatch((x, ids), job.route(ids), wire=wire, dequantize=False)
            return got.dequantize(), (got.without_gradient(), same)

        restored, pull_back, (got, same) = jax.vjp(send, x, has_aux=True)
        return got, same, restored, *pull_back(cotangent)

    got, same, restored, gradient = harness.run(verbs, job.operands[0], x, cotangent)
    assert (got.format, got.dtype, got.shape) == (wire, dtype, rows.shape)
    wanted = reference.encode(x.reshape(len(x), -1), wire)
    for array, want in zip((got.values, got.scales), wanted, strict=True):
        harness.assert_same_bits(array.reshape(len(rows), -1), reference.dispatch(want, job.plan))
    harness.assert_same_bits(same, reference.dispatch(job.operands[0], job.plan))
    want = reference.dispatch(x, job.plan, wire=wire)
    np.testing.assert_array_equal(restored.astype("f"), want.astype("f"))
    harness.assert_sums(gradient, reference.combine(cotangent, job.plan))


@pytest.mark.parametrize(
    ("wire", "dtype", "rounding"),
    [
        pytest.param("fp8", jnp.bfloat16, "once", marks=pytest.mark.quick),
        ("mxfp4", jnp.float32, "twice"),
    ],
)
def test_every_cotangent_travels_in_the_grad_wire(wire, dtype, rounding):
    job = problem(dtype, (150,), rounding=rounding)
    (_, x, rows, weights), plan = job.operands, job.plan

    def verbs(ids, x, rows, weights):
        routing = job.route(ids)

        def send(x, weights=None, **options):
            return moeway.dispatch(x, routing, weights, grad_wire=wire, **options)

        def back(rows, weights=None):
            return moeway.combine(rows, routing, weights, grad_wire=wire)

        def pull(fn, cotangent, *operands):
            return jax.vjp(fn, *operands)[1](cotangent)

        return {
            "forward": (send(x), *jax.jvp(send, [x], [x])),
            "dispatch": pull(send, rows, x),
            "kept": pull(lambda x: send(x, wire="fp8", dequantize=False).dequantize(), rows, x),
            "weighted dispatch": pull(functools.partial(send, wire="fp8"), rows, x, weights),
            "combine": pull(back, x, rows),
            "weighted combine": pull(back, x, rows, weights),
            "weights alone": pull(functools.partial(back, rows), x, weights),
        }

    got = harness.run(verbs, *job.operands)
    for exact in got["forward"]:
        harness.assert_same_bits(exact, reference.dispatch(x, plan))
    for name, factors in (("dispatch", None), ("kept", None), ("weighted dispatch", weights)):
        want = reference.combine(rows, plan, factors, wire=wire, rounding=rounding)
        harness.assert_sums(got[name][0], want, name, wire=wire)
        assert not np.array_equal(got[name][0], reference.combine(rows, plan, factors))
    for name, factors in (("combine", None), ("weighted combine", weights)):
        harness.assert_sums(got[name][0], reference.dispatch(x, plan, factors, wire=wire), name)
    for name, format in (
        ("weighted dispatch", "fp8"),
        ("weighted combine", wire),
        ("weights alone", wire),
    ):
        want = reference.dot(reference.quantise(x, format), rows, plan)
        np.testing.assert_allclose(got[name][-1], want, atol=1e-4, err_msg=name)


def test_weights_go_into_the_scales_of_rows_that_stay_quantised():
    job = problem(jnp.float32, (40,))
    (_, x, rows, weights), plan = job.operands, job.plan

    def verbs(ids, x, rows, weights):
        def send(x, weights):
            return moeway.dispatch(x, job.route(ids), weights, wire="fp4", dequantize=False)

        restored, pull_back = jax.vjp(lambda *it: send(*it).dequantize(), x, weights)
        return restored, *pull_back(rows)

    restored, to_x, to_weights = harness.run(verbs, *job.operands)
    close = functools.partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-4)
    close(restored, reference.dispatch(x, plan, weights, wire="fp4"))
    close(to_x, reference.combine(rows, plan, weights))
    close(to_weights, reference.dot(reference.quantise(x, "fp4"), rows, plan))


def test_quantized_experts_are_fetched_narrow_and_get_a_wide_gradient():
    job = problem(jnp.bfloat16, (4,), spares=2)
    ids = np.tile(np.int32([0, 1, 0]), (len(job.operands[0]), 1))
    w = inputs.normal(np.random.default_rng(1), (2 * harness.num_ranks(), 40, 3), jnp.bfloat16)

    def verbs(ids, w):
        routing, narrow = job.route(ids), functools.partial(moeway.quantize, format="int8", axis=1)
        got, to_w = jax.vjp(lambda w: moeway.fetch_experts(narrow(w), routing).dequantize(), w)
        want, wanted = jax.vjp(lambda w: moeway.fetch_experts(w, routing), narrow(w).dequantize())
        return (got, *to_w(got)), (want, *wanted(got)), routing.group_experts[2:]

    got, want, borrowed = harness.run(verbs, ids, w)
    assert (borrowed >= 0).any()
    jax.tree.map(harness.assert_same_bits, got, want)


@pytest.mark.once
def test_a_layer_in_fp8_under_transformations_is_the_one_that_restores_its_rows():
    job = problem(jnp.float32, (64,))

    def derivatives(dequantize, ids, x, _, weights):
        def layer(x, weights):
            routing = job.route(ids)
            options = {"wire": "mxfp8", "grad_wire": "fp8", "meanwhile": lambda: jnp.cos(x)}
            rows, shared = moeway.dispatch(x, routing, dequantize=dequantize, **options)
            rows = rows if dequantize else rows.dequantize()
            return moeway.combine(rows**2, routing, weights, **options)[0] + shared

        def loss(x, weights):
            step = jax.checkpoint(lambda x, _: (layer(x, weights), None))
            return jax.lax.scan(step, x, length=2)[0].sum()

        def second(x):
            return jax.jvp(jax.grad(loss, (0, 1)), (x, weights), (x, weights))

        return jax.vmap(second, out_axes=1)(jnp.stack([x, -x / 2]))

    kept, restored = (
        harness.run(functools.partial(derivatives, it), *job.operands) for it in (False, True)
    )
    for got, want in zip(jax.tree.leaves(kept), jax.tree.leaves(restored), strict=True):
        assert np.abs(want).max() > 1
        np.testing.assert_allclose(got, want, atol=1e-5 * np.abs(want).max())


@pytest.mark.once
def test_no_wide_buffer_is_made_for_rows_that_stay_quantised():
    job = problem(jnp.float32, (4096,), capacity=1024)

    def send(ids, x):
        rows = moeway.dispatch(x, job.route(ids), wire="fp8", dequantize=False)
        return jax.lax.optimization_barrier(rows).values[:1]

    program = harness.Program(send)
    compiled = program.jitted.lower(*program.put(*job.operands[:2])).compile()
    assert 1024 * 4096 <= compiled.memory_analysis().temp_size_in_bytes < 2 * 1024 * 4096


def trace(fn):
    job = problem(jnp.float32, (32,))
    program = harness.Program(lambda ids, x, rows, w: fn(x, job.route(ids), rows, w))
    return program.jitted.trace(*program.put(*job.operands))


@pytest.mark.once
def test_the_gradient_of_a_plain_fp8_array_comes_with_a_warning():
    def mean(x, routing):
        rows, scales = moeway.dispatch((x.astype(jnp.float8_e4m3fn), x[:, :1]), routing)
        return (rows.astype(x.dtype) * scales).mean()

    with pytest.warns(UserWarning, match="float8_e4m3fn.*dequantize=False") as caught:
        trace(lambda x, routing, *_: jax.grad(mean)(x, routing))
    assert [warning.filename for warning in caught] == [__file__]
    with warnings.catch_warnings(action="error"):
        trace(lambda x, routing, *_: mean(x, routing)[None])


@pytest.mark.once
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, r, *_: moeway.dispatch(x, r, dequantize=False), 'pass one, as wire="fp8"'),
        (lambda x, r, *_: moeway.dispatch(x, r, dequantize="no"), "must be True or False"),
        (lambda x, r, *_: moeway.dispatch(x, r, grad_wire="int8"), "grad_wire must be one of"),
        (lambda x, r, *_: moeway.dispatch(moeway.quantize(x, "fp8", 0), r), "its first axis"),
        (lambda x, r, rows, _: moeway.combine(moeway.quantize(rows, "fp8"), r), "dequantize()"),
        (
            lambda x, r, _, w: moeway.dispatch(x, r, w, wire="mxfp8", dequantize=False),
            "powers of two",
        ),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        trace(call)
