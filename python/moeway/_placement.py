"""Chooses where experts and their replicas go, so that the ranks get equal loads."""

import heapq

import numpy as np


def level(loads: np.ndarray, num_ranks: int, num_groups: int) -> np.ndarray:
    """An int32 table `[num_ranks, num_groups]` that holds every expert, and -1 where it has room.

    The best table is too costly to find. This one gives the busiest experts replicas, deals the
    replicas out from the heaviest down, and then swaps pairs while that relieves the busiest rank.
    """
    counts = _count_replicas(loads, num_ranks, num_ranks * num_groups)
    # An empty group holds -1, which indexes this last entry.
    weights = np.append(loads / counts, 0.0)
    table = np.full((num_ranks, num_groups), -1, np.int32)
    totals, filled = np.zeros(num_ranks), np.zeros(num_ranks, int)
    for expert in np.argsort(-weights[:-1], kind="stable"):
        # Two replicas on one rank are no better than one. So if fewer ranks have room than the
        # expert has replicas, it gets fewer.
        open_ranks = np.flatnonzero(filled < num_groups)
        ranks = open_ranks[np.argsort(totals[open_ranks], kind="stable")[: counts[expert]]]
        weights[expert] = loads[expert] / len(ranks)
        table[ranks, filled[ranks]] = expert
        totals[ranks] += weights[expert]
        filled[ranks] += 1
    for _ in range(table.size):
        if not _swap(table, weights):
            break
    # Each rank's experts are sorted. As unsigned numbers, the -1s come last.
    return np.take_along_axis(table, np.argsort(table.view(np.uint32), axis=1), axis=1)


def _count_replicas(loads: np.ndarray, num_ranks: int, num_places: int) -> np.ndarray:
    """Each free place goes to the expert whose replicas are heaviest, up to one on every rank."""
    counts = np.ones(len(loads), int)
    heap = [(-float(load), expert) for expert, load in enumerate(loads)]
    heapq.heapify(heap)
    for _ in range(min(num_places, num_ranks * len(loads)) - len(loads)):
        _, expert = heapq.heappop(heap)
        counts[expert] += 1
        if counts[expert] < num_ranks:
            heapq.heappush(heap, (-loads[expert] / counts[expert], expert))
    return counts


def _swap(table: np.ndarray, weights: np.ndarray) -> bool:
    """Makes the swap that helps the busiest rank most, and says whether there was one."""
    held = weights[table]
    totals = held.sum(axis=1)
    busiest = totals.argmax()
    best, choice = 1e-4 * totals[busiest], None
    is_new_there = ~np.isin(table, table[busiest]) | (table < 0)
    for group, expert in enumerate(table[busiest]):
        moved = held[busiest, group] - held
        gains = np.minimum(moved, (totals[busiest] - totals)[:, None] - moved)
        gains *= is_new_there & (table != expert).all(axis=1, keepdims=True)
        if gains.max() > best:
            best, choice = gains.max(), (group, np.unravel_index(gains.argmax(), gains.shape))
    if choice is not None:
        group, other = choice
        table[busiest, group], table[other] = table[other], table[busiest, group]
    return choice is not None
