"""`grouped_matmul`: `ragged_dot` for the rows of a dispatch, with no wasted work.

The product and its two gradients are the partial derivatives of one trilinear form,

    sum over rows r of  rows[r] @ weights[group of r] @ out[r],

so one primitive, which takes any two of the arrays and gives the third, is closed under
differentiation.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from moeway import _checks
from moeway._config import accumulator
from moeway._jax.compat import like, unify, usual_promotion
from moeway._jax.custom_call import custom_call

Role = Literal["rows", "weights", "out"]

#: The two arrays that give each of the three.
_TAKES: dict[Role, tuple[Role, Role]] = {
    "out": ("rows", "weights"),
    "rows": ("out", "weights"),
    "weights": ("rows", "out"),
}
#: Up to this many rows of the buffer for each expert, a kernel of moeway's beats XLA's loops.
_FEW_ROWS = 32
#: The rows of one product on the CPU. With one row, XLA would emit a loop many times slower.
_LARGE_TILE, _SMALL_TILE = 128, 8
#: The first JAX whose XLA has a grouped product for GPUs.
_GROUPS_ON_GPUS = (0, 10, 2)


def grouped_matmul(rows: jax.Array, weights: jax.Array, group_sizes: jax.Array) -> jax.Array:
    """Multiplies each expert's rows by that expert's matrix.

    On the CPU, and on a GPU before JAX 0.10.2, `jax.lax.ragged_dot` multiplies every row of the
    buffer by every expert; this visits only the rows in use, and only experts that have some.
    Elsewhere it is `ragged_dot`.

        rows = moeway.grouped_matmul(rows, w_experts, routing.group_sizes)

    Args:
        rows: `[capacity, inputs]`, grouped by expert. The groups need no alignment.
        weights: `[experts, inputs, outputs]`.
        group_sizes: `[experts]` integers. Groups are cut off at the end of `rows`.

    Returns:
        `[capacity, outputs]` in the promoted dtype, with zeros after the last group.
    """
    rows, weights = _checks.array("rows", rows), _checks.array("weights", weights)
    if isinstance(group_sizes, np.ndarray) and group_sizes.dtype in (np.int64, np.uint64):
        # JAX would keep only the low 32 bits.
        group_sizes = group_sizes.clip(0, np.iinfo(np.int32).max)
    sizes = _checks.array("group_sizes", group_sizes)
    _checks.summable("rows", rows)
    _checks.summable("weights", weights)
    if not jnp.issubdtype(sizes.dtype, jnp.integer):
        raise TypeError(f"group_sizes must be integers, not {sizes.dtype}")
    if rows.ndim != 2 or sizes.ndim != 1 or weights.shape[:-1] != (*sizes.shape, rows.shape[1]):
        raise ValueError(
            "grouped_matmul takes [capacity, inputs], [experts, inputs, outputs] and [experts], "
            f"not {rows.shape}, {weights.shape} and {sizes.shape}"
        )
    sizes = jnp.clip(sizes, 0, min(len(rows), jnp.iinfo(sizes.dtype).max)).astype(jnp.int32)
    operands = unify([sizes, rows, weights], ())
    with jax.named_scope("moeway.grouped_matmul"):
        return grouped_p.bind(*operands, gives="out", dtype=_promote(rows, weights))


@usual_promotion()
def _promote(left: jax.Array, right: jax.Array) -> np.dtype:
    return jnp.promote_types(left.dtype, right.dtype)


def _type(sizes: Any, left: Any, right: Any, *, gives: Role, dtype: np.dtype) -> Any:
    if gives == "weights":
        return like(left, (*sizes.shape, left.shape[1], right.shape[1]), dtype)
    return like(left, (left.shape[0], right.shape[2 if gives == "out" else 1]), dtype)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
    (sizes, left, right), (_, d_left, d_right) = primals, tangents
    bind = functools.partial(grouped_p.bind, sizes, **params)
    pairs = (d_left, right), (left, d_right)
    terms = [bind(*pair) for pair in pairs if not any(isinstance(x, ad.Zero) for x in pair)]
    result = bind(left, right)
    zero = ad.Zero(jax.typeof(result).to_tangent_aval())
    return result, functools.reduce(jnp.add, terms) if terms else zero


def _transpose(
    cotangent: Any, sizes: Any, *operands: Any, gives: Role, dtype: np.dtype
) -> list[Any]:
    arrays = dict(zip((*_TAKES[gives], gives), (*operands, cotangent), strict=True))

    def gradient(role: Role) -> Any:
        if isinstance(cotangent, ad.Zero) or not ad.is_undefined_primal(arrays[role]):
            return None
        others = (arrays[other] for other in _TAKES[role])
        return grouped_p.bind(sizes, *others, gives=role, dtype=arrays[role].aval.dtype)

    return [None, *map(gradient, _TAKES[gives])]


def _batch(operands: Sequence[Any], dims: Sequence[int | None], **params: Any) -> tuple[Any, int]:
    def bind(changed: dict[int, Any]) -> Any:
        return grouped_p.bind(*(changed.get(i, x) for i, x in enumerate(operands)), **params)

    batched = {idx: dim for idx, dim in enumerate(dims) if dim is not None}
    return jax.lax.map(bind, {i: jnp.moveaxis(operands[i], d, 0) for i, d in batched.items()}), 0


def _bounds(sizes: jax.Array, num_rows: int) -> tuple[jax.Array, jax.Array]:
    # A plain running sum could wrap around. Two numbers of rows always fit in uint32.
    sizes = jnp.clip(sizes, 0, num_rows).astype(jnp.uint32)
    ends = jax.lax.associative_scan(lambda a, b: jnp.minimum(a + b, num_rows), sizes)
    ends = ends.astype(jnp.int32)
    return ends - jnp.diff(ends, prepend=0), ends


@usual_promotion()
def _by_ragged_dot(
    sizes: jax.Array, left: jax.Array, right: jax.Array, gives: Role, dtype: np.dtype
) -> jax.Array:
    begins, ends = _bounds(sizes, len(left))
    left, right = (x.astype(_promote(left, right)) for x in (left, right))

    # What `ragged_dot` does with the rows after the last group differs between platforms.
    def in_use(x: jax.Array) -> jax.Array:
        return jnp.where(jnp.arange(len(x))[:, None] < ends[-1:].sum(), x, 0)

    if gives == "weights":
        numbers = jax.lax.RaggedDotDimensionNumbers((((0,), (0,)), ((), ())), (0,), ())
        out = jax.lax.ragged_dot_general(in_use(left), in_use(right), ends - begins, numbers)
        return out.astype(dtype)
    weights = right if gives == "out" else right.swapaxes(1, 2)
    return in_use(jax.lax.ragged_dot(left, weights, ends - begins)).astype(dtype)


def _lower_for_gpus(ctx: Any, *operands: Any, **params: Any) -> Any:
    product = _by_kernels if _needs_kernels(ctx) else _by_ragged_dot
    return mlir.lower_fun(product, multiple_results=False)(ctx, *operands, **params)


def _needs_kernels(ctx: Any) -> bool:
    """Whether XLA has no grouped product, and a Triton kernel can take its place."""
    module, mesh = ctx.module_context, jax.sharding.get_abstract_mesh()
    # An exported program outlives this JAX, whose form of a kernel no other need read.
    if jax.__version_info__ >= _GROUPS_ON_GPUS or module.lowering_parameters.for_export:
        return False
    # XLA cannot partition a kernel, and would gather the experts of all devices.
    spread = math.prod(size for name, size in mesh.shape.items() if name not in mesh.manual_axes)
    if max(spread, getattr(module.axis_context, "num_devices", 1)) > 1:
        return False
    # Triton needs NVIDIA's Ampere or later.
    backend = module.backend
    if backend is not None and "cuda" in backend.platform_version.lower():
        return all(float(it.compute_capability) >= 8 for it in backend.local_devices())
    return True


@usual_promotion()
def _by_kernels(
    sizes: jax.Array,
    left: jax.Array,
    right: jax.Array,
    gives: Role,
    dtype: np.dtype,
    interpret: bool = False,
) -> jax.Array:
    from moeway import _grouped_kernels as kernels  # Pallas is slow to import.

    if not kernels.can_multiply(left, right, len(sizes)):
        return _by_ragged_dot(sizes, left, right, gives, dtype)
    operands = *_bounds(sizes, len(left)), left, right, dtype
    if gives == "weights":
        return kernels.over_groups(*operands, interpret=interpret)
    return kernels.by_groups(*operands, transposed=gives == "rows", interpret=interpret)


@usual_promotion()
def _on_cpu(
    sizes: jax.Array, left: jax.Array, right: jax.Array, gives: Role, dtype: np.dtype
) -> jax.Array:
    wide = accumulator(right.dtype)
    few_rows = len(left) <= _FEW_ROWS * len(sizes)
    if gives == "out" and few_rows and wide == accumulator(dtype):
        result = jax.ShapeDtypeStruct((len(left), right.shape[2]), wide)
        operands = sizes, left.astype(wide), right
        return custom_call("moeway_grouped_matmul", operands, [result])[0].astype(dtype)
    return _by_tiles(sizes, left, right, gives, dtype)


def _by_tiles(
    sizes: jax.Array, left: jax.Array, right: jax.Array, gives: Role, dtype: np.dtype
) -> jax.Array:
    shape = _type(*map(jax.typeof, (sizes, left, right)), gives=gives, dtype=dtype).shape
    out = jnp.zeros_like(left, dtype, shape)
    if left.size == 0 or right.size == 0 or sizes.size == 0:
        return out
    wide = accumulator(_promote(left, right))
    begins, ends = _bounds(sizes, len(left))
    busy = jnp.argsort(begins == ends, stable=True)
    read_left, read_right = _reader(left, wide), _reader(right, wide)

    def visit_group(nth: jax.Array, out: jax.Array) -> jax.Array:
        group = busy[nth]
        tiles = functools.partial(_for_tiles, begins[group], ends[group], len(left))
        if gives == "weights":

            def add(total: jax.Array, at: jax.Array, mine: jax.Array) -> jax.Array:
                a, b = (jnp.where(mine, read(at, len(mine)), 0) for read in (read_left, read_right))
                return total + a.T @ b

            total = tiles(add, jnp.zeros_like(out, wide, shape[1:]))
            return out.at[group].set(_for_loop(total.astype(dtype)))
        matrix = read_right(group, 1)[0]

        def write(out: jax.Array, at: jax.Array, mine: jax.Array) -> jax.Array:
            tile = read_left(at, len(mine)) @ (matrix if gives == "out" else matrix.T)
            before = jax.lax.dynamic_slice_in_dim(out, at, len(mine))
            tile = jnp.where(mine, _for_loop(tile.astype(dtype)), before)
            return jax.lax.dynamic_update_slice_in_dim(out, tile, at, 0)

        return tiles(write, out)

    out = jax.lax.fori_loop(0, (begins < ends).sum(), visit_group, _for_loop(out))
    return jax.lax.bitcast_convert_type(out, dtype)


def _for_loop(x: jax.Array) -> jax.Array:
    """XLA would widen the whole of a 16-bit float array around a loop, but leaves integers be."""
    return jax.lax.bitcast_convert_type(x, jnp.uint16) if x.dtype.itemsize == 2 else x


def _reader(x: jax.Array, wide: np.dtype) -> Callable[[jax.Array, int], jax.Array]:
    """A function that takes a slice of `x` from within a loop, and widens it."""

    def read(at: jax.Array, size: int) -> jax.Array:
        # Without the barrier, XLA would copy the whole of `x` to integers before the loop.
        stored, at = jax.lax.optimization_barrier((x, at))
        part = jax.lax.dynamic_slice_in_dim(_for_loop(stored), at, size)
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


grouped_p = Primitive("moeway_grouped_matmul")
grouped_p.def_impl(jax.jit(grouped_p.bind, static_argnames=("gives", "dtype")))
grouped_p.def_abstract_eval(_type)
ad.primitive_jvps[grouped_p] = _jvp
ad.primitive_transposes[grouped_p] = _transpose
batching.primitive_batchers[grouped_p] = _batch
mlir.register_lowering(grouped_p, mlir.lower_fun(_by_ragged_dot, multiple_results=False))
mlir.register_lowering(grouped_p, mlir.lower_fun(_on_cpu, multiple_results=False), platform="cpu")
mlir.register_lowering(grouped_p, _lower_for_gpus, platform="gpu")
