"""`route` from XLA's operations. It gives the tables of `rust/core/plan`, in the same terms."""

import functools

import jax
import jax.numpy as jnp

from moeway import _native
from moeway._backends import tables
from moeway._backends.device import Arrays, Device
from moeway._backends.xla import buckets, faults, tally
from moeway._backends.xla.indices import evenly, in_order, number, starts, take
from moeway._config import NAN_PRIORITY, Config


def route(config: Config, device: Device, operands: Arrays, report: faults.Report) -> Arrays:
    """The arrays of `tables.plan_shapes`."""
    num_ranks, num_local = config.num_ranks, config.num_local_buckets
    capacity, alignment, ids_shape = config.capacity, config.alignment, operands[0].shape
    rank, first_device = device.place[0], device.place[1] * num_ranks
    tallies = tally.gather(config, first_device + rank, operands)
    totals, found = tallies.counts.sum(0, dtype=jnp.int32), [tallies.fault]

    if config.num_placed:
        found.append(_find_unlike_placement(config, tallies.placement, first_device))
        table = jnp.where(found[-1][0] == faults.NO_FAULT, tallies.placement[0], -1)
        layout = buckets.placed(table.reshape(num_ranks, num_local), totals)
    else:
        layout = buckets.owned(config, totals)

    # Lay out every rank's buffer. Counted in blocks of `alignment` rows, no sum passes int32.
    num_blocks = buckets.num_blocks(config, layout.end - layout.begin)
    needs = num_blocks.sum(1, dtype=jnp.int32)
    sizes = _fit(config, num_blocks, capacity // alignment) * alignment
    demands = jnp.where(needs <= _native.MAX_ROWS // alignment, needs * alignment, _native.MAX_ROWS)
    found.append(_find_overflow(config, needs, first_device))

    token = tally.token_of_slots(ids_shape)
    bucket, kept, rows = _assign_rows(config, tallies, layout, sizes, token)
    destinations = bucket // num_local
    slots = jnp.where(kept[rank, :, None], jnp.stack([destinations[rank], rows[rank]], -1), -1)
    here = jnp.where(kept & (destinations == rank), rows, capacity)
    senders = jnp.arange(num_ranks, dtype=jnp.int32)[:, None] * ids_shape[0] + token
    padding = jnp.full(capacity, -1, jnp.int32)
    source = padding.at[here].set(senders, mode="drop")
    expert = padding.at[here].set(bucket % num_local, mode="drop")

    # Agree on one fault with the other expert groups. Every result depends on its report.
    fault, peak = faults.first(jnp.vstack(found)), demands.max()
    if other_axes := tuple(name for name in device.mesh_axes if name not in config.axis_names):
        words = jax.lax.all_gather(jnp.append(fault, peak), other_axes)
        fault, peak = faults.first(words[:, :-1]), words[:, -1].max()
    status = jnp.stack([(fault[0] == faults.NO_FAULT).astype(jnp.int32), peak])
    num_rows, slots = sizes[rank].sum(keepdims=True, dtype=jnp.int32), slots.reshape(*ids_shape, 2)
    own = [sizes[rank], num_rows, demands[rank, None], source, expert, slots]
    results = [*own, layout.queue, totals, status]
    if config.on_error == "flag":
        return results
    failed = report(device, fault) != faults.NO_FAULT
    blanks = 0, 0, -1, faults.FAILED, -1, faults.FAILED, -1, 0, 0
    return [jnp.where(failed, blank, x) for blank, x in zip(blanks, results, strict=True)]


def verify(config: Config, device: Device, operands: Arrays, report: faults.Report) -> Arrays:
    """`source` and `slots`, marked as failed on every device if any has another rank's."""
    maker, *routing = operands
    rank, group = device.place
    cause = tables.is_foreign(rank, maker) * faults.FOREIGN_ROUTING
    fault = faults.record(cause, group * config.num_ranks + rank, maker[0] - 1)
    fault = faults.first(jax.lax.all_gather(fault, device.mesh_axes))
    cause = fault[0] if config.on_error == "flag" else report(device, fault)
    return [jnp.where(cause != faults.NO_FAULT, faults.FAILED, x) for x in routing]


def _fit(config: Config, sizes: jax.Array, budget: jax.Array | int) -> jax.Array:
    """Cuts each row of `sizes` to its budget: evenly for a trim, and otherwise from the end."""
    return (evenly if config.trims else in_order)(sizes, budget)


def _assign_rows(
    config: Config,
    tallies: tally.Tallies,
    layout: buckets.Buckets,
    sizes: jax.Array,
    token: jax.Array,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """For each slot of each rank: its bucket, whether it gets a row there, and that row."""
    queues, begin, end = (part.ravel() for part in layout)
    each = jax.vmap(take)

    # `[ranks, buckets]`: which of a rank's tokens in the bucket's queue lie in its stretch, how
    # many of those are kept, and the row at which they start.
    positions = starts(tallies.counts, axis=0)
    position, count = (take(x.T, queues).T for x in (positions, tallies.counts))
    first, last = (jnp.clip(bound - position, 0, count) for bound in (begin, end))
    shares = _fit(config, (last - first).T, sizes.reshape(-1, 1)).T
    first_rows = starts(sizes, axis=1).ravel() + starts(shares, axis=0)

    position = each(positions, tallies.queue) + tallies.nth
    bucket = buckets.find(config, layout, tallies.queue, position)
    is_asked = take(queues, bucket) == tallies.queue
    if config.prioritised and len(token):
        choose = functools.partial(_keep_by_priority, token)
        asked = jnp.where(is_asked, bucket, len(queues))
        kept, nth = jax.vmap(choose)(tallies, asked, shares)
    else:
        nth = tallies.nth - each(first, bucket)
        kept = is_asked & (nth < each(shares, bucket))
    return bucket, kept, each(first_rows, bucket) + nth


def _keep_by_priority(
    token: jax.Array, own: tally.Tallies, bucket: jax.Array, shares: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Which of one rank's slots are kept, and for each its position among the rows that this rank
    sends to its bucket. Slots that share a row count with the highest of their priorities."""
    num_slots, num_buckets = len(token), len(shares)
    is_asked = bucket < num_buckets
    entry = jnp.where(is_asked, take(starts(own.counts), own.queue) + own.nth, num_slots)
    highest = jnp.full(num_slots, NAN_PRIORITY, jnp.int32).at[entry].max(own.priority, mode="drop")
    standing = jnp.argsort(jnp.argsort(~highest, stable=True)).astype(jnp.int32)
    nth_best, _ = number(bucket, take(standing, entry), num_buckets)
    kept = is_asked & (nth_best < take(shares, bucket))
    return kept, number(jnp.where(kept, bucket, num_buckets), token, num_buckets)[0]


def _find_unlike_placement(config: Config, tables: jax.Array, first_device: jax.Array) -> jax.Array:
    """The fault record for the first entry in which a rank's placement differs from rank 0's. Its
    last word holds rank 0's entry."""
    differs = tables != tables[0]
    rank, idx = jnp.divmod(jnp.argmax(differs).astype(jnp.int32), tables.shape[1])
    cause = differs[rank, idx] * faults.UNLIKE_PLACEMENT
    at = jnp.divmod(idx, config.num_placed)
    return (
        faults.record(cause, first_device + rank, tables[rank, idx], *at).at[-1].set(tables[0, idx])
    )


def _find_overflow(config: Config, needs: jax.Array, first_device: jax.Array) -> jax.Array:
    over = (needs > config.capacity // config.alignment) & (config.on_overflow == "error")
    rank = jnp.argmax(over).astype(jnp.int32)
    cause = jnp.where(over[rank], faults.OVERFLOW, faults.NO_FAULT)
    return faults.record(cause, first_device + rank, needs[rank])
