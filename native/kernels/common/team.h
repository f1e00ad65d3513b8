// The protocol between the PEs of a call, which are its *members*.
//
// The members *meet*: each leaves a *note* with every other, and waits for theirs. A note carries
// the call's signature and any fault, so all members agree on whether the call has failed. Rows
// that are pushed after the note are followed by a flag for each tile, called a *signal*.
//
// Rows and tables are written to a *staging area*, of which every heap has three. Calls between all
// PEs of the world take the first two in turn, and meet once. A PE that has every note of call n
// knows that all have ended call n - 1, so in call n + 1 it may reuse the area of n - 1 without
// asking. The members of a call between fewer PEs cannot know which other calls their peers are
// still in. Such a call takes the third area, which a PE's peers touch only between its first note
// and the end of its call. That costs a second meeting.
//
// The members are the whole mesh, so that a fault in one expert group is raised in every one. Calls
// are counted for each pair of PEs, which lets meshes overlap in any way.
#pragma once

#include "abi.h"
#include "grid.h"

namespace moeway {

// One block's view of a call. Every thread of the block calls each method that has a barrier.
class Team {
 public:
  // `call` is in shared memory; see `copy_to_shared`.
  MOEWAY_DEVICE explicit Team(const Call& call) : call_(call) {
    if (thread_idx() < kLanes) read_members();
    block_barrier();
  }

  MOEWAY_DEVICE u32 rank() const { return shared().rank; }
  MOEWAY_DEVICE u32 num_ranks() const { return call_.num_ranks; }
  MOEWAY_DEVICE bool is_whole_world() const { return uniform(num_members() == call_.num_pes); }

  // Whether a fault keeps this PE away from the meetings, and from the staging areas.
  MOEWAY_DEVICE bool absent() const { return uniform(shared().absence) != kPresent; }

  // The room for rows and tables in the staging area of a rank of this PE's group.
  MOEWAY_DEVICE u8* staging(u32 rank) const { return shared().stagings[rank]; }

  // Any thread may report a bad operand, with a nonzero code that the verb defines. Only the
  // largest code is kept, and the block that finishes last reads it.
  MOEWAY_DEVICE void report(u64 code) const { atomic_max(&state().found, code); }
  MOEWAY_DEVICE u64 reported() const { return atomic_load(&state().found); }

  // A fault that names this PE's rank and group.
  MOEWAY_DEVICE Fault own_fault(FaultKind kind, u64 value, u64 expected, u64 location) const {
    Fault fault = member_fault(kind, shared().first + rank());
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
    // A note with no fault has an id too. A fault that is found after the meeting takes the id in
    // the first member's note, so that it has the same one on every member.
    if (fault.id == 0) fault.id = (state().num_rounds + 1) * kMaxPes + call_.pe;
    for (u32 i = thread_idx(); i < num_members(); i += block_threads()) {
      const Member member = shared().members[i];
      Note& note = member.mailbox->notes[member.call % 2][meeting][call_.pe];
      MOEWAY_UNROLL
      for (u32 word = 0; word < kSignatureWords; ++word) {
        note.signature[word] = call_.signature[word];
      }
      note.area = area();
      note.is_flagged = remark.is_flagged;
      note.demand = remark.demand;
      note.fault = fault;
      release_fence();
      store_flag(&note.call, member.call);
    }
  }

  // Whether `await` would not have to wait.
  MOEWAY_DEVICE bool has_met(Meeting meeting) const {
    return from_first_wave([&] {
      return holds_for_all(num_members(), [&](u32 member) { return has_note(meeting, member); });
    });
  }

  // Waits for every member's note. Returns whether they all came, agree, and carry no fault.
  MOEWAY_DEVICE bool await(Meeting meeting) const {
    if (absent()) return false;
    if (thread_idx() == 0) shared().meeting = meeting;

    // Wait for the notes.
    for (u32 i = thread_idx(); i < num_members(); i += block_threads()) {
      if (!wait(i, [&] { return has_note(meeting, i); })) add_objection(kMissing, i);
      acquire_fence();
    }
    if (objection() >> kMemberBits == kMissing) return false;

    // Look for a fault in each note, and compare it with the first member's.
    for (u32 i = thread_idx(); i < num_members(); i += block_threads()) {
      const FaultKind kind = note(meeting, i).fault.kind;
      if (kind != FaultKind::None) add_objection(is_final(kind) ? kBroken : kFaulty, i);
      if (first_difference(meeting, i) < kSignatureWords) add_objection(kDiffers, i);
      if (note(meeting, i).area != note(meeting, 0).area) add_objection(kAstray, i);
    }
    return objection() == 0;
  }

