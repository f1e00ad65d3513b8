// The steps in which a rank sorts its own tokens into the queues.
#pragma once

#include "faults.h"

namespace moeway::route {

// Checks and copies the placement, and finds the first bucket of each queue.
MOEWAY_DEVICE void read_placement(const Router& router) {
  const RouteArgs& args = router.args;
  const Tables own = router.own();
  if (!args.placement) return;
  for_each_thread(router.num_buckets(), [&](u32 bucket) {
    const i32 id = own.placement()[bucket] = args.placement[bucket];
    if (id != -1 && u32(id) >= args.num_experts) report(router, Cause::BadPlacement, bucket);
  });
  for_each_thread(args.num_queues, [&](u32 queue) {
    u32 head = kNone;
    for (u32 bucket = router.num_buckets(); bucket-- > 0;) {
      if (u32(args.placement[bucket]) == queue) head = bucket;
    }
    own.heads()[queue] = head;
  });
}

// Sets the bit of a slot's token in the slot's queue, or reports a bad id. A negative id is no
// error: the slot just has no expert.
MOEWAY_DEVICE void mark_slot(const Router& router, u32 slot) {
  const RouteArgs& args = router.args;
  const u32 queue = router.queue_of(slot), token = slot / args.routing.top_k;
  if (args.priority) router.own().wishes()[slot] = {queue, u32(args.priority[slot]) ^ 1u << 31};
  if (queue != kNone) {
    atomic_or(&router.own().marks()[router.word_of(token, queue)], 1ull << token % 64);
    if (args.priority && args.priority[slot] == kNanPriority)
      report(router, Cause::BadPriority, slot);
  } else if (args.id_type == IdType::U64 ||
             (i64(router.id_of(slot)) >= 0 && args.id_type != IdType::I32InRange)) {
    report(router, Cause::BadId, slot);
  }
}

// Marks all slots. Each block takes whole words of 64 tokens, so that it can clear them itself
// first.
MOEWAY_DEVICE void mark_tokens(const Router& router) {
  const u32 per_block = ceil_div(router.num_words(), grid_blocks());
  const u32 first = min<u64>(u64(block_idx()) * per_block, router.num_words());
  const u32 end = min(first + per_block, router.num_words());
  for_each_thread(one_block(), u64(end - first) * router.args.num_queues,
                  [&](u64 i) { router.own().marks()[router.word_of(first * 64, 0) + i] = 0; });
  block_barrier();
  const auto slots_before = [&](u32 word) {
    return min<u64>(word * 64ull * router.args.routing.top_k, router.num_slots());
  };
  for_each_thread(one_block(), slots_before(end) - slots_before(first),
                  [&](u32 i) { mark_slot(router, slots_before(first) + i); });
}

// One block counts the marks, and so fills the tables `earlier` and `counts`.
MOEWAY_DEVICE void count_marks(const Router& router) {
  // The memory is uncached, so several loads are in flight.
  constexpr u32 kInFlight = 8;
  const Tables own = router.own();
  if (thread_idx() == 0) *own.num_candidates() = 0;
  for_each_thread(one_block(), router.args.num_queues, [&](u32 queue) {
    u32 total = 0;
    for (u32 first = 0; first < router.num_words(); first += kInFlight) {
      const auto at = [&](u32 i) {
        return router.word_of(min(first + i, router.num_words() - 1) * 64, queue);
      };
      u64 bits[kInFlight];
      MOEWAY_UNROLL
      for (u32 i = 0; i < kInFlight; ++i) bits[i] = own.marks()[at(i)];
      MOEWAY_UNROLL
      for (u32 i = 0; i < kInFlight; ++i) {
        if (first + i >= router.num_words()) continue;
        own.earlier()[at(i)] = total;
        total += __builtin_popcountll(bits[i]);
      }
    }
    own.counts()[queue] = total;
  });
}

}  // namespace moeway::route
