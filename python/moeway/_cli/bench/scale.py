"""More ranks than one machine can run: bytes and memory by calculation, and planning measured."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from moeway import _native
from moeway._cli.bench.report import Row, Table, progress
from moeway._cli.bench.workload import SHAPES, Options, Shape
from moeway._config import Config

RANKS = (16, 64, 256)
RANKS_PER_HOST = 8
#: About what a process with one rank sends each other in a call's meeting.
RECORD_BYTES = 384
_NOTE = (
    "Calculated for one rank, one round trip and uniform routing. 'rows' and 'tables' (tallies,\n"
    "records, slots and weights) are what it sends to other hosts, and 'direct' what its rows\n"
    "would be with a copy for each rank. 'heap' is the memory that the larger of the two verbs\n"
    "touches, and 'room' what that takes of MOEWAY_HEAP_SIZE. Planning is measured; a growth of 1\n"
    "is linear in the ranks, and less is better. With spares, half the rows want a fifth of the\n"
    "experts, and every rank is brought to the mean."
)


def run(options: Options) -> Iterator[Table]:
    """Yields the one table."""
    rows = []
    for name in ("decode", "prefill"):
        seconds = {}
        for idx, num_ranks in enumerate(RANKS):
            progress(f"planning, {name}, {num_ranks} ranks")
            seconds[idx], lending = _time_planning(SHAPES[name], num_ranks, options.rounds)
            row = {"shape": name, "ranks": num_ranks, **_calculate(SHAPES[name], num_ranks)}
            row["planning µs"] = 1e6 * seconds[idx]
            if idx:
                row["growth"] = seconds[idx] / seconds[idx - 1] / (num_ranks / RANKS[idx - 1])
            rows.append({**row, "with spares µs": 1e6 * lending, "ratio": lending / seconds[idx]})
    yield Table("scale", f"Hosts of {RANKS_PER_HOST} ranks", rows, _NOTE)


def _calculate(shape: Shape, num_ranks: int) -> Row:
    num_tokens, hidden, top_k, num_experts = shape
    row_bytes, num_hosts = 2 * hidden, num_ranks // RANKS_PER_HOST

    def tokens_for_one_of(num_parts: int) -> float:
        """The tokens of a rank that have an expert in one of equal parts of them."""
        elsewhere = math.comb(num_experts - num_experts // num_parts, top_k)
        return num_tokens * (1 - elsewhere / math.comb(num_experts, top_k))

    # A rank sends this many rows in each verb, and as a relay it receives as many.
    crossing = (num_hosts - 1) * tokens_for_one_of(num_hosts)
    direct = (num_ranks - RANKS_PER_HOST) * tokens_for_one_of(num_ranks)
    tallies = (num_hosts - 1) * 4 * (num_experts + 1 + 2 * num_tokens * top_k)
    records = 3 * (num_ranks - RANKS_PER_HOST) * RECORD_BYTES
    tables = tallies + records + crossing * (2 * 4 + 12 * top_k)
    # Combine stages a row for each slot. A relay keeps room for every token of its senders.
    heap = num_tokens * top_k + crossing
    return {
        "rows MB": 2 * crossing * row_bytes / 1e6,
        "tables MB": tables / 1e6,
        "direct MB": 2 * direct * row_bytes / 1e6,
        "heap MB": heap * row_bytes / 1e6,
        "room MB": max(heap, num_hosts * num_tokens) * row_bytes / 1e6,
    }


def _time_planning(shape: Shape, num_ranks: int, rounds: int) -> tuple[float, float]:
    """The best seconds of a plain plan for uniform ids, and of one with spares for skewed ids."""
    num_tokens, _, top_k, num_experts = shape
    rng, num_slots = np.random.default_rng(0), num_tokens * top_k
    plain = Config(("ep",), num_ranks, num_experts, 2 * num_slots, 1, "expert", "error", "native")
    lending = dataclasses.replace(plain, capacity=num_slots, num_spares=plain.num_owned)
    uniform = rng.integers(0, num_experts, (num_ranks, num_slots))
    popularity = np.where(np.arange(num_experts) < num_experts // 5, 4.0, 1.0)
    draws = rng.exponential(1 / popularity, (num_ranks, num_tokens, num_experts))
    skewed = draws.argsort()[..., :top_k].reshape(uniform.shape)
    cases: list[tuple[list[int], Any]] = [
        (plain.pack(1), uniform.tolist()),
        (lending.pack(1), skewed.tolist()),
    ]
    turns = [
        [_native.time_planning(*case, top_k, RANKS_PER_HOST, 10) for case in cases]
        for _ in range(rounds)
    ]
    return min(turn[0] for turn in turns), min(turn[1] for turn in turns)
