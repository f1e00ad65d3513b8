// The functions of moeway/hardware.h for AMD's gfx9 GPUs. Include that file, not this one.
#pragma once

#define MOEWAY_DEVICE __attribute__((device, always_inline)) inline
#define MOEWAY_SHARED __attribute__((shared)) static
#define MOEWAY_UNROLL _Pragma("unroll")
#define MOEWAY_KERNEL(name, Args)                                                            \
  extern "C"                                                                                 \
      __attribute__((global, amdgpu_flat_work_group_size(1, moeway::kMaxBlockThreads))) void \
      name(const Args args)

// A variable of each loaded module that the host fills in, and `get_NAME()` to read it.
#define MOEWAY_MODULE_GLOBAL(T, name)                            \
  extern "C" {                                                   \
  __attribute__((device, weak, visibility("protected"))) T name; \
  }                                                              \
  MOEWAY_DEVICE const T& get_##name() { return name; }

namespace moeway {

constexpr u32 kLanes = 64;

MOEWAY_DEVICE u32 thread_idx() { return __builtin_amdgcn_workitem_id_x(); }
MOEWAY_DEVICE u32 block_idx() { return __builtin_amdgcn_workgroup_id_x(); }
MOEWAY_DEVICE u32 block_threads() { return __builtin_amdgcn_workgroup_size_x(); }
#ifdef MOEWAY_OWN_KERNELS
// This reads the first implicit argument of code object version 5. For the division in the other
// branch, LLVM 20 would read the dispatch packet, which is in host memory and so is slow.
MOEWAY_DEVICE u32 grid_blocks() {
  return *(const u32 __attribute__((address_space(4)))*)__builtin_amdgcn_implicitarg_ptr();
}
#else
MOEWAY_DEVICE u32 grid_blocks() { return __builtin_amdgcn_grid_size_x() / block_threads(); }
#endif

// For the blocks of other people's kernels, which may have three dimensions.
MOEWAY_DEVICE u32 flat_thread_idx() {
  const u32 row = __builtin_amdgcn_workitem_id_z() * __builtin_amdgcn_workgroup_size_y() +
                  __builtin_amdgcn_workitem_id_y();
  return row * block_threads() + thread_idx();
}
MOEWAY_DEVICE u32 flat_block_threads() {
  return block_threads() * __builtin_amdgcn_workgroup_size_y() *
         __builtin_amdgcn_workgroup_size_z();
}

// Tells the compiler that every lane of the wave holds this value.
MOEWAY_DEVICE u32 uniform(u32 value) { return __builtin_amdgcn_readfirstlane(value); }

// The reverse of `uniform`: it keeps a value, and all that is computed from it, out of the scarce
// scalar registers.
template <class T>
MOEWAY_DEVICE T per_lane(T value) {
  asm("" : "+v"(value));
  return value;
}

// Like `per_lane`, and it also stops the compiler from computing anything from the value ahead of
// time. Otherwise the compiler hoists all that depends only on the lane out of a kernel's outermost
// loop, and runs out of registers.
MOEWAY_DEVICE u32 afresh(u32 value) {
  asm volatile("" : "+v"(value));
  return value;
}

// Every lane of the wave must reach these two.
MOEWAY_DEVICE u64 ballot(bool vote) { return __builtin_amdgcn_ballot_w64(vote); }
MOEWAY_DEVICE u32 shuffle(u32 value, u32 lane) {
  return __builtin_amdgcn_ds_bpermute(lane * 4, value);
}

// These two order memory within the wave, or the block, only.
MOEWAY_DEVICE void wave_barrier() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}
MOEWAY_DEVICE void block_barrier() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

// These fences have system scope, so they order memory for other GPUs and the host. A release
// covers only the accesses of the wave that calls it.
MOEWAY_DEVICE void release_fence() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "");
  // clang 22 sometimes leaves out the wait for the write-back that it has just started.
  asm volatile("s_waitcnt vmcnt(0)" ::: "memory");
}
// A release that covers only the wave's stores to uncached memory. On gfx942 those need no
// write-back of the cache, which would also flush the results that the kernel has written so far.
MOEWAY_DEVICE void release_uncached() {
#ifdef __gfx942__
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  asm volatile("s_waitcnt vmcnt(0)" ::: "memory");
#else
  release_fence();
#endif
}
MOEWAY_DEVICE void acquire_fence() { __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, ""); }

// Ticks of the constant clock whose rate is hipDeviceAttributeWallClockRate.
MOEWAY_DEVICE u64 clock_ticks() { return __builtin_amdgcn_s_memrealtime(); }
MOEWAY_DEVICE void pause() { __builtin_amdgcn_s_sleep(1); }

// Tells the compiler that an address is in global memory. It cannot know that of a pointer that was
// loaded from memory, and would use a slower flat instruction.
template <class T>
MOEWAY_DEVICE auto in_global(T* address) {
  return (T __attribute__((address_space(1)))*)address;
}

// Flags live in uncached memory of any GPU, or in coherent memory of the host.
template <class T>
MOEWAY_DEVICE T load_flag(const T* flag) {
  return __scoped_atomic_load_n(in_global(flag), __ATOMIC_RELAXED, __MEMORY_SCOPE_SYSTEM);
}
template <class T>
MOEWAY_DEVICE void store_flag(T* flag, T value) {
  __scoped_atomic_store_n(in_global(flag), value, __ATOMIC_RELAXED, __MEMORY_SCOPE_SYSTEM);
}

