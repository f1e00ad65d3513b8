"""A small layer for the tests of `moeway.moe`, and the same layer with no exchange."""

import jax
import jax.numpy as jnp
import numpy as np

import moeway
from support import inputs

NUM_EXPERTS, HIDDEN = 4, 6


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


def assert_close(got, want):
    np.testing.assert_allclose(got, want, atol=1e-5, strict=True)
