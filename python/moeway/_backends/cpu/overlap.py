"""Makes XLA's CPU runtime start an exchange between processes before the work beside it.

That runtime ignores barriers. It runs whatever has its operands, in the order in which they came,
and a thread that has begun a long product starts nothing else. So the order is put in as data.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from moeway._backends.device import place_of
from moeway._jax import phases
from moeway._jax.custom_call import custom_call

#: The empty steps between the verbs' tables and the work, which the verbs therefore overtake. They
#: also make a program longer than 8 steps, up to which XLA would run one step at a time.
_NUM_STEPS = 4


def run(evaluation: phases.Evaluation, calls: phases.Equations, work: phases.Equations) -> None:
    """Traces some verbs, and the work beside them."""
    operands, work_operands = phases.inputs(calls), phases.inputs(work)
    # The verbs of a later stage must not take a share of the link from those of this one.
    zero = _after(evaluation.read([*operands, *work_operands]))
    tables = list(dict.fromkeys(call.invars[0] for call in calls))
    evaluation.write(tables, [table + zero for table in evaluation.read(tables)])
    evaluation.run(calls)

    outputs = evaluation.outputs(work)
    # XLA may mix the collectives of a branch with those beside it, and those count as effects.
    if any(eqn.effects for eqn in work) or not all(_is_plain(var.aval) for var in outputs):
        evaluation.run(work)
    else:
        waited = evaluation.read(tables)
        for _ in range(_NUM_STEPS):
            waited = [_after(waited)]

        def never(*_: Any) -> list[Any]:
            return [ad.zeros_like_aval(var.aval) for var in outputs]

        values = evaluation.read(work_operands)
        results = jax.lax.cond(waited[0] == 0, evaluation.function(work), never, *values)
        evaluation.write(outputs, results)
    # If XLA gave one side a buffer that the other has used, it would make it wait for the other.
    in_use = [*operands, *work_operands, *evaluation.outputs(calls), *outputs]
    places = [place_of(call.params["config"]) for call in calls]
    _after([*evaluation.read(in_use), *places], has_side_effect=True)


def _after(values: Sequence[Any], has_side_effect: bool = False) -> jax.Array:
    """A zero that comes once the arrays among `values` have."""
    arrays = [x for x in values if _is_plain(jax.typeof(x))]
    zero = jnp.zeros((), jnp.int32)
    types = [jax.ShapeDtypeStruct(zero.shape, zero.dtype)]
    (result,) = custom_call("moeway_after", [zero, *arrays], types, has_side_effect=has_side_effect)
    return result


def _is_plain(aval: Any) -> bool:
    """Whether it is an array of numbers, which a custom call can take and zeros can stand for."""
    if not isinstance(aval, jax.core.ShapedArray):
        return False
    return aval.dtype != jax.dtypes.float0 and not jnp.issubdtype(aval.dtype, jax.dtypes.extended)
