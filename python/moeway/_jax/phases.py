"""Reorders a jaxpr so that some slow calls start early, with independent work right after them."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, jaxpr_as_fun

Equations = Sequence[JaxprEqn]


@dataclasses.dataclass(frozen=True)
class Phases:
    """All the equations of a jaxpr, in four runs that can be evaluated one after another."""

    #: The equations that the calls depend on.
    before: Equations
    #: The calls. None of them depends on another.
    calls: Equations
    #: The equations that can run while the calls do.
    work: Equations
    #: All the rest.
    after: Equations


def split(
    jaxpr: Jaxpr, is_call: Callable[[JaxprEqn], bool], must_wait: Callable[[JaxprEqn], bool]
) -> Phases:
    """Splits a jaxpr around the calls that depend on no other call.

    An equation for which `must_wait` is true is never put in `work`. Effects keep their order.
    """
    eqns, makers, last_effect = jaxpr.eqns, dict[Any, int](), set[int]()
    needs: list[set[int]] = []
    for idx, eqn in enumerate(eqns):
        needs.append({makers[var] for var in _variables(eqn.invars) if var in makers})
        makers.update(dict.fromkeys(eqn.outvars, idx))
        if eqn.effects:
            needs[idx] |= last_effect
            last_effect = {idx}

    calls, behind = set[int](), set[int]()
    for idx, eqn in enumerate(eqns):
        if needs[idx] & behind or is_call(eqn):
            calls |= set() if needs[idx] & behind else {idx}
            behind.add(idx)
    ahead = set(calls)
    for idx in reversed(range(len(eqns))):
        if idx in ahead:
            ahead |= needs[idx]
    for idx, eqn in enumerate(eqns):
        if idx not in ahead and (needs[idx] & behind or must_wait(eqn)):
            behind.add(idx)
    runs = ahead - calls, calls, set(range(len(eqns))) - ahead - behind, behind - calls
    return Phases(*([eqns[idx] for idx in sorted(run)] for run in runs))


def nested(eqns: Equations) -> Iterator[JaxprEqn]:
    """Some equations, and all those inside them."""
    for eqn in eqns:
        yield eqn
        for param in eqn.params.values():
            for value in param if isinstance(param, tuple | list) else [param]:
                if isinstance(value, Jaxpr | ClosedJaxpr):
                    yield from nested(value.eqns)


def inputs(eqns: Equations) -> list[Any]:
    """The variables that some equations read and do not make."""
    made = {var for eqn in eqns for var in eqn.outvars}
    read = dict.fromkeys(var for eqn in eqns for var in _variables(eqn.invars))
    return [var for var in read if var not in made]


def _variables(atoms: Iterable[Any]) -> Iterator[Any]:
    return (atom for atom in atoms if not isinstance(atom, Literal))


class Evaluation:
    """The values of a jaxpr's variables, as runs of its equations are traced."""

    def __init__(self, closed: ClosedJaxpr, arguments: Sequence[Any]) -> None:
        self._jaxpr = closed.jaxpr
        self._values: dict[Any, Any] = {}
        self.write([*closed.jaxpr.constvars, *closed.jaxpr.invars], [*closed.consts, *arguments])

    def read(self, atoms: Iterable[Any]) -> list[Any]:
        return [
            jnp.asarray(atom.val) if isinstance(atom, Literal) else self._values[atom]
            for atom in atoms
        ]

    def write(self, variables: Iterable[Any], values: Iterable[Any]) -> None:
        self._values.update(zip(variables, values, strict=True))

    def outputs(self, eqns: Equations) -> list[Any]:
        """The variables that some equations make for the others, or for the caller."""
        own = set(map(id, eqns))
        others = [eqn for eqn in self._jaxpr.eqns if id(eqn) not in own]
        wanted = {*inputs(others), *_variables(self._jaxpr.outvars)}
        return [var for eqn in eqns for var in eqn.outvars if var in wanted]

    def function(self, eqns: Equations) -> Callable[..., list[Any]]:
        """The equations as a function, which takes their `inputs` and returns their `outputs`."""
        names = self._jaxpr.debug_info.with_unknown_names()
        part = Jaxpr((), inputs(eqns), self.outputs(eqns), eqns, debug_info=names)
        return jaxpr_as_fun(ClosedJaxpr(part, ()))

    def run(self, eqns: Equations) -> None:
        self.write(self.outputs(eqns), self.function(eqns)(*self.read(inputs(eqns))))
