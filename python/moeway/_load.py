"""`expert_load`: what a `Routing` says of the balance between experts and ranks."""

import dataclasses
import math
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from moeway import _checks, _native, _placement
from moeway._config import Config
from moeway._routing import Routing

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclasses.dataclass(frozen=True, eq=False)
class Load:
    """How many rows each expert and each rank got, as `expert_load` reads it from routings.

    An *exchange* is one call of `route` in one data-parallel replica. So 10 steps of a model with 4
    layers and 2 replicas are 80 exchanges. `print` gives a summary, and `plot` a picture.

    Attributes:
        per_expert: `[exchanges, experts]`, the tokens that reached each expert. `None` in the
            rank layout.
        per_rank: `[exchanges, ranks]`, the rows that reached each rank, without padding.
        demand: `[exchanges, ranks]`, the rows that each rank needed, with the padding for
            `alignment`.
        capacity: The rows that each rank had.
        alignment: What a capacity must be a multiple of.
        expert_demand: `[exchanges, experts]`, the tokens that asked for each expert, dropped or
            not. `None` in the rank layout.
        demand_before: `[exchanges, ranks]`, what `demand` would be with each expert on the rank
            that owns it. `None` without spares or a placement.
        borrowed: `[exchanges, ranks]`, the spare groups in use. `None` without spares.
    """

    per_expert: np.ndarray | None
    per_rank: np.ndarray
    demand: np.ndarray
    capacity: int
    alignment: int
    expert_demand: np.ndarray | None = None
    demand_before: np.ndarray | None = None
    borrowed: np.ndarray | None = None

    @property
    def dropped(self) -> np.ndarray:
        """`[exchanges, ranks]`, the rows of the demand that did not fit."""
        return np.maximum(self.demand - self.capacity, 0)

    @property
    def imbalance(self) -> float:
        """The busiest rank's demand over the average rank's. All ranks wait for the busiest."""
        return _imbalance(self.demand)

    @property
    def imbalance_before(self) -> float:
        """What `imbalance` would be without spares or a placement."""
        return _imbalance(self.demand if self.demand_before is None else self.demand_before)

    def suggested_capacity(self, *, headroom: float = 1.1, quantile: float = 1.0) -> int:
        """A capacity for `route`: the least that would have held these exchanges, times `headroom`.

        With `quantile=0.99`, it need hold only 99% of them. Other inputs may need more, and only
        `capacity=None` can never overflow. With spares this says little, because a rank hands rows
        to others only once it is full, so the busiest one's demand is about the capacity.
        """
        if not 1 <= headroom < math.inf:
            raise ValueError(f"headroom must be at least 1, not {headroom}")
        if not 0 <= quantile <= 1:
            raise ValueError(f"quantile must be from 0 to 1, not {quantile}")
        peak = np.quantile(self.demand.max(axis=1), quantile, method="inverted_cdf")
        return math.ceil(round(peak * headroom, 6) / self.alignment) * self.alignment

    def suggested_placement(self, groups_per_rank: int) -> np.ndarray:
        """A `placement` for `route` that levels the average of these exchanges.

        Every expert gets a group, and the groups that are left go to replicas of the busiest. Each
        layer has a load of its own, so read one layer's routings at a time.

        Returns:
            `[ranks, groups_per_rank]` int32. The parameters that go with it are `w[table.ravel()]`.
        """
        rows = self.per_expert if self.expert_demand is None else self.expert_demand
        if rows is None:
            raise ValueError('layout="rank" does not count the rows of each expert')
        num_ranks = self.demand.shape[1]
        limits = -(-rows.shape[1] // num_ranks), _native.MAX_EXPERTS // num_ranks
        num_groups = _checks.integer("groups_per_rank", groups_per_rank, *limits)
        return _placement.level(rows.mean(axis=0), num_ranks, num_groups)

    def __str__(self) -> str:
        num_exchanges, num_ranks = self.demand.shape
        share = self.dropped.sum() / max(self.demand.sum(), 1)
        advice = f"; suggested: {self.suggested_capacity()}"
        lines = {
            "exchanges": f"{num_exchanges}, of {num_ranks} ranks each",
            "demand of a rank": f"{self.demand.mean():.1f} rows on average, {self.demand.max()} "
            f"at most; imbalance {self.imbalance:.2f}",
            "capacity": f"{self.capacity} rows{advice if self.borrowed is None else ''}",
            "dropped": f"{self.dropped.sum()} rows ({share:.2%})",
        }
        if self.demand_before is not None:
            lines["before balancing"] = (
                f"{self.demand_before.max()} rows at most; imbalance {self.imbalance_before:.2f}"
            )
        if self.borrowed is not None:
            lines["borrowed experts"] = (
                f"{self.borrowed.mean():.2f} a rank on average, {self.borrowed.max()} at most"
            )
        if self.per_expert is not None:
            rows = self.per_expert.mean(axis=0)
            lines["rows of an expert"] = (
                f"from {rows.min():.1f} (expert {rows.argmin()}) to {rows.max():.1f} "
                f"(expert {rows.argmax()}) on average"
            )
        return "\n".join(f"{label:<19}{fact}" for label, fact in lines.items())

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Draws the load, and saves it to `path` if there is one. It needs `moeway[plot]`."""
        try:
            from matplotlib.figure import Figure
        except ImportError as error:
            raise ImportError("Load.plot needs matplotlib. Run: pip install matplotlib") from error
        figure = Figure(figsize=(11, 3.8), layout="constrained")
        if self.per_expert is None:
            self._plot_ranks(figure.subplots())
        else:
            experts, ranks = figure.subplots(1, 2, width_ratios=(3, 2))
            self._plot_experts(experts, self.per_expert)
            self._plot_ranks(ranks)
        for axes in figure.axes:
            axes.locator_params(axis="x", integer=True)
            axes.spines[["top", "right"]].set_visible(False)
            axes.margins(x=0.02, y=0.4)
            axes.legend(
                loc="upper center", ncols=2, columnspacing=1, frameon=False, fontsize="small"
            )
        if path is not None:
            figure.savefig(path)
        return figure

    def _plot_experts(self, axes: Any, rows: np.ndarray) -> None:
        experts = np.arange(rows.shape[1])
        on_odd_rank = experts // -(-len(experts) // self.demand.shape[1]) % 2
        shades = np.where(on_odd_rank, "#8fb8de", "#2f6690")
        axes.bar(experts, rows.mean(axis=0), color=shades, label="average (shaded by rank)")
        axes.plot(experts, rows.max(axis=0), "k_", label="most")
        axes.set(title="Rows that reached each expert", xlabel="expert", ylabel="rows")

    def _plot_ranks(self, axes: Any) -> None:
        ranks, dropped = np.arange(self.demand.shape[1], dtype=float), self.dropped.mean(axis=0)
        kept, suggested = self.demand.mean(axis=0) - dropped, self.suggested_capacity()
        width = 0.8
        if self.demand_before is not None:
            before, width = self.demand_before.mean(axis=0), 0.4
            axes.bar(ranks - 0.2, before, width, color="#b8b8b8", label="before balancing")
            ranks += 0.2
        axes.bar(ranks, kept, width, color="#2f6690", label="kept (average)")
        if dropped.any():
            axes.bar(ranks, dropped, width, bottom=kept, color="#d1495b", label="dropped")
        axes.plot(ranks, self.demand.max(axis=0), "k_", markersize=12, label="most")
        if self.borrowed is None:
            axes.axhline(suggested, color="#2a9d8f", linestyle="--", label=f"suggested {suggested}")
        # A worst-case capacity would flatten the bars.
        if self.capacity <= 2 * suggested:
            axes.axhline(self.capacity, color="#d1495b", label=f"capacity {self.capacity}")
        axes.set(title="Demand of each rank", xlabel="rank", ylabel="rows")


def expert_load(routing: Routing | Sequence[Routing]) -> Load:
    """Reads the load from routings that have left `jit`. With several processes, all must call it.

        out, routing = jax.jit(layer)(x)      # from shard_map, or moe(..., return_routing=True)
        load = moeway.expert_load(routing)
        print(load)
        load.plot("load.png")

    Args:
        routing: The `Routing` of all devices, or a list of those of several steps. It may have
            leading axes, such as a `scan` over layers adds; they count as further exchanges.
    """
    routings = list(routing) if isinstance(routing, Sequence) else [routing]
    if not routings or not all(isinstance(one, Routing) for one in routings):
        raise TypeError("expert_load takes a Routing, or a list of one or more")
    config = routings[0]._config
    if len({dataclasses.replace(one._config, backend="auto") for one in routings}) > 1:
        raise ValueError("the routings were made with different options; read each kind apart")

    parts = [_read(one) for one in routings]
    names = set.intersection(*map(set, parts))
    arrays = {name: np.concatenate([part[name] for part in parts]) for name in names}
    counts, demand = arrays["counts"], arrays["demand"][..., 0]
    if (demand < 0).any():
        raise ValueError("a routing comes from a call that failed, on a bad id or an overflow")
    load = Load(None, counts.sum(axis=2), demand, config.capacity, config.alignment)
    if config.layout == "rank":
        return load
    asked = arrays["expert_demand"][:, 0] if "expert_demand" in arrays else None
    if asked is None or not config.is_balanced:
        return dataclasses.replace(
            load, per_expert=counts.reshape(len(counts), -1), expert_demand=asked
        )

    experts, per_expert = arrays["group_experts"], np.zeros_like(asked)
    np.add.at(per_expert, (np.arange(len(counts))[:, None, None], experts), counts)
    aligned = asked + -asked % config.alignment
    by_owner = np.pad(aligned, [(0, 0), (0, -config.num_experts % config.num_ranks)])
    return dataclasses.replace(
        load,
        per_expert=per_expert,
        expert_demand=asked,
        demand_before=by_owner.reshape(*demand.shape, -1).sum(axis=2),
        borrowed=(experts[..., config.num_owned :] >= 0).sum(axis=2) if config.num_spares else None,
    )


def _imbalance(demand: np.ndarray) -> float:
    average = demand.mean(axis=1).sum()
    return float(demand.max(axis=1).sum() / average) if average else 1.0


def _read(routing: Routing) -> dict[str, np.ndarray]:
    """The arrays of a routing that say what the load was, each as `[exchanges, ranks, n]`. Among
    them is `counts`, the number of rows in each group without padding."""
    config = routing._config
    if isinstance(routing.demand, jax.core.Tracer):
        raise TypeError("expert_load runs on the host: return the Routing from jit first")
    num_devices = routing.demand.shape[-1]
    if num_devices % config.num_ranks:
        raise ValueError(f"the routing holds {num_devices} of its {config.num_ranks} ranks")
    names = "demand", "group_experts", "expert_demand"
    arrays = {name: _fetch(x) for name in names if (x := getattr(routing, name)) is not None}

    num_local, num_buffers = config.num_local_buckets, routing.demand.size
    # The rank layout has no groups, so all its rows in use count as group 0.
    bucket = (
        np.minimum(_fetch(routing.source), 0) if routing.expert is None else _fetch(routing.expert)
    )
    buffers = np.maximum(bucket, -1).reshape(num_buffers, config.capacity) + 1
    arrays["counts"] = np.array([np.bincount(it, minlength=num_local + 1)[1:] for it in buffers])

    def by_exchange(x: np.ndarray) -> np.ndarray:
        x = x.astype(np.int64).reshape(num_buffers // num_devices, num_devices, -1)
        return x[:, _by_group(routing.demand, config)].reshape(-1, config.num_ranks, x.shape[2])

    return {name: by_exchange(x) for name, x in arrays.items()}


def _by_group(demand: jax.Array, config: Config) -> np.ndarray:
    """The order that sorts the devices on the last axis of a routing's array by expert group, and
    then by rank."""
    positions, sharding = np.arange(demand.shape[-1]), getattr(demand, "sharding", None)
    if not isinstance(sharding, jax.sharding.NamedSharding) or len(sharding.spec) < demand.ndim:
        return positions
    entry = sharding.spec[demand.ndim - 1]
    names = [name for name in (entry if isinstance(entry, tuple) else (entry,)) if name]
    shape = [sharding.mesh.shape[name] for name in names]
    if math.prod(shape) != len(positions):
        return positions
    last = [names.index(name) for name in config.axis_names if name in names]
    return np.moveaxis(positions.reshape(shape), last, range(-len(last), 0)).ravel()


def _fetch(x: jax.Array) -> np.ndarray:
    if getattr(x, "is_fully_addressable", True):
        return np.asarray(x)
    return multihost_utils.process_allgather(x, tiled=True)
