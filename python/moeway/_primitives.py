"""The JAX primitives, with their types, derivatives and batching.

With `source` and `slots` fixed, the weighted dispatch, the weighted combine and `dot` are the
three partial derivatives of one trilinear form,

    sum over kept slots (t, k) of  weights[t, k] * <x[t], rows[row of (t, k)]>,

so every derivative of one, to any order, is made of the three. Without weights, dispatch and
combine are linear, and each is the other's transpose. All are pure, so that `checkpoint`, AOT
compilation and the persistent cache treat them like any other operation.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from moeway._backends import lowering, tables
from moeway._config import FLOATS, Config, Verb, accumulator
from moeway._jax.compat import like


def _route_types(ids: Any, *_: Any, config: Config) -> list[Any]:
    return [like(ids, shape, dtype) for shape, dtype in tables.route_types(config, ids.shape)]


def _verify_types(maker: Any, source: Any, slots: Any, *, config: Config) -> list[Any]:
    return [source, slots]


def _dispatch_types(source: Any, slots: Any, *operands: Any, config: Config) -> list[Any]:
    payloads = operands[config.weighted :]
    return [like(x, (config.capacity, *x.shape[1:]), x.dtype) for x in payloads]


def _combine_types(source: Any, slots: Any, *operands: Any, config: Config) -> list[Any]:
    rows = operands[-1]
    return [like(rows, (slots.shape[0], *rows.shape[1:]), rows.dtype)]


def _dot_types(source: Any, slots: Any, x: Any, rows: Any, *, config: Config) -> list[Any]:
    return [like(x, slots.shape[:2], accumulator(x.dtype))]


def _no_jvp(
    primitive: Primitive, primals: Sequence[Any], _: Sequence[Any], *, config: Config
) -> tuple[list[Any], list[Any]]:
    """Integers have no derivative, but JAX asks for one if they come out of a `custom_vjp`."""
    results = primitive.bind(*primals, config=config)
    return results, [ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results]


def _jvp(
    primitive: Primitive, primals: Sequence[Any], tangents: Sequence[Any], *, config: Config
) -> tuple[list[Any], list[Any]]:
    results, out = _no_jvp(primitive, primals, tangents, config=config)
    source, slots, *operands = primals
    moving = {idx: t for idx, t in enumerate(tangents[2:]) if not isinstance(t, ad.Zero)}
    bind = functools.partial(
        primitive.bind, source, slots, config=dataclasses.replace(config, wire=None)
    )
    if not moving:
        return results, out
    if config.weighted or primitive is dot_p:
        terms = [bind(*operands[:idx], t, *operands[idx + 1 :])[0] for idx, t in moving.items()]
        return results, [functools.reduce(jnp.add, terms)]
    for idx, tangent in zip(moving, bind(*moving.values()), strict=True):
        out[idx] = tangent
    return results, out


def _transpose(
    primitive: Primitive,
    cotangents: Sequence[Any],
    source: Any,
    slots: Any,
    *operands: Any,
    config: Config,
) -> list[Any]:
    def bind(transposed: Primitive, *arrays: Any) -> Any:
        weighted = len(arrays) == 2 and transposed is not dot_p
        exact = dataclasses.replace(config, weighted=weighted, wire=None)
        return transposed.bind(source, slots, *arrays, config=exact)[0]

    def wanted(operand: Any, cotangent: Any) -> bool:
        return ad.is_undefined_primal(operand) and not isinstance(cotangent, ad.Zero)

    out: list[Any] = [None] * len(operands)
    if config.weighted or primitive is dot_p:
        # The cotangent stands in for the result among the three arrays of the form.
        takes, gives = _ROLES[primitive]
        arrays = dict(zip((*takes, gives), (*operands, *cotangents), strict=True))
        for other, (other_takes, name) in _ROLES.items():
            if name in takes and wanted(arrays[name], arrays[gives]):
                out[takes.index(name)] = bind(other, *(arrays[role] for role in other_takes))
    else:
        other = combine_p if primitive is dispatch_p else dispatch_p
        for idx, (operand, cotangent) in enumerate(zip(operands, cotangents, strict=True)):
            if wanted(operand, cotangent):
                out[idx] = _in_summable_dtype(functools.partial(bind, other), cotangent)
    return [None, None, *out]


def _in_summable_dtype(linear: Callable[[Any], Any], x: Any) -> Any:
    """Applies a sum to the cotangent of any array that can be dispatched."""
    if x.dtype in FLOATS:
        return linear(x)
    if jnp.iscomplexobj(x):
        return jax.lax.complex(linear(x.real), linear(x.imag))
    return linear(x.astype(jnp.float32)).astype(x.dtype)


_MAX_UNROLLED_BATCH = 32


def _batch(
    primitive: Primitive,
    axis_data: Any,
    operands: Sequence[Any],
    dims: Sequence[int | None],
    *,
    config: Config,
) -> tuple[list[Any], list[int | None]]:
    batched = {idx: dim for idx, dim in enumerate(dims) if dim is not None}

    def bind(changed: dict[int, Any]) -> list[Any]:
        arrays = [changed.get(idx, operand) for idx, operand in enumerate(operands)]
        return primitive.bind(*arrays, config=config)

    if not batched:
        results = bind({})
        return results, [None] * len(results)
    first_payload = 2 + config.weighted
    if primitive in (dispatch_p, combine_p) and min(batched) >= first_payload and not config.wire:
        # One routing serves the whole batch, which then only makes the rows wider.
        results = bind({idx: jnp.moveaxis(operands[idx], dim, 1) for idx, dim in batched.items()})
        return results, [None if dim is None else 1 for dim in dims[first_payload:]]
    stacked = {idx: jnp.moveaxis(operands[idx], dim, 0) for idx, dim in batched.items()}
    # Between CPU processes, XLA may mix the collectives of a loop with those beside it.
    is_short = isinstance(axis_data.size, int) and axis_data.size <= _MAX_UNROLLED_BATCH
    unroll = is_short and jax.distributed.is_initialized()
    _, results = jax.lax.scan(lambda _, item: (None, bind(item)), None, stacked, unroll=unroll)
    return results, [0] * len(results)


def _define(verb: Verb, types: Callable[..., list[Any]]) -> Primitive:
    primitive = Primitive(f"moeway_{verb}")
    primitive.multiple_results = True
    primitive.def_abstract_eval(types)
    batching.fancy_primitive_batchers[primitive] = functools.partial(_batch, primitive)
    if verb in ("route", "verify"):
        ad.primitive_jvps[primitive] = functools.partial(_no_jvp, primitive)
    else:
        ad.primitive_jvps[primitive] = functools.partial(_jvp, primitive)
        ad.primitive_transposes[primitive] = functools.partial(_transpose, primitive)
    lowering.register(primitive, verb)
    return primitive


#: `(ids, placement if placed, priority if prioritised) ->` the arrays of `tables.route_types`
route_p = _define("route", _route_types)
#: `(maker, source, slots) -> source, slots`, which fail a verb if another rank made them
verify_p = _define("verify", _verify_types)
#: `(source, slots, *xs) -> *rows`, or `(source, slots, weights, x) -> rows`
dispatch_p = _define("dispatch", _dispatch_types)
#: `(source, slots, rows) -> x`, or `(source, slots, weights, rows) -> x`
combine_p = _define("combine", _combine_types)
#: `(source, slots, x, rows) -> weights`
dot_p = _define("dot", _dot_types)

#: The arrays of the trilinear form that each primitive takes, and the one that it gives.
_ROLES = {
    dispatch_p: (("weights", "x"), "rows"),
    combine_p: (("weights", "rows"), "x"),
    dot_p: (("x", "rows"), "weights"),
}
