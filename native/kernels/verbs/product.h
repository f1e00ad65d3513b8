// The dot product of two rows, in the order of the CPU back end.
//
// Element i is added to partial sum i % 512, and the partial sums are then folded in halves. That
// is how one wave holds them: eight to a lane.
#pragma once

#include "../common/rows.h"

namespace moeway {

// A wave calls it, and the result is valid in lane 0. `x` is in the format of `Staged`.
// `visit(values, share)` is called with each share of `x` as it is read.
template <class F, class Staged = Plain<F>, class Seen>
MOEWAY_DEVICE typename F::Wide dot_product(const u8* x, const u8* row, u64 width, Seen visit) {
  constexpr u32 kInFlight = sizeof(typename F::Wide) == 4 ? 2 : 1;
  // Each lane adds up the products of its own columns.
  typename F::Wide partial[kPerLane] = {};
  for (u32 step = 0; step < Share::num_steps(width); step += kInFlight) {
    Staged x_shares[kInFlight];
    Plain<F> row_shares[kInFlight];
    MOEWAY_UNROLL
    for (u32 j = 0; j < kInFlight; ++j) {
      row_shares[j].load(row, Share(width, step + j));
      x_shares[j].load(x, Share(width, step + j));
    }
    MOEWAY_UNROLL
    for (u32 j = 0; j < kInFlight; ++j) {
      const Share share(width, step + j);
      MOEWAY_UNROLL
      for (u32 i = 0; i < kPerLane; ++i) {
        if (i < share.num_values)
          partial[i] = fused(x_shares[j].get(i), row_shares[j].get(i), partial[i]);
      }
      visit(x_shares[j], share);
    }
  }

  // Fold the partial sums across the lanes, and then within each lane. A shuffle is skipped where
  // it would only fetch the zeros past the end of a short row. A zero is still added, since that
  // changes the sign of a negative zero.
  const u32 num_sums = afresh(min<u64>(width, kStep));
  for (u32 distance = kLanes / 2; distance > 0; distance /= 2) {
    const bool is_empty = distance * kPerLane >= num_sums;
    MOEWAY_UNROLL
    for (u32 i = 0; i < kPerLane; ++i) {
      partial[i] += is_empty ? 0 : from_lane(partial[i], lane_idx() ^ distance);
    }
  }
  return ((partial[0] + partial[4]) + (partial[2] + partial[6])) +
         ((partial[1] + partial[5]) + (partial[3] + partial[7]));
}

// Lane 0 writes a product as entry `entry_idx` of an array of `Wide`.
template <class Wide>
MOEWAY_DEVICE void store_product(u8* array, u64 entry_idx, Wide product) {
  if (lane_idx() != 0) return;
  if constexpr (sizeof(Wide) == 4) reinterpret_cast<u32*>(array)[entry_idx] = F32::narrow(product);
  if constexpr (sizeof(Wide) == 8) reinterpret_cast<u64*>(array)[entry_idx] = F64::narrow(product);
}

MOEWAY_DEVICE u32 product_bytes(Real real) { return real == Real::F64 ? 8 : 4; }

}  // namespace moeway
