"""tests/contract on the GPU back end: its short form, or all under `make test-gpu-contract`."""

import jax.numpy as jnp
import numpy as np
import pytest

import moeway
import multi_gpu
from support import WHOLE, harness, launch, reference, rerun


@pytest.mark.timeout(3600)
@pytest.mark.parametrize(
    ("processes", "devices"),
    [(1, 12), pytest.param(2, 2, marks=pytest.mark.long), *[(4, 1)] * WHOLE],
)
def test_the_contract_holds(processes, devices):
    if gpus := multi_gpu.real_gpus():
        devices = max(1, min(devices, len(gpus) // processes))
    options = multi_gpu.options(processes, devices if WHOLE else min(devices, 4))
    rerun.contract(quick=not WHOLE, gpu=True, timeout=3500 if WHOLE else 240, **options)


@pytest.mark.skipif(not WHOLE, reason="`make test-gpu-contract` runs it")
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("ragged", [False, True], ids=["dense", "ragged"])
def test_the_contract_holds_on_two_hosts(ragged):
    if ragged and multi_gpu.real_gpus():
        pytest.skip("GPUs take the ragged path anyway")
    # Tokens do cross in collectives here, and only jax.set_mesh gives a nested shard_map devices.
    left_out = "not gathers_no_tokens and not nested_shard_maps"
    args = ["-k", left_out, *["-p", "xla_backend.stand_in"] * ragged]
    rerun.contract(*args, gpu=True, exact=False, timeout=3500, **multi_gpu.two_hosts())


def far_rows():
    width, alignment = 2**16, 2**15 + 1
    x = np.random.default_rng(0).standard_normal((2, width)).astype(jnp.bfloat16)

    def round_trip(x, ids):
        routing = harness.route(ids, num_experts=2, capacity=2 * alignment, alignment=alignment)
        rows = moeway.dispatch(x, routing)
        return rows[alignment], [moeway.combine(rows, routing, wire=w) for w in (None, "fp8")]

    row, sums = harness.run(round_trip, x, np.int32([[1], [0]]), on=harness.mesh(ep=1))
    for got, want in zip([row, *sums], [x[0], x, reference.quantise(x, "fp8")], strict=True):
        np.testing.assert_array_equal(got.astype(np.float32), want.astype(np.float32))


@pytest.mark.skipif(not WHOLE, reason="it takes 8 GiB; `make test-gpu-contract` runs it")
@pytest.mark.timeout(900)
def test_a_row_that_starts_past_two_to_the_31_elements_makes_the_round_trip():
    launch.run(far_rows, timeout=800, **multi_gpu.options(devices=1, MOEWAY_HEAP_SIZE="5G"))
