"""What `jax.export` needs to be told about moeway."""

import dataclasses
import functools
import json
from collections.abc import Sequence
from typing import Any

import jax
from jax.export import DisabledSafetyCheck, Exported

from moeway import _native
from moeway._config import Config
from moeway._routing import Routing

#: The arrays of a `Routing`, in the order of its leaves. Release 0.1.0 had only the first seven.
_ARRAYS = [field.name for field in dataclasses.fields(Routing) if field.name != "_config"]
_ADDED_ARRAYS = dict.fromkeys(_ARRAYS[7:])


def export_checks() -> list[DisabledSafetyCheck]:
    """The `disabled_checks` that let `jax.export` keep moeway's custom calls.

        exported = jax.export.export(jitted, disabled_checks=moeway.export_checks())(*args)

    Without them, JAX refuses to export a custom call that it does not know to be stable. moeway's
    are: later releases run the programs that earlier ones exported. The process that runs such a
    program must import moeway, and on AMD GPUs must first call `moeway.rocm.connect()`.
    """
    names = {name for name, _, _ in _native.targets()} | {"ragged_all_to_all"}
    return [DisabledSafetyCheck.custom_call(name) for name in sorted(names)]


def _serialize(static: tuple[Config]) -> bytes:
    return json.dumps(dataclasses.asdict(static[0])).encode()


def _deserialize(data: bytes) -> tuple[Config]:
    fields = json.loads(data)
    return (Config(**{**fields, "axis_names": tuple(fields["axis_names"])}),)


def _rebuild(aux_data: tuple[Config], children: Sequence[Any]) -> Routing:
    if len(children) < len(_ARRAYS):
        _let_old_programs_take_new_routings()
    return Routing(_config=aux_data[0], **dict(zip(_ARRAYS, children, strict=False)))


@functools.cache
def _let_old_programs_take_new_routings() -> None:
    """Lets a program that release 0.1.0 exported take today's `Routing`, which has more arrays.

    The extra arrays are dropped from the arguments. JAX has no hook for that, so `Exported.call` is
    wrapped, but only once such a program has been loaded.
    """
    call = Exported.call

    def is_routing(node: Any) -> bool:
        return isinstance(node, Routing)

    def adapt(given: Any, expected: Any) -> Any:
        is_old = is_routing(given) and is_routing(expected) and expected.ok is None
        return dataclasses.replace(given, **_ADDED_ARRAYS) if is_old else given

    @functools.wraps(call)
    def adapt_and_call(self: Exported, *args: Any, **kwargs: Any) -> Any:
        example: Any = jax.tree.unflatten(self.in_tree, self.in_avals)
        expected = jax.tree.leaves(example, is_routing)
        given, tree = jax.tree.flatten((args, kwargs), is_routing)
        if len(given) == len(expected):
            args, kwargs = jax.tree.unflatten(tree, map(adapt, given, expected))
        return call(self, *args, **kwargs)

    Exported.call = adapt_and_call  # type: ignore[method-assign]


# Lets an exported program take or return a Routing.
jax.export.register_pytree_node_serialization(
    Routing,
    serialized_name="moeway.Routing",
    serialize_auxdata=_serialize,
    deserialize_auxdata=_deserialize,
    from_children=_rebuild,
)
