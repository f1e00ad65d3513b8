"""The launcher and the harness, which every test of several processes relies on."""

import atexit
import os
import time

import jax
import numpy as np
import pytest

from support import harness, launch, shared_job


def sum_over_ranks(x):
    return harness.run(lambda x: x + jax.lax.psum(x, "ep"), x)


def test_the_harness_gives_every_process_the_whole_result():
    x = np.arange(4, dtype=np.int32)
    for result in launch.run(sum_over_ranks, x, processes=2, devices=2):
        np.testing.assert_array_equal(result, x + 6)


def fail_or_sleep():
    if launch.index() == 1:
        raise KeyError("the second process's own failure")
    time.sleep(600)


def test_one_failure_ends_a_job_and_shows_its_output():
    with (
        pytest.raises(AssertionError, match="the second process's own failure"),
        launch.start(fail_or_sleep, distributed=False) as job,
    ):
        job.results()
    assert [process.returncode for process in job.processes] == [-9, 1]


def passes():
    pass


def fails():
    raise KeyError("the check's own failure")


def spoils_the_exit():
    atexit.register(os._exit, 3)


def test_a_failed_check_of_a_shared_job_fails_its_own_test_and_the_later_ones():
    job = shared_job.run([passes, fails, spoils_the_exit], processes=1, distributed=False)
    job.assert_passed(passes)
    with pytest.raises(pytest.fail.Exception, match="the check's own failure"):
        job.assert_passed(fails)
    with pytest.raises(pytest.fail.Exception, match="did not run, because fails failed"):
        job.assert_passed(spoils_the_exit)


def test_a_shared_job_that_does_not_exit_cleanly_fails_its_last_check():
    job = shared_job.run([passes, spoils_the_exit], processes=1, distributed=False)
    job.assert_passed(passes)
    with pytest.raises(pytest.fail.Exception, match=r"exit statuses are \[3\]"):
        job.assert_passed(spoils_the_exit)
