"""Moving data, and ordering the moves.

An `offset` counts elements through the flattened array. Inside `jit`, it and `pe` may be traced.
"""

from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from moeway._jax import private
from moeway.shmem._array import SymmetricArray, as_shape, checked
from moeway.shmem._atomics import word_dtype
from moeway.shmem._request import COMPARISONS, UPDATES, Integer, Request, ensure_fits

Comparison = Literal["==", "!=", ">", ">=", "<", "<="]


def put(
    array: SymmetricArray, value: ArrayLike, pe: Integer, *, offset: Integer = 0
) -> SymmetricArray:
    """Writes all of `value`, which has the array's dtype, into the array of PE `pe`.

    Returns `array`, possibly before the data has arrived. To wait for the data, call `quiet` or
    `barrier_all`. To tell the other PE that it has arrived, use `put_signal`.
    """
    value = _elements(array, value, offset)
    return Request("put", [array], pe=pe, offset=offset, input=value).run()[0][0]


def get(
    array: SymmetricArray,
    pe: Integer,
    *,
    offset: Integer = 0,
    shape: int | Sequence[int] | None = None,
) -> tuple[SymmetricArray, Any]:
    """Reads the array of PE `pe`: all of it, or enough elements from `offset` to fill `shape`.

        inbox, row = shmem.get(inbox, pe, offset=8, shape=4)  # elements 8 to 11

    Returns `array` and the values, which are a NumPy array, or inside `jit` a JAX array.
    """
    shape = checked(array).shape if shape is None else as_shape(shape)
    _ensure_traceable(array)
    ensure_fits(array, offset, shape)
    request = Request("get", [array], pe=pe, offset=offset, output=(shape, array.dtype))
    (array,), values = request.run()
    return array, values


def put_signal(
    array: SymmetricArray,
    value: ArrayLike,
    signal: SymmetricArray,
    signal_value: Integer,
    pe: Integer,
    *,
    offset: Integer = 0,
    signal_offset: Integer = 0,
    signal_op: Literal["set", "add"] = "set",
) -> tuple[SymmetricArray, SymmetricArray]:
    """Puts `value`, and then sets or adds to a word of `signal` on the same PE.

    A PE that sees the signal sees the data. Returns `array` and `signal`.
    """
    if signal_op not in ("set", "add"):
        raise ValueError(f'signal_op must be "set" or "add", not {signal_op!r}')
    (array, signal), _ = Request(
        "put_signal",
        [array, signal],
        UPDATES.index(signal_op),
        pe=pe,
        offset=offset,
        value=signal_value,
        signal_offset=signal_offset,
        word=word_dtype(signal, signal_offset),
        input=_elements(array, value, offset),
    ).run()
    return array, signal


def wait_until(
    signal: SymmetricArray,
    comparison: Comparison,
    value: Integer,
    *guarded: SymmetricArray,
    offset: Integer = 0,
) -> Any:
    """Waits until the word at `offset` of this PE's own `signal` satisfies the comparison.

        flag, inbox = shmem.wait_until(flag, ">=", 1, inbox)

    Inside `jit`, pass as `guarded` the arrays whose data the signal announces, and go on with the
    ones that come back. Returns `signal`, or `(signal, *guarded)`. It fails at the timeout, or once
    any PE has exited.
    """
    if comparison not in COMPARISONS:
        raise ValueError(f"comparison must be one of {COMPARISONS}, not {comparison!r}")
    word, modifier = word_dtype(signal, offset), COMPARISONS.index(comparison)
    arrays = [signal, *guarded]
    return _arrays(Request("wait_until", arrays, modifier, offset=offset, value=value, word=word))


def fence(*arrays: SymmetricArray) -> Any:
    """Makes this PE's earlier writes to each PE arrive before its later ones.

    Inside `jit` it needs at least one symmetric array, which tells it the PE that is calling. It
    returns what it was given: one array, a tuple of several, or `None`.
    """
    return _arrays(Request("fence", arrays))


def quiet(*arrays: SymmetricArray) -> Any:
    """Waits until this PE's earlier writes have arrived. See `fence` for `arrays`."""
    return _arrays(Request("quiet", arrays))


def barrier_all(*arrays: SymmetricArray) -> Any:
    """Waits until all PEs are here and their writes have arrived. See `fence` for `arrays`."""
    return _arrays(Request("barrier_all", arrays))


def _arrays(request: Request) -> Any:
    arrays = request.run()[0]
    return tuple(arrays) if len(arrays) > 1 else next(iter(arrays), None)


def _elements(array: SymmetricArray, value: Any, offset: Integer) -> Any:
    """Checks that `value` has the array's dtype and fits at `offset`.

    Python's numbers are converted to that dtype, but never to a lower kind, as a float to an int.
    """
    dtype = checked(array).dtype
    _ensure_traceable(array)
    if not hasattr(value, "dtype") or getattr(value, "weak_type", False):
        found = value if hasattr(value, "dtype") else np.asarray(value)
        if found.size == 0 or _kind(found.dtype) <= _kind(dtype):
            value = value.astype(dtype) if found is value else np.asarray(value, dtype)
        else:
            value = found
    if value.dtype != dtype:
        raise TypeError(f"the value is {value.dtype}, but the array is {dtype}")
    ensure_fits(array, offset, value.shape)
    return value


def _kind(dtype: np.dtype) -> int:
    kinds = (jnp.bool, jnp.integer, jnp.floating, jnp.complexfloating, np.generic)
    return [jnp.issubdtype(dtype, kind) for kind in kinds].index(True)


def _ensure_traceable(array: SymmetricArray) -> None:
    if private.is_tracing() and jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype:
        raise TypeError(
            f"inside jit, put and get need jax_enable_x64 for an array of {array.dtype}; "
            "signals and atomics do not"
        )
