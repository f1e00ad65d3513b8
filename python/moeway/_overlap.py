"""Exchanges that run beside other work.

The two are traced into one `jit` of a known name, called a *region*. Every transformation of JAX's
turns a `jit` into others of the same name, so the backward pass and a recomputation have regions
too, and no differentiation rule is needed here. Only when a region is lowered are its verbs
separated from the other work, and started first.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Primitive, jaxpr_as_fun
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from moeway import _primitives
from moeway._backends import lowering
from moeway._backends.cpu import exchange as cpu
from moeway._backends.cpu import overlap as cpu_overlap
from moeway._backends.device import all_axes_are_manual
from moeway._config import Config
from moeway._jax import phases, private
from moeway._jax.compat import usual_promotion, with_all_manual_axes

Result = TypeVar("Result")

#: Traces a region's verbs and the work beside them, in such a way that the verbs start first.
Arrangement = Callable[[phases.Evaluation, phases.Equations, phases.Equations], None]


def side_by_side(region: Callable[[], Result]) -> Result:
    """Calls `region()`. The verbs in it that depend on no other verb run at the same time as the
    work in it that does not depend on them."""

    # The lowering recognises a region by this function's name.
    def moeway_overlap() -> Result:
        return region()

    return jax.jit(moeway_overlap)()


def beside(exchange: Callable[[], Any], meanwhile: Callable[[], Any] | None) -> Any:
    """`exchange()`, or with a verb's `meanwhile=` the pair of that and `meanwhile()`."""
    if meanwhile is None:
        return exchange()
    if not callable(meanwhile):
        raise TypeError(
            f"meanwhile must be a function of no arguments, not {type(meanwhile).__name__}; "
            "write meanwhile=lambda: ..."
        )
    return side_by_side(lambda: (exchange(), _without_verbs(meanwhile)))


def _without_verbs(meanwhile: Callable[[], Any]) -> Any:
    """`meanwhile()`, which must call no verb. The check reads its jaxpr, because that shows even a
    verb inside a `jit` that was traced earlier."""
    traced, types = jax.make_jaxpr(lambda: meanwhile(), return_shape=True)()
    for eqn in filter(_is_verb, phases.nested(traced.eqns)):
        if eqn.primitive is not _primitives.verify_p:
            raise ValueError(
                f"the function passed as meanwhile= calls {eqn.primitive.name.replace('_', '.', 1)}"
                ", but it may call no verb; move that call before or after this one"
            )
    return jax.tree.unflatten(jax.tree.structure(types), jaxpr_as_fun(traced)())


def _is_verb(eqn: JaxprEqn) -> bool:
    return isinstance(eqn.params.get("config"), Config) and eqn.primitive is not _primitives.carry_p


def _holds_a_verb(eqn: JaxprEqn) -> bool:
    return any(map(_is_verb, phases.nested([eqn])))


def _may_end_the_launch(eqn: JaxprEqn) -> bool:
    """Whether it may raise, after which XLA would reuse the arrays of a call that is in flight."""
    return any(_is_verb(one) or "callback" in one.primitive.name for one in phases.nested([eqn]))


