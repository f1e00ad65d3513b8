"""Two hosts of two ranks, which are network namespaces of this machine and share its cores."""

import functools
import itertools
import socket
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from moeway import _native, shmem
from moeway._cli import namespaces
from moeway._cli.bench import workers, workload
from moeway._cli.bench.report import Row, Table, progress
from moeway._cli.bench.timing import race, race_layers
from moeway._cli.bench.workload import LAYERS, SHAPES, Options, Workload, with_moeway

RANKS_PER_HOST = 2
PUT_BYTES = 64 << 20
_TITLE = "Round trip, 2 hosts of 2 ranks"
_NOTE = (
    "MB are all that the link carried in one round trip. The minimum is one row per token and\n"
    "remote host, each way. The link is virtual, and sends one set of headers for up to 64 KiB."
)
_STREAM_PORT = 6999


def obstacle() -> str | None:
    """Why no job of several hosts can run here, if so."""
    try:
        _native.ucx_library()
    except RuntimeError as error:
        return str(error)
    return namespaces.obstacle()


def run(options: Options) -> Iterator[Table]:
    """Yields the table of round trips, and that of puts."""
    if reason := obstacle():
        yield Table("hosts", _TITLE, [], f"It is left out: {reason}")
        return
    version = ".".join(map(str, _native.ucx_library()[1]))
    ports = itertools.count(7000)
    with namespaces.hosts(2) as made:

        def on_hosts(ranks_per_host: int, function: Callable[..., Row], *args: Any) -> Row:
            prefixes = [host.prefix for host in made.hosts for _ in range(ranks_per_host)]
            return workers.run(
                function,
                *args,
                processes=len(prefixes),
                prefixes=prefixes,
                coordinator=f"{made.address(0)}:{next(ports)}",
                env={"MOEWAY_INTERFACE": "eth0"},
            )

        rows = []
        for name in options.shapes:
            progress(f"2 hosts, {name}")
            rows.append(on_hosts(RANKS_PER_HOST, measure, name, options.rounds))
        yield Table("hosts", f"{_TITLE}, UCX {version}", rows, _NOTE)
        progress("2 hosts, a put")
        row = on_hosts(1, measure_put, options.rounds)
        yield Table("hosts_put", f"A put of 64 MiB to another host, UCX {version}", [row])


def measure(name: str, rounds: int) -> Row:
    """One shape, in each process."""
    work, line_up = workload.make(SHAPES[name], jax.devices()), workers.line_up()
    contenders = {
        "moeway": work.forward(with_moeway),
        "xla": work.forward(functools.partial(with_moeway, backend="xla")),
    }
    times = race_layers(contenders, rounds, line_up)
    carried = {key: _bytes_of(trip, line_up) for key, trip in contenders.items()}
    minimum = _minimum_bytes(work)
    return {
        "shape": name,
        **{f"{key} ms": time for key, time in times.items()},
        "speed-up": times["xla"] / times["moeway"],
        **{f"{key} MB": num_bytes / 1e6 for key, num_bytes in carried.items()},
        "minimum MB": minimum / 1e6,
        "over minimum %": 100 * (carried["moeway"] / minimum - 1),
    }


def _bytes_of(launch: Callable[[], Any], line_up: Callable[[], Any]) -> float:
    def so_far() -> int:
        line_up()
        counters = Path("/sys/class/net/eth0/statistics")
        total = sum(int((counters / f"{way}_bytes").read_text()) for way in ("rx", "tx"))
        line_up()
        return total

    start = so_far()
    jax.block_until_ready(launch())
    return (so_far() - start) / LAYERS


def _minimum_bytes(work: Workload) -> float:
    x, ids, _ = work.operands
    ids = multihost_utils.process_allgather(ids, tiled=True)
    own_host = np.arange(len(ids))[:, None] // (RANKS_PER_HOST * work.shape.num_tokens)
    of_layers = (ids + np.arange(LAYERS)[:, None, None]) % work.shape.num_experts
    crosses = (of_layers // (work.shape.num_experts // 2) != own_host).any(axis=2)
    return 2 * int(crosses.sum()) / LAYERS * work.shape.hidden * x.dtype.itemsize


def measure_put(rounds: int) -> Row:
    """In each of two processes. Both contenders end when the sender knows that all has arrived."""
    shmem.init()
    block, is_sender = shmem.malloc(PUT_BYTES, np.uint8), shmem.my_pe() == 0
    data = np.frombuffer(np.random.default_rng(0).bytes(PUT_BYTES), np.uint8)
    landing, address = np.zeros_like(data), (namespaces.Hosts.address(1), _STREAM_PORT)
    if is_sender:
        shmem.barrier_all()
        stream = socket.create_connection(address)
    else:
        with socket.create_server(address) as server:
            shmem.barrier_all()
            stream = server.accept()[0]

    def put() -> None:
        if is_sender:
            shmem.put(block, data, 1)
            shmem.quiet()

    def raw_stream() -> None:
        if is_sender:
            stream.sendall(data.data)
            stream.recv(1)
        else:
            stream.recv_into(landing.data, PUT_BYTES, socket.MSG_WAITALL)
            stream.sendall(b"!")

    with stream:
        times = race({"put": put, "raw TCP": raw_stream}, rounds, shmem.barrier_all)
    if not is_sender and not all(np.array_equal(got, data) for got in (shmem.view(block), landing)):
        raise RuntimeError("the bytes that arrived are not those that were sent")
    shmem.finalize()
    speeds = {f"{key} GB/s": PUT_BYTES / time / 1e6 for key, time in times.items()}
    return {**speeds, "put / raw": times["raw TCP"] / times["put"]}
