"""What every back end does around its custom calls."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

from moeway._backends import tables
from moeway._config import Config, Verb
from moeway._jax.compat import all_axes_in_types
from moeway._jax.custom_call import custom_call

Arrays = Sequence[jax.Array]
Types = Sequence[jax.ShapeDtypeStruct]


@dataclasses.dataclass(frozen=True)
class Device:
    """One device's view of a call that spans the whole mesh."""

    #: int32 `[rank, group]`, the first operand of every call.
    place: jax.Array
    #: All mesh axes. An `all_gather` over them is ordered by group, then rank.
    mesh_axes: tuple[str, ...]
    #: The `config` attribute of every call.
    packed_config: np.ndarray

    def call(self, target: str, operands: Arrays, results: Types, **options: Any) -> Arrays:
        """Makes a custom call, with the options of `custom_call`."""
        operands = [self.place, *operands]
        return custom_call(target, operands, results, config=self.packed_config, **options)


def per_device(
    calls: Callable[[Verb, Device, Arrays, Types], Arrays], *, verifies: bool = False
) -> Callable[[Verb, Config, Arrays, Types], Arrays]:
    """Makes a back end from `calls`, the function that emits one device's custom calls.

    `calls` runs with every mesh axis manual, and sees only rows of whole bytes. For a route it
    gives only the arrays of `tables.plan_shapes`, from which the other results are derived here. It
    is asked for the primitive `verify` only if `verifies` is true; otherwise `tables.mark_foreign`
    serves.
    """

    @functools.wraps(calls)
    def implementation(verb: Verb, config: Config, operands: Arrays, results: Types) -> Arrays:
        mesh = jax.sharding.get_abstract_mesh()
        others = [name for name in mesh.axis_names if name not in config.axis_names]
        packed = np.array(config.pack(mesh.size // config.num_ranks), np.int32)
        byte_results = [jax.eval_shape(_unpack, result) for result in results]

        def on_device(*operands: jax.Array) -> Arrays:
            place = place_of(config)
            device = Device(place, (*others, *config.axis_names), packed)
            if verb == "verify" and not verifies:
                return tables.mark_foreign(place[0], *operands)
            if verb == "route":
                shapes = tables.plan_shapes(config, operands[0].shape)
                types = [jax.ShapeDtypeStruct(shape, jnp.int32) for shape in shapes]
                return tables.complete(config, place[0], *calls(verb, device, operands, types))
            got = calls(verb, device, [_unpack(x) for x in operands], byte_results)
            return [_repack(x, result.dtype) for x, result in zip(got, results, strict=True)]

        # Along an axis that is not manual, all devices would run as one and claim the same place.
        if not all_axes_are_manual():
            on_device = jax.shard_map(on_device, in_specs=P(), out_specs=P(), check_vma=False)
        with all_axes_in_types():
            return on_device(*operands)

    return implementation


def all_axes_are_manual() -> bool:
    """Whether `shard_map` has taken every mesh axis. XLA cannot partition a custom call, so along
    any other axis it would gather the operands."""
    mesh = jax.sharding.get_abstract_mesh()
    return len(mesh.manual_axes) == len(mesh.axis_names)


def place_of(config: Config) -> jax.Array:
    """This device's `Device.place`. Every mesh axis must be manual."""
    names = jax.sharding.get_abstract_mesh().axis_names
    others = [name for name in names if name not in config.axis_names]
    return jnp.stack([_position(config.axis_names), _position(others)])


def _position(axis_names: Sequence[str]) -> jax.Array:
    return jax.lax.axis_index(tuple(axis_names)) if axis_names else jnp.int32(0)


def has_whole_bytes(x: jax.Array) -> bool:
    """Whether no two rows of an array share a byte."""
    bits = jax.dtypes.itemsize_bits(x.dtype)
    return bits >= 8 or x.dtype == bool or (bits == 4 and math.prod(x.shape[1:]) % 2 == 0)


def _unpack(x: jax.Array) -> jax.Array:
    """Gives each element a byte of its own, if rows would otherwise share bytes."""
    if has_whole_bytes(x):
        return x
    bits = jax.dtypes.itemsize_bits(x.dtype)
    return jax.lax.bitcast_convert_type(x, jnp.dtype(f"uint{bits}")).astype(jnp.uint8)


def _repack(x: jax.Array, dtype: np.dtype) -> jax.Array:
    if x.dtype == dtype:
        return x
    unsigned = jnp.dtype(f"uint{jax.dtypes.itemsize_bits(dtype)}")
    return jax.lax.bitcast_convert_type(x.astype(unsigned), dtype)
