"""Quantises one device's array with the CPU kernels. XLA's code for it takes many times as long."""

import math
from collections.abc import Sequence
from typing import Any, get_args

import jax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from moeway import _formats
from moeway._backends.device import all_axes_are_manual
from moeway._config import Wire
from moeway._formats import FORMATS, Format
from moeway._jax.custom_call import custom_call


def encode(x: jax.Array, format: Format, axis: int) -> Sequence[jax.Array]:
    """`_formats.encode` for an array without a derivative, by a kernel where one can serve."""
    is_local = not jax.sharding.get_abstract_mesh().empty and all_axes_are_manual()
    has_whole_bytes = x.shape[-1] * jax.dtypes.itemsize_bits(FORMATS[format].values) % 8 == 0
    if is_local and axis == -1 and format in get_args(Wire) and has_whole_bytes and x.size:
        return _quantize_p.bind(x, format=format)
    return _formats.encode(x, format, axis)


def _types(x: Any, *, format: Format) -> list[Any]:
    blocks = FORMATS[format]
    shape = *x.shape[:-1], blocks.count(x.shape[-1])
    return [
        x.update(dtype=blocks.values, weak_type=False),
        x.update(shape=shape, dtype=blocks.scales, weak_type=False),
    ]


def _batch(operands: Sequence[Any], dims: Sequence[int], *, format: Format) -> tuple[Any, Any]:
    return encode(jax.numpy.moveaxis(operands[0], dims[0], 0), format, -1), (0, 0)


def _on_cpu(x: jax.Array, *, format: Format) -> list[jax.Array]:
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    types = _types(jax.typeof(rows), format=format)
    code = get_args(Wire).index(format) + 1
    results = custom_call("moeway_quantize", [rows], types, attributes={"wire": [code]})
    return [result.reshape(*x.shape[:-1], result.shape[1]) for result in results]


_quantize_p = Primitive("moeway_quantize")
_quantize_p.multiple_results = True
_quantize_p.def_abstract_eval(_types)
_quantize_p.def_impl(jax.jit(_quantize_p.bind, static_argnames="format"))
batching.primitive_batchers[_quantize_p] = _batch
mlir.register_lowering(_quantize_p, mlir.lower_fun(_formats.encode, multiple_results=True))
mlir.register_lowering(_quantize_p, mlir.lower_fun(_on_cpu, multiple_results=True), platform="cpu")