MOEWAY_DEVICE u64 updated(u64 old, Op op, u64 value) {
  if (op == Op::And) return old & value;
  if (op == Op::Or) return old | value;
  return op == Op::Xor ? old ^ value : old < value ? value : old;
}

// Returns what the flag held before. Only `CompareSwap` looks at `expected`.
MOEWAY_DEVICE u64 update_flag(u64* flag, Op op, u64 value, u64 expected) {
  constexpr int kOrder = __ATOMIC_RELAXED, kScope = __MEMORY_SCOPE_SYSTEM;
  const auto word = in_global(flag);
  if (op == Op::Set) return __scoped_atomic_exchange_n(word, value, kOrder, kScope);
  if (op == Op::Add) return __scoped_atomic_fetch_add(word, value, kOrder, kScope);
  if (op == Op::CompareSwap) {
    __scoped_atomic_compare_exchange_n(word, &expected, value, false, kOrder, kOrder, kScope);
    return expected;
  }
  // PCIe carries only the three atomics above, so the others are built from compare-and-swap. The
  // loop repeats only when another update has come in between.
  u64 old = load_flag(flag);
  while (op != Op::Fetch && !__scoped_atomic_compare_exchange_n(word, &old, updated(old, op, value),
                                                                false, kOrder, kOrder, kScope)) {
  }
  return old;
}

// These are atomic among the blocks of one GPU, in its own memory.
template <class T>
MOEWAY_DEVICE T atomic_load(const T* word) {
  return __scoped_atomic_load_n(in_global(word), __ATOMIC_RELAXED, __MEMORY_SCOPE_DEVICE);
}
template <class T>
MOEWAY_DEVICE T atomic_add(T* word, T value) {
  return __scoped_atomic_fetch_add(in_global(word), value, __ATOMIC_RELAXED, __MEMORY_SCOPE_DEVICE);
}
template <class T>
MOEWAY_DEVICE void atomic_or(T* word, T value) {
  __scoped_atomic_fetch_or(in_global(word), value, __ATOMIC_RELAXED, __MEMORY_SCOPE_DEVICE);
}
template <class T>
MOEWAY_DEVICE void atomic_max(T* word, T value) {
  __scoped_atomic_fetch_max(in_global(word), value, __ATOMIC_RELAXED, __MEMORY_SCOPE_DEVICE);
}

// These two tell no other block that data is ready, so they need no fence before them.
MOEWAY_DEVICE u32 take_number(u32* next) { return atomic_add(next, 1u); }
MOEWAY_DEVICE u32 atomic_swap(u32* word, u32 value) {
  return __scoped_atomic_exchange_n(in_global(word), value, __ATOMIC_RELAXED,
                                    __MEMORY_SCOPE_DEVICE);
}

// Atomic among the threads of a block, in its shared memory.
MOEWAY_DEVICE void shared_max(u32* word, u32 value) {
  __scoped_atomic_fetch_max(word, value, __ATOMIC_RELAXED, __MEMORY_SCOPE_WRKGRP);
}

// Non-temporal accesses to global memory, at any alignment.
template <class T>
MOEWAY_DEVICE T load_streaming(const void* address) {
  typedef T Unaligned __attribute__((aligned(1)));
  return __builtin_nontemporal_load((const Unaligned __attribute__((address_space(1)))*)address);
}
template <class T>
MOEWAY_DEVICE void store_streaming(void* address, T value) {
  typedef T Unaligned __attribute__((aligned(1)));
  __builtin_nontemporal_store(value, (Unaligned __attribute__((address_space(1)))*)address);
}

// Conversions between float and the magnitudes of float8_e4m3fn, four to a word. gfx942 has
// float8_e4m3fnuz, in which the same bits mean half as much, and which has no negative zero.
#if defined(__gfx942__) || defined(__gfx950__)
#define MOEWAY_CONVERTS_E4M3
#ifdef __gfx942__
constexpr float kE4M3Unit = 2;
#else
constexpr float kE4M3Unit = 1;
#endif

// Rounds to nearest even. No magnitude may be over 448.
MOEWAY_DEVICE u32 pack_e4m3(const float* magnitudes) {
  const auto at = [&](u32 i) { return magnitudes[i] / kE4M3Unit; };
  const u32 low = __builtin_amdgcn_cvt_pk_fp8_f32(at(0), at(1), 0, false);
  return __builtin_amdgcn_cvt_pk_fp8_f32(at(2), at(3), low, true);
}

// The magnitude in one byte of `word`, in units of `kE4M3Unit`.
MOEWAY_DEVICE float unpack_e4m3(u32 word, u32 byte) {
  if (byte == 0) return __builtin_amdgcn_cvt_f32_fp8(word, 0);
  if (byte == 1) return __builtin_amdgcn_cvt_f32_fp8(word, 1);
  return byte == 2 ? __builtin_amdgcn_cvt_f32_fp8(word, 2) : __builtin_amdgcn_cvt_f32_fp8(word, 3);
}
#endif

}  // namespace moeway
