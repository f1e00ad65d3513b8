"""A small byte-level language model in Flax NNX, whose feed-forward layers are experts."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import PartitionSpec as P

import moeway

#: Sequences are split over every device: each expert group takes its own part of the batch.
BATCH_SPEC = P(("dp", "ep"))
#: What every call of `moeway.moe` is told.
_LAYOUT: dict[str, Any] = {"axis_name": "ep", "token_spec": BATCH_SPEC, "return_routing": True}

Params = tuple[jax.Array, jax.Array]
#: `(parameters, x, expert ids, gates) -> the gated sum of the experts' outputs, and the routing`
Experts = Callable[
    [Params, jax.Array, jax.Array, jax.Array], tuple[jax.Array, moeway.Routing | None]
]


@dataclasses.dataclass(frozen=True)
class Sizes:
    num_layers: int = 2
    width: int = 64
    expert_width: int = 128
    num_heads: int = 2
    num_experts: int = 8
    top_k: int = 2
    length: int = 32
    vocabulary: int = 256


def spread_experts(**options: Any) -> Experts:
    """Experts spread over the axis "ep". `options` go to `moeway.moe`."""

    def on_rank(params: Params, rows: jax.Array, group_sizes: jax.Array) -> jax.Array:
        up, down = params
        hidden = jax.nn.gelu(moeway.grouped_matmul(rows, up, group_sizes))
        return moeway.grouped_matmul(hidden, down, group_sizes)

    return lambda params, x, ids, gates: moeway.moe(
        on_rank, params, x, ids, gates, **_LAYOUT, **options
    )


def fp8_experts(**options: Any) -> Experts:
    """The same with fp8 wherever rows travel or are multiplied. Gradients travel in fp8 too, and
    are otherwise bfloat16."""

    def on_rank(
        params: tuple[moeway.Quantized, ...], rows: moeway.Quantized, group_sizes: jax.Array
    ) -> jax.Array:
        up, down = params
        hidden = jax.nn.gelu(moeway.grouped_matmul(rows, up, group_sizes))
        return moeway.grouped_matmul(moeway.quantize(hidden, "fp8"), down, group_sizes)

    def experts(params: Params, x: jax.Array, ids: jax.Array, gates: jax.Array) -> Any:
        # Each step quantises the wide parameters anew, and their gradient passes straight through.
        narrow = tuple(moeway.quantize(w, "fp8", axis=1) for w in params)
        formats = {"wire": "fp8", "grad_wire": "fp8", "dequantize": False}
        return moeway.moe(on_rank, narrow, x, ids, gates, **_LAYOUT, **formats, **options)

    return in_bfloat16(experts)


def in_bfloat16(experts: Experts) -> Experts:
    """Gives `experts` their parameters and tokens in bfloat16. The optimiser's stay float32."""

    def rounded(params: Params, x: jax.Array, ids: jax.Array, gates: jax.Array) -> Any:
        narrow = jax.tree.map(lambda array: array.astype(jnp.bfloat16), (params, x))
        out, routing = experts(*narrow, ids, gates)
        return out.astype(x.dtype), routing

    return rounded


def dense_experts(capacity: float, num_groups: int, num_ranks: int) -> Experts:
    """The reference, without moeway: every expert computes every token, with the same drops."""

    def experts(
        params: Params, x: jax.Array, ids: jax.Array, gates: jax.Array
    ) -> tuple[jax.Array, None]:
        up, down = params
        chosen = jax.nn.one_hot(ids, len(up))
        # A rank's buffer holds its first expert's tokens, then its second's, until it is full.
        queues = chosen.sum(-2).reshape(num_groups, -1, len(up)).swapaxes(1, 2)
        fits = queues.reshape(num_groups, num_ranks, -1).cumsum(-1) <= capacity
        kept = fits.reshape(queues.shape).swapaxes(1, 2).reshape(*ids.shape[:-1], -1)
        all_gates = (chosen * gates[..., None]).sum(-2) * kept
        hidden = jax.nn.gelu(jnp.einsum("bsw,ewh->bseh", x, up))
        return jnp.einsum("bseh,ehw->bsw", hidden * all_gates[..., None], down), None

    return experts


