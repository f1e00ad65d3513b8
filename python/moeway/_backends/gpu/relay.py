"""The verbs of an expert group that spans hosts.

A rank's *seat* is its position among the ranks of its host, and the ranks that have the same seat
form a *rail*. Rows cross the network only along a rail. So on each host, a sender has one *relay*:
the rank there that is on its rail. XLA's collectives bring each token to the relays that need it,
and the kernels then spread it within each host, as if it were the relay's own token.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from moeway._backends.device import Arrays, Types
from moeway._backends.gpu.neighbours import Neighbours
from moeway._backends.xla import codec
from moeway._backends.xla.indices import take
from moeway._backends.xla.transport import Transport
from moeway._config import Config, Wire, accumulator


class Arrivals(NamedTuple):
    """The tokens that have come to a relay, which a ragged exchange packs together."""

    tokens: list[jax.Array]
    #: The `source` and `slots` of a native call on them.
    tables: list[jax.Array]
    #: For each of the tokens, its position on the rail.
    origin: jax.Array
    #: For each position on the rail, the index of its token among `tokens`.
    token_idx: jax.Array


class Relay:
    """One rank's view of a routing that is not empty. A token's position on its rail is
    `host * tokens + token`."""

    def __init__(
        self, config: Config, neighbours: Neighbours, ragged: bool, tables: Arrays
    ) -> None:
        self._config, self._neighbours, self._ragged = config, neighbours, ragged
        self._source, slots = tables
        topology = neighbours.topology
        self._hosts, self._seats = jnp.asarray(topology.hosts), jnp.asarray(topology.seats)
        self._rails = topology.ranks.T.tolist()
        self._num_hosts, self._num_tokens = topology.num_hosts, len(slots)
        self._rail_len = self._num_hosts * self._num_tokens
        #: `[tokens, top_k]`: the host of each slot, or -1.
        self._slot_hosts = self._host_of(slots)
        #: `[tokens, hosts]`: whether a token has a row there.
        self._needs = (self._slot_hosts[..., None] == np.arange(self._num_hosts)).any(1)
        slots = self._gather(slots)
        is_here = self._host_of(slots) == neighbours.host
        seated = jnp.stack([take(self._seats, slots[..., 0]), slots[..., 1]], -1)
        #: For each position on the rail, its slots on this host, and whether it has any.
        self._slots, self._is_wanted = jnp.where(is_here[..., None], seated, -1), is_here.any(1)

    def dispatch(self, operands: Arrays, results: Types) -> Arrays:
        """The rows of each array. With products, the last operand and result are only passed on."""
        config = self._config
        first, end = int(config.weighted), len(operands) - config.with_products
        arrivals = self._send(operands[first:end], config.wire)
        weights = [take(self._gather(w), arrivals.origin) for w in operands[:first]]
        operands = [*arrivals.tables, *weights, *arrivals.tokens, *operands[end:]]
        return self._neighbours.call("dispatch", _plain(config), operands, results)

    def combine(self, operands: Arrays, results: Types) -> Arrays:
        """Each relay sums its host's rows, and a token adds those sums in the order of hosts."""
        config, (*weights, rows), (result,) = self._config, operands, results
        source = self._seated_source(self._rail_len, None)
        operands = [source, self._slots, *map(self._gather, weights), rows]
        kind = jax.ShapeDtypeStruct((self._rail_len, *rows.shape[1:]), rows.dtype)
        (sums,) = self._neighbours.call("combine", _plain(config), operands, [kind])
        parts = codec.encode(sums, config.wire)
        if self._ragged:
            parts, index = self._transport().bring_back(parts)
        else:
            parts, index = tuple(map(self._swap, parts)), self._positions().T

        def term(host: int) -> jax.Array:
            arrived = tuple(take(part, index[:, host]) for part in parts)
            row = codec.decode(arrived, config.wire, result).astype(accumulator(result.dtype))
            return jnp.where(self._needs[:, host, None], row, 0)

        total = functools.reduce(jnp.add, map(term, range(self._num_hosts)))
        return [total.astype(result.dtype).reshape(result.shape)]

    def dot(self, operands: Arrays, results: Types) -> Arrays:
        """The tokens go to the relays, and one number for each slot comes back."""
        (x, rows), (result,) = operands, results
        arrivals = self._send([x], None)
        kind = jax.ShapeDtypeStruct((len(arrivals.origin), result.shape[1]), result.dtype)
        operands = [*arrivals.tables, *arrivals.tokens, rows]
        (products,) = self._neighbours.call("dot", _plain(self._config), operands, [kind])
        products = self._swap(take(products, arrivals.token_idx)).reshape(-1, *result.shape)
        own = jnp.take_along_axis(products, self._slot_hosts[None], 0, mode="clip")[0]
        return [jnp.where(self._slot_hosts >= 0, own, 0)]

    def _send(self, arrays: Arrays, wire: Wire | None) -> Arrivals:
        """Brings tokens to their relays. At least one of the arrays is not empty."""
        payloads = [codec.encode(x, wire) if x.size else () for x in arrays]
        origin = index = self._positions().ravel()
        if self._ragged:
            payloads, index = self._transport().send(payloads)
            num_rows = len(jax.tree.leaves(payloads)[0])
            places = jnp.where(self._is_wanted, index, num_rows)
            origin = jnp.full(num_rows, -1, jnp.int32).at[places].set(origin, mode="drop")
            source = self._seated_source(num_rows, self._neighbours.gather(index))
            slots = jnp.where(origin[:, None, None] >= 0, take(self._slots, origin), -1)
        else:
            payloads = self._gather(payloads)
            source, slots = self._seated_source(self._rail_len, None), self._slots

        def restore(x: jax.Array, parts: tuple[jax.Array, ...]) -> jax.Array:
            kind = jax.ShapeDtypeStruct((len(origin), *x.shape[1:]), x.dtype)
            if math.prod(kind.shape) == 0:
                return jnp.broadcast_to(np.zeros((), x.dtype), kind.shape)
            return codec.decode(parts, wire, kind).reshape(kind.shape)

        return Arrivals([*map(restore, arrays, payloads)], [source, slots], origin, index)

    def _seated_source(self, num_rows: int, indices: jax.Array | None) -> jax.Array:
        """`source` as the kernels need it, in which a row comes from a relay's seat and an index
        among the `num_rows` tokens that each relay holds.

        `indices` gives that index for every relay and each position on its rail. It is `None` if
        the index is the position itself.
        """
        rank, token = jnp.divmod(self._source, self._num_tokens)
        seat, index = take(self._seats, rank), take(self._hosts, rank) * self._num_tokens + token
        if indices is not None:
            index = take(indices, seat * self._rail_len + index)
        return jnp.where(self._source >= 0, seat * num_rows + index, -1)

    def _transport(self) -> Transport:
        """The network's part, as a routing in which a token has a slot for each host, and a relay
        has a row for each position on its rail."""
        neighbours = self._neighbours
        relays = take(jnp.asarray(neighbours.topology.ranks.T), neighbours.seat)
        rows = take(self._positions(), neighbours.host)
        slots = jnp.stack(jnp.broadcast_arrays(relays[None], rows[:, None]), -1)
        source = (relays[:, None] * self._num_tokens + self._positions()[0]).ravel()
        return Transport(
            dataclasses.replace(self._config, capacity=self._rail_len, alignment=1, num_rounds=1),
            True,
            neighbours.device.place[0],
            jnp.where(self._is_wanted, source, -1),
            jnp.where(self._needs[..., None], slots, -1),
        )

    def _positions(self) -> jax.Array:
        return jnp.arange(self._rail_len, dtype=jnp.int32).reshape(self._num_hosts, -1)

    def _host_of(self, slots: jax.Array) -> jax.Array:
        return jnp.where(slots[..., 0] >= 0, take(self._hosts, slots[..., 0]), -1)

    def _gather(self, tree: Any) -> Any:
        """The arrays of the whole rail."""
        axes = self._config.axis_names
        return jax.lax.all_gather(tree, axes, axis_index_groups=self._rails, tiled=True)

    def _swap(self, x: jax.Array) -> jax.Array:
        """Sends an equal part of `x` to each rank of the rail."""
        axes = self._config.axis_names
        return jax.lax.all_to_all(x, axes, 0, 0, axis_index_groups=self._rails, tiled=True)


def _plain(config: Config) -> Config:
    """Within the host, rows are neither quantised nor rounded again."""
    return dataclasses.replace(config, wire=None, rounding="once")
