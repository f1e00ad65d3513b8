"""Dispatch, combine and the weight gradient from XLA's operations."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from moeway._backends.device import Arrays, Types
from moeway._backends.xla import codec
from moeway._backends.xla.indices import take
from moeway._backends.xla.transport import Transport
from moeway._config import FLOATS, accumulator

#: Up to this many terms of a sum are fused into one pass over its result.
_UNROLL = 16
#: The most bytes of experts that are packed for one exchange.
_STRIP_BYTES = 1 << 27


def dispatch(transport: Transport, operands: Arrays, results: Types) -> Arrays:
    """The rows of each array, or of one array scaled by its weights."""
    config = transport.config
    out = [_blank(transport, result) for result in results]
    moving = [idx for idx, result in enumerate(results) if math.prod(result.shape)]
    if transport.is_empty or not moving:
        return out
    payloads = [codec.encode(operands[config.weighted + idx], config.wire) for idx in moving]
    gates = _gates(transport, operands[0]) if config.weighted else None
    (payloads, gates), token_idx = transport.send((payloads, gates))

    for idx, parts in zip(moving, payloads, strict=True):
        result = results[idx]
        tokens = codec.decode(parts, config.wire, result)
        if gates is not None:
            rows = take(tokens, token_idx).astype(accumulator(result.dtype))
            rows = rows * _row_weights(transport, gates, token_idx)[:, None]
            bits = codec.to_bits(rows.astype(result.dtype))
        else:
            bits = take(codec.to_bits(tokens), token_idx)
        padding = codec.to_bits(out[idx].reshape(config.capacity, -1))
        bits = jnp.where(transport.source[:, None] >= 0, bits, padding)
        out[idx] = codec.from_bits(bits, result.dtype).reshape(result.shape)
    return out


def combine(transport: Transport, operands: Arrays, results: Types) -> Arrays:
    """The sum of each token's rows."""
    config, slots, rows, (result,) = transport.config, transport.slots, operands[-1], results
    if transport.is_empty or rows.size == 0:
        return [_blank(transport, result)]
    wide = accumulator(rows.dtype)
    rows, used = rows.reshape(config.capacity, -1), slots[..., 1] >= 0
    weights = operands[0] if config.weighted else _first_of_its_row(slots).astype(wide)
    if not config.weighted:
        used &= weights != 0

    # A dense exchange must allow for the worst case, where partial sums are often the smaller.
    sums_are_smaller = transport.num_tokens * wide.itemsize < transport.lane * rows.dtype.itemsize
    if sums_are_smaller and not (transport.ragged or config.wire):
        gates = transport.gather(_gates(transport, jnp.where(used, weights, 0)))
        terms = rows.astype(wide) * _row_weights(transport, gates, transport.source)[:, None]
        partials = jnp.zeros((len(gates), rows.shape[1]), wide)
        partials = partials.at[transport.source].add(
            terms, mode="drop", wrap_negative_indices=False
        )
        partials = transport.swap(partials).reshape(config.num_ranks, transport.num_tokens, -1)
        total = _sum_in_order(lambda rank: partials[rank], config.num_ranks)
    else:
        parts, row_idx = transport.bring_back(codec.encode(rows, config.wire))

        def term(slot: jax.Array | int) -> jax.Array:
            arrived = tuple(take(part, row_idx[:, slot]) for part in parts)
            row = codec.decode(arrived, config.wire, result).astype(wide)
            return jnp.where(used[:, slot, None], weights[:, slot, None] * row, 0)

        total = _sum_in_order(term, slots.shape[1])
    return [jnp.where(transport.failed, jnp.nan, total).astype(result.dtype).reshape(result.shape)]


