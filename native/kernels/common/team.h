// The protocol between the PEs of a call.
//
// The members meet twice, at `kOpen` and at `kClose`: each leaves a note with every other and waits
// for theirs. A PE's staging area is open to its peers between those two meetings alone, so a fast
// rank never overwrites a slow one. Notes carry the call's signature and any fault, so all members
// reach the same verdict.
//
// The members are the whole mesh, so that a fault in one expert group is raised in every one. Calls
// are counted for each pair of PEs, which lets meshes overlap in any way. A block waits only for
// notes, and the first or the last block of a grid posts those, so no grid has to be resident all
// at once.
#pragma once

#include "abi.h"
#include "grid.h"

namespace moeway {

// One block's view of a call. Every thread of the block calls each method that has a barrier.
class Team {
 public:
  MOEWAY_DEVICE explicit Team(const Call& call)
      : rank_(min(uniform(claimed_rank(call)), call.num_ranks - 1)), num_ranks_(call.num_ranks) {
    if (thread_idx() < kLanes) read_members(call);
    block_barrier();
  }

  MOEWAY_DEVICE u32 rank() const { return rank_; }
  MOEWAY_DEVICE u32 num_ranks() const { return num_ranks_; }

  // Whether a fault keeps this PE away from the meetings, and from the staging areas.
  MOEWAY_DEVICE bool absent() const { return uniform(shared().absence) != kPresent; }

  // The staging area of a rank of this PE's group.
  MOEWAY_DEVICE u8* staging(u32 rank) const { return shared().stagings[rank]; }

  // Any thread reports a bad operand with a nonzero code. The last block reads the largest.
  MOEWAY_DEVICE void report(u64 code) const { atomic_max(&state().found, code); }
  MOEWAY_DEVICE u64 reported() const { return atomic_load(&state().found); }

  MOEWAY_DEVICE Fault own_fault(FaultKind kind, u64 value, u64 expected, u64 location) const {
    Fault fault = member_fault(kind, shared().group * num_ranks_ + rank_);
    fault.value = value;
    fault.expected = expected;
    fault.location = location;
    return fault;
  }

  // Leaves this PE's note with every member. One block of the grid does so.
  MOEWAY_DEVICE void post(Meeting meeting, Fault fault, Remark remark = {}) const {
    if (absent()) return;
    if (state().fault.kind != FaultKind::None) fault = state().fault;
    if (const u32 missing = atomic_load(&state().missing)) fault = missing_fault(missing);
    // A note with no fault has an id too, which `verdict` gives to a mismatch.
    if (fault.id == 0) fault.id = call().serial * kMaxPes + call().pe;
    for (u32 i = thread_idx(); i < shared().size; i += block_threads()) {
      Note& note = shared().members[i].mailbox->notes[meeting][call().pe];
      MOEWAY_UNROLL
      for (u32 word = 0; word < kSignatureWords; ++word) {
        note.signature[word] = call().signature[word];
      }
      note.remark = remark;
      note.fault = fault;
      release_fence();
      store_flag(&note.call, shared().members[i].call);
    }
  }

  // Waits for every member's note. Returns whether they all came, agree, and carry no fault.
  MOEWAY_DEVICE bool await(Meeting meeting) const {
    if (absent()) return false;
    for (u32 i = thread_idx(); i < shared().size; i += block_threads()) {
      const auto came = [&] {
        return load_flag(&note(meeting, i).call) >= shared().members[i].call;
      };
      const auto over = [&] { return came() || atomic_load(&state().missing) != 0; };
      const FaultKind reason =
          wait_for(call().status, call().timeout_ticks, shared().members[i].pe, over);
      if (reason != FaultKind::None) give_up(reason, i);
      if (atomic_load(&state().missing) != 0) object(kMissing, i);
      acquire_fence();
    }
    if (objection() >> kMemberBits == kMissing) return false;

    for (u32 i = thread_idx(); i < shared().size; i += block_threads()) {
      const FaultKind kind = note(meeting, i).fault.kind;
      if (kind != FaultKind::None) object(is_final(kind) ? kBroken : kFaulty, i);
      if (first_difference(meeting, i) < kSignatureWords) object(kDiffers, i);
    }
    return objection() == 0;
  }

  // The largest of each word of the remarks at a meeting that has been awaited. A wave calls it.
  MOEWAY_DEVICE Remark largest_remark(Meeting meeting) const {
    Remark largest = {};
    for (u32 i = lane_idx(); i < shared().size; i += kLanes) {
      const Remark remark = note(meeting, i).remark;
      largest = {largest.is_flagged | remark.is_flagged, max(largest.demand, remark.demand)};
    }
    return {ballot(largest.is_flagged) != 0, wave_max(largest.demand)};
  }

  MOEWAY_DEVICE bool is_last_block() const { return moeway::is_last_block(&state().finished); }

  // Ends the round and tells the host. The last block calls it, after it has awaited `kClose`.
  MOEWAY_DEVICE void conclude() const {
    if (!absent()) {
      for (u32 i = thread_idx(); i < shared().size; i += block_threads()) {
        state().calls[shared().members[i].pe] = shared().members[i].call;
      }
    }
    release_fence();
    block_barrier();
    if (thread_idx() != 0) return;
    state().found = 0;
    const Fault fault = verdict();
    if (fault.kind != FaultKind::None) {
      state().fault = fault;
      call().status->fault = fault;
    }
    release_fence();
    if (is_final(fault.kind)) store_flag(&call().status->broken, 1u);
    store_flag(&call().status->completed, call().serial);
  }