  // The largest value of each field over all members' remarks, at a meeting that has been awaited.
  // A whole wave calls it.
  MOEWAY_DEVICE Remark largest_remark(Meeting meeting) const {
    Remark largest = {};
    for (u32 i = lane_idx(); i < num_members(); i += kLanes) {
      const Note& theirs = note(meeting, i);
      largest = {largest.is_flagged | theirs.is_flagged, max(largest.demand, theirs.demand)};
    }
    return {ballot(largest.is_flagged) != 0, wave_max(largest.demand)};
  }

  // Tells every rank of the group that what this block has staged for a tile has landed.
  MOEWAY_DEVICE void signal(u32 tile) const {
    release_uncached();  // Every wave must fence its own rows.
    block_barrier();
    for (u32 to = thread_idx(); to < num_ranks(); to += block_threads()) {
      store_flag(signal_at(to, rank(), tile), stamp(to, call_.pe));
    }
  }

  // Whether every rank of the group has signalled a tile. With `waits`, it returns false only after
  // a wait has failed.
  MOEWAY_DEVICE bool has_heard(u32 tile, bool waits) const {
    return from_first_wave([&] {
      const bool heard = holds_for_all(num_ranks(), [&](u32 from) {
        const u32 member = shared().first + from;
        const u64 expected = stamp(from, shared().members[member].pe);
        const auto came = [&] { return load_flag(signal_at(rank(), from, tile)) == expected; };
        return waits ? wait(member, came) : came();
      });
      if (heard) acquire_fence();
      return heard;
    });
  }

  // Takes the next task of a duty that no block has taken, and returns its number, from zero up.
  MOEWAY_DEVICE u32 claim(Duty duty) const {
    return from_first_wave(
        [&] { return thread_idx() == 0 ? take_number(&state().claimed[duty]) : 0; });
  }

  // Each counts a task of `kPreparing`, or a block, as done, and returns whether it was the last.
  MOEWAY_DEVICE bool prepared_last(u32 num_tasks) const {
    return ends_last(&state().prepared, num_tasks);
  }
  MOEWAY_DEVICE bool is_last_block() const { return moeway::is_last_block(&state().finished); }

  // Whether the round has failed. The last block asks, after it has awaited the last meeting.
  MOEWAY_DEVICE bool has_failed() const {
    return absent() || uniform(shared().objection | atomic_load(&state().missing)) != 0;
  }

  // Ends the round and tells the host. The last block calls it. `found` is a fault that every
  // member has found by itself after the meeting, if there is one. An earlier fault of this PE is
  // kept, because the host may not have seen it yet, unless the new one is final or `replaces` is
  // set.
  MOEWAY_DEVICE void conclude(Fault found = {}, bool replaces = false) const {
    // Count the call with each member.
    if (!absent()) {
      for (u32 i = thread_idx(); i < num_members(); i += block_threads()) {
        state().calls[shared().members[i].pe] = shared().members[i].call;
      }
    }
    release_fence();
    block_barrier();
    if (thread_idx() != 0) return;

    // Reset the state for the next round.
    const Fault fault = verdict(found);
    state().num_whole_calls += !absent() && num_members() == call_.num_pes;
    state().found = state().claimed[kPreparing] = state().claimed[kSending] = state().running = 0;

    // Tell the host of any fault, and then that the round has ended.
    Status& status = *call_.status;
    if (fault.kind != FaultKind::None) {
      if (replaces || is_final(fault.kind) || state().fault.kind == FaultKind::None) {
        state().fault = fault;
      }
      publish(state().fault, status.fault);
    }
    release_fence();
    if (is_final(fault.kind)) store_flag(&status.broken, 1u);
    store_flag(&status.num_ended, ++state().num_rounds);
    if (call_.serial != 0) store_flag(&status.completed, call_.serial);
  }

