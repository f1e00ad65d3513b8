"""Runs a part of the benchmark in fresh processes, since JAX fixes its devices at start-up."""

import contextlib
import importlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

TIMEOUT_SECONDS = 1800


def run(
    function: Callable[..., Any],
    *args: Any,
    processes: int = 1,
    devices: int = 1,
    prefixes: Sequence[Sequence[str]] | None = None,
    coordinator: str | None = None,
    env: Mapping[str, str] | None = None,
) -> Any:
    """Calls `function(*args)` in each process of a job on the CPU, and returns the first's value.

    Args:
        function: At the top level of its module. Its arguments and value travel as JSON.
        devices: The devices of each process.
        prefixes: What goes before the command of each process; or one `mpirun` for all of them.
        coordinator: The `host:port` of the first process; by default, a free port on loopback.
        env: More environment variables.
    """
    if processes > 1 and coordinator is None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            coordinator = f"127.0.0.1:{probe.getsockname()[1]}"
    task = [function.__module__, function.__name__, args, processes, devices, coordinator]
    environment = {**os.environ, "JAX_PLATFORMS": "cpu", **(env or {})}
    if coordinator:
        # The coordinator is one of the job's own processes, so gRPC needs no proxy to reach it.
        environment["no_grpc_proxy"] = coordinator.rpartition(":")[0]
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="moeway-bench-")))
        (folder / "task").write_text(json.dumps(task))
        log = stack.enter_context((folder / "log").open("wb"))
        job = []
        for idx, prefix in enumerate(prefixes or [()] * processes):
            command = [*prefix, sys.executable, "-m", __name__, str(folder), str(idx)]
            job.append(subprocess.Popen(command, env=environment, stdout=log, stderr=log))
            stack.callback(_end, job[-1])
        _await(job, folder / "log")
        return json.loads((folder / "result").read_text())


def on_core(idx: int) -> list[str]:
    """The start of a command that keeps the process `idx` on one core, its own if there is one."""
    cores = sorted(os.sched_getaffinity(0))
    return ["taskset", "--cpu-list", str(cores[idx % len(cores)])]


def line_up() -> Callable[[], Any]:
    """A barrier for the processes of a job, to pass to `race`."""
    mesh = jax.sharding.Mesh(jax.devices(), "all")
    whole = jax.sharding.PartitionSpec()
    meet = jax.shard_map(
        lambda: jax.lax.pmax(jax.lax.axis_index("all"), "all"),
        mesh=mesh,
        in_specs=(),
        out_specs=whole,
    )
    program = jax.jit(meet)
    return lambda: program().block_until_ready()


def _await(job: list[subprocess.Popen[bytes]], log: Path) -> None:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while (statuses := {process.poll() for process in job}) != {0}:
        if statuses - {0, None} or time.monotonic() > deadline:
            tail = "\n".join(log.read_text(errors="replace").splitlines()[-30:])
            problem = "failed" if statuses - {0, None} else f"took over {TIMEOUT_SECONDS} s"
            raise RuntimeError(f"a worker process {problem}. Its output ends:\n{tail}")
        time.sleep(0.1)


def _end(process: subprocess.Popen[bytes]) -> None:
    # mpirun passes a SIGTERM on to its ranks.
    process.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(2)
    process.kill()
    process.wait()


def _serve(folder: Path, idx: int) -> None:
    module, name, args, processes, devices, coordinator = json.loads((folder / "task").read_text())
    jax.config.update("jax_num_cpu_devices", devices)
    if processes > 1:
        jax.distributed.initialize(
            coordinator,
            processes,
            idx,
            cluster_detection_method="deactivate",
            coordinator_bind_address=coordinator,
        )
    try:
        value = getattr(importlib.import_module(module), name)(*args)
    except Exception:
        # A normal exit would wait for the other processes.
        traceback.print_exc()
        os._exit(1)
    if idx == 0:
        (folder / "result").write_text(json.dumps(value))


if __name__ == "__main__":
    _serve(Path(sys.argv[1]), int(os.environ.get("OMPI_COMM_WORLD_RANK", sys.argv[2])))
