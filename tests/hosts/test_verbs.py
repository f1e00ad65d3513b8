"""The verbs across hosts."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import moeway
from support import WHOLE, harness, hosts, inputs, launch, model, reference, rerun, shared_job


@pytest.mark.long
def test_the_contract_holds_on_two_hosts():
    with hosts.make() as network:
        rerun.contract(quick=not WHOLE, exact=False, devices=1, timeout=1500, **network.options())


def combine_by_host(rows, plan, weights, host_of_rank, wire, rounding):
    """What combine gives across hosts, in the documented order. Each other host sums and rounds its
    own rows of a token, and that sum takes the place of the first slot that the host serves."""
    capacity, num_tokens = len(rows) // len(host_of_rank), len(plan.rows) // len(host_of_rank)
    host_of_slot = np.where(plan.rows >= 0, host_of_rank[plan.rows // capacity], -1)
    own_host = np.repeat(host_of_rank, num_tokens)[:, None]
    if rounding == "twice":
        # A term comes from each rank of the token's host, and from each other host.
        origins = np.where(host_of_slot == own_host, plan.rows // capacity, -1 - host_of_slot)
        table, terms = np.full_like(plan.rows, -1), []
        for origin in np.unique(origins[plan.kept]):
            there = plan.kept & (origins == origin)
            part = dataclasses.replace(plan, rows=np.where(there, plan.rows, -1))
            table[there] = sum(map(len, terms)) + there.nonzero()[0]
            terms.append(reference.combine(rows, part, weights, rounding=rounding))
        return reference.combine(
            np.concatenate(terms), dataclasses.replace(plan, rows=table), wire=wire
        )
    table = np.where(host_of_slot == own_host, plan.rows, -1)
    terms = [reference.quantise(rows, wire)]
    final_weights = None if weights is None else weights.copy()
    for host in np.unique(host_of_rank):
        there = (host_of_slot == host) & (own_host != host)
        part = dataclasses.replace(plan, rows=np.where(there, plan.rows, -1))
        first = there & (there.cumsum(axis=1) == 1)
        table[first] = sum(map(len, terms)) + first.nonzero()[0]
        terms.append(reference.quantise(reference.combine(rows, part, weights, wire=wire), wire))
        if weights is not None:
            final_weights[first] = 1
    return reference.combine(
        np.concatenate(terms), dataclasses.replace(plan, rows=table), final_weights
    )


def check_every_verb(placement, order, num_groups, dtype, row, wire, **options):
    """Checks the bits of each verb on a mesh of the devices in `order`, which are split into
    `num_groups` expert groups. `placement` gives the host of each process."""
    devices = np.array(jax.devices())[list(order)]
    mesh = jax.sharding.Mesh(devices.reshape(num_groups, -1), ("dp", "ep"))
    num_ranks, rng = mesh.shape["ep"], np.random.default_rng(len(row) + num_groups)
    options["num_experts"], rounding = 2 * num_ranks, options.pop("rounding", "once")
    ids = inputs.expert_ids(rng, (num_groups, num_ranks * 9, 4), 2 * num_ranks)
    ids[:, ::2] = rng.integers(0, 2 * num_ranks, ids[:, ::2].shape)
    plans = [reference.route(group, num_ranks, **options) for group in ids]
    x = inputs.normal(rng, (*ids.shape[:2], *row), dtype)
    rows = inputs.normal(rng, (num_groups, len(plans[0].source), *row), dtype)
    weights = inputs.normal(rng, ids.shape)

    def verbs(ids, x, rows, weights):
        routing = harness.route(ids, rounding=rounding, **options)
        sent, sent_ids = moeway.dispatch((x, ids), routing, wire=wire)
        scaled = moeway.dispatch(x, routing, weights, wire=wire)
        summed = moeway.combine(rows, routing, wire=wire)
        weighted = moeway.combine(rows, routing, weights, wire=wire)
        [products] = jax.vjp(lambda w: moeway.combine(rows, routing, w), weights)[1](x)
        return sent, sent_ids, scaled, summed, weighted, products

    program = harness.Program(verbs, mesh)
    operands = [array.reshape(-1, *array.shape[2:]) for array in (ids, x, rows, weights)]
    results = program(*operands)
    jax.tree.map(harness.assert_same_bits, program(*operands), results)
    for group, plan in enumerate(plans):
        *got, products = (np.split(result, num_groups)[group] for result in results)
        where = np.array([placement[device.process_index] for device in mesh.devices[group]])
        want = [
            reference.dispatch(x[group], plan, wire=wire),
            reference.dispatch(ids[group], plan),
            reference.dispatch(x[group], plan, weights[group], wire=wire),
            combine_by_host(rows[group], plan, None, where, wire, rounding),
            combine_by_host(rows[group], plan, weights[group], where, wire, rounding),
        ]
        for idx, pair in enumerate(zip(got, want, strict=True)):
            np.testing.assert_array_equal(*pair, err_msg=f"result {idx} of {mesh}", strict=True)
        model.assert_close(products, reference.dot(x[group], rows[group], plan).astype(np.float32))


def an_error_of_one_group_reaches_all_and_the_next_call_works():
    def layer(x, ids, good_ids):
        routings = [harness.route(i, num_experts=4, capacity=4) for i in (ids, good_ids)]
        there_and_back = [moeway.combine(moeway.dispatch(x, r), r) for r in routings]
        return sum(there_and_back), jax.lax.psum(x, "dp")

    program = harness.Program(layer, harness.mesh(dp=2, ep=4))
    good = np.arange(32, dtype=np.int32)[:, None] % 4
    x = inputs.normal(np.random.default_rng(0), (32, 300))
    for bad, pattern in [(9, r"expert_ids\[3, 0\] is 9"), (0, "needs 5 rows")] * 2:
        ids = np.where(np.arange(32)[:, None] == 31, bad, good)
        harness.assert_fails(pattern, lambda ids=ids: program(x, ids, good), None)
        np.testing.assert_array_equal(program(x, good, good)[0], 2 * x)


def a_small_heap_serves_a_loop_over_rows_that_take_several_chunks():
    def layer(x, ids, weights):
        def step(x, _):
            routing = harness.route(ids, num_experts=8, capacity=24)
            rows = moeway.dispatch(x, routing)
            out, pull_back = jax.vjp(lambda w: moeway.combine(rows, routing, w), weights)
            return out + 1, pull_back(jnp.ones_like(x))[0]

        x, products = jax.lax.scan(step, x, length=5)
        return x, products[0]

    x = np.random.default_rng(0).integers(-9, 10, (64, 40_000)).astype(np.float32)
    ids = (np.arange(64, dtype=np.int32)[:, None] // 8 + np.int32([1, 2, 5])) % 8
    out, products = harness.run(layer, x, ids, np.tile(np.float32([0.25, 0.25, 0.5]), (64, 1)))
    assert np.array_equal(out, x + 5)
    assert (products == x.sum(axis=1, keepdims=True)).all()


def training_follows_the_dense_model():
    x, ids, weights, experts = model.operands(0)

    def train(layer, x, ids, weights, experts):
        def step(state, _):
            def loss(weights, experts):
                return jnp.sum((layer(x, ids, weights, experts) - jnp.sin(x)) ** 2)

            gradients = jax.grad(loss, (0, 1))(*state)
            return jax.tree.map(lambda p, g: p - 0.01 * g, state, gradients), None

        return jax.lax.scan(step, (weights, experts), length=3)[0]

    trained = harness.run(lambda *args: train(model.layer, *args), x, ids, weights, experts)
    assert np.abs(trained[1] - experts).max() > 0.01
    model.assert_close(trained, train(model.dense, x, ids, weights, experts))


#: The host of each process. Each process has two devices.
PLACEMENT = (0, 1, 0, 2)
SHUFFLED = np.random.default_rng(1).permutation(8)


def devices_in_order_give_the_documented_bits():
    check_every_verb(PLACEMENT, range(8), 1, jnp.bfloat16, (70,), None)


def shuffled_devices_that_drop_rows_give_the_documented_bits():
    options = {"capacity": 16, "on_overflow": "drop"}
    check_every_verb(PLACEMENT, SHUFFLED, 1, jnp.float32, (3, 50), "fp8", **options)


def groups_within_a_host_beside_groups_across_hosts_give_the_documented_bits():
    # Two of these four groups are each on one host.
    check_every_verb(PLACEMENT, [0, 4, 2, 3, 1, 6, 7, 5], 4, jnp.float16, (1,), "fp4", alignment=4)


def two_groups_of_shuffled_devices_give_the_documented_bits():
    check_every_verb(PLACEMENT, SHUFFLED, 2, jnp.float32, (5,), None)


def rounding_twice_gives_the_documented_bits():
    check_every_verb(PLACEMENT, SHUFFLED, 1, jnp.bfloat16, (140,), "fp8", rounding="twice")


CHECKS = [
    devices_in_order_give_the_documented_bits,
    shuffled_devices_that_drop_rows_give_the_documented_bits,
    groups_within_a_host_beside_groups_across_hosts_give_the_documented_bits,
    two_groups_of_shuffled_devices_give_the_documented_bits,
    rounding_twice_gives_the_documented_bits,
    an_error_of_one_group_reaches_all_and_the_next_call_works,
    a_small_heap_serves_a_loop_over_rows_that_take_several_chunks,
    training_follows_the_dense_model,
]


@pytest.fixture(scope="module")
def job():
    env = {"MOEWAY_HEAP_SIZE": "64M", "MOEWAY_TIMEOUT": "60"}
    with hosts.make(3) as network:
        return shared_job.run(CHECKS, devices=2, env=env, **network.options(PLACEMENT))


@pytest.mark.parametrize("check", CHECKS)
def test_on_three_unequal_hosts(job, check):
    job.assert_passed(check)


def on_a_bad_wire():
    check_every_verb((0, 1), range(4), 1, jnp.bfloat16, (2000,), None)
    training_follows_the_dense_model()


def test_delay_and_loss_change_no_result():
    with hosts.make(delay=0.005, loss=0.01) as network:
        launch.run(on_a_bad_wire, devices=2, **network.options((0, 1)))
        num_carried, num_dropped = network.losses()
    assert num_dropped > num_carried / 200 > 5
