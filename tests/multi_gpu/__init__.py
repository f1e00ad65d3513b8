"""The ROCm back end under JAX: on AMD GPUs where there is a /dev/kfd, or else on the emulator.

`MOEWAY_TEST_GPUS` overrides that choice with `real` or `emulated`. Each test runs in processes of
its own, which `options` points at the GPUs or at the emulator.
"""

import functools
import os
import subprocess
import sys
from pathlib import Path

import pytest

from support import ROOT

EMULATOR = ROOT / "build/emulator/plain/libmoeway_emulator.so"


def wants_real_gpus():
    choice = os.environ.get("MOEWAY_TEST_GPUS", "")
    assert choice in ("", "real", "emulated"), f"MOEWAY_TEST_GPUS={choice} is not real or emulated"
    return choice == "real" if choice else Path("/dev/kfd").exists()


@functools.cache
def _probe():
    program = "import jax; print(*(d.device_kind for d in jax.devices('rocm')), sep='\\n')"
    env = {**os.environ, "JAX_PLATFORMS": "rocm", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    return subprocess.run(
        [sys.executable, "-c", program], env=env, capture_output=True, text=True, timeout=300
    )


def real_gpus():
    """The names of the AMD GPUs that the tests run on, or nothing on the emulator. If GPUs are
    wanted and JAX does not find two, the test fails with JAX's own words."""
    if not wants_real_gpus():
        return []
    done = _probe()
    names = done.stdout.splitlines() if done.returncode == 0 else []
    if len(names) < 2:
        pytest.fail(
            f"These tests need two AMD GPUs, but the JAX of {sys.executable} finds {len(names)}. "
            "It needs ROCm 7 and jax-rocm7-plugin; MOEWAY_TEST_GPUS=emulated takes the emulator.\n"
            f"The probe ended with status {done.returncode}:\n{done.stderr[-3000:]}",
            pytrace=False,
        )
    return names


def describe():
    """What the tests have run on."""
    if not wants_real_gpus():
        return "the EMULATOR, not on a GPU"
    try:
        gpus = real_gpus()
    except pytest.fail.Exception:
        return "NOTHING, since JAX does not find two AMD GPUs"
    return f"{len(gpus)} GPUs, through JAX's ROCm plugin ({gpus[0]})"


def options(processes=1, devices=4, at_least=2, **env):
    """The options of `launch.start` for a job with `devices` GPUs in each process."""
    gpus = real_gpus()
    needed = processes * devices if processes > 1 else at_least
    if 0 < len(gpus) < needed:
        pytest.skip(f"this needs {needed} GPUs")
    assert gpus or EMULATOR.exists(), "the emulator is missing; run: make emulator"

    def variables(idx):
        if not gpus:
            return {"JAX_PLATFORMS": "cpu", "MOEWAY_HIP_LIBRARY": str(EMULATOR), **env}
        own = ",".join(str(idx * devices + offset) for offset in range(devices))
        return {
            "JAX_PLATFORMS": "rocm,cpu",
            "JAX_DEFAULT_MATMUL_PRECISION": "highest",
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
            **({"JAX_LOCAL_DEVICE_IDS": own} if processes > 1 else {}),
            **env,
        }

    return {
        "processes": processes,
        "devices": devices,
        "env": variables,
        "distributed": processes > 1,
    }


def two_hosts(devices=2, **env):
    """The options for two processes that count as two hosts, since their PID namespaces differ."""
    as_root = ["--map-root-user"] * bool(os.getuid())
    apart = ["unshare", *as_root, "--pid", "--kill-child", "--mount-proc"]
    if subprocess.run([*apart, "true"], capture_output=True).returncode:
        pytest.skip("this needs the right to make a process namespace")
    return {**options(2, devices, **env), "prefix": lambda idx: apart * idx}
