"""Makes XLA keep the written order of the calls of `moeway.shmem` and `moeway.mori`.

XLA orders operations only by their data. So each call takes a token and gives one, and once JAX has
lowered a program, `chain` hands every call the token of the one before it: through inner
functions, `checkpoint`, loops, branches and `shard_map`.

JAX would do this for an ordered effect. But it passes those tokens from launch to launch, so one
error would fail every later launch. Ordered effects also break `vmap` of a loop's condition, and
`Compiled.out_info`.
"""

import re
from typing import Any

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy, stablehlo

from moeway._jax.modules import CALLERS, functions_of, symbol

_TARGETS = re.compile(r"moeway_\w*(shmem|mori)\w*")
#: Operations that must pass the token into their regions as an argument.
_PASSING = ("stablehlo.while", "sdy.manual_computation")
#: Operations whose regions can use a token that is defined outside them.
_CAPTURING = ("stablehlo.case", "stablehlo.if")


def chain(module: Any) -> None:
    """Puts the calls of a lowered program in one chain."""
    with module.context, ir.Location.unknown():
        _Chain(module).run()
        module.operation.verify()


class _Chain:
    def __init__(self, module: Any) -> None:
        self._functions = functions_of(module)
        self._verdicts: dict[str, bool] = {}

    def run(self) -> None:
        for name, function in self._functions.items():
            if not self._function_has_calls(name):
                continue
            body = function.regions[0].blocks[0]
            if function.attributes["sym_visibility"].value == "private":
                _give(body, self._through_block(body, _take(body)))
                _extend_signature(function)
            else:
                self._through_block(body, _new_token(body))

    def _through_block(self, block: Any, token: Any) -> Any:
        """Chains the calls of a block after `token`, and returns the token of the last."""
        for op in [view.operation for view in block.operations]:
            if _is_call(op):
                placeholder = op.operands[0]
                op.operands[0], token = token, op.results[-1]
                _erase_if_new_token(placeholder)
            elif self._has_calls(op):
                token = self._through_operation(op, token)
        return token

    def _through_operation(self, op: Any, token: Any) -> Any:
        """Replaces an operation that holds calls by one that also gives their last token."""
        blocks = [region.blocks[0] for region in op.regions]
        attributes = _attributes_with_token(op)
        if attributes is None:
            for block in blocks:
                self._through_block(block, _new_token(block))
            return token
        for idx, block in enumerate(blocks):
            last = self._through_block(block, _take(block) if op.name in _PASSING else token)
            # A loop's condition cannot return a token. It needs none, since the body and the loop's
            # results wait for the boolean that it does return.
            if (op.name, idx) != ("stablehlo.while", 0):
                _give(block, last)
        replacement = ir.Operation.create(
            op.name,
            results=[*op.results.types, token.type],
            operands=[*op.operands, *([] if op.name in _CAPTURING else [token])],
            attributes=attributes,
            regions=len(blocks),
            loc=op.location,
            ip=ir.InsertionPoint(op),
        )
        for block, region in zip(blocks, replacement.regions, strict=True):
            block.append_to(region)
        for old, new in zip(op.results, replacement.results, strict=False):
            old.replace_all_uses_with(new)
        op.erase()
        return replacement.results[-1]

    def _has_calls(self, op: Any) -> bool:
        if op.name in CALLERS:
            return self._function_has_calls(symbol(op, CALLERS[op.name]))
        inner = (view for region in op.regions for block in region for view in block)
        return _is_call(op) or any(self._has_calls(view.operation) for view in inner)

    def _function_has_calls(self, name: str) -> bool:
        if name not in self._verdicts:
            self._verdicts[name] = self._has_calls(self._functions[name])
        return self._verdicts[name]


def _is_call(op: Any) -> bool:
    """Whether `op` is a call to chain. Those that release 0.1.0 exported take no token."""
    return (
        op.name == "stablehlo.custom_call"
        and bool(_TARGETS.fullmatch(symbol(op, "call_target_name")))
        and op.operands[0].type == stablehlo.TokenType.get()
    )


def _new_token(block: Any) -> Any:
    with ir.InsertionPoint.at_block_begin(block):
        return stablehlo.create_token()


def _erase_if_new_token(token: Any) -> None:
    is_new = getattr(token.owner, "name", None) == "stablehlo.create_token"
    if is_new and not any(True for _ in token.uses):
        token.owner.erase()


def _take(block: Any) -> Any:
    """Gives a block a token as its last argument."""
    return block.add_argument(stablehlo.TokenType.get(), ir.Location.unknown())


def _give(block: Any, token: Any) -> None:
    """Makes a block return a token after its other results."""
    end = block.operations[len(block.operations) - 1].operation
    operands = [*end.operands, token]
    ir.Operation.create(end.name, operands=operands, loc=end.location, ip=ir.InsertionPoint(end))
    end.erase()


def _extend_signature(function: Any) -> None:
    attributes, token = function.attributes, stablehlo.TokenType.get()
    before = attributes["function_type"].value
    after = ir.FunctionType.get([*before.inputs, token], [*before.results, token])
    attributes["function_type"] = ir.TypeAttr.get(after)
    for name in ("arg_attrs", "res_attrs"):
        if name in attributes:
            attributes[name] = ir.ArrayAttr.get([*attributes[name], ir.DictAttr.get({})])


def _attributes_with_token(op: Any) -> dict[str, Any] | None:
    """The attributes of an operation once it passes a token, or `None` if it cannot."""
    named = (op.attributes[idx] for idx in range(len(op.attributes)))
    attributes = {entry.name: entry.attr for entry in named}
    if op.name != "sdy.manual_computation":
        return attributes if op.name in (*CALLERS, *_PASSING, *_CAPTURING) else None
    sides = {
        name: sdy.TensorShardingPerValueAttr(attributes[name]).shardings
        for name in ("in_shardings", "out_shardings")
    }
    # Only the sharding of an operand or a result says which mesh the token is on.
    shardings = [sdy.TensorShardingAttr(each) for side in sides.values() for each in side]
    if not shardings:
        return None
    whole = sdy.TensorShardingAttr.get(shardings[0].mesh_or_ref, [])  # type: ignore[arg-type]
    for name, side in sides.items():
        attributes[name] = sdy.TensorShardingPerValueAttr.get([*side, whole])  # type: ignore[arg-type]
    return attributes
