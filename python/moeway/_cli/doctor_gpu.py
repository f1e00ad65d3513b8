"""The ROCm section of `python -m moeway doctor`."""

import collections

from moeway import _native
from moeway._backends.gpu import world as gpu_world
from moeway._cli import demo
from moeway._cli.doctor import Lines


def section() -> Lines:
    """The kernels, HIP, JAX's GPUs, and if all three are there, the long self-check and a layer."""
    missing = False
    for label, find in {"kernels": _kernels, "HIP": _hip, "JAX": _jax}.items():
        try:
            yield label, find()
        except RuntimeError as error:
            missing = True
            yield label, f"missing: {error}"
    if missing:
        return
    gpu_world.connect()
    yield "sweep", f"{min(_native.rocm_sweep())} calls on each device have the CPU's bits"
    devices = gpu_world.devices()
    errors = demo.errors(devices)
    gpu_world.check()
    if not all(error <= demo.TOLERANCE for error in errors.values()):
        raise RuntimeError("a layer on the GPUs differs from a dense computation")
    yield "self-test", f"a layer on {len(devices)} devices matches a dense computation"


def _kernels() -> str:
    return f"{', '.join(_native.rocm_architectures())}, from {_native.rocm_compiler()}"


def _hip() -> str:
    # JAX comes first, so that the copy of HIP that it loads is the one found.
    gpu_world.devices()
    name, (major, minor), is_emulator = _native.rocm_library()
    if is_emulator:
        return f"the emulator, not a GPU ({name})"
    gpus = collections.Counter(_native.rocm_gpu_names())
    found = ", ".join(f"{count} x {gpu}" for gpu, count in gpus.items())
    return f"{major}.{minor} ({name}), with {found or 'no GPU; check access to /dev/kfd'}"


def _jax() -> str:
    if devices := gpu_world.devices():
        return f"{len(devices)} devices"
    raise RuntimeError(
        "JAX finds no AMD GPU; install ROCm 7 and the jax-rocm7-plugin of JAX's version, and leave "
        "rocm in JAX_PLATFORMS if that is set"
    )
