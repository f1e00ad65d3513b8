"""Atomic operations on a word, the element at `offset` of PE `pe`'s `int64` or `uint64` array.

    counter, ticket = shmem.atomic_fetch_add(counter, 1, pe=0)

Inside `jit` without `jax_enable_x64`, a word that is read comes back as 32 bits, and it is an error
if it does not fit.
"""

from typing import Any

import numpy as np

from moeway.shmem._array import SymmetricArray, checked
from moeway.shmem._request import UPDATES, Integer, Request, ensure_fits

Fetched = tuple[SymmetricArray, Any]


def atomic_fetch(array: SymmetricArray, pe: Integer, *, offset: Integer = 0) -> Fetched:
    """Reads the word at `offset` on PE `pe`. Returns `array` and the word."""
    return _fetch(_request("fetch", array, 0, pe, offset))


def atomic_set(
    array: SymmetricArray, value: Integer, pe: Integer, *, offset: Integer = 0
) -> SymmetricArray:
    """Writes the word at `offset` on PE `pe`, and returns `array`. Like `put`, it does not wait."""
    return _request("set", array, value, pe, offset).run()[0][0]


def atomic_add(
    array: SymmetricArray, value: Integer, pe: Integer, *, offset: Integer = 0
) -> SymmetricArray:
    """Adds to the word, which wraps around, and returns `array`. Like `put`, it does not wait."""
    return _request("add", array, value, pe, offset).run()[0][0]


def atomic_swap(
    array: SymmetricArray, value: Integer, pe: Integer, *, offset: Integer = 0
) -> Fetched:
    """Writes the word at `offset` on PE `pe`. Returns `array` and the old word."""
    return _fetch(_request("set", array, value, pe, offset))


def atomic_compare_swap(
    array: SymmetricArray, expected: Integer, value: Integer, pe: Integer, *, offset: Integer = 0
) -> Fetched:
    """Writes the word only if it holds `expected`. Returns `array` and the old word."""
    request = _request("compare_swap", array, value, pe, offset)
    request.expected = expected
    return _fetch(request)


def atomic_fetch_add(
    array: SymmetricArray, value: Integer, pe: Integer, *, offset: Integer = 0
) -> Fetched:
    """Adds to the word, which wraps around. Returns `array` and the old word."""
    return _fetch(_request("add", array, value, pe, offset))


def atomic_fetch_and(
    array: SymmetricArray, value: Integer, pe: Integer, *, offset: Integer = 0
) -> Fetched:
    """Replaces the word with `word & value`. Returns `array` and the old word."""
    return _fetch(_request("and", array, value, pe, offset))


def atomic_fetch_or(
    array: SymmetricArray, value: Integer, pe: Integer, *, offset: Integer = 0
) -> Fetched:
    """Replaces the word with `word | value`. Returns `array` and the old word."""
    return _fetch(_request("or", array, value, pe, offset))


def atomic_fetch_xor(
    array: SymmetricArray, value: Integer, pe: Integer, *, offset: Integer = 0
) -> Fetched:
    """Replaces the word with `word ^ value`. Returns `array` and the old word."""
    return _fetch(_request("xor", array, value, pe, offset))


def word_dtype(array: SymmetricArray, offset: Integer) -> np.dtype:
    """Checks that the array has a 64-bit word at `offset`, and returns its dtype."""
    if checked(array).dtype not in (np.int64, np.uint64):
        raise TypeError(f"signals and atomics need an array of int64 or uint64, not {array.dtype}")
    ensure_fits(array, offset, ())
    return array.dtype


def _request(
    update: str, array: SymmetricArray, value: Integer, pe: Integer, offset: Integer
) -> Request:
    word = word_dtype(array, offset)
    return Request("atomic", [array], UPDATES.index(update), pe, offset, value, word=word)


def _fetch(request: Request) -> Fetched:
    request.output = ((), request.word)
    (array,), old = request.run()
    return array, old[()]
