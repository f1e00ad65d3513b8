"""A part of the contract suite on the XLA back end. `make test-xla` runs the whole."""

from support import rerun


def test_the_dense_path_in_two_processes():
    tests = "plain or bad_id or (gradients_match and drops) or fp8"
    rerun.contract("-k", tests, quick=True, backend="xla", processes=2, devices=1)


def test_the_ragged_path():
    tests = "not (meshes or scan or matching or fp8 or reported_faults or asking_for)"
    rerun.contract("-p", "xla_backend.stand_in", "-k", tests, quick=True, backend="xla")
