"""The handle of a symmetric array."""

import dataclasses
import math
import operator
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class SymmetricArray:
    """A handle for an array of which every PE has its own copy. `malloc` makes one.

    It holds none of the contents; read those with `get` or `view`. It is a pytree with one small
    leaf, so it can be an argument or a result of `jax.jit`, or a carry of `jax.lax.scan`. One
    compiled program serves all arrays of the same shape and dtype.
    """

    handle: Any
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    dtype: np.dtype = dataclasses.field(metadata={"static": True})

    @property
    def size(self) -> int:
        """The number of elements in one PE's copy."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The number of bytes in one PE's copy."""
        return self.size * self.dtype.itemsize

    def __repr__(self) -> str:
        return f"SymmetricArray({self.dtype}{list(self.shape)})"


def checked(array: SymmetricArray) -> SymmetricArray:
    """Refuses anything but a symmetric array."""
    if not isinstance(array, SymmetricArray):
        raise TypeError(f"expected an array from shmem.malloc, not {type(array).__name__}")
    return array


def words(array: SymmetricArray) -> list[int]:
    """The handle as Python integers. It waits for the program that returns it, if any."""
    return np.asarray(checked(array).handle).tolist()


def as_shape(shape: int | Sequence[int]) -> tuple[int, ...]:
    """Reads a shape as NumPy does."""
    dims = tuple(map(operator.index, shape if isinstance(shape, Sequence) else [shape]))
    if any(dim < 0 for dim in dims):
        raise ValueError(f"a shape cannot be negative, but this is {dims}")
    return dims
