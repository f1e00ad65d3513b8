"""The kernels in the wheel, as each GPU would load them."""

import re
import struct

import pytest

from gpu_code import llvm, output
from moeway import _native
from support import ROOT

MAGIC = b"__CLANG_OFFLOAD_BUNDLE__"
#: What a release and an acquire at system scope, and a non-temporal access, look like.
SPELLINGS = {
    "gfx90a": ("buffer_wbl2", "buffer_invl2", "glc slc"),
    "gfx942": ("buffer_wbl2 sc0 sc1", "buffer_inv sc0 sc1", "nt"),
    "gfx950": ("buffer_wbl2 sc0 sc1", "buffer_inv sc0 sc1", "nt"),
}
#: Four waves then fit on each SIMD, so a block of the largest size can run.
MAX_VGPRS = 128
MAX_LDS_BYTES = 16 << 10
#: The kinds of instruction that a kernel has no use for. It must hold all the others.
LACKS = {
    "moeway_atomic": "load store deadline",
    "moeway_barrier": "load store",
    "moeway_copy": "deadline",
    "moeway_positions": "load store deadline release acquire",
    "moeway_roll_call": "load store",
    "moeway_route": "load store",
}


def unbundle(bundle):
    assert bundle.startswith(MAGIC)
    (count,), at = struct.unpack_from("<Q", bundle, len(MAGIC)), len(MAGIC) + 8
    for _ in range(count):
        offset, size, name_size = struct.unpack_from("<3Q", bundle, at)
        name, at = bundle[at + 24 :][:name_size].decode(), at + 24 + name_size
        if "amdgcn-amd-amdhsa" in name:
            yield name.rpartition("--")[2], bundle[offset:][:size]


def kernels_in_source():
    text = "".join(path.read_text() for path in (ROOT / "native/kernels").rglob("*.hip"))
    return set(re.findall(r"^MOEWAY_KERNEL\((\w+)", text, re.MULTILINE))


@pytest.fixture(scope="module", params=SPELLINGS)
def code_object(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("code") / request.param
    path.write_bytes(dict(unbundle(_native.rocm_bundle()))[request.param])
    return path


@pytest.fixture(scope="module")
def notes(code_object):
    return output(llvm("llvm-readelf"), "--notes", code_object)


@pytest.fixture(scope="module")
def bodies(code_object):
    """The machine code of each kernel, by its name."""
    listing = output(llvm("llvm-objdump"), "-d", code_object)
    _, *parts = re.split(r"^\w+ <(\w+)>:$", listing, flags=re.MULTILINE)
    bodies = dict(zip(parts[::2], parts[1::2], strict=True))
    assert set(bodies) == kernels_in_source()
    return bodies


def test_no_kernel_spills_or_outgrows_a_compute_unit(notes):
    kernels = [
        dict(re.findall(r"^    \.(\w+): +(\S+)", part, re.M))
        for part in notes.split("  - .agpr")[1:]
    ]
    assert {kernel["name"] for kernel in kernels} == kernels_in_source()
    for kernel in kernels:
        unwanted = ("private_segment_fixed_size", "sgpr_spill_count", "vgpr_spill_count")
        assert [kernel[key] for key in unwanted] == ["0"] * 3, kernel
        assert (kernel["uses_dynamic_stack"], kernel["wavefront_size"]) == ("false", "64"), kernel
        assert int(kernel["vgpr_count"]) <= MAX_VGPRS, kernel
        assert int(kernel["group_segment_fixed_size"]) <= MAX_LDS_BYTES, kernel


def test_the_code_object_has_version_5(notes):
    # The notes of that version are themselves of version 1.2.
    assert re.search(r"amdhsa.version:\s+- 1\s+- 2\b", notes)


def test_no_symbol_is_undefined(code_object):
    assert not output(llvm("llvm-nm"), "--undefined-only", code_object)


def test_fences_wide_accesses_and_deadlines_are_in_the_machine_code(code_object, bodies):
    release, acquire, streaming = SPELLINGS[code_object.name]
    wanted = {
        "release": release,
        "acquire": acquire,
        "deadline": "s_memrealtime",
        "load": rf"global_load_dwordx4 .* {streaming}\b",
        "store": rf"global_store_dwordx4 .* {streaming}\b",
    }
    for name, body in bodies.items():
        lacking = {feature for feature, pattern in wanted.items() if not re.search(pattern, body)}
        assert lacking <= set(LACKS.get(name, "").split()), name


def test_no_kernel_uses_scratch_memory_calls_a_function_or_traps(bodies):
    for name, body in bodies.items():
        assert not re.search(r"\b(scratch_|s_swappc|s_trap)", body), name


def test_no_kernel_fuses_a_product_with_its_conversion_to_16_bits(bodies):
    # Such instructions round once where the CPU rounds twice, and one loses the sign of a zero.
    for name, body in bodies.items():
        assert not re.search(r"_mix(lo|hi)_b?f16", body), name


def test_a_write_back_is_awaited_before_the_next_store(bodies):
    for name, body in bodies.items():
        for after in body.split("buffer_wbl2")[1:]:
            first = re.search(r"s_waitcnt vmcnt\(0\)|\w+_(store|atomic)|s_barrier|s_endpgm", after)
            assert first is None or first[0].startswith("s_waitcnt"), name


def test_shmem_uses_only_the_three_atomics_that_pcie_carries(bodies):
    for name in ("moeway_atomic", "moeway_shmem"):
        assert set(re.findall(r"global_atomic_([a-z]+)", bodies[name])) == {
            "add",
            "swap",
            "cmpswap",
        }


def test_fp8_is_converted_by_the_hardware_that_can(code_object):
    for name in ("moeway_dispatch_fp8", "moeway_combine_fp8", "moeway_twice_fp8"):
        body = output(llvm("llvm-objdump"), f"--disassemble-symbols={name}", code_object)
        found = [instruction in body for instruction in ("v_cvt_pk_fp8_f32", "v_cvt_f32_fp8")]
        assert found == [code_object.name != "gfx90a"] * 2, name
