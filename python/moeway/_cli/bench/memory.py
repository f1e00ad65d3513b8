"""The temporaries of DeepSeek-V3's layer on 64 ranks. It is compiled, and never run."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import moeway
from moeway._backends import xla
from moeway._cli.bench import workers
from moeway._cli.bench.report import Row, Table, progress
from moeway._cli.bench.workload import AXIS, SLACK, Options, Shape, swiglu

NUM_RANKS = 64
SHAPE, EXPERT_WIDTH = Shape(4096, 7168, 8, 256), 2048
CHOICES: dict[str, dict[str, Any]] = {
    "default": {"capacity": NUM_RANKS * SHAPE.num_tokens * SHAPE.num_experts // NUM_RANKS},
    "trim": {"capacity_factor": SLACK, "on_overflow": "trim"},
    "repeat": {"on_overflow": "repeat"},
    "spares=4": {"spares": 4},
}
_NOTE = (
    "By memory_analysis, for one device. 'ragged' is what the XLA back end gives a GPU,\n"
    "compiled for the CPU with an opaque call in place of ragged_all_to_all, so it is an estimate."
)


def run(_options: Options) -> Iterator[Table]:
    """Yields the one table."""
    rows = []
    for name in CHOICES:
        progress(f"memory, {name}")
        rows.append(workers.run(measure, name, devices=NUM_RANKS))
    title = f"Temporaries of DeepSeek-V3's layer on {NUM_RANKS} ranks, forward and backward"
    yield Table("memory", title, rows, _NOTE)


def measure(name: str) -> Row:
    """One way to choose the capacity, on each back end."""
    native, dense = (_temporaries(backend=it, **CHOICES[name]) for it in ("native", "xla"))
    with _as_for_a_gpu():
        ragged = _temporaries(backend="xla", **CHOICES[name])
    sizes = {"native GiB": native, "xla, dense GiB": dense, "xla, ragged GiB": ragged}
    return {"capacity": name, **sizes, "ragged / native": ragged / native}


def _temporaries(**options: Any) -> float:
    num_tokens, hidden, top_k, num_experts = SHAPE
    mesh = Mesh(jax.devices(), AXIS)
    array = functools.partial(jax.ShapeDtypeStruct, sharding=NamedSharding(mesh, P(AXIS)))
    up, down = (num_experts, hidden, EXPERT_WIDTH), (num_experts, EXPERT_WIDTH, hidden)
    params = [array(shape, jnp.bfloat16) for shape in (up, up, down)]
    x, slots = (
        array((NUM_RANKS * num_tokens, hidden), jnp.bfloat16),
        (NUM_RANKS * num_tokens, top_k),
    )

    def both_ways(params: Any, x: Any, ids: Any, weights: Any, cotangent: Any) -> Any:
        def layer(params: Any, x: Any, weights: Any) -> Any:
            return moeway.moe(swiglu, params, x, ids, weights, axis_name=AXIS, mesh=mesh, **options)

        out, pull_back = jax.vjp(layer, params, x, weights)
        return out, pull_back(cotangent)

    jax.clear_caches()
    operands = params, x, array(slots, jnp.int32), array(slots, jnp.float32), x
    analysis: Any = jax.jit(both_ways).lower(*operands).compile().memory_analysis()
    return analysis.temp_size_in_bytes / 2**30


@contextlib.contextmanager
def _as_for_a_gpu() -> Iterator[None]:
    """The CPU's compiler has no `ragged_all_to_all`. A custom call needs the same buffers."""
    for_platform = xla.for_platform

    def ragged(*args: Any) -> Any:
        return functools.partial(for_platform(*args), ragged=True)

    def opaque(operand: jax.Array, output: jax.Array, *, axis_name: Any, **tables: Any) -> Any:
        call = jax.ffi.ffi_call("moeway_grouped_matmul", output, input_output_aliases={1: 0})
        return call(operand, output, *tables.values())

    with (
        mock.patch.object(xla, "for_platform", ragged),
        mock.patch.object(jax.lax, "ragged_all_to_all", opaque),
    ):
        yield
