"""The primitive behind `grouped_matmul`.

The product and its two gradients are the partial derivatives of one trilinear form,

    sum over rows r of  rows[r] @ weights[group of r] @ out[r],

so one primitive, which takes any two of the arrays and gives the third, is closed under
differentiation. A `Quantized` enters as its leaves. Its tangent is that of its carrier, which no
lowering reads, so a compiled backward pass keeps only its values and scales.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from moeway._batching import one_by_one
from moeway._grouped import ways
from moeway._grouped.operands import Operand, Role, result_shape
from moeway._jax.compat import like
from moeway._quantized import Quantized

#: The two arrays that give each of the three.
_TAKES: dict[Role, tuple[Role, Role]] = {
    "out": ("rows", "weights"),
    "rows": ("out", "weights"),
    "weights": ("rows", "out"),
}


def multiply(
    sizes: jax.Array, left: Operand, right: Operand, *, gives: Role, dtype: np.dtype, precision: Any
) -> jax.Array:
    """The array that `left` and `right` give. All their leaves must have one sharding type."""
    arrays, tree = jax.tree.flatten((sizes, left, right))
    return _grouped_p.bind(*arrays, tree=tree, gives=gives, dtype=dtype, precision=precision)


def _type(*avals: Any, tree: Any, gives: Role, dtype: np.dtype, precision: Any) -> Any:
    sizes, left, right = tree.unflatten(avals)
    return like(avals[1], result_shape(sizes, left, right, gives), dtype)


def _jvp(
    primals: Sequence[Any], tangents: Sequence[Any], *, tree: Any, **params: Any
) -> tuple[Any, Any]:
    sizes, left, right = tree.unflatten(primals)
    d_left, d_right = map(_tangent, tree.unflatten(tangents)[1:])
    pairs = (d_left, right), (left, d_right)
    terms = [multiply(sizes, a, b, **params) for a, b in pairs if a is not None and b is not None]
    result = multiply(sizes, left, right, **params)
    zero = ad.Zero(jax.typeof(result).to_tangent_aval())
    return result, functools.reduce(jnp.add, terms) if terms else zero


def _tangent(x: Any) -> jax.Array | None:
    """The array in an operand's tangent, unless that is zero."""
    x = x.carrier if isinstance(x, Quantized) else x
    return None if x is None or isinstance(x, ad.Zero) or x.dtype == jax.dtypes.float0 else x


def _transpose(
    cotangent: Any, *leaves: Any, tree: Any, gives: Role, dtype: np.dtype, precision: Any
) -> list[Any]:
    sizes, *operands = tree.unflatten(leaves)
    arrays = dict(zip((*_TAKES[gives], gives), (*operands, cotangent), strict=True))

    def gradient(leaf: Any) -> Any:
        if isinstance(cotangent, ad.Zero) or not ad.is_undefined_primal(leaf):
            return None
        role = next((role for role in _TAKES[gives] if arrays[role] is leaf), None)
        if role is None:
            raise TypeError("grouped_matmul is not linear in a Quantized; take its jax.vjp")
        left, right = (arrays[other] for other in _TAKES[role])
        return multiply(sizes, left, right, gives=role, dtype=leaf.aval.dtype, precision=precision)

    return list(map(gradient, leaves))


def _batch(
    axis_data: Any, operands: Sequence[Any], dims: Sequence[int | None], **params: Any
) -> tuple[Any, int | None]:
    bind = functools.partial(_grouped_p.bind, **params)
    if all(dim is None for dim in dims):
        return bind(*operands), None
    return one_by_one(bind, axis_data, operands, dims), 0


def _lowering(choose_way: Callable[[Any], Callable[..., jax.Array]]) -> Callable[..., Any]:
    def lower(ctx: Any, *operands: Any, tree: Any, **params: Any) -> Any:
        way = choose_way(ctx)

        def product(*leaves: jax.Array) -> jax.Array:
            return way(*map(_without_carrier, tree.unflatten(leaves)), **params)

        return mlir.lower_fun(product, multiple_results=False)(ctx, *operands)

    return lower


def _without_carrier(x: Operand) -> Operand:
    return dataclasses.replace(x, carrier=None) if isinstance(x, Quantized) else x


_grouped_p = Primitive("moeway_grouped_matmul")
_grouped_p.def_impl(
    jax.jit(_grouped_p.bind, static_argnames=("tree", "gives", "dtype", "precision"))
)
_grouped_p.def_abstract_eval(_type)
ad.primitive_jvps[_grouped_p] = _jvp
ad.primitive_transposes[_grouped_p] = _transpose
batching.fancy_primitive_batchers[_grouped_p] = _batch
mlir.register_lowering(_grouped_p, _lowering(lambda ctx: ways.by_ragged_dot))
mlir.register_lowering(_grouped_p, _lowering(ways.for_cpus), platform="cpu")
mlir.register_lowering(_grouped_p, _lowering(ways.for_gpus), platform="gpu")
