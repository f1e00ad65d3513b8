"""The headers and the bitcode that other people's kernels are compiled against."""

import os
import re

import pytest

from gpu_code import hip_headers, llvm, output, triton_environment
from moeway import rocm
from support import ROOT

#: Those of mori's library, and the gets.
SYMBOLS = """
    my_pe n_pes ptr ptr_p2p barrier_all_{thread,block} {quiet,fence}_thread{,_pe,_pe_qp}
    {put,get}mem_nbi_{thread,warp,block} {put,get}_{uint32,uint64,float,double}_nbi_thread
    putmem_nbi_signal_{thread,warp,block} {,u}{char,short,int,long,longlong,int32,int64}_p
    {float,double}_p atomic_{uint64,int64}_{nonfetch,fetch}_thread
    {uint64,int64}_atomic_{add,fetch_add}_thread
    {int32,uint32,int64,uint64}_wait_until_{equals,greater_than}
"""


def expand(pattern):
    if not (choice := re.search(r"\{(.*?)\}", pattern)):
        return [pattern]
    options = (pattern.replace(choice[0], option, 1) for option in choice[1].split(","))
    return [name for option in options for name in expand(option)]


def assert_complete(code_object, *kernels):
    """Nothing is unresolved, and the loader can find the kernels and the heap's state."""
    assert not output(llvm("llvm-nm"), "--undefined-only", code_object)
    exported = output(llvm("llvm-nm"), "--dynamic", "--just-symbol-name", code_object).split()
    assert {"moeway_shmem_world", *(f"{name}.kd" for name in kernels)} <= set(exported)
    listing = output(llvm("llvm-objdump"), "-d", code_object)
    for instruction in ("buffer_wbl2 sc0 sc1", "buffer_inv sc0 sc1", "global_atomic_add_x2"):
        assert instruction in listing
    assert "s_swappc" not in listing, "every call is inlined"


@pytest.mark.parametrize("architecture", ["gfx90a", "gfx942", "gfx950"])
def test_the_bitcode_has_every_symbol(architecture, tmp_path):
    bitcode = rocm.device_library(architecture, tmp_path).bitcode
    assert bitcode == tmp_path / "lib/libmori_shmem_device.bc"
    text = output(llvm("llvm-dis"), bitcode, "-o", "-")
    defined = re.findall(r"^define .*? @mori_shmem_(\w+)\(", text, re.MULTILINE)
    assert sorted(defined) == sorted(name for group in SYMBOLS.split() for name in expand(group))
    assert not re.search(r"^declare (?!.*@llvm\.)|llvm\.lifetime|^define void", text, re.MULTILINE)
    assert f'"target-cpu"="{architecture}"' in text
    assert '"amdhsa_code_object_version", i32 500' in text


def test_the_library_is_cached_and_mended(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    library = rocm.device_library("gfx942:sramecc+:xnack-")
    assert library.home.is_relative_to(tmp_path)
    whole = library.bitcode.read_bytes()
    library.bitcode.write_bytes(whole[:100])
    assert rocm.device_library("gfx942").bitcode == library.bitcode
    assert library.bitcode.read_bytes() == whole


def test_an_architecture_that_the_wheel_lacks_is_named_with_the_remedy(tmp_path):
    with pytest.raises(ValueError, match=r"gfx950, not gfx1100.*MOEWAY_ROCM_ARCHS"):
        rocm.device_library("gfx1100", tmp_path)


def test_a_triton_ring_put_links_against_the_bitcode(tmp_path):
    bitcode, result = rocm.device_library("gfx942", tmp_path).bitcode, tmp_path / "ring_put.hsaco"
    python, script = (
        triton_environment() / "bin/python",
        ROOT / "examples/device/ring_put_triton.py",
    )
    cache = {"TRITON_CACHE_DIR": str(tmp_path)}
    output(python, script, "gfx942", bitcode, result, env={**os.environ, **cache})
    assert_complete(result, "ring_put")


def test_a_hip_ring_put_compiles_beside_the_headers_of_hip(tmp_path):
    hip = hip_headers()
    include, result = rocm.device_library("gfx942", tmp_path).include, tmp_path / "ring_put.hsaco"
    output(
        llvm("clang"),
        *("-xhip", "-std=c++17", "-O2", "-nogpulib", "-nogpuinc", "-Wall", "-Werror"),
        *("--offload-device-only", "--offload-arch=gfx942", "--no-gpu-bundle-output"),
        *("-D__HIP_PLATFORM_AMD__", "-isystem", hip, "-include", "hip/hip_runtime_api.h"),
        *("-I", include, ROOT / "examples/device/ring_put.hip", "-o", result),
    )
    assert_complete(result, "ring_put", "ring_put_signal")
