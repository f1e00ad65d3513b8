// How a grid shares out work, and what the lanes of a wave compute together.
#pragma once

#include <moeway/hardware.h>

namespace moeway {

template <class T>
MOEWAY_DEVICE T min(T a, T b) {
  return a < b ? a : b;
}
template <class T>
MOEWAY_DEVICE T max(T a, T b) {
  return a < b ? b : a;
}
MOEWAY_DEVICE u64 saturating_sub(u64 a, u64 b) { return max(a, b) - b; }
MOEWAY_DEVICE u64 ceil_div(u64 a, u64 b) { return (a + b - 1) / b; }

template <class To, class From>
MOEWAY_DEVICE To bit_cast(From value) {
  return __builtin_bit_cast(To, value);
}

MOEWAY_DEVICE u32 lane_idx() { return afresh(thread_idx()) % kLanes; }

// The blocks that share a piece of work, and which of them this one is.
struct Crew {
  u32 block, num_blocks;
};
MOEWAY_DEVICE Crew whole_grid() { return {block_idx(), grid_blocks()}; }
MOEWAY_DEVICE Crew one_block() { return {0, 1}; }

// Calls `body(i)` for every i below `num_items`, each on one thread of the crew.
template <class Body>
MOEWAY_DEVICE void for_each_thread(Crew crew, u64 num_items, Body body) {
  const u64 stride = u64(crew.num_blocks) * block_threads();
  for (u64 i = u64(crew.block) * block_threads() + thread_idx(); i < num_items; i += stride) {
    body(i);
  }
}
template <class Body>
MOEWAY_DEVICE void for_each_thread(u64 num_items, Body body) {
  for_each_thread(whole_grid(), num_items, body);
}

// Calls `body(row, piece)` for every piece of every row, each on one whole wave of the crew.
template <class Body>
MOEWAY_DEVICE void for_each_wave(Crew crew, u32 num_rows, u32 num_pieces, Body body) {
  if (num_pieces == 0) return;
  const u32 num_waves = crew.num_blocks * (block_threads() / kLanes);
  const u32 wave = crew.block * (block_threads() / kLanes) + uniform(thread_idx() / kLanes);
  const u32 row_stride = num_waves / num_pieces, piece_stride = num_waves % num_pieces;
  u32 piece = wave % num_pieces;
  for (u32 row = wave / num_pieces; row < num_rows; row += row_stride) {
    body(row, piece);
    piece += piece_stride;
    if (piece >= num_pieces) {
      piece -= num_pieces;
      ++row;
    }
  }
}
template <class Body>
MOEWAY_DEVICE void for_each_wave(u32 num_rows, u32 num_pieces, Body body) {
  for_each_wave(whole_grid(), num_rows, num_pieces, body);
}

// The block's first wave calls `decide()`, and every thread gets what its first lane gives.
template <class Decide>
MOEWAY_DEVICE u32 from_first_wave(Decide decide) {
  MOEWAY_SHARED u32 decided;
  if (thread_idx() < kLanes) {
    const u32 value = decide();
    if (thread_idx() == 0) decided = value;
  }
  block_barrier();
  const u32 value = uniform(decided);
  block_barrier();
  return value;
}

// Publishes the block's accesses, and counts one of `num_tasks` tasks as done. Returns true in the
// block that ends the last task. That block also sets `num_done` back to zero.
MOEWAY_DEVICE bool ends_last(u32* num_done, u32 num_tasks) {
  release_fence();  // Every wave must fence its own accesses.
  block_barrier();
  return from_first_wave([&] {
    if (thread_idx() != 0) return false;
    release_fence();
    const bool is_last = atomic_add(num_done, 1u) + 1 == num_tasks;
    acquire_fence();
    if (is_last) atomic_add(num_done, -num_tasks);
    return is_last;
  });
}
MOEWAY_DEVICE bool is_last_block(u32* num_finished) {
  return ends_last(num_finished, grid_blocks());
}

// Copies a kernel's arguments to shared memory, which leaves the scalar registers to its loops.
template <class Args>
MOEWAY_DEVICE const Args& copy_to_shared(const Args& args) {
  typedef u64 Word __attribute__((may_alias));
  MOEWAY_SHARED Args copy;
  for (u32 i = thread_idx(); thread_idx() < kLanes && i < sizeof(Args) / sizeof(Word);
       i += kLanes) {
    reinterpret_cast<Word*>(&copy)[i] = reinterpret_cast<const Word*>(&args)[i];
  }
  block_barrier();
  return copy;
}

// `shuffle` for any value of four or eight bytes.
template <class T>
MOEWAY_DEVICE T from_lane(T value, u32 lane) {
  if constexpr (sizeof(T) == 4) {
    return bit_cast<T>(shuffle(bit_cast<u32>(value), lane));
  } else {
    const u64 bits = bit_cast<u64>(value);
    const u64 low = shuffle(u32(bits), lane), high = shuffle(u32(bits >> 32), lane);
    return bit_cast<T>(low | high << 32);
  }
}

// The sum of `value` over this lane and those before it.
MOEWAY_DEVICE u64 running_sum(u64 value) {
  const u32 lane = lane_idx();
  for (u32 distance = 1; distance < kLanes; distance *= 2) {
    const u64 earlier = from_lane(value, (lane - distance) % kLanes);
    if (lane >= distance) value += earlier;
  }
  return value;
}

// The sum, and the largest, of `value` over all lanes.
MOEWAY_DEVICE u64 wave_sum(u64 value) { return from_lane(running_sum(value), kLanes - 1); }
template <class T>
MOEWAY_DEVICE T wave_max(T value) {
  for (u32 distance = 1; distance < kLanes; distance *= 2) {
    value = max(value, from_lane(value, lane_idx() ^ distance));
  }
  return value;
}

MOEWAY_DEVICE u64 bits_below(u32 bit) { return (1ull << bit) - 1; }

// The lanes before this one that are in a ballot.
MOEWAY_DEVICE u32 num_lanes_before(u64 votes) {
  return __builtin_popcountll(votes & bits_below(lane_idx()));
}

// Removes the lowest bit from a ballot and returns its lane.
MOEWAY_DEVICE u32 take_lane(u64& votes) {
  const u32 lane = __builtin_ctzll(votes);
  votes &= votes - 1;
  return lane;
}

}  // namespace moeway
