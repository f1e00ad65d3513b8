"""Custom calls that JAX's profiler shows by name.

XLA names an instruction after its primitive, so every `jax.ffi.ffi_call` reads "ffi_call.N" in a
trace. Here each target has a primitive of its own.
"""

import functools
from collections.abc import Sequence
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
    has_side_effect: bool = False,
) -> list[jax.Array]:
    """Calls a handler from within a lowering rule. `config` becomes its int32 array attribute."""
    return _primitive(target).bind(
        *operands,
        results=tuple((result.shape, result.dtype) for result in results),
        config=None if config is None else tuple(config.tolist()),
        has_side_effect=has_side_effect,
    )


@functools.cache
def _primitive(target: str) -> Primitive:
    def types(first: Any, *_: Any, results: Any, **params: Any) -> list[Any]:
        return [like(first, *result) for result in results]

    def lower(ctx: Any, *operands: Any, results: Any, config: Any, has_side_effect: bool) -> Any:
        attributes = {} if config is None else {"config": np.array(config, np.int32)}
        rule = jax.ffi.ffi_lowering(target, has_side_effect=has_side_effect)
        return rule(ctx, *operands, **attributes)

    primitive = Primitive(target)
    primitive.multiple_results = True
    primitive.def_abstract_eval(types)
    mlir.register_lowering(primitive, lower)
    return primitive
