// Gives each of this rank's slots its row, and each of its rows its token. A sender and a receiver
// work out the same rows from the sender's tables, so neither has to tell the other.
#pragma once

#include "tables.h"

namespace moeway::route {

constexpr Slot kNowhere = {-1, -1};

// A share is *contested* if only some of its entries get a row, and priorities decide which.
MOEWAY_DEVICE bool is_contested(const Router& router, const Share& share) {
  return router.args.priority && share.num_kept > 0 && share.num_kept < share.end - share.begin;
}

// Writes `slots`, with a thread for each slot. It leaves contested shares to `assign_by_priority`.
MOEWAY_DEVICE void assign_in_order(const Router& router) {
  const Tables own = router.own();
  for_each_thread(router.num_slots(), [&](u32 slot) {
    const u32 queue = router.queue_of(slot), token = slot / router.args.routing.top_k;
    Slot to = kNowhere;
    if (queue != kNone) {
      const u64 word_idx = router.word_of(token, queue);
      const u32 nth = own.earlier()[word_idx] +
                      __builtin_popcountll(own.marks()[word_idx] & bits_below(token % 64));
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
    router.args.routing.slots[slot] = to;
  });
}

MOEWAY_DEVICE u32 queue_of_local(const Router& router, u32 local) {
  return router.own().buckets()[router.team.rank() * router.args.buckets_per_rank + local].queue;
}

// The receiver's side of `assign_in_order`, which writes `source`. It has a thread for each word of
// marks of each share that arrives.
MOEWAY_DEVICE void find_sources(const Router& router) {
  const RouteArgs& args = router.args;
  for_each_thread(u64(router.num_words()) * router.num_buckets(), [&](u64 i) {
    const u32 arrival = i % router.num_buckets(), first_token = i / router.num_buckets() * 64;
    const Share share = router.own().arrivals()[arrival];
    if (share.num_kept == 0 || is_contested(router, share)) return;
    const u32 sender = arrival / args.buckets_per_rank;
    const u64 word_idx =
        router.word_of(first_token, queue_of_local(router, arrival % args.buckets_per_rank));
    u64 bits = router.of(sender).marks()[word_idx];
    for (u32 nth = router.of(sender).earlier()[word_idx] - share.begin; bits != 0; ++nth) {
      const u32 source = sender * args.routing.max_tokens + first_token + take_lane(bits);
      if (nth < share.num_kept) args.routing.source[share.first_row + nth] = source;
    }
  });
}

// Calls `visit(slot)` for each slot of a sender's token that asks for `queue`.
template <class Visit>
MOEWAY_DEVICE void for_each_slot(const Router& router, u32 sender, u32 token, u32 queue,
                                 Visit visit) {
  const u32 top_k = router.args.routing.top_k;
  for (u32 slot = token * top_k; slot < (token + 1) * top_k; ++slot) {
    if (router.of(sender).wishes()[slot].queue == queue) visit(slot);
  }
}

// One wave lists the entries of a share in order, each with the highest priority of its slots.
MOEWAY_DEVICE const Candidate* list_candidates(const Router& router, u32 sender, u32 queue,
                                               const Share& share) {
  const Tables own = router.own(), theirs = router.of(sender);
  const u32 taken = lane_idx() == 0 ? atomic_add(own.num_candidates(), share.end - share.begin) : 0;
  Candidate* const list = own.candidates() + from_lane(taken, 0);
  for (u32 word = lane_idx(); word < router.num_words(); word += kLanes) {
    const u64 word_idx = router.word_of(word * 64, queue);
    u64 bits = theirs.marks()[word_idx];
    for (u32 nth = theirs.earlier()[word_idx]; bits != 0 && nth < share.end; ++nth) {
      Candidate candidate = {word * 64 + take_lane(bits), 0};
      if (nth < share.begin) continue;
      for_each_slot(router, sender, candidate.token, queue, [&](u32 slot) {
        candidate.priority = max(candidate.priority, theirs.wishes()[slot].priority);
      });
      list[nth - share.begin] = candidate;
    }
  }
  wave_barrier();
  return list;
}

// Gives the rows of a contested share to the entries with the highest priorities, and among equal
// ones to the earliest. It has a wave for each such share that this rank sends or receives.
MOEWAY_DEVICE void assign_by_priority(const Router& router) {
  for_each_wave(router.num_buckets(), 2, [&](u32 share_idx, u32 receives) {
    const Share share = (receives ? router.own().arrivals() : router.own().shares())[share_idx];
    if (!is_contested(router, share)) return;
    const u32 other = share_idx / router.args.buckets_per_rank;
    const u32 num_entries = share.end - share.begin;
    const u32 sender = receives ? other : router.team.rank();
    const u32 queue = receives ? queue_of_local(router, share_idx % router.args.buckets_per_rank)
                               : router.own().buckets()[share_idx].queue;

    // 1. List the entries.
    const Candidate* list = list_candidates(router, sender, queue, share);

    // 2. Find the lowest priority that gets a row, one bit at a time.
    u32 lowest = 0, num_above = 0;
    for (u32 bit = 1u << 31; bit != 0; bit /= 2) {
      u32 num_reaching = 0;
      for (u32 i = lane_idx(); i < num_entries; i += kLanes) {
        num_reaching += list[i].priority >= (lowest | bit);
      }
      num_reaching = wave_sum(num_reaching);
      // At the last bit that stays clear, this counts the entries that are above `lowest`.
      if (num_reaching >= share.num_kept) {
        lowest |= bit;
      } else {
        num_above = num_reaching;
      }
    }

    // 3. Hand out the rows in the order of the entries, 64 at a time.
    for (u32 first = 0, row = share.first_row, num_ties_left = share.num_kept - num_above;
         first < num_entries; first += kLanes) {
      const bool exists = first + lane_idx() < num_entries;
      const Candidate candidate = exists ? list[first + lane_idx()] : Candidate{};
      const bool is_tied = exists && candidate.priority == lowest;
      const u64 tied = ballot(is_tied);
      const bool stays =
          candidate.priority > lowest || (is_tied && num_lanes_before(tied) < num_ties_left);
      const u64 staying = ballot(stays);
      const Slot to = {i32(other), i32(row + num_lanes_before(staying))};
      const Routing& routing = router.args.routing;
      if (receives && stays) routing.source[to.row] = sender * routing.max_tokens + candidate.token;
      if (!receives && exists) {
        for_each_slot(router, sender, candidate.token, queue,
                      [&](u32 slot) { routing.slots[slot] = stays ? to : kNowhere; });
      }
      row += __builtin_popcountll(staying);
      num_ties_left = saturating_sub(num_ties_left, __builtin_popcountll(tied));
    }
  });
}

}  // namespace moeway::route
