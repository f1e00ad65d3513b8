"""The tables of a `Routing` that follow from a back end's plan and the device's rank."""

import jax
import jax.numpy as jnp
import numpy as np

from moeway._config import Config

#: The rank in each slot of a routing that another rank made. `rust/core/plan` refuses it.
_FOREIGN = -3


def plan_shapes(config: Config, ids_shape: tuple[int, ...]) -> list[tuple[int, ...]]:
    """The int32 results of a back end's route, which `rust/core/plan/tables.rs` describes."""
    rows, groups = (config.capacity,), config.num_local_buckets
    own = [(groups,), (1,), (1,), rows, rows, (*ids_shape, 2)]
    return [*own, (config.num_ranks, groups), (config.num_queues,), (2,)]


def route_types(
    config: Config, ids_shape: tuple[int, ...]
) -> list[tuple[tuple[int, ...], np.dtype]]:
    """The results of the `route` primitive: `group_sizes`, `num_rows`, `demand`, `source`,
    `expert`, `slots`, `group_experts`, `expert_demand`, `ok`, `maker`, `loans` and `peak`."""
    *own, layout, totals, _ = plan_shapes(config, ids_shape)
    loans = config.num_owned if config.num_spares else 0, config.num_ranks, 2
    types = [(shape, np.dtype(np.int32)) for shape in (*own, layout[1:], totals, (1,), loans, (1,))]
    return [*types[:8], ((1,), np.dtype(bool)), *types[8:]]


def complete(config: Config, rank: jax.Array, *plan: jax.Array) -> list[jax.Array]:
    """The results of the `route` primitive, from the arrays of `plan_shapes`."""
    *own, layout, totals, status = plan
    group_experts = jax.lax.dynamic_index_in_dim(layout, rank, keepdims=False)
    loans = _loans(config, rank, layout)
    return [*own, group_experts, totals, status[:1] == 1, rank[None] + 1, loans, status[1:]]


def is_foreign(rank: jax.Array, maker: jax.Array) -> jax.Array:
    """Whether another rank made a routing. A routing of zeros, as a loop's first carry may be,
    passes on every rank."""
    return (maker[0] != 0) & (maker[0] != rank + 1)


def mark_foreign(
    rank: jax.Array, maker: jax.Array, source: jax.Array, slots: jax.Array
) -> list[jax.Array]:
    """The `verify` primitive of the native back ends. It overwrites the slots of a routing that
    another rank made with a mark, for which the next verb raises."""
    mark = jnp.stack([jnp.full_like(maker[0], _FOREIGN), -jnp.abs(maker[0])])
    return [source, jnp.where(is_foreign(rank, maker), jnp.broadcast_to(mark, slots.shape), slots)]


def _loans(config: Config, rank: jax.Array, layout: jax.Array) -> jax.Array:
    """`Routing._loans`: for each of this rank's experts and each rank, that rank and the group in
    which it holds the expert, or -1 twice."""
    num_ranks, num_owned = config.num_ranks, config.num_owned
    if not config.num_spares:
        return jnp.zeros_like(layout, shape=(0, num_ranks, 2))
    experts = rank * num_owned + jnp.arange(num_owned, dtype=jnp.int32)
    holds = layout[None] == experts[:, None, None]
    ranks = jax.lax.broadcasted_iota(jnp.int32, holds.shape[:2], 1)
    slots = jnp.stack([ranks, jnp.argmax(holds, axis=2).astype(jnp.int32)], -1)
    return jnp.where(holds.any(axis=2, keepdims=True), slots, -1)
