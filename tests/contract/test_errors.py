"""Mistakes that only show when the program runs."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import moeway
from support import harness, model, pes
from support.inputs import changed


def spread_ids(num_ranks, num_groups=1):
    """Ids that send each rank two rows, from two tokens on each rank."""
    return np.tile(np.arange(2 * num_ranks, dtype=np.int32) % num_ranks, num_groups)[:, None]


def round_trip(ids, **options):
    routing = harness.route(ids, num_experts=lax.axis_size("ep"), capacity=2, **options)
    return moeway.combine(moeway.dispatch(jnp.ones(2), routing), routing)


@pytest.mark.quick
def test_a_bad_id_or_an_overflow_is_named_and_the_next_call_works():
    program, good = harness.Program(round_trip), spread_ids(harness.num_ranks())
    last = harness.num_ranks() - 1
    for pattern, bad in [
        (rf"moeway.route.*rank 1\b.* {last + 1}\b", changed(good, 3, last + 1)),
        (r"moeway.route.*rank 0\b.* 2147483647\b", changed(good, 0, 2**31 - 1)),
        (rf"moeway.route.*rank {last} needs 3 rows.*capacity is 2\b", changed(good, 0, last)),
    ]:
        harness.assert_fails(pattern, lambda bad=bad: program(bad), lambda: program(good))
        assert (program(good) == 1).all()


@pytest.mark.parametrize(
    ("dtype", "value"), [(np.int64, 2**32), (np.uint64, 2**64 - 1), (np.uint32, 2**31)]
)
def test_a_wide_id_is_not_cut_down_to_a_valid_or_a_negative_one(dtype, value):
    program = harness.Program(lambda ids: round_trip(ids, on_overflow="drop"))
    good = spread_ids(harness.num_ranks()).astype(dtype)
    with jax.enable_x64(True):
        bad = changed(good, 2, value)
        harness.assert_fails(rf"rank 1\b.* {value}\b", lambda: program(bad), lambda: program(good))


@pytest.mark.cpu
@pytest.mark.devices(4)
def test_every_device_of_every_expert_group_raises():
    program = harness.Program(round_trip, harness.mesh(dp=2, ep=2))
    good = spread_ids(2, num_groups=2)
    for bad, cause in [(changed(good, 7, 9), "is 9"), (changed(good, 4, 1), "needs 3 rows")]:
        try:
            shards = program.jitted(*program.put(bad)).addressable_shards
            attempts = [shard.data.block_until_ready for shard in shards]
        except jax.errors.JaxRuntimeError:
            attempts = [lambda bad=bad: program(bad)]
        for attempt in attempts:
            harness.assert_fails(f"rank 1 of expert group 1.*{cause}", attempt, None)
        assert (program(good) == 1).all()


def test_an_error_beside_independent_collectives_strands_nobody():
    def with_psums(ids, x, delays):
        # Large enough that XLA runs the branches at the same time, and in any order.
        sums = [lax.psum(model.late(x, delay) @ x.T, "ep") + x for delay in delays[0]]
        trips = [round_trip(jnp.roll(ids, idx, axis=0)) for idx in range(2)]
        return sums, trips, lax.psum(trips[0], "ep") + trips[1]

    num_ranks, program = harness.num_ranks(), harness.Program(with_psums)
    good, x = spread_ids(num_ranks), np.ones((num_ranks * 64, 64), np.float32)
    for rank in range(num_ranks):
        # When the error is found, this rank has yet to join a psum that the others are in.
        delays = changed(np.zeros((num_ranks, 3), np.int32), rank, 500_000)
        bad_call = functools.partial(program, changed(good, 2, 77), x, delays)
        good_call = functools.partial(program, good, x, 0 * delays)
        harness.assert_fails(r"rank 1\b.* 77\b", bad_call, good_call)
        assert (good_call()[2] == num_ranks + 1).all()


def test_an_error_inside_a_loop_ends_it_and_a_program_compiled_afterwards_works():
    def looped(ids, step):
        return lax.scan(
            lambda ids, _: (ids + step, round_trip(ids, on_overflow="drop")), ids, length=8
        )[1]

    ids = np.zeros_like(spread_ids(harness.num_ranks()))
    still = np.zeros_like(ids)
    first = harness.Program(looped)
    harness.assert_fails(
        "num_experts", lambda: first(ids, changed(still, 3, 1)), lambda: first(ids, still)
    )
    assert harness.run(lambda *args: 2 * looped(*args), ids, still).sum() == 2 * 8 * 2


def test_an_error_does_not_spread_to_an_identical_program():
    first, twin = (harness.Program(lambda ids: round_trip(ids)) for _ in range(2))
    good = spread_ids(harness.num_ranks())
    assert (first(good) == 1).all() and (twin(good) == 1).all()
    harness.assert_fails("is 99", lambda: first(changed(good, 0, 99)), lambda: first(good))
    for _ in range(3):
        assert (twin(good) == 1).all()


def test_a_call_whose_result_is_unused_is_removed_with_its_error():
    def ignore(ids):
        round_trip(ids)
        return ids + 1

    ids = changed(spread_ids(harness.num_ranks()), 0, 99)
    np.testing.assert_array_equal(harness.run(ignore, ids), ids + 1)


@pytest.mark.cpu
@pytest.mark.one_process
def test_a_routing_that_was_tampered_with_reads_nothing_out_of_bounds():
    def tampered(x, ids, offset):
        routing = harness.route(ids, num_experts=2 * harness.num_ranks())
        routing = dataclasses.replace(routing, source=routing.source + offset)
        return moeway.dispatch(x, routing)

    program, (x, ids, _, _) = harness.Program(tampered), model.operands(0)
    offsets = np.zeros(harness.num_ranks(), np.int32)
    pattern = r"moeway.dispatch: rank 1: the routing points to a row that does not exist"
    harness.assert_fails(pattern, lambda: program(x, ids, changed(offsets, 1, 2**30)), None)
    assert program(x, ids, offsets).any()


@pytest.mark.cpu
@pytest.mark.one_process
def test_a_rank_that_skips_a_call_is_named_at_the_timeout():
    def sometimes(ids, takes_part):
        return lax.cond(takes_part[0], round_trip, lambda ids: ids[:, 0] * 0.0, ids)

    program, ids = harness.Program(sometimes), spread_ids(harness.num_ranks())
    everyone = np.ones(harness.num_ranks(), bool)
    assert (program(ids, everyone) == 1).all()
    with pes.timeout(0.5):
        pattern = r"moeway.route: timed out after 0.5 s waiting for .*rank 1\b.*MOEWAY_TIMEOUT"
        harness.assert_fails(pattern, lambda: program(ids, changed(everyone, 1, False)), None)
    assert (program(ids, everyone) == 1).all()