def balance_loss(probabilities: jax.Array, ids: jax.Array) -> jax.Array:
    """The Switch Transformer's loss: 1 when the experts are used equally, and more otherwise."""
    num_experts = probabilities.shape[-1]
    shares = jax.nn.one_hot(ids, num_experts).mean((0, 1, 2))
    return num_experts * (shares * probabilities.mean((0, 1))).sum()


def collapse_loss(probabilities: jax.Array) -> jax.Array:
    """The opposite: 0 when every token is sure of the first two experts. With up to 4 ranks, those
    are both on rank 0."""
    return -jnp.log(probabilities[..., :2].sum(-1)).mean()


class Block(nnx.Module):
    """Causal attention, then a mixture of experts."""

    def __init__(self, sizes: Sizes, rngs: nnx.Rngs) -> None:
        width, self.top_k = sizes.width, sizes.top_k
        self.attention_norm = nnx.RMSNorm(width, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(
            sizes.num_heads, width, use_bias=False, decode=False, keep_rngs=False, rngs=rngs
        )
        self.experts_norm = nnx.RMSNorm(width, rngs=rngs)
        self.router = nnx.Linear(width, sizes.num_experts, use_bias=False, rngs=rngs)
        draw = nnx.initializers.lecun_normal(batch_axis=0)
        self.up = nnx.Param(draw(rngs.params(), (sizes.num_experts, width, sizes.expert_width)))
        self.down = nnx.Param(draw(rngs.params(), (sizes.num_experts, sizes.expert_width, width)))

    def __call__(
        self, x: jax.Array, experts: Experts
    ) -> tuple[jax.Array, tuple[dict[str, jax.Array], moeway.Routing | None]]:
        x += self.attention(self.attention_norm(x), mask=jnp.tri(x.shape[1], dtype=bool))
        normed = self.experts_norm(x)
        probabilities = jax.nn.softmax(self.router(normed))
        gates, ids = jax.lax.top_k(probabilities, self.top_k)
        out, routing = experts((self.up[...], self.down[...]), normed, ids, gates)
        losses = {
            "balance": balance_loss(probabilities, ids),
            "collapse": collapse_loss(probabilities),
        }
        return x + out, (losses, routing)


class LanguageModel(nnx.Module):
    """The blocks' parameters are stacked, so that `scan` compiles one block."""

    def __init__(self, sizes: Sizes, seed: int) -> None:
        rngs = nnx.Rngs(seed)
        self.bytes = nnx.Embed(sizes.vocabulary, sizes.width, rngs=rngs)
        self.positions = nnx.Embed(sizes.length, sizes.width, rngs=rngs)
        keys = jax.random.split(rngs.params(), sizes.num_layers)
        self.blocks = nnx.vmap(lambda key: Block(sizes, nnx.Rngs(key)))(keys)
        self.norm = nnx.RMSNorm(sizes.width, rngs=rngs)

    def __call__(
        self, tokens: jax.Array, experts: Experts
    ) -> tuple[jax.Array, dict[str, jax.Array], moeway.Routing | None]:
        """The logits, the routers' mean losses, and the routings of all layers, stacked."""
        structure, stacked = nnx.split(self.blocks)

        @jax.checkpoint
        def run_block(x: jax.Array, state: nnx.State) -> tuple[jax.Array, object]:
            return nnx.merge(structure, state)(x, experts)

        x = self.bytes(tokens) + self.positions.embedding[...]
        x, (losses, routing) = jax.lax.scan(run_block, x, stacked)
        return self.bytes.attend(self.norm(x)), jax.tree.map(jnp.mean, losses), routing
