"""Arrays in a block-scaled format, and how a gradient passes through one.

JAX gives an fp8 array an fp8 cotangent, in which most gradients are zero, and an int8 array none.
So the values and the scales are constants here. The gradient rides on a third array, of zeros in
the original dtype. No computation reads it, so XLA never makes it.
"""

import dataclasses
import functools
import json
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.typing import DTypeLike

from moeway import _checks, _formats
from moeway._backends.cpu import quantize as kernels
from moeway._formats import FORMATS, Format
from moeway._jax import tags
from moeway._jax.straight import with_gradient_of
from moeway._warn import warn


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Quantized:
    """An array as narrow values, with a scale for each block of them.

    It comes from `quantize`, or from `dispatch(..., dequantize=False)`. `grouped_matmul`,
    `dispatch`, `fetch_experts` and `moe` take it as they take an array. To wrap the arrays of a
    checkpoint, call `Quantized(values, scales, "fp8", axis=1, dtype=jnp.bfloat16)`.

    Its gradient has the original dtype and passes straight through `dequantize()` and those
    functions. None passes through `values` or `scales` where you read them yourself.

    Attributes:
        values: In the shape of the original: `float8_e4m3fn`, `float4_e2m1fn` or `int8`.
        scales: The same shape, but with one entry along `axis` for each block: `float32`, or
            `float8_e8m0fnu` in the MX formats.
        format: As for `quantize`.
        axis: The axis along which the blocks lie. It counts from the end, so `vmap` and `scan` may
            add or remove leading axes.
        dtype: The dtype of the original.
        carrier: Zeros like the original, on which the gradient rides; in a cotangent, it is the
            gradient. It takes memory only where it leaves a `jit`, which `without_gradient()`
            avoids. `None` makes the whole a constant.
    """

    values: jax.Array
    scales: jax.Array
    format: Format = dataclasses.field(metadata={"static": True})
    axis: int = dataclasses.field(default=-1, metadata={"static": True})
    dtype: DTypeLike = dataclasses.field(default="float32", metadata={"static": True})
    carrier: jax.Array | None = dataclasses.field(default=None, repr=False)
    # How many axes, ending with `axis`, are flattened into one before the blocks are cut. It is
    # above 1 only after `wire=`, whose blocks run through the whole of a row of several axes.
    _span: int = dataclasses.field(default=1, metadata={"static": True}, repr=False)

    def __post_init__(self) -> None:
        # JAX also builds one around specs and sentinels, so the arrays are checked on use.
        _checks.option("format", self.format, Format)
        object.__setattr__(self, "dtype", np.dtype(self.dtype))
        if self.axis >= 0:
            object.__setattr__(self, "axis", _from_the_end(self.axis, self.values.shape))

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the original."""
        return self.values.shape

    @property
    def ndim(self) -> int:
        """The number of axes of the original."""
        return self.values.ndim

    def dequantize(self) -> jax.Array:
        """The values times their scales, in the original shape and dtype."""
        own = checked("the Quantized", self)
        values, scales = constants(own)
        merged = values.reshape(_merged(self.shape, self._span))
        wide = _formats.decode(merged, scales, self.format, self.axis)
        result = wide.reshape(self.shape).astype(own.dtype)
        return result if self.carrier is None else with_gradient_of(self.carrier, result)

    def without_gradient(self) -> "Quantized":
        """The same values as a constant. Return this from a `jit` that quantises weights."""
        values, scales = jax.lax.stop_gradient((self.values, self.scales))
        return dataclasses.replace(self, values=values, scales=scales, carrier=None)


jax.export.register_pytree_node_serialization(
    Quantized,
    serialized_name="moeway.Quantized",
    serialize_auxdata=lambda fields: json.dumps(fields, default=str).encode(),
    deserialize_auxdata=lambda data: _static_fields(*json.loads(data)),
)


def quantize(x: jax.Array, format: Format, axis: int = -1) -> Quantized:
    """Cuts an array into blocks, and stores each as narrow values and one scale.

        w = moeway.quantize(w, "int8", axis=1)  # [experts, in, out]: a scale for each column
        out = moeway.grouped_matmul(rows, w, group_sizes)

    To train, keep the weights wide and call this inside the function that is differentiated.
    Outside every transformation, the result is a constant that holds only values and scales.

    Args:
        x: An array of float16, bfloat16, float32 or float64.
        format: `"fp8"` or `"fp4"`, with a float32 scale for each 128 or 32 values; OCP's `"mxfp8"`
            or `"mxfp4"`, with a power of two for each 32; or `"int8"`, with one float32 scale for
            the whole axis.
        axis: The axis along which values share a scale. For a product, choose the one that is
            summed over.

    Returns:
        A `Quantized` with the shape and dtype of `x`.
    """
    x = _checks.array("x", x)
    _checks.summable("x", x)
    _checks.option("format", format, Format)
    axis = _from_the_end(axis, x.shape)
    x = tags.to_varying(x, tags.of(x).reduced)
    values, scales = _encode_keeping_tag(jax.lax.stop_gradient(x), format, axis)
    carrier = carrier_of(x) if isinstance(x, jax.core.Tracer) else None
    return Quantized(values, scales, format, axis, x.dtype, carrier)


def is_quantized(value: Any) -> bool:
    """The `is_leaf` that keeps a `Quantized` whole."""
    return isinstance(value, Quantized)


def values_of(x: jax.Array | Quantized) -> jax.Array:
    """The values of a `Quantized`, or a plain array itself."""
    return x.values if isinstance(x, Quantized) else x


def blocked_axes(value: Quantized) -> range:
    """The axes, counted from the first, along which values share a scale."""
    end = value.ndim + value.axis + 1
    return range(end - value._span, end)


def checked(name: str, value: Quantized) -> Quantized:
    """A `Quantized` whose arrays fit its format and each other."""
    values = _checks.array(f"the values of {name}", value.values)
    scales = _checks.array(f"the scales of {name}", value.scales)
    blocks, shape = FORMATS[value.format], list(_merged(values.shape, value._span))
    if (values.dtype, scales.dtype) != (blocks.values, blocks.scales):
        raise TypeError(
            f"{name} has {values.dtype} values and {scales.dtype} scales, but {value.format!r} "
            f"has {blocks.values} and {blocks.scales}"
        )
    _checks.summable(f"the dtype of {name}", value)
    shape[value.axis] = blocks.count(shape[_from_the_end(value.axis, tuple(shape))])
    if scales.shape != tuple(shape):
        raise ValueError(
            f"{name} has scales of shape {scales.shape}, but values of shape {values.shape} in "
            f"{value.format!r} along axis {value.axis} need {tuple(shape)}; "
            "slice, shard and transpose it only between whole blocks, and keep its axis in place"
        )
    dtype = jax.dtypes.canonicalize_dtype(value.dtype)
    return dataclasses.replace(value, values=values, scales=scales, dtype=dtype)


def constants(value: Quantized) -> tuple[jax.Array, jax.Array]:
    """The values and the scales, with no derivative. Without a carrier the gradient has no way
    through, so differentiating them draws a warning."""
    scales = _constant(value.scales) if value.carrier is None else value.scales
    return jax.lax.stop_gradient((value.values, scales))


def carrier_of(x: jax.Array) -> jax.Array:
    """Zeros that have the derivative of `x`."""
    return with_gradient_of(x, jnp.zeros_like(x))


@jax.custom_jvp
def _constant(scales: jax.Array) -> jax.Array:
    return scales


@functools.partial(_constant.defjvp, symbolic_zeros=True)
def _warn_of_no_gradient(primals: Any, tangents: Any) -> tuple[jax.Array, Any]:
    if not isinstance(tangents[0], SymbolicZero):
        warn(
            "a Quantized that is a constant is being differentiated, and its gradient is zero. To "
            "train it, call moeway.quantize inside the function that is differentiated; to freeze "
            "it, call its without_gradient() there"
        )
    return primals[0], tangents[0]


_encode = jax.jit(kernels.encode, static_argnums=(1, 2), inline=True)


def _encode_keeping_tag(x: jax.Array, format: Format, axis: int) -> list[jax.Array]:
    """The values and the scales. Few of JAX's operations take an array that is reduced along
    explicit axes, so that tag is taken off `x` and put back on the results."""

    def retag(x: jax.Array, reduced: frozenset[str]) -> jax.Array:
        sharding = jax.typeof(x).sharding
        return jax.sharding.reshard(x, sharding.update(spec=sharding.spec.update(reduced=reduced)))

    if not (reduced := jax.typeof(x).sharding.spec.reduced):
        return _encode(x, format, axis)
    return [retag(result, reduced) for result in _encode(retag(x, frozenset()), format, axis)]


def _from_the_end(axis: Any, shape: tuple[int, ...]) -> int:
    if not shape:
        raise ValueError("a scalar has no axis to quantise along")
    if not -len(shape) <= _checks.integer("axis", axis, -(2**31), 2**31) < len(shape):
        raise ValueError(f"axis is {axis}, but the array has shape {shape}")
    return int(axis) % len(shape) - len(shape)


def _merged(shape: tuple[int, ...], span: int) -> tuple[int, ...]:
    """`shape`, with its last `span` axes flattened into one."""
    first = len(shape) - span
    return (*shape[:first], math.prod(shape[first:]))


def _static_fields(format: Format, axis: int, dtype: str, span: int) -> tuple[Any, ...]:
    return format, axis, jnp.dtype(dtype), span
