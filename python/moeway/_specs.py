"""How `moe` splits its arguments over the mesh."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

Axes = tuple[str, ...]


def check_expert_axes(axis_name: str | Axes, mesh: Mesh | AbstractMesh) -> Axes:
    """The names in `axis_name`, which must be axes of the mesh that are not yet manual."""
    if not isinstance(mesh, Mesh | AbstractMesh):
        raise TypeError(f"mesh must be a jax.sharding.Mesh, not {type(mesh).__name__}")
    if mesh.empty:
        raise ValueError("moe needs a mesh: pass mesh=, or call it under jax.set_mesh")
    names = _names(axis_name)
    if not names or len(set(names)) < len(names) or not set(names) <= set(mesh.axis_names):
        raise ValueError(f"axis_name must be among the axes {mesh.axis_names}, not {axis_name!r}")
    if set(names) & set(jax.sharding.get_abstract_mesh().manual_axes):
        raise ValueError(f"{axis_name!r} is already manual; inside jax.shard_map, call the verbs")
    return names


def split_spec(
    spec: P | None, num_token_dims: int, expert_axes: Axes, mesh: Mesh | AbstractMesh
) -> tuple[list[Axes], list[Axes]]:
    """The mesh axes that split each axis of the tokens, and each of the axes after those."""
    if not isinstance(spec, P | None):
        raise TypeError(f"token_spec must be a PartitionSpec, not {type(spec).__name__}")
    entries = entries_of(spec or P())
    used = {name for names in entries for name in names}
    if not used <= set(mesh.axis_names):
        raise ValueError(f"token_spec={spec} names an axis that is not among {mesh.axis_names}")
    entries += [()] * (num_token_dims - len(entries))
    if any(set(names) & set(expert_axes) for names in entries[num_token_dims:]):
        raise ValueError(f"token_spec={spec} splits a token's values over an expert axis")
    entries[0] += tuple(name for name in expert_axes if name not in used)
    return entries[:num_token_dims], entries[num_token_dims:]


def each_spec(specs: Any, params: Any) -> Any:
    """A spec for each parameter, from specs that may each stand for a whole subtree."""

    def spread(spec: Any, subtree: Any) -> Any:
        if not isinstance(spec, P):
            raise TypeError(f"param_specs must hold PartitionSpecs, not {type(spec).__name__}")
        return jax.tree.map(lambda _: spec, subtree)

    return jax.tree.map(spread, specs, params)


def count_experts(params: Any, specs: Any, expert_axes: Axes) -> dict[str, int]:
    """The lengths of the first axes that the expert axes split, by the parameters' names."""
    found = {}
    for (path, leaf), spec in zip(
        jax.tree.leaves_with_path(params), jax.tree.leaves(specs), strict=True
    ):
        name, first = f"expert_params{jax.tree_util.keystr(path)}", (*entries_of(spec), ())[0]
        if set(first) != set(expert_axes):
            continue
        if first != expert_axes:
            raise ValueError(f"{name} is split over {first}, but axis_name is {expert_axes}")
        if not jnp.shape(leaf):
            raise ValueError(f"{name} has no axis of experts; give it P() in param_specs")
        found[name] = jnp.shape(leaf)[0]
    return found


def _names(entry: Any) -> Axes:
    return () if entry is None else tuple(entry) if isinstance(entry, tuple | list) else (entry,)


def entries_of(spec: P) -> list[Axes]:
    """The mesh axes that split each axis of an array."""
    return [_names(spec[idx]) for idx in range(len(spec))]


def reshard(x: jax.Array, entries: list[Axes], mesh: Mesh | AbstractMesh) -> jax.Array:
    """Gives `x` its sharding along the explicit axes. XLA sees to the automatic ones."""
    if not mesh.explicit_axes:
        return x
    spec = P(*(tuple(name for name in names if name in mesh.explicit_axes) for names in entries))
    return jax.sharding.reshard(x, NamedSharding(mesh, spec))


def pad(
    x: jax.Array, missing: list[int], entries: list[Axes], mesh: Mesh | AbstractMesh, fill: int = 0
) -> jax.Array:
    """Lengthens the first axes of `x` by `missing`, and gives it the sharding of `entries`."""
    if any(missing):
        x = reshard(jnp.asarray(x), _whole_where(missing, entries), mesh)
        widths = [(0, size) for size in missing] + [(0, 0)] * (x.ndim - len(missing))
        x = jnp.pad(x, widths, constant_values=fill)
    return reshard(x, entries, mesh)


def unpad(
    x: jax.Array, missing: list[int], entries: list[Axes], mesh: Mesh | AbstractMesh
) -> jax.Array:
    """Cuts off what `pad` added."""
    if not any(missing):
        return x
    kept = tuple(slice(size - extra) for size, extra in zip(x.shape, missing, strict=False))
    return reshard(x, _whole_where(missing, entries), mesh)[kept]


def _whole_where(missing: list[int], entries: list[Axes]) -> list[Axes]:
    """An explicit axis must divide what it splits, so an axis is whole while its length changes."""
    changed = [() if size else names for size, names in zip(missing, entries, strict=False)]
    return changed + entries[len(missing) :]


def expert_dim(spec: P, expert_axes: Axes) -> int | None:
    """The axis of a parameter that the expert axes split, and so the one that counts experts."""
    entries = entries_of(spec)
    if expert_axes in entries:
        return entries.index(expert_axes)
    if any(set(names) & set(expert_axes) for names in entries):
        raise ValueError(
            f"to lend experts, a parameter needs one axis that is split over {expert_axes} and "
            f"nothing else, or none that they split; param_specs has {spec}"
        )
    return None
