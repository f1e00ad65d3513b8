"""The job that every contender does.

Tokens go to a `[capacity, hidden]` buffer on their experts' ranks, grouped by local expert. An
identity expert passes them on, and each token gets back the weighted sum of its rows.
"""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import moeway

AXIS = "ep"
#: The room that a tight buffer has over an even share of the rows.
SLACK = 1.25
#: The round trips of one launch. With one, fresh pages would cost more than the work, whereas a
#: model pays for them once.
LAYERS = 8
#: The experts that a real model chose for a real text: `[tokens, 8]` of 32.
REAL_ROUTING = Path(__file__).with_name("granite_routing.npy")


class Shape(NamedTuple):
    """The sizes of a layer. `num_tokens` is for one rank."""

    num_tokens: int
    hidden: int
    top_k: int
    num_experts: int


SHAPES = {
    "decode": Shape(128, 7168, 8, 256),
    "prefill": Shape(1024, 7168, 8, 256),
    "mixtral": Shape(1024, 4096, 2, 8),
    "tiny": Shape(8, 2048, 8, 64),
}


class Options(NamedTuple):
    """What the command line chose."""

    shapes: list[str]
    rounds: int


def rounds_for(shape: Shape, rounds: int) -> int:
    """A launch of a few tokens is so short that one late wake-up doubles it, so it gets more."""
    return 10 * rounds if shape.num_tokens < 32 else rounds


@dataclasses.dataclass
class Workload:
    """Seeded bfloat16 operands on a mesh. The weights of a token sum to one."""

    shape: Shape
    mesh: Mesh
    #: The global `x`, `ids` and `weights`.
    operands: list[jax.Array]
    #: The rows of a tight buffer.
    capacity: int
    #: The rows that one rank may send to another, for a peer that must fix that too.
    pair_capacity: int

    @property
    def num_ranks(self) -> int:
        return self.mesh.size

    def put(self, array: np.ndarray) -> jax.Array:
        """A global array whose first axis the ranks split."""
        sharding = NamedSharding(self.mesh, P(AXIS))
        return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

    def sharded(self, per_rank: Callable[..., Any]) -> Callable[..., Any]:
        """Turns `per_rank(self, x, ids, weights)` into a function of global arrays."""
        return jax.shard_map(
            lambda *args: per_rank(self, *args), mesh=self.mesh, in_specs=P(AXIS), out_specs=P(AXIS)
        )

    def layers(self, per_rank: Callable[..., Any]) -> Callable[..., Any]:
        """`LAYERS` calls of `per_rank` in a row, each with the ids of the last moved on by one."""

        def run(work: Workload, x: jax.Array, ids: jax.Array, weights: jax.Array) -> jax.Array:
            def layer(x: jax.Array, idx: jax.Array) -> tuple[jax.Array, None]:
                return per_rank(work, x, (ids + idx) % self.shape.num_experts, weights), None

            return jax.lax.scan(layer, x, jnp.arange(LAYERS))[0]

        return run

    def forward(self, per_rank: Callable[..., Any], tolerance: float = 0.05) -> Callable[[], Any]:
        """A launch of `LAYERS` round trips, once it has been seen to give the tokens back."""
        program = jax.jit(self.sharded(self.layers(per_rank)))
        check(program(*self.operands), self.operands[0], tolerance)
        return lambda: program(*self.operands)

    def both_ways(self, per_rank: Callable[..., Any]) -> Callable[[], Any]:
        """The same with the gradients of the tokens and the weights, for a cotangent of `x`.

        Each layer is under `checkpoint`. Otherwise the time is mostly XLA's, as it stacks the rows
        of every layer in fresh pages.
        """

        def recomputed(work: Workload, *operands: jax.Array) -> jax.Array:
            return jax.checkpoint(functools.partial(per_rank, work))(*operands)

        layer = self.sharded(self.layers(recomputed))

        @jax.jit
        def program(x: jax.Array, ids: jax.Array, weights: jax.Array, cotangent: jax.Array) -> Any:
            out, pull_back = jax.vjp(lambda x, weights: layer(x, ids, weights), x, weights)
            return out, *pull_back(cotangent)

        operands = [*self.operands, jnp.copy(self.operands[0])]
        check(program(*operands)[1], operands[0], 0.05)
        return lambda: program(*operands)


def make(shape: Shape, devices: list[jax.Device], ids: np.ndarray | None = None) -> Workload:
    """A workload on `devices`. Unless `ids` are given, each token picks its experts uniformly."""
    rng, num_ranks = np.random.default_rng(0), len(devices)
    num_tokens = num_ranks * shape.num_tokens
    x = rng.standard_normal((num_tokens, shape.hidden), np.float32).astype(jnp.bfloat16)
    if ids is None:
        ids = rng.random((num_tokens, shape.num_experts)).argsort()[:, : shape.top_k]
    weights = rng.dirichlet(np.ones(shape.top_k), num_tokens).astype(np.float32)

    of_layers = (ids.reshape(num_ranks, -1) + np.arange(LAYERS)[:, None, None]) % shape.num_experts
    owners = of_layers // (shape.num_experts // num_ranks)
    sent = (owners[..., None] == np.arange(num_ranks)).sum(axis=2)
    capacity = int(shape.num_tokens * shape.top_k * SLACK) + 16
    mesh = Mesh(devices, AXIS)
    sharding = NamedSharding(mesh, P(AXIS))
    operands: list[jax.Array] = [
        jax.make_array_from_callback(array.shape, sharding, array.__getitem__)
        for array in (x, ids.astype(np.int32), weights)
    ]
    pair_capacity = max(capacity // num_ranks + 8, int(sent.max()))
    return Workload(shape, mesh, operands, max(capacity, int(sent.sum(1).max())), pair_capacity)


def check(got: jax.Array, want: jax.Array, tolerance: float) -> None:
    """Refuses to time a contender that gives a wrong result."""
    for ours, theirs in zip(got.addressable_shards, want.addressable_shards, strict=True):
        a, b = (np.asarray(shard.data, np.float32) for shard in (ours, theirs))
        if not (error := np.abs(a - b).max() / np.abs(b).max()) <= tolerance:
            raise RuntimeError(f"a contender's result is off by {error:.2g} of the largest value")


def expert(rows: jax.Array) -> jax.Array:
    """The identity, in a form that XLA cannot see through."""
    return jax.lax.optimization_barrier(rows)


def swiglu(params: Any, rows: jax.Array, group_sizes: jax.Array) -> jax.Array:
    """A real expert, of three matrices."""
    gate, up = (moeway.grouped_matmul(rows, w, group_sizes) for w in params[:2])
    return moeway.grouped_matmul(jax.nn.silu(gate) * up, params[2], group_sizes)


def with_moeway(
    work: Workload, x: jax.Array, ids: jax.Array, weights: jax.Array, **options: Any
) -> jax.Array:
    """One rank's round trip through the verbs. `options` are `wire` and those of `route`."""
    wire = options.pop("wire", None)
    options = {"capacity": work.capacity, "backend": "native", **options}
    routing = moeway.route(ids, num_experts=work.shape.num_experts, axis_name=AXIS, **options)
    rows = expert(moeway.dispatch(x, routing, wire=wire))
    return moeway.combine(rows, routing, weights, wire=wire)
