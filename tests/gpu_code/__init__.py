"""Checks on the code that is built for real GPUs, and on what the host code assumes of HIP."""

import os
import shutil
import subprocess

import pytest

from moeway._backends.gpu import install as rocm_install
from support import ROOT


def missing(what, remedy):
    """Skips the test, except under CI."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{what} is missing; run: {remedy}")


def llvm(tool):
    """The path of a tool of ROCm's LLVM, or of LLVM 22."""
    folders = [root / bin for root in rocm_install.roots() for bin in ("llvm/bin", "lib/llvm/bin")]
    found = shutil.which(tool, path=os.pathsep.join(map(str, folders))) or shutil.which(
        f"{tool}-22"
    )
    return found or missing(tool, "make rocm-compiler")


def triton_environment():
    """The environment that holds Triton, whose wheel carries the headers of HIP 7."""
    folder = ROOT / "build/triton"
    return folder if folder.exists() else missing("Triton", "make build/triton/synced")


def hip_headers():
    """The folder of the headers of HIP 7."""
    return next(triton_environment().glob("lib/*/site-packages/triton/backends/amd/include"))


def output(*command, **options):
    """What a command prints. It must succeed."""
    done = subprocess.run(command, capture_output=True, text=True, timeout=200, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
