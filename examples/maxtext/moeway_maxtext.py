"""Puts moeway under MaxText's MoE layer, with no change to MaxText's files.

MaxText's `RoutedMoE` computes the router's scores, and then calls one of its methods for the rest.
This module replaces `dense_matmul`, the method that `sparse_matmul=false` selects. The router, its
losses and the parameters stay MaxText's, so a checkpoint serves with moeway and without.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec as P
from maxtext.common.common_types import CustomRule, DecoderBlockType
from maxtext.layers import moe
from maxtext.utils.sharding import get_logical_axis_rules, logical_to_mesh_axes

import moeway

#: The value that each of these settings of MaxText must have, and why.
REQUIRED = {
    "sparse_matmul": (False, "moeway takes the place of the dense path"),
    "mlp_bias": (False, "the experts here have no biases"),
    "quantization": ("", "the experts here are not quantised"),
    "custom_mesh_and_rule": (CustomRule.DEFAULT, 'the experts here lie on the axis "expert"'),
    "use_batch_split_schedule": (False, "that schedule bypasses the MoE layer"),
    "use_lineage": (False, "that model bypasses the MoE layer"),
}


@contextlib.contextmanager
def enabled(
    config: Any, *, observe: Callable[[Any], None] | None = None, **options: Any
) -> Iterator[None]:
    """Makes MaxText's MoE layers call `moeway.moe`.

        config, recorder = train.initialize(sys.argv)
        with moeway_maxtext.enabled(config, spares=2):
            train.run(config, recorder)

    Trace the model inside the block. A function that `jax.jit` has already traced keeps the layer
    that it was traced with.

    Args:
        config: MaxText's configuration. A `ValueError` names each setting that is not supported.
        observe: It is called while a layer is traced, with the routing that `moeway.moe` returns.
        options: For `moeway.moe`, such as `spares`, `chunks` and `backend`.
    """
    _check_config(config)
    forward = functools.partialmethod(_forward, observe=observe, options=options)
    with mock.patch.object(moe.RoutedMoE, "dense_matmul", forward):
        yield


def _check_config(config: Any) -> None:
    faults = [
        f"set {name}={getattr(value, 'value', value)!r}, because {reason}"
        for name, (value, reason) in REQUIRED.items()
        if getattr(config, name) != value
    ]
    if config.num_experts < 2:
        faults.append("choose a model with experts")
    if config.capacity_factor > 0:
        faults.append("set capacity_factor=-1, because moeway does not drop as MaxText does")
    if config.decoder_block == DecoderBlockType.LLAMA4:
        faults.append("choose another decoder_block, because llama4 weights the experts' inputs")
    if config.attention.startswith("vllm"):
        faults.append("choose another attention, because vLLM's brings its own MoE kernel")
    if faults:
        raise ValueError("moeway cannot run this MaxText configuration: " + "; ".join(faults))


def _forward(
    layer: moe.RoutedMoE,
    x: jax.Array,
    scores: jax.Array,
    unbiased_scores: jax.Array | None,
    gate: jax.Array,
    up: jax.Array,
    down: jax.Array,
    *_biases: None,
    observe: Callable[[Any], None] | None,
    options: dict[str, Any],
    **router_inputs: jax.Array | None,
) -> tuple[jax.Array, jax.Array | None, jax.Array | None]:
    """The layer's output `[batch, length, embed]`, its balance loss and its bias update."""
    weights, ids = layer.get_topk(scores, unbiased_scores, layer.rngs, **router_inputs)
    token_axes = ("activation_batch_moe", "activation_norm_length_moe")
    batch, length = logical_to_mesh_axes(token_axes, layer.mesh, get_logical_axis_rules())
    out, routing = moeway.moe(
        functools.partial(_experts, layer),
        (gate, up, down),
        x,
        ids,
        weights,
        axis_name="expert",
        mesh=layer.mesh,
        # Each device of the tensor axis sends only its own slice of a token.
        token_spec=P(batch, length, "tensor"),
        # These leave out the fsdp axes, so XLA gathers the parameters along them.
        param_specs=(P("expert", None, "tensor"),) * 2 + (P("expert", "tensor"),),
        # MaxText sets JAX to leave mesh axes of size 1 out of types, and with `check_vma`, JAX then
        # refuses to gather along such an axis.
        check_vma=False,
        return_routing=True,
        **options,
    )
    if observe is not None:
        observe(routing)
    loss = _balance_loss(layer, ids, scores, unbiased_scores, router_inputs["token_mask"])
    return out.astype(layer.dtype), loss, _bias_update(layer, ids)


def _experts(layer: moe.RoutedMoE, params: Any, rows: jax.Array, sizes: jax.Array) -> jax.Array:
    """One device's experts. `rows` and the result are `[capacity, embed / tensor]`."""

    def project(rows: jax.Array, matrices: jax.Array, name: str) -> jax.Array:
        precision = jax.lax.Precision(layer.config.matmul_precision)
        rows = moeway.grouped_matmul(rows, matrices, sizes, precision=precision)
        if layer.config.activations_in_float32:
            rows = rows.astype(jnp.float32)
        # MaxText's remat policies choose what to keep by these names.
        return checkpoint_name(checkpoint_name(rows, name), f"moe_{name}")

    gate, up, down = params
    rows = jax.lax.all_gather(rows, "tensor", axis=1, tiled=True)
    rows = layer.apply_ffn_activation(project(rows, gate, "mlpwi_0"), project(rows, up, "mlpwi_1"))
    rows = project(rows, down, "mlpwo")
    return jax.lax.psum_scatter(rows, "tensor", scatter_dimension=1, tiled=True)


def _balance_loss(
    layer: moe.RoutedMoE,
    ids: jax.Array,
    scores: jax.Array,
    unbiased_scores: jax.Array | None,
    token_mask: jax.Array | None,
) -> jax.Array | None:
    config = layer.config
    is_learning = config.model_call_mode != "inference" and not layer.is_hash_routing
    if not is_learning or config.load_balance_loss_weight <= 0:
        return None
    if moe.uses_megatron_seq_aux_loss(config):
        scores = scores if unbiased_scores is None else unbiased_scores
        return layer.megatron_seq_aux_loss(scores, token_mask)
    shares = jax.nn.softmax(scores.astype(jnp.float32)).astype(layer.dtype)
    return layer.load_balance_loss(ids, shares, token_mask=token_mask)


def _bias_update(layer: moe.RoutedMoE, ids: jax.Array) -> jax.Array | None:
    config = layer.config
    if not layer.should_update_load_balance():
        return None
    if config.gradient_accumulation_steps > 1 or config.using_pipeline_parallelism:
        # The trainer adds up the counts of the microbatches, and makes one update from them.
        return moe.calculate_expert_counts(ids, layer.num_experts)
    rate = config.routed_bias_update_rate
    return moe.calculate_load_balance_updates(ids, layer.num_experts, rate)
