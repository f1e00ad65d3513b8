"""The product on the CPU as a loop of XLA's own products, over tiles of each group's rows."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from moeway._config import accumulator
from moeway._grouped.operands import Role, bounds, common_dtype, result_shape
from moeway._jax.compat import usual_promotion

#: The rows of one product. With one row, XLA would emit a loop many times slower.
_LARGE_TILE, _SMALL_TILE = 128, 8


@usual_promotion()
def by_tiles(
    sizes: jax.Array, left: jax.Array, right: jax.Array, gives: Role, dtype: np.dtype
) -> jax.Array:
    """The product for operands and a result that are floats of 16 bits or more. The loop visits
    only the groups that have rows."""
    shape = result_shape(sizes, left, right, gives)
    out = jnp.zeros_like(left, dtype, shape)
    if left.size == 0 or right.size == 0 or sizes.size == 0:
        return out
    wide = np.promote_types(accumulator(common_dtype(left, right)), accumulator(dtype))
    begins, ends = bounds(sizes, len(left))
    busy = jnp.argsort(begins == ends, stable=True)
    read_left, read_right = _reader(left, wide), _reader(right, wide)

    def visit_group(nth: jax.Array, out: jax.Array) -> jax.Array:
        group = busy[nth]
        tiles = functools.partial(_for_tiles, begins[group], ends[group], len(left))
        if gives == "weights":

            def add(total: jax.Array, at: jax.Array, mask: jax.Array) -> jax.Array:
                a, b = (jnp.where(mask, read(at, len(mask)), 0) for read in (read_left, read_right))
                return total + jnp.dot(a.T, b, precision="highest")

            total = tiles(add, jnp.zeros_like(out, wide, shape[1:]))
            return out.at[group].set(_as_bits(total.astype(dtype)))
        matrix = read_right(group, 1)[0]

        def write(out: jax.Array, at: jax.Array, mask: jax.Array) -> jax.Array:
            tile = jnp.dot(
                read_left(at, len(mask)),
                matrix if gives == "out" else matrix.T,
                precision="highest",
            )
            before = jax.lax.dynamic_slice_in_dim(out, at, len(mask))
            tile = jnp.where(mask, _as_bits(tile.astype(dtype)), before)
            return jax.lax.dynamic_update_slice_in_dim(out, tile, at, 0)

        return tiles(write, out)

    out = jax.lax.fori_loop(0, (begins < ends).sum(), visit_group, _as_bits(out))
    return jax.lax.bitcast_convert_type(out, dtype)


def _as_bits(x: jax.Array) -> jax.Array:
    """16-bit floats as integers, and any other array as it is. XLA would widen the whole of a
    16-bit float array around a loop, but it leaves integers alone."""
    return jax.lax.bitcast_convert_type(x, jnp.uint16) if x.dtype.itemsize == 2 else x


def _reader(x: jax.Array, wide: np.dtype) -> Callable[[jax.Array, int], jax.Array]:
    """A function that takes a slice of `x` from within a loop, and widens it."""

    def read(at: jax.Array, size: int) -> jax.Array:
        # Without the barrier, XLA would copy the whole of `x` to integers before the loop.
        stored, at = jax.lax.optimization_barrier((x, at))
        part = jax.lax.dynamic_slice_in_dim(_as_bits(stored), at, size)
        return jax.lax.bitcast_convert_type(part, x.dtype).astype(wide)

    return read


def _for_tiles(
    begin: jax.Array,
    end: jax.Array,
    num_rows: int,
    step: Callable[[jax.Array, jax.Array, jax.Array], jax.Array],
    value: jax.Array,
) -> jax.Array:
    """Folds `step(value, first row, mask of the group's rows)` over tiles that cover a group."""

    def cover(state: tuple[Any, Any], size: int, least: int) -> tuple[Any, Any]:
        def visit(state: tuple[Any, Any]) -> tuple[Any, Any]:
            row, value = state
            at = jnp.minimum(row, num_rows - size)
            rows = at + jnp.arange(size, dtype=jnp.int32)[:, None]
            return row + size, step(value, at, (row <= rows) & (rows < end))

        return jax.lax.while_loop(lambda state: end - state[0] >= least, visit, state)

    state, small = (begin, value), min(_SMALL_TILE, num_rows)
    # Each product reads the whole matrix, so small tiles are only for a short remainder.
    if num_rows > 2 * small:
        state = cover(state, min(_LARGE_TILE, num_rows), 2 * small + 1)
    return cover(state, small, 1)[1]
