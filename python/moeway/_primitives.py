"""The JAX primitives, with their types and derivatives.

With `source` and `slots` fixed, the weighted dispatch, the weighted combine and `dot` are the
three partial derivatives of one trilinear form,

    sum over kept slots (t, k) of  weights[t, k] * <x[t], rows[row of (t, k)]>,

so every derivative of one, to any order, is made of the three. Without weights, dispatch and
combine are linear, and each is the other's transpose. All are pure, so that `checkpoint`, AOT
compilation and the persistent cache treat them like any other operation.

A plain `dot` would send every token once more. So the gradient of the weights multiplies tokens and
rows where another exchange has already brought them together, and only the products travel. For a
combine, that exchange is the dispatch of its cotangent, so both its gradients must come from one
equation. Two further primitives, the *pairs* `combine_tangent` and `combine_gradients`, see to
that. Each stands for two of the three primitives, and takes its rules from them.

Derivatives pass straight through a `wire`. Tangents travel as they are, and a transpose sends its
cotangent in the `grad_wire`.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir, partial_eval

from moeway import _batching
from moeway._backends import lowering, tables
from moeway._config import FLOATS, Config, Verb, accumulator
from moeway._jax.compat import like, unify, usual_promotion, varying_axes
from moeway._warn import warn


def _route_types(ids: Any, *_: Any, config: Config) -> list[Any]:
    return [like(ids, shape, dtype) for shape, dtype in tables.route_types(config, ids.shape)]


def _verify_types(maker: Any, source: Any, slots: Any, *, config: Config) -> list[Any]:
    return [source, slots]


def _dispatch_types(source: Any, slots: Any, *operands: Any, config: Config) -> list[Any]:
    if config.with_products:
        weights, x, rows = operands
        return [like(x, rows.shape, x.dtype), like(x, rows.shape[:1], weights.dtype)]
    payloads = operands[config.weighted :]
    return [like(x, (config.capacity, *x.shape[1:]), x.dtype) for x in payloads]


def _combine_types(source: Any, slots: Any, *operands: Any, config: Config) -> list[Any]:
    rows = operands[-1]
    return [like(rows, (slots.shape[0], *rows.shape[1:]), rows.dtype)]


def _dot_types(source: Any, slots: Any, x: Any, rows: Any, *, config: Config) -> list[Any]:
    return [like(x, slots.shape[:2], accumulator(x.dtype))]


def _combine_gradients_types(
    source: Any, slots: Any, weights: Any, x: Any, rows: Any, *, config: Config
) -> list[Any]:
    return [like(x, rows.shape, x.dtype), like(x, weights.shape, weights.dtype)]


def _exact(config: Config, primitive: Primitive, num_arrays: int = 2) -> Config:
    """The config with which a derivative binds `primitive`: it has no wire format, and is weighted
    if a dispatch or a combine gets two arrays after the tables."""
    weighted = num_arrays > 1 and primitive is not dot_p
    # A rank holds at most one copy of an expert, so it has no sum of its own to round.
    rounding = "once" if config.carries_experts else config.rounding
    return dataclasses.replace(config, weighted=weighted, wire=None, rounding=rounding)


def _bind_exact(primitive: Primitive, config: Config, source: Any, slots: Any, *arrays: Any) -> Any:
    return primitive.bind(source, slots, *arrays, config=_exact(config, primitive, len(arrays)))[0]


def _for_cotangent(config: Config, primitive: Primitive, num_arrays: int = 2) -> Config:
    """The config with which a transpose binds `primitive`, whose wire is the `grad_wire`."""
    return dataclasses.replace(_exact(config, primitive, num_arrays), wire=config.grad_wire)


def _zero(result: Any) -> Any:
    return ad.Zero(jax.typeof(result).to_tangent_aval())


def _is_nonzero(tangent: Any) -> bool:
    return not isinstance(tangent, ad.Zero)


def _sum(terms: Sequence[Any], empty: Any) -> Any:
    return functools.reduce(jnp.add, terms) if terms else empty


def _no_jvp(
    primitive: Primitive, primals: Sequence[Any], _: Sequence[Any], *, config: Config
) -> tuple[list[Any], list[Any]]:
    """Integers have no derivative, but JAX asks for one if they come out of a `custom_vjp`."""
    results = primitive.bind(*primals, config=config)
    return results, list(map(_zero, results))


def _jvp(
    primitive: Primitive, primals: Sequence[Any], tangents: Sequence[Any], *, config: Config
) -> tuple[list[Any], list[Any]]:
    # With a wire, the tokens that arrive are rounded, so a gradient of the weights that uses them
    # is inexact. Only a `grad_wire` permits that.
    may_use_arrivals = config.grad_wire or not config.wire
    if (
        primitive is dispatch_p
        and config.weighted
        and _is_nonzero(tangents[2])
        and may_use_arrivals
    ):
        return _jvp_scaling_on_arrival(*primals, *tangents[2:], config=config)
    results, out = _no_jvp(primitive, primals, tangents, config=config)
    if config.weighted or primitive is dot_p:
        return results, [_sum(_tangent_terms(primitive, primals, tangents[2:], config), out[0])]
    if nonzero := {idx: t for idx, t in enumerate(tangents[2:]) if _is_nonzero(t)}:
        exact = dataclasses.replace(config, wire=None)
        mover = dispatch_p if primitive is carry_p else primitive
        moved = mover.bind(*primals[:2], *nonzero.values(), config=exact)
        for idx, tangent in zip(nonzero, moved, strict=True):
            out[idx] = tangent
    return results, out


def _tangent_terms(
    primitive: Primitive, primals: Sequence[Any], tangents: Sequence[Any], config: Config
) -> list[Any]:
    """The terms of the tangent of one of the three, given the tangents of its two arrays."""
    source, slots, *arrays = primals
    if primitive is combine_p and all(map(_is_nonzero, tangents)):
        return [_bind_exact(combine_tangent_p, config, *primals, *tangents)]
    return [
        _bind_exact(primitive, config, source, slots, *arrays[:idx], tangent, *arrays[idx + 1 :])
        for idx, tangent in enumerate(tangents)
        if _is_nonzero(tangent)
    ]


@usual_promotion()
def _jvp_scaling_on_arrival(
    source: Any, slots: Any, weights: Any, x: Any, d_weights: Any, d_x: Any, *, config: Config
) -> tuple[list[Any], list[Any]]:
    """The JVP of a weighted dispatch whose weights have a tangent.

    It sends the tokens unscaled, and scales them after they have come. The backward pass then finds
    them on the same rank as the cotangent of the rows, and need not send them again.
    """
    (tokens,) = dispatch_p.bind(
        source, slots, x, config=dataclasses.replace(config, weighted=False)
    )

    def by_row(weights: Any) -> Any:
        exact = dataclasses.replace(config, grad_wire=None)
        return _bind_exact(dispatch_p, exact, source, slots, weights, _ones(weights))

    rows = scale_rows(by_row(weights), tokens)
    # Every NaN gets the same bits, as in the kernels. The barrier keeps XLA from leaving out the
    # rounding to the rows' dtype.
    rows = jax.lax.select(jnp.isnan(rows), jnp.full_like(rows, jnp.nan), rows)
    rows = jax.lax.optimization_barrier(rows)
    # The backward pass then keeps the tokens in their own dtype, and not in that of the weights.
    terms = [jax.checkpoint(scale_rows, prevent_cse=False)(by_row(d_weights), tokens)]
    terms += (
        [_bind_exact(dispatch_p, config, source, slots, weights, d_x)] if _is_nonzero(d_x) else []
    )
    return [rows], [_sum(terms, None)]


def scale_rows(factors: Any, rows: Any) -> Any:
    """Each row times its factor, in the dtype of the factors, rounded to that of the rows."""
    factors = factors.reshape(len(rows), *[1] * (rows.ndim - 1))
    return (factors * rows.astype(factors.dtype)).astype(rows.dtype)


def _ones(per_slot: Any, dtype: Any = None) -> Any:
    """Tokens of width 1 that are all ones. With them, a weighted dispatch moves one number from
    each slot to its row, and `dot` moves one back."""
    ones = jnp.ones((len(per_slot), 1), per_slot.dtype if dtype is None else dtype)
    return unify([ones], varying_axes(per_slot))[0]


def _transpose(
    primitive: Primitive,
    cotangents: Sequence[Any],
    source: Any,
    slots: Any,
    *operands: Any,
    config: Config,
) -> list[Any]:
    def bind(transposed: Primitive, *arrays: Any) -> Any:
        if primitive is dot_p or not config.grad_wire:
            return _bind_exact(transposed, config, source, slots, *arrays)
        if transposed is dot_p and primitive is combine_p:
            # `dot` has no wire format. Only `combine_gradients` can multiply the rows with a
            # cotangent that has travelled quantised.
            ones = jnp.broadcast_to(_ones(slots, accumulator(arrays[0].dtype)), slots.shape[:2])
            own = _for_cotangent(config, combine_p)
            return combine_gradients_p.bind(source, slots, ones, *arrays, config=own)[1]
        own = (_exact if transposed is dot_p else _for_cotangent)(config, transposed, len(arrays))
        return transposed.bind(source, slots, *arrays, config=own)[0]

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
    """`linear(x)` for a cotangent of any dtype that can be dispatched, though `linear` may be a
    combine, which takes only floats of 16 bits or more."""
    if x.dtype in FLOATS:
        return linear(x)
    if jnp.iscomplexobj(x):
        return jax.lax.complex(linear(x.real), linear(x.imag))
    warn(
        f"the gradient of a {x.dtype} array that moeway sends is rounded to {x.dtype}, in which "
        "small numbers are zero. Dispatch the wide array with wire= and dequantize=False, or send "
        "what moeway.quantize makes of it, and the gradient keeps the wide dtype"
    )
    return linear(x.astype(jnp.float32)).astype(x.dtype)


def _pair_jvp(
    pair: Primitive, primals: Sequence[Any], tangents: Sequence[Any], *, config: Config
) -> tuple[list[Any], list[Any]]:
    results, zeros = _no_jvp(pair, primals, tangents, config=config)
    terms: list[list[Any]] = [[] for _ in results]
    for primitive, takes, gives in _PARTS[pair]:
        operands = [primals[idx] for idx in (0, 1, *takes)]
        terms[gives] += _tangent_terms(primitive, operands, [tangents[i] for i in takes], config)
    return results, list(map(_sum, terms, zeros))


def _pair_transpose(
    pair: Primitive, cotangents: Sequence[Any], *operands: Any, config: Config
) -> list[Any]:
    is_linear = list(map(ad.is_undefined_primal, operands))
    if pair is combine_tangent_p and all(is_linear[4:]) and _is_nonzero(cotangents[0]):
        source, slots, weights, rows = operands[:4]
        arrays = source, slots, weights, cotangents[0], rows
        to_rows, to_weights = combine_gradients_p.bind(
            *arrays, config=_for_cotangent(config, combine_p)
        )
        return [None, None, None, None, to_weights, to_rows]
    terms: list[list[Any]] = [[] for _ in operands]
    for primitive, takes, gives in _PARTS[pair]:
        own = [operands[idx] for idx in (0, 1, *takes)]
        got = _transpose(primitive, [cotangents[gives]], *own, config=config)
        for idx, cotangent in zip(takes, got[2:], strict=True):
            terms[idx] += [] if cotangent is None else [cotangent]
    return [_sum(own, None) for own in terms]


def _combine_tangent(*operands: Any, config: Config) -> list[Any]:
    terms = [
        _bind_exact(primitive, config, *(operands[idx] for idx in (0, 1, *takes)))
        for primitive, takes, _ in _PARTS[combine_tangent_p]
    ]
    return [_sum(terms, None)]


def _combine_gradients(
    source: Any, slots: Any, weights: Any, x: Any, rows: Any, *, config: Config
) -> list[Any]:
    multiplying = dataclasses.replace(config, with_products=True)
    to_rows, products = dispatch_p.bind(source, slots, weights, x, rows, config=multiplying)
    return [to_rows, products_by_slot(source, slots, weights, products, config=config)]


def products_by_slot(
    source: Any, slots: Any, weights: Any, products: Any, *, config: Config
) -> Any:
    """Brings the products of a dispatch back: the gradient of a combine's weights."""
    return _bind_exact(dot_p, config, source, slots, _ones(weights), products[:, None])


