"""`route` for one expert group, on plain lists of tokens. It is slow, and easy to check by eye."""

import dataclasses
import math
from fractions import Fraction

import numpy as np

#: The public arrays of a `Routing`. One that release 0.1.0 made has only the first six.
FIELDS = (
    *("group_sizes", "num_rows", "demand", "kept", "source", "expert"),
    *("group_experts", "expert_demand", "ok"),
)


@dataclasses.dataclass
class Plan:
    """The `Routing` of every rank."""

    group_sizes: np.ndarray | None
    num_rows: np.ndarray
    demand: np.ndarray
    kept: np.ndarray
    source: np.ndarray
    expert: np.ndarray | None
    group_experts: np.ndarray | None
    expert_demand: np.ndarray | None
    ok: np.ndarray
    capacity: int
    #: `[ranks * tokens, top_k]`: the global row of each slot, or -1.
    rows: np.ndarray


@dataclasses.dataclass
class Group:
    """An expert, or a rank in the rank layout, and the tokens that ask this group for a row."""

    expert: int = -1
    tokens: list[int] = dataclasses.field(default_factory=list)


def route(
    ids,
    num_ranks,
    *,
    num_experts,
    capacity=None,
    capacity_factor=None,
    spares=0,
    placement=None,
    alignment=1,
    layout="expert",
    on_overflow="error",
    priority=None,
    on_error="raise",
):
    """The plan for `[ranks * tokens, top_k]` ids."""
    by_expert, num_tokens, top_k = layout == "expert", len(ids) // num_ranks, ids.shape[1]
    is_bad, is_wrong = ids >= num_experts, False
    if placement is not None:
        placement = np.asarray(placement)
        is_wrong = ((placement < -1) | (placement >= num_experts)).any()
        is_bad |= (ids >= 0) & ~np.isin(ids, placement)
    wants = np.where(is_bad, -1, np.maximum(ids.astype(np.int64), -1))
    wants //= 1 if by_expert else num_experts // num_ranks
    num_queues = num_experts if by_expert else num_ranks
    queues = [np.flatnonzero((wants == idx).any(axis=1)).tolist() for idx in range(num_queues)]
    ranks = _owned(queues, num_ranks, spares) if placement is None else _placed(queues, placement)

    def blocks(group):
        return math.ceil(len(group.tokens) / alignment)

    num_groups = len(ranks[0])
    if capacity is None:
        if capacity_factor is not None:
            most = math.ceil(Fraction(str(capacity_factor)) * num_tokens * top_k)
        elif 2 * spares >= num_groups:
            most = num_tokens * top_k
        else:
            most = len(ids) * min(top_k, num_groups - spares)
        capacity = (most + min(num_groups, most) * (alignment - 1)) // alignment * alignment
    if spares:
        _lend(ranks, spares, capacity // alignment, alignment, blocks)

    demand = np.array([sum(map(blocks, groups)) * alignment for groups in ranks], np.int32)
    has_nan = priority is not None and np.isnan(priority[wants >= 0].astype(float)).any()
    overflows = on_overflow == "error" and demand.max() > capacity
    ok = not (is_bad.any() or is_wrong or has_nan or overflows)
    assert ok or on_error == "flag", "a bad operand, or an overflow"

    def worth(group, token):
        values = [0] if priority is None else priority[token, wants[token] == group.expert].tolist()
        return max((0,) if math.isnan(value) else (1, value) for value in values), -token

    fit = _in_order if on_overflow == "drop" else _evenly
    source, expert = np.full((2, num_ranks, capacity), -1, np.int32)
    sizes, rows = np.zeros((num_ranks, num_groups), np.int32), np.full(ids.shape, -1)
    for rank, groups in enumerate(ranks):
        sizes[rank] = np.array(fit([*map(blocks, groups)], capacity // alignment)) * alignment
        for idx, group in enumerate(groups):
            sent = [[] for _ in range(num_ranks)]
            for token in sorted(group.tokens, key=lambda it: worth(group, it), reverse=True):
                sent[token // num_tokens].append(token)
            shares = fit([*map(len, sent)], int(sizes[rank, idx]))
            kept = sorted(it for own, n in zip(sent, shares, strict=True) for it in own[:n])
            for row, token in enumerate(kept, start=int(sizes[rank, :idx].sum())):
                source[rank, row], expert[rank, row] = token, idx
                rows[token, wants[token] == group.expert] = rank * capacity + row

    experts = np.array([group.expert for groups in ranks for group in groups], np.int32)
    return Plan(
        group_sizes=sizes.ravel() if by_expert else None,
        num_rows=sizes.sum(axis=1, dtype=np.int32),
        demand=demand,
        kept=rows >= 0,
        source=source.ravel(),
        expert=expert.ravel() if by_expert else None,
        group_experts=experts if by_expert else None,
        expert_demand=np.array([*map(len, queues)] * num_ranks, np.int32) if by_expert else None,
        ok=np.full(num_ranks, ok),
        capacity=capacity,
        rows=rows,
    )


def _owned(queues, num_ranks, spares):
    num_owned = math.ceil(len(queues) / num_ranks)
    ranks = [[Group() for _ in range(num_owned + spares)] for _ in range(num_ranks)]
    for idx, tokens in enumerate(queues):
        ranks[idx // num_owned][idx % num_owned] = Group(idx, tokens)
    return ranks


def _placed(queues, table):
    ranks = [[Group() for _ in row] for row in table]
    for idx, tokens in enumerate(queues):
        homes = np.argwhere(table == idx)
        for nth, (rank, group) in enumerate(homes):
            share = tokens[len(tokens) * nth // len(homes) : len(tokens) * (nth + 1) // len(homes)]
            ranks[rank][group] = Group(idx, share)
    return ranks


def _lend(ranks, spares, limit, alignment, blocks):
    """Fills the spare groups. Again and again, the rank with the most room takes rows from the
    fullest groups of the rank that is furthest over the `limit`, which counts aligned blocks."""
    excess = [sum(map(blocks, groups)) - limit for groups in ranks]
    while max(excess) > 0 > min(excess):
        lender, borrower = excess.index(max(excess)), excess.index(min(excess))
        of_others = sum(excess) - excess[lender] - excess[borrower]
        wanted = min(-excess[borrower], excess[lender] + max(of_others, 0))
        for spare in range(-spares, 0):
            fullest = max(ranks[lender][:-spares], key=blocks)
            if given := min(blocks(fullest), wanted):
                cut = (blocks(fullest) - given) * alignment
                ranks[borrower][spare] = Group(fullest.expert, fullest.tokens[cut:])
                fullest.tokens = fullest.tokens[:cut]
                wanted, excess[lender] = wanted - given, excess[lender] - given
        excess[borrower] = 0


def _in_order(sizes, budget):
    """Cuts `sizes` down to the budget, by keeping the first ones whole."""
    ends = np.minimum(np.cumsum(sizes), budget)
    return np.diff(ends, prepend=0).tolist()


def _evenly(sizes, budget):
    """Cuts `sizes` down to the budget, by taking one at a time from the last of the largest."""
    for _ in range(sum(sizes) - budget):
        sizes[len(sizes) - 1 - sizes[::-1].index(max(sizes))] -= 1
    return sizes
