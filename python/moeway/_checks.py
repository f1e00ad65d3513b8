"""Checks for the mistakes that shapes and options show at trace time.

Each check raises unless its argument is what its docstring describes.
"""

import math
import operator
import typing
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from moeway import _native
from moeway._config import FLOATS, Config
from moeway._routing import Routing


def integer(name: str, value: Any, low: int, high: int) -> int:
    """A static integer from `low` to `high`."""
    try:
        if isinstance(value, bool):
            raise TypeError
        value = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be a static integer, not {value!r}") from None
    if value < low:
        raise ValueError(f"{name} must be at least {low}, not {value}")
    if value > high:
        raise ValueError(f"{name} is {value}, over moeway's limit of {high}")
    return value


def option(name: str, value: Any, literal: Any) -> None:
    """One of the strings of a `Literal` type."""
    choices = typing.get_args(literal)
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {choices}, not {value!r}")


def array(name: str, value: Any) -> jax.Array:
    """A JAX or NumPy array."""
    if not isinstance(value, jax.Array | np.ndarray):
        raise TypeError(f"{name} must be an array, not {type(value).__name__}")
    if isinstance(value, np.ndarray) and value.dtype.kind in "iu":
        dtype = jax.dtypes.canonicalize_dtype(value.dtype)
        if dtype != value.dtype and (value.astype(dtype) != value).any():
            raise ValueError(f"{name} holds values that {dtype} cannot; turn on jax_enable_x64")
    # JAX 0.9.1 fails on asarray under a vmap over an explicit axis that is not the first.
    return value if isinstance(value, jax.core.Tracer) else jnp.asarray(value)


def mesh_axes(axis_name: Any) -> tuple[tuple[str, ...], int]:
    """The names of axes of the enclosing `shard_map`, and the number of ranks along them."""
    names = tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)
    mesh = jax.sharding.get_abstract_mesh()
    if not names or len(set(names)) < len(names):
        raise ValueError(f"axis_name must name one or more distinct axes, not {axis_name!r}")
    for name in names:
        if name not in mesh.manual_axes:
            around = f"it has {mesh.manual_axes}" if mesh.manual_axes else "there is none"
            raise ValueError(f"{name!r} is not an axis of the enclosing jax.shard_map: {around}")
    integer("the number of devices in the mesh", mesh.size, 1, _native.MAX_DEVICES)
    return names, math.prod(mesh.shape[name] for name in names)


def num_experts(value: Any, num_ranks: int) -> int:
    """A number of experts that the ranks can share equally."""
    value = integer("num_experts", value, 1, _native.MAX_EXPERTS)
    if value % num_ranks:
        raise ValueError(
            f"{num_ranks} ranks do not divide num_experts={value}; "
            "pass spares or a placement, which keep every rank busy, "
            f"or pad it to {value + -value % num_ranks} with unused experts"
        )
    return value


def spares(value: Any, table: Any, num_ranks: int) -> int:
    """A number of spare groups, for a route whose placement is `table`."""
    value = integer("spares", value, 0, _native.MAX_EXPERTS // num_ranks)
    if value and table is not None:
        raise ValueError("pass spares or a placement, not both")
    if value:
        integer("with spares, the number of ranks", num_ranks, 1, _native.MAX_LENDING_RANKS)
    return value


def placement(value: Any, num_ranks: int, num_experts: int) -> jax.Array:
    """A table of experts, as int32. Those of a JAX array are checked when the program runs."""
    if isinstance(value, list | tuple):
        if len({np.shape(row) for row in value}) > 1:
            raise ValueError("the rows of placement differ in length; fill them up with -1")
        value = np.asarray(value)
    table = array("placement", value)
    if table.ndim != 2 or len(table) != num_ranks or table.size == 0:
        raise ValueError(
            f"placement has shape {table.shape}, not [{num_ranks} ranks, one or more groups]"
        )
    if not jnp.issubdtype(table.dtype, jnp.integer):
        raise TypeError(f"placement must be integers, not {table.dtype}")
    integer("the size of placement", table.size, 1, _native.MAX_EXPERTS)
    if isinstance(value, np.ndarray):
        for rank, group in np.argwhere((value < -1) | (value >= num_experts))[:1]:
            raise ValueError(
                f"placement[{rank}, {group}] is {value[rank, group]}, but it must be -1 or an "
                f"expert below {num_experts}"
            )
    return as_int32(table)


def as_int32(x: jax.Array) -> jax.Array:
    """Integers as int32. Those out of its range are clamped, so a bad id cannot wrap to a good
    one."""
    if x.dtype.itemsize >= 4 and x.dtype != np.int32:
        limits = np.iinfo(np.int32)
        x = jnp.clip(x, max(limits.min, np.iinfo(x.dtype).min), limits.max)
    return x.astype(jnp.int32)


def routing(value: Any) -> Config:
    """A `Routing` that is back in the kind of `shard_map` that made it."""
    if not isinstance(value, Routing):
        raise TypeError(f"routing must come from moeway.route, not be {type(value).__name__}")
    config = value._config
    _, num_ranks = mesh_axes(config.axis_names)
    if num_ranks != config.num_ranks:
        raise ValueError(f"the routing is for {config.num_ranks} ranks, but there are {num_ranks}")
    if value.source.shape != (config.capacity,):
        raise ValueError(
            f"routing.source has shape {value.source.shape}, not ({config.capacity},): pass a "
            "Routing into shard_map with the spec that it came out with"
        )
    return config


def rows(name: str, value: jax.Array, num_rows: int, meaning: str, num_rows_after: int) -> None:
    """An array with `num_rows` rows, a number that `meaning` names in the error. It must be within
    the limit on a buffer's size, also with the `num_rows_after` rows that it has after the verb."""
    if value.shape[:1] != (num_rows,):
        raise ValueError(f"{name} has shape {value.shape}, but {meaning} is {num_rows}")
    size = max(num_rows, num_rows_after) * math.prod(value.shape[1:]) * value.dtype.itemsize
    integer(f"the size in bytes of the buffer for {name}", size, 0, _native.MAX_BUFFER_BYTES)


def summable(name: str, value: Any) -> None:
    """An array of a dtype that arithmetic is done in."""
    if value.dtype not in FLOATS:
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, not {value.dtype}")


def per_slot(name: str, value: Any, shape: tuple[int, ...]) -> jax.Array:
    """One real number for each slot."""
    value = array(name, value)
    if value.shape != shape:
        raise ValueError(f"{name} has shape {value.shape}, but expert_ids had {shape}")
    if not any(jnp.issubdtype(value.dtype, kind) for kind in (jnp.floating, jnp.integer, bool)):
        raise TypeError(f"{name} must be real numbers, not {value.dtype}")
    return value
