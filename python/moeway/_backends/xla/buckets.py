"""Which stretch of which queue each bucket is asked to hold, as in `rust/core/plan/buckets.rs`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from moeway import _native
from moeway._backends.xla.indices import in_order, number, starts, take
from moeway._config import Config


class Buckets(NamedTuple):
    """Three `[ranks, buckets]` arrays. An unused bucket has the queue -1 and an empty stretch."""

    queue: jax.Array
    begin: jax.Array
    end: jax.Array


def placed(table: jax.Array, totals: jax.Array) -> Buckets:
    """The buckets that a table names. The replicas of an expert share its queue evenly."""
    num_queues = len(totals)
    queue = jnp.where((table >= 0) & (table < num_queues), table, -1)
    group = jnp.where(queue >= 0, queue, num_queues).ravel()
    nth, num_replicas = number(group, jnp.arange(table.size, dtype=jnp.int32), num_queues)
    # `total * nth` may pass 32 bits. The remainder times `nth` cannot: a table has 2^16 entries.
    count = jnp.maximum(take(num_replicas, group), 1).astype(jnp.uint32)
    whole, rest = jnp.divmod(take(totals, group).astype(jnp.uint32), count)

    def bound(nth: jax.Array) -> jax.Array:
        nth = nth.astype(jnp.uint32)
        position = (whole * nth + rest * nth // count).astype(jnp.int32)
        return jnp.where(queue >= 0, position.reshape(table.shape), 0)

    return Buckets(queue, bound(nth), bound(nth + 1))


def owned(config: Config, totals: jax.Array) -> Buckets:
    """The buckets without a placement. Each queue lies whole on the rank that owns it, except for
    the stretches that overloaded ranks hand to the spares of others."""
    shape = config.num_ranks, config.num_owned

    def by_owner(values: jax.Array, fill: int) -> jax.Array:
        values = jnp.pad(values, (0, shape[0] * shape[1] - len(values)), constant_values=fill)
        return jnp.pad(
            values.reshape(shape), [(0, 0), (0, config.num_spares)], constant_values=fill
        )

    end = by_owner(totals, 0)
    queue = by_owner(jnp.zeros_like(totals) + jnp.arange(len(totals), dtype=jnp.int32), -1)
    buckets = Buckets(queue, jnp.zeros_like(end), end)
    return _lend(config, buckets) if config.num_spares else buckets


def find(config: Config, buckets: Buckets, queue: jax.Array, position: jax.Array) -> jax.Array:
    """For each position in a queue, the flat index of the bucket whose stretch holds it. If none
    does, the result is some other bucket, so the caller must compare the queues."""
    if not config.is_balanced:
        return queue
    queues, begin, end = (part.ravel() for part in buckets)
    lengths = jnp.zeros(config.num_queues, jnp.int32).at[queues].add(end - begin)
    # With the queues laid end to end, the stretches that are not empty cover one range without
    # gaps, so a binary search finds the one that holds a position.
    first = starts(lengths)
    keys = jnp.where(end > begin, take(first, queues) + begin, _native.MAX_ROWS)
    order = jnp.argsort(keys).astype(jnp.int32)
    found = jnp.searchsorted(
        keys[order], take(first, queue) + position, "right", method="scan_unrolled"
    )
    return take(order, found.astype(jnp.int32) - 1)


def num_blocks(config: Config, num_rows: jax.Array) -> jax.Array:
    """The blocks of `alignment` rows that hold `num_rows`."""
    return -(-num_rows // config.alignment)


def _lend(config: Config, buckets: Buckets) -> Buckets:
    """Moves stretches from overloaded ranks to the spares of ranks with room, in the same steps as
    `lend` in `rust/core/plan/buckets.rs`, which explains them.

    Each step fills one rank's spares, so there are fewer steps than ranks. A rank's `excess` is the
    number of blocks by which it is over its limit, and is negative if it has room.
    """
    num_ranks, num_owned = config.num_ranks, config.num_owned
    width = min(config.num_spares, num_owned)
    spares = slice(num_owned, num_owned + width)

    def step(_: jax.Array, state: tuple[Buckets, jax.Array]) -> tuple[Buckets, jax.Array]:
        (queue, begin, end), excess = state
        lender, borrower = jnp.argmax(excess), jnp.argmin(excess)
        over, room = jnp.maximum(excess, 0), jnp.maximum(-excess, 0)
        others_over = over.at[lender].set(0).sum(dtype=jnp.int32)
        unmet = others_over - _saturating_sum(room.at[borrower].set(0))
        wanted = jnp.minimum(room[borrower], over[lender] + jnp.maximum(unmet, 0))

        own = num_blocks(config, end[lender, :num_owned])
        fullest = jnp.argsort(-own, stable=True)[:width]
        given = in_order(own[fullest], wanted)
        old_end = end[lender, fullest]
        cut = jnp.where(given > 0, (own[fullest] - given) * config.alignment, old_end)
        end = end.at[lender, fullest].set(cut)

        def fill(array: jax.Array, values: jax.Array) -> jax.Array:
            return array.at[borrower, spares].set(
                jnp.where(given > 0, values, array[borrower, spares])
            )

        buckets = Buckets(fill(queue, queue[lender, fullest]), fill(begin, cut), fill(end, old_end))
        excess = excess.at[lender].add(-given.sum(dtype=jnp.int32))
        return buckets, excess.at[borrower].multiply((wanted == 0).astype(jnp.int32))

    limit = config.capacity // config.alignment // config.num_rounds
    excess = num_blocks(config, buckets.end).sum(1, dtype=jnp.int32) - limit
    return jax.lax.fori_loop(0, num_ranks - 1, step, (buckets, excess))[0]


def _saturating_sum(sizes: jax.Array) -> jax.Array:
    """The sum of a few int32 sizes, or the largest int32 if it would overflow."""
    low = (sizes & 0xFFFF).sum(dtype=jnp.int32)
    high = (sizes >> 16).sum(dtype=jnp.int32) + (low >> 16)
    return jnp.where(high >> 15 > 0, _native.MAX_ROWS, high << 16 | low & 0xFFFF)
