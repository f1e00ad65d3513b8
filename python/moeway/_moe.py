"""`moe`: the three verbs in one call on global arrays."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh
from jax.sharding import PartitionSpec as P

from moeway import _checks, _chunks, _sharding, _specs
from moeway._config import Wire
from moeway._layer import ExpertFn, Layer
from moeway._params import Params
from moeway._route import IN_ROUNDS
from moeway._routing import Routing
from moeway._tokens import Tokens

#: One format for both directions, or `(to the experts, back)`.
Wires = Wire | tuple[Wire | None, Wire | None] | None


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
    out_spec: P | None = None,
    check_vma: bool = True,
    wire: Wires = None,
    grad_wire: Wires = None,
    dequantize: bool = True,
    chunks: int = 1,
    pass_routing: bool = False,
    has_aux: bool = False,
    return_routing: bool = False,
    return_stats: bool = False,
    **route_options: Any,
) -> Any:
    """A whole expert-parallel layer on global arrays: route, dispatch, the experts, combine.

    Call it under plain `jit`. It makes the `shard_map` itself.

        def experts(w, rows, group_sizes):  # one device's experts, and the rows sent to them
            return moeway.grouped_matmul(rows, w, group_sizes)

        out = moeway.moe(
            experts, w, x, expert_ids, weights,
            axis_name="ep", token_spec=P(("dp", "ep")), spares=4,
        )

    Name every data axis of the mesh in `token_spec`, as above. The default splits the tokens over
    the expert axis alone, so each group of devices along "dp" would compute the whole batch.

    Args:
        expert_fn: `expert_fn(params, rows, group_sizes)` computes one device's experts. `rows` is
            `[capacity, ...]`, with the rows of one expert after another and then padding, and
            `group_sizes` counts each expert's rows. It returns `[capacity, ...]`. It runs inside
            `shard_map`, so it sees shards, and may call `psum` over a tensor axis.
        expert_params: Any pytree. Its arrays, each of which may be a `Quantized`, are split as
            `param_specs` says. Other leaves, such as a function, reach `expert_fn` unchanged.
        x: `[*tokens, ...]`, a `Quantized`, or a pytree of those. `tokens` is one axis or several,
            such as batch and sequence. It may have any size: what the devices do not divide is
            padded inside the call.
        expert_ids: `[*tokens, top_k]` integers. A negative id means no expert.
        weights: `[*tokens, top_k]`, by which each expert's row is multiplied before a token's rows
            are summed. `None` gives a plain sum.
        axis_name: The mesh axis, or tuple of axes, that the experts are spread over.
        mesh: The mesh, whose axes may be automatic or explicit. `None` takes `jax.set_mesh`'s.
        token_spec: How the devices share `x`, such as `P(("dp", "ep"))`, or `P("dp", "ep")` for
            `[batch, sequence, hidden]`. The expert axes always split the tokens, so one that the
            spec does not name is added to its first entry: `P("dp")` means `P(("dp", "ep"))`.
            The default is `P(axis_name)`.
        param_specs: How the devices share `expert_params`. Give one spec for all the arrays, or a
            pytree of specs like `expert_params`, in which one spec may stand for a whole subtree:
            `{"up": P("ep", None, "tp"), "norm": P()}`. The default, `P(axis_name)`, takes the
            first axis of every array to count the experts. Give `P()` to what all experts share.
        out_spec: How the result is split, if `expert_fn` leaves it otherwise than `x` was. After a
            `psum_scatter` of the rows' values over "tp", pass `P(("dp", "ep"), "tp")`. It must
            split the tokens as `token_spec` does.
        check_vma: As for `jax.shard_map`. Pass `False` if `expert_fn` calls a Pallas kernel that
            does not declare how its result varies, such as megablox's `gmm`.
        wire: The format in which rows travel: `"fp8"`, `"fp4"`, `"mxfp8"` or `"mxfp4"`. A pair
            gives one for the way to the experts and one for the way back, and `None` leaves a
            direction exact: `wire=("fp8", None)`.
        grad_wire: The format in which gradients travel, or a pair. The pair is in the order of
            `wire`: first for the gradient of the tokens, then for that of the experts' results.
        dequantize: `False` gives `expert_fn` the rows as they travelled, in a `Quantized` that
            `grouped_matmul` takes. It needs a format for the way to the experts.
        chunks: Each device's tokens go in this many parts, and one part travels while the experts
            compute another. Each part is routed on its own, so `capacity` is that of one part.
        pass_routing: Gives `expert_fn` the `Routing` as its third argument, in place of
            `group_sizes`. `routing.expert` is then each row's index into the parameters.
        has_aux: `expert_fn` returns `(rows, aux)`, where `aux` is a pytree of arrays. `moe` returns
            it after the result, with a first axis that has an entry for each device, in the order
            of `mesh.devices.flat`. With chunks or further rounds, `expert_fn` runs several times
            and each entry is the sum over them, so return counts and sums, not means or maxima.
        return_routing: Also returns the `Routing` of all devices, which `expert_load` takes. With
            `chunks` above 1 it is a list, with one for each part. To use it in a `shard_map`, pass
            it under `P((*data_axes, *expert_axes))`, with the data axes in the order of
            `token_spec`. That is `P(("dp", "ep"))` even for `token_spec=P(("ep", "dp"))`.
        return_stats: Also returns a `Stats`.
        route_options: Any option of `route` but `layout`. Five of them differ here:

            - `num_experts` is by default the first axis of the arrays that `axis_name` splits.
            - With `spares`, `moe` calls `fetch_experts` itself, so the arrays that `expert_fn` gets
              have an entry for each group, and not only for the device's own experts.
            - With `placement`, pass `num_experts`, and the arrays as `w[placement.ravel()]`.
            - `priority` has the shape of `expert_ids`.
            - `on_overflow="repeat"` gives the rows that did not fit further rounds, so nothing is
              lost. `capacity` is then that of one round, by default with `capacity_factor=1.25`.
              `jax.grad` works through it, but `jax.jvp` and a `grad` of a `grad` do not.

    Returns:
        `[*tokens, ...]`: for each token, the weighted sum of its rows from `expert_fn`. Along
        explicit mesh axes it has the sharding type of `x`, unless there is an `out_spec`. If more
        was asked for, it is the first of a tuple, followed by `aux`, the routing and the stats.
    """
    mesh = jax.sharding.get_abstract_mesh() if mesh is None else mesh
    expert_axes = _specs.check_expert_axes(axis_name, mesh)
    if route_options.get("layout", "expert") != "expert":
        raise ValueError('moe takes only layout="expert"; for another, call the verbs themselves')
    if route_options.get("on_overflow") == "repeat":
        route_options["on_overflow"] = IN_ROUNDS
    chunks = _checks.integer("chunks", chunks, 1, _chunks.MAX_CHUNKS)
    wires, grad_wires = _each_way("wire", wire), _each_way("grad_wire", grad_wire)
    per_slot = {"weights": weights, "priority": route_options.pop("priority", None)}
    tokens = Tokens(x, expert_ids, per_slot, token_spec, out_spec, expert_axes, mesh)
    params = Params(expert_params, param_specs, expert_axes, mesh)

    num_ranks, table = _specs.size_of(expert_axes, mesh), route_options.pop("placement", None)
    lends = _checks.spares(route_options.get("spares", 0), table, num_ranks) > 0
    found = params.count_experts()
    if table is not None and "num_experts" not in route_options:
        raise ValueError("pass num_experts: with a placement, the parameters count groups")
    num_experts = route_options["num_experts"] = _num_experts(route_options, found, axis_name)
    _checks.num_experts(num_experts, 1 if lends or table is not None else num_ranks)
    if table is not None:
        table = _sharding.place(_check_placement(table, num_ranks, num_experts, found), [], mesh)
    if token_spec is None:
        tokens.warn_of_repeated_work([param.entries for param in params.arrays])

    layer = Layer(
        expert_fn=expert_fn,
        params=params,
        chunks=chunks,
        pass_routing=bool(pass_routing),
        has_aux=bool(has_aux),
        route_options={**route_options, "axis_name": expert_axes},
        dispatch_options={"wire": wires[0], "grad_wire": grad_wires[0], "dequantize": dequantize},
        combine_options={"wire": wires[1], "grad_wire": grad_wires[1]},
    )

    def on_device(arrays: Any, own_tokens: Any, table: Any) -> Any:
        shape, x, ids, weights, priority = tokens.on_device(own_tokens)
        out, aux, routings = layer(params.on_device(arrays), x, ids, weights, priority, table)
        return (
            tokens.result_on_device(out, shape),
            jax.tree.map(lambda leaf: leaf[None], aux),
            (routings if chunks > 1 else routings[0]) if return_routing else None,
            _stats(routings, shape, tokens.data_axes) if return_stats else None,
        )

    all_axes = (*tokens.data_axes, *expert_axes)
    arrays, array_specs = params.place(all_axes, pad_from=num_experts if lends else None)
    own_tokens, token_specs = tokens.place()
    stats_spec: Any = Stats(tokens.slot_spec, P(), P())  # type: ignore[arg-type]
    out, aux, routing, stats = jax.shard_map(
        on_device,
        mesh=mesh,
        in_specs=(array_specs, token_specs, P()),
        out_specs=(
            tokens.result_spec,
            P(_specs.free_axes(mesh)),
            P(all_axes),
            stats_spec if return_stats else None,
        ),
        axis_names=_specs.axes_to_map(mesh),
        check_vma=check_vma,
    )(arrays, own_tokens, table)

    results = [tokens.result(out)]
    results += [aux] if has_aux else []
    results += [routing] if return_routing else []
    if return_stats:
        results.append(dataclasses.replace(stats, kept=tokens.like_ids(stats.kept)))
    return tuple(results) if len(results) > 1 else results[0]


def _each_way(name: str, value: Any) -> tuple[Any, Any]:
    """The formats of the dispatch and of the combine, which the verbs check."""
    if not isinstance(value, tuple | list):
        return value, value
    if len(value) != 2:
        raise ValueError(f"{name} must be one format or a pair (to_experts, back), not {value!r}")
    return value[0], value[1]


def _num_experts(route_options: dict[str, Any], found: dict[str, int], axis_name: Any) -> Any:
    """The option, or else the one length of the parameters' first axes, which `found` holds."""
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
        # If some parameters have an entry for each group, another of a different length may be
        # meant as it is, say with an entry for each rank. One with an entry for each expert never
        # is.
        is_unplaced = length == num_experts or table.size not in first_axes.values()
        if length != table.size and is_unplaced:
            raise ValueError(
                f"placement has {table.size} groups, but the first axis of {name} is {length}; "
                "pass the parameters placed, as w[placement.ravel()]"
            )
    return table


def _stats(
    routings: Sequence[Routing], token_shape: tuple[int, ...], data_axes: _specs.Axes
) -> Stats:
    """One device's share of the `Stats`. The demand and the count of faults are summed over the
    parts and the expert groups in one array, so that they share their collectives."""

    def words_of(routing: Routing) -> jax.Array:
        assert routing.expert_demand is not None
        assert routing.ok is not None
        return jnp.concatenate([routing.expert_demand, (~routing.ok).astype(jnp.int32)])

    # The ranks of an expert group hold the same numbers. The maximum tells JAX so.
    words = functools.reduce(jnp.add, map(words_of, routings))
    words = jax.lax.psum(jax.lax.pmax(words, routings[0]._config.axis_names), data_axes)
    kept = jax.lax.concatenate([routing.kept for routing in routings], 0)[: math.prod(token_shape)]
    return Stats(kept.reshape(*token_shape, kept.shape[1]), words[:-1], words[-1] == 0)
