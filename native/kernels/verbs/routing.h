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

// The token that a row belongs to.
struct Origin {
  bool is_token;  // False for padding.
  u32 rank;
  u32 token;
};

MOEWAY_DEVICE Origin origin_of(const Team& team, const Routing& routing, u32 row) {
  const i32 source = routing.source[row];
  if (source < 0 || routing.max_tokens == 0) return {};
  const u32 rank = u32(source) / routing.max_tokens, token = u32(source) % routing.max_tokens;
  return {rank < team.num_ranks() && (rank != team.rank() || token < routing.num_tokens), rank,
          token};
}

// The report of a bad index. Any other is the number of rows that a row in use needs.
constexpr u64 kForged = ~0ull;

// Reports any index that `route` cannot have written, and any row in use past the `num_rows` that
// the caller has. The copies pass over both.
MOEWAY_DEVICE void check_routing(const Team& team, const Routing& routing, u32 num_rows) {
  for_each_thread(u64(routing.num_tokens) * routing.top_k, [&](u64 i) {
    const Slot slot = routing.slots[i];
    if (slot.rank >= 0 && !is_kept(team, routing, slot)) team.report(kForged);
  });
  for_each_thread(routing.capacity, [&](u64 row) {
    if (routing.source[row] >= 0 && !origin_of(team, routing, row).is_token) team.report(kForged);
    if (routing.source[row] >= 0 && row >= num_rows) team.report(row + 1);
  });
}

// What `check_routing` found, for the last block to post.
MOEWAY_DEVICE Fault routing_fault(const Team& team) {
  const u64 found = team.reported();
  const FaultKind kind = found == kForged ? FaultKind::BadRouting : FaultKind::TooFewRows;
  return found ? team.own_fault(kind, found, 0, 0) : Fault{};
}

}  // namespace moeway
