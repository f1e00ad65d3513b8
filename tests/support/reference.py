"""The verbs in plain NumPy, for one expert group.

Arrays are global: the ranks' shards follow each other on the first axis, as `shard_map` returns
them. Sums run in the order of the slots with one rounding a term, so they have the bits of the
native back ends, except in float64.
"""

import ml_dtypes
import numpy as np

from support.plan import FIELDS, route

__all__ = [
    "FIELDS",
    "FLOATS",
    "WIRES",
    "combine",
    "decode",
    "dispatch",
    "dot",
    "encode",
    "quantise",
    "route",
]

#: The dtype of the codes, and the values that share a scale.
WIRES = {
    "fp8": (ml_dtypes.float8_e4m3fn, 128),
    "fp4": (ml_dtypes.float4_e2m1fn, 32),
    "mxfp8": (ml_dtypes.float8_e4m3fn, 32),
    "mxfp4": (ml_dtypes.float4_e2m1fn, 32),
}
FLOATS = tuple(map(np.dtype, (np.float16, ml_dtypes.bfloat16, np.float32, np.float64)))


@np.errstate(all="ignore")
def dispatch(x, plan, weights=None, *, wire=None):
    """`[ranks * capacity, ...]`: each row's token, and zero bytes in padding."""
    used = plan.source >= 0
    out = np.zeros((len(used), *x.shape[1:]), x.dtype)
    out[used] = quantise(x, wire)[plan.source[used]]
    if weights is None:
        return out
    wide = _accumulator(x.dtype)
    factors = np.zeros(len(used), wide)
    np.add.at(factors, plan.rows[plan.kept], weights[plan.kept].astype(wide))
    return (_column(factors, out) * out.astype(wide)).astype(x.dtype)


def combine(rows, plan, weights=None, *, wire=None, rounding="once"):
    """`[ranks * tokens, ...]`: the sum of each token's rows."""
    if rounding == "once":
        return _sum(quantise(rows, wire), plan.rows, weights)
    ranks = np.where(plan.kept, plan.rows // max(plan.capacity, 1), -1)
    num_tokens, num_ranks = len(ranks), ranks.max(initial=0) + 1
    sums = [_sum(rows, np.where(ranks == r, plan.rows, -1), weights) for r in range(num_ranks)]
    # Each slot names its rank's sum, which counts once, at the first of them.
    slots = np.where(plan.kept, ranks * num_tokens + np.arange(num_tokens)[:, None], -1)
    return _sum(quantise(np.concatenate(sums), wire), slots, None)


@np.errstate(all="ignore")
def _sum(rows, slots, weights):
    wide = _accumulator(rows.dtype)
    wider = np.float64 if wide == np.float32 else np.longdouble
    out = np.zeros((len(slots), *rows.shape[1:]), wide)
    for slot, row in enumerate(slots.T):
        if weights is None:
            adds = (row >= 0) & ~(slots[:, :slot] == row[:, None]).any(axis=1)
            factors = np.ones(adds.sum(), wide)
        else:
            adds = row >= 0
            factors = weights[adds, slot].astype(wide)
        terms = rows[row[adds]].astype(wide).astype(wider)
        out[adds] = _column(factors, terms) * terms + out[adds]
    return out.astype(rows.dtype)


def dot(x, rows, plan):
    """`[ranks * tokens, top_k]` float64: each token times the row of each of its kept slots."""
    tokens, slots = np.nonzero(plan.kept)
    products = x[tokens].astype(np.float64) * rows[plan.rows[tokens, slots]].astype(np.float64)
    out = np.zeros(plan.kept.shape)
    out[tokens, slots] = products.sum(axis=tuple(range(1, x.ndim)))
    return out


def quantise(x, wire):
    """What `x` is after it has travelled. A block with an infinity or a NaN is all NaN."""
    if wire is None or x.dtype not in FLOATS or x.size == 0:
        return x
    return decode(*encode(x.reshape(len(x), -1), wire), wire).reshape(x.shape).astype(x.dtype)


@np.errstate(all="ignore")
def encode(x, wire):
    """The values and the scales of each row of a matrix. For the MX formats it follows section 6.3
    of OCP's Microscaling Formats specification, version 1.0."""
    code, block_len = WIRES[wire]
    top, f32 = np.float32(ml_dtypes.finfo(code).max), np.finfo(np.float32)
    values, scales = [], []
    for block in np.split(x.astype(np.float32), range(block_len, x.shape[1], block_len), axis=1):
        largest = np.abs(block).max(axis=1, keepdims=True)
        if wire.startswith("mx"):
            exponent = np.floor(np.log2(largest.astype(np.float64))) - np.floor(np.log2(top))
            scale = np.exp2(np.clip(exponent, -127, 127)).astype(np.float32)
        else:
            scale = np.maximum(largest / top, f32.tiny)
        values.append(np.where(np.isfinite(largest), np.clip(block / scale, -top, top), 0))
        scales.append(np.where(np.isfinite(largest), scale, np.float32(np.nan)))
    scale_dtype = ml_dtypes.float8_e8m0fnu if wire.startswith("mx") else np.float32
    return np.hstack(values).astype(code), np.hstack(scales).astype(scale_dtype)


@np.errstate(all="ignore")
def decode(values, scales, wire):
    """The float32 matrix that the results of `encode` stand for."""
    scales = scales.astype(np.float32).repeat(WIRES[wire][1], axis=1)[:, : values.shape[1]]
    f32 = np.finfo(np.float32)
    return np.clip(values.astype(np.float32) * scales, f32.min, f32.max)


def _accumulator(dtype):
    return np.float64 if dtype == np.float64 else np.float32


def _column(values, like):
    return values.reshape(-1, *[1] * (like.ndim - 1))
