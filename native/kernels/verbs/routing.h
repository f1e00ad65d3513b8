// Reading a `Routing`. Its arrays pass through the user's hands, so no index in them is trusted.
#pragma once

#include "../common/team.h"

namespace moeway {

MOEWAY_DEVICE bool operator==(Slot a, Slot b) { return a.rank == b.rank && a.row == b.row; }

MOEWAY_DEVICE bool is_kept(const Team& team, const Routing& routing, Slot slot) {
  return u32(slot.rank) < team.num_ranks() && u32(slot.row) < routing.capacity;
}

// Whether no earlier slot of the token shares the row of slot `k`.
MOEWAY_DEVICE bool is_first_of_its_row(const Slot* token_slots, u32 k) {
  bool first = true;
  for (u32 earlier = 0; earlier < k; ++earlier) first &= !(token_slots[earlier] == token_slots[k]);
  return first;
}

// Whether no earlier slot of the token is on the rank of slot `k`.
MOEWAY_DEVICE bool is_first_of_its_rank(const Slot* token_slots, u32 k) {
  bool first = true;
  for (u32 earlier = 0; earlier < k; ++earlier) {
    first &= token_slots[earlier].rank != token_slots[k].rank;
  }
  return first;
}

// Whether an entry of `source` that is not padding names a token.
MOEWAY_DEVICE bool is_token(const Team& team, const Routing& routing, u32 source) {
  if (routing.max_tokens == 0) return false;
  const u32 rank = source / routing.max_tokens, token = source % routing.max_tokens;
  return rank < team.num_ranks() && (rank != team.rank() || token < routing.num_tokens);
}

// When a routing has come to the wrong rank, Python's `verify` writes this as the rank of its
// slots. Their row is then the bitwise complement of the rank that made the routing.
constexpr i32 kForeignRank = -3;

// The codes that `check_routing` reports. `kForged` is an index that `route` cannot have written.
// `kForeign` is another rank's routing, and has that rank in its low half. A code below both says
// that the input has too few rows, and is the number that it needs.
constexpr u64 kForged = 1ull << 32, kForeign = 2ull << 32;

// Reports any index that `route` cannot have written, and any row in use past the `num_rows` that
// the caller has. The copies stay within their arrays in both cases.
MOEWAY_DEVICE void check_routing(Crew crew, const Team& team, const Routing& routing,
                                 u32 num_rows) {
  for_each_thread(crew, u64(routing.num_tokens) * routing.top_k, [&](u64 i) {
    const Slot slot = routing.slots[i];
    if (slot.rank >= 0 && !is_kept(team, routing, slot)) team.report(kForged);
    if (i == 0 && slot.rank == kForeignRank) team.report(kForeign | u32(~slot.row));
  });
  for_each_thread(crew, routing.capacity, [&](u64 row) {
    const i32 source = routing.source[row];
    if (source >= 0 && !is_token(team, routing, source)) team.report(kForged);
    if (source >= 0 && row >= num_rows) team.report(row + 1);
  });
}

// The fault that `check_routing` has reported, if any. The block that ends the last task of the
// check calls it.
MOEWAY_DEVICE Fault routing_fault(const Team& team) {
  const u64 found = team.reported();
  const FaultKind kind = found >= kForeign  ? FaultKind::ForeignRouting
                         : found == kForged ? FaultKind::BadRouting
                                            : FaultKind::TooFewRows;
  return found ? team.own_fault(kind, u32(found), 0, 0) : Fault{};
}

}  // namespace moeway
