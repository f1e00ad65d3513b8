"""Writes into each verb's custom call which GPU holds which rank, so that the program needs no
collective to find out.

JAX lowers a program for a mesh's shape, and says which devices it is for only when it compiles.
Until then a call holds the `positions` of its members among those devices.
"""

import os
import re
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.mlir import ir

from moeway import _native
from moeway._jax import private
from moeway._jax.modules import bytecode, set_words, symbol, words_of

_LISTED = re.compile(r"moeway_(rocm|emulated)_listed_\w+")


def positions(mesh_axes: Sequence[str]) -> list[int]:
    """The position in the current mesh of each device, in the order of `mesh_axes`."""
    mesh = jax.sharding.get_abstract_mesh()
    order = [mesh.axis_names.index(name) for name in mesh_axes]
    return np.arange(mesh.size).reshape(mesh.axis_sizes).transpose(order).ravel().tolist()


def fill_in(module: Any, devices: Sequence[jax.Device]) -> Any:
    """The module to compile for `devices`, with their ids in each verb's call. If it has such calls
    it is a copy, since JAX may compile the original again for other devices."""
    is_on_cpu = devices[0].platform == "cpu"
    if is_on_cpu and not os.environ.get("MOEWAY_HIP_LIBRARY"):
        return module
    if b"_listed_" not in (code := bytecode(module)):
        return module
    with module.context, ir.Location.unknown():
        copy, calls = ir.Module.parse(code), []

        def visit(op: Any) -> Any:
            if op.name == "stablehlo.custom_call" and _LISTED.fullmatch(_target(op)):
                calls.append(op)
            return ir.WalkResult.ADVANCE

        copy.operation.walk(visit)
        # XLA may record a "recorded" target in a command buffer, and replay it without running its
        # host code. So it could neither block, nor wait for a verb that runs on another stream.
        is_beside = any(words_of(call, "beside") != [0] for call in calls)
        may_record = not is_beside and not _native.rocm_is_blocking()
        for call in calls:
            set_words(call, "members", [devices[idx].id for idx in words_of(call, "positions")])
            if may_record:
                target = _target(call).replace("rocm_listed", "rocm_recorded")
                call.attributes["call_target_name"] = ir.StringAttr.get(target)
    return copy


def _target(call: Any) -> str:
    return symbol(call, "call_target_name")


#: Whether this JAX lets moeway run `fill_in`. If not, each program gathers a table of its members.
CAN_BE_LISTED = private.before_compiling(fill_in)
