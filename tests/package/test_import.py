"""What `import moeway` does and does not do."""

import ast
import importlib.metadata
import os
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest

import moeway
from moeway import _native, _startup


def python(*args, **env):
    command, env = [sys.executable, *args], {**os.environ, **env}
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=200)


def test_a_jax_that_is_too_old_gets_a_clear_message(tmp_path):
    (tmp_path / "jax.py").write_text('__version__ = "0.8.12.dev20250101"')
    search_path = os.pathsep.join([str(tmp_path), str(Path(moeway.__file__).parents[1])])
    last_line = python("-c", "import moeway", PYTHONPATH=search_path).stderr.splitlines()[-1]
    assert last_line.startswith(
        "ImportError: moeway needs JAX 0.9.1 or newer, but this is JAX 0.8.12"
    )


def test_the_wheel_requires_the_jax_that_the_import_checks_for():
    oldest = ".".join(map(str, _startup.OLDEST_JAX))
    assert f"jax>={oldest}" in importlib.metadata.requires("moeway")


@pytest.fixture(scope="module")
def after_import():
    """The lines in which a new process prints its devices, its settings and its modules."""
    script = """
import sys, jax, moeway
jax.config.update("jax_num_cpu_devices", 3)
print(jax.device_count())
print(tuple(moeway.configure()))
print(*sys.modules)
"""
    variables = {"MOEWAY_TIMEOUT": "2.5", "MOEWAY_HEAP_SIZE": "2M", "MOEWAY_INTERFACE": "lo"}
    result = python("-c", script, **variables)
    assert result.returncode == 0, result.stderr
    return dict(zip(["devices", "settings", "modules"], result.stdout.splitlines(), strict=True))


def test_import_starts_no_back_end_so_the_devices_can_still_be_chosen(after_import):
    assert after_import["devices"] == "3"


def test_import_reads_the_variables(after_import):
    assert after_import["settings"] == "(2.5, 2097152, 'lo')"


def test_import_loads_no_public_submodule(after_import):
    modules = [name.split(".") for name in after_import["modules"].split()]
    assert ["moeway", "_verbs"] in modules
    assert not [name for name in modules if name[0] == "moeway" and name[1:] and name[1][0] != "_"]


def test_each_public_submodule_is_an_attribute_and_nothing_else_is():
    for module in pkgutil.iter_modules(moeway.__path__):
        if module.name[0] != "_":
            assert moeway.__getattr__(module.name) is sys.modules[f"moeway.{module.name}"]
    with pytest.raises(AttributeError, match="no attribute 'dispach'"):
        _ = moeway.dispach


def test_nothing_imports_or_requires_torch():
    imported = set()
    for path in Path(moeway.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported.update(alias.name.split(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module:
                imported.add(node.module.split(".")[0])
    assert "jax" in imported and "torch" not in imported
    assert "torch" not in " ".join(importlib.metadata.requires("moeway"))


def test_every_target_name_starts_with_moeway():
    assert {name[:6] for name, _, _ in _native.targets()} == {"moeway"}
