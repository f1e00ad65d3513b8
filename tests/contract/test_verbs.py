"""`route`, `dispatch` and `combine` against the reference, over shapes, options and ids.

Compiling is what costs time, so each program runs on many seeded draws of its operands.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import moeway
from support import harness, inputs, reference

NUM_DRAWS = 25 if harness.IS_FIRST_RUN else 3


@dataclasses.dataclass
class Case:
    tokens: int
    top_k: int
    row: tuple[int, ...]
    local_experts: int
    dtype: type = jnp.float32
    options: dict = dataclasses.field(default_factory=dict)
    ranks: int | None = None


def case(name, *args, quick=False, **keywords):
    value = Case(*args, **keywords)
    marks = [pytest.mark.quick] * quick
    marks += [pytest.mark.devices(value.ranks)] if value.ranks else []
    return pytest.param(value, id=name, marks=marks)


def dropping(capacity, **options):
    return {"capacity": capacity, "on_overflow": "drop", **options}


def random_case(seed):
    rng = np.random.default_rng(seed)
    tokens, top_k, width, local, alignment = map(int, rng.integers(1, [40, 9, 300, 7, 6]))
    capacity = int(rng.integers(1, 2 + tokens * top_k // alignment)) * alignment
    options = dropping(capacity, alignment=alignment) if seed % 2 else {"alignment": alignment}
    return case(f"seed {seed}", tokens, top_k, (width,), local, reference.FLOATS[seed % 3], options)


CASES = [
    case("plain", 9, 3, (67,), 3, jnp.bfloat16, quick=True),
    case("aligned and dropping", 11, 4, (7,), 3, options=dropping(24, alignment=4), quick=True),
    case("rank layout", 6, 3, (2, 5), 2, jnp.float16, {"layout": "rank"}, quick=True),
    case("rank layout, dropping", 13, 2, (9,), 4, options=dropping(10, layout="rank")),
    case("scalar rows, alignment over the tokens", 2, 2, (), 5, options={"alignment": 16}),
    case("H=1, K=1", 5, 1, (1,), 1, jnp.float16),
    case("H=3584, K=16", 3, 16, (3584,), 8, jnp.bfloat16),
    case("K over a wave, and over the experts", 2, 70, (4,), 2),
    case("many tokens and experts", 300, 6, (3,), 100),
    case("float64", 7, 3, (70,), 2, jnp.float64),
    case("no tokens", 0, 2, (4,), 2),
    case("no slots", 3, 0, (4,), 2),
    case("empty rows", 3, 2, (0,), 2),
    case("no capacity", 3, 2, (4,), 2, options=dropping(0)),
    case("W=1", 5, 2, (7,), 4, ranks=1),
    case("W=3", 5, 2, (7,), 2, ranks=3),
    case("W=12", 5, 4, (7,), 2, options={"alignment": 2}, ranks=12),
    *map(random_case, range(4)),
]


@pytest.mark.parametrize("case", CASES)
def test_the_verbs_match_the_reference(case):
    num_ranks = case.ranks or harness.num_ranks()
    options = {"num_experts": num_ranks * case.local_experts, **case.options}
    takes_weights = options.get("layout") != "rank"

    # JAX cannot compile a shard_map whose operands are all empty, so one passes through.
    def verbs(ids, x, rows, weights, filler):
        routing = harness.route(ids, **options)
        got = {
            "dispatch": moeway.dispatch(x, routing),
            "weighted dispatch": moeway.dispatch(x, routing, weights),
            "combine": moeway.combine(rows, routing),
        }
        if takes_weights:
            got["weighted combine"] = moeway.combine(rows, routing, weights)
        return routing, got, filler

    program = harness.Program(verbs, harness.mesh(ep=num_ranks))
    for seed in range(3 if case.row == (3584,) else NUM_DRAWS):
        rng = np.random.default_rng(seed)
        ids = inputs.expert_ids(rng, (num_ranks * case.tokens, case.top_k), options["num_experts"])
        plan = reference.route(ids, num_ranks, **options)
        x = inputs.normal(rng, (len(ids), *case.row), case.dtype)
        rows = inputs.normal(rng, (len(plan.source), *case.row), case.dtype)
        weights = inputs.normal(rng, ids.shape)
        # The contract says that these values are never read, so a NaN there must not spread.
        rows[plan.source < 0], weights[~plan.kept], x[~plan.kept.any(axis=1)] = [np.nan] * 3

        with jax.enable_x64(case.dtype == jnp.float64):
            routing, got, _ = program(ids, x, rows, weights, np.zeros(num_ranks))
        harness.assert_routing(routing, plan)
        harness.assert_same_bits(got.pop("dispatch"), reference.dispatch(x, plan))
        want = {
            "weighted dispatch": reference.dispatch(x, plan, weights),
            "combine": reference.combine(rows, plan),
            "weighted combine": reference.combine(rows, plan, weights),
        }
        for name in got:
            harness.assert_sums(got[name], want[name], f"{name}, seed {seed}")


@pytest.mark.devices(2)
def test_both_layouts_give_the_routing_that_was_worked_out_by_hand():
    ids = np.array([[3, 0], [1, 1], [-1, 0], [0, 2], [2, 3], [1, -1]], np.int32)

    def both_layouts(ids):
        return (
            harness.route(ids, num_experts=4, **dropping(6, alignment=2)),
            harness.route(ids, num_experts=4, **dropping(4, layout="rank")),
        )

    by_expert, by_rank = harness.run(both_layouts, ids, on=harness.mesh(ep=2))
    assert by_expert.source.tolist() == [0, 2, 3, -1, 1, 5, 3, 4, 0, 4, -1, -1]
    assert by_expert.expert.tolist() == [0, 0, 0, -1, 1, 1, 0, 0, 1, 1, -1, -1]
    assert by_expert.group_sizes.tolist() == [4, 2, 2, 2]
    assert by_expert.num_rows.tolist() == by_expert.demand.tolist() == [6, 4]
    assert by_expert.kept.tolist() == (ids >= 0).tolist()
    assert by_rank.source.tolist() == [0, 1, 2, 3, 0, 3, 4, -1]
    assert (by_rank.num_rows.tolist(), by_rank.demand.tolist()) == ([4, 3], [5, 3])
    assert by_rank.kept[5].tolist() == [False, False]
    assert by_rank.group_sizes is None and by_rank.expert is None


def test_the_default_capacity_holds_the_worst_ids():
    num_ranks, num_tokens = harness.num_ranks(), 3
    # Every slot goes to rank 0: either to the same experts, or one token to each expert.
    same = np.tile(np.arange(2, dtype=np.int32), (num_ranks * num_tokens, 1))
    spread = np.arange(same.size, dtype=np.int32).reshape(same.shape) % 16
    settings = [{}, {"alignment": 5}, {"layout": "rank"}]
    program = harness.Program(
        lambda ids: [harness.route(ids, num_experts=16 * num_ranks, **s) for s in settings]
    )
    for ids in (same, spread):
        plain, aligned, by_rank = program(ids)
        assert plain.kept.all() and aligned.kept.all() and by_rank.kept.all()
        assert plain.demand[0] == plain.capacity == ids.size
        assert by_rank.demand[0] == by_rank.capacity == len(ids)
        assert aligned.demand[0] <= aligned.capacity <= ids.size + 16 * 4


def test_the_rank_layout_runs_a_layer_with_ids_and_weights_sent_along():
    rng, num_ranks = np.random.default_rng(0), harness.num_ranks()
    ids = inputs.expert_ids(rng, (num_ranks * 6, 3), 2 * num_ranks)
    x, weights = inputs.normal(rng, (len(ids), 5)), inputs.normal(rng, ids.shape)

    def layer(x, ids, weights):
        routing = harness.route(ids, num_experts=2 * num_ranks, layout="rank")
        x, ids, weights = moeway.dispatch((x, ids, weights), routing)
        mine = (ids // 2 == jax.lax.axis_index("ep")) & (routing.source >= 0)[:, None]
        # Expert e multiplies by e + 1.
        gain = jnp.where(mine, weights * (ids + 1), 0).sum(axis=1, keepdims=True)
        return moeway.combine(gain * x, routing)

    gain = np.where(ids >= 0, weights * (ids + 1), 0).sum(axis=1, keepdims=True)
    np.testing.assert_allclose(harness.run(layer, x, ids, weights), gain * x, atol=1e-4)
