// Which stretch of which queue each bucket is asked to hold, as in rust/core/plan/buckets.rs. One
// block does all of it.
#pragma once

#include "faults.h"

namespace moeway::route {

// Adds up the counts of all ranks. Without a placement, it also puts each queue whole in a bucket
// of the rank that owns it. All other buckets start empty.
MOEWAY_DEVICE void measure_queues(const Router& router) {
  const RouteArgs& args = router.args;
  const Tables own = router.own();
  for_each_thread(one_block(), args.num_queues, [&](u32 queue) {
    u32 total = router.position(0, queue) = 0;
    for (u32 sender = 0; sender < router.team.num_ranks(); ++sender) {
      router.position(sender + 1, queue) = total += router.of(sender).counts()[queue];
    }
    if (args.totals) args.totals[queue] = total;
    if (!args.placement) own.buckets()[router.first_bucket(queue)] = {queue, 0, total, kNone};
  });
  for_each_thread(one_block(), router.num_buckets(), [&](u32 bucket) {
    const u32 local = bucket % args.buckets_per_rank;
    const u32 queue = bucket / args.buckets_per_rank * args.queues_per_rank + local;
    if (args.placement || local >= args.queues_per_rank || queue >= args.num_queues)
      own.buckets()[bucket] = {kNone, 0, 0, kNone};
  });
}

MOEWAY_DEVICE u32& placements_differ() {
  MOEWAY_SHARED u32 differ;
  return differ;
}

// Reports each entry of a rank's placement that is not the first rank's.
MOEWAY_DEVICE void compare_placements(const Router& router) {
  for_each_thread(one_block(), router.num_buckets(), [&](u32 bucket) {
    const i32 expected = router.of(0).placement()[bucket];
    for (u32 rank = 1; rank < router.team.num_ranks(); ++rank) {
      if (router.of(rank).placement()[bucket] == expected) continue;
      report(router, Cause::UnlikePlacement, u64(rank) << 32 | bucket);
      shared_max(&placements_differ(), 1);
    }
  });
}

// The replicas of an expert share its queue evenly, in order.
MOEWAY_DEVICE void share_between_replicas(const Router& router) {
  const Tables own = router.own();
  for_each_thread(one_block(), router.args.num_queues, [&](u32 queue) {
    const u32 head = own.heads()[queue];
    const u64 total = router.position(router.team.num_ranks(), queue);
    u32 num_replicas = 0;
    for (u32 bucket = head; bucket < router.num_buckets(); ++bucket) {
      num_replicas += u32(router.args.placement[bucket]) == queue;
    }
    for (u32 bucket = router.num_buckets(), nth = num_replicas, next = kNone; nth > 0;) {
      if (u32(router.args.placement[--bucket]) != queue) continue;
      const u32 end = total * nth / num_replicas, begin = total * --nth / num_replicas;
      own.buckets()[bucket] = {queue, begin, end, next};
      next = bucket;
    }
  });
}

// An amount and an index in one word, so that a maximum finds the largest amount, and among equal
// amounts the lowest index.
struct Bid {
  u64 word = 0;

  MOEWAY_DEVICE void raise(u32 amount, u32 idx) { word = max(word, u64(amount) << 32 | ~idx); }
  MOEWAY_DEVICE Bid highest_in_wave() const { return {wave_max(word)}; }
  MOEWAY_DEVICE u32 amount() const { return word >> 32; }
  MOEWAY_DEVICE u32 idx() const { return ~word; }
};

// Moves up to `num_wanted` blocks of rows from the lender's fullest buckets to the borrower's spare
// buckets. Returns how many it has moved.
MOEWAY_DEVICE u32 lend_blocks(const Router& router, u32 lender, u32 borrower, u32 num_wanted) {
  const RouteArgs& args = router.args;
  Bucket* const buckets = router.own().buckets();
  u32 num_given = 0;
  for (u32 spare = args.queues_per_rank; spare < args.buckets_per_rank && num_given < num_wanted;
       ++spare) {
    Bid bid;
    for (u32 local = lane_idx(); local < args.queues_per_rank; local += kLanes) {
      const u32 bucket = lender * args.buckets_per_rank + local;
      bid.raise(router.num_blocks(buckets[bucket]), bucket);
    }
    const Bid fullest = bid.highest_in_wave();
    const u32 num_blocks = min(fullest.amount(), num_wanted - num_given);
    if (num_blocks == 0) break;
    if (lane_idx() == 0) {
      const u32 to = borrower * args.buckets_per_rank + spare;
      const u32 cut = (fullest.amount() - num_blocks) * args.alignment;
      Bucket& from = buckets[fullest.idx()];
      buckets[to] = {from.queue, cut, from.end, from.next};
      from.end = cut;
      from.next = to;
    }
    wave_barrier();
    num_given += num_blocks;
  }
  return num_given;
}

// One wave moves load from the ranks that are over `lending_limit` to those that are under it.
// `lend` in rust/core/plan/buckets.rs explains the method. Each lane looks after every 64th rank.
MOEWAY_DEVICE void lend(const Router& router) {
  const RouteArgs& args = router.args;
  // A rank's excess is its load less the limit. It is negative if the rank has room.
  MOEWAY_SHARED i32 excess[kMaxPes];
  for (u32 rank = lane_idx(); rank < router.team.num_ranks(); rank += kLanes) {
    u32 load = 0;
    for (u32 local = 0; local < args.queues_per_rank; ++local) {
      load += router.num_blocks(router.own().buckets()[rank * args.buckets_per_rank + local]);
    }
    excess[rank] = load - args.lending_limit;
  }

  // The rank with the most room borrows from the one with the most excess, and never borrows again.
  for (;;) {
    Bid over, under;
    u64 sum = 0;
    for (u32 rank = lane_idx(); rank < router.team.num_ranks(); rank += kLanes) {
      over.raise(max(excess[rank], 0), rank);
      under.raise(max(-excess[rank], 0), rank);
      sum += excess[rank];
    }
    const Bid lender = over.highest_in_wave(), borrower = under.highest_in_wave();
    if (lender.amount() == 0 || borrower.amount() == 0) return;
    // The excess of all ranks, less the room of those other than the borrower.
    const i64 needed = wave_sum(sum) + borrower.amount();
    const u32 num_wanted = min<i64>(borrower.amount(), max<i64>(lender.amount(), needed));
    const u32 num_given = lend_blocks(router, lender.idx(), borrower.idx(), num_wanted);
    if (lane_idx() == lender.idx() % kLanes) excess[lender.idx()] -= num_given;
    if (lane_idx() == borrower.idx() % kLanes) excess[borrower.idx()] = 0;
  }
}

// Returns false if the ranks' placements differ, and then no bucket has a queue.
MOEWAY_DEVICE bool choose_buckets(const Router& router) {
  const RouteArgs& args = router.args;
  if (thread_idx() == 0) placements_differ() = 0;
  measure_queues(router);
  block_barrier();
  if (args.placement) {
    compare_placements(router);
    block_barrier();
    if (placements_differ()) return false;
    share_between_replicas(router);
  } else if (args.buckets_per_rank > args.queues_per_rank && thread_idx() < kLanes) {
    lend(router);
  }
  block_barrier();
  return true;
}

}  // namespace moeway::route
