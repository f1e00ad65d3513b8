"""Gives XLA's CPU client enough threads for a job of several processes.

Each device holds one thread of a pool for as long as its launch lasts, and the pool has only as
many as there are cores or devices. A launch on one device of a process may run beside a launch on
all of them. If they share out the threads differently in two processes, neither can ever finish.
"""

import os
import re
from collections.abc import Callable
from typing import Any

from moeway._jax import private


def widen() -> None:
    """Enlarges the pool when the CPU back end starts. It has no effect once that has started."""
    private.around_making_the_cpu_client(_make_client)


def _make_client(make: Callable[[], Any], num_processes: int, num_devices: int | None) -> Any:
    flags = re.findall(r"host_platform_device_count=(\d+)", os.environ.get("XLA_FLAGS", ""))
    num_devices = num_devices or int(flags[-1] if flags else 1)
    is_chosen = "PJRT_NPROC" in os.environ or "NPROC" in os.environ
    has_enough = num_devices == 1 or len(os.sched_getaffinity(0)) > 2 * num_devices
    if num_processes == 1 or is_chosen or has_enough:
        return make()
    os.environ["PJRT_NPROC"] = str(2 * num_devices + 1)
    try:
        return make()
    finally:
        del os.environ["PJRT_NPROC"]
