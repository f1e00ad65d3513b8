"""Runs several checks in one job, which is slow to start, and gives each a test of its own.

    CHECKS = [a_sum_is_exact, an_error_reaches_every_process]

    @pytest.fixture(scope="module")
    def job():
        return shared_job.run(CHECKS, processes=2)

    @pytest.mark.parametrize("check", CHECKS)
    def test_in_two_processes(job, check):
        job.assert_passed(check)

A check is a top-level function of no arguments, named for its promise. Every process runs the
checks in order. The first failure ends the job, so the tests of the later checks fail too.
"""

import contextlib
import dataclasses

import pytest

from support import launch

_PASSED = "This check has passed:"


@dataclasses.dataclass
class Outcome:
    """How far a job came."""

    passed: list
    #: The check at which the job failed. A failure to exit cleanly counts against the last one.
    failed: object = None
    #: The launcher's account of the failure, with the output of every process.
    report: str = ""

    def assert_passed(self, check):
        if check is self.failed:
            pytest.fail(self.report, pytrace=False)
        if check not in self.passed:
            pytest.fail(f"it did not run, because {self.failed.__name__} failed", pytrace=False)


def run(checks, *, around=None, **options):
    """Runs a job to its end, and returns its `Outcome`.

    Args:
        around: A top-level generator function that yields once. Each process runs the checks there.
        options: As for `launch.start`.
    """
    names = [launch.name_of(check) for check in checks]
    with launch.start(_run_checks, names, launch.name_of(around or _nothing), **options) as job:
        try:
            job.results()
        except AssertionError as error:
            outputs = [job.output(idx) for idx in range(len(job.processes))]
            num_passed = min(len(checks) - 1, *(output.count(_PASSED) for output in outputs))
            return Outcome(checks[:num_passed], checks[num_passed], str(error))
    return Outcome(checks)


def _nothing():
    yield


def _run_checks(names, around):
    with contextlib.contextmanager(launch.find(*around))():
        for module, name in names:
            launch.find(module, name)()
            print(f"{_PASSED} {name}", flush=True)
