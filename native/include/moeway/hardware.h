// Everything that the kernels need from the hardware. One header of arch/ supplies the lane count
// and the functions. No other file names a builtin of a GPU, so the emulator runs the same source.
//
// A *flag* is a word that another GPU or the host may be waiting on. Atomics are relaxed, so order
// comes from the fences alone: a wave that wrote data calls `release_fence` before anybody raises
// the flag, and a reader calls `acquire_fence` after it has seen the flag.
#pragma once

namespace moeway {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i32 = int;
using i64 = long long;

// The unsigned integer of `kBytes` bytes.
template <u32 kBytes>
struct UnsignedOf;
template <>
struct UnsignedOf<1> {
  using Type = u8;
};
template <>
struct UnsignedOf<2> {
  using Type = u16;
};
template <>
struct UnsignedOf<4> {
  using Type = u32;
};
template <>
struct UnsignedOf<8> {
  using Type = u64;
};
template <u32 kBytes>
using Unsigned = typename UnsignedOf<kBytes>::Type;

// The widest access that one lane can make.
using Bytes16 = u32 __attribute__((vector_size(16)));

// What an atomic does to a word. `Max` takes it as unsigned.
enum class Op : u32 { Fetch, Set, Add, And, Or, Xor, CompareSwap, Max };

constexpr u32 kMaxBlockThreads = 1024;

}  // namespace moeway

#ifdef MOEWAY_EMULATOR
#include "arch/emulator.h"
#else
#include "arch/amdgcn.h"
#endif
