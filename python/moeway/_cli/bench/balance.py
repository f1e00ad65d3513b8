"""What each way to meet a skewed routing does to the load, and to the time of a whole layer."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import moeway
from moeway._cli.bench import workers, workload
from moeway._cli.bench.report import Row, Table, progress
from moeway._cli.bench.timing import race
from moeway._cli.bench.workload import AXIS, REAL_ROUTING, SLACK, Options, Shape, swiglu

#: The layer of granite-3.1-1b-a400m, with the tokens of a prefill.
SHAPE, EXPERT_WIDTH = Shape(1024, 1024, 8, 32), 512
_EXPERT_BYTES = 3 * SHAPE.hidden * EXPERT_WIDTH * 2
_LOAD_NOTE = (
    "'busiest' counts the rows that a rank computes. 'weights' is what all ranks fetch in a call.\n"
    "The placement has one more group than a rank has experts, and is fitted to this very routing."
)


def run(options: Options) -> Iterator[Table]:
    """Yields the loads, and then the times."""
    progress("the load of 8 ranks")
    title = f"The load of 8 ranks, with a capacity of {SLACK} times the mean where one is needed"
    yield Table("balance", title, workers.run(loads, devices=8), _LOAD_NOTE)

    progress("a whole layer in 2 processes")
    prefixes = [workers.on_core(idx) for idx in range(2)]
    row = workers.run(times, options.rounds, processes=2, prefixes=prefixes)
    title = "A whole layer in 2 processes of one core each, when 90% of the rows want one rank"
    yield Table("balance_layer", title, [row])


def loads() -> list[Row]:
    """Each choice on a recorded routing, and on one whose busiest rank has 3 times the mean."""
    mesh, recorded = Mesh(jax.devices(), AXIS), np.load(REAL_ROUTING).astype(np.int32)
    num_local = SHAPE.num_experts // mesh.size
    skewed = _crowded(len(recorded), num_local, 3 / mesh.size)

    def load_of(ids: np.ndarray, **options: Any) -> moeway.Load:
        options |= {"num_experts": SHAPE.num_experts, "mesh": mesh, "return_routing": True}
        layer = functools.partial(moeway.moe, lambda _, rows, sizes: rows, (), axis_name=AXIS)
        _, routing = jax.jit(lambda: layer(jnp.ones(len(ids)), jnp.array(ids), None, **options))()
        return moeway.expert_load(routing)

    rows = []
    for name, ids in ("granite", recorded), ("3 times", skewed):
        table = load_of(ids).suggested_placement(num_local + 1)
        tight = {"capacity_factor": SLACK, "on_overflow": "trim"}
        choices: dict[str, dict[str, Any]] = {
            "default": {},
            "trim": tight,
            "repeat": {"on_overflow": "repeat"},
            "spares": {"spares": num_local},
            "placement": {"placement": table, **tight},
        }
        for choice, options in choices.items():
            load, mean = load_of(ids, **options), ids.size / mesh.size
            num_fetched = 0 if load.borrowed is None else load.borrowed.sum()
            row = {"routing": name, "choice": choice, "busiest rows": int(load.per_rank.max())}
            row["busiest / mean"] = float(load.per_rank.max() / mean)
            row["weights MB"] = float(num_fetched * _EXPERT_BYTES / 1e6)
            rows.append({**row, "dropped rows": int(ids.size - load.per_rank.sum())})
    return rows


def times(rounds: int) -> Row:
    """The even layer has no spares, and exactly the capacity that it needs."""
    mesh, rng = Mesh(jax.devices(), AXIS), np.random.default_rng(0)
    num_tokens, num_local = mesh.size * SHAPE.num_tokens, SHAPE.num_experts // mesh.size

    def put(x: np.ndarray) -> jax.Array:
        return jax.make_array_from_callback(x.shape, NamedSharding(mesh, P(AXIS)), x.__getitem__)

    def normal(*shape: int) -> jax.Array:
        return put((rng.standard_normal(shape, np.float32) / 16).astype(jnp.bfloat16))

    up, down = (SHAPE.hidden, EXPERT_WIDTH), (EXPERT_WIDTH, SHAPE.hidden)
    params = [normal(SHAPE.num_experts, *shape) for shape in (up, up, down)]
    x, weights = normal(num_tokens, SHAPE.hidden), normal(num_tokens, SHAPE.top_k)

    def layer(share: float, **options: Any) -> functools.partial[jax.Array]:
        program = jax.jit(
            functools.partial(moeway.moe, swiglu, axis_name=AXIS, mesh=mesh, **options)
        )
        ids = put(_crowded(num_tokens, num_local, share))
        return functools.partial(program, params, x, ids, weights)

    contenders = {
        "even": layer(0.5, capacity_factor=1),
        "default": layer(0.9),
        "repeat": layer(0.9, on_overflow="repeat"),
        "spares": layer(0.9, spares=num_local),
    }
    for name in "repeat", "spares":
        workload.check(contenders[name](), contenders["default"](), 0.02)
    best = race(contenders, rounds, workers.line_up())
    row = {f"{name} ms": time for name, time in best.items()}
    return {
        **row,
        **{f"{name} / even": best[name] / best["even"] for name in ("default", "spares")},
    }


def _crowded(num_tokens: int, num_local: int, share: float) -> np.ndarray:
    """Random ids, distinct within a token, that give the first rank that share of all rows."""
    rng, top_k = np.random.default_rng(0), SHAPE.top_k
    num_first = np.diff(np.round(np.arange(num_tokens + 1) * share * top_k))[:, None]
    first = rng.random((num_tokens, num_local)).argsort()
    others = num_local + rng.random((num_tokens, SHAPE.num_experts - num_local)).argsort()
    slots = np.arange(top_k)
    return np.where(slots < num_first, first[:, slots % num_local], others[:, :top_k]).astype(
        np.int32
    )
