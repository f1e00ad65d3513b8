// The first half of combine and of the weight gradient: each rank copies the rows in use to its own
// staging area, from which their tokens' ranks fetch them. Padding rows are not read.

#include "offer.h"

namespace moeway::offer {

MOEWAY_DEVICE void offer_bytes(const FetchArgs& args, const Team& team) {
  const u64 num_bytes = window_width(args) * value_bytes(args.payload.real);
  for_each_offer(args, team, Piece::count(num_bytes), [&](const u8* from, u8* to, u32 index) {
    Piece piece(num_bytes, index);
    piece.load(from);
    piece.store(to);
  });
}

template <class Staged>
MOEWAY_DEVICE void offer_quantised(const FetchArgs& args, const Team& team) {
  const u64 width = window_width(args);
  for_each_offer(args, team, Share::num_steps(width), [&](const u8* from, u8* to, u32 step) {
    const Share share(width, step);
    Plain<typename Staged::Format> plain;
    plain.load(from, share);
    Staged staged;
    staged.encode(plain);
    staged.store(to, share);
  });
}

MOEWAY_KERNEL(moeway_offer, FetchArgs) {
  offer_rows(args, [&](const Team& team) {
    if (args.payload.wire == Wire::None) offer_bytes(args, team);
    with_staged_share(args.payload, [&]<class Staged>(const Staged&) {
      if constexpr (Staged::kQuantised) offer_quantised<Staged>(args, team);
    });
  });
}

}  // namespace moeway::offer
