// route: agrees on the row of every (token, k).
//
// A bucket is an expert, or a rank in the rank layout. Each bucket has one bit for each token, so a
// repeated id counts once, and a token's place in its bucket is the number of bits before its own.
// A small call runs all six steps in one block; a large one launches a grid for each step.

#include "../common/team.h"

namespace moeway::route {

enum Step : u32 { kClear, kMark, kCount, kPlace, kAssign, kFinish };

constexpr u32 kNoBucket = ~0u;

// The tables in one rank's staging area.
struct Tables {
  u32* counts;   // [buckets] this rank's tokens in each bucket; peers read it
  i32* sources;  // [capacity] peers write it
  u64* marks;    // [words, buckets] the bits of 64 tokens
  u32* earlier;  // [words, buckets] the bits in the bucket's earlier words
  u32* bases;    // [buckets] the row of this rank's first token
  u32* starts;   // [buckets_per_rank] the first row of each local bucket
  u32* ends;     // [buckets_per_rank] where its padding starts

  MOEWAY_DEVICE Tables(const RouteArgs& args, u8* staging)
      : counts(reinterpret_cast<u32*>(staging + args.counts)),
        sources(reinterpret_cast<i32*>(staging + args.sources)),
        marks(reinterpret_cast<u64*>(staging + args.marks)),
        earlier(reinterpret_cast<u32*>(staging + args.earlier)),
        bases(reinterpret_cast<u32*>(staging + args.bases)),
        starts(reinterpret_cast<u32*>(staging + args.starts)),
        ends(reinterpret_cast<u32*>(staging + args.ends)) {}
};

class Router {
 public:
  MOEWAY_DEVICE Router(const RouteArgs& args, const Team& team)
      : args_(args), routing_(args.routing), team_(team), own_(args, team.staging(team.rank())) {}

  MOEWAY_DEVICE void clear() const {
    for_each_thread(u64(num_words()) * num_buckets(), [&](u64 i) { own_.marks[i] = 0; });
  }

  MOEWAY_DEVICE void mark() const {
    for_each_thread(num_slots(), [&](u32 slot) {
      const u32 bucket = bucket_of(slot), token = slot / routing_.top_k;
      if (bucket != kNoBucket) {
        atomic_or(&own_.marks[word_of(token, bucket)], 1ull << token % 64);
      } else if (is_expert(id_of(slot))) {
        team_.report(~u64(slot));  // The first bad slot makes the largest code.
      }
    });
  }

  MOEWAY_DEVICE void count() const {
    for_each_thread(num_buckets(), [&](u32 bucket) {
      u32 total = 0;
      for (u32 word = 0; word < num_words(); ++word) {
        const u64 at = u64(word) * num_buckets() + bucket;
        own_.earlier[at] = total;
        total += __builtin_popcountll(own_.marks[at]);
      }
      own_.counts[bucket] = total;
    });
  }

  // Lays out every rank's buffer from everybody's counts, a wave for each rank.
  MOEWAY_DEVICE void place() const {
    for_each_wave(team_.num_ranks(), 1, [&](u32 rank, u32) {
      u64 demand = 0;
      for (u32 first = 0; first < args_.buckets_per_rank; first += kLanes) {
        demand = place_buckets(rank, first + lane_idx(), demand);
      }
      if (rank == team_.rank() && lane_idx() == 0) {
        *args_.demand = min<u64>(demand, __INT_MAX__);
        *args_.num_rows = clipped(demand);
      }
    });
  }

  MOEWAY_DEVICE void assign() const {
    for_each_thread(num_slots(), [&](u32 slot) {
      const u32 bucket = bucket_of(slot), token = slot / routing_.top_k;
      Slot result = {-1, -1};
      if (bucket != kNoBucket) {
        const u64 at = word_of(token, bucket), before = own_.marks[at] & ((1ull << token % 64) - 1);
        const u32 row = own_.bases[bucket] + own_.earlier[at] + __builtin_popcountll(before);
        if (row < routing_.capacity) result = {i32(bucket / args_.buckets_per_rank), i32(row)};
      }
      routing_.slots[slot] = result;
      if (result.rank < 0) return;
      // Slots that share a row store the same value.
      store_flag(&Tables(args_, team_.staging(result.rank)).sources[result.row],
                 i32(team_.rank() * routing_.max_tokens + token));
    });
  }

  MOEWAY_DEVICE void finish() const {
    const u32 num_rows = *args_.num_rows;
    for_each_thread(routing_.capacity, [&](u32 row) {
      const u32 local = row < num_rows ? local_bucket_of(row) : 0;
      const bool is_token = row < num_rows && row < own_.ends[local];
      routing_.source[row] = is_token ? own_.sources[row] : -1;
      args_.expert[row] = is_token ? i32(local) : -1;
    });
  }

  // A fault that comes before the counts are traded leaves the demand unknown.
  MOEWAY_DEVICE void place_nothing() const {
    for_each_thread(1, [&](u32) { *args_.demand = -1; });
  }

