"""Every rank's tokens, sorted into the queues, as in `rust/core/plan/tally.rs`."""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from moeway._backends.device import Arrays
from moeway._backends.xla import faults
from moeway._backends.xla.indices import number, take
from moeway._config import NAN_PRIORITY, Config


class Tallies(NamedTuple):
    """Arrays with a row for each rank of the expert group. Those not in use have no columns."""

    #: The first fault in the rank's operands.
    fault: jax.Array
    #: Its tokens in each queue.
    counts: jax.Array
    #: The queue of each slot, or the number of queues for none.
    queue: jax.Array
    #: The place of each slot's token among the rank's tokens in that queue.
    nth: jax.Array
    #: The operands, flattened.
    placement: jax.Array
    priority: jax.Array


def gather(config: Config, device_idx: jax.Array, operands: Arrays) -> Tallies:
    """Counts this rank's tokens, and shares the tally in one collective."""
    ids, absent = operands[0].ravel(), jnp.zeros((0,), jnp.int32)
    num_experts, num_queues, top_k = config.num_experts, config.num_queues, operands[0].shape[1]
    table = operands[1].ravel() if config.num_placed else absent
    priority = operands[-1].ravel() if config.prioritised else absent

    def first(causes: jax.Array, values: jax.Array, width: int) -> jax.Array:
        return faults.first_entry(causes, device_idx, values, width)

    is_bad = ids >= num_experts
    is_routed, causes = (ids >= 0) & ~is_bad, jnp.where(is_bad, faults.BAD_ID, faults.NO_FAULT)
    experts, found = ids.astype(jnp.int32), []
    if config.num_placed:
        is_wrong = (table < -1) | (table >= num_experts)
        found.append(first(is_wrong * faults.BAD_PLACEMENT, table, config.num_placed))
        entries = jnp.zeros(num_experts, bool).at[table]
        has_group = take(entries.set(True, mode="drop", wrap_negative_indices=False), experts)
        causes = jnp.where(is_routed & ~has_group, faults.UNPLACED, causes)
        is_routed &= has_group
    found.append(first(causes, ids, top_k))
    if config.prioritised:
        is_nan = is_routed & (priority == NAN_PRIORITY)
        found.append(first(is_nan * faults.BAD_PRIORITY, priority, top_k))

    queue = jnp.where(is_routed, experts // (num_experts // num_queues), num_queues)
    nth, count = number(queue, token_of_slots(operands[0].shape), num_queues)
    parts = [faults.first(jnp.stack(found)), count, queue, nth, table, priority]
    words = jax.lax.all_gather(jnp.concatenate(parts), config.axis_names)
    return Tallies(*jnp.split(words, [*itertools.accumulate(map(len, parts[:-1]))], axis=1))


def token_of_slots(ids_shape: tuple[int, ...]) -> jax.Array:
    """The token of each slot, flattened."""
    return jax.lax.broadcasted_iota(jnp.int32, ids_shape, 0).ravel()
