"""How the leaves of a pytree travel: arrays of any dtype, PRNG keys, and `Quantized` ones."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from moeway import _checks, _primitives, _quantized
from moeway._config import FLOATS, Config, accumulator
from moeway._formats import FORMATS
from moeway._jax import keys
from moeway._jax.compat import keeping_types, unify, usual_promotion, varying_axes
from moeway._quantized import Quantized, is_quantized, values_of

Leaf = jax.Array | Quantized
#: A routing's `source` and `slots`.
Tables = list[jax.Array]


def flatten(
    name: str, value: Any, num_rows: int, meaning: str, num_rows_after: int, weighted: bool = False
) -> tuple[list[Leaf], Any]:
    """The checked leaves of a pytree that is to be sent, and its structure. The arguments from
    `num_rows` to `num_rows_after` are those of `_checks.rows`."""
    paths, tree = jax.tree.flatten_with_path(value, is_quantized)
    leaves = []
    for path, leaf in paths:
        label = f"{name}{jax.tree_util.keystr(path)}"
        leaf = (_quantized.checked if is_quantized(leaf) else _checks.array)(label, leaf)
        _checks.rows(label, values_of(leaf), num_rows, meaning, num_rows_after)
        if isinstance(leaf, Quantized) and 0 in _quantized.blocked_axes(leaf):
            raise ValueError(f"{label} is quantised along its first axis, whose rows travel apart")
        if weighted:
            _checks.summable(f"with weights, {label}", leaf)
        leaves.append(leaf)
    return leaves, tree


def quantised(config: Config, leaves: list[Leaf]) -> list[Leaf]:
    """The leaves as they would travel under the config's wire format."""
    assert config.wire is not None
    wire, block_len = config.wire, FORMATS[config.wire].length or 1

    def one(x: jax.Array) -> Quantized:
        (x,) = unify([x], ())
        if x.ndim == 2 or (x.ndim > 2 and x.shape[-1] % block_len == 0):
            return _quantized.quantize(x, wire)
        # A wire's blocks run through the whole row, and here they would cross from one axis into
        # the next.
        flat = _quantized.quantize(x.reshape(len(x), math.prod(x.shape[1:])), wire)
        values, carrier = flat.values.reshape(x.shape), _quantized.carrier_of(x)
        return dataclasses.replace(flat, values=values, carrier=carrier, _span=x.ndim - 1)

    return [x if isinstance(x, Quantized) or x.dtype not in FLOATS else one(x) for x in leaves]


def copy(config: Config, tables: Tables, leaves: list[Leaf]) -> list[Leaf]:
    """A dispatch without weights."""
    exact = dataclasses.replace(config, wire=None)
    arrays = [leaf for leaf in leaves if not isinstance(leaf, Quantized)]
    parts = [x for it in leaves if isinstance(it, Quantized) for x in _quantized.constants(it)]
    # A wire format would quantise the float32 scales too, so with one, the values and scales travel
    # in a call of their own.
    calls = [(config, arrays), (exact, parts)] if config.wire else [(config, arrays + parts)]
    got = [rows for own, sent in calls for rows in _copy_arrays(own, tables, sent)]
    got_arrays, got_parts = iter(got), iter(got[len(arrays) :])

    def arrived(leaf: Leaf) -> Leaf:
        if not isinstance(leaf, Quantized):
            return next(got_arrays)
        values, scales, carrier = next(got_parts), next(got_parts), leaf.carrier
        if carrier is not None:
            axes = {*config.axis_names, *varying_axes(values)}
            carry = functools.partial(_primitives.carry_p.bind, config=exact)
            (carrier,) = keeping_types(carry, tables, [carrier], axes)
        return dataclasses.replace(leaf, values=values, scales=scales, carrier=carrier)

    return list(map(arrived, leaves))


@usual_promotion()
def scale(config: Config, tables: Tables, weights: jax.Array, leaf: Leaf) -> Leaf:
    """A dispatch with weights. For a `Quantized`, the weights are multiplied into its scales."""
    if not isinstance(leaf, Quantized):
        return bind(_primitives.dispatch_p, config, tables, weights, [leaf])[0]
    if FORMATS[leaf.format].is_microscaled:
        raise ValueError(
            f"the scales of {leaf.format!r} are powers of two, so rows that stay quantised cannot "
            "take weights; multiply the experts' results by them, or pass them to combine"
        )
    exact = dataclasses.replace(config, wire=None, grad_wire=None)
    ones = jnp.ones(len(weights), accumulator(leaf.dtype))
    (factors,) = bind(_primitives.dispatch_p, exact, tables, weights, [ones])
    (rows,) = copy(dataclasses.replace(config, weighted=False), tables, [leaf])
    assert isinstance(rows, Quantized)

    scales = _primitives.scale_rows(jax.lax.stop_gradient(factors), rows.scales)
    values, scales = unify([rows.values, scales], ())
    carrier = _quantized.carrier_of(_primitives.scale_rows(factors, rows.dequantize()))
    return dataclasses.replace(rows, values=values, scales=scales, carrier=carrier)


def bind(
    primitive: Any,
    config: Config,
    tables: Tables,
    weights: jax.Array | None,
    payloads: list[jax.Array],
) -> list[jax.Array]:
    """Binds a verb's primitive to operands of any sharding types. Each result has the type of its
    payload, as `keeping_types` describes."""
    shared = (
        tables if weights is None else [*tables, weights.astype(accumulator(payloads[0].dtype))]
    )
    verb = functools.partial(primitive.bind, config=config)
    return keeping_types(verb, shared, payloads, config.axis_names)


def _copy_arrays(config: Config, tables: Tables, arrays: list[jax.Array]) -> list[jax.Array]:
    data = list(map(keys.unwrap, arrays))
    rows = bind(_primitives.dispatch_p, config, tables, None, data) if data else []
    return [keys.wrap_like(x, got) for x, got in zip(arrays, rows, strict=True)]
