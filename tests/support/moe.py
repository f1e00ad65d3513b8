"""A small layer for the tests of `moeway.moe`, and the same layer with no exchange."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import moeway
from support import harness, inputs

NUM_EXPERTS, HIDDEN = 4, 6
#: Options with which crowded operands take several rounds.
ROUNDS = {"on_overflow": "repeat", "capacity": 3}
#: Options that combine chunks, spares and rounds.
EVERYTHING = {"chunks": 2, "spares": 1, "on_overflow": "repeat", "capacity": 2}

#: A case of a parametrised test that `make test` leaves to `make test-long`.
long = functools.partial(pytest.param, marks=pytest.mark.long)


def experts(w, rows, group_sizes):
    return jnp.tanh(moeway.grouped_matmul(rows, w, group_sizes))


def dense(w, x, ids, weights):
    """The layer in NumPy, or in JAX if it is being traced."""
    xp = jnp if any(isinstance(a, jax.core.Tracer) for a in (w, x, ids, weights)) else np
    outputs = xp.tanh(xp.einsum("...h,...kho->...ko", x, xp.asarray(w)[ids]))
    return (outputs * (weights * (ids >= 0))[..., None]).sum(-2)


def operands(*token_shape, hidden=HIDDEN, outputs=4, num_experts=NUM_EXPERTS):
    """Global `w`, `x`, `ids` and `weights`, with three slots a token."""
    rng = np.random.default_rng(0)
    ids = rng.integers(-1, num_experts, (*token_shape, 3), np.int32)
    w = inputs.normal(rng, (num_experts, hidden, outputs))
    return w, inputs.normal(rng, (*token_shape, hidden)), ids, inputs.normal(rng, ids.shape)


def crowded(*token_shape, **sizes):
    """Operands with which the first rank overflows any capacity but the worst case."""
    w, x, ids, weights = operands(*token_shape, **sizes)
    ids[..., :2] = 0, 1
    return w, x, ids, weights


def layer(expert_fn, *operands, **options):
    """`moeway.moe` on the axis "ep", by default of a mesh of two devices."""
    options = {"axis_name": "ep", "mesh": harness.mesh(ep=2), **options}
    return moeway.moe(expert_fn, *operands, **options)


def assert_close(got, want):
    np.testing.assert_allclose(got, want, atol=1e-5, strict=True)
