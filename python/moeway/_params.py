"""The `expert_params` of `moe`: which leaves count experts, and how they reach `expert_fn`."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

from moeway import _quantized, _sharding, _specs
from moeway._quantized import is_quantized
from moeway._routing import Routing
from moeway._specs import AnyMesh, Axes, Entries
from moeway._verbs import fetch_experts


@dataclasses.dataclass(frozen=True)
class Param:
    """An array or a `Quantized` among the parameters."""

    name: str
    value: Any
    entries: Entries


class Params:
    """A pytree of parameters. Its arrays are operands of `shard_map`. The other leaves reach
    `expert_fn` through a closure."""

    def __init__(self, tree: Any, specs: Any, expert_axes: Axes, mesh: AnyMesh) -> None:
        paths, self._tree = jax.tree.flatten_with_path(tree, is_quantized)
        self._expert_axes, self._mesh = expert_axes, mesh
        specs = _each_spec(P(expert_axes) if specs is None else specs, tree)
        self._leaves = [(leaf, spec) for (_, leaf), spec in zip(paths, specs, strict=True)]
        self.arrays = [
            _param(f"expert_params{jax.tree_util.keystr(path)}", leaf, spec, mesh)
            for (path, leaf), spec in zip(paths, specs, strict=True)
            if _is_array(leaf)
        ]

    def with_arrays(self, values: Sequence[Any]) -> Any:
        """The pytree, with these values in place of its arrays."""
        rest = iter(values)
        leaves = [next(rest) if _is_array(x) else _passed(x, spec) for x, spec in self._leaves]
        return jax.tree.unflatten(self._tree, leaves)

    def count_experts(self) -> dict[str, int]:
        """The lengths of the first axes that the expert axes split, by the parameters' names."""
        found = {}
        for param in self.arrays:
            name, first = param.name, (*param.entries, ())[0]
            if set(first) != set(self._expert_axes):
                continue
            if first != self._expert_axes:
                raise ValueError(
                    f"{name} is split over {first}, but axis_name is {self._expert_axes}"
                )
            if not param.value.shape:
                raise ValueError(f"{name} has no axis of experts; give it P() in param_specs")
            found[name] = param.value.shape[0]
        return found

    def place(self, data_axes: Axes, pad_from: int | None) -> tuple[list[jax.Array], list[P]]:
        """The operands of `shard_map`, and their specs.

        An axis of experts whose length is `pad_from` is padded until the ranks divide it. An array
        that is reduced along some of `data_axes` gets a further first axis with a copy for each
        device there, so that each device keeps its own gradient.
        """
        mesh, operands, specs = self._mesh, [], []
        for param in self.arrays:
            dim, missing = None if pad_from is None else self._expert_dim(param), []
            if dim is not None and param.value.shape[dim : dim + 1] == (pad_from,):
                num_ranks = _specs.size_of(self._expert_axes, mesh)
                missing = [0] * dim + [-param.value.shape[dim] % num_ranks]
            all_entries = _specs.of_arrays(param.name, param.value, param.entries, mesh)
            for x, entries in zip(jax.tree.leaves(param.value), all_entries, strict=True):
                reduced = _sharding.reduced_axes(x, mesh).difference(*entries)
                copies = tuple(name for name in data_axes if name in reduced)
                # The scales of the MX formats have no zero.
                fill = int(x.dtype == jnp.float8_e8m0fnu)
                operands.append(_sharding.place(x, entries, mesh, missing, fill, copies))
                specs.append(P(copies, *entries) if copies else P(*entries))
        return operands, specs

    def on_device(self, operands: Sequence[jax.Array]) -> list[Any]:
        """One device's arrays, from its shards of what `place` gave."""
        leaves, tree = jax.tree.flatten([param.value for param in self.arrays])
        pairs = zip(operands, leaves, strict=True)
        return jax.tree.unflatten(tree, [x[0] if x.ndim > given.ndim else x for x, given in pairs])

    def fetch(self, values: Sequence[Any], routing: Routing) -> list[Any]:
        """`fetch_experts` for those of a device's arrays that have an axis of experts."""
        dims = {param.name: self._expert_dim(param) for param in self.arrays}
        named = dict(zip(dims, values, strict=True))
        lent = {name: dim for name, dim in dims.items() if dim is not None}
        got = fetch_experts({it: _moveaxis(named[it], dim, 0) for it, dim in lent.items()}, routing)
        named |= {name: _moveaxis(got[name], 0, dim) for name, dim in lent.items()}
        return list(named.values())

    def _expert_dim(self, param: Param) -> int | None:
        """The axis that the expert axes split, and so the one that counts experts."""
        axes, value = self._expert_axes, param.value
        if axes not in param.entries:
            if set(_specs.names_in(param.entries)) & set(axes):
                raise ValueError(
                    f"to lend experts, a parameter needs one axis that is split over {axes} and "
                    f"nothing else, or none that they split; param_specs has {P(*param.entries)}"
                )
            return None
        dim = param.entries.index(axes)
        if is_quantized(value) and dim in _quantized.blocked_axes(value):
            raise ValueError(
                f"{param.name} shares scales between experts, so they cannot be lent one by one; "
                f"quantise it along another axis than {dim}"
            )
        return dim