 private:
  // An *objection* is a reason to fail the call that a meeting has shown. It is packed into one
  // word with the member that it is about, and so is a failed wait. The largest word wins, which is
  // that of the gravest reason, and then of the lowest member.
  static constexpr u32 kMemberBits = 16, kMemberMask = (1u << kMemberBits) - 1;
  enum Gravity : u32 {
    kAstray = 1,  // The member has chosen another staging area than the first member.
    kDiffers,     // Its signature is not the first member's.
    kFaulty,      // Its note carries a fault.
    kBroken,      // Its note carries a fault that is final.
    kMissing,     // Its note has not come.
  };
  enum Absence : u32 { kPresent, kEarlierFault, kBadMembers };

  struct Member {
    Mailbox* mailbox;
    u64 call;  // The number of this call among those between the two PEs.
    u32 pe;
  };

  // The block keeps this in shared memory, which leaves the scalar registers to the copies.
  struct Shared {
    Member members[kMaxPes];
    u8* stagings[kMaxPes];
    const Mailbox* inbox;
    u32 rank, first;  // `first` is the member that is rank 0 of this PE's group.
    u32 absence, objection;
    Meeting meeting;  // The last that was awaited.
  };

  // The timeout is in host memory, so it is read only once a wait has become long.
  struct Timeout {
    const Status* status;
    MOEWAY_DEVICE explicit operator u64() const { return load_flag(&status->timeout_ticks); }
  };

  MOEWAY_DEVICE static Shared& shared() {
    MOEWAY_SHARED Shared memory;
    return memory;
  }
  MOEWAY_DEVICE State& state() const { return *call_.state; }
  MOEWAY_DEVICE u32 num_members() const { return call_.num_groups * call_.num_ranks; }
  MOEWAY_DEVICE u32 area() const {
    return num_members() == call_.num_pes ? state().num_whole_calls % 2 : 2;
  }

  // Whether `holds(i)` for every i below `num_items`. A wave calls it.
  template <class Holds>
  MOEWAY_DEVICE static bool holds_for_all(u32 num_items, Holds holds) {
    bool so_far = true;
    for (u32 i = lane_idx(); i < num_items; i += kLanes) so_far &= holds(i);
    return ballot(!so_far) == 0;
  }

  // One wave looks up the members. The table and the place come from the program, so each entry
  // must be a PE of the world, and this PE must be at its place and nowhere else.
  MOEWAY_DEVICE void read_members() const {
    // Find this PE's rank and group.
    u32 own = 0;
    for (u32 i = 0; !call_.place && i < num_members(); ++i) {
      own = call_.listed[i] == call_.pe ? i : own;
    }
    const u32 rank = call_.place ? call_.place[0] : own % num_ranks();
    const u32 group = call_.place ? call_.place[1] : own / num_ranks(), first = group * num_ranks();

    // Look up and check each member.
    const u64 staging = call_.staging + area() * call_.area_bytes + call_.signal_bytes;
    const bool is_good = holds_for_all(num_members(), [&](u32 i) {
      const u32 entry = call_.members ? call_.members[i] : call_.listed[i];
      const u32 pe = min(entry, kMaxPes - 1);
      u8* heap = state().heaps[pe];
      shared().members[i] = {reinterpret_cast<Mailbox*>(heap), state().calls[pe] + 1, pe};
      if (i - first < num_ranks()) shared().stagings[i - first] = heap + staging;
      return pe == entry && heap && (pe == call_.pe) == (i == first + rank);
    });
    if (thread_idx() != 0) return;

    // Decide whether this PE takes part. It skips the later rounds of a call that has failed.
    const FaultKind earlier = state().fault.kind;
    const bool stays_away = is_final(earlier) || (earlier != FaultKind::None && call_.round);
    const bool is_placed = is_good && rank < num_ranks() && group < call_.num_groups;
    shared().absence = stays_away ? kEarlierFault : is_placed ? kPresent : kBadMembers;
    shared().inbox = reinterpret_cast<Mailbox*>(state().heaps[call_.pe]);
    shared().rank = min(rank, num_ranks() - 1);
    shared().first = first;
    shared().objection = 0;

    // Mark the round as begun.
    if (block_idx() == 0) store_flag(&call_.status->num_begun, state().num_rounds + 1);
    // A stream runs one round at a time, but a graph of XLA's may be set to run several.
    const u32 running = atomic_swap(&state().running, call_.mark);
    if (running != 0 && running != call_.mark) give_up(FaultKind::Overlapped, first + rank);
  }

