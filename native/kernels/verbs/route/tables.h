// What every step of a route works with. rust/core/plan defines the plan.
//
// A *queue* is the tokens that ask for one expert, or in the rank layout for one rank, in the order
// of their ranks and then their own. Each token in it is an *entry*. A *bucket* is what the API
// calls a group: a run of rows in one rank's buffer, which holds a stretch of one queue.
#pragma once

#include "../../common/team.h"

namespace moeway::route {

// No queue, or no bucket.
constexpr u32 kNone = ~0u;

// What one slot asks for. Only a route with priorities keeps these.
struct Wish {
  u32 queue;
  u32 priority;  // Its sign bit is flipped, so that it sorts as an unsigned number.
};

struct Bucket {
  u32 queue;
  u32 begin, end;  // Its stretch of the queue.
  u32 next;        // Another bucket of the same queue, or `kNone` at the end of that list.
};

// What one rank sends to one bucket.
struct Share {
  u32 begin, end;  // A range of that rank's own entries in the queue.
  u32 num_kept;    // How many of those get a row.
  u32 first_row;   // Where those rows start in the receiver's buffer.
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

  // Peers read the first five tables after the meeting. The rest are this rank's alone.

  // [queues] the number of this rank's entries in each queue.
  MOEWAY_DEVICE u32* counts() const { return at<u32>(0); }
  // [ranks, buckets] a copy of this rank's placement.
  MOEWAY_DEVICE i32* placement() const { return at<i32>(1); }
  // [slots] what each slot asks for.
  MOEWAY_DEVICE Wish* wishes() const { return at<Wish>(2); }
  // [words, queues] a bit for each of 64 tokens, which is set if the token is in the queue.
  MOEWAY_DEVICE u64* marks() const { return at<u64>(3); }
  // [words, queues] the number of bits that are set in the queue's earlier words.
  MOEWAY_DEVICE u32* earlier() const { return at<u32>(4); }

  // [ranks + 1, queues] the number of entries that come from the ranks below each rank.
  MOEWAY_DEVICE u32* positions() const { return at<u32>(5); }
  // [queues] the first bucket that the placement gives each queue, or `kNone`.
  MOEWAY_DEVICE u32* heads() const { return at<u32>(6); }
  // [ranks, buckets] every rank's buckets, and what this rank sends to each.
  MOEWAY_DEVICE Bucket* buckets() const { return at<Bucket>(7); }
  MOEWAY_DEVICE Share* shares() const { return at<Share>(8); }
  // [ranks, buckets] what each rank sends to each of this rank's buckets.
  MOEWAY_DEVICE Share* arrivals() const { return at<Share>(9); }
  // [buckets] the first row of each of this rank's buckets, and the row where its padding starts.
  MOEWAY_DEVICE u32* starts() const { return at<u32>(10); }
  MOEWAY_DEVICE u32* ends() const { return at<u32>(11); }
  // [ranks] the rows that each rank would need in order to drop nothing.
  MOEWAY_DEVICE u32* demands() const { return at<u32>(12); }
  // [ranks + 1, slots] scratch space that waves take from as they need it, and how much is taken.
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
  // The blocks of `alignment` rows that a bucket needs. Loads and budgets are counted in these.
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

  // The queue of a slot, or `kNone` if its id is out of range or its expert is placed on no rank.
  MOEWAY_DEVICE u32 queue_of(u32 slot) const {
    const u64 id = id_of(slot);
    if (id >= args.num_experts || (args.placement && own().heads()[id] == kNone)) return kNone;
    return u32(id) / args.experts_per_queue;
  }
};

}  // namespace moeway::route
