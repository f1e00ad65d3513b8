// What every step of a route works with. rust/core/plan explains queues, buckets and entries.
#pragma once

#include "../../common/team.h"

namespace moeway::route {

// No queue, or no bucket.
constexpr u32 kNone = ~0u;

// What one slot asks for. Only a route with priorities keeps these.
struct Wish {
  u32 queue;
  u32 priority;  // In the order of unsigned numbers.
};

struct Bucket {
  u32 queue;
  u32 begin, end;  // Its stretch of the queue.
  u32 next;        // Another bucket of the same queue.
};

// What one rank sends to one bucket. It counts among that rank's entries in the queue.
struct Share {
  u32 begin, end;
  u32 num_kept;
  u32 first_row;
};

// An entry that competes for a row.
struct Candidate {
  u32 token;
  u32 priority;
};

// The tables in one rank's staging area. A queue has one bit for each token, so a repeated id
// counts once, and a token's place among the rank's entries is the number of bits before its own.
class Tables {
 public:
  MOEWAY_DEVICE Tables(const RouteArgs& args, u8* staging) : args_(args), staging_(staging) {}

  // Peers read the first five after the meeting.
  // [queues] this rank's entries in each.
  MOEWAY_DEVICE u32* counts() const { return at<u32>(0); }
  // [ranks, buckets] a copy of the operand.
  MOEWAY_DEVICE i32* placement() const { return at<i32>(1); }
  // [slots]
  MOEWAY_DEVICE Wish* wishes() const { return at<Wish>(2); }
  // [words, queues] the bits of 64 tokens, and the number of bits in the queue's earlier words.
  MOEWAY_DEVICE u64* marks() const { return at<u64>(3); }
  MOEWAY_DEVICE u32* earlier() const { return at<u32>(4); }

  // [ranks + 1, queues] the entries of the lower ranks.
  MOEWAY_DEVICE u32* positions() const { return at<u32>(5); }
  // [queues] the first bucket that the placement gives each.
  MOEWAY_DEVICE u32* heads() const { return at<u32>(6); }
  // [ranks, buckets], and this rank's share of each.
  MOEWAY_DEVICE Bucket* buckets() const { return at<Bucket>(7); }
  MOEWAY_DEVICE Share* shares() const { return at<Share>(8); }
  // [ranks, buckets] each rank's share of this rank's buckets.
  MOEWAY_DEVICE Share* arrivals() const { return at<Share>(9); }
  // [buckets] the first row of each of this rank's, and where its padding starts.
  MOEWAY_DEVICE u32* starts() const { return at<u32>(10); }
  MOEWAY_DEVICE u32* ends() const { return at<u32>(11); }
  // [ranks] the rows that each would need.
  MOEWAY_DEVICE u32* demands() const { return at<u32>(12); }
  // [ranks + 1, slots] room that waves take from as they need it, and how much they have taken.
  MOEWAY_DEVICE Candidate* candidates() const { return at<Candidate>(13); }
  MOEWAY_DEVICE u32* num_candidates() const { return at<u32>(14); }

 private:
  template <class T>
  MOEWAY_DEVICE T* at(u32 table) const {
    return reinterpret_cast<T*>(staging_ + args_.tables[table]);
  }

  const RouteArgs& args_;
  u8* staging_;
};

// One rank's view of a route.
struct Router {
  const RouteArgs& args;
  const Team& team;

  MOEWAY_DEVICE Tables of(u32 rank) const { return Tables(args, team.staging(rank)); }
  MOEWAY_DEVICE Tables own() const { return of(team.rank()); }

  MOEWAY_DEVICE u32 num_slots() const { return args.routing.num_tokens * args.routing.top_k; }
  MOEWAY_DEVICE u32 num_words() const { return ceil_div(args.routing.max_tokens, 64); }
  MOEWAY_DEVICE u32 num_buckets() const { return args.buckets_per_rank * team.num_ranks(); }
  MOEWAY_DEVICE u64 word_of(u32 token, u32 queue) const {
    return u64(token / 64) * args.num_queues + queue;
  }
  MOEWAY_DEVICE u32 num_blocks(const Bucket& bucket) const {
    return (bucket.end - bucket.begin + args.alignment - 1) / args.alignment;
  }

  // The entries of a queue that come from the ranks below `rank`.
  MOEWAY_DEVICE u32& position(u32 rank, u32 queue) const {
    return own().positions()[u64(rank) * args.num_queues + queue];
  }

  // The bucket from which `next` leads to the others of a queue.
  MOEWAY_DEVICE u32 first_bucket(u32 queue) const {
    if (args.placement) return own().heads()[queue];
    return queue / args.queues_per_rank * args.buckets_per_rank + queue % args.queues_per_rank;
  }

  MOEWAY_DEVICE u64 id_of(u32 slot) const {
    if (args.id_type == IdType::I32 || args.id_type == IdType::I32InRange)
      return i64(static_cast<const i32*>(args.ids)[slot]);
    if (args.id_type == IdType::U32) return static_cast<const u32*>(args.ids)[slot];
    return static_cast<const u64*>(args.ids)[slot];
  }

  // An id that is out of range, or placed nowhere, has none.
  MOEWAY_DEVICE u32 queue_of(u32 slot) const {
    const u64 id = id_of(slot);
    if (id >= args.num_experts || (args.placement && own().heads()[id] == kNone)) return kNone;
    return u32(id) / args.experts_per_queue;
  }
};

}  // namespace moeway::route
