"""Makes XLA's CPU runtime start an exchange between processes before the work beside it.

That runtime ignores barriers. It runs operations in the order in which their operands become ready,
and a thread that has begun a long product starts nothing else. So the order is imposed through
data: the work goes in a branch, whose predicate is ready just after the verbs' operands are.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from moeway._backends.device import place_of
from moeway._jax import phases
from moeway._jax.custom_call import custom_call

#: How many empty calls lie between the verbs' tables and the work's predicate, so that the verbs
#: become ready first. They also make the program longer than 8 operations, up to which XLA would
#: run one at a time.
_NUM_STEPS = 4


def run(evaluation: phases.Evaluation, calls: phases.Equations, work: phases.Equations) -> None:
    """Traces some verbs, and the work beside them."""
    operands, work_operands = phases.inputs(calls), phases.inputs(work)
    # The verbs wait for the work's operands too. Otherwise those of a later stage of `chunks=`
    # could start early, and take a share of the link from those of the stage before.
    zero = _after(evaluation.read([*operands, *work_operands]))
    tables = list(dict.fromkeys(call.invars[0] for call in calls))
    evaluation.write(tables, [table + zero for table in evaluation.read(tables)])
    evaluation.run(calls)

    outputs = evaluation.outputs(work)
    # XLA may mistake a collective inside a branch for one outside it. Collectives count as effects,
    # so work that has any stays out of the branch.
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
    # A last call keeps all these arrays alive. If XLA reused a buffer of the verbs for the work, or
    # the reverse, it would make one wait for the other.
    in_use = [*operands, *work_operands, *evaluation.outputs(calls), *outputs]
    places = [place_of(call.params["config"]) for call in calls]
    _after([*evaluation.read(in_use), *places], has_side_effect=True)


def _after(values: Sequence[Any], has_side_effect: bool = False) -> jax.Array:
    """A zero that is ready once the arrays among `values` are."""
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
