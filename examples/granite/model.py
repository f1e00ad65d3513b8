"""Granite's mixture-of-experts decoder in plain JAX, for one sequence, with a key-value cache."""

import functools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from checkpoint import AXIS, Config
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import moeway

Weights = dict[str, Any]
#: A layer's keys and values, each `[positions, key-value heads, head size]`.
Cache = tuple[jax.Array, jax.Array]
#: `(weights of a layer, x, expert ids, gates) -> the gated sum of the experts' outputs`
Experts = Callable[[Weights, jax.Array, jax.Array, jax.Array], jax.Array]


def spread_experts(
    mesh: Mesh, matmul: Callable[..., jax.Array] = moeway.grouped_matmul, **options: Any
) -> Experts:
    """Sends each token to the ranks that hold its experts. `options` go to `moeway.moe`."""

    def on_rank(params: Sequence[jax.Array], rows: jax.Array, sizes: jax.Array) -> jax.Array:
        up, down = params
        return matmul(swiglu(matmul(rows, up, sizes)), down, sizes)

    def experts(w: Weights, x: jax.Array, ids: jax.Array, gates: jax.Array) -> jax.Array:
        params = w["up"], w["down"]
        where = {"axis_name": AXIS, "mesh": mesh, "placement": w.get("placement")}
        num_experts = w["router"].shape[1]
        return moeway.moe(
            on_rank, params, x, ids, gates, num_experts=num_experts, **where, **options
        )

    return experts


def load_of(mesh: Mesh, ids: np.ndarray, num_experts: int, **options: Any) -> moeway.Load:
    """The load that a layer's choices give the ranks. `options` go to `moeway.route`."""

    @jax.shard_map(mesh=mesh, in_specs=P(AXIS), out_specs=P(AXIS))
    def route(ids: jax.Array) -> moeway.Routing:
        return moeway.route(ids, num_experts=num_experts, axis_name=AXIS, **options)

    ids = np.pad(ids.astype(np.int32), [(0, -len(ids) % mesh.size), (0, 0)], constant_values=-1)
    return moeway.expert_load(jax.jit(route)(ids))


def place_experts(mesh: Mesh, w: Weights, table: np.ndarray) -> None:
    """Rearranges a layer's experts as a placement says, and keeps the table with them."""
    for name in "up", "down":
        w[name] = jax.device_put(np.asarray(w[name])[table.ravel()], w[name].sharding)
    w["placement"] = jax.device_put(table, NamedSharding(mesh, P()))


def dense_experts(w: Weights, x: jax.Array, ids: jax.Array, gates: jax.Array) -> jax.Array:
    """The reference, without moeway: every expert computes every token."""
    num_experts = len(w["up"])
    all_gates = (jax.nn.one_hot(ids, num_experts) * gates[..., None]).sum(1)
    outputs = swiglu(jnp.broadcast_to(x, (num_experts, *x.shape)) @ w["up"]) @ w["down"]
    return (outputs * all_gates.T[..., None]).sum(0)


def swiglu(x: jax.Array) -> jax.Array:
    gate, value = jnp.split(x, 2, axis=-1)
    return jax.nn.silu(gate) * value


def rms_norm(config: Config, scale: jax.Array, x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + config.rms_norm_eps) * scale


def rotate(config: Config, x: jax.Array, positions: jax.Array) -> jax.Array:
    """Rotary position embedding of `[tokens, heads, head size]`."""
    half = x.shape[-1] // 2
    angles = positions[:, None, None] * (config.rope_theta ** -(np.arange(half) / half))
    (a, b), cos, sin = jnp.split(x, 2, axis=-1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)


def attend(
    config: Config, w: Weights, x: jax.Array, cache: Cache, start: jax.Array
) -> tuple[jax.Array, Cache]:
    """Causal attention of the tokens from position `start` on, which it adds to the cache."""
    positions = start + jnp.arange(len(x))
    length, num_kv_heads, head_size = cache[0].shape
    q, k, v = ((x @ w[name]).reshape(len(x), -1, head_size) for name in ("query", "key", "value"))
    q, k = rotate(config, q, positions), rotate(config, k, positions)
    keys = jax.lax.dynamic_update_slice_in_dim(cache[0], k, start, 0)
    values = jax.lax.dynamic_update_slice_in_dim(cache[1], v, start, 0)
    scores = jnp.einsum("thgd,shd->hgts", q.reshape(len(x), num_kv_heads, -1, head_size), keys)
    visible = jnp.arange(length) <= positions[:, None]
    shares = jax.nn.softmax(scores * config.attention_multiplier, where=visible)
    mixed = jnp.einsum("hgts,shd->thgd", shares, values).reshape(len(x), -1)
    return mixed @ w["output"], (keys, values)


