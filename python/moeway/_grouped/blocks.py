"""How a Pallas kernel reads and writes blocks of a matrix, which may be narrow and scaled.

Narrow floats enter a kernel as bytes, and integer operations widen them in registers. Triton has
conversions for only some of those types, and on only some GPUs.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas import triton

from moeway._grouped.operands import Operand, block_of
from moeway._quantized import Quantized, values_of

_FRACTION_BITS, _BIAS = 23, 127


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Stored:
    """An operand as a kernel takes it. Inside the kernel, its arrays are references."""

    values: Any
    scales: Any
    #: The dtype that `values` had before they became bytes.
    dtype: np.dtype = dataclasses.field(metadata={"static": True})
    #: How many values share a scale along each axis.
    block: tuple[int, ...] = dataclasses.field(metadata={"static": True})


def stored(x: Operand) -> Stored:
    """An operand's own memory, in types that every GPU loads."""
    values = values_of(x)
    if values.dtype == jnp.float4_e2m1fn and values.shape[-1] % 2:
        # Its rows do not start on whole bytes.
        values = values.astype(jnp.float8_e4m3fn)
    if not isinstance(x, Quantized):
        return Stored(_as_bytes(values), None, values.dtype, ())
    return Stored(_as_bytes(values), _as_bytes(x.scales), values.dtype, block_of(x))


def _as_bytes(x: jax.Array) -> jax.Array:
    if x.dtype == jnp.float4_e2m1fn:
        x = x.reshape(*x.shape[:-1], -1, 2)
    is_narrow_float = x.dtype.itemsize == 1 and x.dtype != np.int8
    return jax.lax.bitcast_convert_type(x, jnp.uint8) if is_narrow_float else x


def load(
    x: Stored, row_idx: jax.Array, height: Any, column_idx: jax.Array, width: int, *matrix_idx: Any
) -> jax.Array:
    """The block of a matrix at some rows and columns, widened and scaled. It has zeros past
    `height` and `width`. For a stack of matrices, `matrix_idx` chooses one."""
    index, mask = _window(row_idx, height, column_idx, width, *matrix_idx)

    def read(ref: Any, block: tuple[int, ...]) -> jax.Array:
        pairs = zip(index, block, strict=True)
        at = tuple(idx if size == 1 else jax.lax.div(idx, np.int32(size)) for idx, size in pairs)
        return triton.load(ref.at[at], mask=mask, other=0)

    is_packed = x.dtype == jnp.float4_e2m1fn
    values = read(x.values, (*[1] * (len(index) - 1), 1 + is_packed))
    if values.dtype == np.uint8:
        codes = values.astype(jnp.int32)
        values = _widen(codes >> 4 * (index[-1] & 1) & 15 if is_packed else codes, x.dtype)
    if x.scales is None:
        return values
    scales = read(x.scales, x.block)
    if scales.dtype == np.uint8:
        codes = scales.astype(jnp.int32)
        # A code is a float32's exponent. Codes 0 and 255 would give zero and infinity, so they also
        # get the top bit of the fraction, which makes them 2^-127 and NaN.
        is_extreme = ((codes == 0) | (codes == 255)).astype(jnp.int32)
        scales = _as_float(codes << _FRACTION_BITS | is_extreme << _FRACTION_BITS - 1)
    return values.astype(jnp.float32) * scales


def store(ref: Any, value: jax.Array, *where: Any) -> None:
    """Writes the part of a block that lies within a matrix. `where` is as for `load`."""
    index, mask = _window(*where)
    triton.store(ref.at[index], value.astype(ref.dtype), mask=mask)


def _window(
    row_idx: jax.Array, height: Any, column_idx: jax.Array, width: int, *matrix_idx: Any
) -> Any:
    mask = (row_idx < height)[:, None] & (column_idx < width)[None, :]
    return (*matrix_idx, row_idx[:, None], column_idx[None, :]), mask


def _widen(codes: jax.Array, dtype: np.dtype) -> jax.Array:
    """The float32 values of a narrow float's bits."""
    info = jnp.finfo(dtype)
    sign_bit = 1 << info.nexp + info.nmant
    magnitudes = codes & sign_bit - 1
    shifted = magnitudes << _FRACTION_BITS - info.nmant
    normal = _as_float(shifted + (_BIAS - 1 + info.minexp << _FRACTION_BITS))
    subnormal = magnitudes.astype(jnp.float32) * np.float32(info.smallest_subnormal)
    values = jnp.where(magnitudes < 1 << info.nmant, subnormal, normal)

    # The formats differ in which codes are infinite or NaN, so NumPy is asked. In the `fnuz`
    # formats, NaN has the code of a negative zero.
    with np.errstate(invalid="ignore"):
        table = np.arange(sign_bit + 1, dtype=np.uint8).view(dtype).astype(np.float32)
    for is_special, special in (np.isinf, np.inf), (np.isnan, np.nan):
        if found := np.flatnonzero(is_special(table[:-1])).tolist():
            values = jnp.where(magnitudes >= found[0], np.float32(special), values)
    if np.isnan(table[-1]):
        values = jnp.where(codes == sign_bit, np.float32(np.nan), values)
    return jnp.where(codes < sign_bit, values, -values)


def _as_float(bits: jax.Array) -> jax.Array:
    return jax.lax.bitcast_convert_type(bits, jnp.float32)
