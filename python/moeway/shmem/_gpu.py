"""Symmetric memory on an AMD GPU: which GPU, and the calls that only a GPU has."""

import operator
import os
from typing import Literal, TypeAlias

import jax

from moeway import _native
from moeway._backends.gpu import world as gpu_world

Device: TypeAlias = 'jax.Device | int | Literal["cpu", "current"] | None'


def choose(device: Device) -> tuple[int, int | None] | None:
    """Returns HIP's number for the GPU and its JAX device's id if known; `None` for host memory."""
    is_emulated = gpu_world.is_emulated()
    if device == "cpu":
        return None
    # Looking for a GPU starts JAX or HIP, which a program on the host may never need.
    if device in (None, "current") and not is_emulated and not os.path.exists("/dev/kfd"):
        return None
    if device is None:
        default = jax.default_device.value
        device = (
            default if isinstance(default, jax.Device) else jax.local_devices(backend=default)[0]
        )
    if isinstance(device, jax.Device):
        if device.process_index != device.client.process_index():
            raise ValueError(f"{device} belongs to another process")
        return (gpu_world.ordinal(device), device.id) if device in gpu_world.devices() else None
    if device == "current":
        if not _has_usable_gpu():
            return None
        ordinal = _native.rocm_current_gpu()
    elif isinstance(device, str) or (ordinal := operator.index(device)) < 0:
        raise ValueError(
            f'device must be a JAX device, a GPU\'s number, "current" or "cpu", not {device!r}'
        )
    stand_ins = jax.local_devices(backend="cpu") if is_emulated else []
    return ordinal, stand_ins[ordinal].id if ordinal < len(stand_ins) else None


def _has_usable_gpu() -> bool:
    """Any machine with AMD's graphics has /dev/kfd, with or without ROCm."""
    try:
        return bool(_native.rocm_architectures() and _native.rocm_gpu_names())
    except RuntimeError:
        return False


def target(platform: str | None, name: str) -> str | None:
    """The custom call that runs `name` on a GPU, or `None` if `platform` is not one."""
    if platform == "cpu" and gpu_world.is_emulated():
        return f"moeway_emulated_{name}"
    return f"moeway_rocm_{name}" if platform == "rocm" else None


def as_handle(name: str, value: object) -> int:
    """Reads a HIP handle from an integer or a ctypes pointer. `None` gives the null handle."""
    value = getattr(value, "value", value)
    if value is not None and not (isinstance(value, int) and 0 <= value < 1 << 64):
        raise TypeError(f"{name} must be a handle of HIP's, as an integer, not {value!r}")
    return value or 0
