"""Imports point one way: a file uses only its own layer and those listed before it."""

import ast
import re

import pytest

from support import ROOT

#: A module belongs to the longest entry that its path starts with.
RUST = [
    "core",
    "ffi",
    "peers/allocator peers/deadline peers/directory peers/doorbell peers/process peers/segment "
    "peers/topology peers/window",
    "peers/ucx",
    "peers",
    "cpu/kernels",
    "cpu/exchange",
    "cpu",
    "shmem",
    "gpu/driver",
    "gpu",
    "mori",
    "python",
]
PYTHON = [
    "_native",
    "_config _settings _warn _jax",
    "_formats",
    "_backends/tables",
    "_backends/device",
    "_backends/cpu",
    "_backends/xla",
    "_backends/gpu",
    "_backends",
    "_routing _checks _batching _primitives _quantized",
    "_capacity _specs _sharding _placement _overlap _payloads",
    "_route _verbs _repeat _chunks _grouped _load _export _startup",
    "_params _tokens _layer",
    "_moe",
    "__init__ rocm",
    "shmem",
    "mori",
    "_cli",
    "__main__",
]


def rust_imports(path, source):
    """The modules that a file names through `crate::` or `super::`."""
    parent = path.split("/")[: -2 if path.endswith("/mod") else -1]
    code = re.sub(r"//.*", "", source)
    for start, rest in re.findall(r"\b(crate::|(?:super::)+)([\w:]*(?:\{[^;]*\})?)", code):
        base = [] if start == "crate::" else parent[: len(parent) + 1 - start.count("super")]
        stem, _, group = rest.partition("{")
        for name in re.findall(r"[\w:]+", group) or [""]:
            yield "/".join([*base, *(stem + name).split("::")])


def python_imports(_, source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        for package, _, rest in (name.partition(".") for name in names):
            if package == "moeway":
                yield rest.replace(".", "/") or "__init__"


def rank_of(path, layers):
    """The position of a module's layer, or None if it is in none."""
    entries = [
        (len(entry), idx)
        for idx, layer in enumerate(layers)
        for entry in layer.split()
        if f"{path}/".startswith(f"{entry}/")
    ]
    return max(entries)[1] if entries else None


def wrong_way(sources, imports, layers):
    """Yields each file with what it takes from a later layer. An import that is in no layer, such
    as a name at the crate's root, counts as part of the first."""
    for path, source in sources.items():
        own = rank_of(path, layers)
        assert own is not None, f"{path} is in no layer"
        for used in imports(path, source):
            # A file may use what its own folder's mod.rs gathers.
            is_gathered = (
                used.rpartition("/")[0] == path.rpartition("/")[0] and used != used.lower()
            )
            if (rank_of(used, layers) or 0) > own and not is_gathered:
                yield path, used


@pytest.mark.parametrize(
    ("folder", "suffix", "imports", "layers"),
    [("rust", ".rs", rust_imports, RUST), ("python/moeway", ".py", python_imports, PYTHON)],
    ids=["rust", "python"],
)
def test_no_file_uses_a_later_layer(folder, suffix, imports, layers):
    files = (ROOT / folder).rglob(f"*{suffix}")
    sources = {str(f.relative_to(ROOT / folder).with_suffix("")): f.read_text() for f in files}
    sources = {k: v for k, v in sources.items() if k != "lib" and not k.startswith("build/")}
    assert len(sources) > 50
    assert list(wrong_way(sources, imports, layers)) == []


@pytest.mark.parametrize(
    ("path", "source", "imports", "layers"),
    [
        ("peers/ucx/link", "use crate::peers::{Heap, segment::Card};", rust_imports, RUST),
        ("peers/segment", "use super::ucx::Network;", rust_imports, RUST),
        ("core/plan", "use crate::{Error, gpu};", rust_imports, RUST),
        ("cpu/kernels/rows", "fn f() { super::super::settle::is_idle() }", rust_imports, RUST),
        ("_jax/compat", "def f():\n    from moeway import _verbs", python_imports, PYTHON),
    ],
)
def test_an_import_that_points_the_wrong_way_is_found(path, source, imports, layers):
    assert len(list(wrong_way({path: source}, imports, layers))) == 1
