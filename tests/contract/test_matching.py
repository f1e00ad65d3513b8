"""Each call meets its own peers, however XLA orders calls and however late a rank is.

XLA runs a program's independent operations at the same time, and in another order on each device,
but only if there are more than eight of them and their buffers are not tiny.
"""

import concurrent.futures

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import moeway
from support import harness, reference
from support.model import late

TOKENS, HIDDEN = 16, 256


def identical_calls(num_ranks, num_calls):
    """A program whose exchanges differ only in their data, so that a swap raises no error."""

    @jax.jit
    def exchange(x, ids, delays):
        routing = harness.route(late(ids, delays[0]), num_experts=2 * num_ranks)
        rows = moeway.dispatch(late(x, delays[1]), routing)
        return rows, moeway.combine(late(rows, delays[2]), routing)

    def program(xs, all_ids, delays):
        results = [exchange(*args) for args in zip(xs, all_ids, delays[0], strict=True)]
        return results, [
            lax.psum(late(x, delays[0, i, 0]), "ep") + 0 * x for i, x in enumerate(xs[:3])
        ]

    def check(seed):
        rng = np.random.default_rng(seed)
        shape = (num_calls, num_ranks * TOKENS)
        xs = rng.integers(-99, 99, (*shape, HIDDEN)).astype(np.float32)
        all_ids = rng.integers(-1, 2 * num_ranks, (*shape, 2), np.int32)
        delays = rng.choice(np.int32([0, 0, 1000, 30_000]), (num_ranks, num_calls, 3))
        results, sums = compiled(list(xs), list(all_ids), delays)
        for (rows, out), x, ids in zip(results, xs, all_ids, strict=True):
            plan = reference.route(ids, num_ranks, num_experts=2 * num_ranks)
            assert np.array_equal(rows, reference.dispatch(x, plan))
            assert np.array_equal(out, reference.combine(rows, plan))
        for total, x in zip(sums, xs, strict=False):
            assert np.array_equal(total[:TOKENS], x.reshape(num_ranks, TOKENS, -1).sum(axis=0))

    compiled = harness.Program(program, harness.mesh(ep=num_ranks))
    return check


@pytest.mark.parametrize(
    ("num_ranks", "num_calls", "num_launches"),
    [
        pytest.param(None, 4, 4, marks=pytest.mark.quick, id="the default mesh"),
        pytest.param(12, 8, 8, marks=pytest.mark.devices(12), id="12 devices"),
    ],
)
def test_independent_uses_of_one_jit_beside_psums_do_not_mix(num_ranks, num_calls, num_launches):
    check = identical_calls(num_ranks or harness.num_ranks(), num_calls)
    for seed in range(num_launches):
        check(seed)


def stamped_round(stamp, ids, delays):
    """How many values of one round trip differ from the round's stamp."""
    routing = harness.route(late(ids, delays[0]), num_experts=lax.axis_size("ep"))
    rows = moeway.dispatch(late(jnp.full((len(ids), 8), stamp), delays[1]), routing)
    out = moeway.combine(late(rows, delays[2]), routing)
    return jnp.sum((rows != stamp) & (routing.source >= 0)[:, None]) + jnp.sum(out != stamp)


def test_a_fast_rank_never_overwrites_a_slow_one():
    num_ranks, num_rounds = harness.num_ranks(), 1000 if harness.IS_FIRST_RUN else 60
    ids = np.random.default_rng(0).integers(0, num_ranks, (num_ranks, num_rounds, 4, 1), np.int32)
    # One rank is late at one phase, each in turn.
    delays, rounds = np.zeros((num_ranks, num_rounds, 3), np.int32), np.arange(num_rounds)
    delays[rounds // 3 % num_ranks, rounds, rounds % 3] = 10_000

    def loop(ids, delays):
        steps = (jnp.arange(1.0, num_rounds + 1), ids[0], delays[0])
        return lax.scan(lambda _, args: (None, stamped_round(*args)), None, steps, unroll=2)[1]

    num_wrong = harness.run(loop, ids, delays)
    assert num_wrong.shape == (num_ranks * num_rounds,) and not num_wrong.any()


def stamped_program(mesh):
    return harness.Program(lambda stamp, ids, d: stamped_round(stamp[0], ids, d[0])[None], mesh)


def stamped_operands(stamp, num_ranks):
    rng = np.random.default_rng(stamp)
    ids = rng.integers(0, num_ranks, (num_ranks * TOKENS, 1), np.int32)
    delays = rng.choice(np.int32([0, 20_000]), (num_ranks, 3))
    return np.full(num_ranks, stamp, np.float32), ids, delays


def test_launches_that_queue_up_do_not_mix():
    program = stamped_program(harness.mesh())
    operands = [
        program.put(*stamped_operands(stamp, harness.num_ranks())) for stamp in range(1, 17)
    ]
    assert not np.any(harness.fetch([program.jitted(*args) for args in operands]))


@pytest.mark.cpu
@pytest.mark.one_process
@pytest.mark.devices(4)
def test_threads_that_launch_on_separate_meshes_do_not_mix():
    def launch_many(first):
        program = stamped_program(jax.sharding.Mesh(jax.devices()[first : first + 2], "ep"))
        return [program(*stamped_operands(1 + first + 4 * idx, 2)) for idx in range(30)]

    with concurrent.futures.ThreadPoolExecutor() as pool:
        assert not np.any(list(pool.map(launch_many, (0, 2))))


@pytest.mark.devices(3)
def test_the_order_of_a_sum_does_not_depend_on_timing():
    rng = np.random.default_rng(0)
    ids = np.int32([[0, 1, 2], [2, 0, 1], [1, 2, 0]] * 3)
    terms = np.float32([1e8, 1, -1e8])

    def total(ids, term, delay):
        routing = harness.route(ids, num_experts=3)
        return moeway.combine(late(jnp.tile(term, (routing.capacity, HIDDEN)), delay[0]), routing)

    program = harness.Program(total, harness.mesh(ep=3))
    delays = rng.choice(np.int32([0, 20_000]), (100 if harness.IS_FIRST_RUN else 10, 3))
    results = [program(ids, terms, delay) for delay in delays]
    for result in results:
        harness.assert_same_bits(result, results[0])
    if harness.EXACT:
        assert results[0][:3, 0].tolist() == [0, 1, 0]
