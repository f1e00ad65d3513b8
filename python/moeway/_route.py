"""`route`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from moeway import _capacity, _checks, _native, _primitives
from moeway._config import NAN_PRIORITY, Backend, Config, Layout, OnError, OnOverflow, Rounding
from moeway._jax.compat import split_like, unify, usual_promotion
from moeway._routing import Routing, made_here

#: What `moe` passes for `on_overflow="repeat"`. The routing's buffer then spans all the rounds.
IN_ROUNDS: Any = object()


def route(
    expert_ids: jax.Array,
    *,
    num_experts: int,
    axis_name: str | tuple[str, ...],
    capacity: int | None = None,
    capacity_factor: float | None = None,
    spares: int = 0,
    placement: jax.typing.ArrayLike | None = None,
    alignment: int = 1,
    layout: Layout = "expert",
    on_overflow: OnOverflow = "error",
    priority: jax.Array | None = None,
    on_error: OnError = "raise",
    rounding: Rounding = "once",
    backend: Backend = "auto",
) -> Routing:
    """Agrees, between the ranks of `axis_name`, where every row goes. It moves no token data.

        routing = moeway.route(expert_ids, num_experts=64, axis_name="ep", spares=8)

    Call it inside `jax.shard_map`. Like the other verbs it is a collective: every device must
    make the same calls, so a `cond` around it needs a predicate that all devices share.

    A *row* is the copy of a token that goes to one expert. Each rank receives its rows in a buffer
    of `capacity` rows, in which those of one expert lie together as a *group*. Without `spares` or
    `placement`, a rank has one group for each expert that it owns.

    Args:
        expert_ids: `[tokens, top_k]` integers. Expert `e` belongs to rank `e // local_experts`.
            A negative id means no expert. If a token names an expert twice, it sends one row.
        num_experts: The number of experts on all ranks together. The number of ranks must divide
            it, unless there are spares or a placement; `local_experts` is then rounded up.
        axis_name: The mesh axis, or tuple of axes, that the experts are spread over.
        capacity: The number of rows in each rank's buffer. `None` is a size that no ids can
            overflow. With a spare for each local expert, that is `tokens * top_k`. Otherwise it
            has room for the tokens of all ranks, which at scale is far too much memory.
        capacity_factor: Sets the capacity to this many times `tokens * top_k`, rounded up, plus
            room for alignment. With 1.25, a rank can take a quarter more than an even share.
        spares: The number of further groups on each rank. A rank that would overflow hands rows to
            the spare groups of ranks with room. Call `fetch_experts` to bring those groups their
            experts' parameters.
        placement: `[ranks, groups]` integers, the same on every rank: the expert of each group,
            or -1. An expert that appears several times shares its rows evenly between those
            groups. It may be traced, so changing it needs no compilation.
        alignment: Each group's rows are padded to a multiple of this, for kernels that need it.
        layout: `"expert"` gives a row for each token and expert, ordered by group, then by the
            rank that sent it, then by token. `"rank"` sends a token to a rank only once, however
            many of its experts are there, and has no groups.
        on_overflow: What happens when a rank needs more than `capacity` rows. `"error"` raises.
            `"trim"` drops rows fairly: from the fullest groups, and within a group from the ranks
            that send most. `"drop"` keeps the rows that come first in the buffer, so the last
            groups lose all of theirs.
        priority: `[tokens, top_k]` numbers, such as the router's weights. Of the rows that one
            rank sends to one group, `"trim"` drops those of the lowest priority first. With
            `None` it drops the latest tokens first.
        on_error: With `"flag"`, nothing is raised when the program runs. A bad id counts as no
            expert, an overflow is trimmed, and `Routing.ok` is false.
        rounding: With `"once"`, every row comes back to its token, and the sum is rounded once.
            With `"twice"`, each rank first sums and rounds the rows that it holds of a token, so
            that only one comes back from it. This applies to `combine`, and to the gradient of
            `dispatch`.
        backend: `"native"` is moeway's own kernels, which `"auto"` picks wherever they can serve.
            Elsewhere it picks `"xla"`, which gives the same results from XLA's collectives.

    Returns:
        The `Routing` that the other verbs take.

    Raises:
        jax.errors.JaxRuntimeError: When the program runs, for an overflow, an id of `num_experts`
            or more, an id that is not placed, a bad placement or a NaN priority.
    """
    ids = _check_ids(expert_ids)
    in_rounds = on_overflow is IN_ROUNDS
    on_overflow = "error" if in_rounds else on_overflow
    if isinstance(on_overflow, str) and on_overflow == "repeat":
        raise ValueError('on_overflow="repeat" runs the experts again, so only moeway.moe takes it')
    _checks.option("layout", layout, Layout)
    _checks.option("on_overflow", on_overflow, OnOverflow)
    _checks.option("on_error", on_error, OnError)
    _checks.option("rounding", rounding, Rounding)
    _checks.option("backend", backend, Backend)
    axis_names, num_ranks = _checks.mesh_axes(axis_name)
    _checks.integer("ranks * tokens * top_k", num_ranks * ids.size, 0, _native.MAX_ROWS)
    alignment = _checks.integer("alignment", alignment, 1, _native.MAX_ROWS)
    if layout == "rank" and alignment != 1:
        raise ValueError(f'alignment must be 1 with layout="rank", not {alignment}')
    spares = _checks.spares(spares, placement, num_ranks)
    is_balanced = spares > 0 or placement is not None
    if layout == "rank" and is_balanced:
        raise ValueError('layout="rank" has no groups, so it takes neither spares nor a placement')
    num_experts = _checks.num_experts(num_experts, 1 if is_balanced else num_ranks)

    operands = [ids]
    if placement is not None:
        operands.append(_checks.placement(placement, num_ranks, num_experts))
    config = Config(
        axis_names=axis_names,
        num_ranks=num_ranks,
        num_experts=num_experts,
        capacity=0,  # It is chosen below, from the other fields.
        alignment=alignment,
        layout=layout,
        on_overflow=on_overflow,
        backend=backend,
        num_spares=spares,
        num_placed=0 if placement is None else operands[1].shape[1],
        prioritised=priority is not None,
        on_error=on_error,
        rounding=rounding,
    )
    if priority is not None:
        if in_rounds or not config.trims:
            raise ValueError('priority orders the rows that are trimmed; pass on_overflow="trim"')
        operands.append(_priority_keys(_checks.per_slot("priority", priority, ids.shape)))

    choose = _capacity.choose_rounds if in_rounds else _capacity.choose
    config = choose(config, (ids.shape[0], ids.shape[1]), capacity, capacity_factor)
    results = _primitives.route_p.bind(*unify(operands, axis_names), config=config)
    return made_here(_routing_of(config, ids, *results))


def _routing_of(config: Config, ids: jax.Array, *results: jax.Array) -> Routing:
    group_sizes, num_rows, demand, source, expert, slots = results[:6]
    group_experts, expert_demand, ok, maker, loans, peak = results[6:]
    # Under a vmap with `spmd_axis_name`, JAX 0.9.1 can compare an array with no constant.
    kept = jnp.abs(rows := slots[..., 1]) == rows
    has_groups = config.layout == "expert"
    return Routing(
        group_sizes=group_sizes if has_groups else None,
        num_rows=num_rows,
        demand=demand,
        kept=split_like(kept, ids),
        source=source,
        expert=expert if has_groups else None,
        _slots=slots,
        _config=config,
        group_experts=group_experts if has_groups else None,
        expert_demand=expert_demand if has_groups else None,
        ok=ok,
        _maker=maker,
        _loans=loans if config.num_spares else None,
        _peak=peak if config.num_rounds > 1 else None,
    )


def _check_ids(expert_ids: Any) -> jax.Array:
    ids = _checks.array("expert_ids", expert_ids)
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise TypeError(f"expert_ids must be integers, not {ids.dtype}")
    if ids.ndim != 2:
        raise ValueError(f"expert_ids must have shape [tokens, top_k], not {ids.shape}")
    _checks.integer("the number of tokens", ids.shape[0], 0, _native.MAX_ROWS)
    _checks.integer("top_k", ids.shape[1], 0, _native.MAX_TOP_K)
    return ids.astype(jnp.int32) if ids.dtype.itemsize < 4 else ids


@usual_promotion()
def _priority_keys(priority: jax.Array) -> jax.Array:
    """int32 numbers in the order of the priorities, which is all that a back end sees of them."""
    (priority,) = unify([jax.lax.stop_gradient(priority)], ())
    if priority.dtype.itemsize < 4 or priority.dtype == np.float32:
        bits = jax.lax.bitcast_convert_type(priority.astype(jnp.float32), jnp.int32)
        size = bits & 0x7FFF_FFFF
        return jnp.where(size > 0x7F80_0000, NAN_PRIORITY, jnp.where(bits < 0, -size, size))
    places = jnp.argsort(jnp.argsort(priority.ravel(), descending=True, stable=True))
    keys = -places.astype(jnp.int32).reshape(priority.shape)
    return jnp.where(jnp.isnan(priority), NAN_PRIORITY, keys)