def _is_array(leaf: Any) -> bool:
    """Whether `shard_map` can split a leaf. `isinstance` would miss a `jax.Ref`, and what some
    transformations of JAX 0.9.1 make of a NumPy array."""
    return hasattr(leaf, "shape") and hasattr(leaf, "dtype") and not isinstance(leaf, type)


def _passed(leaf: Any, spec: P | None) -> Any:
    """What `expert_fn` gets for a leaf that is not an array.

    A Python number under `P()` becomes an array, as it would in `shard_map`. That array is
    concrete, so it can still be used in an `if` or a shape.
    """
    if not isinstance(leaf, int | float | complex) or spec != P():
        return leaf
    with jax.ensure_compile_time_eval():
        return jnp.asarray(leaf)


def _each_spec(specs: Any, params: Any) -> list[Any]:
    """A spec for each leaf, from specs that may each stand for a whole subtree."""
    own, tree = jax.tree.flatten(specs, lambda spec: spec is None or is_quantized(spec))
    for spec in own:
        if not isinstance(spec, P | None):
            advice = "; give a Quantized the one spec of its values" if is_quantized(spec) else ""
            raise TypeError(
                f"param_specs must hold PartitionSpecs, not {type(spec).__name__}{advice}"
            )
    try:
        subtrees = tree.flatten_up_to(params)  # type: ignore[attr-defined]
    except ValueError as error:
        raise ValueError(
            "param_specs must have the structure of expert_params, in which one spec may stand for "
            f"a whole subtree: {error}"
        ) from None
    pairs = zip(own, subtrees, strict=True)
    return [spec for spec, subtree in pairs for _ in jax.tree.leaves(subtree, is_quantized)]


def _param(name: str, value: Any, spec: Any, mesh: AnyMesh) -> Param:
    spec = _specs.check_spec(f"the spec of {name}", spec, mesh)
    value = _quantized.checked(name, value) if is_quantized(value) else value
    return Param(name, value, _specs.entries_of(spec))


def _moveaxis(value: Any, source: int, destination: int) -> Any:
    """`jnp.moveaxis`, which also keeps the `axis` of a `Quantized` on the axis of its blocks."""
    moved = jax.tree.map(lambda x: jnp.moveaxis(x, source, destination), value)
    if not is_quantized(value):
        return moved
    order = [idx for idx in range(value.ndim) if idx != source]
    order.insert(destination, source)
    return dataclasses.replace(moved, axis=order.index(value.ndim + value.axis) - value.ndim)
