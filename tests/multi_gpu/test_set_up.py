"""What stands between a machine's GPUs and the tests: the self-check, and the search for GPUs."""

import contextlib
import io
import logging
import os
import subprocess
import sys

import numpy as np
import pytest

import moeway
import multi_gpu
from moeway import shmem
from moeway._cli import doctor
from support import ROOT, harness, launch


def round_trip(backend):
    def layer(x, ids):
        routing = harness.route(ids, num_experts=2, backend=backend)
        return moeway.combine(moeway.dispatch(x, routing), routing)

    return harness.run(layer, np.ones((4, 9), np.float32), np.int32([[1], [0], [1], [0]]))


def use_faulty_kernels():
    warnings = []
    logging.getLogger("moeway").addFilter(warnings.append)
    assert (round_trip("auto") == 1).all()
    with pytest.raises(ValueError, match='backend="native" cannot serve') as refusal:
        round_trip("native")
    return [warning.getMessage() for warning in warnings], str(refusal.value)


def with_a_faulty_kernel(processes, devices, in_process):
    options = multi_gpu.options(processes, devices)
    usual = options["env"]
    faulty = {"MOEWAY_EMULATOR_FAULTY": "moeway_positions"}
    return {**options, "env": lambda idx: {**usual(idx), **(faulty if idx == in_process else {})}}


on_the_emulator = pytest.mark.skipif(
    multi_gpu.wants_real_gpus(), reason="only the emulator can make a kernel faulty"
)


@on_the_emulator
def test_a_wrong_kernel_in_one_process_makes_auto_fall_back_and_native_raise_in_all():
    for (warning,), refusal in launch.run(use_faulty_kernels, **with_a_faulty_kernel(2, 1, 1)):
        for message in (warning, refusal):
            assert "GPU 1 of the job: its kernels fail moeway's self-check" in message
            assert "source positions differs" in message and "clang" in message


def start_shmem_and_ask_the_doctor():
    with pytest.raises(RuntimeError, match="self-check"):
        shmem.init(shmem.get_unique_id(), pe=0, n_pes=1)
    with contextlib.redirect_stdout(io.StringIO()) as output:
        return doctor.main([]), output.getvalue()


@on_the_emulator
def test_a_wrong_kernel_fails_shmem_and_the_doctor():
    status, output = launch.run(start_shmem_and_ask_the_doctor, **with_a_faulty_kernel(1, 2, 0))[0]
    assert status == 1 and "self-check" in output.partition("ROCm back end")[2]


def test_a_probe_that_fails_is_reported_and_never_taken_for_the_emulator(tmp_path):
    # The tests' own JAX is the usual one, and the probe's finds no plugin.
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys\n"
        "if os.environ.get('JAX_PLATFORMS') == 'rocm':\n"
        "    print('no plugin', file=sys.stderr); os._exit(5)"
    )
    env = {**os.environ, "MOEWAY_TEST_GPUS": "real", "PYTHONPATH": str(tmp_path)}
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider"]
    done = subprocess.run(
        [*command, "tests/multi_gpu/test_commands.py"],
        cwd=ROOT,
        env=env,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 1
    assert "status 5:\nno plugin" in done.stdout and "ran on NOTHING" in done.stdout
