"""Each verb on the AMD GPUs of this process, in the units of mori's benchmark."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import moeway
from moeway._backends.gpu import world as gpu_world
from moeway._cli.bench import report, timing, workload
from moeway._cli.bench.workload import AXIS, SHAPES, Options, Workload

#: mori publishes its bandwidth for this many tokens.
PREFILL_TOKENS = 4096
#: The calls by which the longer of two programs differs from the shorter.
NUM_CALLS = 16

NOTE = """GB/s is the bytes of the rows that the average rank receives, its own included, over the
time; a token has one row on each of its ranks. mori's dispatch includes what route does here."""


def run(options: Options) -> Iterator[report.Table]:
    devices = [gpu for gpu in gpu_world.devices() if gpu.process_index == jax.process_index()]
    if not devices:
        yield report.Table("gpu", "AMD GPUs", [], "JAX finds none; see `python -m moeway doctor`.")
        return
    gpu_world.connect()
    title = f"{len(devices)} x {devices[0].device_kind}"
    if gpu_world.is_emulated():
        title = f"{len(devices)} EMULATED GPUs: these times say nothing about hardware"
    rows = []
    for name in options.shapes:
        report.progress(f"GPUs: {name}")
        shape = SHAPES[name]
        shape = shape._replace(
            num_tokens=PREFILL_TOKENS if name == "prefill" else shape.num_tokens,
            num_experts=len(devices) * math.ceil(shape.num_experts / len(devices)),
        )
        work = workload.make(shape, devices)
        rows += [
            {"shape": name, "tokens": shape.num_tokens, **row} for row in _verbs(work, options)
        ]
    yield report.Table("gpu", title, rows, NOTE)


def _verbs(work: Workload, options: Options) -> Iterator[report.Row]:
    def route(ids: jax.Array) -> moeway.Routing:
        return moeway.route(
            ids, num_experts=work.shape.num_experts, axis_name=AXIS, layout="rank", backend="native"
        )

    def round_trip(_: Workload, x: jax.Array, ids: jax.Array) -> Any:
        routing = route(ids)
        rows = moeway.dispatch(x, routing)
        num_copies = moeway.combine(jnp.ones_like(rows[:, :1]), routing)
        return routing, rows, moeway.combine(rows, routing) / num_copies

    x, ids, _ = work.operands
    routing, rows, back = jax.jit(work.sharded(round_trip))(x, ids)
    workload.check(back, x, 0.02)
    num_values = float(np.mean(routing.num_rows)) * work.shape.hidden

    def moving(
        verb: Callable[..., jax.Array], name: str, array: jax.Array, **wire: Any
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
