"""Allocating symmetric arrays, and reaching them by address."""

import math
import operator
from collections.abc import Sequence

import jax
import numpy as np
from numpy.typing import DTypeLike

from moeway import _native
from moeway._jax import effects, private
from moeway.shmem import _session
from moeway.shmem._array import SymmetricArray, as_shape, words
from moeway.shmem._request import as_integer


def malloc(
    shape: int | Sequence[int], dtype: DTypeLike = np.uint8, *, alignment: int = 128
) -> SymmetricArray:
    """Allocates an array of zeros on every PE. All must call it, with the same arguments.

    `malloc(64)` is 64 bytes. Signals and atomics need `int64` or `uint64`, whether or not
    `jax_enable_x64` is on. A full heap raises `MemoryError`, with the size that it would need.
    """
    _ensure_on_host("malloc")
    shape, dtype = as_shape(shape), np.dtype(dtype)
    is_number = jax.dtypes.issubdtype(dtype, np.number) or dtype.kind == "b"
    if not is_number or not dtype.isnative or jax.dtypes.itemsize_bits(dtype) % 8:
        raise TypeError(f"the elements must be numbers of whole bytes, not {dtype}")
    num_bytes = math.prod(shape) * dtype.itemsize
    if num_bytes >= 1 << 63 or not 0 < operator.index(alignment) < 1 << 63:
        raise ValueError(f"cannot allocate {num_bytes} bytes with an alignment of {alignment}")
    effects.finish()
    element, label = (dtype.itemsize, dtype.kind == "i"), f"{dtype}{list(shape)}"
    handle = _session.current().malloc(num_bytes, element, alignment, label)
    return SymmetricArray(np.array(handle, np.uint32), shape, dtype)


def free(array: SymmetricArray) -> None:
    """Frees an array on every PE. All must call it, with the same array."""
    _ensure_on_host("free")
    effects.finish()
    handle = words(array)
    _native.ShmemPe.owner_of(handle).free(handle)


def ptr(array: SymmetricArray, pe: int | None = None) -> int:
    """The address at which this PE can reach the copy of PE `pe`, by default its own copy.

    It is 0 if that PE is on another host.
    """
    return _locate(array, pe)[1]


def view(array: SymmetricArray, pe: int | None = None) -> np.ndarray:
    """A NumPy array that shares the memory of the copy of PE `pe`, by default this PE's own.

    That PE must be on this host. Use a barrier or a signal to order your reads and writes with
    those of other PEs. After `free`, the view shows whatever is allocated there next.
    """
    owner, address, is_on_host = _locate(array, pe)
    if not is_on_host:
        raise ValueError("that array is not in this host's memory; use shmem.get and shmem.put")
    return np.asarray(_Bytes(owner, address, array.nbytes)).view(array.dtype).reshape(array.shape)


class _Bytes:
    """Keeps the memory mapped as long as NumPy refers to it."""

    def __init__(self, owner: _native.ShmemPe, address: int, num_bytes: int) -> None:
        self._owner = owner
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (num_bytes,),
            "data": (address, False),
        }


def _locate(array: SymmetricArray, pe: int | None) -> tuple[_native.ShmemPe, int, bool]:
    _ensure_on_host("ptr or shmem.view")
    effects.finish()
    handle = words(array)
    owner = _native.ShmemPe.owner_of(handle)
    return owner, *owner.address(handle, owner.my_pe if pe is None else as_integer("pe", pe))


def _ensure_on_host(name: str) -> None:
    if private.is_tracing():
        raise TypeError(f"shmem.{name} would run only once, as JAX traces; call it outside jit")
