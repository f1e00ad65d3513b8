"""The block-scaled formats, in XLA's operations. `rust/core/codec.rs` gives the same bits."""

from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from moeway._jax.compat import usual_promotion

Format = Literal["fp8", "fp4", "mxfp8", "mxfp4", "int8"]

_FLOAT32 = np.finfo(np.float32)
_E8M0_BIAS, _E8M0_NAN = 127, 255


class Blocks(NamedTuple):
    """What a format is made of."""

    values: np.dtype
    scales: np.dtype
    #: The values that share a scale. `None` stands for a whole axis.
    length: int | None

    @property
    def limit(self) -> float:
        """The largest value."""
        info: Any = jnp.iinfo if self.values == np.int8 else jnp.finfo
        return float(info(self.values).max)

    @property
    def is_microscaled(self) -> bool:
        """Whether it is one of OCP's MX formats, whose scales are powers of two."""
        return self.scales != np.float32

    def count(self, size: int) -> int:
        """The number of blocks along an axis of this size. The last may be short."""
        return 1 if self.length is None else -(-size // self.length)


FORMATS: dict[Format, Blocks] = {
    "fp8": Blocks(np.dtype(jnp.float8_e4m3fn), np.dtype(np.float32), 128),
    "fp4": Blocks(np.dtype(jnp.float4_e2m1fn), np.dtype(np.float32), 32),
    "mxfp8": Blocks(np.dtype(jnp.float8_e4m3fn), np.dtype(jnp.float8_e8m0fnu), 32),
    "mxfp4": Blocks(np.dtype(jnp.float4_e2m1fn), np.dtype(jnp.float8_e8m0fnu), 32),
    "int8": Blocks(np.dtype(np.int8), np.dtype(np.float32), None),
}


@usual_promotion()
def encode(x: jax.Array, format: Format, axis: int = -1) -> tuple[jax.Array, jax.Array]:
    """The values and the scales of `x`, in blocks along an axis that counts from the end."""
    blocks = FORMATS[format]
    wide = _cut(x.astype(jnp.float32), blocks, axis)
    # As integers, magnitudes keep their order, and NaN is the largest.
    largest = (wide.view(jnp.uint32) & np.uint32(0x7FFFFFFF)).max(axis, keepdims=True, initial=0)
    is_finite = largest < np.float32(np.inf).view(np.uint32)
    if blocks.is_microscaled:
        # The scale's biased exponent is that of the largest magnitude, less that of `limit`.
        top = int(np.log2(blocks.limit))
        codes = jnp.maximum((largest >> 23).astype(jnp.int32) - top, 0)
        values = wide * _power_of_two(2 * _E8M0_BIAS - codes)
        scales = jnp.where(is_finite, codes, _E8M0_NAN).astype(jnp.uint8).view(blocks.scales)
    else:
        scales = jnp.maximum(_divide(largest.view(jnp.float32), blocks.limit), _FLOAT32.tiny)
        values, scales = _divide(wide, scales), jnp.where(is_finite, scales, jnp.nan)
    values = jnp.where(is_finite, jnp.clip(values, -blocks.limit, blocks.limit), 0)
    values = jnp.round(values) if blocks.values == np.int8 else values
    return _join(values, x.shape, axis).astype(blocks.values), scales.squeeze(axis)


@usual_promotion()
def decode(values: jax.Array, scales: jax.Array, format: Format, axis: int = -1) -> jax.Array:
    """The float32 numbers that the results of `encode` stand for."""
    blocks, scales = FORMATS[format], jnp.expand_dims(scales, axis)
    wide = _cut(values.astype(jnp.float32), blocks, axis)
    if blocks.is_microscaled:
        # The least scale is subnormal in float32, and XLA would flush it to zero.
        codes = scales.view(jnp.uint8).astype(jnp.int32)
        wide = jnp.where(codes == 0, wide / 2, wide)
        scales = jnp.where(codes == _E8M0_NAN, jnp.nan, _power_of_two(jnp.maximum(codes, 1)))
    wide = jnp.clip(wide * scales, _FLOAT32.min, _FLOAT32.max)
    return _join(jnp.where(jnp.isnan(wide), jnp.nan, wide), values.shape, axis)


def _cut(x: jax.Array, blocks: Blocks, axis: int) -> jax.Array:
    """Splits an axis in two: the blocks, and then the values of one, filled up with zeros."""
    if blocks.length is None:
        return jnp.expand_dims(x, axis - 1)
    dim, count = x.ndim + axis, blocks.count(x.shape[axis])
    if missing := count * blocks.length - x.shape[dim]:
        x = jnp.pad(x, [(0, missing if own == dim else 0) for own in range(x.ndim)])
    return x.reshape(*x.shape[:dim], count, blocks.length, *x.shape[dim + 1 :])


def _join(x: jax.Array, shape: tuple[int, ...], axis: int) -> jax.Array:
    """Undoes `_cut`."""
    dim = len(shape) + axis
    x = x.reshape(*shape[:dim], x.shape[dim] * x.shape[dim + 1], *shape[dim + 1 :])
    return x if x.shape == shape else jax.lax.slice_in_dim(x, 0, shape[dim], axis=dim)


def _power_of_two(biased_exponent: jax.Array) -> jax.Array:
    return (biased_exponent << 23).view(jnp.float32)


def _divide(x: jax.Array, divisor: jax.Array | float) -> jax.Array:
    """A true division. Given a constant or a broadcast, XLA would multiply by its reciprocal."""
    return x / jnp.where(x == 0, jnp.float32(1), divisor)