  // After a fault, the routing keeps nothing. The demand stays, so an overflow shows what it takes.
  MOEWAY_DEVICE void keep_nothing() const {
    for_each_thread(num_slots(), [&](u32 slot) { routing_.slots[slot] = {-1, -1}; });
    for_each_thread(routing_.capacity,
                    [&](u32 row) { routing_.source[row] = args_.expert[row] = -1; });
    for_each_thread(args_.buckets_per_rank, [&](u32 local) { args_.group_sizes[local] = 0; });
    for_each_thread(1, [&](u32) { *args_.num_rows = 0; });
  }

  MOEWAY_DEVICE Fault bad_id() const {
    if (!team_.reported()) return {};
    const u32 slot = ~team_.reported();
    const u64 location = u64(slot / routing_.top_k) << 32 | slot % routing_.top_k;
    return team_.own_fault(FaultKind::BadId, id_of(slot), args_.num_experts, location);
  }

  MOEWAY_DEVICE Fault overflow() const {
    if (args_.may_drop || u32(*args_.demand) <= routing_.capacity) return {};
    return team_.own_fault(FaultKind::Overflow, *args_.demand, routing_.capacity, 0);
  }

 private:
  MOEWAY_DEVICE u32 num_slots() const { return routing_.num_tokens * routing_.top_k; }
  MOEWAY_DEVICE u32 num_words() const { return ceil_div(routing_.num_tokens, 64); }
  MOEWAY_DEVICE u32 num_buckets() const { return args_.buckets_per_rank * team_.num_ranks(); }
  MOEWAY_DEVICE u32 clipped(u64 row) const { return min<u64>(row, routing_.capacity); }
  MOEWAY_DEVICE u64 word_of(u32 token, u32 bucket) const {
    return u64(token / 64) * num_buckets() + bucket;
  }

  MOEWAY_DEVICE u64 id_of(u32 slot) const {
    if (args_.id_type == IdType::I32 || args_.id_type == IdType::I32InRange)
      return i64(static_cast<const i32*>(args_.ids)[slot]);
    if (args_.id_type == IdType::U32) return static_cast<const u32*>(args_.ids)[slot];
    return static_cast<const u64*>(args_.ids)[slot];
  }
  MOEWAY_DEVICE bool is_expert(u64 id) const {
    return args_.id_type == IdType::U64 || (i64(id) >= 0 && args_.id_type != IdType::I32InRange);
  }
  MOEWAY_DEVICE u32 bucket_of(u32 slot) const {
    const u64 id = id_of(slot);
    return id < args_.num_experts ? u32(id) / args_.experts_per_bucket : kNoBucket;
  }

  // Places 64 buckets of `rank` from row `first_row` on, a lane for each. Returns the next row.
  MOEWAY_DEVICE u64 place_buckets(u32 rank, u32 local, u64 first_row) const {
    const bool exists = local < args_.buckets_per_rank;
    const u32 bucket = rank * args_.buckets_per_rank + local;
    u32 total = 0, from_lower_ranks = 0;
    for (u32 sender = 0; exists && sender < team_.num_ranks(); ++sender) {
      const u32 count = Tables(args_, team_.staging(sender)).counts[bucket];
      total += count;
      from_lower_ranks += sender < team_.rank() ? count : 0;
    }
    const u64 size = round_up(total, args_.alignment);
    const u64 end = first_row + running_sum(size), start = end - size;
    if (exists) own_.bases[bucket] = clipped(start + from_lower_ranks);
    if (exists && rank == team_.rank()) {
      own_.starts[local] = clipped(start);
      own_.ends[local] = clipped(start + total);
      args_.group_sizes[local] = clipped(end) - clipped(start);
    }
    return from_lane(end, kLanes - 1);
  }

  // The last local bucket that starts at or before `row`.
  MOEWAY_DEVICE u32 local_bucket_of(u32 row) const {
    u32 low = 0;
    for (u32 high = args_.buckets_per_rank; high - low > 1;) {
      const u32 middle = low + (high - low) / 2;
      const bool reached = own_.starts[middle] <= row;
      low = reached ? middle : low;
      high = reached ? high : middle;
    }
    return low;
  }

  const RouteArgs& args_;
  const Routing& routing_;
  const Team& team_;
  const Tables own_;
};

MOEWAY_KERNEL(moeway_route, RouteArgs) {
  const Team team(args.call);
  const Router router(args, team);
  const auto runs = [&](Step step) {
    if (step < args.first_step || step > args.last_step) return false;
    if (step > args.first_step) block_barrier();
    return true;
  };

  if (runs(kClear) && !team.absent()) router.clear();
  if (runs(kMark) && !team.absent()) router.mark();
  if (runs(kCount) && !team.absent()) {
    router.count();
    if (team.is_last_block()) team.post(kOpen, router.bad_id());
  }

  // The notes stay until the call closes, so a grid of its own for `kAssign` reads them again.
  const bool agreed = args.first_step <= kAssign && args.last_step >= kPlace && team.await(kOpen);
  if (runs(kPlace)) agreed ? router.place() : router.place_nothing();
  if (runs(kAssign)) {
    if (agreed) router.assign();
    if (team.is_last_block()) team.post(kClose, agreed ? router.overflow() : router.bad_id());
  }

  if (runs(kFinish)) {
    team.await(kClose) ? router.finish() : router.keep_nothing();
    if (team.is_last_block()) team.conclude();
  }
}

}  // namespace moeway::route