def dot(transport: Transport, operands: Arrays, results: Types) -> Arrays:
    """Each token times each of its rows. The tokens go to the rows, and one number comes back."""
    (x, rows), (result,) = operands, results
    blank = _blank(transport, result)
    if transport.is_empty or rows.size == 0:
        return [blank]
    (bits,), token_idx = transport.send(codec.encode(x, None))
    tokens = codec.from_bits(take(bits, token_idx), x.dtype).astype(result.dtype)
    products = (tokens * rows.reshape(tokens.shape).astype(result.dtype)).sum(1)
    products, row_idx = transport.bring_back(products)
    return [jnp.where(transport.slots[..., 1] >= 0, take(products, row_idx), blank)]


def in_strips(
    compute: Callable[[Transport, Arrays, Types], Arrays],
    transport: Transport,
    operands: Arrays,
    results: Types,
) -> Arrays:
    """Applies a linear verb to the parameters of experts, a strip of columns at a time.

    An expert that is much in demand is packed once for every rank, so whole experts would need
    buffers many times the size of the result.
    """

    def one(x: jax.Array, result: jax.ShapeDtypeStruct) -> jax.Array:
        width = math.prod(x.shape[1:])
        strip = max(_STRIP_BYTES // (transport.most_rows_of_tokens * x.dtype.itemsize), 1)
        if width <= strip:
            return compute(transport, [x], [result])[0]
        x, kind = x.reshape(len(x), width), jax.ShapeDtypeStruct((result.shape[0], strip), x.dtype)

        def move(idx: jax.Array | int, out: jax.Array) -> jax.Array:
            # The last strip is moved back to fit, and overlaps the one before.
            start = jnp.minimum(idx * strip, width - strip)
            (got,) = compute(transport, [jax.lax.dynamic_slice_in_dim(x, start, strip, 1)], [kind])
            return jax.lax.dynamic_update_slice_in_dim(out, got, start, 1)

        out = jnp.zeros_like(x, shape=(result.shape[0], width))
        return jax.lax.fori_loop(0, -(-width // strip), move, out).reshape(result.shape)

    return [one(x, result) for x, result in zip(operands, results, strict=True)]


def _blank(transport: Transport, result: jax.ShapeDtypeStruct) -> jax.Array:
    """A result that no row reaches: zero bytes, or NaN after a failed `route`."""
    if result.dtype in FLOATS:
        return jnp.full(result.shape, jnp.where(transport.failed, jnp.nan, 0), result.dtype)
    return jnp.broadcast_to(np.zeros((), result.dtype), result.shape)


def _gates(transport: Transport, weights: jax.Array) -> jax.Array:
    """`[tokens, top_k, 3 or 4]` int32: the slots and their weights, to travel as one array."""
    bits = jax.lax.bitcast_convert_type(weights, jnp.int32).reshape(*weights.shape, -1)
    return jnp.concatenate([transport.slots, bits], -1)


def _row_weights(transport: Transport, gates: jax.Array, token_idx: jax.Array) -> jax.Array:
    """For each row of the receive buffer, the sum of the weights of the slots that share it."""
    gates = take(gates, token_idx)
    row = jnp.arange(len(gates), dtype=jnp.int32)[:, None]
    here = (gates[..., 0] == transport.rank) & (gates[..., 1] == row)
    bits, dtype = (
        (gates[..., 2], jnp.float32) if gates.shape[2] == 3 else (gates[..., 2:], "float64")
    )
    return jnp.where(here, jax.lax.bitcast_convert_type(bits, dtype), 0).sum(1)


def _first_of_its_row(slots: jax.Array) -> jax.Array:
    same = (slots[:, :, None] == slots[:, None, :]).all(-1)
    return ~jnp.tril(same, -1).any(-1)


def _sum_in_order(term: Callable[[jax.Array | int], jax.Array], num_terms: int) -> jax.Array:
    if num_terms <= _UNROLL:
        return sum(map(term, range(1, num_terms)), term(0))
    return jax.lax.fori_loop(1, num_terms, lambda idx, total: total + term(idx), term(0), unroll=4)
