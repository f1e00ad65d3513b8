"""`on_overflow="repeat"`: a layer taken in rounds, each over one part of a routing's buffer."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from moeway._config import accumulator
from moeway._jax.compat import unify, usual_promotion, varying_axes
from moeway._routing import Routing, made_here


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
    first = layer(inputs, _part(routing, 0, size))
    wide = accumulator(first.dtype)

    @jax.checkpoint
    def one_round(inputs: Any, start: jax.Array) -> jax.Array:
        def run() -> jax.Array:
            return layer(inputs, _part(routing, start, size))

        return jax.lax.cond(peak[0] > start, run, lambda: jnp.zeros_like(first))

    @jax.checkpoint
    def with_later_rounds(inputs: Any, first: jax.Array) -> jax.Array:
        def add(total: jax.Array, start: jax.Array) -> tuple[jax.Array, None]:
            return total + one_round(inputs, start).astype(wide), None

        def run() -> jax.Array:
            starts = jnp.arange(1, config.num_rounds, dtype=jnp.int32) * size
            return jax.lax.scan(add, first.astype(wide), starts)[0].astype(first.dtype)

        return jax.lax.cond(peak[0] > size, run, lambda: first)

    return with_later_rounds(inputs, first)


@usual_promotion()
def _part(routing: Routing, start: jax.Array | int, size: int) -> Routing:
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
