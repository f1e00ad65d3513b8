"""Turns the optimised LLVM IR that the GPU compiler made of the kernels into IR for x86-64.

Usage: retarget.py GPU.ll HOST.ll KERNELS.inc

No instruction is added, removed or reordered, so a fault of the optimiser survives. Only what
names the GPU changes: its intrinsics become calls into intrinsics.cpp, its address spaces become
the one of the host, and a block's shared memory becomes thread-local, since a block is a thread.
"""

import re
import sys
from pathlib import Path

_KERNEL = re.compile(r'amdgpu_kernel void @(\w+)\([^%]*byref\(%"struct\.([\w:]+)"\)')

#: Patterns and their replacements, in order.
_EDITS = {
    r"^target datalayout.*|^@llvm\.compiler\.used.*": "",
    r"^target triple.*": 'target triple = "x86_64-unknown-linux-gnu"',
    # They would tell the host's code generator that a wave's exchanges have no effect.
    r"^(attributes #\d+ =).*": r"\1 { nounwind }",
    r"^define \w+ amdgpu_kernel": "define hidden",
    r"byref\([^)]*\)": "",
    r"(local_unnamed_addr |unnamed_addr )?addrspace\(3\) global": "thread_local global",
    r",? addrspace\(\d\)": "",
    r"addrspacecast": "bitcast",
    r"@llvm\.amdgcn\.([\w.]+)": lambda match: "@amdgcn_" + match[1].replace(".", "_"),
    r"(@amdgcn_.*) immarg": r"\1",
    # A value that is pinned to a vector register.
    r'((?:<4 x i32>|float) asm "", "=)v,0"': r'\1x,0"',
    r'"", "=v,0"': '"", "=r,0"',
    # The wait for a wave's stores. On x86 too a flag can overtake non-temporal ones, and a release
    # fence is no instruction there.
    r'"s_waitcnt vmcnt\(0\)"': '"sfence"',
}


def main(source: Path, target: Path, kernel_list: Path) -> None:
    """Writes the host's IR, and a line for each kernel that intrinsics.cpp includes."""
    text = source.read_text()
    kernels = _KERNEL.findall(text)
    if not kernels or len(kernels) != text.count("amdgpu_kernel void"):
        sys.exit(f"{source}: each kernel must take one struct")
    kernel_list.write_text("".join(f"COMPILED_KERNEL({name}, {args})\n" for name, args in kernels))
    for pattern, replacement in _EDITS.items():
        text = re.sub(pattern, replacement, text, flags=re.MULTILINE)
    target.write_text(text)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
