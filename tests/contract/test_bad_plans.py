"""Placements, priorities and routings that turn out to be bad only when the program runs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import moeway
from support import harness, model, reference


def operands(num_groups=1, num_ranks=None):
    """Ids, tables and priorities under which each rank gets 4 rows. The last expert is unplaced."""
    num_ranks = num_ranks or harness.num_ranks()
    ids = np.tile(np.arange(2 * num_ranks, dtype=np.int32), 2 * num_groups).reshape(-1, 2)
    table = np.arange(2 * num_ranks, dtype=np.int32).reshape(-1, 2)
    return [ids, np.tile(table, (num_groups * num_ranks, 1)), np.ones(ids.shape, np.float32)]


def spoilt(operand, at, value, **sizes):
    """Good operands, but for one change to the ids (0), the tables (1) or the priorities (2)."""
    arrays = operands(**sizes)
    arrays[operand][at] = value
    return arrays


def count_rows(ids, table, priority, **options):
    options |= {"num_experts": table.size + 1, "placement": table, "priority": priority}
    routing = harness.route(ids, capacity=4, **options)
    return routing, moeway.combine(moeway.dispatch(jnp.ones(len(ids)), routing), routing)


def mistakes():
    """Bad operands, each under the pattern of the error that it must cause."""
    num_ranks = harness.num_ranks()
    unplaced, everywhere = 2 * num_ranks, (slice(1, None, num_ranks), 0)
    return {
        rf"rank 1: expert_ids\[0, 1\] is {unplaced}, but the placement": spoilt(
            0, (2, 1), unplaced
        ),
        r"rank 1: expert_ids\[1, 0\] is 99, but num_experts": spoilt(0, (3, 0), 99),
        r"placement\[1, 0\] is 77, but it must be -1 or an expert": spoilt(1, everywhere, 77),
        r"placement\[1, 0\] is -2, but it must be -1 or an expert": spoilt(1, everywhere, -2),
        r"rank 0 .*placement\[0, 0\] = 0.*rank 1 .*placement\[0, 0\] = 1": spoilt(
            1, num_ranks, (1, 0)
        ),
        r"rank 1: priority\[1, 1\] is NaN": spoilt(2, (3, 1), np.nan),
    }


@pytest.mark.quick
def test_a_bad_placement_or_priority_is_named_and_the_next_call_works():
    program = harness.Program(lambda *args: count_rows(*args, on_overflow="trim")[1])
    for pattern, bad in mistakes().items():
        harness.assert_fails(pattern, lambda bad=bad: program(*bad), lambda: program(*operands()))
        assert (program(*operands()) == 2).all()


def test_a_nan_priority_of_a_slot_with_no_expert_is_not_read():
    ids, table, priority = spoilt(0, (3, 1), -1)
    priority[3, 1] = np.nan
    routing, _ = harness.run(lambda *a: count_rows(*a, on_overflow="trim"), ids, table, priority)
    assert routing.ok.all()


@pytest.mark.quick
def test_a_flagged_fault_raises_nothing_and_leaves_the_other_tokens_alone():
    num_ranks = harness.num_ranks()
    program = harness.Program(lambda *args: count_rows(*args, on_error="flag"))
    overflow = spoilt(0, (slice(2, 4), 0), 0)
    overflow[0][2:4, 1] = 1
    for ids, tables, priority in [*mistakes().values(), overflow, operands()]:
        routing, out = program(ids, tables, priority)
        np.testing.assert_array_equal(out, routing.kept.sum(1))
        table = tables[:num_ranks]
        if (tables.reshape(-1, *table.shape) != table).any():
            assert not routing.ok.any() and not routing.kept.any()
            continue
        options = {"placement": table, "priority": priority, "capacity": 4, "on_error": "flag"}
        plan = reference.route(ids, num_ranks, num_experts=table.size + 1, **options)
        harness.assert_routing(routing, plan)
        assert routing.ok.all() == (routing.kept.all() and not np.isnan(priority).any())


@pytest.mark.devices(4)
def test_a_flag_reaches_every_expert_group():
    program = harness.Program(
        lambda *args: count_rows(*args, on_error="flag")[0].ok, harness.mesh(dp=2, ep=2)
    )
    assert not program(*spoilt(0, (7, 0), 99, num_groups=2, num_ranks=2)).any()
    assert program(*operands(2, 2)).all()


@pytest.mark.one_process
def test_a_donated_state_survives_a_flagged_fault():
    program = harness.Program(lambda *args: count_rows(*args, on_error="flag"))

    def step(state, *args):
        routing, out = program.mapped(*args)
        return jnp.where(routing.ok.all(), state + out, state)

    step = jax.jit(step, donate_argnums=0)
    state = program.put(np.zeros(2 * harness.num_ranks(), np.float32))[0]
    for args in operands(), spoilt(0, (0, 0), 99), operands():
        state = step(state, *program.put(*args))
    assert (np.asarray(state) == 4).all()
    assert "moeway_check" not in step.lower(state, *program.put(*args)).as_text()


@pytest.mark.parametrize("verb", ["dispatch", "combine", "fetch_experts"])
def test_a_routing_is_refused_on_a_rank_that_did_not_make_it(verb):
    num_ranks, (_, ids, _, _) = harness.num_ranks(), model.operands(0)
    routing = harness.run(lambda ids: harness.route(ids, num_experts=num_ranks * 2, spares=2), ids)
    num_rows = {"dispatch": len(ids) // num_ranks, "combine": routing.capacity, "fetch_experts": 2}
    program = harness.Program(lambda it: getattr(moeway, verb)(jnp.ones(num_rows[verb]), it))
    # Each rank gets the routing of the one before, as under a mesh in another order.
    rolled = jax.tree.map(lambda leaf: np.roll(leaf, len(leaf) // num_ranks, axis=0), routing)
    pattern = r"rank \d+: the routing was made by rank \d+"
    harness.assert_fails(pattern, lambda: program(rolled), lambda: program(routing))
    assert program(routing).max() >= 1
