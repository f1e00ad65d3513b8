// Symmetric memory for HIP kernels, with OpenSHMEM's meanings.
//
//   const auto& world = moeway::shmem::world();
//   world.put_signal<moeway::shmem::Block>(inbox, data, num_bytes, signal, 1, Op::Set, next);
//   world.wait_until(signal, Compare::Equal, 1ull);
//
// A remote object is named by the address of this PE's own copy, from `moeway.shmem.malloc`. Call
// `moeway.shmem.module_init` on the loaded module before its first launch; until then there are
// no PEs and every operation fails.
//
// Every PE number and remote range is checked, and every wait has a deadline. An operation that
// fails does nothing, returns false or zero, and leaves an error that the host raises at its next
// `quiet` or barrier.
#pragma once

#include "status.h"

namespace moeway::shmem {

// The threads that make a call together. All of them must pass the same arguments.
enum Scope { Thread, Wave, Block };

using moeway::Op;
enum class Compare : u32 { Equal, NotEqual, Greater, GreaterEqual, Less, LessEqual };

// The counters of `barrier_all`, which have a page of their own in every heap.
struct Arrivals {
  u64 num_barriers;  // The number of barriers that the heap's owner has entered.
  u64 of[kMaxPes];   // The same number of each PE, which that PE writes here.
};

// The threads of a scope: how many there are, and which of them this one is.
template <Scope kScope>
struct Crew {
  u32 idx = 0, size = 1;

  MOEWAY_DEVICE Crew() {
    if (kScope == Wave) {
      const u64 active = ballot(true);
      idx = __builtin_popcountll(active & ((1ull << flat_thread_idx() % kLanes) - 1));
      size = __builtin_popcountll(active);
    } else if (kScope == Block) {
      idx = flat_thread_idx();
      size = flat_block_threads();
    }
  }

  MOEWAY_DEVICE void meet() const {
    if (kScope == Wave) wave_barrier();
    if (kScope == Block) block_barrier();
  }
};

// Thread `idx` of `size` does its share of a copy. Either side may be in global, shared or private
// memory, at any alignment.
MOEWAY_DEVICE void copy_share(void* to, const void* from, u64 num_bytes, u64 idx, u64 size) {
  u8* const out = static_cast<u8*>(to);
  const u8* const in = static_cast<const u8*>(from);
  const u64 whole = num_bytes / 16 * 16;
  for (u64 at = idx * 16; at < whole; at += size * 16) __builtin_memcpy(out + at, in + at, 16);
  for (u64 at = whole + idx; at < num_bytes; at += size) out[at] = in[at];
}

// One PE's view of the symmetric heap. rust/gpu/abi.rs holds the same layout.
struct World {
  u8* const* heaps;  // Each PE's heap, as this GPU addresses it.
  u8* heap;
  Status* status;
  u64 arrivals;    // The offset of `Arrivals`.
  u64 begin, end;  // The offsets that allocations lie between.
  u64 timeout_ticks;
  u32 pe;
  u32 num_pes;

  MOEWAY_DEVICE int my_pe() const { return num_pes ? int(pe) : -1; }
  MOEWAY_DEVICE int n_pes() const { return num_pes; }

  // Where this GPU finds `count` values of PE `target`'s copy, for plain loads and stores.
  template <class T>
  MOEWAY_DEVICE T* ptr(T* own, int target, u64 count = 1) const {
    const u64 offset = u64(own) - u64(heap);
    if (u32(target) >= num_pes) return fail(FaultKind::BadPe, target), nullptr;
    if (offset < begin || offset > end || count > (end - offset) / sizeof(T) ||
        offset % sizeof(T) != 0) {
      return fail(FaultKind::BadAddress, u64(own)), nullptr;
    }
    return reinterpret_cast<T*>(heaps[target] + offset);
  }

  // The data has left once the call returns, and has arrived after `quiet`.
  template <Scope kScope = Thread>
  MOEWAY_DEVICE bool put(void* dest, const void* source, u64 num_bytes, int target) const {
    u8* const remote = ptr(static_cast<u8*>(dest), target, num_bytes);
    if (remote) copy<kScope>(remote, source, num_bytes);
    return remote;
  }

  template <Scope kScope = Thread>
  MOEWAY_DEVICE bool get(void* dest, const void* source, u64 num_bytes, int target) const {
    const u8* const remote = ptr(static_cast<const u8*>(source), target, num_bytes);
    if (remote) copy<kScope>(dest, remote, num_bytes);
    return remote;
  }

