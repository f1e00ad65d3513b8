"""A large `shmem.put` to another process of the host, beside a plain copy."""

from collections.abc import Iterator

import numpy as np

from moeway import shmem
from moeway._cli.bench import workers
from moeway._cli.bench.report import Row, Table, progress
from moeway._cli.bench.timing import race
from moeway._cli.bench.workload import Options

PUT_BYTES = 64 << 20


def run(options: Options) -> Iterator[Table]:
    """Yields the one table."""
    progress("2 processes, a put")
    row = workers.run(measure, options.rounds, processes=2)
    yield Table("put", "A put of 64 MiB to another process, beside a copy within one", [row])


def measure(rounds: int) -> Row:
    """In each of two processes. The first is timed, and the second checks what it received."""
    shmem.init()
    block, row = shmem.malloc(PUT_BYTES), {}
    data = np.frombuffer(np.random.default_rng(0).bytes(PUT_BYTES), np.uint8)
    if shmem.my_pe() == 0:
        landing = np.zeros_like(data)
        contenders = {
            "put": lambda: shmem.quiet(shmem.put(block, data, 1)),
            "copy": lambda: np.copyto(landing, data),
        }
        times = race(contenders, rounds)
        row = {f"{name} GB/s": PUT_BYTES / time / 1e6 for name, time in times.items()}
        row["of the copy %"] = 100 * times["copy"] / times["put"]
    shmem.barrier_all()
    if shmem.my_pe() == 1 and not np.array_equal(shmem.view(block), data):
        raise RuntimeError("the put delivered the wrong bytes")
    shmem.finalize()
    return row
