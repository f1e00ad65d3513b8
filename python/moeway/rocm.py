"""Controls for the back end on AMD GPUs. An ordinary program needs none of them.

- `check` raises an error that the GPUs have found but that no call has raised yet. Call it before
  you save a last result. `set_blocking` makes each call raise its own error, for debugging.
- `connect` sets up the GPUs for a program that was lowered elsewhere, as by `jax.export`.
- `device_library`, `compiler` and `hip_library` find what you need to build and load kernels of
  your own that use `moeway.shmem`.
- `is_emulated` says whether moeway's emulator is standing in for the GPUs.
"""

from moeway._backends.gpu.install import compiler
from moeway._backends.gpu.library import DeviceLibrary, device_library
from moeway._backends.gpu.world import check, connect, hip_library, is_emulated, set_blocking

__all__ = [
    "DeviceLibrary",
    "check",
    "compiler",
    "connect",
    "device_library",
    "hip_library",
    "is_emulated",
    "set_blocking",
]
