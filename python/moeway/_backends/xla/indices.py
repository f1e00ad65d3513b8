"""Counting and numbering with static shapes."""

import jax
import jax.numpy as jnp


def starts(sizes: jax.Array, axis: int = 0) -> jax.Array:
    """Where each of a sequence of runs starts."""
    return jnp.cumsum(sizes, axis, dtype=jnp.int32) - sizes


def in_order(sizes: jax.Array, budget: jax.Array | int) -> jax.Array:
    """Gives each size along the last axis what it asks for in turn, until the budget is spent."""
    return jnp.clip(budget - starts(sizes, sizes.ndim - 1), 0, sizes)


def evenly(sizes: jax.Array, budget: jax.Array | int) -> jax.Array:
    """Cuts the largest sizes along the last axis to one level, the highest that fits. What is then
    left of the budget goes to the first that were cut, one each."""
    # For each size in ascending order: the level if all smaller sizes stay whole, and it and the
    # larger ones share the rest of the budget. The highest of those is the true level.
    num_sharing = jnp.arange(sizes.shape[-1], 0, -1, dtype=jnp.int32)
    shares = (budget - starts(jnp.sort(sizes), sizes.ndim - 1)) // num_sharing
    level = jnp.minimum(sizes, shares.max(-1, keepdims=True))
    left = budget - level.sum(-1, keepdims=True, dtype=jnp.int32)
    return level + in_order((sizes > level).astype(jnp.int32), left)


def number(group: jax.Array, item: jax.Array, num_groups: int) -> tuple[jax.Array, jax.Array]:
    """Numbers the distinct items of each group in ascending order.

    An entry whose group is `num_groups` belongs to none, and its number means nothing.

    Returns:
        The number of each entry's item within its group, and how many distinct items each group
        has.
    """
    if len(group) == 0:
        return group, jnp.zeros_like(group, shape=num_groups)
    entries = jnp.arange(len(group), dtype=jnp.int32)
    group, item, entries = jax.lax.sort((group, item, entries), num_keys=2, is_stable=False)
    is_new = (group != jnp.roll(group, 1)) | (item != jnp.roll(item, 1))
    is_new = is_new.at[0].set(True).astype(jnp.int32)
    sizes = jnp.zeros(num_groups, jnp.int32).at[group].add(is_new, mode="drop")
    nth = jnp.cumsum(is_new, dtype=jnp.int32) - 1 - take(starts(sizes), group)
    return jnp.zeros_like(nth).at[entries].set(nth, unique_indices=True), sizes


def take(x: jax.Array, idx: jax.Array) -> jax.Array:
    """The rows of `x` at `idx`. An index out of range gives a row that the caller must not use."""
    return x.at[idx].get(mode="clip", wrap_negative_indices=False)
