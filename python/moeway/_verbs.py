"""`route`, `dispatch` and `combine`."""

import dataclasses
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from moeway import _checks, _native, _primitives
from moeway._config import Backend, Config, Layout, OnOverflow, Wire, accumulator
from moeway._jax.compat import unify
from moeway._routing import Routing

Tree = TypeVar("Tree")


def route(
    expert_ids: jax.Array,
    *,
    num_experts: int,
    axis_name: str | tuple[str, ...],
    capacity: int | None = None,
    alignment: int = 1,
    layout: Layout = "expert",
    on_overflow: OnOverflow = "error",
    backend: Backend = "auto",
) -> Routing:
    """Agrees, between the ranks of `axis_name`, where every row goes. It moves no token data.

    Call it inside `jax.shard_map`. Like the other verbs it is a collective: every device must
    make the same calls, so a `cond` around it needs a predicate that all devices share.

        routing = moeway.route(expert_ids, num_experts=64, axis_name="ep")

    Args:
        expert_ids: `[tokens, top_k]` integers. Expert `e` lives on rank `e // local_experts`.
            A negative id means no expert, and an id repeated in one token shares one row.
        num_experts: The experts of all ranks; the number of ranks must divide it.
        axis_name: The mesh axis, or axes, that the experts are spread over.
        capacity: The rows of each rank's receive buffer. `None` is the worst case.
        alignment: Each expert's rows are padded to a multiple of this.
        layout: `"expert"` gives a row per token and expert, ordered by local expert, source rank
            and token. `"rank"` gives a row per token and destination rank.
        on_overflow: `"error"` raises when a rank needs more than `capacity` rows. `"drop"` keeps
            the first rows in the order above, so the highest experts lose first.
        backend: `"native"` is moeway's own kernels, which `"auto"` picks wherever they can serve.
            Elsewhere it picks `"xla"`, which gives the same results from XLA's collectives.

    Raises:
        jax.errors.JaxRuntimeError: When the program runs, for an id of `num_experts` or more,
            or an overflow.
    """
    ids = _checks.array("expert_ids", expert_ids)
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise TypeError(f"expert_ids must be integers, not {ids.dtype}")
    if ids.ndim != 2:
        raise ValueError(f"expert_ids must have shape [tokens, top_k], not {ids.shape}")
    _checks.option("layout", layout, Layout)
    _checks.option("on_overflow", on_overflow, OnOverflow)
    _checks.option("backend", backend, Backend)
    axis_names, num_ranks = _checks.mesh_axes(axis_name)
    num_tokens = _checks.integer("the number of tokens", ids.shape[0], 0, _native.MAX_ROWS)
    top_k = _checks.integer("top_k", ids.shape[1], 0, _native.MAX_TOP_K)
    _checks.integer("ranks * tokens * top_k", num_ranks * ids.size, 0, _native.MAX_ROWS)
    num_experts = _checks.num_experts(num_experts, num_ranks)
    alignment = _checks.integer("alignment", alignment, 1, _native.MAX_ROWS)
    if layout == "rank" and alignment != 1:
        raise ValueError(f'alignment must be 1 with layout="rank", not {alignment}')

    config = Config(axis_names, num_ranks, num_experts, 0, alignment, layout, on_overflow, backend)
    if capacity is None:
        capacity = _worst_case(config, num_tokens, top_k)
    capacity = _checks.integer("capacity", capacity, 0, _native.MAX_ROWS)
    if capacity % alignment:
        raise ValueError(f"capacity={capacity} must be a multiple of alignment={alignment}")
    config = dataclasses.replace(config, capacity=capacity)

    if ids.dtype.itemsize < 4:
        ids = ids.astype(jnp.int32)
    group_sizes, num_rows, demand, source, expert, slots = _primitives.route_p.bind(
        *unify([ids], axis_names), config=config
    )
    if layout == "rank":
        group_sizes = expert = None
    return Routing(group_sizes, num_rows, demand, slots[..., 1] >= 0, source, expert, slots, config)


