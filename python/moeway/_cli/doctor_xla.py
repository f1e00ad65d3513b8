"""The XLA back end's section of `python -m moeway doctor`."""

import os

import jax
import numpy as np
from jax.sharding import Mesh

import moeway
from moeway._backends.xla import ACCELERATORS
from moeway._cli.doctor import Lines

_FLAG = "--xla_gpu_allow_ragged_all_to_all_nccl_send_recv_fallback"
_FIRST_JAX_WITH_FLAG = (0, 11, 1)


def _flag_advice() -> str:
    """What XLA needs before it turns a ragged exchange into sends and receives."""
    needed = f"{_FLAG}=true in XLA_FLAGS, for a ragged exchange between processes"
    if jax.__version_info__ < _FIRST_JAX_WITH_FLAG:
        return f"none needed; from JAX {'.'.join(map(str, _FIRST_JAX_WITH_FLAG))}, put {needed}"
    if {_FLAG, f"{_FLAG}=true", f"{_FLAG}=1"} & set(os.environ.get("XLA_FLAGS", "").split()):
        return f"{_FLAG} is set"
    return f"missing. This JAX needs {needed}"


def section() -> Lines:
    """How it runs on JAX's default platform, and a real exchange."""
    platform = jax.default_backend()
    if platform in ("gpu", *ACCELERATORS):
        yield "exchange", "ragged_all_to_all"
        yield "errors", "raised by a callback; an exported program gives NaN instead"
    else:
        yield "exchange", f"dense collectives, since {platform} has no ragged_all_to_all"
        yield "errors", "raised" if platform == "cpu" else "cannot be raised, so they give NaN"
    if platform in ("gpu", "cuda", "rocm"):
        yield "flags", _flag_advice()

    devices = jax.local_devices()
    x = np.arange(8 * len(devices), dtype=np.float32).reshape(-1, 2)
    ids = np.arange(len(x), dtype=np.int32)[:, None] % len(devices)
    factors = np.arange(1, len(devices) + 1, dtype=np.float32)

    @jax.jit
    def layer(x: jax.Array, ids: jax.Array) -> jax.Array:
        return moeway.moe(
            lambda factor, rows, _: factor[0] * rows,
            *(factors, x, ids, None),
            axis_name="ep",
            mesh=Mesh(devices, "ep"),
            backend="xla",
        )

    if not np.array_equal(layer(x, ids), factors[ids] * x):
        raise RuntimeError("tokens did not reach their experts and come back")
    yield "self-test", f"tokens reach their experts on {len(devices)} devices, and come back"
