"""The files of the shmem device library, which the extension module carries."""

import dataclasses
import hashlib
import os
import tempfile
from pathlib import Path

from moeway import _native

_BITCODE = "lib/libmori_shmem_device.bc"


@dataclasses.dataclass(frozen=True)
class DeviceLibrary:
    """Where the device library is, for one architecture."""

    #: The folder that holds the rest. Triton-distributed takes it as `MORI_HOME`.
    home: Path

    @property
    def include(self) -> Path:
        """For `-I`: it holds `moeway/shmem.h` and `moeway/mori_shmem.h`."""
        return self.home / "include"

    @property
    def bitcode(self) -> Path:
        """For Triton's `extern_libs`, under the key `"mori_shmem"`."""
        return self.home / _BITCODE


def device_library(
    architecture: str, folder: str | os.PathLike[str] | None = None
) -> DeviceLibrary:
    """Finds the headers and the bitcode that let HIP and Triton kernels use symmetric memory.

    It needs no GPU. Pass each module that uses them to `moeway.shmem.module_init`.

    Args:
        architecture: That of the bitcode, such as `"gfx942"`. The headers serve all.
        folder: Where to put the files. The default is under `$XDG_CACHE_HOME/moeway`.
    """
    files = {f"include/moeway/{name}": text.encode() for name, text in _native.rocm_headers()}
    files[_BITCODE] = _native.rocm_bitcode(architecture)
    if folder is None:
        cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        digest = hashlib.sha256(b"".join(files.values())).hexdigest()[:16]
        folder = Path(cache, "moeway", f"{architecture.partition(':')[0]}-{digest}")
    for name, content in files.items():
        _write(Path(folder, name), content)
    return DeviceLibrary(Path(folder).absolute())


def _write(path: Path, content: bytes) -> None:
    """The processes of a job do this at the same time, so a file appears whole or not at all."""
    if path.is_file() and path.read_bytes() == content:
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        Path(scratch, path.name).write_bytes(content)
        Path(scratch, path.name).replace(path)
