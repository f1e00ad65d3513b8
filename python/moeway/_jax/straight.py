"""One array's value with another's derivative.

`jax.custom_jvp` cannot say this: under `vmap` it fails where a tangent is batched and its value,
such as zeros, is not.
"""

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir


def with_gradient_of(carrier: jax.Array, value: jax.Array) -> jax.Array:
    """`value`, whose derivatives of every order are those of `carrier`, an array of its type."""
    return _straight_p.bind(carrier, value)


def _type(carrier: Any, value: Any) -> Any:
    if (carrier.shape, carrier.dtype) != (value.shape, value.dtype):
        raise ValueError(f"the carrier is {carrier.str_short()}, not {value.str_short()}")
    return value


def _jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    return with_gradient_of(*primals), tangents[0]


def _batch(axis_data: Any, operands: Sequence[Any], dims: Sequence[int | None]) -> tuple[Any, Any]:
    if all(dim is None for dim in dims):
        return with_gradient_of(*operands), None
    size, mesh_axis = axis_data.size, axis_data.explicit_mesh_axis
    pairs = zip(operands, dims, strict=True)
    return with_gradient_of(*(batching.bdim_at_front(*it, size, mesh_axis) for it in pairs)), 0


_straight_p = Primitive("moeway_straight_through")
_straight_p.def_impl(lambda carrier, value: value)
_straight_p.def_abstract_eval(_type)
ad.primitive_jvps[_straight_p] = _jvp
batching.fancy_primitive_batchers[_straight_p] = _batch
mlir.register_lowering(_straight_p, lambda ctx, carrier, value: [value])
