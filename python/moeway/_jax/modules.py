"""How the functions and custom calls of a lowered program are found and changed."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.extend.mlir import ir

#: The operations that run a function, and the attribute that names it.
CALLERS = {"func.call": "callee", "stablehlo.composite": "decomposition"}


def functions_of(module: Any) -> dict[str, Any]:
    """The functions of a module, by name."""
    operations = (view.operation for view in module.body.operations)
    return {symbol(op, "sym_name"): op for op in operations if op.name == "func.func"}


def symbol(op: Any, attribute: str) -> str:
    """The name that an attribute of an operation holds."""
    return op.attributes[attribute].value


def bytecode(module: Any) -> bytes:
    """The module as bytes, which `ir.Module.parse` reads. Target names appear as plain text."""
    stream = io.BytesIO()
    module.operation.write_bytecode(stream)
    return stream.getvalue()


def words_of(call: Any, name: str) -> list[int]:
    """One of the int32 attributes that a custom call gives its handler."""
    words = ir.DenseIntElementsAttr(ir.DictAttr(call.attributes[_handler_key(call)])[name])
    return [words[idx] for idx in range(len(words))]


def set_words(call: Any, name: str, words: Sequence[int]) -> None:
    """Adds an int32 attribute to those that a custom call gives its handler."""
    entries = ir.DictAttr(call.attributes[_handler_key(call)])
    named = {entries[idx].name: entries[idx].attr for idx in range(len(entries))}
    named[name] = ir.DenseElementsAttr.get(np.array(words, np.int32).data)
    call.attributes[_handler_key(call)] = ir.DictAttr.get(named)


def _handler_key(call: Any) -> str:
    """The key that holds a handler's attributes, which differs between releases of JAX."""
    return "mhlo.backend_config" if "mhlo.backend_config" in call.attributes else "backend_config"
