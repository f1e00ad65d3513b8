"""Mixture-of-Experts token exchange and symmetric memory for JAX.

Inside `jax.shard_map`, `route` agrees where every token goes, `dispatch` sends the tokens to
their experts' ranks, and `combine` brings the weighted results back. `moe` does all three
under plain `jit`.
"""

import importlib.util
from types import ModuleType

from moeway import _startup
from moeway._export import export_checks
from moeway._grouped import grouped_matmul
from moeway._load import Load, expert_load
from moeway._moe import Stats, moe
from moeway._native import VERSION as __version__
from moeway._quantized import Quantized, quantize
from moeway._route import route
from moeway._routing import Routing
from moeway._settings import configure
from moeway._verbs import combine, dispatch, fetch_experts

__all__ = [
    "Load",
    "Quantized",
    "Routing",
    "Stats",
    "__version__",
    "combine",
    "configure",
    "dispatch",
    "expert_load",
    "export_checks",
    "fetch_experts",
    "grouped_matmul",
    "moe",
    "quantize",
    "route",
]

_startup.register_targets()
_startup.register_hooks()
_startup.find_rocm()


def __getattr__(name: str) -> ModuleType:
    """Imports a public submodule, such as `moeway.shmem`, when it is first used."""
    if name.isidentifier() and name[0] != "_" and importlib.util.find_spec(f"{__name__}.{name}"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
