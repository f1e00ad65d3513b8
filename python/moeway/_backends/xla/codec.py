"""The form in which rows travel: their own bits, or the codes and scales of `rust/core/codec.rs`.

Either way they are integers, since XLA may widen a small float on its way and so change a NaN.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np

from moeway import _formats
from moeway._config import FLOATS, Wire


def encode(x: jax.Array, wire: Wire | None) -> tuple[jax.Array, ...]:
    """Matrices with a row for each of the rows of `x`."""
    x = x.reshape(len(x), -1)
    if wire is None or x.dtype not in FLOATS:
        return (to_bits(x),)
    if x.shape[1] % 2 and jax.dtypes.itemsize_bits(_formats.FORMATS[wire].values) == 4:
        x = jnp.pad(x, ((0, 0), (0, 1)))
    return tuple(map(to_bits, _formats.encode(x, wire)))


def decode(
    parts: tuple[jax.Array, ...], wire: Wire | None, like: jax.ShapeDtypeStruct
) -> jax.Array:
    """The matrix that `encode` was given, as it arrives. `like` has its dtype and row shape."""
    if wire is None or like.dtype not in FLOATS:
        return from_bits(parts[0], like.dtype)
    blocks = _formats.FORMATS[wire]
    values, scales = from_bits(parts[0], blocks.values), from_bits(parts[1], blocks.scales)
    return _formats.decode(values, scales, wire)[:, : math.prod(like.shape[1:])].astype(like.dtype)


def to_bits(x: jax.Array) -> jax.Array:
    """Unsigned integers of at least a byte, for any float or 4-bit type. Rows are whole bytes."""
    bits = jax.dtypes.itemsize_bits(x.dtype)
    if bits == 4:
        return jax.lax.bitcast_convert_type(x.reshape(len(x), -1, 2), jnp.uint8)
    if jnp.issubdtype(x.dtype, jnp.floating):
        return jax.lax.bitcast_convert_type(x, jnp.dtype(f"uint{bits}"))
    return x


def from_bits(x: jax.Array, dtype: np.dtype) -> jax.Array:
    """Undoes `to_bits`."""
    return x if x.dtype == dtype else jax.lax.bitcast_convert_type(x, dtype).reshape(len(x), -1)
