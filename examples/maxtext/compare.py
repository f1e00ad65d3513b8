"""Trains tiny models in MaxText with moeway and with its dense path, and compares the two runs."""

import os

# MaxText reads the first of these while it is imported.
os.environ["DECOUPLE_GCLOUD"] = "TRUE"
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")

import argparse
import dataclasses
import math
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

import jax
import moeway_maxtext
import numpy as np
from flax import nnx
from flax.core.spmd import logical_axis_rules
from maxtext.trainers.pre_train import train
from maxtext.utils import maxtext_utils, sharding, train_utils

import moeway

NUM_DEVICES = 8
#: The calls that the compiled step must hold.
VERBS = {"moeway_route", "moeway_dispatch", "moeway_combine"}

SIZES = "base_emb_dim=64 base_mlp_dim=64 base_moe_mlp_dim=64 base_num_query_heads=4 vocab_size=256"
#: MaxText's own models, made small.
MODELS = {
    "mixtral": f"""model_name=mixtral-8x7b {SIZES}
        base_num_decoder_layers=2 base_num_kv_heads=2 head_dim=16""",
    "deepseek": f"""model_name=deepseek3-tiny {SIZES}
        base_num_decoder_layers=3 first_num_dense_layers=1
        qk_nope_head_dim=16 qk_rope_head_dim=8 v_head_dim=16
        num_experts_per_tok=4 n_routing_groups=4 topk_routing_group=2
        routed_bias_update_rate=0.01""",
}


@dataclasses.dataclass
class Run:
    """The native calls of a compiled step, and then a list with an item for each step."""

    calls: set[str]
    losses: list[float] = dataclasses.field(default_factory=list)
    gradient_norms: list[float] = dataclasses.field(default_factory=list)
    loads: list[moeway.Load | None] = dataclasses.field(default_factory=list)


def run_trainer(config: Any, routings: list[moeway.Routing]) -> Run:
    """Runs MaxText's own set-up and training step. A step may leave its routings in `routings`."""
    _, _, shardings, _, mesh, _, _, loader, _, _, state = train_utils.setup_train_loop(config, None)
    model, state = nnx.split(state)
    param_shardings, shardings = sharding.maybe_update_params_sharding_with_opt(config, shardings)
    step, _ = train_utils.jit_train_and_eval_step(
        config, model, mesh, state, shardings, train.train_step, params_shardings=param_shardings
    )
    batches = [loader.load_next_batch() for _ in range(config.steps)]
    with jax.set_mesh(mesh), logical_axis_rules(config.logical_axis_rules):
        step = step.lower(state, batches[0]).compile()
    run = Run(set(re.findall(r'custom_call_target="(moeway_\w+)"', step.as_text())))
    for batch in batches:
        state, metrics = step(state, batch)
        run.losses.append(float(metrics["scalar"]["learning/loss"]))
        run.gradient_norms.append(float(metrics["scalar"]["learning/raw_grad_norm"]))
        jax.effects_barrier()
        run.loads.append(moeway.expert_load(routings) if routings else None)
        routings.clear()
    return run


def run_both(config: Any) -> tuple[Run, Run]:
    """The run with moeway, and the dense one. The seeds in `config` give both the same start."""
    routings: list[moeway.Routing] = []

    def observe(routing: moeway.Routing) -> None:
        # XLA warns of each sharded operand of a callback, so the routing is gathered first.
        jax.debug.callback(routings.append, jax.lax.with_sharding_constraint(routing, jax.P()))

    num_ranks = maxtext_utils.get_mesh_from_config(config).shape["expert"]
    spares = math.ceil(config.num_experts / num_ranks)
    with moeway_maxtext.enabled(config, spares=spares, observe=observe):
        ours = run_trainer(config, routings)
    return ours, run_trainer(config, routings)


def report(ours: Run, dense: Run, tolerance: float) -> list[str]:
    """Prints the two runs side by side, and returns what is wrong with them."""
    if missing := VERBS - ours.calls:
        return [f"the compiled step does not call {', '.join(sorted(missing))}"]
    if dense.calls:
        return ["the dense step calls moeway"]
    print(" step      loss     dense  gradient     dense   skew  imbalance  borrowed")
    for idx, load in enumerate(ours.loads):
        print(
            f"{idx + 1:5} {ours.losses[idx]:9.6f} {dense.losses[idx]:9.6f} "
            f"{ours.gradient_norms[idx]:9.6f} {dense.gradient_norms[idx]:9.6f} "
            f"{load.imbalance_before:6.2f} {load.imbalance:10.2f} {load.borrowed.max():9}"
        )
    faults = []
    # Adam hides the scale of a gradient, so the losses alone would miss a wrong one.
    for name, got, expected in [
        ("losses", ours.losses, dense.losses),
        ("gradient norms", ours.gradient_norms, dense.gradient_norms),
    ]:
        gap = np.max(np.abs(np.divide(got, expected) - 1))
        print(f"The {name} differ by at most {gap:.1e} of their value.")
        if not gap <= tolerance:
            faults.append(f"the {name} differ by {gap:.1e}, which is more than {tolerance:.0e}")
    if not any(load.borrowed.any() for load in ours.loads):
        faults.append("no step used a spare")
    return faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, help="train only this one")
    parser.add_argument("--tolerance", type=float, default=1e-4, help="the widest relative gap")
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE", help="MaxText's settings")
    args = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", NUM_DEVICES)

    faults = []
    for name in [args.model] if args.model else MODELS:
        with tempfile.TemporaryDirectory() as folder:
            argv = [sys.argv[0], str(Path(__file__).with_name("tiny.yml")), *MODELS[name].split()]
            config, _ = train.initialize([*argv, f"base_output_directory={folder}", *args.settings])
            runs = run_both(config)
        print(f"\n{name}")
        faults += [f"{name}: {fault}" for fault in report(*runs, args.tolerance)]
    if faults:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()
