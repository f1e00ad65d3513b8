"""Connects the GPUs of each host of the job to each other, once."""

import itertools
import os
import threading

import jax

from moeway import _native
from moeway._jax import private

_lock = threading.Lock()
_attempts = itertools.count()
#: Empty until the first attempt to connect; then why the GPUs cannot serve, or `None`.
_outcome: list[str | None] = []
#: The host and the PE number of each GPU that is connected.
_pes: dict[jax.Device, tuple[int, int]] = {}


def is_emulated() -> bool:
    """Whether `MOEWAY_HIP_LIBRARY` names the emulator, which then serves JAX's CPU devices."""
    return bool(os.environ.get("MOEWAY_HIP_LIBRARY")) and _native.rocm_library()[2]


def hip_library() -> str:
    """The name under which `ctypes.CDLL` finds the copy of HIP that moeway uses."""
    return _native.rocm_library()[0]


def devices() -> list[jax.Device]:
    """The GPUs of all processes, in the order in which each host numbers its PEs."""
    platform = "cpu" if is_emulated() else "rocm"
    try:
        found = jax.devices(platform)
    except RuntimeError:
        return []
    return sorted(found, key=lambda device: (device.process_index, device.id))


def pe_of(device: jax.Device) -> tuple[int, int] | None:
    """A GPU's host, and its PE number there; `None` for a device that is not connected."""
    return _pes.get(device)


def num_hosts() -> int:
    """The hosts of the job's GPUs. It is 1 until they are connected."""
    return 1 + max((host for host, _ in _pes.values()), default=0)


def ordinal(device: jax.Device) -> int:
    """HIP's number for one of this process's devices."""
    if is_emulated():
        return jax.local_devices(backend="cpu").index(device)
    return device.local_hardware_id


def obstacle() -> str | None:
    """Why the kernels cannot serve, or `None` if they can. The first call connects the GPUs. A
    process that has none can still lower a program for them, so that is no obstacle."""
    try:
        _native.rocm_architectures()
    except RuntimeError as error:
        return str(error)
    with _lock:
        if not _outcome and devices():
            _attempt()
        return _outcome[0] if _outcome else None


def connect() -> None:
    """Gives each GPU its heap, lets it address the others of its host, and checks its kernels.

    Lowering a verb does this, so only a program that was lowered elsewhere, as by `jax.export`,
    needs the call. Every process must make it. Once it has succeeded, it does nothing.
    """
    _native.rocm_architectures()
    if not devices():
        raise RuntimeError("JAX has no AMD GPU; `python -m moeway doctor` says what is missing")
    with _lock:
        if _outcome != [None] and (reason := _attempt()):
            raise RuntimeError(f"the GPUs cannot be connected: {reason}")


def _attempt() -> str | None:
    everyone = devices()
    own = [
        (device.id, idx, ordinal(device))
        for idx, device in enumerate(everyone)
        if device.process_index == device.client.process_index()
    ]
    prefix = f"rocm/{next(_attempts)}"
    directory = private.KeyValueStore(prefix) if len(own) < len(everyone) else None
    reason, hosts = _native.rocm_connect(own, len(everyone), directory)
    _pes.update({everyone[idx]: (host, hosts[:idx].count(host)) for idx, host in enumerate(hosts)})
    own_hosts = {hosts[idx] for _, idx, _ in own if hosts}
    _native.rocm_set_numbers({gpu.id: pe for gpu, (host, pe) in _pes.items() if host in own_hosts})
    _outcome[:] = [reason]
    return reason


def set_blocking(blocking: bool) -> None:
    """Makes each call wait for its kernels and raise its own error, as on the CPU.

    It is slow, and meant for finding the call at fault. All processes must agree on it.
    `MOEWAY_GPU_BLOCKING=1` gives the starting value. A change makes JAX compile its functions
    again, since a call that is recorded in one of XLA's command buffers cannot wait.
    """
    if blocking != _native.rocm_is_blocking():
        _native.rocm_set_blocking(blocking)
        jax.clear_caches()


def check() -> None:
    """Waits for the calls that have reached the GPUs, and raises the error of any.

    Call it after `jax.block_until_ready`. Make the call in every process, or the next launch
    raises the error again.
    """
    _native.rocm_settle()


_native.rocm_set_blocking(os.environ.get("MOEWAY_GPU_BLOCKING", "0") not in ("", "0"))