  MOEWAY_DEVICE static u32 ranked(u32 gravity, u32 member) {
    return gravity << kMemberBits | (kMemberMask - member);
  }
  MOEWAY_DEVICE static u32 member_of(u32 word) { return kMemberMask - (word & kMemberMask); }

  // Records why the grid cannot go on with the call. That ends all its waits.
  MOEWAY_DEVICE void give_up(FaultKind reason, u32 member) const {
    atomic_max(&state().missing, ranked(u32(reason), member));
  }
  MOEWAY_DEVICE static void add_objection(Gravity gravity, u32 member) {
    shared_max(&shared().objection, ranked(gravity, member));
  }

  // Waits until `came()` holds, which depends on `member`. Once any wait of the grid has failed,
  // all do.
  template <class Came>
  MOEWAY_DEVICE bool wait(u32 member, Came came) const {
    const auto over = [&] { return came() || atomic_load(&state().missing) != 0; };
    const FaultKind reason =
        wait_for(call_.status, Timeout{call_.status}, shared().members[member].pe, over);
    if (reason != FaultKind::None) give_up(reason, member);
    return atomic_load(&state().missing) == 0;
  }

  // The block's gravest objection so far, the same in every thread.
  MOEWAY_DEVICE static u32 objection() {
    block_barrier();
    const u32 word = uniform(shared().objection);
    block_barrier();
    return word;
  }

  MOEWAY_DEVICE const Note& note(Meeting meeting, u32 member) const {
    return shared()
        .inbox->notes[shared().members[member].call % 2][meeting][shared().members[member].pe];
  }
  MOEWAY_DEVICE bool has_note(Meeting meeting, u32 member) const {
    return load_flag(&note(meeting, member).call) == shared().members[member].call;
  }

  MOEWAY_DEVICE u64* signal_at(u32 to, u32 from, u32 tile) const {
    return reinterpret_cast<u64*>(staging(to) - call_.signal_bytes) + tile * num_ranks() + from;
  }
  // The value that PE `sender` stores as its signal in this call between this PE and `rank`. It
  // differs from every signal that an earlier call has left, so none has to be cleared.
  MOEWAY_DEVICE u64 stamp(u32 rank, u32 sender) const {
    return shared().members[shared().first + rank].call * kMaxPes + sender;
  }

  // The first word in which a member's signature differs from the first member's, or
  // `kSignatureWords` if there is none.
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
    fault.verb = call_.signature[0];
    fault.rank = member % num_ranks();
    fault.group = member / num_ranks();
    fault.num_groups = call_.num_groups;
    return fault;
  }

  MOEWAY_DEVICE Fault missing_fault(u32 missing) const {
    return member_fault(FaultKind(missing >> kMemberBits), member_of(missing));
  }

  // The fault that the round ends with, if any. A failed wait comes before an objection, and that
  // before `found`.
  MOEWAY_DEVICE Fault verdict(Fault found) const {
    if (shared().absence == kEarlierFault) return {};
    if (shared().absence == kBadMembers) return own_fault(FaultKind::BadMembers, call_.pe, 0, 0);
    if (const u32 missing = atomic_load(&state().missing)) return missing_fault(missing);
    const Meeting meeting = shared().meeting;
    const u32 member = member_of(shared().objection), gravity = shared().objection >> kMemberBits;
    if (gravity > kDiffers) return note(meeting, member).fault;
    if (gravity == kAstray) found = member_fault(FaultKind::Astray, member);
    if (gravity == kDiffers) {
      const u32 word = first_difference(meeting, member);
      found = member_fault(FaultKind::Mismatch, member);
      found.verb = note(meeting, 0).signature[0];
      found.location = word;
      found.value = note(meeting, member).signature[word];
      found.expected = note(meeting, 0).signature[word];
    }
    if (found.kind != FaultKind::None) found.id = note(meeting, 0).fault.id;
    return found;
  }

  // The host may read the fault at any moment, so the word that holds its kind is written last.
  MOEWAY_DEVICE static void publish(Fault fault, Fault& to) {
    struct Words {
      u64 at[sizeof(Fault) / 8];
    };
    const Words words = bit_cast<Words>(fault);
    u64* const flags = reinterpret_cast<u64*>(&to);
    MOEWAY_UNROLL
    for (u32 i = 1; i < sizeof(Fault) / 8; ++i) store_flag(flags + i, words.at[i]);
    release_fence();
    store_flag(flags, words.at[0]);
  }

  const Call& call_;
};

}  // namespace moeway
