"""The parts of JAX's type system whose spelling differs between releases."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike

from moeway._jax import tags

#: Whether a `shard_map` over some of the mesh's axes takes reduced and unreduced arrays.
MAPS_TAGS_IN_PART = hasattr(P(), "unreduced_kind")


def varying_axes(x: Any) -> frozenset[str]:
    """The mesh axes over which `x` may differ. It is empty under `check_vma=False`."""
    return tags.of(x).varying


def partitions(spec: P) -> tuple[Any, ...]:
    """The entries of a spec. Later releases refuse to iterate over one that has tags."""
    return tuple(getattr(spec, "partitions", spec))


def unify(arrays: Sequence[jax.Array], axis_names: Iterable[str]) -> list[jax.Array]:
    """Gives arrays one type: varying over `axis_names` and wherever any of them varies, neither
    reduced nor unreduced, and whole along the axes that `shard_map` leaves explicit."""
    wanted = set(axis_names).union(*map(varying_axes, arrays))

    def convert(x: jax.Array) -> jax.Array:
        if unreduced := tags.of(x).unreduced:
            raise ValueError(
                f"an operand of type {jax.typeof(x)} is a partial sum over {sorted(unreduced)}, "
                "and this call needs its value; finish the sum first, with jax.lax.psum"
            )
        x = tags.without_reduced(x, wanted)
        spec = jax.typeof(x).sharding.spec
        if spec.reduced or spec.unreduced or any(partitions(spec)):
            x = jax.sharding.reshard(x, P())
        return tags.to_varying(x, wanted)

    return [convert(x) for x in arrays]


def keeping_types(
    linear: Callable[..., Sequence[jax.Array]],
    shared: Sequence[jax.Array],
    payloads: Sequence[jax.Array],
    axis_names: Iterable[str],
) -> list[jax.Array]:
    """`linear(*shared, *payloads)` on operands of one type, with the types that JAX's collectives
    over `axis_names` would give. Each result has the rows of one payload, moved and scaled.

    A result varies only where its own payload or a shared operand does. Elsewhere it is reduced or
    unreduced as they are, and explicit axes split its rows' values as they split the payload's.
    """
    all_tags = [_tags_of_product([*shared, x], axis_names) for x in payloads]
    axes = frozenset().union(*(names for own in all_tags for names in own))
    results = linear(*unify([tags.to_varying(x, axes) for x in (*shared, *payloads)], ()))

    def restore(result: jax.Array, payload: jax.Array, own: tags.Tags) -> jax.Array:
        if any(entries := partitions(jax.typeof(payload).sharding.spec)[1:]):
            result = jax.sharding.reshard(result, P(None, *entries))
        result = tags.from_varying(result, axes.difference(*own), "invariant")
        result = tags.from_varying(result, own.reduced, "reduced")
        return tags.from_varying(result, own.unreduced, "unreduced")

    return list(map(restore, results, payloads, all_tags))


def _tags_of_product(factors: Sequence[jax.Array], axis_names: Iterable[str]) -> tags.Tags:
    each = [tags.of(x) for x in factors]
    varying = frozenset(axis_names).union(*(own.varying for own in each))
    unreduced: frozenset[str] = frozenset()
    for x, own in zip(factors, each, strict=True):
        if clash := own.unreduced & (varying | unreduced):
            raise ValueError(
                f"an operand of type {jax.typeof(x)} is a partial sum over {sorted(clash)}, where "
                "the routing or another operand differs between the devices; finish the sum first, "
                "with jax.lax.psum"
            )
        unreduced |= own.unreduced
    reduced = frozenset().union(*(own.reduced for own in each))
    return tags.Tags(varying, reduced - varying - unreduced, unreduced)


def split_like(x: jax.Array, model: jax.Array) -> jax.Array:
    """`x`, with its first axis split over the explicit axes that split that of `model`."""
    spec, (first, *_) = jax.typeof(x).sharding.spec, partitions(jax.typeof(model).sharding.spec)
    rest = partitions(spec)[1:]
    if not first or set(jax.tree.leaves(first)) & set(jax.tree.leaves(rest)):
        return x
    return jax.sharding.reshard(x, spec.update(partitions=(first, *rest)))


def like(aval: Any, shape: Sequence[int], dtype: DTypeLike) -> Any:
    """The type of an array that varies as `aval` does."""
    sharding = aval.sharding.update(spec=P())
    return aval.update(shape=tuple(shape), dtype=dtype, weak_type=False, sharding=sharding)


def result_like(x: jax.Array, shape: Sequence[int], dtype: DTypeLike) -> jax.ShapeDtypeStruct:
    """The same in the form that Pallas takes."""
    aval = jax.typeof(x)
    name = "manual_axis_type" if hasattr(aval, "manual_axis_type") else "vma"
    return jax.ShapeDtypeStruct(shape, dtype, **{name: getattr(aval, name)})


def with_all_manual_axes(ctx: Any) -> Any:
    """A lowering context that knows the axes of every enclosing `shard_map`.

    JAX 0.9.1 keeps only the innermost one's, and then cannot lower `axis_index`.
    """
    axes = ctx.module_context.axis_context
    manual_axes = frozenset(jax.sharding.get_abstract_mesh().manual_axes)
    if getattr(axes, "manual_axes", manual_axes) == manual_axes:
        return ctx
    axes = dataclasses.replace(axes, manual_axes=manual_axes)
    return ctx.replace(module_context=ctx.module_context.replace(axis_context=axes))


@contextlib.contextmanager
def usual_promotion() -> Iterator[None]:
    """Keeps a user's strict rules for dtypes and ranks out of the code that moeway traces."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def all_axes_in_types() -> contextlib.AbstractContextManager[Any]:
    """Undoes the setting that drops mesh axes of size one from types, as MaxText has it.

    With that setting, `all_gather` refuses such an axis.
    """
    setting = getattr(jax, "remove_size_one_mesh_axis_from_type", contextlib.nullcontext)
    return setting(False)