def _drop_unused_gradient(is_used: list[bool], *rest: Any) -> tuple[list[bool], JaxprEqn | None]:
    """JAX's rule for dead code in `combine_gradients_p`. If only one result is used, the equation
    becomes the primitive that gives it. `dot` cannot take its place if the cotangent has a wire."""
    # The arguments between `is_used` and the equation differ between releases of JAX.
    eqn = rest[-1]
    config = eqn.params["config"]
    if all(is_used) or not any(is_used) or (config.wire and is_used[1]):
        return [any(is_used)] * len(eqn.invars), eqn if any(is_used) else None
    primitive, takes, gives = _PARTS[eqn.primitive][is_used.index(True)]
    kept = 0, 1, *takes
    part = eqn.replace(
        primitive=primitive,
        invars=[eqn.invars[idx] for idx in kept],
        outvars=[eqn.outvars[gives]],
        params={"config": dataclasses.replace(_exact(config, primitive), wire=config.wire)},
    )
    return [idx in kept for idx in range(len(eqn.invars))], part


def _new(name: str, types: Callable[..., list[Any]]) -> Primitive:
    primitive = Primitive(f"moeway_{name}")
    primitive.multiple_results = True
    primitive.def_abstract_eval(types)
    moves_rows = name in ("dispatch", "combine", "carry")
    rule = functools.partial(_batching.batch, primitive, moves_rows)
    batching.fancy_primitive_batchers[primitive] = rule
    return primitive


