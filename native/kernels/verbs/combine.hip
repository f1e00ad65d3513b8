// combine: each token fetches its rows from the experts' ranks and adds them in the order of k, so
// the result does not depend on timing or on the size of the grid.

#include "offer.h"

namespace moeway::combine {

// Adds to `sums` the rows of the slots whose lanes are in `chosen`.
template <class Staged, class Wide>
MOEWAY_DEVICE void add_rows(const FetchArgs& args, const Team& team, const Share& share,
                            u64 first_slot, u64 chosen, Wide (&sums)[kPerLane]) {
  // A fetch from a peer takes microseconds, so several are in flight before the first is used.
  constexpr u32 kInFlight = sizeof(Wide) == 4 ? 4 : 2;
  const Wide* weights = static_cast<const Wide*>(args.factors);
  while (chosen != 0) {
    const u32 count = __builtin_popcountll(chosen);
    const u8* rows[kInFlight] = {};
    Wide factors[kInFlight] = {};
    Staged shares[kInFlight];
    MOEWAY_UNROLL
    for (u32 j = 0; j < kInFlight; ++j) {
      if (j >= count) continue;
      const u64 slot = first_slot + take_lane(chosen);
      const Slot at = args.routing.slots[slot];
      rows[j] = Staged::kQuantised ? staged_row(args, team, at.rank, at.row)
                                   : offered_row(args, team, at);
      factors[j] = weights ? weights[slot] : 1;
    }
    MOEWAY_UNROLL
    for (u32 j = 0; j < kInFlight; ++j) {
      if (j < count) shares[j].load(rows[j], share);
    }
    MOEWAY_UNROLL
    for (u32 j = 0; j < kInFlight; ++j) {
      if (j >= count) continue;
      MOEWAY_UNROLL
      for (u32 i = 0; i < kPerLane; ++i) sums[i] = fused(factors[j], shares[j].get(i), sums[i]);
    }
  }
}

template <class Staged>
MOEWAY_DEVICE void reduce(const FetchArgs& args, const Team& team) {
  using F = typename Staged::Format;
  const Routing& routing = args.routing;
  for_each_wave(routing.num_tokens, Share::num_steps(window_width(args)), [&](u32 token, u32 step) {
    const Share share = window_share(args, step);
    const u64 first_slot = u64(token) * routing.top_k;
    const Slot* slots = routing.slots + first_slot;
    typename F::Wide sums[kPerLane] = {};
    for (u32 first_k = 0; first_k < routing.top_k; first_k += kLanes) {
      const u32 k = first_k + lane_idx();
      const bool adds = k < routing.top_k && is_kept(team, routing, slots[k]) &&
                        (args.factors || is_first_of_its_row(slots, k));
      add_rows<Staged>(args, team, share, first_slot + first_k, ballot(adds), sums);
    }
    Plain<F> result;
    MOEWAY_UNROLL
    for (u32 i = 0; i < kPerLane; ++i) result.set(i, sums[i]);
    result.store(columns_of(args, args.payload.output, token), share);
  });
}

// `Staged<F, Small>` is how the rows travel. Each way has a kernel of its own, to spare registers.
template <template <class, class> class Staged, class Small>
MOEWAY_DEVICE void run(const FetchArgs& args) {
  const Team team(args.call);
  if (team.await(kOpen)) {
    with_format(args.payload.real, [&]<class F>(F) { reduce<Staged<F, Small>>(args, team); });
  } else {
    poison(args.payload.output, args.routing.num_tokens * args.payload.row_bytes);
  }
  finish_fetching(team);
}

template <class F, class>
using Unchanged = Plain<F>;

MOEWAY_KERNEL(moeway_combine, FetchArgs) { run<Unchanged, void>(args); }
MOEWAY_KERNEL(moeway_combine_fp8, FetchArgs) { run<Quantised, E4M3>(args); }
MOEWAY_KERNEL(moeway_combine_fp4, FetchArgs) { run<Quantised, E2M1>(args); }
MOEWAY_KERNEL(moeway_combine_blocks8, FetchArgs) { run<Blockwise, E4M3>(args); }
MOEWAY_KERNEL(moeway_combine_blocks4, FetchArgs) { run<Blockwise, E2M1>(args); }

}  // namespace moeway::combine
