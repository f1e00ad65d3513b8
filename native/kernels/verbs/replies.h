// The sending half that combine and the weight gradient share. An expert's rank *replies* to each
// order by pushing the row to the staging area of the token's rank, which has a place for every
// slot. Padding rows are not read.
#pragma once

#include "tiles.h"

namespace moeway {

// What those verbs have in common. They have one payload.
struct Replies {
  static constexpr bool kSendsOnOrder = true;

  MOEWAY_DEVICE static const Payload& payload(const Round& round) { return round.args.payloads[0]; }

  // This rank's row for an order. In moeway.mori the input may have fewer rows than the capacity,
  // so the index is clamped, and `check_routing` reports the fault.
  MOEWAY_DEVICE static const u8* ordered_row(const Round& round, u32 row) {
    return round.row_of(payload(round), payload(round).input,
                        min(row, payload(round).num_rows - 1));
  }

  // The place in the staging area of `rank` for slot `k` of one of that rank's tokens.
  MOEWAY_DEVICE static u8* place(const Round& round, u32 rank, u32 token, u32 k) {
    return round.staged(payload(round), rank,
                        round.token_idx(0, token) * round.args.routing.top_k + k);
  }

  // Where the row of a kept slot of this rank's is, once it has arrived.
  MOEWAY_DEVICE static const u8* arrived(const Round& round, u32 token, u32 k) {
    const Slot slot = round.slots_of(token)[k];
    if (!round.is_staged(payload(round), slot.rank)) return ordered_row(round, slot.row);
    return place(round, round.team.rank(), token, k);
  }

  // Calls `reply(from, to, unit)` on a wave for each unit of each row that has to be staged.
  template <class Reply>
  MOEWAY_DEVICE static void for_each_reply(const Round& round, const Tile& tile, u64 unit_bytes,
                                           Reply reply) {
    tile.for_each_ordered(
        payload(round), unit_bytes, [&](u32 rank, u32 token, u32 num_orders, u32 unit) {
          for (u32 i = 0; i < num_orders && round.is_staged(payload(round), rank); ++i) {
            const Order order = round.orders(rank, token)[i];
            reply(ordered_row(round, order.row), place(round, rank, token, order.k), unit);
          }
        });
  }

  MOEWAY_DEVICE static void send(const Round& round, const Tile& tile) {
    for_each_reply(round, tile, Piece::kBytes, [&](const u8* from, u8* to, u32 piece_idx) {
      Piece piece(round.window_bytes(payload(round)), piece_idx);
      piece.load(from);
      piece.store(to);
    });
  }
};

}  // namespace moeway
