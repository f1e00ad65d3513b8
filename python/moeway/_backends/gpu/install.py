"""Where ROCm is installed.

The build runs this file by itself, to print the path of ROCm's compiler, so it imports nothing of
moeway's or JAX's.
"""

from __future__ import annotations

import os
import site
import sys
import sysconfig
from pathlib import Path

#: The packages in which AMD's wheels put a ROCm tree.
_PACKAGES = ("_rocm_sdk_core", "_rocm_sdk_devel", "rocm")
_COMPILERS = ("llvm/bin/clang++", "lib/llvm/bin/clang++", "bin/amdclang++")


def roots() -> list[Path]:
    """`ROCM_PATH` if it is set; otherwise what pip has installed, and then /opt/rocm."""
    if chosen := os.environ.get("ROCM_PATH", "").strip():
        return [Path(chosen)]
    # An isolated build hides the environment's packages from `sys.path`.
    folders = [*sys.path, sysconfig.get_path("platlib"), *site.getsitepackages()]
    trees = (Path(folder, package) for folder in folders if folder for package in _PACKAGES)
    return [*dict.fromkeys(tree for tree in trees if (tree / "lib").is_dir()), Path("/opt/rocm")]


def compiler() -> Path | None:
    """ROCm's own clang, if there is one."""
    candidates = (root / path for root in roots() for path in _COMPILERS)
    return next((path for path in candidates if os.access(path, os.X_OK)), None)


if __name__ == "__main__":
    print(compiler() or "")
