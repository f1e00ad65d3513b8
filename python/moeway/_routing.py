"""The result of `route`."""

import dataclasses

import jax
from jax.ad_checkpoint import checkpoint_name

from moeway._config import Config


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Routing:
    """Where every row of one exchange goes, as one rank sees it.

    `route` makes one, and the other verbs take it. It is a pytree that holds all the state, so
    you can use one for several calls, and keep many at once. Its arrays are for reading; to change
    the routing, call `route` again.

    It can leave a `shard_map` and enter another. Give it one spec that splits the first axis, such
    as `P("ep")`, and use the same mesh and spec both times. It knows which rank made it, so using
    it on another rank is an error.

    Attributes:
        group_sizes: `[groups]` int32, the number of rows in each group, after drops and with the
            padding for `alignment`. Pass it to `grouped_matmul` or `jax.lax.ragged_dot`.
        num_rows: `[1]` int32, the number of rows in use.
        demand: `[1]` int32, the capacity that this rank would need so as to drop nothing.
        kept: `[tokens, top_k]` bool, which of this rank's `expert_ids` reach their expert.
        source: `[capacity]` int32, where each row came from, as `source_rank * tokens + token`,
            or -1 for padding.
        expert: `[capacity]` int32, each row's group, or -1 for padding. It indexes this rank's
            parameters, so `bias[routing.expert]` is each row's bias.
        group_experts: `[groups]` int32, which of the model's experts each group is, or -1.
        expert_demand: `[experts]` int32, the rows that all ranks asked of each expert, before drops
            and balancing. It is the same on every rank.
        ok: `[1]` bool, false on every device after a fault that was not raised.

    With `layout="rank"` there are no groups, so `group_sizes`, `expert`, `group_experts` and
    `expert_demand` are `None`.
    """

    group_sizes: jax.Array | None
    num_rows: jax.Array
    demand: jax.Array
    kept: jax.Array
    source: jax.Array
    expert: jax.Array | None
    # [tokens, top_k, 2] int32: each slot's destination rank and its row there, or -1 twice.
    _slots: jax.Array = dataclasses.field(repr=False)
    _config: Config = dataclasses.field(metadata={"static": True}, repr=False)
    # The rest are all `None` in a routing from a program that 0.1.0 exported.
    group_experts: jax.Array | None = None
    expert_demand: jax.Array | None = None
    ok: jax.Array | None = None
    # [1] int32: the rank that made it, plus 1. So a routing of zeros belongs to no rank.
    _maker: jax.Array | None = dataclasses.field(default=None, repr=False)
    # With spares, [local experts, ranks, 2] int32: the `_slots` with which `fetch_experts` sends
    # this rank's experts. For each expert and rank, it holds that rank and the group, or -1 twice.
    _loans: jax.Array | None = dataclasses.field(default=None, repr=False)
    # With rounds, [1] int32: the largest demand of any device of the mesh.
    _peak: jax.Array | None = dataclasses.field(default=None, repr=False)

    # Not a field, so a copy, or a routing that is rebuilt from its leaves, has it false.
    _is_made_here = False

    @property
    def capacity(self) -> int:
        """The rows of each rank's receive buffer."""
        return self._config.capacity


def made_here(routing: Routing) -> Routing:
    """Notes that a routing comes straight from `route`, so that no verb need check which rank made
    it."""
    object.__setattr__(routing, "_is_made_here", True)
    return routing


def for_checkpoints(routing: Routing) -> Routing:
    """A routing that was made here, under the name that a policy of `jax.checkpoint` can save."""
    return made_here(jax.tree.map(lambda x: checkpoint_name(x, "moeway_routing"), routing))
