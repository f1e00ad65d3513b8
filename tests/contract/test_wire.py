"""`wire=`: rows that are quantised while they travel. The reference's codecs are ml_dtypes'."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import moeway
from support import harness, inputs, reference

wires = pytest.mark.parametrize("wire", reference.WIRES)


def travel(x, wire):
    """What dispatch and combine make of `x`, where each token has one row on the next rank."""
    num_ranks = harness.num_ranks()
    padded = np.concatenate([x, np.zeros((-len(x) % num_ranks, *x.shape[1:]), x.dtype)])
    ids = (np.arange(len(padded), dtype=np.int32) * num_ranks // len(padded) + 1) % num_ranks

    def both(x, ids):
        routing = harness.route(ids, num_experts=num_ranks, capacity=len(x))
        there = moeway.dispatch(x, routing, wire=wire)
        return there, moeway.combine(moeway.dispatch(x, routing), routing, wire=wire)

    there, back = harness.run(both, padded, ids[:, None])
    return np.roll(there, -len(padded) // num_ranks, axis=0)[: len(x)], back[: len(x)]


@wires
def test_every_value_rounds_as_ml_dtypes_does(wire):
    code, block_len = reference.WIRES[wire]
    top = np.float32(ml_dtypes.finfo(code).max)
    # Every bfloat16 in range covers all codes and all ties; their neighbours settle the ties.
    values = (np.arange(2**16, dtype=np.uint32) << 16).view(np.float32)
    values = values[(np.abs(values) < top) & ((np.abs(values) > 2.0**-14) | (values == 0))]
    near = values[values != 0]
    values = np.concatenate([values, np.nextafter(near, top), np.nextafter(near, -top)])
    values = np.resize(values, (len(values) // (block_len - 1) + 1, block_len - 1))
    # The largest value in each block makes its scale one.
    x = np.concatenate([np.full((len(values), 1), top), values], axis=1)

    there, back = travel(x, wire)
    want = x.astype(code)
    assert len(np.unique(want.view(np.uint8))) == (254 if wire.endswith("8") else 16)
    harness.assert_same_bits(there, want.astype(np.float32))
    np.testing.assert_array_equal(back, want.astype(np.float32))


@wires
def test_zeros_keep_their_sign_and_an_infinity_or_a_nan_spoils_only_its_block(wire):
    block_len, largest = reference.WIRES[wire][1], np.finfo(np.float32).max
    x = np.ones((6, block_len + 3), np.float32)
    x[0], x[1] = 0.0, -0.0
    x[2, 1], x[3, 2], x[4, -1] = np.inf, np.nan, -np.inf
    x[5, :2] = largest, -largest

    there, back = travel(x, wire)
    harness.assert_same_bits(there[:2], x[:2])
    spoiled = np.zeros(x.shape, bool)
    spoiled[2:4, :block_len] = spoiled[4, block_len:] = True
    for got in (there, back):
        np.testing.assert_array_equal(np.isnan(got), spoiled)
        np.testing.assert_allclose(got[5, :2], x[5, :2], rtol=0.25 if "mx" in wire else 1e-6)
        np.testing.assert_allclose(got[2:4, block_len:], 1, rtol=1e-6)


@pytest.mark.parametrize(
    ("wire", "dtype", "row"),
    [
        pytest.param("fp8", jnp.bfloat16, (300,), marks=pytest.mark.quick),
        pytest.param("fp4", jnp.float32, (3, 23), marks=pytest.mark.quick),
        ("mxfp8", jnp.float64, (1,)),
        ("mxfp4", jnp.float16, (67,)),
        # The CPU rounds a long row in strips, of at most 1,024 values.
        ("mxfp4", jnp.bfloat16, (1100,)),
    ],
)
def test_quantised_verbs_match_the_reference_and_gradients_are_not_quantised(wire, dtype, row):
    rng, num_ranks = np.random.default_rng(5), harness.num_ranks()
    options = {"num_experts": 2 * num_ranks, "alignment": 2}
    ids = inputs.expert_ids(rng, (num_ranks * 6, 3), 2 * num_ranks)
    plan = reference.route(ids, num_ranks, **options)
    x, rows = (inputs.normal(rng, (n, *row), dtype) for n in (len(ids), len(plan.source)))
    codes, weights = inputs.bits(rng, (len(ids), 5), jnp.float8_e5m2), inputs.normal(rng, ids.shape)

    def verbs(ids, x, codes, rows, weights):
        routing = harness.route(ids, **options)
        scaled, to_x = jax.vjp(lambda x: moeway.dispatch(x, routing, weights, wire=wire), x)
        out, to_rows = jax.vjp(lambda r: moeway.combine(r, routing, weights, wire=wire), rows)
        sent = moeway.dispatch((x, codes, ids), routing, wire=wire)
        return sent, (scaled, out, *to_x(rows), *to_rows(x))

    with jax.enable_x64(dtype == jnp.float64):
        sent, sums = harness.run(verbs, ids, x, codes, rows, weights)
    harness.assert_sums(sent[0], reference.dispatch(x, plan, wire=wire))
    assert not np.array_equal(sent[0], reference.dispatch(x, plan))
    harness.assert_same_bits(sent[1], reference.dispatch(codes, plan))
    harness.assert_same_bits(sent[2], reference.dispatch(ids, plan))
    harness.assert_sums(sums[0], reference.dispatch(x, plan, weights, wire=wire))
    harness.assert_sums(sums[1], reference.combine(rows, plan, weights, wire=wire), wire=wire)
    harness.assert_sums(sums[2], reference.combine(rows, plan, weights))
    harness.assert_sums(sums[3], reference.dispatch(x, plan, weights))
