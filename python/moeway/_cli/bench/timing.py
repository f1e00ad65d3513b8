"""Races, and the copy that no exchange can beat."""

import os
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from moeway._cli.bench.workload import LAYERS, Shape

#: The turns before those that are timed.
_WARM_UPS = 2


def race(
    contenders: Mapping[str, Callable[[], Any]],
    rounds: int,
    line_up: Callable[[], Any] = lambda: None,
    warm_ups: int = _WARM_UPS,
) -> dict[str, float]:
    """The best milliseconds of each contender, since a virtual machine's noise only adds time.

    Contenders take turns, so noise reaches all alike. `line_up` runs before each turn, off the
    clock: between processes, it is a barrier.
    """
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(warm_ups + rounds):
        for name, contender in contenders.items():
            line_up()
            start = time.perf_counter()
            jax.block_until_ready(contender())
            times[name].append(1000 * (time.perf_counter() - start))
    return {name: min(turns[warm_ups:]) for name, turns in times.items()}


def race_layers(
    contenders: Mapping[str, Callable[[], Any]],
    rounds: int,
    line_up: Callable[[], Any] = lambda: None,
) -> dict[str, float]:
    """The same for contenders that run `LAYERS` round trips, as the time of one."""
    return {name: time / LAYERS for name, time in race(contenders, rounds, line_up).items()}


def copy_limit(shape: Shape, num_ranks: int) -> Callable[[], Any]:
    """Copies, warm and on all cores, the bytes that `LAYERS` round trips must move.

    Dispatch reads a token once and writes it top-k times, and combine does the reverse, which
    comes to 1 + top-k copies of each token.
    """
    num_cores = len(os.sched_getaffinity(0))
    num_bytes = num_ranks * shape.num_tokens * (1 + shape.top_k) * shape.hidden * 2
    targets, sources = np.ones((2, num_cores, num_bytes // num_cores), np.uint8)
    pool = ThreadPoolExecutor(num_cores)

    def copy(target: np.ndarray, source: np.ndarray) -> None:
        for _ in range(LAYERS):
            np.copyto(target, source)

    return lambda: list(pool.map(copy, targets, sources))
