"""Trains a small MoE language model on a data x expert mesh, beside a dense copy on one device.
With --fp8, it trains with experts in fp8 beside a copy whose experts are in bfloat16."""

import argparse
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from model import (
    BATCH_SPEC,
    Experts,
    LanguageModel,
    Sizes,
    dense_experts,
    fp8_experts,
    in_bfloat16,
    spread_experts,
)

import moeway

WIRE_FORMATS = "fp8", "fp4", "mxfp8", "mxfp4"
SEQUENCES_PER_DEVICE = 4
ROUTER_LOSS_WEIGHT = 0.02
#: How far the two losses may part. Once rounding flips one choice of expert, they drift.
TOLERANCE, FP8_TOLERANCE = 0.01, 0.02


def sample(text: bytes, num_steps: int, num_sequences: int, length: int) -> np.ndarray:
    """`[steps, sequences, length + 1]` bytes from random places in `text`."""
    starts = np.random.default_rng(0).integers(len(text) - length, size=(num_steps, num_sequences))
    return np.frombuffer(text, np.uint8)[starts[..., None] + np.arange(length + 1)].astype(np.int32)


def train(
    model: LanguageModel, experts: Experts, router: str, batches: np.ndarray, mesh: Mesh
) -> Iterator[tuple[float, moeway.Routing | None]]:
    """Yields the loss and the routing of each step. `model` keeps its starting parameters."""
    structure, params = nnx.split(model)
    optimizer = optax.adamw(3e-3)

    def sharding(path: Any, _: Any) -> NamedSharding:
        # The experts' parameters and moments are `[layers, experts, ...]`.
        is_expert = {"up", "down"} & set(
            jax.tree_util.keystr(path, simple=True, separator=" ").split()
        )
        return NamedSharding(mesh, P(None, "ep") if is_expert else P())

    def objective(params: nnx.State, batch: jax.Array) -> tuple[jax.Array, Any]:
        logits, router_losses, routing = nnx.merge(structure, params)(batch[:, :-1], experts)
        loss = optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()
        return loss + ROUTER_LOSS_WEIGHT * router_losses[router], (loss, routing)

    def step(state: Any, batch: jax.Array) -> tuple[Any, Any]:
        params, moments = state
        gradients, report = jax.grad(objective, has_aux=True)(params, batch)
        updates, moments = optimizer.update(gradients, moments, params)
        return (optax.apply_updates(params, updates), moments), report

    state = params, optimizer.init(params)
    shardings = jax.tree.map_with_path(sharding, state)
    state = jax.device_put(state, shardings)
    step = jax.jit(
        step,
        in_shardings=(shardings, NamedSharding(mesh, BATCH_SPEC)),
        out_shardings=(shardings, None),
    )
    for batch in batches:
        with jax.set_mesh(mesh):
            state, (loss, routing) = step(state, batch)
        yield float(loss), routing


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--dp", type=int, default=2, help="expert groups (default: 2)")
    parser.add_argument("--ep", type=int, default=2, choices=[1, 2, 4, 8], help="ranks of a group")
    parser.add_argument("--capacity-factor", type=float, default=1.1, help="of the average load")
    parser.add_argument("--spares", action="store_true", help="lend experts, and drop nothing")
    parser.add_argument(
        "--router", choices=["balance", "collapse"], default="balance", help="what its loss rewards"
    )
    narrow = parser.add_mutually_exclusive_group()
    narrow.add_argument("--wire", choices=WIRE_FORMATS, help="quantise the rows that travel")
    narrow.add_argument("--fp8", action="store_true", help="fp8 experts, beside bfloat16 ones")
    parser.add_argument("--backend", choices=["auto", "native", "xla"], default="auto")
    parser.add_argument("--text", type=Path, help="by default, Python's own help topics")
    parser.add_argument("--plot", type=Path, help="draw the load of the last steps to this image")
    args = parser.parse_args()
    if min(args.steps, args.dp) < 1 or not 0 < args.capacity_factor < math.inf:
        parser.error("--steps, --dp and --capacity-factor must be positive")
    if args.text and not (args.text.is_file() and args.text.stat().st_size > Sizes.length):
        parser.error(f"--text must be a file of more than {Sizes.length} bytes")
    return args


def main() -> int:
    args, sizes = arguments(), Sizes()
    num_devices = args.dp * args.ep
    jax.config.update("jax_num_cpu_devices", num_devices)
    jax.config.update("jax_default_matmul_precision", "highest")
    if jax.device_count() < num_devices:
        sys.exit(f"the mesh needs {num_devices} devices, but JAX has {jax.device_count()}")
    mesh = Mesh(np.reshape(jax.devices()[:num_devices], (args.dp, args.ep)), ("dp", "ep"))
    alone = Mesh(mesh.devices[:1, :1], mesh.axis_names)

    text = args.text.read_bytes() if args.text else "".join(topics.values()).encode()
    batches = sample(text, args.steps, SEQUENCES_PER_DEVICE * num_devices, sizes.length)
    capacity = math.ceil(args.capacity_factor * SEQUENCES_PER_DEVICE * sizes.length * sizes.top_k)
    bounds = {"capacity": capacity, "on_overflow": "drop"}
    # One changed choice of expert changes which other tokens are dropped. So drops would magnify
    # fp8's rounding, and that run uses spares too.
    if args.spares or args.fp8:
        bounds = {"spares": sizes.num_experts // args.ep}
    if args.fp8:
        spread = fp8_experts(backend=args.backend, **bounds)
        reference = in_bfloat16(spread_experts(backend=args.backend, **bounds))
        name, reference_mesh, tolerance = "bfloat16", mesh, FP8_TOLERANCE
    else:
        spread = spread_experts(wire=args.wire, backend=args.backend, **bounds)
        reference = dense_experts(math.inf if args.spares else capacity, args.dp, args.ep)
        name, reference_mesh, tolerance = "dense", alone, TOLERANCE
    model = nnx.jit(LanguageModel, static_argnums=(0, 1))(sizes, 0)
    runs = zip(
        train(model, spread, args.router, batches, mesh),
        train(model, reference, args.router, batches, reference_mesh),
        strict=True,
    )

    print(f"{'step':>5}{'loss':>10}{name:>10}{'skew':>7}{'imbalance':>11}{'dropped':>9}")
    gaps, recent = [], []
    for idx, ((loss, routing), (reference_loss, _)) in enumerate(runs, 1):
        gaps.append(abs(loss / reference_loss - 1))
        recent = [*recent[-9:], routing]
        if idx % 10 == 0 or idx in (1, args.steps):
            load = moeway.expert_load(recent)
            dropped = load.dropped.sum() / load.demand.sum()
            row = f"{idx:>5}{loss:>10.5f}{reference_loss:>10.5f}{load.imbalance_before:>7.2f}"
            print(f"{row}{load.imbalance:>11.2f}{dropped:>9.1%}", flush=True)
    print(f"\nThe load of the last {len(recent)} steps:\n{load}\n")
    if args.plot:
        load.plot(args.plot)
    print(f"The loss differs from the {name} model's by at most {np.max(gaps):.3%}.")
    if not (args.wire or np.max(gaps) <= tolerance):
        print(f"FAILED: that is more than {tolerance:.0%}.")
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
