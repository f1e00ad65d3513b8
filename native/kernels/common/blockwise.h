// The quantisation of moeway.mori, which gives the bits of rust/cpu/kernels/quant.rs. A row is cut
// into 56 blocks whatever its width, and each block has one scale. In the staging area, a row holds
// the codes of the round's columns, and then the scales of all blocks.
#pragma once

#include "rows.h"

namespace moeway {

constexpr u32 kRowBlocks = 56;

// Calls `body(i, block)` for each value of a share. Values past the last block count as part of it.
template <class Body>
MOEWAY_DEVICE void for_each_block(const Share& share, Body body) {
  u32 block = share.column / share.block_len, within = share.column % share.block_len;
  MOEWAY_UNROLL
  for (u32 i = 0; i < kPerLane; ++i) {
    body(i, min(block, kRowBlocks - 1));
    within = within + 1 == share.block_len ? 0 : within + 1;
    block += within == 0;
  }
}

// A share as its receiver reads it. mori/mori.hip writes the rows.
template <class F, class Small>
struct Blockwise {
  using Codes = typename Quantised<F, Small>::Codes;
  static constexpr bool kQuantised = true;

  Codes codes = 0;
  float scales[kPerLane] = {};
  // Whether the share lies in one block, as it does at the usual widths.
  bool has_one_scale = true;

  MOEWAY_DEVICE static u64 codes_at(const Share& share) {
    return Quantised<F, Small>::codes_at(share);
  }
  MOEWAY_DEVICE static u64 scale_at(u64 width, u32 block) {
    return ceil_div(width, kPerLane) * sizeof(Codes) + block * sizeof(float);
  }

  MOEWAY_DEVICE void load(const u8* row, const Share& share) {
    has_one_scale = share.block_len % kPerLane == 0;
    if (share.num_values == 0) return;
    codes = load_streaming<Codes>(row + codes_at(share));
    const auto load_scale = [&](u32 i, u32 block) {
      scales[i] = load_streaming<float>(row + scale_at(share.width, block));
    };
    if (has_one_scale) return load_scale(0, min(share.column / share.block_len, kRowBlocks - 1));
    // If the compiler hoisted the eight addresses out of the caller's loop, they would take too
    // many registers.
    Share own = share;
    own.column = afresh(share.column);
    for_each_block(own, load_scale);
  }

  MOEWAY_DEVICE typename F::Wide get(u32 i) const {
    const u32 code = codes >> (i * Small::kBits);
    // This is e4m3's NaN, which only `Wire::Cast8` writes.
    if (Small::kBits == 8 && (code & 0x7f) == 0x7f) return __builtin_nanf("");
    return restored<F, Small>(codes, i, has_one_scale ? scales[0] : scales[i]);
  }
};

}  // namespace moeway
