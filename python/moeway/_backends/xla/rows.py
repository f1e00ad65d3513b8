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
from moeway._config import FLOATS, Wire, accumulator

#: Up to this many terms of a sum are fused into one pass over its result.
_UNROLL = 16
#: XLA copies rows in vectors of up to this many int32, if those divide a row.
_VECTOR_WORDS = 4
#: The most bytes of experts that are packed for one exchange.
_STRIP_BYTES = 1 << 27


def dispatch(transport: Transport, operands: Arrays, results: Types) -> Arrays:
    """The rows of each array, or of one array scaled by its weights."""
    config = transport.config
    out = [_blank(transport, result) for result in results]
    arrays = results[:1] if config.weighted else results
    moving = [idx for idx, result in enumerate(arrays) if math.prod(result.shape)]
    if transport.is_empty or not moving:
        return out
    payloads = [codec.encode(operands[config.weighted + idx], config.wire) for idx in moving]
    if config.weighted:
        payloads[0], gates, token_idx = _send_gated(transport, payloads[0], operands[0])
    else:
        payloads, token_idx = transport.send(payloads)

    in_use = transport.source >= 0
    for idx, parts in zip(moving, payloads, strict=True):
        result = results[idx]
        # On a CPU, XLA would widen 16-bit floats to gather them, and keep that copy of the buffer.
        bits = take(codec.to_bits(codec.decode(parts, config.wire, result)), token_idx)
        if config.weighted:
            tokens = codec.from_bits(bits, result.dtype).astype(accumulator(result.dtype))
            rows = tokens * _row_weights(transport, gates, token_idx)[:, None]
            bits = codec.to_bits(rows.astype(result.dtype))
            if config.with_products:
                out[1] = jnp.where(in_use, _products(tokens, operands[2]), out[1])
        padding = codec.to_bits(out[idx].reshape(config.capacity, -1))
        bits = jnp.where(in_use[:, None], bits, padding)
        out[idx] = codec.from_bits(bits, result.dtype).reshape(result.shape)
    return out


def combine(transport: Transport, operands: Arrays, results: Types) -> Arrays:
    """The sum of each token's rows."""
    config, rows, (result,) = transport.config, operands[-1], results
    if transport.is_empty or rows.size == 0:
        return [_blank(transport, result)]
    rows, weights = rows.reshape(config.capacity, -1), operands[0] if config.weighted else None
    total = (_sum_by_rank if config.rounding == "twice" else _sum_once)(transport, rows, weights)
    return [jnp.where(transport.failed, jnp.nan, total).astype(result.dtype).reshape(result.shape)]


def _sum_once(transport: Transport, rows: jax.Array, weights: jax.Array | None) -> jax.Array:
    """Each token's sum, with nothing rounded to the dtype of the rows."""
    config, slots, wide = transport.config, transport.slots, accumulator(rows.dtype)
    used = slots[..., 1] >= 0
    if weights is None:
        used &= _is_first(slots)
        weights = used.astype(wide)

    # A dense exchange must have room for the worst case. One unrounded partial sum for each token
    # is often smaller than that many rows, and then those sums travel in their place.
    sum_bytes = transport.num_tokens * wide.itemsize
    sums_are_smaller = sum_bytes < transport.most_rows_per_peer * rows.dtype.itemsize
    if sums_are_smaller and not (transport.ragged or config.wire):
        gates = transport.gather(_gates(transport, jnp.where(used, weights, 0)))
        terms = rows.astype(wide) * _row_weights(transport, gates, transport.source)[:, None]
        partials = jnp.zeros((len(gates), rows.shape[1]), wide)
        partials = partials.at[transport.source].add(
            terms, mode="drop", wrap_negative_indices=False
        )
        partials = transport.swap(partials).reshape(config.num_ranks, transport.num_tokens, -1)
        return _sum_in_order(lambda rank: partials[rank], config.num_ranks)
    parts, row_idx = transport.bring_back(codec.encode(rows, config.wire))
    return _sum_rows(parts, config.wire, rows, jnp.where(used, row_idx, -1), weights)


def _sum_by_rank(transport: Transport, rows: jax.Array, weights: jax.Array | None) -> jax.Array:
    """Each token's sum, of one rounded sum from each rank that holds any of its rows.

    A rank gathers the terms of its sums. On a GPU, a scatter would add them in no fixed order.
    """
    config, ranks = transport.config, transport.slots[..., :1]
    if weights is None:
        row_idx = transport.rows_by_token()
    else:
        gates, _ = transport.send(_gates(transport, weights))
        row_idx = jnp.where(gates[..., 0] == transport.rank, gates[..., 1], -1)
        weights = _weights_of(gates)
    sums = _sum_rows((rows,), None, rows, row_idx, weights).astype(rows.dtype)
    if config.wire:
        # XLA would otherwise be free to quantise the sums as they were before the rounding.
        sums = jax.lax.optimization_barrier(sums)
    parts, sum_idx = transport.reply(codec.encode(sums, config.wire))
    used = (ranks[..., 0] >= 0) & _is_first(ranks)
    return _sum_rows(parts, config.wire, rows, jnp.where(used, sum_idx, -1), None)


