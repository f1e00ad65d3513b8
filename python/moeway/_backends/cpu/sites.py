"""Numbers the verbs of a program that spans processes, so that each call can meet its own peers.

XLA runs independent calls in a different order in each process, so a call must carry its identity.
A number given while lowering would repeat, because XLA inlines a function at each of its uses. So
the numbers are given just before compiling, once each use has its own copy of the function. That
is also the first moment at which JAX says which devices the program is for.
"""

import hashlib
import re
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.mlir import ir

from moeway._jax.modules import CALLERS, bytecode, functions_of, set_words, symbol

#: The call with which the XLA back end raises. It too can end a launch that has native verbs.
_CHECK = "moeway_check"
#: A program that release 0.1.0 exported has "collect" in the names.
_VERBS = re.compile(rf"moeway_(collect_)?(route|dispatch|combine|dot)|{_CHECK}")


def number(module: Any, devices: Sequence[jax.Device]) -> Any:
    """The module to compile for `devices`. If it needs numbers it is a copy, since JAX may compile
    the original again for other devices."""
    if devices[0].platform != "cpu" or len({device.process_index for device in devices}) == 1:
        return module
    if b"moeway_" not in (code := bytecode(module)):
        return module
    with module.context, ir.Location.unknown():
        copy = ir.Module.parse(code)
        calls = _Functions(copy).calls()
        targets = [symbol(call, "call_target_name") for call in calls]
        if set(targets) <= {_CHECK}:
            return module
        program = zlib.crc32(" ".join(targets).encode())
        members = sorted((device.id, device.process_index) for device in devices)
        mesh = np.frombuffer(hashlib.sha256(repr(members).encode()).digest()[:8], np.int32)
        for idx, call in enumerate(calls):
            # rust/cpu/exchange/matcher.rs reads these. A program's hash is never zero.
            words = [program >> 1 | 1, idx, *mesh, *(process for _, process in members)]
            set_words(call, "site", words)
    return copy


class _Functions:
    """The functions of a module."""

    def __init__(self, module: Any) -> None:
        self._symbols = ir.SymbolTable(module.operation)
        self._functions = functions_of(module)
        #: Whether each function that has been visited holds a verb.
        self._has_verbs: dict[str, bool] = {}

    def calls(self) -> list[Any]:
        """The verbs in the order written. Each use of a function that holds some gets a copy."""
        return list(self._calls_in(self._functions["main"]))

    def _calls_in(self, op: Any) -> Iterator[Any]:
        if op.name == "stablehlo.custom_call" and _VERBS.fullmatch(symbol(op, "call_target_name")):
            yield op
        elif op.name in CALLERS:
            yield from self._calls_through(op, CALLERS[op.name])
        for region in op.regions:
            for block in region:
                for view in block:
                    yield from self._calls_in(view.operation)

    def _calls_through(self, caller: Any, attribute: str) -> list[Any]:
        name = symbol(caller, attribute)
        function = self._functions[name]
        if name not in self._has_verbs:
            calls = list(self._calls_in(function))
            self._has_verbs[name] = bool(calls)
            return calls
        if not self._has_verbs[name]:
            return []
        copy = function.clone(ip=ir.InsertionPoint(function)).operation
        # The table gives the copy a name of its own.
        name = self._symbols.insert(copy).value
        self._functions[name] = copy
        caller.attributes[attribute] = ir.FlatSymbolRefAttr.get(name)
        return self._calls_through(caller, attribute)
