"""`python -m moeway demo`: one MoE layer, checked against a dense computation."""

import argparse
import os
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import moeway

NUM_TOKENS, HIDDEN, TOP_K, NUM_LOCAL_EXPERTS = 64, 128, 2, 4
TOLERANCE = 1e-4


def layer(x: jax.Array, ids: jax.Array, weights: jax.Array, experts: jax.Array) -> jax.Array:
    """One rank's part of the layer."""
    num_experts = len(experts) * jax.lax.axis_size("ep")
    routing = moeway.route(ids, num_experts=num_experts, axis_name="ep")
    rows = moeway.dispatch(x, routing)
    assert routing.group_sizes is not None
    rows = jax.lax.ragged_dot(rows, experts, routing.group_sizes, precision="highest")
    return moeway.combine(rows, routing, weights)


def dense(x: jax.Array, ids: jax.Array, weights: jax.Array, experts: jax.Array) -> jax.Array:
    """The same on one device, where every expert sees every token."""
    gates = (jax.nn.one_hot(ids, len(experts)) * weights[..., None]).sum(axis=1)
    return jnp.einsum(
        "te,teo->to", gates, jnp.dot(x, experts, precision="highest"), precision="highest"
    )


def errors(devices: list[jax.Device]) -> dict[str, float]:
    """The largest difference from `dense` in the output and each gradient, relative to its size."""
    rng = np.random.default_rng(0)
    num_tokens, num_experts = len(devices) * NUM_TOKENS, len(devices) * NUM_LOCAL_EXPERTS
    x, cotangent = rng.standard_normal((2, num_tokens, HIDDEN), np.float32)
    experts = rng.standard_normal((num_experts, HIDDEN, HIDDEN), np.float32) / HIDDEN**0.5
    ids = rng.random((num_tokens, num_experts)).argsort()[:, :TOP_K].astype(np.int32)
    weights = rng.dirichlet(np.ones(TOP_K), num_tokens).astype(np.float32)

    sharded = jax.shard_map(layer, mesh=Mesh(devices, "ep"), in_specs=P("ep"), out_specs=P("ep"))

    def both_ways(model: Callable[..., jax.Array], *args: jax.Array) -> list[jax.Array]:
        x, ids, weights, experts, cotangent = args
        out, pull_back = jax.vjp(lambda x, w, e: model(x, ids, w, e), x, weights, experts)
        return [out, *pull_back(cotangent)]

    run = jax.jit(both_ways, static_argnums=0)
    got, want = (
        jax.device_get(run(model, x, ids, weights, experts, cotangent))
        for model in (sharded, dense)
    )
    names = [
        "output",
        "gradient of the tokens",
        "gradient of the weights",
        "gradient of the experts",
    ]
    return {
        name: float(np.abs(a - b).max() / np.abs(b).max())
        for name, a, b in zip(names, got, want, strict=True)
    }


def ask_for_cpu_devices(count: int) -> None:
    """Splits the CPU into `count` devices, unless the user has chosen a number."""
    chosen = "xla_force_host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    if not chosen and "JAX_NUM_CPU_DEVICES" not in os.environ:
        jax.config.update("jax_num_cpu_devices", count)


def main(argv: list[str]) -> int:
    """Runs the layer on the devices at hand."""
    argparse.ArgumentParser(
        prog="python -m moeway demo",
        description="Runs one MoE layer on the devices at hand, forward and backward. "
        "Without a GPU it uses 8 CPU devices, or as many as JAX_NUM_CPU_DEVICES says.",
    ).parse_args(argv)
    ask_for_cpu_devices(8)
    devices = jax.devices()
    print(
        f"One MoE layer on {len(devices)} {devices[0].platform} devices: "
        f"{len(devices) * NUM_LOCAL_EXPERTS} experts, top-{TOP_K}, "
        f"{NUM_TOKENS} tokens of {HIDDEN} values on each device.",
        flush=True,
    )
    found = errors(devices)
    print("Largest relative difference from a dense computation on one device:")
    for name, error in found.items():
        print(f"  {name:<25}{error:.1e}")
    matches = all(error <= TOLERANCE for error in found.values())
    print("OK: they match." if matches else f"FAILED: a difference is over {TOLERANCE}.")
    return 0 if matches else 1
