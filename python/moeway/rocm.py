"""Controls for the back end on AMD GPUs. An ordinary program needs none of them."""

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