 private:
  // Objections and missing members are ranked by one word: the gravest, then the lowest member.
  static constexpr u32 kMemberBits = 16, kMemberMask = (1u << kMemberBits) - 1;
  enum Gravity : u32 { kDiffers = 1, kFaulty, kBroken, kMissing };
  enum Absence : u32 { kPresent, kEarlierFault, kBadMembers };

  struct Member {
    Mailbox* mailbox;
    u64 call;  // The number of this call among those between the two PEs.
    u32 pe;
  };

  // What only the meetings need is kept here, which leaves the scalar registers to the copies.
  struct Shared {
    Member members[kMaxPes];
    u8* stagings[kMaxPes];
    Call call;
    const Mailbox* inbox;
    u32 group, size, absence, objection;
  };

  MOEWAY_DEVICE static Shared& shared() {
    MOEWAY_SHARED Shared memory;
    return memory;
  }
  MOEWAY_DEVICE static const Call& call() { return shared().call; }
  MOEWAY_DEVICE static State& state() { return *call().state; }

  MOEWAY_DEVICE static u32 claimed_rank(const Call& call) {
    return call.place ? call.place[0] : call.pe;
  }

  // One wave looks up the members. The table and the place come from the program, so each entry
  // must be a PE of the world, and this PE must be at its place and nowhere else.
  MOEWAY_DEVICE static void read_members(const Call& call) {
    const u32 rank = claimed_rank(call), group = call.place ? call.place[1] : 0;
    const u32 size = call.num_groups * call.num_ranks, first = group * call.num_ranks;
    u8* const own_heap = call.state->heaps[call.pe];
    bool is_bad = rank >= call.num_ranks || group >= call.num_groups;
    for (u32 i = thread_idx(); i < size; i += kLanes) {
      const u32 entry = call.members ? call.members[i] : i, pe = min(entry, kMaxPes - 1);
      u8* heap = call.state->heaps[pe];
      is_bad |= pe != entry || !heap || (pe == call.pe) != (i == first + rank);
      shared().members[i] = {reinterpret_cast<Mailbox*>(heap), call.state->calls[pe] + 1, pe};
      if (i - first < call.num_ranks) shared().stagings[i - first] = heap + call.staging;
    }
    const bool any_is_bad = ballot(is_bad) != 0;
    if (thread_idx() != 0) return;
    const FaultKind earlier = call.state->fault.kind;
    const bool stays_away = is_final(earlier) || (earlier != FaultKind::None && call.round);
    shared().absence = stays_away ? kEarlierFault : any_is_bad ? kBadMembers : kPresent;
    shared().call = call;
    shared().inbox = reinterpret_cast<Mailbox*>(own_heap);
    shared().group = group;
    shared().size = size;
    shared().objection = 0;
  }

  MOEWAY_DEVICE static u32 ranked(u32 gravity, u32 member) {
    return gravity << kMemberBits | (kMemberMask - member);
  }
  MOEWAY_DEVICE static u32 member_of(u32 word) { return kMemberMask - (word & kMemberMask); }

  MOEWAY_DEVICE void give_up(FaultKind reason, u32 member) const {
    atomic_max(&state().missing, ranked(u32(reason), member));
  }
  MOEWAY_DEVICE static void object(Gravity gravity, u32 member) {
    shared_max(&shared().objection, ranked(gravity, member));
  }

  // The block's gravest objection so far, the same in every thread.
  MOEWAY_DEVICE static u32 objection() {
    block_barrier();
    const u32 word = uniform(shared().objection);
    block_barrier();
    return word;
  }

  MOEWAY_DEVICE const Note& note(Meeting meeting, u32 member) const {
    return shared().inbox->notes[meeting][shared().members[member].pe];
  }

  // The first word in which a member's signature is not the first member's.
  MOEWAY_DEVICE u32 first_difference(Meeting meeting, u32 member) const {
    const Note &theirs = note(meeting, member), &first = note(meeting, 0);
    u32 differing = 1u << kSignatureWords;
    MOEWAY_UNROLL
    for (u32 word = 0; word < kSignatureWords; ++word) {
      differing |= u32(theirs.signature[word] != first.signature[word]) << word;
    }
    return __builtin_ctz(differing);
  }

  MOEWAY_DEVICE Fault member_fault(FaultKind kind, u32 member) const {
    Fault fault = {};
    fault.kind = kind;
    fault.verb = call().signature[0];
    fault.rank = member % call().num_ranks;
    fault.group = member / call().num_ranks;
    fault.num_groups = call().num_groups;
    return fault;
  }

  MOEWAY_DEVICE Fault missing_fault(u32 missing) const {
    return member_fault(FaultKind(missing >> kMemberBits), member_of(missing));
  }

  MOEWAY_DEVICE Fault verdict() const {
    if (shared().absence == kEarlierFault) return {};
    if (shared().absence == kBadMembers) return own_fault(FaultKind::BadMembers, call().pe, 0, 0);
    if (const u32 missing = atomic_load(&state().missing)) return missing_fault(missing);
    if (shared().objection == 0) return {};
    const u32 member = member_of(shared().objection);
    if (shared().objection >> kMemberBits != kDiffers) return note(kClose, member).fault;
    Fault fault = member_fault(FaultKind::Mismatch, member);
    fault.verb = note(kClose, 0).signature[0];
    fault.id = note(kClose, 0).fault.id;
    const u32 word = first_difference(kClose, member);
    fault.location = word;
    fault.value = note(kClose, member).signature[word];
    fault.expected = note(kClose, 0).signature[word];
    return fault;
  }

  u32 rank_, num_ranks_;
};

}  // namespace moeway
