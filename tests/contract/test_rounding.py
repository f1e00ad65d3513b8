"""`rounding="twice"`: each rank sums the rows that it holds of a token."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import moeway
from support import WHOLE, harness, inputs, model, reference

CASES = [
    pytest.param(jnp.bfloat16, None, {"capacity": 16, "alignment": 2}, marks=pytest.mark.quick),
    (jnp.float32, "fp8", {}),
]
LONG_CASES = [
    (jnp.float16, "fp4", {"spares": 3, "capacity": 28}),
    (jnp.float64, None, {}),
    (jnp.bfloat16, "fp8", {"layout": "rank"}),
]


@pytest.mark.parametrize(("dtype", "wire", "options"), CASES + LONG_CASES * WHOLE)
def test_combine_and_the_transpose_of_dispatch_match_the_reference(dtype, wire, options):
    rng, num_ranks = np.random.default_rng(12), harness.num_ranks()
    options = {"num_experts": 3 * num_ranks, "on_overflow": "drop", **options}
    ids = rng.integers(-1, 3 * num_ranks, (num_ranks * 7, 5), np.int32)
    ids[0] = -1
    plan = reference.route(ids, num_ranks, **options)
    rows = inputs.normal(rng, (len(plan.source), 2, 70), dtype)
    weights = None if "layout" in options else inputs.normal(rng, ids.shape)
    rows[plan.source < 0] = np.nan
    if weights is not None:
        weights[~plan.kept] = np.nan

    def sums(ids, rows, weights):
        routing = harness.route(ids, rounding="twice", **options)
        out = moeway.combine(rows, routing, weights, wire=wire)
        return out, *jax.linear_transpose(lambda x: moeway.dispatch(x, routing), out)(rows)

    with jax.enable_x64(dtype == jnp.float64):
        out, to_x = harness.run(sums, ids, rows, weights)
    want = reference.combine(rows, plan, weights, wire=wire, rounding="twice")
    harness.assert_sums(out, want, wire=wire)
    harness.assert_sums(to_x, reference.combine(rows, plan, rounding="twice"))


@pytest.mark.quick
def test_a_ranks_sum_is_rounded_before_it_is_added_through_moe():
    # Experts 0 and 1 share a rank, where 256 + 1 rounds to 256 in bfloat16.
    num_ranks = harness.num_ranks()
    ids = np.tile(np.int32([0, 2 * num_ranks - 1, 1]), (num_ranks, 1))
    x, weights = np.ones((num_ranks, 3), jnp.bfloat16), np.float32([[256, -256, 1]] * num_ranks)
    options = {"axis_name": "ep", "num_experts": 2 * num_ranks, "backend": harness.BACKEND}

    @jax.jit
    def layer(*operands):
        return moeway.moe(
            lambda _, rows, __: rows, (), *operands, mesh=mesh, rounding="twice", **options
        )

    mesh = harness.mesh()
    assert not harness.fetch(layer(*harness.put((x, ids, weights), mesh))).any()


@pytest.mark.once
def test_an_unknown_rounding_is_refused():
    with pytest.raises(ValueError, match=r"rounding must be .*'twice'.*thrice"):
        harness.run(lambda *operands: model.layer(*operands, rounding="thrice"), *model.operands(0))
