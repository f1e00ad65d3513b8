"""`grouped_matmul`: `ragged_dot` for the rows of a dispatch, with no wasted work."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from moeway import _checks
from moeway._config import FLOATS
from moeway._grouped.operands import NARROW, Operand, common_dtype, is_narrow
from moeway._grouped.primitive import multiply
from moeway._jax.compat import unify
from moeway._quantized import Quantized, checked, constants

_WIDE = "float16, bfloat16, float32 or float64"


def grouped_matmul(
    rows: jax.Array | Quantized,
    weights: jax.Array | Quantized,
    group_sizes: jax.Array,
    *,
    precision: jax.lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
) -> jax.Array:
    """Multiplies each expert's rows by that expert's matrix.

    On the CPU, and on a GPU before JAX 0.10.2, `jax.lax.ragged_dot` multiplies every row of the
    buffer by every expert. On those platforms, this function visits only the rows in use and the
    experts that have some, and it reads narrow operands as they are stored. Elsewhere it calls
    `ragged_dot`.

        rows = moeway.grouped_matmul(rows, w_experts, routing.group_sizes)
        rows = moeway.grouped_matmul(rows, moeway.quantize(w_experts, "fp8", axis=1), sizes)

    Either operand may be a `Quantized`, or a plain array of int8 or of a float of 8 bits. To train,
    pass a `Quantized`, whose gradient has its original dtype. JAX gives a plain fp8 array an fp8
    gradient, in which small values are zero, and an int8 array none.

    Args:
        rows: `[capacity, inputs]`, grouped by expert. The groups need no alignment.
        weights: `[experts, inputs, outputs]`.
        group_sizes: `[experts]` integers. Groups are cut off at the end of `rows`.
        precision: As for `jax.lax.dot`, and for the gradients too. On the CPU, every precision
            is at least that of float32.
        preferred_element_type: The dtype of the result, a float of 16 bits or more. By default it
            is the promoted dtype of the operands, where a `Quantized` counts as its original and a
            plain array of 8 bits does not count. Two such arrays give float32.

    Returns:
        `[capacity, outputs]`, with zeros after the last group.
    """
    rows, weights = _operand("rows", rows), _operand("weights", weights)
    if isinstance(group_sizes, np.ndarray) and group_sizes.dtype in (np.int64, np.uint64):
        # JAX would keep only the low 32 bits.
        group_sizes = group_sizes.clip(0, np.iinfo(np.int32).max)
    sizes = _checks.array("group_sizes", group_sizes)
    if not jnp.issubdtype(sizes.dtype, jnp.integer):
        raise TypeError(f"group_sizes must be integers, not {sizes.dtype}")
    if rows.ndim != 2 or sizes.ndim != 1 or weights.shape[:-1] != (*sizes.shape, rows.shape[1]):
        raise ValueError(
            "grouped_matmul takes [capacity, inputs], [experts, inputs, outputs] and [experts], "
            f"not {rows.shape}, {weights.shape} and {sizes.shape}"
        )
    sizes = jnp.clip(sizes, 0, min(rows.shape[0], jnp.iinfo(sizes.dtype).max)).astype(jnp.int32)
    dtype = _result_dtype(rows, weights, preferred_element_type)
    arrays, tree = jax.tree.flatten((sizes, rows, weights))
    operands = jax.tree.unflatten(tree, unify(arrays, ()))
    with jax.named_scope("moeway.grouped_matmul"):
        return multiply(*operands, gives="out", dtype=dtype, precision=_settled(precision))


def _operand(name: str, value: Any) -> Operand:
    if not isinstance(value, Quantized):
        value = _checks.array(name, value)
        if value.dtype not in (*FLOATS, *NARROW):
            raise TypeError(
                f"{name} must be {_WIDE}, or else int8, fp8 or a Quantized, not {value.dtype}"
            )
        return value
    value = checked(name, value)
    if value._span > 1:
        # Its blocks run on from one row of a matrix into the next, which no kernel follows.
        return value.dequantize()
    carrier = value.carrier
    if carrier is not None and (carrier.shape, carrier.dtype) != (value.shape, value.dtype):
        raise ValueError(
            f"{name} stands for {value.dtype}{list(value.shape)}, but its carrier is "
            f"{carrier.dtype}{list(carrier.shape)}"
        )
    return Quantized(*constants(value), value.format, value.axis, value.dtype, carrier)


def _result_dtype(rows: Operand, weights: Operand, preferred: DTypeLike | None) -> np.dtype:
    if preferred is None:
        both_narrow = is_narrow(rows) and is_narrow(weights)
        return np.dtype(np.float32) if both_narrow else common_dtype(rows, weights)
    dtype = jax.dtypes.canonicalize_dtype(preferred)
    if dtype not in FLOATS:
        raise TypeError(f"preferred_element_type must be {_WIDE}, not {dtype}")
    return dtype


def _settled(precision: jax.lax.PrecisionLike) -> Any:
    """The precision that `jax.lax.dot` would use now, with JAX's default applied. The product is
    lowered later, when that default may have changed. JAX raises for a precision that it lacks."""
    if precision is None and jax.config.jax_default_matmul_precision is None:  # type: ignore[attr-defined]
        return None
    vector = jax.ShapeDtypeStruct((1,), np.float32)
    program = jax.make_jaxpr(functools.partial(jax.lax.dot, precision=precision))(vector, vector)
    return program.eqns[-1].params["precision"]
