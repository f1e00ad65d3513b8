// The weight gradient: the dot product of each token with the row of each of its slots.
//
// Element i is added to partial sum i % 512, and the partial sums are then folded in halves. That
// is the order of the CPU back end, and it is how one wave holds them: eight to a lane.

#include "offer.h"

namespace moeway::dot {

// The result is valid in lane 0.
template <class F>
MOEWAY_DEVICE typename F::Wide dot_product(const u8* x, const u8* row, u64 width) {
  constexpr u32 kInFlight = sizeof(typename F::Wide) == 4 ? 2 : 1;
  typename F::Wide partial[kPerLane] = {};
  for (u32 step = 0; step < Share::num_steps(width); step += kInFlight) {
    Plain<F> ours[kInFlight], theirs[kInFlight];
    MOEWAY_UNROLL
    for (u32 j = 0; j < kInFlight; ++j) {
      theirs[j].load(row, Share(width, step + j));
      ours[j].load(x, Share(width, step + j));
    }
    MOEWAY_UNROLL
    for (u32 j = 0; j < kInFlight; ++j) {
      const u32 count = Share(width, step + j).count;
      MOEWAY_UNROLL
      for (u32 i = 0; i < kPerLane; ++i) {
        if (i < count) partial[i] = fused(ours[j].get(i), theirs[j].get(i), partial[i]);
      }
    }
  }

  for (u32 distance = kLanes / 2; distance > 0; distance /= 2) {
    MOEWAY_UNROLL
    for (u32 i = 0; i < kPerLane; ++i) partial[i] += from_lane(partial[i], lane_idx() ^ distance);
  }
  return ((partial[0] + partial[4]) + (partial[2] + partial[6])) +
         ((partial[1] + partial[5]) + (partial[3] + partial[7]));
}

template <class F, class Result>
MOEWAY_DEVICE void dot_products(const FetchArgs& args, const Team& team) {
  const Routing& routing = args.routing;
  auto* results = reinterpret_cast<typename Result::Bits*>(args.payload.output);
  for_each_wave(routing.num_tokens, routing.top_k, [&](u32 token, u32 k) {
    const u64 at = u64(token) * routing.top_k + k;
    const Slot slot = {i32(uniform(routing.slots[at].rank)), i32(uniform(routing.slots[at].row))};
    if (!is_kept(team, routing, slot)) {
      if (lane_idx() == 0) results[at] = 0;
    } else if (u32(slot.row) >= args.rows.begin && u32(slot.row) < args.rows.end) {
      const u8* x = columns_of(args, static_cast<const u8*>(args.factors), token);
      const auto sum = dot_product<F>(x, offered_row(args, team, slot), window_width(args));
      if (lane_idx() == 0) results[at] = Result::narrow(sum);
    }
  });
}

MOEWAY_KERNEL(moeway_dot, FetchArgs) {
  const Team team(args.call);
  const Real real = args.payload.real;
  if (team.await(kOpen)) {
    if (real == Real::F16) dot_products<F16, F32>(args, team);
    if (real == Real::BF16) dot_products<BF16, F32>(args, team);
    if (real == Real::F32) dot_products<F32, F32>(args, team);
    if (real == Real::F64) dot_products<F64, F64>(args, team);
  } else {
    const u64 num_slots = u64(args.routing.num_tokens) * args.routing.top_k;
    poison(args.payload.output, num_slots * (real == Real::F64 ? 8 : 4));
  }
  finish_fetching(team);
}

}  // namespace moeway::dot
