// dispatch: each token is pushed once to every rank that wants it, into a place of its own in that
// rank's staging area. The receiver then spreads the staged tokens over its rows.

#include "../common/rows.h"
#include "routing.h"

namespace moeway::dispatch {

MOEWAY_DEVICE u64 staged_at(const DispatchArgs& args, const Payload& payload, u32 rank, u32 token) {
  const u64 index = rank * (args.tokens.end - args.tokens.begin) + (token - args.tokens.begin);
  return payload.staged_offset + index * payload.staged_row_bytes;
}

// This rank's tokens in the round's window.
MOEWAY_DEVICE u32 num_own_tokens(const DispatchArgs& args) {
  const u64 end = min<u64>(args.tokens.end, args.routing.num_tokens);
  return end - min(args.tokens.begin, end);
}

// Calls `send(row)` with the token's staged row on each rank that it goes to. A row that stays on
// this rank unchanged is not staged.
template <class Send>
MOEWAY_DEVICE void for_each_destination(const DispatchArgs& args, const Team& team,
                                        const Payload& payload, u32 token, Send send) {
  const Slot* slots = args.routing.slots + u64(token) * args.routing.top_k;
  for (u32 first = 0; first < team.num_ranks(); first += kLanes) {
    const u32 rank = first + lane_idx();
    bool wanted = false;
    for (u32 k = 0; k < args.routing.top_k; ++k) wanted |= u32(slots[k].rank) == rank;
    wanted &= rank < team.num_ranks() && (rank != team.rank() || payload.wire != Wire::None);
    for (u64 ranks = ballot(wanted); ranks != 0;) {
      send(team.staging(first + take_lane(ranks)) + staged_at(args, payload, team.rank(), token));
    }
  }
}

// The bytes of a row in the round's window.
MOEWAY_DEVICE u64 window_bytes(const DispatchArgs& args, const Payload& payload) {
  return saturating_sub(min(args.bytes.end, payload.row_bytes), args.bytes.begin);
}

MOEWAY_DEVICE void send_bytes(const DispatchArgs& args, const Team& team, const Payload& payload) {
  const u64 num_bytes = window_bytes(args, payload);
  for_each_wave(num_own_tokens(args), Piece::count(num_bytes), [&](u32 i, u32 index) {
    const u32 token = args.tokens.begin + i;
    Piece piece(num_bytes, index);
    piece.load(payload.input + token * payload.row_bytes + args.bytes.begin);
    for_each_destination(args, team, payload, token, [&](u8* row) { piece.store(row); });
  });
}

template <class Staged>
MOEWAY_DEVICE void send_quantised(const DispatchArgs& args, const Team& team,
                                  const Payload& payload) {
  using F = typename Staged::Format;
  const u64 width = payload.row_bytes / sizeof(typename F::Bits);
  for_each_wave(num_own_tokens(args), Share::num_steps(width), [&](u32 i, u32 step) {
    const u32 token = args.tokens.begin + i;
    const Share share(width, step);
    Plain<F> plain;
    plain.load(payload.input + token * payload.row_bytes, share);
    Staged staged;
    staged.encode(plain);
    for_each_destination(args, team, payload, token, [&](u8* row) { staged.store(row, share); });
  });
}

// Sends each row's scale: the sum of the weights of its slots, in the order of k.
template <class Wide>
MOEWAY_DEVICE void send_scales(const DispatchArgs& args, const Team& team) {
  const u32 top_k = args.routing.top_k;
  for_each_thread(u64(num_own_tokens(args)) * top_k, [&](u32 i) {
    const u64 first = (args.tokens.begin + i / top_k) * top_k;
    const Slot* slots = args.routing.slots + first;
    const Wide* weights = static_cast<const Wide*>(args.weights) + first;
    const Slot slot = slots[i % top_k];
    if (!is_kept(team, args.routing, slot) || !is_first_of_its_row(slots, i % top_k)) return;
    Wide scale = 0;
    for (u32 k = i % top_k; k < top_k; ++k) {
      if (slots[k] == slot) scale += weights[k];
    }
    reinterpret_cast<Wide*>(team.staging(slot.rank))[slot.row] = scale;
  });
}

MOEWAY_KERNEL(moeway_dispatch_send, DispatchArgs) {
  const Team team(args.call);
  if (block_idx() == 0) team.post(kOpen, {});
  check_routing(team, args.routing, args.routing.capacity);

  if (team.await(kOpen)) {
    if (args.weights && args.payloads[0].real == Real::F64) send_scales<double>(args, team);
    if (args.weights && args.payloads[0].real != Real::F64) send_scales<float>(args, team);
    for (u32 i = 0; i < args.num_payloads; ++i) {
      const Payload payload = args.payloads[i];
      if (payload.wire == Wire::None) send_bytes(args, team, payload);
      with_staged_share(payload, [&]<class Staged>(const Staged&) {
        if constexpr (Staged::kQuantised) send_quantised<Staged>(args, team, payload);
      });
    }
  }
  if (team.is_last_block()) team.post(kClose, routing_fault(team));
}

// What a round does for one row of the result.
struct Arrival {
  bool writes;      // Padding is written by the first round, a token by the round that sent it.
  const u8* input;  // Null for padding.
};

MOEWAY_DEVICE Arrival arrival_of(const DispatchArgs& args, const Team& team, const Payload& payload,
                                 u32 row) {
  const Origin origin = origin_of(team, args.routing, row);
  if (!origin.is_token) return {args.tokens.begin == 0, nullptr};
  if (origin.token < args.tokens.begin || origin.token >= args.tokens.end) return {};
  if (origin.rank == team.rank() && payload.wire == Wire::None) {
    return {true, payload.input + origin.token * payload.row_bytes + args.bytes.begin};
  }
  return {true, team.staging(team.rank()) + staged_at(args, payload, origin.rank, origin.token)};
}

MOEWAY_DEVICE void receive_bytes(const DispatchArgs& args, const Team& team,
                                 const Payload& payload) {
  const u64 num_bytes = window_bytes(args, payload);
  for_each_wave(args.routing.capacity, Piece::count(num_bytes), [&](u32 row, u32 index) {
    const Arrival arrival = arrival_of(args, team, payload, row);
    if (!arrival.writes) return;
    Piece piece(num_bytes, index, payload.padding);
    if (arrival.input) piece.load(arrival.input);
    piece.store(payload.output + row * payload.row_bytes + args.bytes.begin);
  });
}

// Restores and scales the rows on their way out of the staging area.
template <class Staged>
MOEWAY_DEVICE void receive_numbers(const DispatchArgs& args, const Team& team,
                                   const Payload& payload) {
  using F = typename Staged::Format;
  using Wide = typename F::Wide;
  const u64 width = payload.row_bytes / sizeof(typename F::Bits);
  const Wide* scales = reinterpret_cast<const Wide*>(team.staging(team.rank()));
  for_each_wave(args.routing.capacity, Share::num_steps(width), [&](u32 row, u32 step) {
    const Arrival arrival = arrival_of(args, team, payload, row);
    if (!arrival.writes) return;
    const Share share(width, step);
    Plain<F> result;
    if (arrival.input) {
      Staged staged;
      staged.load(arrival.input, share);
      const Wide scale = args.weights ? scales[row] : 1;
      MOEWAY_UNROLL
      for (u32 i = 0; i < kPerLane; ++i) result.set(i, scale * staged.get(i));
    }
    result.store(payload.output + row * payload.row_bytes, share);
  });
}

MOEWAY_KERNEL(moeway_dispatch_receive, DispatchArgs) {
  const Team team(args.call);
  const bool arrived = team.await(kClose);
  for (u32 i = 0; i < args.num_payloads; ++i) {
    const Payload payload = args.payloads[i];
    if (!arrived) {
      poison(payload.output, args.routing.capacity * payload.row_bytes, payload.poison);
    } else if (payload.real == Real::Bytes) {
      receive_bytes(args, team, payload);
    } else {
      with_staged_share(payload, [&]<class Staged>(const Staged&) {
        receive_numbers<Staged>(args, team, payload);
      });
    }
  }
  if (team.is_last_block()) team.conclude();
}

}  // namespace moeway::dispatch
