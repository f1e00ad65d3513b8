"""`grouped_matmul` as Pallas kernels, for GPUs on which XLA has no grouped product.

The grid has room for any group sizes, and each program looks up what it is to do. So the host waits
for no count, and a program that has no rows multiplies nothing.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

from moeway._grouped.blocks import load, store, stored
from moeway._grouped.operands import Operand, common_dtype
from moeway._jax.compat import result_like

#: A *tile* is a run of one group's rows. It is multiplied in blocks of these heights, and takes the
#: first entry that covers its rows. Triton's blocks are powers of two, from 16. The blocks of a
#: tile share one read of the weights.
_HEIGHTS = (16,), (32,), (32, 16), (64,), (128,)
_TILE_ROWS = sum(_HEIGHTS[-1])
#: The most columns of a program's result, and the bytes of a row that one step of its sum takes.
_COLUMNS, _STEP_BYTES = 128, 128
#: The shortest side of a block that Triton multiplies.
_LEAST = 16
#: A GPU's limit on every axis of a grid but the first.
_MAX_GRID = 65_535


def can_multiply(
    rows: Operand, other: Operand, num_groups: int, dtype: np.dtype, precision: Any
) -> bool:
    """Whether the kernels take operands of these shapes and dtypes, at this precision."""
    num_across = pl.cdiv(max(*rows.shape[1:], *other.shape[1:]), _COLUMNS)
    num_programs = (rows.shape[0] // _TILE_ROWS + num_groups + 1) * num_across
    fits = max(num_groups, num_across) <= _MAX_GRID and max(rows.shape[0], num_programs) < 2**30
    is_empty = 0 in (*rows.shape, *other.shape, num_groups)
    is_double = np.float64 in (rows.dtype, other.dtype, dtype)
    # Triton lacks some of the algorithms that XLA has.
    names_algorithm = precision is not None and not isinstance(precision, tuple)
    return fits and not (is_empty or is_double or names_algorithm)


def by_groups(
    begins: jax.Array,
    ends: jax.Array,
    rows: Operand,
    weights: Operand,
    dtype: np.dtype,
    *,
    transposed: bool,
    precision: Any,
    interpret: bool,
) -> jax.Array:
    """Each group's rows times its matrix, or that matrix's transpose; then rows of zeros."""
    (num_rows, depth), width = rows.shape, weights.shape[1 if transposed else 2]
    common = common_dtype(rows, weights)
    columns, step = _block(width, _COLUMNS), _block(depth, _STEP_BYTES // common.itemsize)
    num_across = pl.cdiv(width, columns)

    def kernel(tiles: Any, rows: Any, weights: Any, out: Any) -> None:
        # Programs that run together take all columns of a few tiles, and so share what they read.
        tile = jax.lax.div(pl.program_id(0), np.int32(num_across))
        group, first, end = (tiles[word, tile] for word in range(3))
        outer = (pl.program_id(0) - tile * num_across) * columns + _iota(columns)

        def multiply(heights: Sequence[int]) -> None:
            blocks = [first + sum(heights[:idx]) + _iota(size) for idx, size in enumerate(heights)]

            def add(idx: jax.Array, totals: list[jax.Array]) -> list[jax.Array]:
                inner = idx * step + _iota(step)
                if transposed:
                    matrix = load(weights, outer, width, inner, depth, group).T
                else:
                    matrix = load(weights, inner, depth, outer, width, group)
                return [
                    total + _dot(load(rows, block, end, inner, depth), matrix, common, precision)
                    for block, total in zip(blocks, totals, strict=True)
                ]

            zeros = [jnp.zeros((size, columns), jnp.float32) for size in heights]
            totals = jax.lax.fori_loop(np.int32(0), np.int32(pl.cdiv(depth, step)), add, zeros)
            for block, total in zip(blocks, totals, strict=True):
                store(out, total, block, end, outer, width)

        is_group, fewest = group < len(begins), 1
        for heights in _HEIGHTS:
            fits = (fewest <= end - first) & (end - first <= sum(heights))
            pl.when(is_group & fits)(functools.partial(multiply, heights))
            fewest = sum(heights) + 1

        @pl.when(~is_group & (first < end))
        def _() -> None:
            zeros = jnp.zeros((_TILE_ROWS, columns), jnp.float32)
            store(out, zeros, first + _iota(_TILE_ROWS), end, outer, width)

    tiles = _tiles(begins, ends, num_rows)
    grid = (tiles.shape[1] * num_across,)
    return _call(kernel, grid, (num_rows, width), dtype, interpret)(tiles, rows, weights)


def over_groups(
    begins: jax.Array,
    ends: jax.Array,
    left: Operand,
    right: Operand,
    dtype: np.dtype,
    *,
    precision: Any,
    interpret: bool,
) -> jax.Array:
    """For each group, the transpose of its rows of `left` times its rows of `right`."""
    height, width = left.shape[1], right.shape[1]
    lines, columns = _block(height, _COLUMNS), _block(width, _COLUMNS)
    common = common_dtype(left, right)
    step = _STEP_BYTES // common.itemsize

    def kernel(bounds: Any, left: Any, right: Any, out: Any) -> None:
        group = pl.program_id(2)
        first, end = bounds[0, group], bounds[1, group]
        down = pl.program_id(1) * lines + _iota(lines)
        across = pl.program_id(0) * columns + _iota(columns)

        def add(start: jax.Array, size: int, idx: jax.Array, total: jax.Array) -> jax.Array:
            block = start + idx * size + _iota(size)
            ours = load(left, block, end, down, height)
            return total + _dot(ours.T, load(right, block, end, across, width), common, precision)

        # The group's rows are summed in whole steps, and the remainder in the shortest blocks.
        num_whole = jax.lax.div(end - first, np.int32(step))
        rest = first + num_whole * step
        num_short = jax.lax.div(end - rest + (_LEAST - 1), np.int32(_LEAST))
        total = jnp.zeros((lines, columns), jnp.float32)
        for start, size, count in (first, step, num_whole), (rest, _LEAST, num_short):
            total = jax.lax.fori_loop(
                np.int32(0), count, functools.partial(add, start, size), total
            )
        store(out, total, down, height, across, width, group)

    grid = pl.cdiv(width, columns), pl.cdiv(height, lines), len(begins)
    call = _call(kernel, grid, (len(begins), height, width), dtype, interpret)
    return call(jnp.stack([begins, ends]), left, right)


def _tiles(begins: jax.Array, ends: jax.Array, num_rows: int) -> jax.Array:
    """`[3, tiles]`: the group of each tile, its first row and the end of its rows. The rows after
    the groups count as one more group, and the tiles that are left over are empty."""
    begins, ends = jnp.append(begins, ends[-1]), jnp.append(ends, np.int32(num_rows))
    counts = -((begins - ends) // _TILE_ROWS)
    lasts = jnp.cumsum(counts, dtype=jnp.int32)
    tile = _iota(num_rows // _TILE_ROWS + min(len(begins), num_rows))
    group = (tile[:, None] >= lasts[:-1]).sum(axis=1, dtype=jnp.int32)
    nth = jnp.minimum(tile - (lasts - counts)[group], counts[group])
    first = begins[group] + nth * _TILE_ROWS
    return jnp.stack([group, first, first + jnp.minimum(ends[group] - first, _TILE_ROWS)])


def _call(
    kernel: Callable[..., None],
    grid: tuple[int, ...],
    shape: tuple[int, ...],
    dtype: np.dtype,
    interpret: bool,
) -> Callable[..., jax.Array]:
    def call(table: jax.Array, left: Operand, right: Operand) -> jax.Array:
        return pl.pallas_call(
            kernel,
            result_like(table, shape, dtype),
            grid=grid,
            compiler_params=triton.CompilerParams(num_warps=4),
            interpret=interpret,
            name="moeway_grouped_matmul",
        )(table, stored(left), stored(right))

    return call


def _block(size: int, most: int) -> int:
    return min(max(pl.next_power_of_2(size), _LEAST), most)


def _iota(size: int) -> jax.Array:
    return jnp.arange(size, dtype=jnp.int32)


def _dot(left: jax.Array, right: jax.Array, dtype: np.dtype, precision: Any) -> jax.Array:
    left, right = left.astype(dtype), right.astype(dtype)
    return jnp.dot(left, right, precision=precision, preferred_element_type=jnp.float32)
