// How a verb that moves rows runs as one kernel.
//
// An *order* tells a rank that a token has a row there, and with which weight. A *tile* is a range
// of tokens and a strip of their rows' bytes, which one block sends or receives.
//
// 1. Each rank checks its routing, pushes its orders, and then posts its note; see common/team.h.
// 2. It pushes rows, a tile at a time, and signals each tile.
// 3. It takes in each tile that all ranks have signalled, between the tiles that it sends.
//
// So the local copies and sums run while the links are busy. Whatever a peer waits for is a task
// that any block may claim, and a block waits for a tile only once all of those are taken. So no
// grid has to be resident all at once, and none can deadlock.
#pragma once

#include "../common/blockwise.h"
#include "routing.h"

namespace moeway {

// Which of a token's kept slots make an order. Several slots can share a row, as when they name the
// same expert. `EachRow` makes one order for all of them, and so does `EachRowWithItsWeights`,
// which also adds up their weights.
enum class Ordering { EachSlot, EachRow, EachRowWithItsWeights };

// One rank's view of a round.
struct Round {
  const RowsArgs& args;
  const Team& team;

  MOEWAY_DEVICE u32 num_tokens() const { return args.tokens.end - args.tokens.begin; }
  MOEWAY_DEVICE const Slot* slots_of(u32 token) const {
    return args.routing.slots + u64(token) * args.routing.top_k;
  }

  // The round's *window* is the part of each row that it moves. These give the window's size, and
  // its start in a row of an array.
  MOEWAY_DEVICE u64 window_bytes(const Payload& payload) const {
    return saturating_sub(min(args.bytes.end, payload.row_bytes), args.bytes.begin);
  }
  template <class Byte>
  MOEWAY_DEVICE Byte* row_of(const Payload& payload, Byte* array, u32 row) const {
    return array + row * payload.row_bytes + args.bytes.begin;
  }

  // The position of a rank's token among those of all ranks in the round.
  MOEWAY_DEVICE u64 token_idx(u32 rank, u32 token) const {
    return u64(rank) * num_tokens() + (token - args.tokens.begin);
  }
  MOEWAY_DEVICE u8* staged(const Payload& payload, u32 on_rank, u64 row_idx) const {
    return team.staging(on_rank) + payload.staged_offset + row_idx * payload.staged_row_bytes;
  }

  // The orders that a token of `rank` has for `on_rank`, by rising k. The forms without `_at` read
  // those that have come to this rank.
  MOEWAY_DEVICE u32* num_orders_at(u32 on_rank, u32 rank, u32 token) const {
    return reinterpret_cast<u32*>(team.staging(on_rank) + args.counts_offset) +
           token_idx(rank, token);
  }
  MOEWAY_DEVICE Order* orders_at(u32 on_rank, u32 rank, u32 token) const {
    return reinterpret_cast<Order*>(team.staging(on_rank) + args.orders_offset) +
           token_idx(rank, token) * args.routing.top_k;
  }
  MOEWAY_DEVICE u32 num_orders(u32 rank, u32 token) const {
    return *num_orders_at(team.rank(), rank, token);
  }
  MOEWAY_DEVICE const Order* orders(u32 rank, u32 token) const {
    return orders_at(team.rank(), rank, token);
  }

  // Whether rows to or from `other_rank` go through a staging area. A row that stays on its rank
  // and is not quantised is read where it lies.
  MOEWAY_DEVICE bool is_staged(const Payload& payload, u32 other_rank) const {
    return other_rank != team.rank() || payload.wire != Wire::None;
  }
};

template <class Wide>
MOEWAY_DEVICE Wide weight_of(const Order& order) {
  return bit_cast<Wide>(Unsigned<sizeof(Wide)>(order.weight));
}

// The bits of the weight in the order that slot `k` makes.
template <class Wide>
MOEWAY_DEVICE u64 ordered_weight(const Round& round, Ordering ordering, u32 token, u32 k) {
  const u32 top_k = round.args.routing.top_k;
  const Wide* weights = static_cast<const Wide*>(round.args.weights);
  const Slot* slots = round.slots_of(token);
  Wide weight = weights ? weights[u64(token) * top_k + k] : 1;
  if (weights && ordering == Ordering::EachRowWithItsWeights) {
    weight = 0;
    for (u32 later = k; later < top_k; ++later) {
      if (slots[later] == slots[k]) weight += weights[u64(token) * top_k + later];
    }
  }
  return bit_cast<Unsigned<sizeof(Wide)>>(weight);
}

// Pushes the orders of this rank's tokens, with a thread for each token and rank.
MOEWAY_DEVICE void send_orders(Crew crew, const Round& round, Ordering ordering) {
  const Routing& routing = round.args.routing;
  const Team& team = round.team;
  for_each_thread(crew, round.num_tokens() * team.num_ranks(), [&](u32 i) {
    const u32 to = i / round.num_tokens(), token = round.args.tokens.begin + i % round.num_tokens();
    const Slot* slots = round.slots_of(token);
    u32 num_orders = 0;
    for (u32 k = 0; k < routing.top_k && token < routing.num_tokens; ++k) {
      if (u32(slots[k].rank) != to || !is_kept(team, routing, slots[k])) continue;
      if (ordering != Ordering::EachSlot && !is_first_of_its_row(slots, k)) continue;
      const u64 weight = round.args.payloads[0].real == Real::F64
                             ? ordered_weight<double>(round, ordering, token, k)
                             : ordered_weight<float>(round, ordering, token, k);
      store_streaming(round.orders_at(to, team.rank(), token) + num_orders++,
                      bit_cast<Bytes16>(Order{u32(slots[k].row), k, weight}));
    }
    store_streaming(round.num_orders_at(to, team.rank(), token), num_orders);
  });
}

// A strip of the rows of some tokens. Every rank cuts a round in the same way.
class Tile {
 public:
  MOEWAY_DEVICE Tile(const Round& round, u32 idx) : round_(round), idx_(idx) {}

