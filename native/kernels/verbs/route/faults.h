// What can be wrong with a route's operands. Any thread may report a cause as a code, and the last
// block turns the largest code into a fault.
#pragma once

#include "tables.h"

namespace moeway::route {

// Priorities come as int32, and this one stands for NaN.
constexpr i32 kNanPriority = -__INT_MAX__ - 1;

// In rising order of precedence.
enum class Cause : u32 { UnlikePlacement = 1, BadPriority, BadId, BadPlacement };

constexpr u32 kIndexBits = 56;

// The code is largest for the gravest cause, and within a cause for the lowest index.
MOEWAY_DEVICE void report(const Router& router, Cause cause, u64 entry_idx) {
  router.team.report(((u64(cause) + 1) << kIndexBits) - 1 - entry_idx);
}

// The fault that was reported, if any. Only the last block of a step may ask.
MOEWAY_DEVICE Fault reported_fault(const Router& router) {
  const RouteArgs& args = router.args;
  const u64 code = router.team.reported();
  if (code == 0) return {};
  const Cause cause = Cause(code >> kIndexBits);
  const u32 entry_idx = ~code;
  const bool is_slot = cause == Cause::BadId || cause == Cause::BadPriority;
  const u32 width = is_slot ? args.routing.top_k : args.buckets_per_rank;
  Fault fault = router.team.own_fault(FaultKind::BadPriority, 0, args.num_experts,
                                      u64(entry_idx / width) << 32 | entry_idx % width);
  if (cause == Cause::BadId) {
    fault.value = router.id_of(entry_idx);
    fault.kind = fault.value < args.num_experts ? FaultKind::Unplaced : FaultKind::BadId;
  } else if (cause == Cause::BadPlacement) {
    fault.kind = FaultKind::BadPlacement;
    fault.value = args.placement[entry_idx];
  } else if (cause == Cause::UnlikePlacement) {
    fault.kind = FaultKind::UnlikePlacement;
    fault.rank = u8(~code >> 32);
    fault.value = router.of(fault.rank).placement()[entry_idx];
    fault.expected = router.of(0).placement()[entry_idx];
  }
  return fault;
}

// The same once the buffers are laid out, when an overflow can be seen too. Every rank of a group
// finds the same fault, except with `on_error="flag"`.
MOEWAY_DEVICE Fault final_fault(const Router& router) {
  const RouteArgs& args = router.args;
  if (router.team.reported()) return reported_fault(router);
  for (u32 rank = 0; args.on_overflow == Overflow::Error && rank < router.team.num_ranks();
       ++rank) {
    const u32 demand = router.own().demands()[rank];
    if (demand <= args.routing.capacity) continue;
    Fault fault = router.team.own_fault(FaultKind::Overflow, demand, args.routing.capacity, 0);
    fault.rank = rank;
    return fault;
  }
  return {};
}

}  // namespace moeway::route
