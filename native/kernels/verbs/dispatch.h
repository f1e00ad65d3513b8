// dispatch: each token is pushed once to every rank that wants it, into a place of its own in that
// rank's staging area. The receiver reads it once, and copies it to each row that the token's
// orders name.
#pragma once

#include "product.h"
#include "tiles.h"

namespace moeway::dispatch {

// Calls `send(row)` with the token's staged row on each rank that it goes to.
template <class Send>
MOEWAY_DEVICE void for_each_destination(const Round& round, const Payload& payload, u32 token,
                                        Send send) {
  const Slot* slots = round.slots_of(token);
  const u64 token_idx = round.token_idx(round.team.rank(), token);
  for (u32 first = 0; first < round.team.num_ranks(); first += kLanes) {
    const u32 rank = first + lane_idx();
    bool wanted = false;
    for (u32 k = 0; k < round.args.routing.top_k; ++k) wanted |= u32(slots[k].rank) == rank;
    wanted &= rank < round.team.num_ranks() && round.is_staged(payload, rank);
    for (u64 ranks = ballot(wanted); ranks != 0;) {
      send(round.staged(payload, first + take_lane(ranks), token_idx));
    }
  }
}

MOEWAY_DEVICE void send_bytes(const Round& round, const Tile& tile, const Payload& payload) {
  tile.for_each_own(payload, Piece::kBytes, [&](u32 token, u32 piece_idx) {
    Piece piece(round.window_bytes(payload), piece_idx);
    piece.load(round.row_of(payload, payload.input, token));
    for_each_destination(round, payload, token, [&](u8* row) { piece.store(row); });
  });
}

template <class Staged>
MOEWAY_DEVICE void send_quantised(const Round& round, const Tile& tile, const Payload& payload) {
  using F = typename Staged::Format;
  tile.for_each_own(payload, kStepBytes<F>, [&](u32 token, u32 step) {
    const Share share(round.window_bytes(payload) / sizeof(typename F::Bits), step);
    Plain<F> plain;
    plain.load(round.row_of(payload, payload.input, token), share);
    Staged staged;
    staged.encode(plain);
    for_each_destination(round, payload, token, [&](u8* row) { staged.store(row, share); });
  });
}

// Where a token of `rank` is, once it has arrived.
MOEWAY_DEVICE const u8* arrived(const Round& round, const Payload& payload, u32 rank, u32 token) {
  if (!round.is_staged(payload, rank)) return round.row_of(payload, payload.input, token);
  return round.staged(payload, round.team.rank(), round.token_idx(rank, token));
}

MOEWAY_DEVICE void receive_bytes(const Round& round, const Tile& tile, const Payload& payload) {
  const auto spread = [&](u32 rank, u32 token, u32 num_orders, u32 piece_idx) {
    Piece piece(round.window_bytes(payload), piece_idx);
    piece.load(arrived(round, payload, rank, token));
    const Order* orders = round.orders(rank, token);
    for (u32 i = 0; i < num_orders; ++i) {
      piece.store(round.row_of(payload, payload.output, orders[i].row));
    }
  };
  tile.for_each_ordered(payload, Piece::kBytes, spread);
}

// Multiplies a share of a token by the weight of an order, and writes it to that order's row.
template <class Staged>
MOEWAY_DEVICE void store_scaled(const Round& round, const Payload& payload, Order order,
                                const Staged& staged, const Share& share) {
  using F = typename Staged::Format;
  const auto weight = round.args.weights ? weight_of<typename F::Wide>(order) : 1;
  Plain<F> result;
  MOEWAY_UNROLL
  for (u32 i = 0; i < kPerLane; ++i) result.set(i, weight * staged.get(i));
  result.store(round.row_of(payload, payload.output, order.row), share);
}

// Dequantises the rows and applies their weights, on their way out of the staging area.
template <class Staged>
MOEWAY_DEVICE void receive_numbers(const Round& round, const Tile& tile, const Payload& payload) {
  using F = typename Staged::Format;
  tile.for_each_ordered(payload, kStepBytes<F>, [&](u32 rank, u32 token, u32 num_orders, u32 step) {
    const Share share(round.window_bytes(payload) / sizeof(typename F::Bits), step);
    Staged staged;
    staged.load(arrived(round, payload, rank, token), share);
    for (u32 i = 0; i < num_orders; ++i) {
      store_scaled(round, payload, round.orders(rank, token)[i], staged, share);
    }
  });
}

// Calls `fill(row)` on a wave for each padding row of this tile. For that, the output's rows are
// shared evenly between the tiles. Only the rounds that have a call's first tokens write padding.
template <class Fill>
MOEWAY_DEVICE void for_each_padding(const Round& round, const Tile& tile, Fill fill) {
  const Routing& routing = round.args.routing;
  if (round.args.tokens.begin != 0) return;
  const u32 num_rows = (routing.capacity + round.args.num_tiles - 1) / round.args.num_tiles;
  const u32 begin = min<u64>(u64(tile.idx()) * num_rows, routing.capacity);
  for_each_wave(one_block(), min(num_rows, routing.capacity - begin), 1, [&](u32 i, u32) {
    if (routing.source[begin + i] < 0) fill(begin + i);
  });
}

MOEWAY_DEVICE void pad(const Round& round, const Payload& payload, u32 row) {
  const u64 num_bytes = round.window_bytes(payload);
  for (u32 piece_idx = 0; piece_idx < Piece::num_pieces(num_bytes); ++piece_idx) {
    Piece(num_bytes, piece_idx, payload.padding).store(round.row_of(payload, payload.output, row));
  }
}

// The dispatch of any number of arrays. With `kConverts`, floating-point arrays travel as
// `Staged<F, Small>` and may be weighted. All other arrays are only copied. Each format has a
// kernel of its own, to spare registers.
template <template <class, class> class Staged, class Small, bool kConverts = true>
struct Dispatch {
  static constexpr bool kSendsOnOrder = false;