def dot(transport: Transport, operands: Arrays, results: Types) -> Arrays:
    """The product of each token with each of its rows. The tokens go to the rows, and one number
    for each row comes back. If a row is only one number, it comes to the token instead."""
    (x, rows), (result,) = operands, results
    blank = _blank(transport, result)
    if transport.is_empty or rows.size == 0:
        return [blank]
    if rows.size == len(rows):
        numbers, row_idx = transport.bring_back(rows.ravel().astype(result.dtype))
        products = x.reshape(-1, 1).astype(result.dtype) * take(numbers, row_idx)
    else:
        (bits,), token_idx = transport.send(codec.encode(x, None))
        tokens = codec.from_bits(take(bits, token_idx), x.dtype).astype(result.dtype)
        products = take(*transport.bring_back(_products(tokens, rows)))
    return [jnp.where(transport.slots[..., 1] >= 0, products, blank)]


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


def _weights_of(gates: jax.Array) -> jax.Array:
    if gates.shape[2] == 3:
        return jax.lax.bitcast_convert_type(gates[..., 2], jnp.float32)
    return jax.lax.bitcast_convert_type(gates[..., 2:], jnp.float64)


def _send_gated(
    transport: Transport, parts: tuple[jax.Array, ...], weights: jax.Array
) -> tuple[tuple[jax.Array, ...], jax.Array, jax.Array]:
    """`Transport.send` for encoded tokens and their `_gates`. All ranks must meet for each ragged
    exchange, however little it moves. So there the gates are appended to the first of `parts`."""
    gates = _gates(transport, weights)
    if not transport.ragged:
        (parts, gates), token_idx = transport.send((parts, gates))
        return parts, gates, token_idx
    (first, *rest), num_words = parts, gates[0].size
    words = jnp.pad(gates.reshape(len(gates), -1), ((0, 0), (0, -num_words % _VECTOR_WORDS)))
    joined = jnp.concatenate([first, words.view(first.dtype)], 1)
    (joined, rest), token_idx = transport.send((joined, rest))
    first, words = jnp.split(joined, [first.shape[1]], 1)
    return (
        (first, *rest),
        words.view(jnp.int32)[:, :num_words].reshape(-1, *gates.shape[1:]),
        token_idx,
    )


def _row_weights(transport: Transport, gates: jax.Array, token_idx: jax.Array) -> jax.Array:
    """For each row of the receive buffer, the sum of the weights of the slots that share it."""
    gates = take(gates, token_idx)
    row = jnp.arange(len(gates), dtype=jnp.int32)[:, None]
    here = (gates[..., 0] == transport.rank) & (gates[..., 1] == row)
    return jnp.where(here, _weights_of(gates), 0).sum(1)


def _products(tokens: jax.Array, rows: jax.Array) -> jax.Array:
    """Each row times its token, which is in the dtype of sums."""
    return (tokens * rows.reshape(tokens.shape).astype(tokens.dtype)).sum(1)


def _is_first(keys: jax.Array) -> jax.Array:
    """For `[tokens, top_k, n]`, whether no earlier slot of the token has the same `n` numbers."""
    same = (keys[:, :, None] == keys[:, None, :]).all(-1)
    return ~jnp.tril(same, -1).any(-1)


def _sum_rows(
    parts: tuple[jax.Array, ...],
    wire: Wire | None,
    like: jax.Array,
    row_idx: jax.Array,
    weights: jax.Array | None,
) -> jax.Array:
    """For each line of `row_idx`, the sum of the rows that it names, where -1 names none. The rows
    are those of a matrix such as `like`, encoded in `parts`."""
    kind = jax.ShapeDtypeStruct(like.shape, like.dtype)

    def term(nth: jax.Array | int) -> jax.Array:
        encoded = tuple(take(part, row_idx[:, nth]) for part in parts)
        row = codec.decode(encoded, wire, kind).astype(accumulator(like.dtype))
        row = row if weights is None else weights[:, nth, None] * row
        return jnp.where(row_idx[:, nth, None] >= 0, row, 0)

    return _sum_in_order(term, row_idx.shape[1])


def _sum_in_order(term: Callable[[jax.Array | int], jax.Array], num_terms: int) -> jax.Array:
    if num_terms <= _UNROLL:
        return sum(map(term, range(1, num_terms)), term(0))
    return jax.lax.fori_loop(1, num_terms, lambda idx, total: total + term(idx), term(0), unroll=4)
