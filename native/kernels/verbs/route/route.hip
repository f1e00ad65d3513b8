// route: agrees on the row of every (token, k). It makes the plan of rust/core/plan.
//
// The ranks publish how their tokens fall into the queues, and meet. From those counts each rank
// works out the same plan by itself, and then its own `slots` and `source`. A small call runs all
// three steps in one block. A large one launches a grid for each step. Both skip the first step
// unless there is a placement.

#include "assign.h"
#include "buckets.h"
#include "layout.h"
#include "tally.h"

namespace moeway::route {

enum Step : u32 { kReadPlacement, kPlan, kAssign };

// Posts this rank's note. With `on_error="flag"`, a fault goes in the note's remark only, so that
// the call goes on.
MOEWAY_DEVICE void post(const Router& router, Meeting meeting, Fault fault, u32 demand) {
  const Remark remark = {fault.kind != FaultKind::None, demand};
  router.team.post(meeting, router.args.flags_faults ? Fault{} : fault, remark);
}

// The last block makes the plan once all tokens are marked. If a fault comes before the buffers are
// laid out, it sets the demand to -1, which tells the next step that there is no plan.
MOEWAY_DEVICE void plan(const Router& router) {
  if (!router.team.absent()) {
    count_marks(router);
    release_fence();
    block_barrier();
    post(router, kFirst, reported_fault(router), 0);
  }
  if (router.team.await(kFirst) && (choose_buckets(router) || router.args.flags_faults)) {
    lay_out_all(router);
  } else if (thread_idx() == 0) {
    *router.args.demand = -1;
  }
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

// Writes the local bucket of each row to `expert`, and marks the padding rows there and in
// `source`.
MOEWAY_DEVICE void label_rows(const Router& router) {
  const RouteArgs& args = router.args;
  const u32 num_rows = *args.num_rows;
  for_each_thread(args.routing.capacity, [&](u32 row) {
    const u32 local = row < num_rows ? local_bucket_of(router, row) : 0;
    const bool is_token = row < num_rows && row < router.own().ends()[local];
    if (!is_token) args.routing.source[row] = -1;
    args.expert[row] = is_token ? i32(local) : -1;
  });
}

// After a fault, the routing keeps no slot. The demand stays, so that after an overflow it shows
// which capacity would do.
MOEWAY_DEVICE void keep_nothing(const Router& router) {
  const RouteArgs& args = router.args;
  const auto fill = [](i32* array, u64 num_entries, i32 value) {
    for_each_thread(one_block(), array ? num_entries : 0, [&](u64 i) { array[i] = value; });
  };
  fill(&args.routing.slots->rank, 2ull * router.num_slots(), -1);
  fill(args.routing.source, args.routing.capacity, -1);
  fill(args.expert, args.routing.capacity, -1);
  fill(args.group_sizes, args.buckets_per_rank, 0);
  fill(args.num_rows, 1, 0);
  fill(args.layout, router.num_buckets(), -1);
  fill(args.totals, args.num_queues, 0);
  fill(args.status, 2, 0);
}

// The last block ends the call. An expert group that is the whole world already knows of every
// fault. Any other meets a second time, to hear of the other groups' faults, and so that no rank
// reuses its tables while a peer still reads them.
MOEWAY_DEVICE void finish(const Router& router, bool is_planned) {
  const RouteArgs& args = router.args;
  const Team& team = router.team;
  Meeting last = kFirst;
  Fault fault = {};
  u32 peak = 0;
  if (team.await(kFirst)) {
    fault = is_planned ? final_fault(router) : reported_fault(router);
    for (u32 rank = 0; is_planned && rank < team.num_ranks(); ++rank) {
      peak = max(peak, router.own().demands()[rank]);
    }
    if (uniform(team.num_ranks() != args.call.num_pes)) {
      post(router, last = kSecond, fault, peak);
      team.await(kSecond);
    }
  }
  const bool has_fault = fault.kind != FaultKind::None;
  if (team.has_failed() || (has_fault && !args.flags_faults)) {
    keep_nothing(router);
  } else if (args.status && thread_idx() < kLanes) {
    const Remark largest = team.largest_remark(last);
    if (lane_idx() == 0) args.status[0] = !largest.is_flagged && !has_fault;
    if (lane_idx() == 0) args.status[1] = max(largest.demand, peak);
  }
  team.conclude(args.flags_faults ? Fault{} : fault);
}

MOEWAY_KERNEL(moeway_route, RouteArgs) {
  const RouteArgs& shared_args = copy_to_shared(args);
  const Team team(shared_args.call);
  const Router router = {shared_args, team};
  const auto runs = [&](Step step) {
    if (step < args.first_step || step > args.last_step) return false;
    if (step > args.first_step) block_barrier();
    return true;
  };

  // 1. Check the placement, and copy it to where the peers can read it.
  if (runs(kReadPlacement) && !team.absent()) read_placement(router);

  // 2. Sort this rank's tokens into the queues, meet, and lay out every rank's buffer.
  if (runs(kPlan)) {
    if (!team.absent()) mark_tokens(router);
    if (team.is_last_block()) plan(router);
  }

  // 3. Give each slot its row, and each row its token.
  if (runs(kAssign)) {
    const bool is_planned = i32(uniform(*shared_args.demand)) >= 0;
    if (is_planned) {
      assign_in_order(router);
      find_sources(router);
      if (shared_args.priority) assign_by_priority(router);
      label_rows(router);
    }
    if (team.is_last_block()) finish(router, is_planned);
  }
}

}  // namespace moeway::route
