// Gives each of this rank's slots its row, and tells the rank that holds it.
#pragma once

#include "tables.h"

namespace moeway::route {

constexpr Slot kNowhere = {-1, -1};

MOEWAY_DEVICE void give_row(const Router& router, u32 slot, Slot to) {
  const Routing& routing = router.args.routing;
  routing.slots[slot] = to;
  if (to.rank < 0) return;
  // Slots that share a row store the same value.
  store_flag(&router.of(to.rank).sources()[to.row],
             i32(router.team.rank() * routing.max_tokens + slot / routing.top_k));
}

MOEWAY_DEVICE bool is_contested(const Router& router, const Share& share) {
  return router.args.priority && share.num_kept > 0 && share.num_kept < share.end - share.begin;
}

// A thread for each slot. It leaves the shares that are contested.
MOEWAY_DEVICE void assign_in_order(const Router& router) {
  const Tables own = router.own();
  for_each_thread(router.num_slots(), [&](u32 slot) {
    const u32 queue = router.queue_of(slot), token = slot / router.args.routing.top_k;
    Slot to = kNowhere;
    if (queue != kNone) {
      const u64 at = router.word_of(token, queue);
      const u32 nth =
          own.earlier()[at] + __builtin_popcountll(own.marks()[at] & bits_below(token % 64));
      for (u32 bucket = router.first_bucket(queue); bucket != kNone;
           bucket = own.buckets()[bucket].next) {
        const Share share = own.shares()[bucket];
        if (nth < share.begin || nth >= share.end) continue;
        if (is_contested(router, share)) return;
        if (nth - share.begin < share.num_kept)
          to = {i32(bucket / router.args.buckets_per_rank),
                i32(share.first_row + nth - share.begin)};
        break;
      }
    }
    give_row(router, slot, to);
  });
}

// Calls `visit(slot)` for each slot of a token that asks for `queue`.
template <class Visit>
MOEWAY_DEVICE void for_each_slot(const Router& router, u32 token, u32 queue, Visit visit) {
  const u32 top_k = router.args.routing.top_k;
  for (u32 slot = token * top_k; slot < (token + 1) * top_k; ++slot) {
    if (router.queue_of(slot) == queue) visit(slot);
  }
}

// One wave lists the entries of a share in order, each with the highest priority of its slots.
MOEWAY_DEVICE const Candidate* list_candidates(const Router& router, u32 queue,
                                               const Share& share) {
  const Tables own = router.own();
  const u32 taken = lane_idx() == 0 ? atomic_add(own.num_candidates(), share.end - share.begin) : 0;
  Candidate* const list = own.candidates() + from_lane(taken, 0);
  for (u32 word = lane_idx(); word < router.num_words(); word += kLanes) {
    const u64 at = router.word_of(word * 64, queue);
    u64 bits = own.marks()[at];
    for (u32 nth = own.earlier()[at]; bits != 0 && nth < share.end; ++nth) {
      Candidate candidate = {word * 64 + take_lane(bits), 0};
      if (nth < share.begin) continue;
      for_each_slot(router, candidate.token, queue, [&](u32 slot) {
        candidate.priority = max(candidate.priority, u32(router.args.priority[slot]) ^ 1u << 31);
      });
      list[nth - share.begin] = candidate;
    }
  }
  wave_barrier();
  return list;
}

// A wave for each contested share. It finds the lowest priority that gets a row, bit by bit.
MOEWAY_DEVICE void assign_by_priority(const Router& router) {
  for_each_wave(router.num_buckets(), 1, [&](u32 bucket, u32) {
    const Share share = router.own().shares()[bucket];
    if (!is_contested(router, share)) return;
    const u32 queue = router.own().buckets()[bucket].queue, size = share.end - share.begin;
    const Candidate* list = list_candidates(router, queue, share);
    u32 lowest = 0, num_above = 0;
    for (u32 bit = 1u << 31; bit != 0; bit /= 2) {
      u32 count = 0;
      for (u32 i = lane_idx(); i < size; i += kLanes) count += list[i].priority >= (lowest | bit);
      count = wave_sum(count);
      // The last bit that fails counts all that are above the result.
      count >= share.num_kept ? lowest |= bit : num_above = count;
    }

    for (u32 first = 0, row = share.first_row, ties = share.num_kept - num_above; first < size;
         first += kLanes) {
      const bool exists = first + lane_idx() < size;
      const Candidate candidate = exists ? list[first + lane_idx()] : Candidate{};
      const bool is_tied = exists && candidate.priority == lowest;
      const u64 tied = ballot(is_tied);
      const bool stays = candidate.priority > lowest || (is_tied && num_lanes_before(tied) < ties);
      const u64 staying = ballot(stays);
      const Slot to = {i32(bucket / router.args.buckets_per_rank),
                       i32(row + num_lanes_before(staying))};
      if (exists) {
        for_each_slot(router, candidate.token, queue,
                      [&](u32 slot) { give_row(router, slot, stays ? to : kNowhere); });
      }
      row += __builtin_popcountll(staying);
      ties = saturating_sub(ties, __builtin_popcountll(tied));
    }
  });
}

}  // namespace moeway::route
