"""`chunks=`: a rank's tokens in parts, so that one part travels while another is computed."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from moeway import _checks, _native
from moeway._jax.compat import usual_promotion
from moeway._overlap import side_by_side
from moeway._routing import Routing, made_here

#: Each part adds a copy of the experts to the program.
MAX_CHUNKS = 256


def cut(ids: jax.Array, others: Sequence[Any], chunks: int) -> list[list[Any]]:
    """Cuts the tokens into up to `chunks` equal parts.

    It gives the list of the parts of `ids`, and then such a list for each pytree in `others`. The
    last part is filled up with tokens that go to no expert.
    """
    size = -(-len(ids) // chunks)
    if size == len(ids):
        return [[whole] for whole in (ids, *others)]
    # Those tokens have the id -1, which an unsigned dtype cannot hold.
    if len(ids) % size and jnp.issubdtype(ids.dtype, jnp.unsignedinteger):
        ids = _checks.as_int32(ids)

    def take(start: int, x: jax.Array, fill: int = 0) -> jax.Array:
        x = x[start : start + size]
        if len(x) == size:
            return x
        return jnp.concatenate([x, jnp.full_like(x, fill, shape=(size - len(x), *x.shape[1:]))])

    starts = range(0, len(ids), size)
    runs = [[jax.tree.map(functools.partial(take, at), tree) for at in starts] for tree in others]
    return [[take(start, ids, -1) for start in starts], *runs]


def pipeline(
    num_parts: int,
    send: Callable[[int], Any],
    compute: Callable[[int, Any], Any],
    bring_back: Callable[[int, Any], Any],
) -> list[Any]:
    """Takes each part through three steps, and gives the result of each. While one is computed,
    the next is sent and the one before it is brought back."""
    if num_parts == 1:
        return [bring_back(0, compute(0, send(0)))]

    def stage(idx: int, arrived: Any, computed: Any) -> tuple[Any, Any, list[Any]]:
        def region() -> tuple[Any, Any, list[Any]]:
            following = send(idx + 1) if idx + 1 < num_parts else None
            returned = [bring_back(idx - 1, computed)] if idx else []
            return following, compute(idx, arrived), returned

        return side_by_side(region)

    arrived, computed, results = send(0), None, []
    for idx in range(num_parts):
        arrived, computed, returned = stage(idx, arrived, computed)
        results += returned
    return [*results, bring_back(num_parts - 1, computed)]


def plan_fetches(routings: Sequence[Routing]) -> list[Routing]:
    """Routings with which `fetch_experts` brings the spare experts of many parts in one exchange.
    Nearly always, one such fetch serves all the parts."""
    step = _parts_per_fetch(routings[0])
    return [_merge(routings[first : first + step]) for first in range(0, len(routings), step)]


@usual_promotion()
def renumber_groups(
    routings: Sequence[Routing], idx: int, fetches: Sequence[Routing]
) -> tuple[int, Routing]:
    """The index of the fetch that brings the experts of part `idx`, and that part's routing with
    its groups numbered as they are in the fetch.

    The fetched parameters have an entry for the spares of every part, so the routing gets an empty
    group for each spare of the other parts.
    """
    routing, config = routings[idx], routings[idx]._config
    if not config.num_spares or len(routings) == 1:
        return 0, routing
    assert routing.group_sizes is not None
    assert routing.expert is not None
    fetch_idx, num_parts_before = divmod(idx, _parts_per_fetch(routing))
    fetch = fetches[fetch_idx]
    num_spares, num_before = fetch._config.num_spares, num_parts_before * config.num_spares
    own, spares = jnp.split(routing.group_sizes, [config.num_owned])
    spares = jnp.pad(spares, (num_before, num_spares - num_before - config.num_spares))
    renumbered = dataclasses.replace(
        routing,
        group_sizes=jnp.concatenate([own, spares]),
        expert=jnp.where(routing.expert < len(own), routing.expert, routing.expert + num_before),
        group_experts=fetch.group_experts,
        _loans=fetch._loans,
        _config=dataclasses.replace(config, num_spares=num_spares),
    )
    return fetch_idx, made_here(renumbered)


def _parts_per_fetch(routing: Routing) -> int:
    """The most parts that one fetch can serve. It sends an expert as a token with a slot for each
    rank and part, so the limits on a token's slots and on spares both apply."""
    config = routing._config
    most_spares = _native.MAX_EXPERTS // config.num_ranks
    return min(_native.MAX_TOP_K // config.num_ranks, most_spares // config.num_spares)


@usual_promotion()
def _merge(routings: Sequence[Routing]) -> Routing:
    """One routing whose groups are the rank's own experts, and then the spares of each part. An
    expert crosses to a rank once, however many parts want it there."""
    first, *others = routings
    if not others:
        return first
    num_owned, num_spares = first._config.num_owned, first._config.num_spares
    experts, loans = [first.group_experts], [first._loans]
    for idx, routing in enumerate(others, 1):
        assert routing.group_experts is not None
        assert routing._loans is not None
        experts.append(routing.group_experts[num_owned:])
        moved = routing._loans + jnp.array([0, idx * num_spares], jnp.int32)
        loans.append(jnp.where(routing._loans[..., 1:] >= num_owned, moved, -1))
    merged = dataclasses.replace(
        first,
        group_experts=jnp.concatenate(experts),  # type: ignore[arg-type]
        _loans=jnp.concatenate(loans, axis=1),  # type: ignore[arg-type]
        _config=dataclasses.replace(first._config, num_spares=len(routings) * num_spares),
    )
    return made_here(merged)
