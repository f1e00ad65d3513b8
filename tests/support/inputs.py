"""Seeded random operands, and a way to spoil one."""

import ml_dtypes
import numpy as np


def expert_ids(rng, shape, num_experts):
    """int32 ids, skewed by a random amount, with repeats and a random share of negative ones."""
    popularity = rng.dirichlet(np.full(num_experts, rng.choice([0.1, 1, 10])))
    ids = rng.choice(num_experts, shape, p=popularity)
    unrouted = rng.random(shape) < rng.choice([0, 0.2, 0.7])
    return np.where(unrouted, rng.choice([-1, -7, -(2**31)], shape), ids).astype(np.int32)


def normal(rng, shape, dtype=np.float32):
    """Values of a standard normal distribution."""
    return rng.standard_normal(shape).astype(dtype)


def bits(rng, shape, dtype):
    """Any bit patterns of a dtype, NaNs with payloads included."""
    dtype = np.dtype(dtype)
    if dtype == np.bool_:
        return rng.random(shape) < 0.5
    width = 8
    if dtype.itemsize == 1:
        width = (ml_dtypes.iinfo if "int" in dtype.name else ml_dtypes.finfo)(dtype).bits
    return rng.integers(0, 2**width, (*shape, dtype.itemsize), np.uint8).view(dtype)[..., 0]


def changed(array, at, value):
    """A copy of `array` with `value` at the index `at`."""
    array = array.copy()
    array[at] = value
    return array
