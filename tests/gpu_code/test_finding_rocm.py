"""How the build and the library find a ROCm that pip has installed, and do without any."""

import os
import shutil
import sys

import pytest
from multi_gpu import EMULATOR

from gpu_code import output
from moeway.shmem import _gpu
from support import ROOT


@pytest.fixture(params=["_rocm_sdk_core", "rocm"])
def rocm(request, tmp_path):
    """A package that is laid out as AMD's wheels are, and the variables that put it on the path."""
    package = tmp_path / request.param
    (package / "lib/llvm/bin").mkdir(parents=True)
    (package / "lib/llvm/bin/clang++").touch(0o755)
    shutil.copy(EMULATOR, package / "lib/libamdhip64.so.7")
    env = {name: value for name, value in os.environ.items() if name != "ROCM_PATH"}
    return package, {**env, "PYTHONPATH": str(tmp_path)}


def test_the_hip_of_a_rocm_from_pip_is_loaded(rocm):
    package, env = rocm
    program = "from moeway import rocm; print(rocm.hip_library())"
    assert output(sys.executable, "-c", program, env=env) == f"{package}/lib/libamdhip64.so.7\n"


def test_the_compiler_of_a_rocm_from_pip_is_taken_unless_rocm_path_names_another(rocm):
    package, env = rocm
    command = sys.executable, ROOT / "python/moeway/_backends/gpu/install.py"
    assert output(*command, env=env) == f"{package}/lib/llvm/bin/clang++\n"
    assert output(*command, env={**env, "ROCM_PATH": str(package / "nothing")}) == "\n"


def test_a_gpu_driver_without_rocm_leaves_the_arrays_on_the_host(monkeypatch):
    if os.path.exists("/dev/kfd"):
        pytest.skip("this host has a GPU")
    monkeypatch.setattr(os.path, "exists", lambda path: True)
    assert _gpu.choose("current") is None