  MOEWAY_DEVICE u32 idx() const { return idx_; }

  // Calls `body(token, unit)` on a wave for each of this rank's tokens, and each unit of
  // `unit_bytes` in the strip. Units count from the start of the round's window.
  template <class Body>
  MOEWAY_DEVICE void for_each_own(const Payload& payload, u64 unit_bytes, Body body) const {
    const u32 end = min(end_token(), round_.args.routing.num_tokens);
    const Window units = strip(payload, unit_bytes);
    for_each_wave(one_block(), saturating_sub(end, first_token()), units.end - units.begin,
                  [&](u32 i, u32 unit) { body(first_token() + i, units.begin + unit); });
  }

  // The same for the tokens of all ranks that have orders here. It calls `body(rank, token,
  // num_orders, unit)`.
  template <class Body>
  MOEWAY_DEVICE void for_each_ordered(const Payload& payload, u64 unit_bytes, Body body) const {
    const Window units = strip(payload, unit_bytes);
    const u32 num_tokens = (end_token() - first_token()) * round_.team.num_ranks();
    for_each_wave(one_block(), num_tokens, units.end - units.begin, [&](u32 i, u32 unit) {
      const u32 rank = i % round_.team.num_ranks();
      const u32 token = first_token() + i / round_.team.num_ranks();
      const u32 num_orders = uniform(round_.num_orders(rank, token));
      if (num_orders != 0) body(rank, token, num_orders, units.begin + unit);
    });
  }

  // The unit of a kernel that takes each row as a whole. Its tiles have one strip.
  static constexpr u64 kWholeRow = 0;

 private:
  MOEWAY_DEVICE u32 first_token() const {
    return round_.args.tokens.begin + idx_ / round_.args.num_strips * round_.args.tile_tokens;
  }
  MOEWAY_DEVICE u32 end_token() const {
    return min<u64>(u64(first_token()) + round_.args.tile_tokens, round_.args.tokens.end);
  }

  MOEWAY_DEVICE Window strip(const Payload& payload, u64 unit_bytes) const {
    if (unit_bytes == kWholeRow) return {0, 1};
    const u64 begin = idx_ % round_.args.num_strips * round_.args.strip_bytes;
    const u64 end = min(begin + round_.args.strip_bytes, round_.window_bytes(payload));
    return {begin / unit_bytes, ceil_div(max(begin, end), unit_bytes)};
  }

  const Round& round_;
  u32 idx_;
};

// Step 1, which posts its note for `meeting`. Returns false if a fault has ended the round.
MOEWAY_DEVICE bool prepare(const Round& round, Ordering ordering, Meeting meeting) {
  const Team& team = round.team;
  const Routing& routing = round.args.routing;
  // Between fewer than all PEs, no rank may write to a peer until the peer has entered the call.
  if (meeting == kSecond) {
    if (block_idx() == 0) team.post(kFirst, {});
    if (!team.await(kFirst)) return false;
  }
  if (team.absent()) return false;

  // Check the routing and push the orders. The block that ends the last task posts the note.
  const u32 num_items =
      max(routing.capacity, routing.max_tokens * max(routing.top_k, team.num_ranks()));
  const u32 num_tasks = uniform(min(num_items / block_threads() + 1, grid_blocks()));
  for (u32 task; (task = team.claim(kPreparing)) < num_tasks;) {
    check_routing({task, num_tasks}, team, routing, round.args.payloads[0].num_rows);
    send_orders({task, num_tasks}, round, ordering);
    if (team.prepared_last(num_tasks)) team.post(meeting, routing_fault(team));
  }
  return true;
}

// Runs a round of a `Verb`, which has these members:
//
//   ordering(round)        which slots make an order
//   kSendsOnOrder          whether `send` reads the orders of other ranks
//   send(round, tile)      pushes this rank's part of a tile
//   receive(round, tile)   takes in what all ranks have pushed
//   fail(round)            marks the results, in one block
template <class Verb>
MOEWAY_DEVICE void run_tiles(const RowsArgs& arguments) {
  const RowsArgs& args = copy_to_shared(arguments);
  const Team team(args.call);
  const Round round = {args, team};
  const Meeting meeting = team.is_whole_world() ? kFirst : kSecond;

  // 1. Push the orders.
  bool goes_on = prepare(round, Verb::ordering(round), meeting);

  // 2 and 3. Each pass does the first of these that applies: hold the meeting, receive this block's
  // next tile, or claim a tile and send it. A block waits for a signal only when no tile is left to
  // send.
  bool has_met = false, is_sending = true;
  for (u32 next_tile = block_idx(); goes_on;) {
    const bool must_meet = Verb::kSendsOnOrder || meeting == kSecond || !is_sending;
    if (!has_met && (must_meet || team.has_met(meeting))) {
      has_met = goes_on = team.await(meeting);
    } else if (has_met && next_tile < uniform(args.num_tiles) &&
               team.has_heard(next_tile, !is_sending)) {
      Verb::receive(round, Tile(round, per_lane(next_tile)));
      next_tile += grid_blocks();
    } else if (!is_sending) {
      goes_on = false;
    } else if (const u32 tile = team.claim(kSending); tile < uniform(args.num_tiles)) {
      Verb::send(round, Tile(round, per_lane(tile)));
      team.signal(tile);
    } else {
      is_sending = false;
    }
  }

  // The last block marks the results if the round has failed, and tells the host.
  if (!team.is_last_block()) return;
  if (team.has_failed()) Verb::fail(round);
  team.conclude();
}

}  // namespace moeway
