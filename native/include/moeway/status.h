// How a running kernel and the host hear from each other, and the one way in which kernels wait.
// rust/gpu/abi.rs holds the same layouts.
#pragma once

#include "hardware.h"

namespace moeway {

constexpr u32 kMaxPes = 256;
// Stands for the PE that a wait depends on, when it could be any.
constexpr u32 kAnyPe = kMaxPes;
constexpr u32 kStopAll = ~0u;

// Kernels that users have compiled hold these numbers, so a new kind goes at the end.
enum class FaultKind : u32 {
  None,
  BadId,
  Overflow,
  BadRouting,
  Mismatch,
  TooFewRows,
  BadPe,
  BadAddress,
  BadOperation,
  Stalled,
  Stopped,
  Died,
  BadMembers,
  BadPlacement,
  Unplaced,
  BadPriority,
  UnlikePlacement,
  ForeignRouting,
  Overlapped,
  Astray,
};

// Whether the PEs are out of step after a fault, so that it is never cleared.
MOEWAY_DEVICE bool is_final(FaultKind kind) {
  return (kind >= FaultKind::Stalled && kind <= FaultKind::BadMembers) ||
         kind >= FaultKind::Overlapped;
}

struct Fault {
  FaultKind kind;
  u32 verb;  // The first word of the signature of the call that met it.
  u16 rank;
  u16 group;
  u32 num_groups;
  u64 id;        // The same on every PE that holds this fault, and on no other fault.
  u64 value;     // The id, the demand, or the rank's word of the signature.
  u64 expected;  // The number of experts, the capacity, or the first member's word.
  u64 location;  // An entry's two indices in two halves, or the word of the signature.
};

// Pinned host memory.
struct Status {
  u64 completed;  // The serial of the last round to end, among those that the host has numbered.
  Fault fault;    // Its first eight bytes are written last.
  // A fault of a shmem operation: its kind in the top byte, over the value at fault.
  u64 shmem_fault;
  u32 broken;  // Nonzero once `fault` is final and the PE is of no more use.
  u32 stops;   // The host changes it to end the waits in progress, or makes it `kStopAll`.
  // Set by the host for each PE whose process has ended, and at `kAnyPe` to one more than that PE.
  u32 dead[kMaxPes + 1];
  // The verbs' timeout, which a recorded launch cannot hold among its arguments.
  u64 timeout_ticks;
  // All rounds that have begun and ended, recorded ones too.
  u64 num_begun, num_ended;
};

// Waits until `ready()` holds, which depends on `pe`. Returns why it never did, or `None`.
template <class Ticks, class Ready>
MOEWAY_DEVICE FaultKind wait_for(const Status* status, Ticks timeout_ticks, u32 pe, Ready ready) {
  // The status is across the bus, so it is read only now and then.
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
