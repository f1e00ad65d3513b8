"""What `jax.vmap` makes of the primitives."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.sharding import PartitionSpec as P

from moeway._config import Config
from moeway._jax import tags
from moeway._jax.compat import unify, varying_axes

_MAX_UNROLLED_BATCH = 32


def batch(
    primitive: Primitive,
    moves_rows: bool,
    axis_data: Any,
    operands: Sequence[Any],
    dims: Sequence[int | None],
    *,
    config: Config,
) -> tuple[list[Any], list[int | None]]:
    """The batching rule of a primitive. `moves_rows` is true for dispatch, combine and carry.

    If one routing and one set of weights serve the whole batch, a single call moves it, with the
    batch as a further axis of each row. A wire format rules that out, because its blocks would mix
    the items. In every other case, the primitive is called once for each item.
    """
    batched = [idx for idx, dim in enumerate(dims) if dim is not None]

    def bind(*arrays: Any) -> list[Any]:
        return primitive.bind(*arrays, config=config)

    def bind_wider(*arrays: Any) -> list[Any]:
        """One call, with the batch moved from the first axis to the second."""
        return bind(*(x.swapaxes(0, 1) if idx in batched else x for idx, x in enumerate(arrays)))

    def bind_stacked(*arrays: Any) -> list[Any]:
        return [rows.swapaxes(0, 1) for rows in bind_wider(*arrays)]

    if not batched:
        results = bind(*operands)
        return results, [None] * len(results)
    first_payload = 2 + config.weighted
    if moves_rows and batched[0] >= first_payload and not (config.wire or config.grad_wire):
        if not axis_data.spmd_name and not axis_data.explicit_mesh_axis:
            results = bind_wider(*_batch_first(operands, dims))
            return results, [None if dim is None else 1 for dim in dims[first_payload:]]
        # Mesh axes split the batch here. The result of a payload without the batch would wrongly be
        # typed as varying along them, so all payloads must have it.
        if None not in dims[first_payload:]:
            results = _on_own_items(bind_stacked, axis_data, operands, dims)
            return results, [0] * len(results)
    results = one_by_one(bind, axis_data, operands, dims)
    return results, [0] * len(results)


def one_by_one(
    fn: Callable[..., Any], axis_data: Any, operands: Sequence[Any], dims: Sequence[int | None]
) -> Any:
    """Calls `fn(*operands)` for each item of a batch, and stacks the results on a first axis.

    It serves a rule in `batching.fancy_primitive_batchers`, whose arguments it takes, and at least
    one operand must have the batch. Where mesh axes split the batch, each device takes only its own
    items. The operands must have been through `unify`, and `fn` may return any pytree.
    """

    def in_a_loop(*arrays: Any) -> Any:
        stacked = {idx: arrays[idx] for idx, dim in enumerate(dims) if dim is not None}

        def step(_: None, item: dict[int, Any]) -> tuple[None, Any]:
            return None, fn(*(item.get(idx, x) for idx, x in enumerate(arrays)))

        # Between CPU processes, XLA may mistake a collective inside a loop for one outside it. So
        # there a short batch is unrolled.
        size = next(iter(stacked.values())).shape[0]
        is_short = isinstance(size, int) and size <= _MAX_UNROLLED_BATCH
        unroll = is_short and jax.distributed.is_initialized()
        return jax.lax.scan(step, None, stacked, unroll=unroll)[1]

    return _on_own_items(in_a_loop, axis_data, operands, dims)


def _on_own_items(
    fn: Callable[..., Any], axis_data: Any, operands: Sequence[Any], dims: Sequence[int | None]
) -> Any:
    """Calls `fn` on the part of a batch that one device holds, on the first axis of each array."""
    operands = _batch_first(operands, dims)
    if not (axes := axis_data.explicit_mesh_axis):
        # Along an `spmd_axis_name`, only the operands that have the batch vary.
        return fn(*unify(operands, ())) if axis_data.spmd_name else fn(*operands)
    specs = tuple(P() if dim is None else P(axes) for dim in dims)
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty:
        mesh = jax.typeof(operands[specs.index(P(axes))]).sharding.mesh
    # JAX cannot differentiate a shard_map that checks how values vary along an outer one's axes.
    varying = frozenset().union(*map(varying_axes, operands))
    operands = [tags.hide_varying(tags.to_varying(x, varying), varying) for x in operands]
    shardings = (jax.sharding.NamedSharding(mesh, spec) for spec in specs)
    results = jax.shard_map(
        fn,
        mesh=mesh,
        in_specs=specs,
        out_specs=P(axes),
        axis_names=set(axes),
        check_vma=False,
    )(*map(jax.sharding.reshard, operands, shardings))
    return jax.tree.map(lambda x: tags.show_varying(x, varying), results)


def _batch_first(operands: Sequence[Any], dims: Sequence[int | None]) -> list[Any]:
    pairs = zip(operands, dims, strict=True)
    return [x if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in pairs]
