"""What one device does in `moe`."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from moeway import _checks, _chunks
from moeway._jax import tags
from moeway._params import Params
from moeway._quantized import is_quantized
from moeway._repeat import sum_rounds
from moeway._route import route
from moeway._routing import Routing, for_checkpoints
from moeway._verbs import combine, dispatch

ExpertFn = Callable[[Any, Any, Any], Any]


@dataclasses.dataclass(frozen=True)
class Layer:
    """The static part of a call of `moe`, and the options that it passes to each verb."""

    expert_fn: ExpertFn
    params: Params
    chunks: int
    pass_routing: bool
    has_aux: bool
    route_options: dict[str, Any]
    dispatch_options: dict[str, Any]
    combine_options: dict[str, Any]

    def __call__(
        self, arrays: list[Any], x: Any, ids: jax.Array, weights: Any, priority: Any, table: Any
    ) -> tuple[jax.Array, Any, list[Routing]]:
        """The result for a device's `[tokens, ...]`, the sum of `aux`, and each part's routing."""
        all_ids, xs, all_weights, priorities = _chunks.cut(ids, (x, weights, priority), self.chunks)
        routings = [
            for_checkpoints(route(own, priority=keys, placement=table, **self.route_options))
            for own, keys in zip(all_ids, priorities, strict=True)
        ]
        fetches, fetched = [], [arrays]
        if routings[0]._config.num_spares:
            fetches = _chunks.plan_fetches(routings)
            fetched = [self.params.fetch(arrays, fetch) for fetch in fetches]
            fetched = _named(fetched, "moeway_expert_params")
        one_round = functools.partial(self._one_round, fetches)
        out, aux = sum_rounds(one_round, (fetched, xs, all_weights), routings)
        return out[: len(ids)], aux, routings

    def _one_round(
        self, fetches: Sequence[Routing], inputs: Any, routings: Sequence[Routing]
    ) -> tuple[jax.Array, Any]:
        """Takes every part through dispatch, the experts and combine. It gives the result and the
        sum of `aux`. Without spares there are no `fetches`, and `fetched` holds the device's own
        arrays."""
        fetched, xs, weights = inputs

        def send(idx: int) -> Any:
            return _named(dispatch(xs[idx], routings[idx], **self.dispatch_options), "moeway_rows")

        def compute(idx: int, rows: Any) -> tuple[jax.Array, Any]:
            fetch_idx, routing = _chunks.renumber_groups(routings, idx, fetches)
            return self._run_experts(fetched[fetch_idx], rows, routing)

        def bring_back(idx: int, computed: tuple[jax.Array, Any]) -> tuple[jax.Array, Any]:
            rows, aux = computed
            return combine(rows, routings[idx], weights[idx], **self.combine_options), aux

        outs, auxes = zip(*_chunks.pipeline(len(routings), send, compute, bring_back), strict=True)
        return outs[0] if len(outs) == 1 else jnp.concatenate(outs), jax.tree.map(_add, *auxes)

    def _run_experts(self, arrays: list[Any], rows: Any, routing: Routing) -> tuple[jax.Array, Any]:
        groups = routing if self.pass_routing else routing.group_sizes
        with jax.named_scope("moeway.experts"):
            result = self.expert_fn(self.params.with_arrays(arrays), rows, groups)
        is_pair = isinstance(result, tuple | list) and len(result) == 2
        if is_pair != self.has_aux:
            raise TypeError(
                "expert_fn returned a pair; to return (rows, aux) from it, pass has_aux=True"
                if is_pair
                else "with has_aux=True, expert_fn must return (rows, aux), not "
                + type(result).__name__
            )
        rows, aux = result if is_pair else (result, None)
        rows = tags.without_reduced(_checks.array("the rows that expert_fn returns", rows))
        rows = tags.to_varying(rows, tags.of(rows).unreduced)
        # The sum of a Quantized is not that of its leaves, so it is refused as a whole.
        aux = jax.tree.map_with_path(_check_aux, aux, is_leaf=is_quantized)
        return _named(rows, "moeway_expert_rows"), aux


def _named(tree: Any, name: str) -> Any:
    """Gives each array a name for the policies of `jax.checkpoint`."""

    def name_one(x: Any) -> Any:
        if not is_quantized(x):
            return checkpoint_name(x, name)
        # The carrier is only zeros, which no policy should keep.
        return dataclasses.replace(x, values=name_one(x.values), scales=name_one(x.scales))

    return jax.tree.map(name_one, tree, is_leaf=is_quantized)


def _check_aux(path: Any, leaf: Any) -> jax.Array:
    leaf = jnp.asarray(leaf) if jnp.isscalar(leaf) else leaf
    leaf = _checks.array(f"aux{jax.tree_util.keystr(path)}", leaf)
    own = tags.of(leaf)
    return tags.to_varying(leaf, own.reduced | own.unreduced)


def _add(*terms: jax.Array) -> jax.Array:
    if len(shapes := {term.shape for term in terms}) > 1:
        raise ValueError(
            f"aux is summed over the chunks, but has the shapes {sorted(shapes)} in them; count "
            "by expert and not by group, with pass_routing=True and Routing.group_experts"
        )
    return functools.reduce(jnp.add, terms)