  // Whoever sees the signal change also sees the data. `op` is `Set` or `Add`.
  template <Scope kScope = Thread>
  MOEWAY_DEVICE bool put_signal(void* dest, const void* source, u64 num_bytes, u64* signal,
                                u64 value, Op op, int target) const {
    if (op != Op::Set && op != Op::Add) return fail(FaultKind::BadOperation, u32(op));
    if (!ptr(signal, target) || !put<kScope>(dest, source, num_bytes, target)) return false;
    const Crew<kScope> crew;
    if (crew.idx == 0) {
      release_fence();
      atomic(signal, op, value, 0, target);
    }
    return true;
  }

  // Stores one value of up to eight bytes, in one piece.
  template <class T>
  MOEWAY_DEVICE bool p(T* dest, T value, int target) const {
    auto* word = reinterpret_cast<Unsigned<sizeof(T)>*>(ptr(dest, target));
    if (word) store_flag(word, __builtin_bit_cast(Unsigned<sizeof(T)>, value));
    return word;
  }

  // Returns what the word held before. It orders nothing: call `fence` first.
  MOEWAY_DEVICE u64 atomic(u64* dest, Op op, u64 value, u64 compare, int target) const {
    u64* word = ptr(dest, target);
    return word ? update_flag(word, op, value, compare) : 0;
  }

  // Waits until `compare` holds between a word of this PE and `value`, and returns the word.
  template <class T>
  MOEWAY_DEVICE T wait_until(const T* word, Compare compare, T value) const {
    if (!ptr(word, pe)) return 0;
    T seen = 0;
    wait(kAnyPe, [&] {
      seen = load_flag(word);
      // For each comparison, a bit for each of less, equal and greater.
      constexpr u32 kHolds = 0b011'001'110'100'101'010;
      return kHolds >> (3 * u32(compare) + (seen >= value) + (seen > value)) & 1;
    });
    return seen;
  }

  // Completes the puts and atomics of the calling wave, so it orders them too.
  MOEWAY_DEVICE void quiet() const { release_fence(); }
  MOEWAY_DEVICE void fence() const { release_fence(); }

  // Completes the scope's puts, and waits for every PE. One scope of each PE makes the call.
  template <Scope kScope = Thread>
  MOEWAY_DEVICE bool barrier_all() const {
    if (num_pes == 0) return false;
    const Crew<kScope> crew;
    auto* own = reinterpret_cast<Arrivals*>(heap + arrivals);
    const u64 number = load_flag(&own->num_barriers) + 1;
    release_fence();
    crew.meet();
    release_fence();
    if (crew.idx == 0) store_flag(&own->num_barriers, number);
    for (u32 peer = crew.idx; peer < num_pes; peer += crew.size) {
      store_flag(&reinterpret_cast<Arrivals*>(heaps[peer] + arrivals)->of[pe], number);
    }
    bool came = true;
    for (u32 peer = crew.idx; peer < num_pes; peer += crew.size) {
      came &= wait(peer, [&] { return load_flag(&own->of[peer]) >= number; });
    }
    crew.meet();
    return kScope == Thread ? came : !has_failed();
  }

  // Leaves an error for the host, unless an earlier one is still there. Returns false.
  MOEWAY_DEVICE bool fail(FaultKind kind, u64 value) const {
    if (status && !has_failed())
      store_flag(&status->shmem_fault, u64(kind) << 56 | value << 8 >> 8);
    return false;
  }
  MOEWAY_DEVICE bool has_failed() const { return load_flag(&status->shmem_fault) != 0; }

 private:
  template <Scope kScope>
  MOEWAY_DEVICE static void copy(void* to, const void* from, u64 num_bytes) {
    const Crew<kScope> crew;
    crew.meet();
    copy_share(to, from, num_bytes, crew.idx, crew.size);
    // Every wave fences its own share, so that a `quiet` of any one thread covers the whole copy.
    if (kScope == Block) release_fence();
    crew.meet();
  }

  // After one wait has failed, the others of the kernel give up too.
  template <class Ready>
  MOEWAY_DEVICE bool wait(u32 peer, Ready ready) const {
    constexpr u32 kSpinsPerCheck = 64;
    u32 spins = 0;
    bool came = false;
    const FaultKind reason = wait_for(status, timeout_ticks, peer, [&] {
      came = ready();
      return came || (++spins % kSpinsPerCheck == 0 && has_failed());
    });
    acquire_fence();
    return reason == FaultKind::None ? came : fail(reason, peer);
  }
};

}  // namespace moeway::shmem

#ifndef MOEWAY_OWN_KERNELS

MOEWAY_MODULE_GLOBAL(moeway::shmem::World, moeway_shmem_world)

namespace moeway::shmem {

// The world that `module_init` gave this module.
MOEWAY_DEVICE const World& world() { return get_moeway_shmem_world(); }

}  // namespace moeway::shmem

#endif
