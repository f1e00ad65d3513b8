"""`on_overflow="repeat"`: a layer taken in rounds, each over one part of a routing's buffer."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jax.interpreters import ad

from moeway._config import accumulator
from moeway._jax.compat import unify, usual_promotion, varying_axes
from moeway._routing import Routing, made_here

#: Takes the arrays that a layer reads and the first row of a round, and gives that round's sums.
Round = Callable[[list[Any], jax.Array], jax.Array]


def sum_rounds(
    layer: Callable[[Any, Routing], jax.Array], inputs: Any, routing: Routing
) -> jax.Array:
    """The sum of `layer(inputs, part)` over the parts of the buffer that any device uses.

    The first round is plain, so a call that fits costs what it would without this. The others are
    computed again in the backward pass, and keep nothing between the two.
    """
    config, peak = routing._config, routing._peak
    if peak is None:
        return layer(inputs, routing)
    size = config.capacity // config.num_rounds
    # An input's gradient is then summed over the devices once, and not in every round.
    inputs = jax.tree.map(lambda x: unify([x], varying_axes(peak))[0], inputs)
    # Tracing makes an argument of every array that the layer reads, even through a closure.
    traced = jax.make_jaxpr(lambda start: layer(inputs, _part(routing, start, size)))(peak[0])
    (result,) = traced.out_avals

    def one_round(arrays: list[Any], start: jax.Array) -> jax.Array:
        return jaxpr_as_fun(ClosedJaxpr(traced.jaxpr, arrays))(start)[0]

    wide = accumulator(result.dtype)
    zeros = ad.zeros_like_aval(result.update(dtype=wide))
    later, arrays, start = _later_rounds(one_round, size, list(traced.consts), peak[0], zeros)
    return (one_round(arrays, start).astype(wide) + later).astype(result.dtype)


def _fold(step: Callable[[Any, jax.Array], Any], value: Any, size: int, peak: jax.Array) -> Any:
    """Applies `step(value, first row)` for each round after the first. It also gives the row 0,
    in a form that makes XLA wait for the loop."""

    def advance(state: tuple[jax.Array, Any]) -> tuple[jax.Array, Any]:
        return state[0] + size, step(state[1], state[0])

    state = jnp.full_like(peak, size), value
    end, value = jax.lax.while_loop(lambda state: state[0] < peak, advance, state)
    return value, jnp.minimum(end, 0)


def _add_rounds(
    one_round: Round, size: int, arrays: list[Any], peak: jax.Array, total: jax.Array
) -> tuple[jax.Array, list[Any], jax.Array]:
    """The sum of the later rounds, and then the arguments for the first.

    Those pass through here so that the first round runs last, and its backward pass first. What it
    keeps between the two is then never in memory beside another round, and the other rounds add
    their gradients to its own in place.
    """

    def add(total: jax.Array, start: jax.Array) -> jax.Array:
        return total + one_round(arrays, start).astype(total.dtype)

    total, start = _fold(add, total, size, peak)
    return total, arrays, start


def _forward(one_round: Round, size: int, *primals: Any) -> tuple[Any, Any]:
    arrays, peak, total = custom_vjp_primal_tree_values(primals)
    moving = {idx: () for idx, primal in enumerate(primals[0]) if primal.perturbed}
    return _add_rounds(one_round, size, arrays, peak, total), (arrays, peak, moving)


def _backward(one_round: Round, size: int, saved: Any, cotangents: Any) -> tuple[Any, None, None]:
    arrays, peak, moving = saved
    values = {idx: arrays[idx] for idx in moving if jnp.issubdtype(arrays[idx].dtype, jnp.inexact)}
    to_total = _instantiated(cotangents[0])

    def add(gradients: dict[int, Any], start: jax.Array) -> dict[int, Any]:
        def this_round(values: dict[int, Any]) -> jax.Array:
            merged = [values.get(idx, x) for idx, x in enumerate(arrays)]
            return one_round(merged, start).astype(to_total.dtype)

        return jax.tree.map(jnp.add, gradients, *jax.vjp(this_round, values)[1](to_total))

    gradients = {idx: _instantiated(cotangents[1][idx]) for idx in values}
    gradients, _ = _fold(add, gradients, size, peak)
    return [gradients.get(idx) for idx in range(len(arrays))], None, None


def _instantiated(cotangent: Any) -> jax.Array:
    return ad.zeros_like_aval(cotangent.aval) if isinstance(cotangent, SymbolicZero) else cotangent


_later_rounds = jax.custom_vjp(_add_rounds, nondiff_argnums=(0, 1))
_later_rounds.defvjp(_forward, _backward, symbolic_zeros=True)


@usual_promotion()
def _part(routing: Routing, start: jax.Array, size: int) -> Routing:
    """The routing of the rows from `start` to `start + size` of every rank."""
    assert routing.group_sizes is not None
    assert routing.expert is not None
    ends = jnp.clip(jnp.cumsum(routing.group_sizes, dtype=jnp.int32) - start, 0, size)
    rank, row = routing._slots[..., 0], routing._slots[..., 1]
    kept = (row >= start) & (row - start < size)
    # A negative row may be the mark of a failed route, which must stay.
    outside = jnp.minimum(row, -1)
    slots = jnp.where(kept[..., None], jnp.stack([rank, row - start], -1), outside[..., None])
    part = dataclasses.replace(
        routing,
        group_sizes=ends - jnp.pad(ends[:-1], (1, 0)),
        num_rows=ends[-1:],
        kept=kept,
        source=jax.lax.dynamic_slice_in_dim(routing.source, start, size),
        expert=jax.lax.dynamic_slice_in_dim(routing.expert, start, size),
        _slots=slots,
        _config=dataclasses.replace(routing._config, capacity=size, num_rounds=1),
        _peak=None,
    )
    return made_here(part)
