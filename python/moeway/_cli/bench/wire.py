"""What quantising costs in one process, where it saves no traffic."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, get_args

import jax
import jax.numpy as jnp

import moeway
from moeway._cli.bench import workers, workload
from moeway._cli.bench.report import Row, Table, progress
from moeway._cli.bench.timing import race_layers
from moeway._cli.bench.workload import AXIS, LAYERS, SHAPES, Workload, with_moeway
from moeway._config import Wire


def run(name: str, rounds: int) -> Iterator[Table]:
    """Yields each table as soon as it is measured."""
    for key, title, measure in (
        ("threads_wire", "Round trip with wire=", round_trip),
        ("threads_quantized", "Dispatch with dequantize=False", dispatch),
    ):
        progress(f"one process, 2 ranks, {name}: {title.lower()}")
        row = workers.run(measure, name, rounds, devices=2)
        yield Table(key, f"{title}, 2 ranks", [{"shape": name, **row}])


def round_trip(name: str, rounds: int) -> Row:
    """Both directions in each format, beside neither."""
    work = workload.make(SHAPES[name], jax.devices())
    return _race(lambda wire: work.forward(functools.partial(with_moeway, wire=wire), 0.5), rounds)


def dispatch(name: str, rounds: int) -> Row:
    """A route and a dispatch that leaves the rows quantised, beside a plain one."""
    work = workload.make(SHAPES[name], jax.devices())

    def contender(wire: Wire | None) -> Callable[[], Any]:
        program = jax.jit(work.sharded(functools.partial(_dispatches, wire=wire)))
        rows, tokens = program(*work.operands)
        workload.check(rows, tokens, 0.3)
        return lambda: program(*work.operands)

    return _race(contender, rounds)


def _dispatches(
    work: Workload, x: jax.Array, ids: jax.Array, _: jax.Array, wire: Wire | None
) -> tuple[jax.Array, jax.Array]:
    """`LAYERS` dispatches. It gives the first row of each, and the token that belongs there."""
    num_experts = work.shape.num_experts

    def layer(x: jax.Array, idx: jax.Array) -> tuple[jax.Array, Any]:
        routing = moeway.route(
            (ids + idx) % num_experts,
            num_experts=num_experts,
            axis_name=AXIS,
            capacity=work.capacity,
        )
        # Tied to the layer, the tokens cannot be quantised once for all.
        x, _ = jax.lax.optimization_barrier((x, idx))
        rows = moeway.dispatch(x, routing, wire=wire, dequantize=wire is None)
        first = jax.tree.map(lambda leaf: leaf[:1], rows)
        return x, (first.dequantize() if wire else first, routing.source[0])

    rows, sources = jax.lax.scan(layer, x, jnp.arange(LAYERS))[1]
    tokens = jax.lax.all_gather(x[:, :32], AXIS, tiled=True)[sources]
    return rows[:, 0, :32], tokens


def _race(contender: Callable[[Wire | None], Callable[[], Any]], rounds: int) -> Row:
    times = race_layers(
        {wire or "plain": contender(wire) for wire in (None, *get_args(Wire))}, rounds
    )
    plain = times.pop("plain")
    return {"plain ms": plain, **{f"{wire} / plain": time / plain for wire, time in times.items()}}
