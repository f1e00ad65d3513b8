"""Runs an operation: at once on the host, or as a primitive while JAX traces."""

import dataclasses
import math
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from moeway import _native
from moeway._jax import effects, private
from moeway.shmem import _gpu, _session
from moeway.shmem._array import SymmetricArray, checked, words

Integer = int | np.integer | jax.Array

# A name's position is its code in the packed request.
OPERATIONS = ("put", "get", "put_signal", "atomic", "wait_until", "fence", "quiet", "barrier_all")
UPDATES = ("fetch", "set", "add", "and", "or", "xor", "compare_swap")
COMPARISONS = ("==", "!=", ">", ">=", "<", "<=")
_VERSION = 1
_NOTHING = np.empty(0, np.uint8)
_INT64 = np.dtype(np.int64)


@dataclasses.dataclass
class Request:
    """One operation with its arguments. Those that the operation does not use stay 0."""

    operation: str
    #: The array that it acts on, the signal if it has one, and those that it is ordered with.
    arrays: Sequence[SymmetricArray]
    #: The position of its update in `UPDATES`, or of its comparison in `COMPARISONS`.
    modifier: int = 0
    pe: Integer = 0
    offset: Integer = 0
    value: Integer = 0
    expected: Integer = 0
    signal_offset: Integer = 0
    #: The dtype that `value` and `expected` must fit.
    word: np.dtype = _INT64
    input: Any = dataclasses.field(default_factory=lambda: _NOTHING)
    #: The shape and dtype of what it reads.
    output: tuple[tuple[int, ...], np.dtype] = ((0,), _NOTHING.dtype)

    def run(self) -> tuple[list[SymmetricArray], Any]:
        """Runs or traces the operation. Returns its symmetric arrays, and what it read."""
        packed = (_VERSION, OPERATIONS.index(self.operation), self.modifier)
        numbers = [
            _number("pe", self.pe, _INT64),
            _number("offset", self.offset, _INT64),
            _number("value", self.value, self.word),
            _number("expected", self.expected, self.word),
            _number("signal_offset", self.signal_offset, _INT64),
        ]
        run = self._trace if private.is_tracing() else self._run_on_host
        return run(packed, numbers)

    def _run_on_host(self, packed: Sequence[int], numbers: list) -> tuple[list, np.ndarray]:
        effects.finish()
        handles = [words(array) for array in self.arrays]
        pe = _native.ShmemPe.owner_of(handles[0]) if handles else _session.current()
        output = np.empty(*self.output)
        pe.run(packed, numbers, handles, _as_bytes(self.input), _as_bytes(output))
        return list(self.arrays), output

    def _trace(self, packed: Sequence[int], numbers: list) -> tuple[list, jax.Array]:
        if not self.arrays:
            raise TypeError(f"inside jit, shmem.{self.operation} needs the arrays that it orders")
        shape, dtype = self.output
        handles = jnp.stack([checked(array).handle for array in self.arrays])
        handles, output = _call(
            [_table(numbers), handles, jnp.asarray(self.input)],
            [
                jax.ShapeDtypeStruct(handles.shape, handles.dtype),
                jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(dtype)),
            ],
            request=packed,
        )
        pairs = zip(self.arrays, handles, strict=True)
        return [dataclasses.replace(array, handle=handle) for array, handle in pairs], output


def as_integer(name: str, value: Any, dtype: np.dtype = _INT64) -> int:
    """Checks that `value` is an integer that fits `dtype`. It must not be traced."""
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None
    lowest = -(1 << 63) if dtype.kind == "i" else 0
    if not lowest <= number < lowest + (1 << 64):
        raise ValueError(f"{name} is {number}, which does not fit in {dtype}")
    return number


def ensure_fits(array: SymmetricArray, offset: Integer, shape: Sequence[int]) -> None:
    """Checks that `shape` elements fit at `offset`. A traced offset is checked only at run time."""
    size, is_known = math.prod(shape), not isinstance(offset, jax.core.Tracer)
    first = as_integer("offset", offset) if is_known else 0
    if not 0 <= first <= checked(array).size - size:
        where = f" at offset {first}" if is_known else ""
        raise ValueError(f"{size} elements{where} do not fit in an array of {array.size}")


def _number(name: str, value: Any, dtype: np.dtype) -> Any:
    """Returns an integer as 64 unsigned bits, or a traced integer as it is."""
    if not isinstance(value, jax.core.Tracer):
        return as_integer(name, value, dtype) % (1 << 64)
    if value.shape or not jnp.issubdtype(value.dtype, jnp.integer):
        raise TypeError(f"{name} must be an integer, not {value.dtype}{list(value.shape)}")
    return value


def _table(numbers: Sequence[Any]) -> jax.Array:
    """Each number as two uint32, the low one first, since JAX may have no wider integer."""
    known = np.array([number if isinstance(number, int) else 0 for number in numbers], np.uint64)
    table = jnp.asarray(known.view(np.uint32).reshape(-1, 2))
    for idx, number in enumerate(numbers):
        if not isinstance(number, int):
            table = jax.lax.dynamic_update_slice(table, _halves(number)[None], (idx, 0))
    return table


def _halves(number: jax.Array) -> jax.Array:
    if number.dtype.itemsize == 8:
        return jax.lax.bitcast_convert_type(number, jnp.uint32)
    sign = jnp.where(number < 0, np.uint32(0xFFFF_FFFF), np.uint32(0))
    return jnp.stack([number.astype(jnp.int32).astype(jnp.uint32), sign])


def _as_bytes(array: Any) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _target(platform: str | None) -> str:
    """The custom call that serves a platform."""
    if on_gpu := _gpu.target(platform, "shmem"):
        return on_gpu
    if platform == "cpu":
        return "moeway_shmem"
    raise NotImplementedError("moeway.shmem has no operations inside jit on this platform")


#: Takes the numbers, the handles and the input, and gives the handles and the output.
_call = effects.Call(
    "moeway_shmem",
    _target,
    "no derivative passes through symmetric memory: put jax.lax.stop_gradient(value), "
    "or give the exchange a jax.custom_vjp",
)
