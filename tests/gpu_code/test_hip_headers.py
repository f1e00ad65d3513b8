"""What the host code and the emulator take from HIP, against the headers of HIP 7.

The Rust compiler checks the signatures against hip-sys, which describes HIP 5.4. Here the same
declarations are put to the C++ compiler with the newer headers.
"""

import re

from gpu_code import hip_headers, llvm, output
from support import ROOT

API = (ROOT / "rust/gpu/driver/hip/api.rs").read_text()
C_TYPES = {
    "c_int": "int",
    "c_uint": "unsigned",
    "c_char": "char",
    "c_void": "void",
    "usize": "size_t",
}


def to_c(rust):
    if pointer := re.fullmatch(r"\*(mut|const) (.*)", rust):
        return f"{to_c(pointer[2])}{' const' * (pointer[1] == 'const')}*"
    return C_TYPES.get(rust, rust)


def signatures():
    calls = re.findall(r"(hip\w+)\((.*?)\);", re.search(r"\napi! \{(.*?)\n\}", API, re.S)[1], re.S)
    assert len(calls) > 25
    for name, parameters in calls:
        types = ", ".join(to_c(part.strip()) for part in parameters.split(",") if part.strip())
        yield f"hipError_t (*check_{name})({types}) = {name};"
    yield "int (*check_device_id)(hipStream_t) = hipGetStreamDeviceId;"
    yield "const char* (*check_name)(hipError_t) = hipGetErrorName;"


def numbers():
    """Pairs of expressions that must be equal."""
    flags = re.findall(r"/// `(hip.*)`\.\npub const \w+: c_uint = (.*);", API)
    assert len(flags) == API.count("pub const")
    yield from ((name, value.replace("_", "")) for name, value in flags)

    # The emulator answers to these alone, so the host code uses the same.
    emulator = "".join(path.read_text() for path in (ROOT / "native/emulator").glob("*.*"))
    statuses = re.findall(r"^  (hip\w+) = (\d+),", emulator, re.MULTILINE)
    attributes = re.findall(r"\bk(MultiprocessorCount|WarpSize|WallClockRate) = (\d+)", emulator)
    assert len(statuses) > 10 and len(attributes) == 3
    yield from statuses
    yield from ((f"hipDeviceAttribute{name}", value) for name, value in attributes)
    yield from [
        ("sizeof(hipIpcMemHandle_t)", 64),
        ("hipMemcpyDefault", 4),
        ("HIP_VERSION_MAJOR", 7),
    ]


def test_signatures_flags_and_statuses_are_those_of_hip_7():
    hip = hip_headers()
    source = "\n".join(
        [
            "#include <hip/hip_runtime_api.h>",
            *signatures(),
            *(f"static_assert(({name}) == ({value}));" for name, value in numbers()),
            "HIP_LAUNCH_PARAM_BUFFER_POINTER HIP_LAUNCH_PARAM_BUFFER_SIZE HIP_LAUNCH_PARAM_END",
        ]
    )
    compiler = (llvm("clang"), "-xc++", "-std=c++17", "-D__HIP_PLATFORM_AMD__", "-I", hip, "-")
    output(*compiler, "-fsyntax-only", input=source.rpartition("\n")[0])
    tags = output(*compiler, "-E", input=source).splitlines()[-1]
    assert re.findall(r"0x0(\d)", tags) == ["1", "2", "3"]
