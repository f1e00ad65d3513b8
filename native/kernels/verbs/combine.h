// combine: each token adds its rows in the order of k, so the result does not depend on timing or
// on the size of the grid. With `rounding="twice"`, each rank first adds the rows that it holds for
// the token, and sends that sum in place of the first of them.
#pragma once

#include "replies.h"

namespace moeway::combine {

// A row and its weight. A null row stands for this rank's own sum, which is already in registers.
template <class Wide>
struct Term {
  const u8* row;
  Wide factor;
};

// Adds to `sums` the `num_terms` terms that `next()` gives.
template <u32 kInFlight, class Staged, class Wide, class Next>
MOEWAY_DEVICE void add_terms(u32 num_terms, const Share& share, const Staged& own_sum,
                             Wide (&sums)[kPerLane], Next next) {
  // A load takes about a microsecond, so several are in flight before the first is used.
  for (; num_terms != 0; num_terms -= min(num_terms, kInFlight)) {
    Term<Wide> terms[kInFlight] = {};
    Staged shares[kInFlight];
    MOEWAY_UNROLL
    for (u32 j = 0; j < kInFlight; ++j) {
      if (j < num_terms) terms[j] = next();
    }
    MOEWAY_UNROLL
    for (u32 j = 0; j < kInFlight; ++j) {
      if constexpr (!Staged::kQuantised) shares[j] = own_sum;
      if (terms[j].row) shares[j].load(terms[j].row, share);
    }
    MOEWAY_UNROLL
    for (u32 j = 0; j < kInFlight; ++j) {
      if (j >= num_terms) continue;
      MOEWAY_UNROLL
      for (u32 i = 0; i < kPerLane; ++i) {
        sums[i] = fused(terms[j].factor, shares[j].get(i), sums[i]);
      }
    }
  }
}

// `Staged<F, Small>` is how the rows travel. Each way has a kernel of its own, to spare registers.
template <template <class, class> class Staged, class Small, bool kTwice>
struct Combine : Replies {
  template <class F>
  static constexpr bool kIsDouble = sizeof(typename F::Wide) == 8;

  MOEWAY_DEVICE static Ordering ordering(const Round& round) {
    return round.args.weights ? Ordering::EachSlot : Ordering::EachRow;
  }

  // This lane's share of a step of the round's window.
  template <class F>
  MOEWAY_DEVICE static Share share_of(const Round& round, u32 step) {
    constexpr u32 kBytes = sizeof(typename F::Bits);
    return Share(round.window_bytes(payload(round)) / kBytes, step)
        .within(round.args.bytes.begin / kBytes,
                ceil_div(payload(round).row_bytes / kBytes, kRowBlocks));
  }

  // The rounded sum of the rows that a token of `rank` has here.
  template <class F>
  MOEWAY_DEVICE static Plain<F> sum_here(const Round& round, u32 rank, u32 token, u32 num_orders,
                                         const Share& share) {
    using Wide = typename F::Wide;
    Wide sums[kPerLane] = {};
    const Order* order = round.orders(rank, token);
    add_terms<kIsDouble<F> ? 1 : 2>(num_orders, share, Plain<F>{}, sums, [&] {
      const Order next = *order++;
      return Term<Wide>{ordered_row(round, next.row), weight_of<Wide>(next)};
    });
    return Plain<F>::of(sums);
  }

  template <class F>
  MOEWAY_DEVICE static void send_numbers(const Round& round, const Tile& tile) {
    const auto push = [&](const Plain<F>& plain, u8* to, const Share& share) {
      Staged<F, Small> staged;
      staged.encode(plain);
      staged.store(to, share);
    };
    if constexpr (kTwice) {
      const auto reply = [&](u32 rank, u32 token, u32 num_orders, u32 step) {
        if (!round.is_staged(payload(round), rank)) return;
        const Share share = share_of<F>(round, step);
        u8* const to = place(round, rank, token, round.orders(rank, token)->k);
        push(sum_here<F>(round, rank, token, num_orders, share), to, share);
      };
      tile.for_each_ordered(payload(round), kStepBytes<F>, reply);
    } else {
      for_each_reply(round, tile, kStepBytes<F>, [&](const u8* from, u8* to, u32 step) {
        const Share share = share_of<F>(round, step);
        Plain<F> plain;
        plain.load(from, share);
        push(plain, to, share);
      });
    }
  }

  MOEWAY_DEVICE static void send(const Round& round, const Tile& tile) {
    if constexpr (kTwice || Staged<F32, Small>::kQuantised) {
      with_format(payload(round).real, [&]<class F>(F) { send_numbers<F>(round, tile); });
    } else {
      Replies::send(round, tile);
    }
  }

  template <class F>
  MOEWAY_DEVICE static void sum_token(const Round& round, u32 token, u32 step) {
    using Wide = typename F::Wide;
    const Routing& routing = round.args.routing;
    const Share share = share_of<F>(round, step);
    const Slot* slots = round.slots_of(token);
    const Wide* weights = kTwice ? nullptr : static_cast<const Wide*>(round.args.weights);
    const u32 rank = round.team.rank();

    // With two roundings and no quantisation, this rank's own sum is not staged but made here.
    Staged<F, Small> own_sum;
    constexpr bool kKeepsOwnSum = kTwice && !Staged<F, Small>::kQuantised;
    if constexpr (kKeepsOwnSum) {
      own_sum = sum_here<F>(round, rank, token, uniform(round.num_orders(rank, token)), share);
    }

    // Add the terms, for 64 slots at a time. Of the slots that share a rank's sum, or a row that
    // has no weights, only the first makes a term.
    constexpr u32 kInFlight = sizeof(own_sum) <= 16 ? 4 : kIsDouble<F> && kTwice ? 1 : 2;
    Wide sums[kPerLane] = {};
    for (u32 first_k = 0; first_k < routing.top_k; first_k += kLanes) {
      const u32 k = first_k + lane_idx();
      u64 chosen = ballot(
          k < routing.top_k && is_kept(round.team, routing, slots[k]) &&
          (kTwice ? is_first_of_its_rank(slots, k) : weights || is_first_of_its_row(slots, k)));
      add_terms<kInFlight>(__builtin_popcountll(chosen), share, own_sum, sums, [&] {
        const u32 next = first_k + take_lane(chosen);
        const bool is_own_sum = kKeepsOwnSum && u32(slots[next].rank) == rank;
        return Term<Wide>{is_own_sum ? nullptr : arrived(round, token, next),
                          weights ? weights[u64(token) * routing.top_k + next] : 1};
      });
    }
    Plain<F>::of(sums).store(round.row_of(payload(round), payload(round).output, token), share);
  }

  MOEWAY_DEVICE static void receive(const Round& round, const Tile& tile) {
    with_format(payload(round).real, [&]<class F>(F) {
      tile.for_each_own(payload(round), kStepBytes<F>,
                        [&](u32 token, u32 step) { sum_token<F>(round, token, step); });
    });
  }

  MOEWAY_DEVICE static void fail(const Round& round) {
    poison(one_block(), payload(round).output,
           round.args.routing.num_tokens * payload(round).row_bytes);
  }
};

}  // namespace moeway::combine
