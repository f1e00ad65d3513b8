"""Brings global arrays to the shapes and sharding types that `moe`'s `shard_map` takes, and back.

JAX can pad, slice and reshard few arrays that are reduced or unreduced. So here such an array is a
plain one with a further first axis, which holds the copy, or the term, of each device.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from moeway import _specs
from moeway._jax import compat, keys, tags
from moeway._specs import AnyMesh, Axes, Entries


def reshard(
    x: jax.Array, entries: Entries, mesh: AnyMesh, reduced: frozenset[str] = frozenset()
) -> jax.Array:
    """Gives `x` its sharding along the explicit axes. XLA sees to the automatic ones."""
    if not mesh.explicit_axes:
        return x
    explicit = (tuple(name for name in names if name in mesh.explicit_axes) for names in entries)
    return jax.sharding.reshard(x, NamedSharding(mesh, P(*explicit, reduced=reduced)))


def place(
    x: jax.Array,
    entries: Entries,
    mesh: AnyMesh,
    missing: Sequence[int] = (),
    fill: int = 0,
    copies: Axes = (),
) -> jax.Array:
    """Pads the first axes of `x` with `fill`, each by its number in `missing`, and gives it the
    sharding of `entries`.

    `copies` are some of its `reduced_axes`. The result then has a further first axis that they
    split, so that each device's gradient stays its own.
    """
    if reduced_axes(x, mesh):
        x = _without_reduced(x, entries, mesh, copies)
    if copies:
        entries, missing = [copies, *entries], [0, *missing]
    if any(missing):
        x = _pad(reshard(x, _whole_where(missing, entries), mesh), missing, fill)
    return reshard(x, entries, mesh)


def _pad(x: jax.Array, missing: Sequence[int], fill: int) -> jax.Array:
    # JAX cannot lower the padding of PRNG keys.
    data = keys.unwrap(x)
    widths = [(0, size) for size in missing] + [(0, 0)] * (data.ndim - len(missing))
    return keys.wrap_like(x, jnp.pad(data, widths, constant_values=jnp.asarray(fill, data.dtype)))


def unpad(x: jax.Array, missing: Sequence[int], entries: Entries, mesh: AnyMesh) -> jax.Array:
    """Cuts off what `place` added."""
    if not any(missing):
        return x
    kept = tuple(slice(size - extra) for size, extra in zip(x.shape, missing, strict=False))
    return reshard(x, _whole_where(missing, entries), mesh)[kept]


def _whole_where(missing: Sequence[int], entries: Entries) -> Entries:
    """`entries`, with no split on the axes that are padded. An explicit mesh axis must divide the
    axis that it splits, which it does not before the padding."""
    changed = [() if size else names for size, names in zip(missing, entries, strict=False)]
    return changed + entries[len(missing) :]


def where_it_divides(entries: Entries, shape: Sequence[int], mesh: AnyMesh) -> Entries:
    """`entries`, with no split on the axes whose length their mesh axes do not divide."""
    pairs = zip(entries, shape, strict=False)
    return [() if size % _specs.size_of(names, mesh) else names for names, size in pairs]


def type_entries(x: jax.Array) -> Entries:
    """How the explicit axes split an array."""
    return _specs.entries_of(jax.typeof(x).sharding.spec, x.ndim)


def reduced_axes(x: jax.Array, mesh: AnyMesh) -> frozenset[str]:
    """The axes along which `x` is reduced, if a `shard_map` can take it so."""
    can_map = compat.MAPS_TAGS_IN_PART or _specs.axes_to_map(mesh) == set(mesh.axis_names)
    reduced = jax.typeof(x).sharding.spec.reduced
    return reduced if can_map and _specs.shown_in_types(reduced, mesh) else frozenset()


def _without_reduced(x: jax.Array, wanted: Entries, mesh: AnyMesh, copies: Axes) -> jax.Array:
    """`x` without its reduced tag. With `copies`, it has the further first axis of `place`."""
    spec, entries = jax.typeof(x).sharding.spec, _as_it_lies(x, wanted, mesh)
    if spec.unreduced:
        x = reshard(x, entries, mesh, spec.reduced)

    def untag(x: jax.Array) -> jax.Array:
        x = tags.from_varying(
            tags.to_varying(x, spec.reduced), spec.reduced.difference(copies), "invariant"
        )
        return x[None] if copies else x

    after = P(copies, *entries) if copies else P(*entries)
    return _retag(untag, x, P(*entries, reduced=spec.reduced), after, mesh)


def as_unreduced(terms: jax.Array, entries: Entries, axes: Axes, mesh: AnyMesh) -> jax.Array:
    """An unreduced array from its terms, which lie on a first axis that `axes` split."""

    def tag(x: jax.Array) -> jax.Array:
        return tags.from_varying(x[0], axes, "unreduced")

    terms = reshard(terms, [axes, *entries], mesh)
    return _retag(tag, terms, P(axes, *entries), P(*entries, unreduced=frozenset(axes)), mesh)


def _as_it_lies(x: jax.Array, wanted: Entries, mesh: AnyMesh) -> Entries:
    """The entries under which `shard_map` takes `x` without moving it. Its type gives the explicit
    axes. It does not show the automatic ones, so those are taken from `wanted`."""
    entries = type_entries(x)
    for idx, names in enumerate(wanted):
        more = entries[idx] + tuple(name for name in names if name in mesh.auto_axes)
        if x.shape[idx] % _specs.size_of(more, mesh) == 0:
            entries[idx] = more
    return entries


def _retag(
    fn: Callable[[jax.Array], jax.Array], x: jax.Array, before: P, after: P, mesh: AnyMesh
) -> jax.Array:
    names = _specs.axes_to_map(mesh)
    mapped = jax.shard_map(fn, mesh=mesh, in_specs=before, out_specs=after, axis_names=names)
    # An eager shard_map takes no tags.
    return jax.jit(mapped, inline=True)(x)
