"""Moves tokens to their experts' ranks, and rows back, in dense or ragged collectives."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from moeway._backends.xla import faults, slices
from moeway._backends.xla.indices import number, starts, take
from moeway._config import Config


@dataclasses.dataclass(frozen=True)
class Transport:
    """One rank's view of a routing. What it moves is a pytree of arrays that are not empty."""

    config: Config
    ragged: bool
    rank: jax.Array
    source: jax.Array
    slots: jax.Array
    #: How a ragged exchange cuts the rows for one peer.
    slicing: slices.Slicing = slices.WHOLE

    @property
    def num_tokens(self) -> int:
        return len(self.slots)

    @property
    def is_empty(self) -> bool:
        """Whether the shapes alone show that nothing moves."""
        return self.source.size == 0 or self.slots.size == 0

    @property
    def failed(self) -> jax.Array:
        """Whether `route` found a fault that it could not raise."""
        return (self.slots[:1, :1] == faults.FAILED).any()

    @property
    def most_rows_per_peer(self) -> int:
        """The most rows that one rank can hold of another's tokens. A dense exchange has room for
        that many from each peer."""
        per_token = min(self.slots.shape[1], self.config.num_local_buckets)
        return min(self.config.capacity, self.num_tokens * per_token)

    @property
    def most_rows_of_tokens(self) -> int:
        """The most rows that this rank's tokens can have on all ranks."""
        num_tokens, top_k, _ = self.slots.shape
        if self.config.carries_experts:
            # Here a token is an expert, with a slot for each rank and each part of `chunks=`. It
            # has one row on its own rank. In each part's plan it is lent whole at most once, and
            # each of the `num_ranks - 1` steps of lending splits at most one expert more.
            num_ranks = self.config.num_ranks
            lent = top_k // num_ranks * (num_tokens + num_ranks - 1)
            return min(num_tokens * top_k, num_tokens + lent)
        return num_tokens * top_k

    @property
    def most_tokens_here(self) -> int:
        """The tokens that `send` has room for on arrival."""
        everyones = self.config.num_ranks * self.num_tokens
        return min(self.config.capacity, everyones) if self.ragged else everyones

    def gather(self, tokens: Any) -> Any:
        """The tokens of all ranks, in the order that `source` counts them in."""
        return jax.lax.all_gather(tokens, self.config.axis_names, tiled=True)

    def swap(self, x: jax.Array) -> jax.Array:
        """Sends an equal part of `x` to each rank."""
        return jax.lax.all_to_all(x, self.config.axis_names, 0, 0, tiled=True)

    def send(self, tokens: Any) -> tuple[Any, jax.Array]:
        """Sends each token once to every rank that needs it.

        Returns:
            What arrived, and for each row of the receive buffer the index of its token there.
        """
        if not self.ragged:
            return self.gather(tokens), self.source
        return self._exchange(
            tokens,
            outgoing=(self._destinations(), self._tokens()),
            incoming=(self._senders(), self.source),
            most_sent=self._most_copies(),
            most_received=self.most_tokens_here,
        )

    def rows_by_token(self) -> jax.Array:
        """For each token that `send` has room for, its rows on this rank and then -1s."""
        (_, token_idx), room = self.send(()), self.most_tokens_here
        token_idx = jnp.where(self.source >= 0, token_idx, room)
        rows = jnp.arange(self.config.capacity, dtype=jnp.int32)
        depth = min(self.slots.shape[1], self.config.num_local_buckets)
        table = jnp.full((room, depth), -1, jnp.int32)
        return table.at[token_idx, number(token_idx, rows, room)[0]].set(rows, mode="drop")

    def reply(self, answers: Any) -> tuple[Any, jax.Array]:
        """The reverse of `send`: one row goes back for each token that came.

        Returns:
            What arrived, and for each slot the index there of the answer from its rank.
        """
        if self.ragged:
            arrived, idx = self._exchange(
                answers,
                outgoing=(self._senders(), self.send(())[1]),
                incoming=(self._destinations(), self._tokens()),
                most_sent=self.most_tokens_here,
                most_received=self._most_copies(),
            )
        else:
            arrived = jax.tree.map(self.swap, answers)
            idx = self._destinations() * self.num_tokens + self._tokens()
        return arrived, idx.reshape(self.slots.shape[:2])

    def bring_back(self, rows: Any) -> tuple[Any, jax.Array]:
        """Sends each row in use to its token's rank.

        Returns:
            What arrived, and for each slot the index of its row there.
        """
        capacity, (num_tokens, top_k, _) = self.config.capacity, self.slots.shape
        most_from_peers = self.config.num_ranks * self.most_rows_per_peer
        arrived, idx = self._exchange(
            rows,
            outgoing=(self._senders(), jnp.arange(capacity, dtype=jnp.int32)),
            incoming=(self._destinations(), self.slots[..., 1].ravel()),
            most_sent=capacity,
            most_received=min(self.most_rows_of_tokens, most_from_peers),
        )
        return arrived, idx.reshape(num_tokens, top_k)

    def _most_copies(self) -> int:
        """The most pairs of one of this rank's tokens and a rank that needs it."""
        return min(self.most_rows_of_tokens, self.num_tokens * self.config.num_ranks)

    def _tokens(self) -> jax.Array:
        num_tokens, top_k, _ = self.slots.shape
        return jnp.arange(num_tokens * top_k, dtype=jnp.int32) // top_k

    def _senders(self) -> jax.Array:
        return jnp.where(self.source >= 0, self.source // self.num_tokens, self.config.num_ranks)

    def _destinations(self) -> jax.Array:
        ranks = self.slots[..., 0].ravel()
        return jnp.where(ranks >= 0, ranks, self.config.num_ranks)

    def _exchange(
        self,
        arrays: Any,
        *,
        outgoing: tuple[jax.Array, jax.Array],
        incoming: tuple[jax.Array, jax.Array],
        most_sent: int,
        most_received: int,
    ) -> tuple[Any, jax.Array]:
        """Sends rows of `arrays` to peers. It gives what arrived, and the index there of each entry
        of `incoming`.

        `outgoing` and `incoming` each list pairs of a peer and a number that identifies a row of
        the sender's, with `num_ranks` for no peer. In `outgoing`, the number is the row's index.
        Both sides sort their pairs, so they agree on the order of the rows without being told.
        """
        num_ranks = self.config.num_ranks
        nth_sent, send_sizes = number(*outgoing, num_ranks)
        nth_received, receive_sizes = number(*incoming, num_ranks)
        if self.ragged:
            send_starts, receive_starts = starts(send_sizes), starts(receive_sizes)
            starts_at_peers = self.swap(receive_starts)
        else:
            most_sent = num_ranks * self.most_rows_per_peer
            send_starts = jnp.arange(num_ranks, dtype=jnp.int32) * self.most_rows_per_peer
            receive_starts = send_starts
        peer, row = outgoing
        places = jnp.where(peer < num_ranks, take(send_starts, peer) + nth_sent, most_sent)
        order = jnp.zeros(most_sent, jnp.int32).at[places].set(row, mode="drop")

        def move(x: jax.Array) -> jax.Array:
            packed = take(x, order)
            if not self.ragged:
                return self.swap(packed)
            # The rows that stay unfilled are never used, so any value serves. Zeros would depend on
            # nothing, so XLA would make the buffers of all exchanges early, and hold them together.
            unfilled = jnp.broadcast_to(packed[:1], (most_received, *x.shape[1:]))
            num_rows = min(most_sent, most_received)
            row_bytes = packed.size // most_sent * x.itemsize
            num_slices = self.slicing.count(num_ranks, num_rows, row_bytes)
            offsets, sizes = slices.cut(send_sizes, num_slices)
            return jax.lax.ragged_all_to_all(
                packed,
                unfilled,
                input_offsets=(send_starts[:, None] + offsets).ravel(),
                send_sizes=sizes.ravel(),
                output_offsets=(starts_at_peers[:, None] + offsets).ravel(),
                recv_sizes=slices.cut(receive_sizes, num_slices)[1].ravel(),
                axis_name=self.config.axis_names,
            )

        return jax.tree.map(move, arrays), take(receive_starts, incoming[0]) + nth_received