def dispatch(
    x: Tree, routing: Routing, weights: jax.Array | None = None, *, wire: Wire | None = None
) -> Tree:
    """Sends each token to the rows that `routing` gives it.

        rows, scales = moeway.dispatch((x_fp8, x_scales), routing)

    Args:
        x: `[tokens, ...]` of any dtype, or a pytree of such arrays.
        routing: From `route`.
        weights: `[tokens, top_k]`. Each row is scaled by the sum of its slots' weights, for
            models that gate before the expert. `x` must then be of a dtype that `combine` takes.
        wire: Quantises the float16, bfloat16, float32 and float64 arrays while they travel.
            Gradients pass straight through, unquantised.

    Returns:
        `[capacity, ...]` for each array: the tokens' own bits, and zero bytes in padding rows.
    """
    config = _config_of_call(routing, weights, wire)
    paths, tree = jax.tree.flatten_with_path(x)
    leaves = []
    for path, leaf in paths:
        name = f"x{jax.tree_util.keystr(path)}"
        leaves.append(leaf := _checks.array(name, leaf))
        _checks.rows(name, leaf, len(routing._slots), "the number of tokens", config.capacity)
        if weights is not None:
            _checks.summable(f"with weights, {name}", leaf)

    if weights is not None:
        weights = _checks.weights(weights, routing)
        rows = [_bind(_primitives.dispatch_p, config, routing, weights, [x])[0] for x in leaves]
        return jax.tree.unflatten(tree, rows)
    data = [jax.random.key_data(leaf) if _is_key(leaf) else leaf for leaf in leaves]
    rows = _bind(_primitives.dispatch_p, config, routing, None, data) if data else []
    rows = [
        jax.random.wrap_key_data(got, impl=jax.random.key_impl(leaf)) if _is_key(leaf) else got
        for leaf, got in zip(leaves, rows, strict=True)
    ]
    return jax.tree.unflatten(tree, rows)


def combine(
    rows: jax.Array, routing: Routing, weights: jax.Array | None = None, *, wire: Wire | None = None
) -> jax.Array:
    """Brings each token's rows back to its rank, and sums them.

    The sum is taken in float32 (float64 for float64), and rounded once; a partial sum that
    crosses between hosts is rounded once more. Two runs give the same bits. Padding rows are never
    read.

        out = moeway.combine(expert_outputs, routing, weights)

    Args:
        rows: `[capacity, ...]` of float16, bfloat16, float32 or float64, of any width.
        routing: From `route`.
        weights: `[tokens, top_k]`, which multiplies each kept slot's row. `None` adds each of a
            token's rows once, even one that several slots share; the rank layout takes no other.
        wire: Quantises the rows while they travel. Gradients pass straight through, unquantised.

    Returns:
        `[tokens, ...]` in the dtype of `rows`. A token with no kept slot gets zeros.
    """
    config = _config_of_call(routing, weights, wire)
    rows = _checks.array("rows", rows)
    _checks.summable("rows", rows)
    _checks.rows("rows", rows, config.capacity, "the capacity", len(routing._slots))
    if weights is not None:
        if config.layout == "rank":
            raise ValueError(
                'combine takes no weights with layout="rank", where a row serves several experts; '
                "dispatch the weights with the tokens, and apply them beside the experts"
            )
        weights = _checks.weights(weights, routing)
    return _bind(_primitives.combine_p, config, routing, weights, [rows])[0]


def _worst_case(config: Config, num_tokens: int, top_k: int) -> int:
    num_rows = config.num_ranks * num_tokens * min(top_k, config.num_local_buckets)
    padded = num_rows + min(config.num_local_buckets, num_rows) * (config.alignment - 1)
    return padded - padded % config.alignment


def _config_of_call(routing: Routing, weights: jax.Array | None, wire: Wire | None) -> Config:
    if wire is not None:
        _checks.option("wire", wire, Wire)
    return dataclasses.replace(_checks.routing(routing), weighted=weights is not None, wire=wire)


def _bind(
    primitive: Any,
    config: Config,
    routing: Routing,
    weights: jax.Array | None,
    payloads: list[jax.Array],
) -> list[jax.Array]:
    if weights is not None:
        payloads = [weights.astype(accumulator(payloads[0].dtype)), *payloads]
    operands = unify([routing.source, routing._slots, *payloads], config.axis_names)
    return primitive.bind(*operands, config=config)


def _is_key(x: jax.Array) -> bool:
    return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
