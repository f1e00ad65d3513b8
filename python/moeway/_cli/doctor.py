"""`python -m moeway doctor`: what works here, and what to do about the rest."""

import argparse
import collections
import importlib.metadata
import pkgutil
import platform
from collections.abc import Iterator
from pathlib import Path

import jax

import moeway
from moeway import _native
from moeway._cli import demo

#: A label, and a fact. A fact about something that is missing says how to get it.
Lines = Iterator[tuple[str, str]]

#: Each section's title, and its function as "module:name". One that raises fails the command.
SECTIONS = {
    "Versions": "moeway._cli.doctor:versions",
    "Settings": "moeway._cli.doctor:settings",
    "CPU back end": "moeway._cli.doctor:cpu",
    "XLA back end": "moeway._cli.doctor_xla:section",
    "Across hosts": "moeway._backends.cpu.hosts:doctor",
    "ROCm back end": "moeway._cli.doctor_gpu:section",
}


def versions() -> Lines:
    """The software, and the devices that JAX finds."""
    yield "moeway", f"{moeway.__version__} (XLA FFI {'.'.join(map(str, _native.FFI_VERSION))})"
    yield "JAX", f"{jax.__version__} (jaxlib {importlib.metadata.version('jaxlib')})"
    yield "Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    kinds = collections.Counter(device.device_kind for device in jax.devices())
    yield "devices", ", ".join(f"{count} x {kind}" for kind, count in kinds.items())


def settings() -> Lines:
    """What `moeway.configure` holds."""
    for name, value in moeway.configure()._asdict().items():
        yield name, f"{'automatic' if value is None else value} (MOEWAY_{name.upper()})"


def cpu() -> Lines:
    """What the CPU's speed depends on, and a real exchange."""
    instructions, num_threads = _native.cpu_features()
    yield "kernels", f"{instructions}, on {num_threads} threads"
    switch = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    if not switch.exists():
        yield "huge pages", "not in this kernel, so large exchanges are slower"
    elif "[never]" in switch.read_text():
        yield (
            "huge pages",
            f"off, so large exchanges are slower. Run: echo madvise | sudo tee {switch}",
        )
    else:
        yield "huge pages", "available"
    devices = jax.devices("cpu")
    if not all(error <= demo.TOLERANCE for error in demo.errors(devices).values()):
        raise RuntimeError("a layer differs from a dense computation; see `python -m moeway demo`")
    yield "self-test", f"a layer on {len(devices)} devices matches a dense computation"


def main(argv: list[str]) -> int:
    """Prints every section, even after one has failed."""
    argparse.ArgumentParser(
        prog="python -m moeway doctor",
        description="Reports versions, back ends and transports, and how to get each missing one.",
    ).parse_args(argv)
    demo.ask_for_cpu_devices(2)
    status = 0
    for title, function in SECTIONS.items():
        print(title, flush=True)
        try:
            for label, fact in pkgutil.resolve_name(function)():
                print(f"  {label:<15} {fact}", flush=True)
        except Exception as error:
            print(f"  {'FAILED':<15} {type(error).__name__}: {error}")
            status = 1
    return status
