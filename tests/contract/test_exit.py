"""A process that ends while its launches are still running."""

import pytest

from support import harness, launch, model


def launch_and_leave():
    program = harness.Program(model.layer)
    operands = program.put(*model.operands(0, tokens=500, hidden=32))
    for _ in range(8):
        program.jitted(*operands)


@pytest.mark.once
def test_exit_with_work_in_flight_is_clean():
    with launch.start(launch_and_leave, processes=1, devices=4, distributed=False) as job:
        job.results()
        assert job.output(0) == ""
