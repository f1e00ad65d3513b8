"""Races, and the copy that no exchange can beat."""

import itertools
import os
import statistics
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from moeway._cli.bench.workload import Shape


def two_laps(
    contenders: Mapping[str, Callable[[], Any]],
    rounds: int,
    line_up: Callable[[], Any] = lambda: None,
) -> list[dict[str, float]]:
    """The median milliseconds of each contender's first laps, and of its second laps.

    Contenders take turns, so noise reaches all alike, and a turn is two laps. The first finds
    caches and free memory as another contender left them. The second finds them as a loop would.
    `line_up` runs before each lap, off the clock: between processes, it is a barrier.
    """
    laps: list[dict[str, list[float]]] = [{name: [] for name in contenders} for _ in range(2)]
    for _ in range(rounds):
        for (name, contender), times in itertools.product(contenders.items(), laps):
            line_up()
            start = time.perf_counter()
            jax.block_until_ready(contender())
            times[name].append(1000 * (time.perf_counter() - start))
    return [{name: statistics.median(lap) for name, lap in times.items()} for times in laps]


def race(
    contenders: Mapping[str, Callable[[], Any]],
    rounds: int,
    line_up: Callable[[], Any] = lambda: None,
) -> dict[str, float]:
    """The second of `two_laps`."""
    return two_laps(contenders, rounds, line_up)[1]


def copy_limit(shape: Shape, num_ranks: int) -> Callable[[], Any]:
    """Copies, between warm buffers and on all cores, the bytes that a round trip must move.

    Dispatch reads a token once and writes it top-k times, and combine does the reverse, which
    comes to 1 + top-k copies of each token.
    """
    num_cores = len(os.sched_getaffinity(0))
    num_bytes = num_ranks * shape.num_tokens * (1 + shape.top_k) * shape.hidden * 2
    targets, sources = np.ones((2, num_cores, num_bytes // num_cores), np.uint8)
    pool = ThreadPoolExecutor(num_cores)
    return lambda: list(pool.map(np.copyto, targets, sources))
