"""Which mesh axes split each argument of `moe`, and its result.

A spec is held as its *entries*: for each axis of an array, the tuple of mesh axes that split it.
"""

import functools
import math
from collections.abc import Container
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from moeway._formats import FORMATS
from moeway._jax import private
from moeway._jax.compat import partitions
from moeway._quantized import Quantized, blocked_axes
from moeway._warn import warn

Axes = tuple[str, ...]
Entries = list[Axes]
AnyMesh = Mesh | AbstractMesh


def check_expert_axes(axis_name: str | Axes, mesh: AnyMesh) -> Axes:
    """The names in `axis_name`, which must be axes of the mesh that are not yet taken."""
    if not isinstance(mesh, AnyMesh):
        raise TypeError(f"mesh must be a jax.sharding.Mesh, not {type(mesh).__name__}")
    if mesh.empty:
        raise ValueError("moe needs a mesh: pass mesh=, or call it under jax.set_mesh")
    names = _names(axis_name)
    if not names or len(set(names)) < len(names) or not set(names) <= set(mesh.axis_names):
        raise ValueError(f"axis_name must be among the axes {mesh.axis_names}, not {axis_name!r}")
    if set(names) & set(jax.sharding.get_abstract_mesh().manual_axes):
        raise ValueError(f"{axis_name!r} is already manual; inside jax.shard_map, call the verbs")
    if not set(names) <= set(free_axes(mesh)):
        raise ValueError(f"{axis_name!r} splits the batch of a vmap, so it cannot split experts")
    return names


def axes_to_map(mesh: AnyMesh) -> set[str]:
    """The `axis_names` of a `shard_map` that takes every axis that JAX lets it."""
    return set(mesh.axis_names) - set(mesh.manual_axes) - private.vmapped_mesh_axes()[1]


def free_axes(mesh: AnyMesh) -> Axes:
    """The axes that a spec may name: those that no enclosing `shard_map` or `vmap` has taken."""
    free = axes_to_map(mesh) - private.vmapped_mesh_axes()[0]
    return tuple(name for name in mesh.axis_names if name in free)


def shown_in_types(names: Container[str], mesh: AnyMesh) -> Axes:
    """Those of these axes that an array's type shows, in the mesh's order. JAX has a setting that
    leaves out the axes of size one."""
    least = 2 if getattr(jax.config, "jax_remove_size_one_mesh_axis_from_type", False) else 1
    return tuple(name for name in mesh.axis_names if name in names and mesh.shape[name] >= least)


def size_of(names: Axes, mesh: AnyMesh) -> int:
    """The number of parts that these axes split an array into."""
    return math.prod(mesh.shape[name] for name in names)


def entries_of(spec: P, ndim: int = 0) -> Entries:
    """The entries of a spec, for at least `ndim` axes."""
    entries = list(map(_names, partitions(spec)))
    return entries + [()] * (ndim - len(entries))


def names_in(entries: Entries) -> Axes:
    """All the mesh axes that some entries name, in order."""
    return tuple(name for names in entries for name in names)


def _names(entry: Any) -> Axes:
    return () if entry is None else tuple(entry) if isinstance(entry, tuple | list) else (entry,)


def check_spec(name: str, spec: Any, mesh: AnyMesh) -> P:
    """A `PartitionSpec` that names only free axes."""
    if not isinstance(spec, P):
        raise TypeError(f"{name} must be a PartitionSpec, not {type(spec).__name__}")
    if not {*names_in(entries_of(spec)), *spec.reduced, *spec.unreduced} <= set(free_axes(mesh)):
        raise ValueError(f"{name}={spec} names an axis that is not among {free_axes(mesh)}")
    return spec


def split_spec(
    name: str, spec: P | None, num_token_dims: int, expert_axes: Axes, mesh: AnyMesh
) -> tuple[Entries, Entries]:
    """The entries for the axes that count tokens, and for the axes after those. Every expert axis
    splits the tokens, so one that the spec leaves out is added to the first entry."""
    entries = entries_of(P() if spec is None else check_spec(name, spec, mesh), num_token_dims)
    if set(names_in(entries[num_token_dims:])) & set(expert_axes):
        raise ValueError(f"{name}={spec} splits a token's values over an expert axis")
    used = names_in(entries)
    entries[0] += tuple(name for name in expert_axes if name not in used)
    return entries[:num_token_dims], entries[num_token_dims:]


def of_arrays(name: str, value: Any, entries: Entries, mesh: AnyMesh) -> list[Entries]:
    """The entries of each leaf of an array or a `Quantized`, whose values have `entries`."""
    if any(entries[value.ndim :]):
        raise ValueError(f"{name} has shape {value.shape}, too few axes for {P(*entries)}")
    entries = entries[: value.ndim]
    if not isinstance(value, Quantized):
        return [entries]
    of_scales = entries + [()] * (value.ndim - len(entries))
    axes = blocked_axes(value)
    blocked, last = slice(axes.start, axes.stop), axes[-1]
    length, num_parts = FORMATS[value.format].length, size_of(names_in(of_scales[blocked]), mesh)
    if num_parts > 1 and length and (value._span > 1 or value.shape[last] % (num_parts * length)):
        raise ValueError(
            f"{name} has a scale for each {length} values along axis {last}, and {P(*entries)} "
            f"cuts those {value.shape[last]} values into {num_parts} parts, inside a block; "
            "quantise it along another axis, or split another"
        )
    if length is None or value._span > 1:
        of_scales[blocked] = [()]
    return [entries, of_scales, *([] if value.carrier is None else [entries])]


def warn_of_repeated_work(
    x: jax.Array, token_shape: tuple[int, ...], expert_axes: Axes, used: set[str], mesh: AnyMesh
) -> None:
    """Warns if the default `token_spec` gathers tokens that are, or may be, split further.

    `used` are the axes that split the experts' work in another way, as a tensor axis does.
    """
    idle = [name for name in free_axes(mesh) if mesh.shape[name] > 1]
    idle = [name for name in idle if name not in used and name not in expert_axes]
    # While it is traced, an array shows only how the explicit axes split it.
    is_traced = isinstance(x, jax.core.Tracer)
    sharding = jax.typeof(x).sharding if is_traced else x.sharding
    spec = sharding.spec if isinstance(sharding, NamedSharding) else P()
    own = entries_of(spec, len(token_shape))[: len(token_shape)]
    # The idle axes that certainly split the tokens, and the automatic ones that may.
    known = tuple(name for name in names_in(own) if name in idle)
    can_split = is_traced and math.prod(token_shape) > size_of(expert_axes, mesh)
    unknown = tuple(name for name in idle if can_split and name in mesh.auto_axes)
    if known:
        better = [tuple(name for name in names if name not in used) for names in own]
        better[0] += tuple(name for name in expert_axes if name not in names_in(better))
        _warn_once(f"x is split over {known}", _spelled(better), _spelled([expert_axes]))
    elif unknown:
        better = [unknown + expert_axes]
        _warn_once(f"x may be split over {unknown}", _spelled(better), _spelled([expert_axes]))


@functools.cache
def _warn_once(finding: str, better: str, default: str) -> None:
    warn(
        f"{finding}, but moe's default token_spec gathers it there, so every expert group computes "
        f"all the tokens. Pass token_spec={better} to share them out. If every group is meant to "
        f"have them all, token_spec={default} silences this."
    )


def _spelled(entries: Entries) -> str:
    """A spec as a program would write it."""
    while len(entries) > 1 and not entries[-1]:
        entries = entries[:-1]
    words = (repr(names[0] if len(names) == 1 else names or None) for names in entries)
    return f"P({', '.join(words)})".replace("'", '"')
