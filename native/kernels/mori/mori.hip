// What only the drop-in needs: the offer of quantised rows, and the source positions.

#include "../common/blockwise.h"
#include "../verbs/offer.h"

namespace moeway::mori {

// A block can span a wave's steps, so one wave takes a whole row, and reads it twice.
template <class F, class Small>
MOEWAY_DEVICE void offer_row(const FetchArgs& args, const u8* row, u8* staged, u32* scales) {
  using Staged = Blockwise<F, Small>;
  const bool is_cast = args.payload.wire == Wire::Cast8;
  const u32 width = row_width(args), lane = lane_idx();

  // The largest magnitude of each block, as its bits.
  scales[lane] = 0;
  wave_barrier();
  for (u32 step = 0; !is_cast && step < Share::num_steps(width); ++step) {
    const Share share = Share(width, step).within(0, ceil_div(width, kRowBlocks));
    Plain<F> plain;
    plain.load(row, share);
    u32 largest = 0, current = 0;
    for_each_block(share, [&](u32 i, u32 block) {
      if (block != current && largest != 0) shared_max(&scales[current], largest);
      largest =
          max(block == current ? largest : 0, i < share.count ? magnitude_bits(plain.get(i)) : 0);
      current = block;
    });
    shared_max(&scales[current], largest);
  }
  wave_barrier();

  // Rows of e4m3 are scaled only where they would saturate.
  float scale = Small::scale_for(scales[lane]);
  if (Small::kBits == 8 && scale < 1) scale = 1;
  scales[lane] = bit_cast<u32>(scale);
  if (lane < kRowBlocks)
    store_streaming(staged + Staged::scale_at(window_width(args), lane), scale);
  wave_barrier();

  for (u32 step = 0; step < Share::num_steps(window_width(args)); ++step) {
    const Share share = window_share(args, step);
    Plain<F> plain;
    plain.load(row + args.columns.begin * sizeof(typename F::Bits), share);
    typename Staged::Codes codes = 0;
    for_each_block(share, [&](u32 i, u32 block) {
      const float x = plain.get(i);
      const u32 code = Small::encode(x / bit_cast<float>(scales[block]));
      codes |= decltype(codes)(is_cast && x != x ? 0x7f : code) << (i * Small::kBits);
    });
    if (share.count != 0) store_streaming(staged + Staged::codes_at(share), codes);
  }
  wave_barrier();
}

MOEWAY_KERNEL(moeway_offer_blockwise, FetchArgs) {
  MOEWAY_SHARED u32 scales[kMaxBlockThreads / kLanes][kLanes];
  u32* own = scales[thread_idx() / kLanes];
  offer_rows(args, [&](const Team& team) {
    with_format(args.payload.real, [&]<class F>(F) {
      for_each_offer(args, team, 1, [&](const u8* from, u8* to, u32) {
        const u8* row = from - args.columns.begin * sizeof(typename F::Bits);
        args.payload.wire == Wire::Blocks4 ? offer_row<F, E2M1>(args, row, to, own)
                                           : offer_row<F, E4M3>(args, row, to, own);
      });
    });
  });
}

// mori counts `num_ranks * max_tokens` positions for each rank.
MOEWAY_KERNEL(moeway_positions, PositionArgs) {
  for_each_thread(args.capacity, [&](u64 row) {
    const i32 source = args.source[row];
    const u32 rank = source / args.max_tokens, token = source % args.max_tokens;
    args.positions[row] = source < 0 ? -1 : rank * args.num_ranks * args.max_tokens + token;
  });
}

}  // namespace moeway::mori