def _define_pair(
    name: str, types: Callable[..., list[Any]], compute: Callable[..., list[Any]]
) -> Primitive:
    pair = _new(name, types)
    ad.primitive_jvps[pair] = functools.partial(_pair_jvp, pair)
    ad.primitive_transposes[pair] = functools.partial(_pair_transpose, pair)
    mlir.register_lowering(pair, mlir.lower_fun(compute, multiple_results=True))
    return pair


def _define(verb: Verb, types: Callable[..., list[Any]]) -> Primitive:
    primitive = _new(verb, types)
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
#: `(source, slots, *xs) -> *rows`, or `(source, slots, weights, x) -> rows`. With products,
#: which only the lowering of a pair asks for, `(source, slots, weights, x, rows) -> rows, products`
dispatch_p = _define("dispatch", _dispatch_types)
#: `(source, slots, rows) -> x`, or `(source, slots, weights, rows) -> x`
combine_p = _define("combine", _combine_types)
#: `(source, slots, x, rows) -> weights`
dot_p = _define("dot", _dot_types)


def _no_rows(source: Any, slots: Any, carrier: Any, *, config: Config) -> list[Any]:
    return [jnp.zeros_like(carrier, shape=(config.capacity, *carrier.shape[1:]))]


#: `(source, slots, carrier) -> carrier`, for a `Quantized`. It gives zeros and sends nothing, but
#: its derivative is that of a dispatch.
carry_p = _new("carry", _dispatch_types)
ad.primitive_jvps[carry_p] = functools.partial(_jvp, carry_p)
mlir.register_lowering(carry_p, mlir.lower_fun(_no_rows, multiple_results=True))

#: The arrays of the trilinear form that each primitive takes, and the one that it gives.
_ROLES = {
    dispatch_p: (("weights", "x"), "rows"),
    combine_p: (("weights", "rows"), "x"),
    dot_p: (("x", "rows"), "weights"),
}

#: `(source, slots, weights, rows, d_weights, d_rows) -> d_x`
combine_tangent_p = _define_pair("combine_tangent", _combine_types, _combine_tangent)
#: Its transpose: `(source, slots, weights, x, rows) -> rows, weights`
combine_gradients_p = _define_pair(
    "combine_gradients", _combine_gradients_types, _combine_gradients
)
partial_eval.dce_rules[combine_gradients_p] = _drop_unused_gradient

#: What each pair stands for: a primitive, the positions of its arrays among the pair's operands,
#: and the result that it adds to.
_PARTS = {
    combine_tangent_p: [(combine_p, (4, 3), 0), (combine_p, (2, 5), 0)],
    combine_gradients_p: [(dispatch_p, (2, 3), 0), (dot_p, (3, 4), 1)],
}
