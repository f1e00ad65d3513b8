"""The verbs on GPUs, in programs that release 0.1.0 exported."""

import dataclasses
import itertools
import re

from contract import test_export
from jax._src.lib import _jax
from jax.extend.mlir.dialects import stablehlo as hlo

import multi_gpu
from moeway import rocm
from support import launch


def for_the_emulator(exported):
    """Renames a ROCm program's custom calls to the emulator's. Its handlers wrap those of ROCm,
    and need only one more operand, a ticket, which tells them in which order to run."""
    numbers, lines = itertools.count(), []
    for line in exported.mlir_module().replace("moeway_rocm_", "moeway_emulated_").splitlines():
        if re.search(r"@moeway_emulated_(route|dispatch|combine|dot)\(", line):
            number = next(numbers)
            lines.append(f"%ticket{number} = stablehlo.constant dense<{number}> : tensor<2xi32>")
            line = line.replace(") {", f", %ticket{number}) {{", 1)
            line = line.replace(") -> ", ", tensor<2xi32>) -> ", 1)
            line = re.sub(r"(operand_layouts = .*?>)\]", r"\1, dense<0> : tensor<1xindex>]", line)
        lines.append(line)
    assert next(numbers) == 5
    version = hlo.get_current_version()
    serialized = _jax.mlir.serialize_portable_artifact("\n".join(lines), version, True)
    return dataclasses.replace(exported, platforms=("cpu",), mlir_module_serialized=serialized)


def run_the_fixtures():
    rocm.connect()
    serialized = (test_export.FIXTURES / "rocm.jax").read_bytes()
    if rocm.is_emulated():
        test_export.check_fixtures("emulator")
        test_export.check(serialized, 2, for_the_emulator)
    else:
        test_export.check(serialized, 2)


def test_the_program_that_release_0_1_0_exported_for_rocm_still_runs():
    launch.run(run_the_fixtures, **multi_gpu.options(1, 2))
