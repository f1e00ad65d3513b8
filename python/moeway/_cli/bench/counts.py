"""What the verbs cost on each GPU, counted on the emulator: bytes, launches, meetings and waits."""

import contextlib
import ctypes
import re
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

import moeway
from moeway import _native
from moeway._backends.gpu import members
from moeway._backends.gpu import world as gpu_world
from moeway._cli.bench import gpu, report, workload
from moeway._cli.bench.workload import AXIS, Options, Workload

NUM_GPUS = 8
#: The most tokens that are run. All of prefill's, on one machine, would take about 20 GB.
MAX_TOKENS = 1024
#: The default heap, cut as prefill's tokens are, so that a call takes the rounds that it would.
HEAP_SIZE = (2 << 30) * MAX_TOKENS // gpu.PREFILL_TOKENS
#: The fields of `Counts` in native/emulator/counts.cpp.
_FIELDS = np.dtype([(name, np.uint64) for name in ("launches", "notes", "link", "memory", "late")])
_COLLECTIVES = re.compile(r"stablehlo\.(all_\w+|collective_\w+|reduce_scatter)|ragged_all_to_all")

NOTE = f"""Each figure is the mean over the GPUs, in the expert layout at the least capacity.
At most {MAX_TOKENS} tokens are run, and the MB of more are scaled up from those. Late MB is the
part of the memory's that comes after the last bytes have arrived over a link. RCCL calls, and the
calls that XLA may record in a command buffer, are those of the program for ROCm."""


def run(options: Options) -> Iterator[report.Table]:
    if not gpu_world.is_emulated():
        raise RuntimeError(
            "--counts needs the emulator: run `make emulator`, and set MOEWAY_HIP_LIBRARY to "
            "build/emulator/plain/libmoeway_emulator.so"
        )
    # A process that has started JAX keeps the devices that it has.
    with contextlib.suppress(RuntimeError):
        jax.config.update("jax_num_cpu_devices", NUM_GPUS)
    moeway.configure(heap_size=HEAP_SIZE)
    devices, rows = gpu_world.devices(), []
    for name in options.shapes:
        report.progress(f"counts: {name}")
        shape = gpu.shape_of(name, len(devices))
        num_run = min(shape.num_tokens, MAX_TOKENS)
        for row in _calls(workload.make(shape._replace(num_tokens=num_run), devices)):
            for key in ("link MB", "memory MB", "late MB"):
                row[key] *= shape.num_tokens / num_run
            rows.append({"shape": name, "tokens": shape.num_tokens, **row})
    yield report.Table("counts", f"counted on {len(devices)} EMULATED GPUs", rows, NOTE)


def _calls(work: Workload) -> Iterator[report.Row]:
    x, ids, weights = work.operands
    owners = np.asarray(ids) // (work.shape.num_experts // work.num_ranks)
    capacity = int(np.bincount(owners.ravel()).max())

    def route(ids: jax.Array, **options: Any) -> moeway.Routing:
        options = {"num_experts": work.shape.num_experts, "backend": "native", **options}
        return moeway.route(ids, axis_name=AXIS, capacity=capacity, **options)

    def layer(x: jax.Array, ids: jax.Array, weights: jax.Array) -> jax.Array:
        routing = route(ids, rounding="twice")
        return moeway.combine(workload.expert(moeway.dispatch(x, routing)), routing, weights)

    once, row = _count(work, "route", route, ids)
    yield row
    rows, row = _count(work, "dispatch", moeway.dispatch, x, once)
    yield row
    twice = jax.jit(work.sharded(lambda _, ids: route(ids, rounding="twice")))(ids)
    for rounding, routing in (("once", once), ("twice", twice)):
        out, row = _count(work, f"combine, {rounding}", moeway.combine, rows, routing, weights)
        workload.check(out, x, 0.02)
        yield row
    del rows
    out, row = _count(work, "a layer, twice", layer, x, ids, weights)
    workload.check(out, x, 0.02)
    yield row


def _count(
    work: Workload, name: str, per_rank: Callable[..., Any], *operands: Any
) -> tuple[Any, report.Row]:
    """Runs a program once. The emulator's own gathers, which order its calls, are left out."""
    traced = jax.jit(work.sharded(lambda _, *own: per_rank(*own))).trace(*operands)
    program = traced.lower().compile()
    for_rocm = traced.lower(lowering_platforms=("rocm",)).compiler_ir()
    text = str(members.fill_in(for_rocm, [*work.mesh.devices.flat]))
    if name == "route":
        # A GPU's first call finds its stream, and the host waits for whatever had the one before.
        jax.block_until_ready(program(*operands))

    count = ctypes.CDLL(gpu_world.hip_library()).moeway_emulator_count
    counts, waits = np.zeros(work.num_ranks, _FIELDS), sum(_native.rocm_num_waits())
    count(None, 0)
    result = jax.block_until_ready(program(*operands))
    count(ctypes.c_void_p(counts.ctypes.data), len(counts))
    waits = sum(_native.rocm_num_waits()) - waits
    gpu_world.check()
    return result, {
        "call": name,
        **{
            f"{field} MB": float(counts[field].mean()) / 1e6 for field in ("link", "memory", "late")
        },
        "launches": float(counts["launches"].mean()),
        "meetings": float(counts["notes"].mean()) / max(work.num_ranks - 1, 1),
        "host waits": waits / work.num_ranks,
        "RCCL calls": len(_COLLECTIVES.findall(text)),
        "recordable": f"{text.count('@moeway_rocm_recorded')} of {text.count('@moeway_rocm')}",
    }
