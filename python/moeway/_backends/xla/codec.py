"""The form in which rows travel: their own bits, or the codes and scales of `rust/core/codec.rs`.

Either way they are integers, since XLA may widen a small float on its way and so change a NaN.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np

from moeway._config import FLOATS, Wire

#: The format of a value, and the values that share a scale.
_FORMATS = {"fp8": (jnp.float8_e4m3fn, 128), "fp4": (jnp.float4_e2m1fn, 32)}
_FLOAT32 = np.finfo(np.float32)


def encode(x: jax.Array, wire: Wire | None) -> tuple[jax.Array, ...]:
    """Matrices with a row for each of the rows of `x`."""
    x = x.reshape(len(x), -1)
    if wire is None or x.dtype not in FLOATS:
        return (to_bits(x),)
    small, block_len = _FORMATS[wire]
    limit, width = float(jnp.finfo(small).max), x.shape[1]
    blocks = _in_blocks(x.astype(jnp.float32), block_len)
    # As integers, magnitudes keep their order, and NaN is the largest.
    largest = from_bits(to_bits(jnp.abs(blocks)).max(-1), np.dtype(np.float32))
    scales = jnp.maximum(_divide(largest, limit), _FLOAT32.tiny)
    scales = jnp.where(jnp.isfinite(largest), scales, jnp.nan)
    values = jnp.clip(_divide(blocks, scales[..., None]), -limit, limit)
    values = jnp.where(jnp.isnan(values), 0, values).reshape(len(x), -1)
    whole_bytes = width + width % 2 if wire == "fp4" else width
    return to_bits(values[:, :whole_bytes].astype(small)), to_bits(scales)


def decode(
    parts: tuple[jax.Array, ...], wire: Wire | None, like: jax.ShapeDtypeStruct
) -> jax.Array:
    """The matrix that `encode` was given, as it arrives. `like` has its dtype and row shape."""
    if wire is None or like.dtype not in FLOATS:
        return from_bits(parts[0], like.dtype)
    small, block_len = _FORMATS[wire]
    codes, scales = from_bits(parts[0], np.dtype(small)), from_bits(parts[1], np.dtype(np.float32))
    values = _in_blocks(codes.astype(jnp.float32), block_len) * scales[..., None]
    values = jnp.clip(values, _FLOAT32.min, _FLOAT32.max).reshape(len(codes), -1)
    values = jnp.where(jnp.isnan(values), jnp.nan, values)
    return values[:, : math.prod(like.shape[1:])].astype(like.dtype)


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


def _in_blocks(x: jax.Array, block_len: int) -> jax.Array:
    return jnp.pad(x, ((0, 0), (0, -x.shape[1] % block_len))).reshape(len(x), -1, block_len)


def _divide(x: jax.Array, divisor: jax.Array | float) -> jax.Array:
    """A true division. Given a constant or a broadcast, XLA would multiply by its reciprocal."""
    return x / jnp.where(x == 0, jnp.float32(1), divisor)
