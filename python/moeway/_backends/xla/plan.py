"""`route` from XLA's operations. It gives the tables of `rust/core/plan.rs`, in the same terms."""

import jax
import jax.numpy as jnp

from moeway import _native
from moeway._backends.device import Arrays, Device
from moeway._backends.xla import faults
from moeway._backends.xla.indices import number, starts
from moeway._config import Config


def route(config: Config, device: Device, ids: jax.Array, report: faults.Report) -> Arrays:
    """`group_sizes`, `num_rows`, `demand`, `source`, `expert` and `slots`."""
    num_ranks, num_local = config.num_ranks, config.num_local_buckets
    capacity, alignment = config.capacity, config.alignment
    (num_tokens, top_k), num_buckets = ids.shape, num_ranks * num_local
    rank, first_device = device.place[0], device.place[1] * num_ranks

    # Sort this rank's tokens into buckets, and share the tally in one collective.
    valid = (ids >= 0) & (ids < config.num_experts)
    bucket = ids.astype(jnp.int32) // (config.num_experts // num_buckets)
    bucket = jnp.where(valid, bucket, num_buckets).ravel()
    token = jnp.arange(ids.size, dtype=jnp.int32) // max(top_k, 1)
    nth, count = number(bucket, token, num_buckets)
    tally = [_find_bad_id(config, ids, first_device + rank), count, bucket, nth]
    bad_ids, counts, buckets, nths = jnp.split(
        jax.lax.all_gather(jnp.concatenate(tally), config.axis_names),
        [sum(map(len, tally[:idx])) for idx in (1, 2, 3)],
        axis=1,
    )

    # Lay out every rank's buffer. Counted in blocks of `alignment` rows, no sum passes int32.
    num_blocks = -(-counts.sum(0, dtype=jnp.int32) // alignment).reshape(num_ranks, num_local)
    needs = num_blocks.sum(1, dtype=jnp.int32)
    first_block = starts(num_blocks, axis=1)
    begin = jnp.minimum(first_block, capacity // alignment) * alignment
    end = jnp.minimum(first_block + num_blocks, capacity // alignment) * alignment

    # In each bucket, a rank's rows follow those of the lower ranks.
    known = jnp.minimum(buckets, num_buckets - 1)
    offsets = jnp.take_along_axis(starts(counts, axis=0), known, axis=1) + nths
    kept = (buckets < num_buckets) & (offsets < (end - begin).ravel()[known])
    rows, destinations = begin.ravel()[known] + offsets, known // num_local
    slots = jnp.where(kept[rank, :, None], jnp.stack([destinations[rank], rows[rank]], -1), -1)

    here = jnp.where(kept & (destinations == rank), rows, capacity)
    senders = jnp.arange(num_ranks, dtype=jnp.int32)[:, None] * num_tokens + token
    padding = jnp.full(capacity, -1, jnp.int32)
    source = padding.at[here].set(senders, mode="drop")
    expert = padding.at[here].set(known % num_local, mode="drop")
    fits = needs[rank] <= _native.MAX_ROWS // alignment
    demand = jnp.where(fits, needs[rank] * alignment, _native.MAX_ROWS)

    # Agree on one fault with the other expert groups. Every result depends on its report.
    fault = faults.first(jnp.vstack([bad_ids, _find_overflow(config, needs, first_device)]))
    if other_axes := tuple(name for name in device.mesh_axes if name not in config.axis_names):
        fault = faults.first(jax.lax.all_gather(fault, other_axes))
    failed = report(device, fault) != faults.NO_FAULT
    return [
        jnp.where(failed, 0, (end - begin)[rank]),
        jnp.where(failed, 0, end[rank, -1:]),
        jnp.where(failed, -1, demand[None]),
        jnp.where(failed, faults.FAILED, source),
        jnp.where(failed, -1, expert),
        jnp.where(failed, faults.FAILED, slots.reshape(num_tokens, top_k, 2)),
    ]


def _find_bad_id(config: Config, ids: jax.Array, device_idx: jax.Array) -> jax.Array:
    if ids.size == 0:
        return faults.record(faults.NO_FAULT, device_idx, jnp.int32(0))
    bad = ids.ravel() >= config.num_experts
    idx = jnp.argmax(bad)
    cause = jnp.where(bad[idx], faults.BAD_ID, faults.NO_FAULT)
    return faults.record(cause, device_idx, ids.ravel()[idx], *divmod(idx, ids.shape[1]))


def _find_overflow(config: Config, needs: jax.Array, first_device: jax.Array) -> jax.Array:
    over = (needs > config.capacity // config.alignment) & (config.on_overflow == "error")
    rank = jnp.argmax(over).astype(jnp.int32)
    cause = jnp.where(over[rank], faults.OVERFLOW, faults.NO_FAULT)
    return faults.record(cause, first_device + rank, needs[rank])
