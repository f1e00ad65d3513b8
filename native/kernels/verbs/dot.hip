// The weight gradient: the dot product of each token with the row of each of its slots.

#include "product.h"
#include "replies.h"

namespace moeway::dot {

struct Dot : Replies {
  MOEWAY_DEVICE static Ordering ordering(const Round&) { return Ordering::EachSlot; }

  MOEWAY_DEVICE static void receive(const Round& round, const Tile& tile) {
    const Routing& routing = round.args.routing;
    with_format(payload(round).real, [&]<class F>(F) {
      tile.for_each_own(payload(round), Tile::kWholeRow, [&](u32 token, u32) {
        for (u32 k = 0; k < routing.top_k; ++k) {
          typename F::Wide product = 0;
          if (uniform(is_kept(round.team, routing, round.slots_of(token)[k]))) {
            product = dot_product<F>(round.row_of(payload(round), round.args.others, token),
                                     arrived(round, token, k),
                                     payload(round).row_bytes / sizeof(typename F::Bits),
                                     [](const Plain<F>&, const Share&) {});
          }
          store_product(payload(round).output, u64(token) * routing.top_k + k, product);
        }
      });
    });
  }

  MOEWAY_DEVICE static void fail(const Round& round) {
    const u64 num_slots = u64(round.args.routing.num_tokens) * round.args.routing.top_k;
    poison(one_block(), payload(round).output, num_slots * product_bytes(payload(round).real));
  }
};

MOEWAY_KERNEL(moeway_dot, RowsArgs) { run_tiles<Dot>(args); }

}  // namespace moeway::dot
