"""The verbs that move data: `dispatch`, `combine` and `fetch_experts`."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Literal, TypeVar, overload

import jax

from moeway import _capacity, _checks, _overlap, _payloads, _primitives
from moeway._config import Config, Wire
from moeway._jax.compat import split_like, unify, varying_axes
from moeway._quantized import is_quantized, values_of
from moeway._routing import Routing

Tree = TypeVar("Tree")
Other = TypeVar("Other")


@overload
def dispatch(
    x: Tree,
    routing: Routing,
    weights: jax.Array | None = None,
    *,
    wire: Wire | None = None,
    grad_wire: Wire | None = None,
    dequantize: Literal[True] = True,
    meanwhile: None = None,
) -> Tree: ...
@overload
def dispatch(
    x: Tree,
    routing: Routing,
    weights: jax.Array | None = None,
    *,
    wire: Wire | None = None,
    grad_wire: Wire | None = None,
    dequantize: Literal[True] = True,
    meanwhile: Callable[[], Other],
) -> tuple[Tree, Other]: ...
@overload
def dispatch(
    x: Any,
    routing: Routing,
    weights: jax.Array | None = None,
    *,
    wire: Wire | None = None,
    grad_wire: Wire | None = None,
    dequantize: bool,
    meanwhile: Callable[[], Any] | None = None,
) -> Any: ...
def dispatch(
    x: Any,
    routing: Routing,
    weights: jax.Array | None = None,
    *,
    wire: Wire | None = None,
    grad_wire: Wire | None = None,
    dequantize: bool = True,
    meanwhile: Callable[[], Any] | None = None,
) -> Any:
    """Sends each token to the rows that `routing` gives it.

        rows = moeway.dispatch(x, routing)
        rows_fp8 = moeway.dispatch(x, routing, wire="fp8", dequantize=False)
        rows, shared = moeway.dispatch(x, routing, meanwhile=lambda: shared_expert(x))

    Args:
        x: `[tokens, ...]` of any dtype, a `Quantized`, or a pytree of those. The gradient of a
            plain fp8 array is in fp8, and mostly zero; to train, pass `dequantize=False` instead.
        routing: From `route`.
        weights: `[tokens, top_k]`. Each row is scaled by the sum of its slots' weights, for
            models that gate before the expert. `x` must then be of a dtype that `combine` takes.
        wire: `"fp8"`, `"fp4"`, `"mxfp8"` or `"mxfp4"`: the format in which the float16, bfloat16,
            float32 and float64 arrays travel. Gradients pass straight through.
        grad_wire: The format in which their gradient travels back. By default it keeps its dtype.
        dequantize: `False` leaves each of those arrays as it travelled, in a `Quantized` that
            `grouped_matmul` takes. It needs `wire`.
        meanwhile: Any JAX code that calls no verb. It runs while the rows travel, and so does its
            backward pass.

    Returns:
        `[capacity, ...]` for each array. Without `wire` or `weights`, each row is an exact copy of
        its token. Padding rows are zero bytes. With `meanwhile`, the result is the pair of that and
        `meanwhile()`.
    """
    config = _config_of_call(routing, weights, wire, grad_wire)
    sizes = len(routing._slots), "the number of tokens", config.capacity
    leaves, tree = _payloads.flatten("x", x, *sizes, weighted=config.weighted)
    if not isinstance(dequantize, bool):
        raise TypeError(f"dequantize must be True or False, not {dequantize!r}")
    if not dequantize and wire:
        leaves = _payloads.quantised(config, leaves)
        config = dataclasses.replace(config, wire=None)
    elif not dequantize and not any(map(is_quantized, leaves)):
        raise ValueError(
            'dequantize=False keeps rows in their wire format; pass one, as wire="fp8"'
        )
    arrays = map(values_of, leaves)
    _capacity.warn_if_large(config, sum(math.prod(a.shape[1:]) * a.dtype.itemsize for a in arrays))
    if weights is not None:
        weights = _checks.per_slot("weights", weights, routing._slots.shape[:2])
    tables = _verified(routing, routing.source, routing._slots)

    def exchange() -> Any:
        if weights is None:
            return jax.tree.unflatten(tree, _payloads.copy(config, tables, leaves))
        rows = [_payloads.scale(config, tables, weights, leaf) for leaf in leaves]
        return jax.tree.unflatten(tree, rows)

    return _overlap.beside(exchange, meanwhile)


@overload
def combine(
    rows: jax.Array,
    routing: Routing,
    weights: jax.Array | None = None,
    *,
    wire: Wire | None = None,
    grad_wire: Wire | None = None,
    meanwhile: None = None,
) -> jax.Array: ...
@overload
def combine(
    rows: jax.Array,
    routing: Routing,
    weights: jax.Array | None = None,
    *,
    wire: Wire | None = None,
    grad_wire: Wire | None = None,
    meanwhile: Callable[[], Other],
) -> tuple[jax.Array, Other]: ...
def combine(
    rows: jax.Array,
    routing: Routing,
    weights: jax.Array | None = None,
    *,
    wire: Wire | None = None,
    grad_wire: Wire | None = None,
    meanwhile: Callable[[], Any] | None = None,
) -> Any:
    """Brings each token's rows back to its rank, and sums them.

    The sum is taken in float32 (float64 for float64), and rounded once. With the routing's
    `rounding="twice"`, each rank's part of it is rounded first, and so is a part that crosses
    between CPU hosts. Two runs give the same bits. Padding rows are never read.

        out = moeway.combine(expert_outputs, routing, weights)

    Args:
        rows: `[capacity, ...]` of float16, bfloat16, float32 or float64, of any width.
        routing: From `route`.
        weights: `[tokens, top_k]`, by which the row of each kept slot is multiplied. `None` adds
            each of a token's rows once, even one that several slots share. With `layout="rank"`
            it must be `None`.
        wire: The format in which the rows travel, as for `dispatch`.
        grad_wire: The format in which the result's gradient travels to the experts.
        meanwhile: As for `dispatch`.

    Returns:
        `[tokens, ...]` in the dtype of `rows`. A token with no kept slot gets zeros.
        With `meanwhile`, the pair of that and `meanwhile()`.
    """
    config = _config_of_call(routing, weights, wire, grad_wire)
    if is_quantized(rows):
        raise TypeError(
            "combine sums plain rows; pass rows.dequantize(), and wire= for their format"
        )
    rows = _checks.array("rows", rows)
    _checks.summable("rows", rows)
    _checks.rows("rows", rows, config.capacity, "the capacity", len(routing._slots))
    if weights is not None:
        if config.layout == "rank":
            raise ValueError(
                'combine takes no weights with layout="rank", where a row serves several experts; '
                "dispatch the weights with the tokens, and apply them beside the experts"
            )
        weights = _checks.per_slot("weights", weights, routing._slots.shape[:2])
    tables = _verified(routing, routing.source, routing._slots)

    def exchange() -> jax.Array:
        (out,) = _payloads.bind(_primitives.combine_p, config, tables, weights, [rows])
        return split_like(out, routing.kept)

    return _overlap.beside(exchange, meanwhile)


@overload
def fetch_experts(params: Tree, routing: Routing, *, meanwhile: None = None) -> Tree: ...
@overload
def fetch_experts(
    params: Tree, routing: Routing, *, meanwhile: Callable[[], Other]
) -> tuple[Tree, Other]: ...
def fetch_experts(
    params: Any, routing: Routing, *, meanwhile: Callable[[], Any] | None = None
) -> Any:
    """Gives each of this rank's groups the parameters of its expert.

        routing = moeway.route(expert_ids, num_experts=256, axis_name="ep", spares=4)
        w = moeway.fetch_experts(w, routing)
        rows = moeway.grouped_matmul(moeway.dispatch(x, routing), w, routing.group_sizes)

    Only the experts of the spare groups that are in use travel between ranks. In the backward pass,
    the gradients of all an expert's groups return to the rank that owns it, and are added in the
    order of the ranks. Without spares, it returns `params` unchanged.

    Args:
        params: `[local_experts, ...]` of any dtype, a `Quantized`, or a pytree of those.
        routing: From `route`, in the expert layout and without a placement.
        meanwhile: As for `dispatch`.

    Returns:
        `[groups, ...]` for each array, with zeros for the groups that have no expert.
        With `meanwhile`, the pair of that and `meanwhile()`.
    """
    config = _checks.routing(routing)
    if config.layout == "rank":
        raise ValueError('fetch_experts needs groups, and layout="rank" has none')
    if config.num_placed:
        raise ValueError("with a placement, each rank holds its parameters already; fetch none")
    sizes = config.num_owned, "the number of local experts", config.num_local_buckets
    leaves, tree = _payloads.flatten("params", params, *sizes)
    if routing._loans is None or routing.group_experts is None:
        return _overlap.beside(lambda: jax.tree.unflatten(tree, leaves), meanwhile)

    # This is a dispatch in which each expert is a token, and the groups that hold it are its rows.
    # `group_experts` stands for the table `source`, and `_loans` for `slots`.
    config = dataclasses.replace(
        config,
        capacity=config.num_local_buckets,
        alignment=1,
        num_rounds=1,
        carries_experts=True,
    )
    tables = _verified(routing, routing.group_experts, routing._loans)
    # The gradients that come from one call all vary over the same mesh axes. So arrays that vary
    # over different axes go in different calls.
    kinds = [varying_axes(values_of(x)) | varying_axes(routing._loans) for x in leaves]

    def exchange() -> Any:
        fetched = {}
        for kind in dict.fromkeys(kinds):
            alike = [x for x, own in zip(leaves, kinds, strict=True) if own == kind]
            fetched[kind] = iter(_payloads.copy(config, tables, alike))
        return jax.tree.unflatten(tree, [next(fetched[kind]) for kind in kinds])

    return _overlap.beside(exchange, meanwhile)


def _verified(routing: Routing, source: jax.Array, slots: jax.Array) -> list[jax.Array]:
    """Two of a routing's tables. If another rank made the routing, they are marked so that the verb
    that takes them fails."""
    if routing._is_made_here or routing._maker is None:
        return [source, slots]
    operands = unify([routing._maker, source, slots], routing._config.axis_names)
    return _primitives.verify_p.bind(*operands, config=routing._config)


def _config_of_call(
    routing: Routing, weights: jax.Array | None, wire: Wire | None, grad_wire: Wire | None
) -> Config:
    for name, value in (("wire", wire), ("grad_wire", grad_wire)):
        if value is not None:
            _checks.option(name, value, Wire)
    config = _checks.routing(routing)
    return dataclasses.replace(config, weighted=weights is not None, wire=wire, grad_wire=grad_wire)
