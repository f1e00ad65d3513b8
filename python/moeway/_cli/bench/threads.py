"""The verbs on the CPU devices of one process."""

import functools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

import moeway
from moeway._cli.bench import peers, wire, workers, workload
from moeway._cli.bench.report import Row, Table, progress
from moeway._cli.bench.timing import copy_limit, race_layers
from moeway._cli.bench.workload import AXIS, SHAPES, Options, Shape, Workload, with_moeway

#: The table that the chart draws.
HEADLINE = "threads_2_ranks"
PEERS = {"all_gather": peers.with_all_gather, "all_to_all": peers.with_all_to_all}


def run(options: Options) -> Iterator[Table]:
    """Yields each table as soon as it is measured."""
    shapes, rounds = options
    few = max(1, rounds // 3)
    tables = [
        (HEADLINE, "Round trip, 2 ranks in one process", forward, 2, shapes, rounds),
        ("threads_8_ranks", "Round trip, 8 ranks in one process", forward, 8, shapes, few),
        ("threads_backward", "Forward and backward, 2 ranks", backward, 2, shapes, few),
        (
            "threads_skew",
            "Round trip with a real model's routing, 4 ranks",
            skew,
            4,
            ["granite"],
            few,
        ),
        ("threads_scaling", "Ten times the tokens, 2 ranks", scaling, 2, shapes[:2], few),
    ]
    for key, title, measure, num_ranks, names, num_rounds in tables:
        rows = []
        for name in names:
            progress(f"one process, {num_ranks} ranks, {name}: {measure.__name__}")
            row = workers.run(measure, name, num_rounds, devices=num_ranks)
            rows.append({"shape": name, **row})
        yield Table(key, title, rows)
    yield from wire.run(shapes[0], rounds)


def forward(name: str, rounds: int) -> Row:
    """moeway with a tight and with the default capacity, both peers, and the copy limit."""
    return _forward(workload.make(SHAPES[name], jax.devices()), rounds)


def skew(_name: str, rounds: int) -> Row:
    """The same with the routing and the sizes of granite-3.1-1b-a400m."""
    ids, num_ranks = np.load(workload.REAL_ROUTING), jax.device_count()
    shape = Shape(len(ids) // num_ranks, 1024, ids.shape[1], 32)
    work = workload.make(shape, jax.devices(), ids[: num_ranks * shape.num_tokens].astype(int))
    load = np.bincount(ids.ravel(), minlength=shape.num_experts)
    return {**_forward(work, rounds), "busiest expert / mean": float(load.max() / load.mean())}


def backward(name: str, rounds: int) -> Row:
    """The round trip with the gradients of the tokens and the weights."""
    work = workload.make(SHAPES[name], jax.devices())
    layers = {"moeway": with_moeway, **PEERS}
    return _beside_peers(race_layers({key: work.both_ways(f) for key, f in layers.items()}, rounds))


def scaling(name: str, rounds: int) -> Row:
    """Time and memory at the usual number of tokens, and at ten times as many."""
    shape = SHAPES[name]
    usual = workload.make(shape, jax.devices())
    tenfold = workload.make(shape._replace(num_tokens=10 * shape.num_tokens), jax.devices())
    row = race_layers(
        {"1x ms": usual.forward(with_moeway), "10x ms": tenfold.forward(with_moeway)}, rounds
    )
    row["10x / 1x"] = row["10x ms"] / row["1x ms"]
    return {
        **row,
        "1x extra memory %": _extra_memory(usual),
        "10x extra memory %": _extra_memory(tenfold),
    }


def _forward(work: Workload, rounds: int) -> Row:
    layers = {"moeway": with_moeway, **PEERS}
    contenders = {key: work.forward(layer) for key, layer in layers.items()}
    copy = copy_limit(work.shape, work.num_ranks)
    default = work.forward(functools.partial(with_moeway, capacity=None))
    rounds = workload.rounds_for(work.shape, rounds)
    times = race_layers({**contenders, "copy limit": copy, "default": default}, rounds)
    limit, at_default = times.pop("copy limit"), times.pop("default")
    return {
        **_beside_peers(times),
        "copy limit ms": limit,
        "moeway / limit": times["moeway"] / limit,
        "default capacity / tight": at_default / times["moeway"],
    }


def _beside_peers(times: dict[str, float]) -> Row:
    speed_up = min(times[peer] for peer in PEERS) / times["moeway"]
    return {**{f"{key} ms": time for key, time in times.items()}, "speed-up": speed_up}


def _extra_memory(work: Workload) -> float:
    """The peak of resident memory in a round trip, beyond the verbs' operands and results, as a
    percentage of those. Padding that is never touched does not count in moeway's favour."""

    def verbs(work: Workload, x: jax.Array, ids: jax.Array, weights: jax.Array) -> Any:
        experts = work.shape.num_experts
        routing = moeway.route(ids, num_experts=experts, axis_name=AXIS, capacity=work.capacity)
        rows = moeway.dispatch(x, routing)
        return routing, rows, moeway.combine(rows, routing, weights)

    def kib(field: str) -> int:
        return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    program = jax.jit(work.sharded(verbs)).lower(*work.operands).compile()
    # The first results are kept, so that the second get memory that is not yet resident.
    kept = [jax.block_until_ready(program(*work.operands))]
    Path("/proc/self/clear_refs").write_text("5")
    before = kib("VmRSS")
    kept.append(jax.block_until_ready(program(*work.operands)))
    routing, rows, out = kept[-1]
    used_rows = int(np.sum(routing.num_rows)) * rows.nbytes // len(rows)
    results = used_rows + sum(leaf.nbytes for leaf in jax.tree.leaves((routing, out)))
    operands = sum(operand.nbytes for operand in work.operands)
    return 100 * max(0, 1024 * (kib("VmHWM") - before) - results) / (operands + results)
