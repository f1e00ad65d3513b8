"""The devices of a test run, and the markers that say where a test applies."""

import os

import pytest

# Through the environment, so that the processes that tests start stay on the CPU too.
os.environ.setdefault("JAX_PLATFORMS", "cpu")

import jax

from support import harness

if jax.config.jax_num_cpu_devices < 0:
    jax.config.update("jax_num_cpu_devices", 12)

MARKERS = {
    "quick": "is in the short form of the contract suite",
    "devices(n)": "builds a mesh of n devices, which must be all of them with several processes",
    "one_process": "needs the whole mesh in one process",
    "native": "needs a native back end, on the CPU or a GPU",
    "cpu": "needs the native back end on the CPU",
    "once": "does not depend on the back end or the processes, so a rerun leaves it out",
    "long": "takes so long that `make test` leaves it to `make test-long`",
    "unhurried": "has no short time limit, so it may run at a low priority beside the others",
}
UNHURRIED_FOLDERS = {"contract", "gpu_code", "models", "package", "xla_backend"}
#: The files in those folders that do have such limits.
HURRIED_FILES = {"test_errors.py", "test_late_errors.py", "test_queued_launches.py"}


def pytest_configure(config):
    for name, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")


def pytest_itemcollected(item):
    if item.path.parent.name in UNHURRIED_FOLDERS and item.path.name not in HURRIED_FILES:
        item.add_marker("unhurried")


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if not _applies(item)])
    items[:] = filter(_applies, items)


def _applies(item: pytest.Item) -> bool:
    marker = item.get_closest_marker
    if devices := marker("devices"):
        spare = jax.device_count() - devices.args[0]
        if spare < 0 or (spare > 0 and jax.process_count() > 1):
            return False
    return not (
        (marker("one_process") and jax.process_count() > 1)
        or (marker("native") and harness.BACKEND != "native")
        or (marker("cpu") and (harness.BACKEND != "native" or harness.ON_GPU))
        or (marker("once") and not harness.IS_FIRST_RUN)
    )
