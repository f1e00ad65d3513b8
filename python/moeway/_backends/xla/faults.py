"""How a fault that XLA's operations have found becomes an error.

StableHLO has no operation that fails, so each platform needs a way of its own. Whichever it is,
the tables of a failed `route` are also marked, and the other verbs then give NaN.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from moeway import _native
from moeway._backends.device import Device

#: Takes the fault that the whole mesh agrees on, and gives back its cause if it does not raise.
Report = Callable[[Device, jax.Array], jax.Array]

#: The causes, in rising priority. `rust/core/fault.rs` reads them.
NO_FAULT, OVERFLOW, BAD_ID, UNPLACED, BAD_PRIORITY = range(5)
UNLIKE_PLACEMENT, BAD_PLACEMENT, FOREIGN_ROUTING = range(5, 8)
#: What fills `source` and `slots` after a failed `route`.
FAILED = -2

_CAUSE = jax.ShapeDtypeStruct((), jnp.int32)


def record(
    cause: ArrayLike,
    device_idx: ArrayLike,
    value: jax.Array,
    token: ArrayLike = 0,
    slot: ArrayLike = 0,
) -> jax.Array:
    """The six words of a fault. `value` is the id, or the demand in units of the alignment."""
    high = value >> 32 if value.dtype.itemsize == 8 else 0
    words = cause, device_idx, token, slot, value, high
    return jnp.stack([jnp.asarray(word).astype(jnp.int32) for word in words])


def first_entry(
    causes: jax.Array, device_idx: ArrayLike, values: jax.Array, width: int
) -> jax.Array:
    """The record of the first entry that has a cause, in a flattened table of `width` columns."""
    if causes.size == 0:
        return record(NO_FAULT, device_idx, jnp.int32(0))
    idx = jnp.argmax(causes != NO_FAULT)
    return record(causes[idx], device_idx, values[idx], *divmod(idx, width))


def first(records: jax.Array) -> jax.Array:
    """The first of the records that have the gravest cause."""
    return records[jnp.argmax(records[:, 0])]


def by_handler(device: Device, fault: jax.Array) -> jax.Array:
    """On the CPU, a custom call raises. It can be exported and cached."""
    return device.call("moeway_check", [fault], [_CAUSE])[0]


def by_callback(device: Device, fault: jax.Array) -> jax.Array:
    """On a GPU or TPU, a branch that good calls never take raises from Python."""

    def fail(fault: jax.Array) -> None:
        words = np.asarray(fault).tolist()
        raise RuntimeError(_native.describe_fault(device.packed_config.tolist(), words))

    def call_back() -> jax.Array:
        return fault[0] | jax.pure_callback(fail, _CAUSE, fault)

    return jax.lax.cond(fault[0] != NO_FAULT, call_back, lambda: fault[0])


def by_nan_alone(device: Device, fault: jax.Array) -> jax.Array:
    """Where no callback is allowed, as in an exported program, nothing can raise."""
    return fault[0]
