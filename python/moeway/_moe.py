"""`moe`: the three verbs in one call on global arrays."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh
from jax.sharding import PartitionSpec as P

from moeway import _checks, _chunks, _specs
from moeway._config import Wire
from moeway._repeat import sum_rounds
from moeway._route import IN_ROUNDS, route
from moeway._routing import Routing
from moeway._verbs import combine, dispatch, fetch_experts

ExpertFn = Callable[[Any, Any, jax.Array], jax.Array]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Stats:
    """What one call of `moe` did, as global arrays.

    Attributes:
        kept: Bools in the shape of `expert_ids`: the slots that reached an expert.
        expert_demand: `[experts]` int32, the rows that the whole batch asked of each expert.
        ok: A bool, false after a fault that was not raised.
    """

    kept: jax.Array
    expert_demand: jax.Array
    ok: jax.Array


jax.export.register_pytree_node_serialization(
    Stats,
    serialized_name="moeway.Stats",
    serialize_auxdata=lambda _: b"",
    deserialize_auxdata=lambda _: (),
)


def moe(
    expert_fn: ExpertFn,
    expert_params: Any,
    x: Any,
    expert_ids: jax.Array,
    weights: jax.Array | None,
    *,
    axis_name: str | _specs.Axes,
    mesh: Mesh | AbstractMesh | None = None,
    token_spec: P | None = None,
    param_specs: Any = None,
    wire: Wire | None = None,
    chunks: int = 1,
    return_routing: bool = False,
    return_stats: bool = False,
    **route_options: Any,
) -> Any:
    """An expert-parallel layer under plain `jit`: route, dispatch, the experts, combine.

        def experts(w, rows, group_sizes):
            return moeway.grouped_matmul(rows, w, group_sizes)

        out = moeway.moe(experts, w, x, expert_ids, weights, axis_name="ep", spares=4)

    A native back end never gathers operands that are sharded as the specs say. On a data x expert
    mesh pass `token_spec=P(("dp", "ep"))`: by default, every expert group computes all the tokens.

    It takes `route`'s options, with these differences:

    - With `spares`, it calls `fetch_experts` for the parameters that `axis_name` splits.
    - With `placement`, the parameters come placed, as `w[placement.ravel()]`. Pass `num_experts`.
    - `priority` has the shape of `expert_ids`.
    - `on_overflow="repeat"` gives the rows that did not fit further rounds, so nothing is lost.
      The capacity is that of one round, by default with `capacity_factor=1.25`. `expert_fn` must
      treat each row on its own. `jax.grad` works, but `jax.jvp` and a `grad` of a `grad` do not.

    Args:
        expert_fn: `expert_fn(params, rows, group_sizes)` gives `[capacity, ...]` from one rank's
            parameters and rows. It runs inside `jax.shard_map`, with every axis manual.
        expert_params: A pytree of arrays.
        x: `[*tokens, ...]`, or a pytree of such arrays. `tokens` is one axis or several, such as
            batch and sequence. Any that the ranks do not divide is padded.
        expert_ids: `[*tokens, top_k]` integers.
        weights: `[*tokens, top_k]`, or `None` for a plain sum.
        axis_name: The mesh axis, or axes, that the experts are spread over.
        mesh: `None` is the mesh of `jax.set_mesh`. Its axes may be automatic or explicit.
        token_spec: How `x` and the result are split; by default, `P(axis_name)`. Expert axes that
            it leaves out split the first axis further.
        param_specs: Specs for a prefix of `expert_params`; by default, `P(axis_name)`.
        wire: As for `dispatch` and `combine`.
        chunks: A rank's tokens go in up to this many equal parts, and one part's exchange runs
            beside another's experts. Each part is routed on its own, so `capacity` is one part's.
            The parts fetch their spares together, and `expert_fn` sees the groups of all of them.
        return_routing: Returns the `Routing` of all devices too, for `expert_load`. With `chunks`
            above 1, it is a list with one for each part.
        return_stats: Returns a `Stats` too, as the last result.
        route_options: As for `route`, so `capacity` is one rank's. `num_experts` defaults to the
            first axis of the parameters that `axis_name` splits.

    Returns:
        `[*tokens, ...]`, with the rows of `expert_fn` summed; then the routing and the stats, if
        asked for.
    """
    mesh = jax.sharding.get_abstract_mesh() if mesh is None else mesh
    expert_axes = _specs.check_expert_axes(axis_name, mesh)
    if route_options.get("layout", "expert") != "expert":
        raise ValueError('moe takes only layout="expert"; for another, call the verbs themselves')
    if route_options.get("on_overflow") == "repeat":
        route_options["on_overflow"] = IN_ROUNDS
    chunks = _checks.integer("chunks", chunks, 1, _chunks.MAX_CHUNKS)
    ids = _checks.array("expert_ids", expert_ids)
    per_slot = {"weights": weights, "priority": route_options.pop("priority", None)}
    x = _check_tokens(x, ids, per_slot)
    token_axes, feature_axes = _specs.split_spec(token_spec, ids.ndim - 1, expert_axes, mesh)
    data_axes = tuple(name for names in token_axes for name in names if name not in expert_axes)

    param_specs = P(expert_axes) if param_specs is None else param_specs
    param_specs = _specs.each_spec(param_specs, expert_params)
    num_ranks = math.prod(mesh.shape[name] for name in expert_axes)
    table = route_options.pop("placement", None)
    lends = _checks.spares(route_options.get("spares", 0), table, num_ranks) > 0
    found = _specs.count_experts(expert_params, param_specs, expert_axes)
    if table is not None and "num_experts" not in route_options:
        raise ValueError("pass num_experts: with a placement, the parameters count groups")
    num_experts = route_options["num_experts"] = _num_experts(route_options, found, axis_name)
    _checks.num_experts(num_experts, 1 if lends or table is not None else num_ranks)
    if table is not None:
        table = _specs.reshard(_check_placement(table, num_ranks, num_experts, found), [], mesh)
    dims = [
        _specs.expert_dim(spec, expert_axes) if lends else None
        for spec in jax.tree.leaves(param_specs)
    ]

    def place_params(leaves: list[Any]) -> Iterator[jax.Array]:
        for a, spec, dim in zip(leaves, jax.tree.leaves(param_specs), dims, strict=True):
            is_short = dim is not None and jnp.shape(a)[dim : dim + 1] == (num_experts,)
            missing = [0] * (dim or 0) + [-num_experts % num_ranks] if is_short else []
            yield _specs.pad(a, missing, _specs.entries_of(spec), mesh)

    def one_round(inputs: Any, routings: Sequence[Routing]) -> jax.Array:
        copies, xs, weights = inputs

        def send(idx: int) -> Any:
            return dispatch(xs[idx], routings[idx], wire=wire)

        def compute(idx: int, rows: Any) -> jax.Array:
            copy, sizes = _chunks.groups_of(routings, idx)
            with jax.named_scope("moeway.experts"):
                return expert_fn(copies[copy], rows, sizes)

        def bring_back(idx: int, rows: jax.Array) -> jax.Array:
            return combine(rows, routings[idx], weights[idx], wire=wire)

        return _chunks.pipeline(len(routings), send, compute, bring_back)

    def on_device(params: Any, x: Any, ids: jax.Array, per_slot: Any, table: Any) -> Any:
        shape = ids.shape[:-1]
        x, ids, per_slot = jax.tree.map(
            lambda a: a.reshape(math.prod(shape), *a.shape[len(shape) :]), (x, ids, per_slot)
        )
        all_ids, xs, weights, priorities = _chunks.cut(
            ids, (x, per_slot["weights"], per_slot["priority"]), chunks
        )
        options = {**route_options, "axis_name": expert_axes, "placement": table}
        routings = [
            route(own, priority=priority, **options)
            for own, priority in zip(all_ids, priorities, strict=True)
        ]
        if lends:
            copies = [_fetch(params, dims, it) for it in _chunks.borrow_together(routings)]
        else:
            copies = [params]
        out = sum_rounds(one_round, (copies, xs, weights), routings)[: len(ids)]
        stats = _stats(routings, shape, data_axes) if return_stats else None
        routing = routings if chunks > 1 else routings[0]
        return out.reshape(*shape, *out.shape[1:]), routing if return_routing else None, stats

    missing = [
        -size % math.prod(mesh.shape[name] for name in names)
        for size, names in zip(ids.shape[:-1], token_axes, strict=True)
    ]
    if any(missing) and jnp.issubdtype(ids.dtype, jnp.unsignedinteger):
        ids = _checks.as_int32(ids)
    x_axes = [*token_axes, *feature_axes]
    x_spec, slot_spec = P(*x_axes), P(*token_axes)
    stats_spec: Any = Stats(slot_spec, P(), P()) if return_stats else None  # type: ignore[arg-type]
    leaves, tree = jax.tree.flatten(expert_params)
    out, routing, stats = jax.shard_map(
        on_device,
        mesh=mesh,
        in_specs=(param_specs, x_spec, slot_spec, slot_spec, P()),
        out_specs=(x_spec, P((*data_axes, *expert_axes)), stats_spec),
        axis_names=set(mesh.axis_names) - set(mesh.manual_axes),
    )(
        jax.tree.unflatten(tree, place_params(leaves)),
        jax.tree.map(lambda a: _specs.pad(a, missing, x_axes, mesh), x),
        _specs.pad(ids, missing, token_axes, mesh, fill=-1),
        jax.tree.map(lambda a: _specs.pad(a, missing, token_axes, mesh), per_slot),
        table,
    )
    results = [_specs.unpad(out, missing, x_axes, mesh), *([routing] if return_routing else [])]
    if return_stats:
        kept = _specs.unpad(stats.kept, missing, token_axes, mesh)
        results.append(dataclasses.replace(stats, kept=kept))
    return tuple(results) if len(results) > 1 else results[0]


def _num_experts(route_options: dict[str, Any], found: dict[str, int], axis_name: Any) -> Any:
    if "num_experts" in route_options:
        return route_options["num_experts"]
    first_axes = set(found.values())
    if len(first_axes) != 1:
        raise ValueError(
            f"pass num_experts: the parameters that {axis_name!r} splits have first axes of "
            f"{sorted(first_axes)}, not of one length"
        )
    return min(first_axes)


def _check_placement(
    value: Any, num_ranks: int, num_experts: int, first_axes: dict[str, int]
) -> jax.Array:
    table = _checks.placement(value, num_ranks, num_experts)
    for name, length in first_axes.items():
        # Beside placed parameters, one of some other length may be a rank's own.
        is_unplaced = length == num_experts or table.size not in first_axes.values()
        if length != table.size and is_unplaced:
            raise ValueError(
                f"placement has {table.size} groups, but the first axis of {name} is {length}; "
                "pass the parameters placed, as w[placement.ravel()]"
            )
    return table


def _fetch(params: Any, dims: list[int | None], routing: Routing) -> Any:
    """`fetch_experts` for the leaves that have an axis of experts, which `dims` gives."""
    leaves, tree = jax.tree.flatten_with_path(params)
    names = [jax.tree_util.keystr(path) for path, _ in leaves]
    pairs = list(zip(names, (leaf for _, leaf in leaves), dims, strict=True))
    own = {name: jnp.moveaxis(x, dim, 0) for name, x, dim in pairs if dim is not None}
    got = fetch_experts(own, routing)
    fetched = [x if dim is None else jnp.moveaxis(got[name], 0, dim) for name, x, dim in pairs]
    return jax.tree.unflatten(tree, fetched)


def _stats(
    routings: Sequence[Routing], token_shape: tuple[int, ...], data_axes: _specs.Axes
) -> Stats:
    def words_of(routing: Routing) -> jax.Array:
        assert routing.expert_demand is not None
        assert routing.ok is not None
        return jnp.concatenate([routing.expert_demand, (~routing.ok).astype(jnp.int32)])

    # The ranks of an expert group hold the same numbers. The maximum tells JAX so.
    words = functools.reduce(jnp.add, map(words_of, routings))
    words = jax.lax.psum(jax.lax.pmax(words, routings[0]._config.axis_names), data_axes)
    kept = jax.lax.concatenate([routing.kept for routing in routings], 0)[: math.prod(token_shape)]
    return Stats(kept.reshape(*token_shape, kept.shape[1]), words[:-1], words[-1] == 0)


def _check_tokens(x: Any, ids: jax.Array, per_slot: dict[str, Any]) -> Any:
    if ids.ndim < 2:
        raise ValueError(f"expert_ids must have shape [*tokens, top_k], not {ids.shape}")
    for name, value in per_slot.items():
        if value is not None and _checks.array(name, value).shape != ids.shape:
            raise ValueError(f"{name} has shape {value.shape}, but expert_ids has {ids.shape}")

    def check(path: Any, leaf: Any) -> jax.Array:
        name = f"x{jax.tree_util.keystr(path)}"
        leaf = _checks.array(name, leaf)
        if leaf.shape[: ids.ndim - 1] != ids.shape[:-1]:
            raise ValueError(f"{name} has shape {leaf.shape}, but expert_ids has {ids.shape}")
        return leaf

    return jax.tree.map_with_path(check, x)
