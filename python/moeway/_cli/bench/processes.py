"""The verbs between two processes of one host, beside XLA's collectives over Gloo and mpi4jax."""

import functools
import importlib.util
import math
import os
import shutil
from collections.abc import Iterator

import jax

from moeway._cli.bench import peers, workers, workload
from moeway._cli.bench.report import Row, Table, progress
from moeway._cli.bench.timing import copy_limit, race_layers
from moeway._cli.bench.workload import SHAPES, Options, Workload, with_moeway

NUM_PROCESSES = 2
_NO_MPI = "mpi4jax is left out. It needs Open MPI's mpirun, and: pip install 'moeway[mpi]'"


def run(options: Options) -> Iterator[Table]:
    """Yields the one table."""
    has_mpi = bool(importlib.util.find_spec("mpi4jax") and shutil.which("mpirun"))
    # Unbound, as the processes of the other contenders would be, and in shared memory alone.
    mpirun = ["mpirun", "-n", str(NUM_PROCESSES), "--oversubscribe", "--bind-to", "none"]
    mpirun += ["--mca", "pml", "ob1", "--mca", "btl", "self,vader"]
    mpirun += ["--allow-run-as-root"] * (os.geteuid() == 0)
    rows = []
    for name in options.shapes:
        progress(f"{NUM_PROCESSES} processes, {name}")
        prefixes = [mpirun] if has_mpi else None
        args = (name, options.rounds, has_mpi)
        rows.append(workers.run(measure, *args, processes=NUM_PROCESSES, prefixes=prefixes))
    title = f"Round trip, {NUM_PROCESSES} processes of one host"
    yield Table("processes", title, rows, "" if has_mpi else _NO_MPI)


def measure(name: str, rounds: int, has_mpi: bool) -> Row:
    """One shape, in each process."""
    work = workload.make(SHAPES[name], jax.devices())
    contenders = {
        "moeway": work.forward(with_moeway),
        # Unchecked: on JAX 0.9.1, a large psum_scatter over Gloo now and then gives wrong sums.
        "Gloo all_gather": work.forward(peers.with_all_gather, tolerance=math.inf),
        "Gloo all_to_all": work.forward(peers.with_all_to_all),
    }
    if has_mpi:
        contenders["mpi4jax"] = _over_mpi(work)
    # The copy takes all cores, so only one process makes it.
    copy = copy_limit(work.shape, NUM_PROCESSES) if jax.process_index() == 0 else lambda: None
    rounds = workload.rounds_for(work.shape, rounds)
    times = race_layers({**contenders, "copy limit": copy}, rounds, workers.line_up())
    row: Row = {"shape": name, **{f"{key} ms": time for key, time in times.items()}}
    row["speed-up over Gloo"] = min(times[key] for key in times if "Gloo" in key) / times["moeway"]
    if has_mpi:
        row["over mpi4jax"] = times["mpi4jax"] / times["moeway"]
    return {**row, "moeway / limit": times["moeway"] / times["copy limit"]}


def _over_mpi(work: Workload) -> functools.partial[jax.Array]:
    """The all-to-all peer on this process's shards, since mpi4jax works outside `shard_map`."""
    mpi4jax = importlib.import_module("mpi4jax")

    def all_to_all(blocks: jax.Array) -> jax.Array:
        # MPI has no bfloat16.
        return mpi4jax.alltoall(blocks.view(f"uint{8 * blocks.itemsize}")).view(blocks.dtype)

    layers = work.layers(functools.partial(peers.with_all_to_all, all_to_all=all_to_all))
    program = jax.jit(functools.partial(layers, work))
    shards = [operand.addressable_data(0) for operand in work.operands]
    workload.check(program(*shards), shards[0], 0.05)
    return functools.partial(program, *shards)
