"""The XLA back end's section of `python -m moeway doctor`."""

import jax
import numpy as np
from jax.sharding import Mesh

import moeway
from moeway._backends.xla import ACCELERATORS
from moeway._cli.doctor import Lines


def section() -> Lines:
    """How it runs on JAX's default platform, and a real exchange."""
    platform = jax.default_backend()
    if platform in ("gpu", *ACCELERATORS):
        yield "exchange", "ragged_all_to_all"
        yield "errors", "raised by a callback; an exported program gives NaN instead"
    else:
        yield "exchange", f"dense collectives, since {platform} has no ragged_all_to_all"
        yield "errors", "raised" if platform == "cpu" else "cannot be raised, so they give NaN"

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
