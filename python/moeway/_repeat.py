"""`on_overflow="repeat"`: a layer taken in rounds, each over one part of a routing's buffer."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jax.interpreters import ad

from moeway._config import accumulator
from moeway._jax.compat import unify, usual_promotion, varying_axes
from moeway._routing import Routing, for_checkpoints

#: Takes the arrays that a layer reads and the first row of a round, and gives that round's sums.
Round = Callable[[list[Any], jax.Array], list[jax.Array]]


def sum_rounds(
    layer: Callable[[Any, Sequence[Routing]], Any], inputs: Any, routings: Sequence[Routing]
) -> Any:
    """Calls `layer(inputs, routings)` once for each round, and sums the pytrees that it gives.

    A routing's buffer spans all the rounds that there could be, and each round gets the routings
    of one slice of it. There are as many rounds as the busiest device needs for any routing.

    The first round keeps what its backward pass needs, so a call that fits computes nothing twice.
    The others keep nothing, and are computed again.
    """
    config, peaks = routings[0]._config, [it._peak for it in routings if it._peak is not None]
    if peaks or len(routings) > 1:
        # The inputs are made to vary over the devices here, once. Their gradients are then summed
        # over the devices once too, and not for each part or round.
        inputs = jax.tree.map(lambda x: unify([x], varying_axes(routings[0].source))[0], inputs)
    if not peaks:
        return layer(inputs, routings)
    peak, size = functools.reduce(jnp.maximum, peaks), config.capacity // config.num_rounds

    def from_row(start: jax.Array) -> Any:
        return layer(inputs, [_part(routing, start, size) for routing in routings])

    # Tracing makes an argument of every array that the layer reads, even through a closure.
    traced, types = jax.make_jaxpr(from_row, return_shape=True)(peak[0])

    def one_round(arrays: list[Any], start: jax.Array) -> list[jax.Array]:
        return jaxpr_as_fun(ClosedJaxpr(traced.jaxpr, arrays))(start)

    zeros = [ad.zeros_like_aval(it.update(dtype=_for_sums(it.dtype))) for it in traced.out_avals]
    # Without a `jit`, an eager shard_map cannot differentiate a `custom_vjp` that has
    # `symbolic_zeros`.
    rounds = jax.jit(functools.partial(_rounds, one_round, size))
    return jax.tree.unflatten(jax.tree.structure(types), rounds([*traced.consts], peak[0], zeros))


def _for_sums(dtype: Any) -> Any:
    return accumulator(dtype) if jnp.issubdtype(dtype, jnp.floating) else dtype


def _fold(step: Callable[[Any, jax.Array], Any], value: Any, size: int, peak: jax.Array) -> Any:
    """Applies `step(value, first row)` for each round after the first.

    Beside the last value, it gives a zero that depends on the loop. Using that zero as the first
    row of the first round makes XLA run that round after the others.
    """

    def advance(state: tuple[jax.Array, Any]) -> tuple[jax.Array, Any]:
        return state[0] + size, step(state[1], state[0])

    state = jnp.full_like(peak, size), value
    end, value = jax.lax.while_loop(lambda state: state[0] < peak, advance, state)
    return value, jnp.minimum(end, 0)


def _add_later_rounds(
    one_round: Round, size: int, arrays: list[Any], peak: jax.Array, totals: list[jax.Array]
) -> tuple[list[jax.Array], jax.Array]:
    return _fold(lambda totals, start: _add(totals, one_round(arrays, start)), totals, size, peak)


def _add_rounds(
    one_round: Round, size: int, arrays: list[Any], peak: jax.Array, totals: list[jax.Array]
) -> list[jax.Array]:
    totals, start = _add_later_rounds(one_round, size, arrays, peak, totals)
    return _finish(totals, one_round(arrays, start))


def _add(totals: list[jax.Array], terms: list[jax.Array]) -> list[jax.Array]:
    return jax.tree.map(lambda total, term: total + term.astype(total.dtype), totals, terms)


def _finish(totals: list[jax.Array], first: list[jax.Array]) -> list[jax.Array]:
    return jax.tree.map(lambda total, term: total.astype(term.dtype), _add(totals, first), first)


def _linearize(
    one_round: Round, arrays: list[Any], perturbed: Iterable[int], start: jax.Array
) -> tuple[list[jax.Array], Any]:
    """`jax.linearize` of one round, by the arrays whose positions are in `perturbed`."""

    def this_round(values: dict[int, Any]) -> list[jax.Array]:
        return one_round([values.get(idx, x) for idx, x in enumerate(arrays)], start)

    return jax.linearize(this_round, {idx: arrays[idx] for idx in perturbed})


def _forward(one_round: Round, size: int, *primals: Any) -> tuple[list[jax.Array], Any]:
    """The first round runs last here, and first in the backward pass. So its residuals are never in
    memory at the same time as another round's arrays."""
    arrays, peak, totals = custom_vjp_primal_tree_values(primals)
    # Among the residuals, the items of a list would become arrays, but the keys of a dict stay
    # Python's integers.
    perturbed = dict.fromkeys(
        idx
        for idx, x in enumerate(primals[0])
        if x.perturbed and jnp.issubdtype(x.value.dtype, jnp.inexact)
    )
    totals, start = _add_later_rounds(one_round, size, arrays, peak, totals)
    first, linear = _linearize(one_round, arrays, perturbed, start)
    return _finish(totals, first), (arrays, peak, perturbed, linear)


def _backward(one_round: Round, size: int, saved: Any, to_totals: Any) -> tuple[Any, None, None]:
    arrays, peak, perturbed, linear_first = saved
    # A result that no loss reads is left out. Zeros for it would turn an infinite slope into NaN.
    used = [
        idx
        for idx, x in enumerate(to_totals)
        if not isinstance(x, SymbolicZero) and x.dtype != jax.dtypes.float0
    ]
    if not used:
        return [None] * len(arrays), None, None

    def pull_back(linear: Any) -> dict[int, Any]:
        def used_part(tangents: dict[int, Any]) -> list[Any]:
            results = linear(tangents)
            return [results[idx] for idx in used]

        transposed = jax.linear_transpose(used_part, {idx: arrays[idx] for idx in perturbed})
        return transposed([to_totals[idx] for idx in used])[0]

    def add(gradients: dict[int, Any], start: jax.Array) -> dict[int, Any]:
        _, linear = _linearize(one_round, arrays, perturbed, start)
        return jax.tree.map(jnp.add, gradients, pull_back(linear))

    gradients, _ = _fold(add, pull_back(linear_first), size, peak)
    return [gradients.get(idx) for idx in range(len(arrays))], None, None


_rounds = jax.custom_vjp(_add_rounds, nondiff_argnums=(0, 1))
_rounds.defvjp(_forward, _backward, symbolic_zeros=True)


@usual_promotion()
def _part(routing: Routing, start: jax.Array, size: int) -> Routing:
    """The routing of the rows from `start` to `start + size` of every rank."""
    assert routing.group_sizes is not None
    assert routing.expert is not None
    ends = jnp.clip(jnp.cumsum(routing.group_sizes, dtype=jnp.int32) - start, 0, size)
    row = routing._slots[..., 1]
    kept = (row >= start) & (row - start < size)
    # A negative row may be the mark of a failed route, which must stay.
    outside = jnp.minimum(row, -1)
    moved = routing._slots - start * jnp.array([0, 1], jnp.int32)
    slots = jnp.where(kept[..., None], moved, outside[..., None])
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
    return for_checkpoints(part)
