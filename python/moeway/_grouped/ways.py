"""The ways to make the product, and which of them each platform takes."""

import math
from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np

from moeway._config import FLOATS, accumulator
from moeway._grouped.operands import (
    NARROW,
    Operand,
    Role,
    block_of,
    bounds,
    common_dtype,
    is_narrow,
    result_shape,
)
from moeway._grouped.tiles import by_tiles
from moeway._jax.compat import usual_promotion
from moeway._jax.custom_call import custom_call
from moeway._quantized import Quantized, values_of

#: Up to this many rows of the buffer for each expert, XLA's loops are several times too slow.
_FEW_ROWS = 32
#: The first JAX whose XLA has a grouped product for GPUs.
GROUPS_ON_GPUS = (0, 10, 2)


def for_cpus(ctx: Any) -> Any:
    """The way for the CPU: moeway's kernel, unless XLA's own operations are the better choice."""
    return _by_tiles_if_large if _needs_plain_xla(ctx) else natively


def for_gpus(ctx: Any) -> Any:
    """The way for a GPU: Triton kernels where XLA has no grouped product and they can stand in."""
    if jax.__version_info__ >= GROUPS_ON_GPUS or _needs_plain_xla(ctx):
        return by_ragged_dot
    # Triton needs NVIDIA's Ampere or later.
    backend = ctx.module_context.backend
    is_cuda = backend is not None and "cuda" in backend.platform_version.lower()
    is_old = is_cuda and any(float(it.compute_capability) < 8 for it in backend.local_devices())
    return by_ragged_dot if is_old else by_kernels


def _needs_plain_xla(ctx: Any) -> bool:
    """Whether the program is exported or XLA must partition it, either of which a kernel
    hinders."""
    module, mesh = ctx.module_context, jax.sharding.get_abstract_mesh()
    # JAX exports a custom call only if its safety check is disabled, and another release of JAX may
    # be unable to read this one's Triton code.
    if module.lowering_parameters.for_export:
        return True
    # XLA cannot partition a kernel, and would gather the experts of all devices.
    spread = math.prod(size for name, size in mesh.shape.items() if name not in mesh.manual_axes)
    return max(spread, getattr(module.axis_context, "num_devices", 1)) > 1


def natively(
    sizes: jax.Array,
    left: Operand,
    right: Operand,
    gives: Role,
    dtype: np.dtype,
    precision: Any = None,
) -> jax.Array:
    """With moeway's kernel for the CPU, which sums in float32 or float64 at any `precision`."""
    scales, attributes = [], {"gives": (get_args(Role).index(gives),)}
    blocks: dict[str, tuple[int, ...]] = {"left_block": (), "right_block": ()}
    for name, x in zip(blocks, (left, right), strict=True):
        if isinstance(x, Quantized):
            blocks[name] = block_of(x)
            scales.append(x.scales)
    result = jax.ShapeDtypeStruct(result_shape(sizes, left, right, gives), _written(dtype))
    arrays = sizes, values_of(left), values_of(right), *scales
    (out,) = custom_call(
        "moeway_grouped_product",
        arrays,
        [result],
        attributes=attributes | blocks,
        shown_as="moeway_grouped_matmul",
    )
    return out.astype(dtype)


def _by_tiles_if_large(
    sizes: jax.Array, left: Operand, right: Operand, gives: Role, dtype: np.dtype, precision: Any
) -> jax.Array:
    """XLA's loop over tiles, where it is fast enough. The kernel still takes products with few
    rows, and those with a narrow operand, the whole of which XLA's loop would widen."""
    if isinstance(left, Quantized) or isinstance(right, Quantized):
        return natively(sizes, left, right, gives, dtype)
    has_few_rows = gives == "out" and left.shape[0] <= _FEW_ROWS * len(sizes)
    if has_few_rows or is_narrow(left) or is_narrow(right) or dtype not in FLOATS:
        return natively(sizes, left, right, gives, dtype)
    return by_tiles(sizes, left, right, gives, dtype)


@usual_promotion()
def by_ragged_dot(
    sizes: jax.Array,
    left: Operand,
    right: Operand,
    gives: Role,
    dtype: np.dtype,
    precision: Any = None,
) -> jax.Array:
    """With XLA's grouped product. Whether it fuses the widening of an operand is up to XLA."""
    begins, ends = bounds(sizes, left.shape[0])
    common = common_dtype(left, right)
    left, right = (
        (x.dequantize() if isinstance(x, Quantized) else x).astype(common) for x in (left, right)
    )
    summed = common if dtype in NARROW else jnp.promote_types(common, dtype)
    options = {"precision": precision, "preferred_element_type": summed}

    # What `ragged_dot` does with the rows after the last group differs between platforms.
    def in_use(x: jax.Array) -> jax.Array:
        return jnp.where(jnp.arange(len(x))[:, None] < ends[-1:].sum(), x, 0)

    if gives == "weights":
        numbers = jax.lax.RaggedDotDimensionNumbers((((0,), (0,)), ((), ())), (0,), ())
        operands = in_use(left), in_use(right), ends - begins
        return jax.lax.ragged_dot_general(*operands, numbers, **options).astype(dtype)
    weights = right if gives == "out" else right.swapaxes(1, 2)
    return in_use(jax.lax.ragged_dot(left, weights, ends - begins, **options)).astype(dtype)


@usual_promotion()
def by_kernels(
    sizes: jax.Array,
    left: Operand,
    right: Operand,
    gives: Role,
    dtype: np.dtype,
    precision: Any = None,
    interpret: bool = False,
) -> jax.Array:
    """With the Pallas kernels, for all that they take."""
    from moeway._grouped import kernels  # Pallas is slow to import.

    if not kernels.can_multiply(left, right, len(sizes), dtype, precision):
        return by_ragged_dot(sizes, left, right, gives, dtype, precision)
    operands = *bounds(sizes, left.shape[0]), left, right, _written(dtype)
    options = {"precision": precision, "interpret": interpret}
    if gives == "weights":
        return kernels.over_groups(*operands, **options).astype(dtype)
    return kernels.by_groups(*operands, transposed=gives == "rows", **options).astype(dtype)


def _written(dtype: np.dtype) -> np.dtype:
    """The dtype that a kernel writes. The gradient of a plain fp8 array is rounded afterwards."""
    return dtype if dtype in FLOATS else accumulator(dtype)
