// The memory through which a running kernel and the host talk, and the one way in which kernels
// wait. rust/gpu/abi.rs holds the same layouts.
//
// A *PE* (processing element) is one of the GPUs that are connected to each other. A *fault* is an
// error that a kernel finds and records, for the host to raise later.
#pragma once

#include "hardware.h"

namespace moeway {

constexpr u32 kMaxPes = 256;
// Stands for the PE that a wait depends on, when any PE could end the wait.
constexpr u32 kAnyPe = kMaxPes;
// The value of `Status::stops` that ends every wait, later ones included.
constexpr u32 kStopAll = ~0u;

// Kernels that users have compiled hold these numbers, so a new kind goes at the end.
enum class FaultKind : u32 {
  None,
  BadId,            // An expert id is past the last expert.
  Overflow,         // A rank needs more rows than the capacity.
  BadRouting,       // A routing holds an index that `route` cannot have written.
  Mismatch,         // Two ranks disagree about the verb, the shapes or the options of a call.
  TooFewRows,       // The operand of a combine ends before the last row that is in use.
  BadPe,            // A shmem call names a PE that does not exist.
  BadAddress,       // A shmem call names a range that is misaligned or not in symmetric memory.
  BadOperation,     // A shmem call has an operation code that it does not take.
  Stalled,          // A wait has timed out.
  Stopped,          // The host has ended a wait, after Ctrl-C or at exit.
  Died,             // The process of the PE that was awaited has ended.
  BadMembers,       // A call's table of PEs names one that does not exist, or misplaces this one.
  BadPlacement,     // An entry of a placement is neither an expert nor -1.
  Unplaced,         // A token asks for an expert that the placement puts on no rank.
  BadPriority,      // A priority is NaN.
  UnlikePlacement,  // Two ranks have different placements.
  ForeignRouting,   // A routing was made by another rank.
  Overlapped,       // Two calls ran on one GPU at the same time.
  Astray,           // The PEs of a call have chosen different staging areas for it.
};

// Whether a fault leaves the PEs disagreeing about which call comes next. Such a fault is never
// cleared.
MOEWAY_DEVICE bool is_final(FaultKind kind) {
  return (kind >= FaultKind::Stalled && kind <= FaultKind::BadMembers) ||
         kind >= FaultKind::Overlapped;
}

// A call's *signature* is the words that all its ranks must agree on. rust/core/fault.rs makes
// them, and turns a fault into a message.
struct Fault {
  FaultKind kind;
  u32 verb;  // The first word of the signature of the call that met it.
  u16 rank;
  u16 group;
  u32 num_groups;
  u64 id;        // The same on every PE that holds this fault, and on no other fault.
  u64 value;     // What was found, such as an expert id, a demand or a word of a signature.
  u64 expected;  // Its bound or its match: the number of experts, the capacity, or rank 0's word.
  u64 location;  // An entry's row in the high half and column in the low, or which word differs.
};

// It lies in pinned host memory. A *round* is the part of a call that fits a staging area, which is
// usually the whole call.
struct Status {
  u64 completed;  // The serial of the last round to end, among those that the host has numbered.
  Fault fault;    // Its first eight bytes are written last.
  // A fault of a shmem operation. The top byte is its kind, and the rest is the offending value.
  u64 shmem_fault;
  u32 broken;  // Nonzero once `fault` is final and the PE is of no more use.
  u32 stops;   // The host changes it to end the waits in progress, or makes it `kStopAll`.
  // The host sets the entry of each PE whose process has ended. It also sets entry `kAnyPe`, to
  // that PE's number plus one.
  u32 dead[kMaxPes + 1];
  // The timeout of the verbs. It is no kernel argument, because a HIP graph would freeze it.
  u64 timeout_ticks;
  // The numbers of rounds that have begun and ended, including those that a HIP graph has replayed.
  u64 num_begun, num_ended;
};

// Waits until `ready()` holds, which depends on `pe`. Returns why it never did, or `None`.
template <class Ticks, class Ready>
MOEWAY_DEVICE FaultKind wait_for(const Status* status, Ticks timeout_ticks, u32 pe, Ready ready) {
  // The status is in host memory, which is slow to read, so it is read only now and then.
  constexpr u32 kSpinsPerCheck = 32;
  const u64 start = clock_ticks();
  for (u32 spins = 1, earlier_stops = 0; !ready(); ++spins) {
    pause();
    if (spins % kSpinsPerCheck != 0) continue;
    FaultKind reason = FaultKind::None;
    if (clock_ticks() - start > u64(timeout_ticks)) reason = FaultKind::Stalled;
    const u32 stops = load_flag(&status->stops);
    if (spins == kSpinsPerCheck) earlier_stops = stops;
    if (stops != earlier_stops || stops == kStopAll) reason = FaultKind::Stopped;
    if (load_flag(&status->dead[pe])) reason = FaultKind::Died;
    if (reason != FaultKind::None) return ready() ? FaultKind::None : reason;
  }
  return FaultKind::None;
}

}  // namespace moeway
