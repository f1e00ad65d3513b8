"""`chunks=` and `meanwhile=` between two hosts, over a link that is as slow as the experts."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import PartitionSpec as P

import moeway
from moeway._cli import namespaces
from moeway._cli.bench import hosts, workers, workload
from moeway._cli.bench.report import Row, Table, progress
from moeway._cli.bench.timing import race
from moeway._cli.bench.workload import AXIS, SLACK, Options, Shape, swiglu

SHAPE = Shape(num_tokens=2048, hidden=1024, top_k=2, num_experts=8)
EXPERT_WIDTH = 1024
#: The shared expert must outlast a dispatch, which takes half as long as the routed experts.
SHARED_WIDTH = 1536
CHUNKS = 4
#: The link's first speed, in bits a second, and the times that it is corrected.
_FIRST_RATE, _NUM_CORRECTIONS = 200e6, 2
_TITLE = "Overlap, 2 hosts of one rank and one core"
_NOTE = (
    "The link is set so that the exchange takes as long as the experts. If the two times differ\n"
    "much, the machine's load changed during the run."
)

Contenders = Mapping[str, Callable[[], Any]]


def run(options: Options) -> Iterator[Table]:
    """Yields the table of a layer in parts, and that of a dispatch beside a shared expert."""
    if obstacle := hosts.obstacle() or namespaces.obstacle_to_slowing():
        yield Table("overlap_chunks", _TITLE, [], f"It is left out: {obstacle}")
        return
    progress("2 hosts, overlap")
    with namespaces.hosts(2) as made:
        layer, dispatch = workers.run(
            measure,
            options.rounds,
            processes=2,
            prefixes=[[*host.prefix, *workers.on_core(i)] for i, host in enumerate(made.hosts)],
            coordinator=f"{made.address(0)}:7000",
            env={"MOEWAY_INTERFACE": "eth0"},
        )
    yield Table("overlap_chunks", f"{_TITLE}: a layer", [layer], _NOTE)
    yield Table("overlap_meanwhile", f"{_TITLE}: a dispatch and a shared expert", [dispatch])


def measure(rounds: int) -> list[Row]:
    """In each process."""
    contenders, line_up = _contenders(), workers.line_up()

    def slowest(names: list[str], rounds: int, warm_ups: int) -> dict[str, float]:
        best = race({name: contenders[name] for name in names}, rounds, line_up, warm_ups)
        of_all = multihost_utils.process_allgather(np.array([*best.values()]))
        return dict(zip(names, of_all.max(axis=0).tolist(), strict=True))

    rate, experts = _FIRST_RATE, slowest(["experts"], rounds, 1)["experts"]
    for _ in range(_NUM_CORRECTIONS):
        namespaces.slow_own_link(rate)
        rate *= slowest(["exchange"], 2, 1)["exchange"] / experts
    namespaces.slow_own_link(rate)

    times = slowest(list(contenders), rounds, 1)
    parts = f"chunks={CHUNKS}"
    hidden = times["dispatch"] + times["shared expert"] - times["meanwhile"]
    layer = {f"{name} ms": times[name] for name in ("experts", "exchange", "chunks=1", parts)}
    dispatch = {f"{name} ms": times[name] for name in ("dispatch", "shared expert", "meanwhile")}
    return [
        {"link Mbit/s": rate / 1e6, **layer, f"{parts} / 1": times[parts] / times["chunks=1"]},
        {**dispatch, "hidden %": 100 * hidden / times["dispatch"]},
    ]


def _contenders() -> Contenders:
    """Programs that have been compiled, and seen to agree."""
    work, rng = workload.make(SHAPE, jax.devices()), np.random.default_rng(1)
    x, ids, weights = work.operands

    def matrices(count: int, width: int) -> list[jax.Array]:
        up, down = (count, SHAPE.hidden, width), (count, width, SHAPE.hidden)
        drawn = (rng.standard_normal(shape, np.float32) / 32 for shape in (up, up, down))
        return [work.put(matrix.astype(jnp.bfloat16)) for matrix in drawn]

    params, shared = matrices(SHAPE.num_experts, EXPERT_WIDTH), matrices(2, SHARED_WIDTH)
    options: dict[str, Any] = {"axis_name": AXIS, "capacity_factor": SLACK, "backend": "native"}

    def layer(experts: Any, chunks: int) -> Callable[[], Any]:
        moe = functools.partial(moeway.moe, experts, mesh=work.mesh, chunks=chunks, **options)
        return functools.partial(jax.jit(moe), params, x, ids, weights)

    def on_ranks(function: Callable[..., Any], *operands: Any) -> Callable[[], Any]:
        mapped = jax.shard_map(function, mesh=work.mesh, in_specs=P(AXIS), out_specs=P(AXIS))
        return functools.partial(jax.jit(mapped), *operands)

    def shared_expert(shared: Any, x: jax.Array) -> jax.Array:
        gate, up, down = (matrix[0] for matrix in shared)
        return (jax.nn.silu(x @ gate) * (x @ up)) @ down

    def together(shared: Any, x: jax.Array, routing: moeway.Routing) -> Any:
        return moeway.dispatch(x, routing, meanwhile=lambda: shared_expert(shared, x))

    route = functools.partial(moeway.route, num_experts=SHAPE.num_experts, **options)
    routing = on_ranks(route, ids)()
    dispatch = on_ranks(moeway.dispatch, x, routing)
    contenders = {
        "experts": on_ranks(swiglu, params, dispatch(), routing.group_sizes),
        "exchange": layer(lambda _, rows, sizes: workload.expert(rows), 1),
        "chunks=1": layer(swiglu, 1),
        f"chunks={CHUNKS}": layer(swiglu, CHUNKS),
        "dispatch": dispatch,
        "shared expert": on_ranks(shared_expert, shared, x),
        "meanwhile": on_ranks(together, shared, x, routing),
    }
    workload.check(contenders[f"chunks={CHUNKS}"](), contenders["chunks=1"](), 0.02)
    for got, name in zip(contenders["meanwhile"](), ("dispatch", "shared expert"), strict=True):
        workload.check(got, contenders[name](), 0)
    return contenders
