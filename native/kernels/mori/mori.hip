// The kernels that only moeway.mori needs: a combine of rows that are quantised as mori does it,
// and the positions of the rows' sources.

#include "../verbs/combine.h"

namespace moeway::mori {

// Quantises the round's `window` of a row into `staged`. A block of values that share a scale can
// span several steps, so one wave takes the whole row and reads it twice. `scales` is shared memory
// with a word for each lane.
template <class F, class Small>
MOEWAY_DEVICE void send_row(const Round& round, const u8* window, u8* staged, u32* scales) {
  using Staged = Blockwise<F, Small>;
  using Verb = combine::Combine<Blockwise, Small, false>;
  const Payload& payload = Verb::payload(round);
  const u8* row = window - round.args.bytes.begin;
  const u32 window_width = round.window_bytes(payload) / sizeof(typename F::Bits);
  const bool is_cast = payload.wire == Wire::Cast8;
  const u32 width = payload.row_bytes / sizeof(typename F::Bits), lane = lane_idx();

  // 1. Find the largest magnitude of each block, as its bits. The direct cast has no use for them.
  scales[lane] = 0;
  wave_barrier();
  for (u32 step = 0; !is_cast && step < Share::num_steps(width); ++step) {
    const Share share = Share(width, step).within(0, ceil_div(width, kRowBlocks));
    Plain<F> plain;
    plain.load(row, share);
    u32 largest = 0, current = 0;
    for_each_block(share, [&](u32 i, u32 block) {
      if (block != current && largest != 0) shared_max(&scales[current], largest);
      largest = max(block == current ? largest : 0,
                    i < share.num_values ? magnitude_bits(plain.get(i)) : 0);
      current = block;
    });
    shared_max(&scales[current], largest);
  }
  wave_barrier();

  // 2. Make and send the scales. Blocks of e4m3 are scaled only where they would saturate.
  float scale = Small::scale_for(scales[lane]);
  if (Small::kBits == 8 && scale < 1) scale = 1;
  scales[lane] = bit_cast<u32>(scale);
  if (lane < kRowBlocks) store_streaming(staged + Staged::scale_at(window_width, lane), scale);
  wave_barrier();

  // 3. Encode and send the values.
  for (u32 step = 0; step < Share::num_steps(window_width); ++step) {
    const Share share = Verb::template share_of<F>(round, step);
    Plain<F> plain;
    plain.load(window, share);
    typename Staged::Codes nan_codes = 0;
    float values[kPerLane];
    for_each_block(share, [&](u32 i, u32 block) {
      const float x = plain.get(i);
      const bool stays_nan = Small::kBits == 8 && is_cast && x != x;
      values[i] = stays_nan ? 0 : x / bit_cast<float>(scales[block]);
      nan_codes |= decltype(nan_codes)(stays_nan ? 0x7f : 0) << (i * Small::kBits);
    });
    const auto codes = Small::encode_all(values) | nan_codes;
    if (share.num_values != 0) store_streaming(staged + Staged::codes_at(share), codes);
  }
  wave_barrier();
}

template <class Small>
struct Combine : combine::Combine<Blockwise, Small, false> {
  MOEWAY_DEVICE static void send(const Round& round, const Tile& tile) {
    MOEWAY_SHARED u32 scales[kMaxBlockThreads / kLanes][kLanes];
    u32* const own = scales[thread_idx() / kLanes];
    with_format(Replies::payload(round).real, [&]<class F>(F) {
      Replies::for_each_reply(round, tile, Tile::kWholeRow, [&](const u8* from, u8* to, u32) {
        send_row<F, Small>(round, from, to, own);
      });
    });
  }
};

MOEWAY_KERNEL(moeway_combine_blocks8, RowsArgs) { run_tiles<Combine<E4M3>>(args); }
MOEWAY_KERNEL(moeway_combine_blocks4, RowsArgs) { run_tiles<Combine<E2M1>>(args); }

// Turns `source` into mori's positions, in which each rank has a range of `num_ranks * max_tokens`.
MOEWAY_KERNEL(moeway_positions, PositionArgs) {
  for_each_thread(args.capacity, [&](u64 row) {
    const i32 source = args.source[row];
    const u32 rank = source / args.max_tokens, token = source % args.max_tokens;
    args.positions[row] = source < 0 ? -1 : rank * args.num_ranks * args.max_tokens + token;
  });
}

}  // namespace moeway::mori
