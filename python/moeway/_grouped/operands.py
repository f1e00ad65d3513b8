"""What every implementation of the product needs to know about its operands."""

from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from moeway._formats import FORMATS
from moeway._jax.compat import usual_promotion
from moeway._quantized import Quantized

#: One of the three arrays of `rows @ weights = out`.
Role = Literal["out", "rows", "weights"]
Operand = jax.Array | Quantized

_FP8 = "e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "e4m3b11fnuz", "e4m3", "e3m4"
#: The dtypes of 8 bits that a plain operand may have. Every wider float holds their values exactly.
NARROW = (np.dtype(np.int8), *(np.dtype(getattr(jnp, f"float8_{name}")) for name in _FP8))


def is_narrow(x: Operand) -> bool:
    """Whether it is a plain array of 8 bits."""
    return x.dtype in NARROW


@usual_promotion()
def common_dtype(left: Operand, right: Operand) -> np.dtype:
    """The dtype in which two operands are multiplied."""
    wide = [x.dtype for x in (left, right) if not is_narrow(x)] or [jnp.bfloat16]
    return jnp.promote_types(wide[0], wide[-1])


def block_of(x: Quantized) -> tuple[int, ...]:
    """How many values share a scale along each axis."""
    length = FORMATS[x.format].length or x.shape[x.axis]
    return tuple(length if axis == x.axis else 1 for axis in range(-x.ndim, 0))


def result_shape(sizes: jax.Array, left: Operand, right: Operand, gives: Role) -> tuple[int, ...]:
    """The shape of the array that two operands give."""
    if gives == "weights":
        return *sizes.shape, left.shape[1], right.shape[1]
    return left.shape[0], right.shape[2 if gives == "out" else 1]


def bounds(sizes: jax.Array, num_rows: int) -> tuple[jax.Array, jax.Array]:
    """The first row of each group, and the row after its last."""
    # A plain running sum could wrap around. Two numbers of rows always fit in uint32.
    sizes = jnp.clip(sizes, 0, num_rows).astype(jnp.uint32)
    ends = jax.lax.associative_scan(lambda a, b: jnp.minimum(a + b, num_rows), sizes)
    ends = ends.astype(jnp.int32)
    return ends - jnp.diff(ends, prepend=0), ends