def _lower(ctx: Any, operands: Sequence[Any], region: ClosedJaxpr) -> Any:
    """Lowers a region so that its verbs start first, or gives `None` to have it lowered as an
    ordinary `jit`."""
    module = ctx.module_context
    platform, *other_platforms = ctx.platforms or module.platforms
    if other_platforms:
        return None

    def begin_of(eqn: JaxprEqn) -> lowering.Begin | None:
        if not _is_verb(eqn):
            return None
        primitive, config = eqn.primitive, eqn.params["config"]
        if primitive is not _primitives.combine_gradients_p:
            return lowering.in_two_phases(platform, primitive, config, module)
        multiplying = dataclasses.replace(config, with_products=True)
        begin = lowering.in_two_phases(platform, _primitives.dispatch_p, multiplying, module)
        return begin and functools.partial(_begin_gradients, begin, config)

    def waits_for_processes(eqn: JaxprEqn) -> bool:
        if not _is_verb(eqn) or eqn.primitive in (_primitives.route_p, _primitives.verify_p):
            return False
        return lowering.choose(platform, eqn.params["config"], module) is cpu.exchange

    arrange: Arrangement = functools.partial(_in_two_phases, begin_of)
    order = phases.split(region.jaxpr, lambda eqn: begin_of(eqn) is not None, _may_end_the_launch)
    # In one process the cores do the copying, so there is no wait to hide. Between processes the
    # order is kept by custom calls, which need every axis to be manual.
    if not order.calls and jax.process_count() > 1 and all_axes_are_manual():
        arrange = cpu_overlap.run
        order = phases.split(region.jaxpr, waits_for_processes, _holds_a_verb)
    if not order.calls or not order.work:
        return None

    @usual_promotion()
    def evaluate(*arguments: Any) -> list[Any]:
        evaluation = phases.Evaluation(region, arguments)
        evaluation.run(order.before)
        arrange(evaluation, order.calls, order.work)
        evaluation.run(order.after)
        return evaluation.read(region.jaxpr.outvars)

    return mlir.lower_fun(evaluate, multiple_results=True)(with_all_manual_axes(ctx), *operands)


def _begin_gradients(
    begin: lowering.Begin, config: Config, operands: Sequence[Any], results: Sequence[Any]
) -> tuple[list[jax.Array], lowering.Finish]:
    """Begins the dispatch in a combine's backward pass. Finishing it also sends its products back
    to their slots, as the gradient of the weights."""
    to_rows, to_weights = results
    products = jax.ShapeDtypeStruct(to_rows.shape[:1], to_weights.dtype)
    in_flight, finish = begin(operands, [to_rows, products])

    def finish_both(in_flight: list[jax.Array]) -> list[jax.Array]:
        rows, products = finish(in_flight)
        source, slots, weights = operands[:3]
        return [rows, _primitives.products_by_slot(source, slots, weights, products, config=config)]

    return in_flight, finish_both


def _in_two_phases(
    begin_of: Callable[[JaxprEqn], Any],
    evaluation: phases.Evaluation,
    calls: phases.Equations,
    work: phases.Equations,
) -> None:
    """Begins the calls, runs the work, and finishes the calls. Two optimization barriers keep XLA
    from changing that order."""
    begun = []
    for call in calls:
        avals: list[Any] = [var.aval for var in call.outvars]
        types = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals]
        begun.append(begin_of(call)(evaluation.read(call.invars), types))

    def tie(in_flight: Any, variables: list[Any]) -> Any:
        variables = [var for var in variables if isinstance(var.aval, jax.core.ShapedArray)]
        leaves, tree = jax.tree.flatten((in_flight, evaluation.read(variables)))
        tied = _identity_p.bind(*leaves, types=tuple(map(jax.typeof, leaves)), is_barrier=True)
        in_flight, values = jax.tree.unflatten(tree, tied)
        evaluation.write(variables, values)
        return in_flight

    in_flight = tie([arrays for arrays, _ in begun], phases.inputs(work))
    evaluation.run(work)
    in_flight = tie(in_flight, evaluation.outputs(work))
    for call, (_, finish), arrays in zip(calls, begun, in_flight, strict=True):
        wanted = tuple(var.aval for var in call.outvars)
        results = _identity_p.bind(*finish(arrays), types=wanted, is_barrier=False)
        evaluation.write(call.outvars, results)


def _lower_identity(ctx: Any, *operands: Any, types: Any, is_barrier: bool) -> Any:
    return stablehlo.OptimizationBarrierOp(operands).results if is_barrier else operands


#: Gives its operands back with these types. JAX's own barrier would make all of them vary alike,
#: and the equations that read them were traced for the types that they had.
_identity_p = Primitive("moeway_identity")
_identity_p.multiple_results = True
_identity_p.def_abstract_eval(lambda *_, types, is_barrier: list(types))
mlir.register_lowering(_identity_p, _lower_identity)

private.lower_jits_named("moeway_overlap", _lower)
