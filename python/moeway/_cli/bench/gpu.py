"""Each verb on the AMD GPUs of this process, in the units of mori's benchmark."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import moeway
from moeway._backends.gpu import world as gpu_world
from moeway._cli.bench import report, timing, workload
from moeway._cli.bench.workload import AXIS, SHAPES, Options, Shape, Workload
from moeway._config import Layout, Rounding

#: mori publishes its bandwidth for this many tokens.
PREFILL_TOKENS = 4096
#: The calls by which the longer of two programs differs from the shorter.
NUM_CALLS = 16

NOTE = """GB/s is the bytes of the tokens that the average rank receives, its own included, over the
time; in either layout, a token counts once on each of its ranks. mori's dispatch includes
what route does here."""


def run(options: Options) -> Iterator[report.Table]:
    devices = [gpu for gpu in gpu_world.devices() if gpu.process_index == jax.process_index()]
    if not devices:
        yield report.Table("gpu", "AMD GPUs", [], "JAX finds none; see `python -m moeway doctor`.")
        return
    gpu_world.connect()
    title = f"{len(devices)} x {devices[0].device_kind}"
    if gpu_world.is_emulated():
        title = f"{len(devices)} EMULATED GPUs: these times say nothing about hardware"
    verbs, programs = [], []
    for name in options.shapes:
        report.progress(f"GPUs: {name}")
        work = workload.make(shape_of(name, len(devices)), devices)
        labels = {"shape": name, "tokens": work.shape.num_tokens}
        for layout in ("rank", "expert"):
            verbs += [{**labels, "layout": layout, **row} for row in _verbs(work, layout, options)]
        programs.append({**labels, **_programs(work, options)})
    yield report.Table("gpu", title, verbs, NOTE)
    yield report.Table("gpu programs", f"whole programs, for each layer; {title}", programs)


def shape_of(name: str, num_gpus: int) -> Shape:
    """One of the shapes, with the tokens that mori's figures are for."""
    shape = SHAPES[name]
    return shape._replace(
        num_tokens=PREFILL_TOKENS if name == "prefill" else shape.num_tokens,
        num_experts=num_gpus * math.ceil(shape.num_experts / num_gpus),
    )


def _programs(work: Workload, options: Options) -> report.Row:
    """Round trips from the launch to the result, beside XLA's own collectives."""
    ways: dict[str, Any] = {"once": {}, "twice": {"rounding": "twice"}, "xla": {"backend": "xla"}}
    contenders = {}
    for name, way in ways.items():
        per_rank = functools.partial(workload.with_moeway, **way)
        contenders[f"{name} µs"] = work.forward(per_rank)
        contenders[f"{name}, both ways µs"] = work.both_ways(per_rank)
    times = timing.race_layers(contenders, options.rounds)
    gpu_world.check()
    return {name: 1000 * time for name, time in times.items()}


def _verbs(work: Workload, layout: Layout, options: Options) -> Iterator[report.Row]:
    def route(ids: jax.Array, rounding: Rounding = "once") -> moeway.Routing:
        return moeway.route(
            ids,
            num_experts=work.shape.num_experts,
            axis_name=AXIS,
            capacity=work.capacity if layout == "expert" else None,
            layout=layout,
            rounding=rounding,
            backend="native",
        )

    def round_trip(_: Workload, x: jax.Array, ids: jax.Array) -> Any:
        routing = route(ids)
        rows = moeway.dispatch(x, routing)
        num_copies = moeway.combine(jnp.ones_like(rows[:, :1]), routing)
        return routing, route(ids, "twice"), rows, moeway.combine(rows, routing) / num_copies

    x, ids, _ = work.operands
    routing, twice, rows, back = jax.jit(work.sharded(round_trip))(x, ids)
    workload.check(back, x, 0.02)
    owners = np.asarray(ids) // (work.shape.num_experts // work.num_ranks)
    num_pairs = (owners[..., None] == np.arange(work.num_ranks)).any(axis=1).sum()
    num_values = float(num_pairs) / work.num_ranks * work.shape.hidden

    def moving(
        verb: Callable[..., jax.Array],
        name: str,
        array: jax.Array,
        routing: moeway.Routing = routing,
        **wire: Any,
    ) -> report.Row:
        def step(zero: jax.Array, array: jax.Array, routing: moeway.Routing) -> jax.Array:
            routing = dataclasses.replace(routing, source=routing.source + zero)
            return jnp.isnan(verb(array, routing, **wire)[0, 0]).astype(jnp.int32)

        time = _microseconds(work, step, (array, routing), options.rounds)
        return {"verb": name, "µs": time, "GB/s": num_values * array.dtype.itemsize / time / 1e3}

    def routing_step(zero: jax.Array, ids: jax.Array) -> jax.Array:
        return (route(ids + zero).num_rows[0] < 0).astype(jnp.int32)

    yield {"verb": "route", "µs": _microseconds(work, routing_step, (ids,), options.rounds)}
    yield moving(moeway.dispatch, "dispatch bfloat16", x)
    yield moving(moeway.dispatch, "dispatch float8", x.astype(jnp.float8_e4m3fnuz))
    yield moving(moeway.combine, "combine bfloat16", rows)
    yield moving(moeway.combine, 'combine wire="fp8"', rows, wire="fp8")
    if layout == "expert":
        yield moving(moeway.combine, 'combine rounding="twice"', rows, twice)


def _microseconds(
    work: Workload, step: Callable[..., jax.Array], operands: Any, rounds: int
) -> float:
    """The time of one more `step` in a program, which leaves out the cost of a launch.

    Each step takes a zero that the one before it computed, so that XLA cannot merge or drop it.
    """

    def chain(num_calls: int) -> Callable[[], Any]:
        def per_rank(_: Workload, *operands: Any) -> jax.Array:
            zero = jnp.int32(0)
            for _idx in range(num_calls):
                zero = step(zero, *operands)
            return zero[None]

        program = jax.jit(work.sharded(per_rank))
        return lambda: program(*operands)

    times = timing.race({"short": chain(1), "long": chain(1 + NUM_CALLS)}, rounds)
    gpu_world.check()
    return 1000 * (times["long"] - times["short"]) / NUM_CALLS
