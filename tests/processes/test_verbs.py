"""The verbs across the processes of one host."""

import os
import random
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import moeway
from support import WHOLE, harness, inputs, launch, reference, rerun, shared_job

#: `make soak-verbs` raises it.
ROUNDS = int(os.environ.get("MOEWAY_TEST_ROUNDS", "300"))


@pytest.mark.parametrize(
    ("processes", "devices"),
    [*[(2, 1)] * WHOLE, pytest.param(4, 1, marks=pytest.mark.long), (2, 2)],
)
def test_the_contract_holds(processes, devices):
    rerun.contract(quick=not WHOLE, processes=processes, devices=devices, timeout=1500)


def round_trip(x, ids):
    routing = harness.route(ids, num_experts=4)
    return moeway.combine(moeway.dispatch(x, routing), routing)


def operands(num_ranks, hidden=8, num_tokens=6):
    rng = np.random.default_rng(0)
    x = inputs.normal(rng, (num_ranks * num_tokens, hidden))
    return x, rng.integers(0, 4, (len(x), 2)).astype(np.int32)


def expected(x, ids, num_ranks):
    plan = reference.route(ids, num_ranks, num_experts=4)
    return reference.combine(reference.dispatch(x, plan), plan)


def a_process_that_compiles_again_still_meets_its_peers():
    x, ids = operands(4)
    program = harness.Program(round_trip)
    for step in range(4):
        if jax.process_index() == step % 2:
            jax.clear_caches()
        harness.assert_same_bits(program(x + step, ids), expected(x + step, ids, 4))


def meshes_of_some_devices_take_turns():
    x, ids = operands(2)
    for members in [(0, 2), (3, 1), (0, 1), (2, 3), (0, 2)] * 2:
        devices = [jax.devices()[idx] for idx in members]
        if all(device.process_index != jax.process_index() for device in devices):
            continue
        program = harness.Program(round_trip, jax.sharding.Mesh(devices, "ep"))
        for shard in program.jitted(*program.put(x, ids)).addressable_shards:
            harness.assert_same_bits(np.asarray(shard.data), expected(x, ids, 2)[shard.index])


def identical_calls_and_one_that_a_loop_repeats_meet_their_peers():
    def layer(x, ids):
        routing = harness.route(ids, num_experts=4)
        twice = moeway.dispatch(x, routing) + moeway.dispatch(x, routing)

        # Not a scan, from which JAX itself would hoist the call.
        def step(state):
            return state[0] + 1, state[1] + moeway.dispatch(x, routing)

        return jax.lax.while_loop(lambda state: state[0] < 6, step, (0, twice))[1]

    x, ids = operands(4)
    x = np.round(x * 8)
    plan = reference.route(ids, 4, num_experts=4)
    np.testing.assert_array_equal(harness.run(layer, x, ids), 8 * reference.dispatch(x, plan))


def a_small_heap_serves_a_long_loop_beside_an_open_call():
    def layer(x, ids):
        routing = harness.route(ids, num_experts=4)
        looped = jax.lax.fori_loop(0, 60, lambda _, x: round_trip(x, ids) * 0 + x + 1, x)
        return looped, moeway.dispatch(x, routing)

    x, ids = operands(4, hidden=4096)
    x = np.round(x)
    looped, rows = harness.run(layer, x, ids)
    np.testing.assert_array_equal(looped, x + 60)
    harness.assert_same_bits(rows, reference.dispatch(x, reference.route(ids, 4, num_experts=4)))


def exhaustion_is_an_error_for_all_and_loses_nothing():
    program, good = harness.Program(round_trip), operands(4)
    pattern = r"moeway.dispatch: rank 0: the heap of 4194304 bytes .* needs \d{7} bytes.*HEAP_SIZE"
    for _ in range(3):
        with pytest.raises(Exception, match=pattern):
            program(*operands(4, hidden=200_000))
        harness.assert_same_bits(program(*good), expected(*good, 4))


def a_call_that_half_fits_leaves_room_for_the_next():
    ids = operands(4)[1]
    routing = harness.Program(lambda ids: harness.route(ids, num_experts=4))
    routing = routing.jitted(*routing.put(ids))
    dispatch = harness.Program(moeway.dispatch)
    # Each of a process's two devices needs 60% of the heap, and then 30%.
    with pytest.raises(Exception, match="has no room"):
        dispatch(operands(4, hidden=105_000)[0], routing)
    x = operands(4, hidden=52_000)[0]
    plan = reference.route(ids, 4, num_experts=4)
    harness.assert_same_bits(dispatch(x, routing), reference.dispatch(x, plan))


