"""Results whose memory starts as garbage, and buffers that are very large."""

import ctypes
import functools

import jax
import numpy as np
import pytest

import moeway
from support import harness, inputs, model, reference

M_PERTURB = -6


@pytest.fixture
def dirty_memory():
    """Makes glibc fill all that it allocates with 0xff, which is a NaN of any width."""
    libc = ctypes.CDLL(None)
    # It fills with the complement of the low byte, and zero would turn it off.
    libc.mallopt(M_PERTURB, 0x100)
    try:
        assert np.isnan(np.empty(100_000, np.float32)).all()
        yield
    finally:
        libc.mallopt(M_PERTURB, 0)


def test_two_training_steps_read_nothing_unwritten(dirty_memory):
    program = harness.Program(functools.partial(model.layer, alignment=8))
    sharded = jax.jit(model.with_gradients(program.mapped))
    dense = jax.jit(model.with_gradients(model.dense))
    x, ids, weights, experts = model.operands(0, tokens=100, hidden=16)
    for _ in range(2):
        got = harness.fetch(sharded(*program.put(x, ids, weights, experts)))
        model.assert_close(got, dense(x, ids, weights, experts))
        x, experts = x - 0.01 * got[1], experts - 0.01 * got[3]


def test_megabytes_of_padding_are_zero(dirty_memory):
    x, ids, _, experts = model.operands(0, hidden=32)
    options = {"num_experts": len(experts), "capacity": 50_001}
    rows = harness.run(lambda x, ids: moeway.dispatch(x, harness.route(ids, **options)), x, ids)
    plan = reference.route(ids, harness.num_ranks(), **options)
    assert rows.tobytes() == reference.dispatch(x, plan).tobytes()


@pytest.mark.once
def test_a_row_that_starts_past_two_to_the_31_elements_arrives_in_its_place():
    # This takes 2 GiB. tests/unit reads rows at such offsets, which takes none.
    width, alignment = 2**16, 2**15 + 1
    x = np.random.default_rng(0).integers(1, 256, (2, width), np.uint8)

    def send(x, ids):
        routing = harness.route(ids, num_experts=2, capacity=2 * alignment, alignment=alignment)
        return moeway.dispatch(x, routing)[alignment - 1 : alignment + 2]

    rows = harness.run(send, x, np.int32([[1], [0]]), on=harness.mesh(ep=1))
    harness.assert_same_bits(rows[1], x[0])
    assert not rows[[0, 2]].any()


@pytest.mark.once
def test_a_result_too_large_for_the_cache_has_the_same_rows():
    rng, options = np.random.default_rng(0), {"num_experts": 16, "alignment": 8}
    x, ids = inputs.bits(rng, (1024, 20_001), np.uint8), rng.integers(-1, 16, (1024, 6), np.int32)
    plan = reference.route(ids, 2, **options)
    assert plan.num_rows.sum() * x[0].nbytes > 80 << 20

    def layer(x, ids):
        return moeway.dispatch(x, harness.route(ids, **options))

    got = harness.run(layer, x, ids, on=harness.mesh(ep=2))
    assert np.array_equal(got, reference.dispatch(x, plan))
