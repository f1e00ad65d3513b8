"""`moeway.expert_load`."""

import dataclasses
import sys

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import moeway
from support import harness

#: Two ranks of three tokens. Experts 0 and 1 get 4 and 3 tokens, and expert 3 gets one.
IDS = np.array([[0, 0], [0, 1], [1, -1], [0, 3], [0, 1], [-1, -1]], np.int32)
TIGHT = {"num_experts": 4, "capacity": 6, "alignment": 2, "on_overflow": "drop"}


def routing_of(ids, on=None, spec=None, **options):
    def route(ids):
        return harness.route(ids, **options)

    program = harness.Program(route, on or harness.mesh(ep=2), in_specs=spec, out_specs=spec)
    return program.jitted(*program.put(ids))


@pytest.fixture(scope="module")
def tight():
    return routing_of(IDS, **TIGHT)


def test_the_load_counts_the_rows_that_were_asked_for_kept_and_dropped(tight):
    load = moeway.expert_load(tight)
    assert load.per_expert.tolist() == [[4, 2, 0, 1]]
    assert load.per_rank.tolist() == [[6, 1]]
    assert load.demand.tolist() == [[8, 2]]
    assert load.dropped.tolist() == [[2, 0]]
    assert load.imbalance == 8 / 5
    assert "2 rows (20.00%)" in str(load)


def test_the_suggested_capacity_holds_every_row(tight):
    load = moeway.expert_load(tight)
    assert (load.suggested_capacity(), load.suggested_capacity(headroom=1)) == (10, 8)
    enough = routing_of(IDS, **{**TIGHT, "capacity": 8, "on_overflow": "error"})
    assert moeway.expert_load(enough).per_expert.tolist() == [[4, 3, 0, 1]]


def test_steps_and_stacked_layers_are_further_exchanges(tight):
    idle = routing_of(np.full_like(IDS, -1), **TIGHT)
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), idle, tight, idle)
    load = moeway.expert_load([stacked, idle])
    assert load.demand.tolist() == [[0, 0], [8, 2], [0, 0], [0, 0]]
    assert [load.suggested_capacity(quantile=q, headroom=1) for q in (0.75, 0.76)] == [0, 8]
    assert moeway.expert_load(idle).imbalance == 1


def test_ranks_are_told_from_groups_in_any_order_of_the_axes():
    # Devices in the order (ep, dp): group 0 picks expert 0, and group 1 picks experts 1 and 2.
    ids = np.array([[0], [1], [0], [2], [0], [2]], np.int32)
    routing = routing_of(ids, harness.mesh(dp=2, ep=3), P(("ep", "dp")), num_experts=3)
    assert moeway.expert_load(routing).per_expert.tolist() == [[3, 0, 0], [0, 1, 2]]


def test_the_rank_layout_has_no_experts():
    load = moeway.expert_load(routing_of(IDS, num_experts=4, layout="rank"))
    assert (load.per_expert, load.per_rank.tolist()) == (None, [[5, 1]])
    assert "expert" not in str(load)
    assert len(load.plot().axes) == 1


def test_the_plot_draws_the_load(tight, tmp_path):
    load = moeway.expert_load(tight)
    experts, ranks = load.plot(tmp_path / "load.png").axes
    assert [bar.get_height() for bar in experts.patches] == [4, 2, 0, 1]
    assert [bar.get_height() for bar in ranks.patches] == [6, 2, 2, 0]
    assert (tmp_path / "load.png").read_bytes().startswith(b"\x89PNG")


def test_without_matplotlib_the_plot_says_what_to_install(tight, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(ImportError, match="pip install matplotlib"):
        moeway.expert_load(tight).plot()


def test_spares_show_the_load_before_and_after():
    options = {"num_experts": 4, "spares": 2, "capacity": 4}
    load = moeway.expert_load(routing_of(IDS, **options))
    assert load.per_expert.tolist() == load.expert_demand.tolist() == [[4, 3, 0, 1]]
    assert (load.demand_before.tolist(), load.demand.tolist()) == ([[7, 1]], [[4, 4]])
    assert (load.imbalance_before, load.imbalance, load.borrowed.tolist()) == (1.75, 1, [[0, 1]])
    assert "before balancing   7 rows at most" in str(load)
    assert [bar.get_height() for bar in load.plot().axes[1].patches] == [7, 1, 4, 4]


def test_a_suggested_placement_levels_what_was_asked_for_and_not_what_was_kept(tight):
    table = moeway.expert_load(tight).suggested_placement(3)
    assert sorted(table.tolist()) == [[0, 1, 2], [0, 1, 3]]
    load = moeway.expert_load(routing_of(IDS, num_experts=4, placement=table))
    assert load.per_expert.tolist() == [[4, 3, 0, 1]]
    assert (load.demand.max(), load.demand_before.max(), load.borrowed) == (4, 7, None)


@pytest.mark.parametrize(
    ("num_experts", "num_ranks", "num_groups"), [(60, 8, 8), (8, 16, 2), (256, 64, 5), (3, 2, 5)]
)
def test_a_suggested_placement_holds_every_expert_and_is_nearly_level(
    num_experts, num_ranks, num_groups
):
    for seed in range(5):
        asked = np.random.default_rng(seed).gamma(2, 1000, (1, num_experts)).astype(int)
        ranks = np.zeros((1, num_ranks))
        table = moeway.Load(asked, ranks, ranks, 0, 1).suggested_placement(num_groups)
        assert (table.shape, table.dtype) == ((num_ranks, num_groups), np.int32)
        assert all(len({*row[row >= 0]}) == (row >= 0).sum() for row in table)
        replicas = np.bincount(table[table >= 0], minlength=num_experts)
        assert replicas.all()
        totals = np.append(asked[0] / replicas, 0)[table].sum(axis=1)
        assert totals.max() <= (1.01 if num_groups > 2 else 1.1) * totals.mean()


def test_mistakes_are_named(tight):
    other = dataclasses.replace(tight, _config=dataclasses.replace(tight._config, alignment=1))
    for argument, message in [
        ([], "takes a Routing"),
        (IDS, "takes a Routing"),
        ([tight, other], "different options"),
        (jax.tree.map(lambda x: np.split(np.asarray(x), 2)[0], tight), "1 of its 2 ranks"),
        (dataclasses.replace(tight, demand=np.array([-1, -1])), "a call that failed"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            moeway.expert_load(argument)
    with pytest.raises(TypeError, match="return the Routing from jit"):
        jax.eval_shape(moeway.expert_load, tight)
    with pytest.raises(ValueError, match="groups_per_rank must be at least 2, not 1"):
        moeway.expert_load(tight).suggested_placement(1)
    for option in {"headroom": 0.5}, {"quantile": 2}:
        with pytest.raises(ValueError, match=f"{next(iter(option))} must be"):
            moeway.expert_load(tight).suggested_capacity(**option)
