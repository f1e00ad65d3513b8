"""The ways to make `grouped_matmul`'s product, and a reference for it."""

import functools

import jax
import numpy as np
import pytest

from moeway._grouped import ways


def groups(sizes, num_rows):
    """`[rows, groups]`: whether each row is in each group."""
    ends = np.cumsum(np.maximum(sizes, 0))
    rows = np.arange(num_rows)[:, None]
    return (ends - np.maximum(sizes, 0) <= rows) & (rows < ends)


def reference(rows, weights, cotangent, sizes):
    """The product and its two gradients, in float64."""
    r, w, c = (np.asarray(x).astype(np.float64) for x in (rows, weights, cotangent))
    out, to_rows, to_weights = np.zeros_like(c), np.zeros_like(r), np.zeros_like(w)
    for idx, own in enumerate(groups(np.int64(sizes), len(r)).T):
        out[own], to_rows[own] = r[own] @ w[idx], c[own] @ w[idx].T
        to_weights[idx] = r[own].T @ c[own]
    return out, to_rows, to_weights


def through(way, rows, weights, cotangent, sizes):
    """The product and its two gradients, all made in one way."""
    product = functools.partial(way, sizes)
    return (
        product(rows, weights, "out", cotangent.dtype),
        product(cotangent, weights, "rows", rows.dtype),
        product(rows, cotangent, "weights", weights.dtype),
    )


through_tiles = functools.partial(through, ways.by_tiles)
through_ragged_dot = functools.partial(through, ways.by_ragged_dot)
through_kernels = functools.partial(through, functools.partial(ways.by_kernels, interpret=True))
HAS_KERNELS = jax.__version_info__ < ways.GROUPS_ON_GPUS
needs_kernels = pytest.mark.skipif(not HAS_KERNELS, reason="this JAX has a grouped product")
