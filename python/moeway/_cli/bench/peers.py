"""The two ways in which a JAX user does the job without moeway."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from moeway._cli.bench.workload import AXIS, Workload, expert


def with_all_gather(work: Workload, x: jax.Array, ids: jax.Array, weights: jax.Array) -> jax.Array:
    """Every rank gets all tokens, picks its own, and the partial sums are reduced and scattered."""
    top_k, num_local = work.shape.top_k, work.shape.num_experts // work.num_ranks
    all_x, all_ids, all_weights = jax.lax.all_gather((x, ids, weights), AXIS, tiled=True)
    owner, local = jnp.divmod(all_ids.ravel(), num_local)
    is_mine = owner == jax.lax.axis_index(AXIS)
    slots = jnp.argsort(jnp.where(is_mine, local, num_local), stable=True)[: work.capacity]
    tokens = slots // top_k
    rows = expert(all_x[tokens])
    gates = jnp.where(is_mine[slots], all_weights.ravel()[slots], 0)
    sums = jnp.zeros_like(all_x, jnp.float32).at[tokens].add(gates[:, None] * rows)
    return jax.lax.psum_scatter(sums, AXIS, tiled=True).astype(x.dtype)


def _all_to_all(blocks: jax.Array) -> jax.Array:
    return jax.lax.all_to_all(blocks, AXIS, split_axis=0, concat_axis=0)


def with_all_to_all(
    work: Workload,
    x: jax.Array,
    ids: jax.Array,
    weights: jax.Array,
    all_to_all: Callable[[jax.Array], jax.Array] = _all_to_all,
) -> jax.Array:
    """Each rank sends every other a block of fixed size, which is sorted by expert on arrival."""
    top_k, num_local = work.shape.top_k, work.shape.num_experts // work.num_ranks
    num_rows = work.num_ranks * work.pair_capacity

    def exchange(rows: jax.Array) -> jax.Array:
        blocks = rows.reshape(work.num_ranks, work.pair_capacity, *rows.shape[1:])
        return all_to_all(blocks).reshape(rows.shape)

    owner, local = jnp.divmod(ids.ravel(), num_local)
    goes_to = owner[:, None] == jnp.arange(work.num_ranks)
    row_of_slot = owner * work.pair_capacity + (goes_to * (goes_to.cumsum(0) - 1)).sum(1)
    token_of_row = jnp.zeros(num_rows, jnp.int32).at[row_of_slot].set(jnp.arange(ids.size) // top_k)
    expert_of_row = jnp.full(num_rows, num_local, jnp.int32).at[row_of_slot].set(local)

    by_expert = jnp.argsort(exchange(expert_of_row), stable=True)
    rows = expert(exchange(x[token_of_row])[by_expert])
    returned = exchange(rows[jnp.argsort(by_expert)])
    # A term for each slot fuses into one pass; a sum over a gathered axis does not.
    columns = zip(row_of_slot.reshape(ids.shape).T, weights.T, strict=True)
    first, *rest = (gates[:, None] * returned[at] for at, gates in columns)
    return sum(rest, first).astype(x.dtype)
