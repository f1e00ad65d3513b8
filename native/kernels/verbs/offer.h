// Where a token finds the rows that the experts have offered; see offer.hip.
#pragma once

#include "../common/blockwise.h"
#include "routing.h"

namespace moeway {

MOEWAY_DEVICE u64 window_width(const FetchArgs& args) {
  return args.columns.end - args.columns.begin;
}

MOEWAY_DEVICE u64 row_width(const FetchArgs& args) {
  return args.payload.row_bytes >> __builtin_ctz(value_bytes(args.payload.real));
}

// This lane's share of a step of the round's columns.
MOEWAY_DEVICE Share window_share(const FetchArgs& args, u32 step) {
  const u32 block_len = ceil_div(row_width(args), kRowBlocks);
  return Share(per_lane(window_width(args)), step).within(args.columns.begin, per_lane(block_len));
}

// The round's columns of a row of an array.
template <class Byte>
MOEWAY_DEVICE Byte* columns_of(const FetchArgs& args, Byte* array, u32 row) {
  return array + row * args.payload.row_bytes + args.columns.begin * value_bytes(args.payload.real);
}

MOEWAY_DEVICE u8* staged_row(const FetchArgs& args, const Team& team, u32 rank, u32 row) {
  return team.staging(rank) +
         (row - per_lane(args.rows.begin)) * per_lane(args.payload.staged_row_bytes);
}

// A row that stays on its rank unchanged is read where it lies.
MOEWAY_DEVICE bool is_staged(const FetchArgs& args, const Team& team, u32 other_rank) {
  return other_rank != team.rank() || args.payload.wire != Wire::None;
}

MOEWAY_DEVICE const u8* offered_row(const FetchArgs& args, const Team& team, Slot slot) {
  if (is_staged(args, team, slot.rank)) return staged_row(args, team, slot.rank, slot.row);
  return columns_of(args, args.payload.input, slot.row);
}

// Calls `stage(from, to, piece)` for every piece of every row that has to be staged.
template <class Stage>
MOEWAY_DEVICE void for_each_offer(const FetchArgs& args, const Team& team, u32 num_pieces,
                                  Stage stage) {
  for_each_wave(args.rows.end - args.rows.begin, num_pieces, [&](u32 i, u32 piece) {
    const u32 row = args.rows.begin + i;
    const Origin origin = origin_of(team, args.routing, row);
    if (!origin.is_token || row >= args.payload.num_rows || !is_staged(args, team, origin.rank))
      return;
    stage(columns_of(args, args.payload.input, row), staged_row(args, team, team.rank(), row),
          piece);
  });
}

// A kernel that offers rows, with `stage(team)` to copy them.
template <class Stage>
MOEWAY_DEVICE void offer_rows(const FetchArgs& args, Stage stage) {
  const Team team(args.call);
  if (team.absent()) return;
  check_routing(team, args.routing, args.payload.num_rows);
  stage(team);
  if (team.is_last_block()) team.post(kOpen, routing_fault(team));
}

// Ends a kernel that has fetched rows. It lasts until every peer has fetched this rank's too.
MOEWAY_DEVICE void finish_fetching(const Team& team) {
  if (!team.is_last_block()) return;
  team.post(kClose, routing_fault(team));
  team.await(kClose);
  team.conclude();
}

}  // namespace moeway