def layer(
    config: Config, experts: Experts, w: Weights, x: jax.Array, cache: Cache, start: jax.Array
) -> tuple[jax.Array, Cache, jax.Array]:
    """One decoder layer. It also returns the experts that the router chose."""
    attended, cache = attend(config, w, rms_norm(config, w["attention_norm"], x), cache, start)
    x += config.residual_multiplier * attended
    normed = rms_norm(config, w["experts_norm"], x)
    scores, ids = jax.lax.top_k(normed @ w["router"], config.num_experts_per_tok)
    x += config.residual_multiplier * experts(w, normed, ids, jax.nn.softmax(scores))
    return x, cache, ids


class Model:
    """The model on a mesh. One layer is compiled, and every layer runs that program."""

    def __init__(self, config: Config, weights: Weights, mesh: Mesh, experts: Experts) -> None:
        self.config, self._weights = config, weights
        whole, self._by_head = NamedSharding(mesh, P()), NamedSharding(mesh, P(None, AXIS))

        def embed(table: jax.Array, tokens: jax.Array) -> jax.Array:
            return table[:, tokens].T * config.embedding_multiplier

        def unembed(table: jax.Array, scale: jax.Array, x: jax.Array) -> jax.Array:
            return rms_norm(config, scale, x) @ table / config.logits_scaling

        self._embed = jax.jit(embed, out_shardings=whole)
        self._unembed = jax.jit(unembed, out_shardings=whole)
        self._layer = jax.jit(
            functools.partial(layer, config, experts),
            out_shardings=(whole, self._by_head, whole),
            donate_argnums=2,
        )

    def new_caches(self, length: int) -> list[Cache]:
        """Room for `length` positions in every layer."""
        config = self.config
        shape = length, config.num_key_value_heads, config.hidden_size // config.num_attention_heads
        empty = functools.partial(jnp.zeros, shape, jnp.float32, device=self._by_head)
        return [(empty(), empty()) for _ in range(config.num_hidden_layers)]

    def forward(
        self, tokens: Sequence[int], caches: list[Cache], start: int = 0
    ) -> tuple[jax.Array, list[jax.Array]]:
        """The last hidden states, and each layer's expert ids. It updates `caches` in place."""
        x, choices = self._embed(self._weights["embedding"], np.asarray(tokens, np.int32)), []
        for idx, weights in enumerate(self._weights["layers"]):
            x, caches[idx], ids = self._layer(weights, x, caches[idx], np.int32(start))
            # JAX 0.9.1 can hang on the CPU when many launches with collectives are queued.
            choices.append(ids.block_until_ready() if idx % 8 == 7 else ids)
        return x, choices

    def logits(self, tokens: Sequence[int]) -> np.ndarray:
        """`[tokens, vocabulary]`: the scores of the token that follows each."""
        return self._scores(self.forward(tokens, self.new_caches(len(tokens)))[0])

    def generate(self, prompt: Sequence[int], max_tokens: int) -> Iterator[int]:
        """Greedy decoding, up to and including the end-of-text token."""
        caches, start, tokens = self.new_caches(len(prompt) + max_tokens), 0, list(prompt)
        for _ in range(max_tokens):
            x, _ = self.forward(tokens, caches, start)
            start, tokens = start + len(tokens), [int(self._scores(x[-1:]).argmax())]
            yield tokens[0]
            if tokens[0] == self.config.eos_token_id:
                return

    def _scores(self, x: jax.Array) -> np.ndarray:
        return np.asarray(self._unembed(self._weights["embedding"], self._weights["norm"], x))


class Stopwatch:
    """Times a stream of tokens. The first two wait for the prompt and for compilation."""

    def __init__(self) -> None:
        self._times: list[float] = []

    def watch(self, tokens: Iterator[int]) -> Iterator[int]:
        for token in tokens:
            self._times.append(time.perf_counter())
            yield token

    def __str__(self) -> str:
        count = len(self._times) - 2
        if count < 1:
            return "too few tokens to time"
        return f"{count / (self._times[-1] - self._times[1]):.1f} tokens/s over {count} tokens"