  MOEWAY_DEVICE static Ordering ordering(const Round&) { return Ordering::EachRowWithItsWeights; }

  MOEWAY_DEVICE static void send(const Round& round, const Tile& tile) {
    for (u32 i = 0; i < round.args.num_payloads; ++i) {
      const Payload& payload = round.args.payloads[i];
      if (payload.wire == Wire::None) send_bytes(round, tile, payload);
      if constexpr (Staged<F32, Small>::kQuantised) {
        with_format(payload.real,
                    [&]<class F>(F) { send_quantised<Staged<F, Small>>(round, tile, payload); });
      }
    }
  }

  MOEWAY_DEVICE static void receive(const Round& round, const Tile& tile) {
    for (u32 i = 0; i < round.args.num_payloads; ++i) {
      const Payload& payload = round.args.payloads[i];
      if (payload.real == Real::Bytes) receive_bytes(round, tile, payload);
      if constexpr (kConverts) {
        with_format(payload.real,
                    [&]<class F>(F) { receive_numbers<Staged<F, Small>>(round, tile, payload); });
      }
      for_each_padding(round, tile, [&](u32 row) { pad(round, payload, row); });
    }
  }

  MOEWAY_DEVICE static void fail(const Round& round) {
    for (u32 i = 0; i < round.args.num_payloads; ++i) {
      const Payload& payload = round.args.payloads[i];
      const u64 num_bytes = round.args.routing.capacity * payload.row_bytes;
      poison(one_block(), payload.output, num_bytes, payload.poison);
    }
  }
};

// The dispatch of one weighted array that also takes the dot product of each token with its rows in
// `others`. In the backward pass of combine, those products are the gradient of the weights.
template <template <class, class> class Staged, class Small>
struct WithProducts : Dispatch<Staged, Small> {
  template <class F>
  MOEWAY_DEVICE static void multiply(const Round& round, const Tile& tile, const Payload& payload) {
    tile.for_each_ordered(payload, Tile::kWholeRow, [&](u32 rank, u32 token, u32 num_orders, u32) {
      for (u32 i = 0; i < num_orders; ++i) {
        const Order order = round.orders(rank, token)[i];
        const auto store = [&](const Staged<F, Small>& x, const Share& share) {
          store_scaled(round, payload, order, x, share);
        };
        const auto product =
            dot_product<F, Staged<F, Small>>(arrived(round, payload, rank, token),
                                             round.row_of(payload, round.args.others, order.row),
                                             payload.row_bytes / sizeof(typename F::Bits), store);
        store_product(round.args.products, order.row, product);
      }
    });
  }

  MOEWAY_DEVICE static void receive(const Round& round, const Tile& tile) {
    const Payload& payload = round.args.payloads[0];
    with_format(payload.real, [&]<class F>(F) { multiply<F>(round, tile, payload); });
    for_each_padding(round, tile, [&](u32 row) {
      pad(round, payload, row);
      if (payload.real == Real::F64) {
        store_product(round.args.products, row, 0.0);
      } else {
        store_product(round.args.products, row, 0.0f);
      }
    });
  }

  MOEWAY_DEVICE static void fail(const Round& round) {
    Dispatch<Staged, Small>::fail(round);
    poison(one_block(), round.args.products,
           u64(round.args.routing.capacity) * product_bytes(round.args.payloads[0].real));
  }
};

}  // namespace moeway::dispatch
