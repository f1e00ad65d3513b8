// Lays out every rank's buffer, and finds the shares that this rank sends and receives, as in
// rust/core/plan/agreement.rs.
#pragma once

#include "tables.h"

namespace moeway::route {

// Cuts every size that is over `level` down to it. The first `extra` of those keep one more.
struct Cut {
  u32 level = kNone;
  u32 extra = 0;

  // The highest cut after which the sizes fit `budget`, which they must exceed. `sum_under(level)`
  // gives the sum of the sizes when each is limited to that level.
  template <class SumUnder>
  MOEWAY_DEVICE static Cut to_fit(u32 budget, SumUnder sum_under) {
    Cut cut = {0, budget};
    for (u32 bit = 1u << (31 - __builtin_clz(budget | 1)); bit != 0; bit /= 2) {
      const u64 sum = sum_under(cut.level | bit);
      if (sum <= budget) cut = {cut.level | bit, u32(budget - sum)};
    }
    return cut;
  }

  MOEWAY_DEVICE u32 apply(u32 size, u32 num_cut_before) const {
    return size > level ? level + (num_cut_before < extra) : size;
  }
};

// Whether an overflow is cut evenly, from the largest down. Otherwise the last rows are dropped.
MOEWAY_DEVICE bool trims(const RouteArgs& args) {
  return args.on_overflow == Overflow::Trim ||
         (args.on_overflow == Overflow::Error && args.flags_faults);
}

// A rank has `num_entries` that start at `position` of a queue. Returns how many lie before
// `bound`.
MOEWAY_DEVICE u32 num_before(u32 bound, u32 position, u32 num_entries) {
  return min<u32>(saturating_sub(bound, position), num_entries);
}

// Calls `visit(sender, entries)` with the number of each rank's entries in a bucket's stretch.
template <class Visit>
MOEWAY_DEVICE void for_each_sender(const Router& router, const Bucket& bucket, Visit visit) {
  for (u32 sender = 0, position = 0; sender < router.team.num_ranks(); ++sender) {
    const u32 num_entries = router.position(sender + 1, bucket.queue) - position;
    visit(sender, num_before(bucket.end, position, num_entries) -
                      num_before(bucket.begin, position, num_entries));
    position += num_entries;
  }
}

// What `rank` sends to a bucket that has been given `num_rows` rows, starting at `first_row`.
MOEWAY_DEVICE Share share_of(const Router& router, const Bucket& bucket, u32 rank, u32 first_row,
                             u32 num_rows) {
  if (bucket.queue == kNone) return {};
  // Unless the bucket is trimmed, its rows go to the first entries of its stretch.
  const u32 position = router.position(rank, bucket.queue);
  const u32 num_entries = router.position(rank + 1, bucket.queue) - position;
  const u32 offset = min<u32>(saturating_sub(position, bucket.begin), num_rows);
  Share share = {num_before(bucket.begin, position, num_entries),
                 num_before(bucket.end, position, num_entries), 0, first_row + offset};
  share.num_kept = min(share.end - share.begin, num_rows - offset);
  if (!trims(router.args) || num_rows == bucket.end - bucket.begin || share.begin == share.end)
    return share;

  // A trimmed bucket cuts the shares of all its senders to one level.
  const Cut cut = Cut::to_fit(num_rows, [&](u32 level) {
    u32 sum = 0;
    for_each_sender(router, bucket, [&](u32, u32 entries) { sum += min(entries, level); });
    return sum;
  });
  u32 num_cut = 0;
  share.first_row = first_row;
  for_each_sender(router, bucket, [&](u32 sender, u32 entries) {
    const u32 num_kept = cut.apply(entries, num_cut);
    num_cut += entries > cut.level;
    if (sender < rank) share.first_row += num_kept;
    if (sender == rank) share.num_kept = num_kept;
  });
  return share;
}

// One wave lays out the buffer of `rank`, with a lane for each of 64 buckets at a time.
MOEWAY_DEVICE void lay_out(const Router& router, u32 rank) {
  const RouteArgs& args = router.args;
  const Tables own = router.own();
  const u32 first_bucket = rank * args.buckets_per_rank;
  const u32 budget = args.routing.capacity / args.alignment;

  // 1. Find the demand, and the cut that makes it fit. Both are in blocks of `alignment` rows.
  const auto sum_under = [&](u32 level) {
    u32 sum = 0;
    for (u32 local = lane_idx(); local < args.buckets_per_rank; local += kLanes) {
      sum += min(router.num_blocks(own.buckets()[first_bucket + local]), level);
    }
    return wave_sum(sum);
  };
  const u64 demand = sum_under(kNone);
  const Cut cut = trims(args) && demand > budget ? Cut::to_fit(budget, sum_under) : Cut{};

  // 2. Put the buckets one after another, and find what this rank sends to each.
  for (u32 first = 0, num_used = 0, num_cut = 0; first < args.buckets_per_rank; first += kLanes) {
    const u32 local = first + lane_idx(), bucket_idx = first_bucket + local;
    const bool exists = local < args.buckets_per_rank;
    const Bucket bucket = exists ? own.buckets()[bucket_idx] : Bucket{};
    const u64 are_cut = ballot(router.num_blocks(bucket) > cut.level);
    const u32 num_blocks =
        cut.apply(router.num_blocks(bucket), num_cut + num_lanes_before(are_cut));
    const u32 end_block = num_used + running_sum(num_blocks);
    num_used = from_lane(end_block, kLanes - 1);
    num_cut += __builtin_popcountll(are_cut);
    if (!exists) continue;

    const u32 start = min(end_block - num_blocks, budget) * args.alignment;
    const u32 size = min(end_block, budget) * args.alignment - start;
    const u32 num_rows = min(bucket.end - bucket.begin, size);
    own.shares()[bucket_idx] = share_of(router, bucket, router.team.rank(), start, num_rows);
    if (args.layout) args.layout[bucket_idx] = bucket.queue;
    if (rank != router.team.rank()) continue;
    own.starts()[local] = start;
    own.ends()[local] = start + num_rows;
    args.group_sizes[local] = size;
  }

  // 3. Write the totals, in rows.
  if (lane_idx() != 0) return;
  own.demands()[rank] = min<u64>(demand * args.alignment, __INT_MAX__);
  if (rank != router.team.rank()) return;
  *args.demand = own.demands()[rank];
  *args.num_rows = min<u64>(demand, budget) * args.alignment;
}

// One block lays out the buffers of all ranks, and then finds what each rank sends to this one.
MOEWAY_DEVICE void lay_out_all(const Router& router) {
  const Tables own = router.own();
  const u32 num_local = router.args.buckets_per_rank;
  for_each_wave(one_block(), router.team.num_ranks(), 1,
                [&](u32 rank, u32) { lay_out(router, rank); });
  block_barrier();
  for_each_thread(one_block(), router.num_buckets(), [&](u32 i) {
    const u32 local = i % num_local, start = own.starts()[local];
    const Bucket bucket = own.buckets()[router.team.rank() * num_local + local];
    own.arrivals()[i] = share_of(router, bucket, i / num_local, start, own.ends()[local] - start);
  });
}

}  // namespace moeway::route
