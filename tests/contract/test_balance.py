"""Spares, placements and trims: the plan against the reference, and layers against a dense one."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import moeway
from support import harness, inputs, model, moe, reference

NUM_DRAWS = 25 if harness.IS_FIRST_RUN else 4


def case(name, tokens, top_k, experts, *, quick=False, ranks=None, **options):
    """One case for the test of the plan.

    `experts` is the number on each rank, or the total if `ranks` is given. The options go to
    `route`, except for two: `groups` asks for a random placement with that many groups a rank, and
    `ranked` asks for random priorities of that dtype.
    """
    marks = [pytest.mark.quick] * quick + ([pytest.mark.devices(ranks)] if ranks else [])
    return pytest.param((tokens, top_k), experts, ranks, options, id=name, marks=marks)


def trimmed(factor, **options):
    return {"capacity_factor": factor, "on_overflow": "trim", **options}


CASES = [
    case("spares", 9, 3, 3, spares=3, alignment=2, quick=True),
    case("more spares than experts", 7, 2, 1, spares=3),
    case("too few spares", 12, 3, 4, **trimmed(1.1, spares=1, ranked=jnp.bfloat16)),
    case("too few spares, dropping", 12, 3, 4, spares=2, capacity=33, on_overflow="drop"),
    case("spares for 60 experts on 8 ranks", 10, 4, 60, ranks=8, spares=8, alignment=3),
    case("spares for 5 experts on 12 ranks", 5, 2, 5, ranks=12, spares=1),
    case("spares on one rank", 5, 2, 3, ranks=1, spares=3),
    case("spares and no slots", 3, 0, 2, spares=2),
    case("placement", 9, 3, 2, groups=3, alignment=2),
    case("placement, trimmed", 20, 2, 2, quick=True, **trimmed(0.7, groups=4, ranked=np.float32)),
    case("trimmed", 15, 4, 3, **trimmed(0.6, alignment=3)),
    case("trimmed, rank layout", 15, 3, 2, **trimmed(0.3, layout="rank", ranked=np.int32)),
    case("flagged", 8, 3, 2, capacity=20, on_error="flag", ranked=np.float32),
]


def random_placement(rng, num_ranks, num_groups, num_experts):
    table = rng.integers(-1, num_experts, num_ranks * num_groups, np.int32)
    table[:num_experts] = np.arange(num_experts)
    return rng.permutation(table).reshape(num_ranks, num_groups)


@pytest.mark.parametrize(("shape", "experts", "ranks", "options"), CASES)
def test_the_plan_is_the_reference_and_the_verbs_follow_it(shape, experts, ranks, options):
    num_ranks = ranks or harness.num_ranks()
    options = {"num_experts": experts * (1 if ranks else num_ranks), **options}
    num_groups, dtype = options.pop("groups", None), options.pop("ranked", None)

    def verbs(ids, priority, table, x):
        routing = harness.route(ids, priority=priority, placement=table, **options)
        rows = moeway.dispatch(x, routing)
        return routing, rows, moeway.combine(rows, routing)

    program = harness.Program(verbs, harness.mesh(ep=num_ranks))
    for seed in range(NUM_DRAWS):
        rng, table, tables, priority = np.random.default_rng(seed), None, None, None
        ids = inputs.expert_ids(rng, (num_ranks * shape[0], shape[1]), options["num_experts"])
        if num_groups:
            table = random_placement(rng, num_ranks, num_groups, options["num_experts"])
            tables = np.tile(table, (num_ranks, 1))
        if dtype:
            priority = (rng.integers(-4, 4, ids.shape) * rng.choice([-1.0, 1.0, 2**27])).astype(
                dtype
            )
        x = inputs.normal(rng, (len(ids), 3))
        plan = reference.route(ids, num_ranks, priority=priority, placement=table, **options)

        routing, rows, out = program(ids, priority, tables, x)
        harness.assert_routing(routing, plan)
        harness.assert_same_bits(rows, reference.dispatch(x, plan))
        harness.assert_sums(out, reference.combine(rows, plan))


@pytest.mark.parametrize("alignment", [1, 4])
def test_with_a_spare_for_each_expert_no_ids_lose_a_token(alignment):
    num_ranks, num_slots = harness.num_ranks(), 8 * 3
    options = {"num_experts": 3 * num_ranks, "spares": 3, "alignment": alignment}
    program = harness.Program(lambda ids: harness.route(ids, **options))
    for seed in range(4 * NUM_DRAWS):
        rng = np.random.default_rng(seed)
        ids = inputs.expert_ids(rng, (num_ranks * 8, 3), 3 * num_ranks)
        if seed < num_ranks:
            ids[:] = 3 * seed + np.arange(3)
        routing = program(ids)
        assert routing.capacity == (num_slots + 6 * (alignment - 1)) // alignment * alignment
        assert routing.ok.all() and (routing.kept == (ids >= 0)).all()


def test_no_expert_is_lent_when_every_rank_fits():
    num_ranks = harness.num_ranks()
    ids = inputs.expert_ids(np.random.default_rng(1), (num_ranks * 9, 2), 2 * num_ranks)
    demand = reference.route(ids, num_ranks, num_experts=2 * num_ranks).demand

    def lent(ids):
        options = {"num_experts": 2 * num_ranks, "spares": 2}
        fitting = [int(demand.max()), int(demand.max()) - 1]
        return [harness.route(ids, capacity=n, **options).group_experts[2:] >= 0 for n in fitting]

    roomy, one_short = harness.run(lent, ids)
    assert (roomy.sum(), one_short.sum()) == (0, (demand == demand.max()).sum())


@pytest.mark.devices(2)
def test_a_trim_takes_from_the_fullest_groups_and_from_their_senders_alike():
    # Rank 0 sends the first 200 of expert 0's rows, and rank 1 all the other rows.
    ids = np.full((400, 1), -1, np.int32)
    ids[:362, 0] = np.repeat([0, 1, 2, 3], [239, 93, 18, 12])
    options = {"num_experts": 8, "capacity": 160, "on_overflow": "trim"}
    routing = harness.run(lambda ids: harness.route(ids, **options), ids, on=harness.mesh(ep=2))
    assert routing.group_sizes[:4].tolist() == [65, 65, 18, 12]
    assert routing.expert_demand[:4].tolist() == [239, 93, 18, 12]
    assert np.flatnonzero(routing.kept[:239]).tolist() == [*range(33), *range(200, 232)]


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64, np.uint32, jnp.float16])
def test_the_lowest_priority_goes_first(dtype):
    num_ranks = harness.num_ranks()
    if np.dtype(dtype).kind == "f":
        top, step = np.finfo(dtype).max, np.finfo(dtype).eps
        ascending = np.array([-np.inf, -top, -1, 1, 1 + step, np.inf], dtype)
    else:
        ascending = np.iinfo(dtype).max - np.array([np.iinfo(dtype).max, 2**31, 3, 2, 1, 0], dtype)
    order = np.array([3, 5, 0, 4, 1, 2])
    priority = np.tile(ascending[order], num_ranks)[:, None]

    def kept(priority):
        ids = jnp.zeros(priority.shape, jnp.int32)
        options = {"num_experts": num_ranks, "on_overflow": "trim", "priority": priority}
        return [harness.route(ids, capacity=n * num_ranks, **options).kept for n in (2, 5)]

    with jax.enable_x64(np.dtype(dtype).itemsize == 8):
        two, five = harness.run(kept, priority)
    assert (two.reshape(-1, 6) == (order >= 4)).all()
    assert (five.reshape(-1, 6) == (order >= 1)).all()


def test_fetch_experts_copies_any_dtype_and_zeroes_the_groups_not_in_use():
    rng, num_ranks = np.random.default_rng(0), harness.num_ranks()
    options = {"num_experts": 2 * num_ranks - 1, "spares": 2}
    shapes = {np.float32: (3, 5), np.int8: (7,), jnp.bfloat16: (), np.bool_: (2,)}
    params = [inputs.bits(rng, (2 * num_ranks, *shape), dtype) for dtype, shape in shapes.items()]
    program = harness.Program(lambda ids, w: moeway.fetch_experts(w, harness.route(ids, **options)))
    for seed in range(NUM_DRAWS):
        ids = rng.integers(0, 1 + seed % options["num_experts"], (num_ranks * 6, 2), np.int32)
        ids[:, 1] = options["num_experts"] - 1 - ids[:, 1]
        experts = reference.route(ids, num_ranks, **options).group_experts
        for got, whole in zip(program(ids, params), params, strict=True):
            want = whole[experts]
            want[experts < 0] = 0
            harness.assert_same_bits(got, want)


def skewed(seed, share):
    """Operands in which that share of the tokens choose the two experts of the last rank."""
    x, ids, weights, experts = model.operands(seed, tokens=8, top_k=2)
    crowd = np.random.default_rng(seed).random(len(ids)) < share
    ids[crowd] = len(experts) - 1, len(experts) - 2
    return x, ids, weights, experts


@pytest.mark.quick
def test_gradients_with_spares_match_a_dense_model_at_every_skew_with_the_same_bits_twice():
    program = harness.Program(functools.partial(model.layer, spares=2))
    sharded, dense = (jax.jit(model.with_gradients(fn)) for fn in (program.mapped, model.dense))
    for seed, share in enumerate([0, 0.5, 0.9, 1]):
        operands = skewed(seed, share)
        got, again = (harness.fetch(sharded(*program.put(*operands))) for _ in range(2))
        model.assert_close(got, dense(*operands))
        jax.tree.map(harness.assert_same_bits, got, again)


def test_gradients_with_a_placement_match_a_dense_model_and_a_new_table_compiles_nothing():
    num_ranks = harness.num_ranks()

    def placed(x, ids, weights, experts, table):
        routing = harness.route(ids, num_experts=2 * num_ranks, placement=table)
        rows = moeway.dispatch(x, routing)
        rows = jnp.einsum("ri,rio->ro", rows, experts[routing.expert], precision="highest")
        return moeway.combine(jnp.tanh(rows), routing, weights)

    program = harness.Program(placed)

    @jax.jit
    def sharded(*operands):
        return model.with_gradients(lambda *args: program.mapped(*args, operands[4]))(*operands[:4])

    for seed in range(3):
        x, ids, weights, experts = skewed(seed, 0.6)
        table = random_placement(np.random.default_rng(seed), num_ranks, 3, len(experts))
        operands = x, ids, weights, experts[table.ravel()], np.tile(table, (num_ranks, 1))
        *got, to_groups = harness.fetch(sharded(*program.put(*operands)))
        to_experts = np.zeros_like(experts)
        np.add.at(to_experts, table.ravel(), to_groups)
        want = model.with_gradients(model.dense)(x, ids, weights, experts)
        model.assert_close((*got, to_experts), want)
    assert sharded._cache_size() == 1


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"spares": 2}, id="spares"),
        pytest.param({"on_overflow": "repeat", "capacity": 6, "alignment": 2}, id="repeat"),
        pytest.param({"on_overflow": "repeat", "spares": 1}, id="repeat with a spare"),
    ],
)
def test_moe_loses_no_token_and_has_the_gradients_of_a_dense_model(options):
    def layer(x, ids, weights, w):
        where = {"axis_name": "ep", "mesh": harness.mesh(), "backend": harness.BACKEND}
        return moeway.moe(moe.experts, w, x, ids, weights, **where, **options)

    sharded, dense = (jax.jit(model.with_gradients(fn)) for fn in (layer, model.dense))
    for seed, share in enumerate([0, 0.5, 1]):
        x, ids, weights, w = skewed(seed, share)
        # The first call fits in one round.
        ids[np.arange(len(ids)) % 8 > (7 if seed else 0)] = -1
        got = harness.fetch(sharded(*harness.put((x, ids, weights, w), harness.mesh())))
        model.assert_close(got, dense(x, ids, weights, w))
