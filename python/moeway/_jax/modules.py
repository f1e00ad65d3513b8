"""How the functions of a lowered program are found and called."""

from typing import Any

#: The operations that run a function, and the attribute that names it.
CALLERS = {"func.call": "callee", "stablehlo.composite": "decomposition"}


def functions_of(module: Any) -> dict[str, Any]:
    """The functions of a module, by name."""
    operations = (view.operation for view in module.body.operations)
    return {symbol(op, "sym_name"): op for op in operations if op.name == "func.func"}


def symbol(op: Any, attribute: str) -> str:
    """The name that an attribute of an operation holds."""
    return op.attributes[attribute].value
