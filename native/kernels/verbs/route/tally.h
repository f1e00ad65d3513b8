// The steps in which a rank sorts its own tokens into the queues.
#pragma once

#include "faults.h"

namespace moeway::route {

// Empties the queues, and reads the placement.
MOEWAY_DEVICE void clear(const Router& router) {
  const RouteArgs& args = router.args;
  const Tables own = router.own();
  for_each_thread(u64(router.num_words()) * args.num_queues, [&](u64 i) { own.marks()[i] = 0; });
  if (args.priority) for_each_thread(1, [&](u32) { *own.num_candidates() = 0; });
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

MOEWAY_DEVICE void mark(const Router& router) {
  const RouteArgs& args = router.args;
  for_each_thread(router.num_slots(), [&](u32 slot) {
    const u32 queue = router.queue_of(slot), token = slot / args.routing.top_k;
    if (queue != kNone) {
      atomic_or(&router.own().marks()[router.word_of(token, queue)], 1ull << token % 64);
      if (args.priority && args.priority[slot] == kNanPriority)
        report(router, Cause::BadPriority, slot);
    } else if (args.id_type == IdType::U64 ||
               (i64(router.id_of(slot)) >= 0 && args.id_type != IdType::I32InRange)) {
      report(router, Cause::BadId, slot);
    }
  });
}

MOEWAY_DEVICE void count(const Router& router) {
  const Tables own = router.own();
  for_each_thread(router.args.num_queues, [&](u32 queue) {
    u32 total = 0;
    for (u32 word = 0; word < router.num_words(); ++word) {
      const u64 at = router.word_of(word * 64, queue);
      own.earlier()[at] = total;
      total += __builtin_popcountll(own.marks()[at]);
    }
    own.counts()[queue] = total;
  });
}

}  // namespace moeway::route
