// route: agrees on the row of every (token, k). It makes the plan of rust/core/plan.
//
// A small call runs all six steps in one block. A large one launches a grid for each step, but for
// `kPlace`, which always takes one block.

#include "assign.h"
#include "buckets.h"
#include "layout.h"
#include "tally.h"

namespace moeway::route {

enum Step : u32 { kClear, kMark, kCount, kPlace, kAssign, kFinish };

// A fault that comes before the buffers are laid out leaves the demand unknown.
MOEWAY_DEVICE void place(const Router& router, bool agreed) {
  if (agreed && (choose_buckets(router) || router.args.flags_faults)) {
    for_each_wave(router.team.num_ranks(), 1, [&](u32 rank, u32) { lay_out(router, rank); });
  } else {
    for_each_thread(1, [&](u32) { *router.args.demand = -1; });
  }
}

// A fault that is only flagged travels as a remark, so that the call goes on.
MOEWAY_DEVICE void post(const Router& router, Meeting meeting, Fault fault, u32 demand) {
  const Remark remark = {fault.kind != FaultKind::None, demand};
  router.team.post(meeting, router.args.flags_faults ? Fault{} : fault, remark);
}

// The last local bucket that starts at or before `row`.
MOEWAY_DEVICE u32 local_bucket_of(const Router& router, u32 row) {
  u32 low = 0;
  for (u32 high = router.args.buckets_per_rank; high - low > 1;) {
    const u32 middle = low + (high - low) / 2;
    const bool reached = router.own().starts()[middle] <= row;
    low = reached ? middle : low;
    high = reached ? high : middle;
  }
  return low;
}

MOEWAY_DEVICE void finish(const Router& router) {
  const RouteArgs& args = router.args;
  const u32 num_rows = *args.num_rows;
  for_each_thread(args.routing.capacity, [&](u32 row) {
    const u32 local = row < num_rows ? local_bucket_of(router, row) : 0;
    const bool is_token = row < num_rows && row < router.own().ends()[local];
    args.routing.source[row] = is_token ? router.own().sources()[row] : -1;
    args.expert[row] = is_token ? i32(local) : -1;
  });
  if (!args.status || block_idx() != 0 || thread_idx() >= kLanes) return;
  const Remark largest = router.team.largest_remark(kClose);
  if (lane_idx() != 0) return;
  args.status[0] = !largest.is_flagged;
  args.status[1] = largest.demand;
}

// After a fault, the routing keeps nothing. The demand stays, so an overflow shows what it takes.
MOEWAY_DEVICE void keep_nothing(const Router& router) {
  const RouteArgs& args = router.args;
  for_each_thread(router.num_slots(), [&](u32 slot) { args.routing.slots[slot] = kNowhere; });
  for_each_thread(args.routing.capacity,
                  [&](u32 row) { args.routing.source[row] = args.expert[row] = -1; });
  for_each_thread(args.buckets_per_rank, [&](u32 local) { args.group_sizes[local] = 0; });
  for_each_thread(1, [&](u32) { *args.num_rows = 0; });
  if (!args.status) return;
  for_each_thread(router.num_buckets(), [&](u32 bucket) { args.layout[bucket] = -1; });
  for_each_thread(args.num_queues, [&](u32 queue) { args.totals[queue] = 0; });
  for_each_thread(2, [&](u32 i) { args.status[i] = 0; });
}

MOEWAY_KERNEL(moeway_route, RouteArgs) {
  // In shared memory, the arguments leave the scalar registers to the steps.
  MOEWAY_SHARED RouteArgs kept;
  if (thread_idx() == 0) kept = args;
  const Team team(args.call);
  const Router router = {kept, team};
  const auto runs = [&](Step step) {
    if (step < args.first_step || step > args.last_step) return false;
    if (step > args.first_step) block_barrier();
    return true;
  };

  if (runs(kClear) && !team.absent()) clear(router);
  if (runs(kMark) && !team.absent()) mark(router);
  if (runs(kCount) && !team.absent()) {
    count(router);
    if (team.is_last_block()) post(router, kOpen, reported_fault(router), 0);
  }

  if (runs(kPlace)) place(router, team.await(kOpen));
  if (runs(kAssign)) {
    // A demand says that every member has opened its staging area.
    const i32 demand = *kept.demand;
    if (demand >= 0) assign_in_order(router);
    if (demand >= 0 && kept.priority) assign_by_priority(router);
    if (team.is_last_block())
      post(router, kClose, demand >= 0 ? final_fault(router) : reported_fault(router), demand);
  }

  if (runs(kFinish)) {
    team.await(kClose) ? finish(router) : keep_nothing(router);
    if (team.is_last_block()) team.conclude();
  }
}

}  // namespace moeway::route
