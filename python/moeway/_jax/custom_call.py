"""Custom calls that JAX's profiler shows by name.

XLA names an instruction after its primitive, so every `jax.ffi.ffi_call` reads "ffi_call.N" in a
trace. Here each target has a primitive of its own.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir

from moeway._jax.compat import like


def custom_call(
    target: str,
    operands: Sequence[jax.Array],
    results: Sequence[jax.ShapeDtypeStruct],
    *,
    config: np.ndarray | None = None,
    attributes: Mapping[str, Sequence[int]] | None = None,
    aliases: Mapping[int, int] | None = None,
    has_side_effect: bool = False,
    shown_as: str | None = None,
) -> list[jax.Array]:
    """Calls a handler from within a lowering rule. `config` and `attributes` become int32 arrays,
    and `aliases` maps each operand that is written in place to its result. A profile names the
    call `shown_as`, or else `target`."""
    named = {**({} if config is None else {"config": config}), **(attributes or {})}
    return _primitive(target, shown_as or target).bind(
        *operands,
        results=tuple((result.shape, result.dtype) for result in results),
        attributes=tuple((name, tuple(map(int, words))) for name, words in named.items()),
        aliases=tuple((aliases or {}).items()),
        has_side_effect=has_side_effect,
    )


@functools.cache
def _primitive(target: str, shown_as: str) -> Primitive:
    def types(first: Any, *_: Any, results: Any, **params: Any) -> list[Any]:
        return [like(first, *result) for result in results]

    def lower(
        ctx: Any, *operands: Any, results: Any, attributes: Any, aliases: Any, has_side_effect: bool
    ) -> Any:
        rule = jax.ffi.ffi_lowering(
            target, has_side_effect=has_side_effect, operand_output_aliases=dict(aliases) or None
        )
        return rule(ctx, *operands, **{name: np.int32(words) for name, words in attributes})

    primitive = Primitive(shown_as)
    primitive.multiple_results = True
    primitive.def_abstract_eval(types)
    mlir.register_lowering(primitive, lower)
    return primitive
