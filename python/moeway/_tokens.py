"""The tokens of `moe`, from global arrays to one device's list of them, and the result back."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

from moeway import _checks, _quantized, _sharding, _specs
from moeway._jax import private, tags
from moeway._quantized import is_quantized
from moeway._specs import AnyMesh, Axes, Entries


class Tokens:
    """The arguments that have an entry for each token, and how the mesh splits them.

    Attributes:
        data_axes: The axes that split the tokens between expert groups.
        slot_spec: The spec of `expert_ids` in `shard_map`.
        result_spec: The spec of what `result_on_device` gives.
    """

    def __init__(
        self,
        x: Any,
        expert_ids: Any,
        per_slot: dict[str, Any],
        token_spec: P | None,
        out_spec: P | None,
        expert_axes: Axes,
        mesh: AnyMesh,
    ) -> None:
        self._ids = _checks.array("expert_ids", expert_ids)
        if self._ids.ndim < 2:
            raise ValueError(f"expert_ids must have shape [*tokens, top_k], not {self._ids.shape}")
        self._shape, self._expert_axes, self._mesh = self._ids.shape[:-1], expert_axes, mesh
        self._per_slot = [self._check_per_slot(*item) for item in per_slot.items()]
        self._first_given = (*jax.tree.leaves(x), expert_ids)[0]
        self._x = jax.tree.map_with_path(self._check_x, x, is_leaf=is_quantized)

        where = len(self._shape), expert_axes, mesh
        self._entries, self._features = _specs.split_spec("token_spec", token_spec, *where)
        pairs = zip(self._shape, self._entries, strict=True)
        self._missing = [-size % _specs.size_of(names, mesh) for size, names in pairs]
        self._out_spec, self._out_features = out_spec, self._features
        if out_spec is not None:
            entries, self._out_features = _specs.split_spec("out_spec", out_spec, *where)
            tags.check_is_sum("out_spec", out_spec)
            if entries != self._entries or out_spec.unreduced & set(expert_axes):
                raise ValueError(
                    f"out_spec={out_spec} must split the tokens as token_spec does, which is "
                    f"{P(*self._entries)}; it may differ only in the axes after those"
                )
        unreduced = () if out_spec is None else out_spec.unreduced
        self._unreduced = _specs.shown_in_types(unreduced, mesh)

        names = _specs.names_in(self._entries)
        self.data_axes = tuple(name for name in names if name not in expert_axes)
        self.slot_spec = P(*self._entries)
        # An unreduced result leaves shard_map with a first axis that holds each device's term.
        terms = [self._unreduced] if self._unreduced else []
        self._result_entries = [*terms, *self._entries, *self._out_features]
        self.result_spec = P(*self._result_entries)

    def _check_per_slot(self, name: str, value: Any) -> jax.Array | None:
        if value is not None and (value := _checks.array(name, value)).shape != self._ids.shape:
            raise ValueError(
                f"{name} has shape {value.shape}, but expert_ids has {self._ids.shape}"
            )
        return value

    def _check_x(self, path: Any, leaf: Any) -> Any:
        name = f"x{jax.tree_util.keystr(path)}"
        leaf = _quantized.checked(name, leaf) if is_quantized(leaf) else _checks.array(name, leaf)
        if leaf.shape[: len(self._shape)] != self._shape:
            raise ValueError(f"{name} has shape {leaf.shape}, but expert_ids has {self._ids.shape}")
        if is_quantized(leaf) and _quantized.blocked_axes(leaf).start < len(self._shape):
            raise ValueError(
                f"{name} shares scales between tokens, which travel apart; quantise it along an "
                "axis of a token's values, such as -1"
            )
        return leaf

    def warn_of_repeated_work(self, param_entries: list[Entries]) -> None:
        """For the default `token_spec`: warns if the expert groups could share the tokens."""
        used = {name for entries in param_entries for name in _specs.names_in(entries)}
        used = used.union(*self._out_features, self._unreduced).difference(self._expert_axes)
        if isinstance(x := self._first_given, jax.Array):
            _specs.warn_of_repeated_work(x, self._shape, self._expert_axes, used, self._mesh)

    def place(self) -> tuple[Any, Any]:
        """The padded `(x's arrays, ids, [weights, priority])` as one operand of `shard_map`, and
        its specs. The tokens that pad it have the id -1, and so go to no expert."""
        mesh, missing, ids = self._mesh, self._missing, self._ids
        if any(missing) and jnp.issubdtype(ids.dtype, jnp.unsignedinteger):
            ids = _checks.as_int32(ids)
        entries = [*self._entries, *self._features]
        all_entries = [
            own
            for path, leaf in jax.tree.leaves_with_path(self._x, is_quantized)
            for own in _specs.of_arrays(f"x{jax.tree_util.keystr(path)}", leaf, entries, mesh)
        ]
        pairs = zip(jax.tree.leaves(self._x), all_entries, strict=True)
        operand = (
            [_sharding.place(leaf, own, mesh, missing) for leaf, own in pairs],
            _sharding.place(ids, self._entries, mesh, missing, fill=-1),
            jax.tree.map(
                lambda it: _sharding.place(it, self._entries, mesh, missing), self._per_slot
            ),
        )
        return operand, ([P(*own) for own in all_entries], self.slot_spec, self.slot_spec)

    def on_device(self, operand: Any) -> tuple[tuple[int, ...], Any, jax.Array, Any, Any]:
        """The shape of a device's tokens, and then its `x`, ids, weights and priorities, with one
        axis of tokens."""
        shape = operand[1].shape[:-1]
        leaves, ids, (weights, priority) = jax.tree.map(
            lambda it: it.reshape(math.prod(shape), *it.shape[len(shape) :]), operand
        )
        x = jax.tree.unflatten(jax.tree.structure(self._x), leaves)
        return shape, x, ids, weights, priority

    def result_on_device(self, out: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        """A device's `[tokens, ...]` as its shard of the result."""
        if private.checks_vma():
            self._check_variation(tags.of(out).varying)
        out = out.reshape(*shape, *out.shape[1:])
        return out[None] if self._unreduced else out

    def _check_variation(self, varying: frozenset[str]) -> None:
        free, named = _specs.free_axes(self._mesh), _specs.names_in(self._result_entries)
        if unnamed := tuple(name for name in free if name in varying and name not in named):
            raise ValueError(
                f"the rows that expert_fn returns differ along {unnamed}, which the result's spec "
                "does not name. End expert_fn with jax.lax.psum there, or pass an out_spec that "
                "splits the result there or leaves it unreduced"
            )
        if equal := tuple(name for name in self._unreduced if name not in varying):
            raise ValueError(
                f"out_spec is unreduced along {equal}, but the rows that expert_fn returns are "
                "equal there, and so are not the terms of a sum"
            )

    def result(self, out: jax.Array) -> jax.Array:
        """The result of `moe`, from that of `shard_map`."""
        mesh, num_terms = self._mesh, len(self._unreduced[:1])
        out = _sharding.unpad(out, [0] * num_terms + self._missing, self._result_entries, mesh)
        if self._out_spec is None:
            return self._with_type_of(self._closest_input(out.shape), out)
        shape = out.shape[num_terms:]
        entries = _sharding.where_it_divides(_specs.entries_of(self._out_spec), shape, mesh)
        if self._unreduced:
            return _sharding.as_unreduced(out, entries, self._unreduced, mesh)
        return _sharding.reshard(out, entries, mesh, self._out_spec.reduced)

    def like_ids(self, slots: jax.Array) -> jax.Array:
        """An array that `shard_map` gave under `slot_spec`, in the shape and type of the ids."""
        slots = _sharding.unpad(slots, self._missing, self._entries, self._mesh)
        return self._with_type_of(self._ids, slots)

    def _closest_input(self, shape: tuple[int, ...]) -> jax.Array:
        """The array whose sharding type the result takes: the first of `x` that has this shape, or
        else the first of all."""
        leaves = jax.tree.leaves(self._x) or [self._ids]
        return next((leaf for leaf in leaves if leaf.shape == shape), leaves[0])

    def _with_type_of(self, other: jax.Array, out: jax.Array) -> jax.Array:
        entries = _sharding.where_it_divides(_sharding.type_entries(other), out.shape, self._mesh)
        return _sharding.reshard(out, entries, self._mesh, jax.typeof(other).sharding.spec.reduced)
