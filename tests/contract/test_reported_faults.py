"""The smallest inputs that have broken other libraries of this kind."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import moeway
from support import harness, reference


@pytest.fixture(scope="module")
def identity_layer():
    """Runs a layer in which each rank has two tokens, and two experts that change nothing.

    The tokens of rank 0 choose `ids`, and all others choose the expert `rest`. A call returns the
    tokens, the routing, the output and the gradient of the weights.
    """
    num_ranks = harness.num_ranks()
    x = np.arange(1, 1 + num_ranks * 6, dtype=np.float32).reshape(-1, 3)

    def layer(x, ids, weights):
        routing = harness.route(ids, num_experts=2 * num_ranks)
        rows = moeway.dispatch(x, routing)
        out, pull_back = jax.vjp(lambda weights: moeway.combine(rows, routing, weights), weights)
        return routing, out, *pull_back(jnp.ones_like(out))

    def run(ids, weights=(0.5, 0.5), rest=-1):
        all_ids = np.full((len(x), 2), rest, np.int32)
        all_ids[:2] = ids
        return x, *program(x, all_ids, np.tile(np.float32(weights), (len(x), 1)))

    program = harness.Program(layer)
    return run


@pytest.mark.quick
def test_idle_ranks_finish_every_round(identity_layer):
    for _ in range(2):
        x, routing, out, _ = identity_layer(0, rest=0)
        assert routing.num_rows[0] == len(x) and not routing.num_rows[1:].any()
        np.testing.assert_array_equal(out, x)
    for ids in (0, -1):
        x, _, out, _ = identity_layer(ids)
        np.testing.assert_array_equal(out[:2], x[:2] * (ids == 0))
        assert not out[2:].any()


@pytest.mark.quick
def test_minus_one_does_not_wrap_to_the_last_expert(identity_layer):
    x, routing, out, _ = identity_layer([[-1, -1], [0, -1]], weights=(1, np.nan))
    assert routing.group_sizes[0] == routing.group_sizes.sum() == 1
    np.testing.assert_array_equal(out[:2], [0 * x[0], x[1]])


@pytest.mark.quick
def test_a_repeated_id_shares_a_row_and_keeps_both_weights(identity_layer):
    x, routing, out, to_weights = identity_layer([[1, 1], [3, 3]], weights=(0.25, 0.75))
    assert routing.num_rows.sum() == 2
    np.testing.assert_array_equal(out[:2], x[:2])
    np.testing.assert_array_equal(to_weights[:2], [[6, 6], [15, 15]])


@pytest.mark.quick
def test_weights_are_applied_exactly_once(identity_layer):
    x, _, out, _ = identity_layer([[0, 1], [2, 3]], weights=(0.2, 0.3))
    np.testing.assert_allclose(out[:2], x[:2] / 2, rtol=1e-6)


@pytest.mark.quick
def test_the_weight_gradient_of_ones_is_the_width():
    ids = np.arange(harness.num_ranks(), dtype=np.int32)[::-1, None].copy()
    dtypes, widths = (np.float32, jnp.bfloat16, np.float16), (1, 9, 70)
    ones = [np.ones((len(ids), width), dtype) for dtype in dtypes for width in widths]

    def gradients(ones, ids):
        routing = harness.route(ids, num_experts=harness.num_ranks())

        def gradient(x, rows):
            weights = jnp.ones_like(ids, np.float32)
            return jax.vjp(lambda weights: moeway.combine(rows, routing, weights), weights)[1](x)[0]

        return list(map(gradient, ones, moeway.dispatch(ones, routing)))

    for x, gradient in zip(ones, harness.run(gradients, ones, ids), strict=True):
        assert (gradient == x.shape[1]).all(), (x.dtype, x.shape, gradient)


def test_a_small_capacity_drops_and_reports_it():
    num_ranks, capacities = harness.num_ranks(), (1, 63, 64, 65)
    ids = np.full((num_ranks * 40, 1), num_ranks - 1, np.int32)
    x = np.arange(1, 1 + len(ids) * 3, dtype=np.float32).reshape(-1, 3)
    options = [{"num_experts": num_ranks, "capacity": c, "on_overflow": "drop"} for c in capacities]

    def round_trips(x, ids):
        routings = [harness.route(ids, **option) for option in options]
        return [(r, moeway.combine(moeway.dispatch(x, r), r)) for r in routings]

    for (routing, out), option in zip(harness.run(round_trips, x, ids), options, strict=True):
        harness.assert_routing(routing, reference.route(ids, num_ranks, **option))
        assert (routing.demand[-1], routing.num_rows[-1]) == (len(ids), routing.capacity)
        np.testing.assert_array_equal(out, x * (np.arange(len(x)) < routing.capacity)[:, None])
