"""A part of the contract suite on the XLA back end. `make test-xla` runs the whole."""

import pytest

from support import rerun

BASICS = "plain or bad_id or (gradients_match and drops)"


@pytest.mark.long
def test_the_contract_holds_on_the_dense_path_in_two_processes():
    rerun.contract("-k", f"{BASICS} or fp8", quick=True, backend="xla", processes=2, devices=1)


@pytest.mark.parametrize(
    "tests",
    [
        pytest.param(BASICS, id="basics"),
        pytest.param(
            f"not ({BASICS} or meshes or scan or matching or fp8)",
            id="more",
            marks=pytest.mark.long,
        ),
    ],
)
def test_the_contract_holds_on_the_ragged_path(tests):
    rerun.contract("-p", "xla_backend.stand_in", "-k", tests, quick=True, backend="xla")