def failed_launches_leave_nothing_in_the_heap():
    def layer(x, ids, good_ids):
        return round_trip(x, ids), round_trip(x, good_ids)

    x, ids = operands(4, hidden=4096)
    program = harness.Program(layer)
    for _ in range(25):
        with pytest.raises(Exception, match=r"rank 3: expert_ids\[5, 1\] is 9"):
            program(x, np.where(np.arange(ids.size).reshape(ids.shape) == 47, 9, ids), ids)
    harness.assert_same_bits(program(x, ids, ids)[0], expected(x, ids, 4))


def ranks_that_disagree_get_the_same_error():
    program = harness.Program(round_trip)
    with pytest.raises(Exception, match="ranks disagree") as caught:
        program(*operands(4, hidden=8 + 8 * jax.process_index()))
    message = str(caught.value)
    assert "rank 0 has" in message and "float32[6, 8]" in message
    assert "rank 2 has" in message and "float32[6, 16]" in message
    assert len(set(harness.all_gather(message[message.index("moeway.") :]))) == 1
    good = operands(4)
    harness.assert_same_bits(program(*good), expected(*good, 4))


def batches_beside_other_calls_meet_the_right_ones():
    def layer(x, ids):
        all_ids = jnp.stack([ids, ids[:, ::-1]])
        batched = jax.vmap(round_trip, (None, 0), 1)
        return batched(x, all_ids), batched(-x, 3 - all_ids), round_trip(2 * x, ids)

    x, ids = operands(4, hidden=256)
    program, want = harness.Program(layer), expected(x, ids, 4)
    assert "stablehlo.while" not in program.jitted.lower(*program.put(x, ids)).as_text()
    first, second, alone = program(x, ids)
    for got in (first[:, 0], first[:, 1], -second[:, 0], -second[:, 1], alone / 2):
        np.testing.assert_array_equal(got, want)


CHECKS = [
    ranks_that_disagree_get_the_same_error,
    batches_beside_other_calls_meet_the_right_ones,
    a_process_that_compiles_again_still_meets_its_peers,
    meshes_of_some_devices_take_turns,
    identical_calls_and_one_that_a_loop_repeats_meet_their_peers,
    a_small_heap_serves_a_long_loop_beside_an_open_call,
    exhaustion_is_an_error_for_all_and_loses_nothing,
    a_call_that_half_fits_leaves_room_for_the_next,
    failed_launches_leave_nothing_in_the_heap,
]


@pytest.fixture(scope="module")
def job():
    return shared_job.run(CHECKS, processes=2, devices=2, env={"MOEWAY_HEAP_SIZE": "4M"})


@pytest.mark.parametrize("check", CHECKS)
def test_in_two_processes_with_a_small_heap(job, check):
    job.assert_passed(check)


def large_round_trips():
    # An odd width starts the rows at every offset within a cache line.
    x, ids = operands(2, hidden=4099, num_tokens=512)
    program = harness.Program(round_trip)
    for sign in (1, -1):
        harness.assert_same_bits(program(sign * x, ids), expected(sign * x, ids, 2))


def test_rows_that_outgrow_the_cache_arrive_whole():
    launch.run(large_round_trips, processes=2, devices=1)


def stamped_rounds():
    """Runs rounds whose data says which round it is from. Each process in turn is late to each
    verb. Returns the process's usage after a tenth of the rounds, and after all of them."""
    num_ranks, rng = jax.device_count(), random.Random(jax.process_index())
    ids = np.random.default_rng(0).integers(0, 6, (num_ranks * 8, 1)).astype(np.int32)
    route = harness.Program(lambda ids: harness.route(ids, num_experts=6))
    dispatch = harness.Program(lambda x, r: moeway.dispatch(jnp.tile(x[:, None], 512), r))
    combine = harness.Program(moeway.combine)
    [ids] = route.put(ids)

    def after_delay(stamp, phase, program, *args):
        if stamp % (3 * num_ranks) == 3 * jax.process_index() + phase:
            time.sleep(rng.uniform(0, 0.004))
        return program.jitted(*args)

    for stamp in range(ROUNDS):
        x = np.arange(len(ids), dtype=np.float32) + 100 * stamp
        routing = after_delay(stamp, 0, route, ids)
        rows = after_delay(stamp, 1, dispatch, *dispatch.put(x), routing)
        [shard] = after_delay(stamp, 2, combine, rows, routing).addressable_shards
        assert (np.asarray(shard.data) == x[shard.index[0], None]).all(), stamp
        if stamp == ROUNDS // 10:
            early = launch.usage()
    return early, launch.usage()


def test_stamped_rounds_with_delays_keep_their_stamps_and_leak_nothing():
    for early, late in launch.run(stamped_rounds, processes=3, timeout=240 + ROUNDS / 10):
        print(f"bytes and descriptors: {early} after {ROUNDS // 10} rounds, {late} after {ROUNDS}")
        assert late[0] - early[0] < 8 << 20
        assert abs(late[1] - early[1]) <= 2
