// The GPU's intrinsics, for the kernels as the GPU compiler optimised them; see retarget.py.
// An intrinsic that is missing here fails the link, which names it.

#include <cmath>

#include "../../kernels/common/abi.h"

#define COMPILED_KERNEL(name, Args)       \
  extern "C" void name(const Args& args); \
  MOEWAY_REGISTER(name);
#include "kernels.inc"

namespace moeway {
namespace {

// The first fields of the implicit arguments of code object version 5.
struct ImplicitArguments {
  u32 num_blocks[3];
  u16 block_size[3];
};

// The first fields of a dispatch packet, where older compilers find the same numbers.
struct DispatchPacket {
  u16 header, setup, block_size[3], reserved;
  u32 num_threads[3];
};

// The value of a code of the hardware's fp8, as AMD's manuals define it: e4m3fnuz on gfx942, and
// e4m3fn on gfx950.
float fp8_value(u8 code) {
#ifdef GPU_gfx942
  constexpr int kBias = 8;
  if (code == 0x80) return NAN;
#else
  constexpr int kBias = 7;
  if ((code & 0x7f) == 0x7f) return NAN;
#endif
  const int exponent = code >> 3 & 15, mantissa = code & 7;
  const float size = exponent ? std::ldexp(8.0f + mantissa, exponent - kBias - 3)
                              : std::ldexp(float(mantissa), -kBias - 2);
  return code & 0x80 ? -size : size;
}

// The nearest code, with ties to even. It traps unless `x` is a magnitude that is in range, since
// the kernels must convert no other.
u32 fp8_code(float x) {
  if (!(x >= 0 && x <= fp8_value(0x7e)) || std::signbit(x)) __builtin_trap();
  u32 below = 0;
  for (u32 bit = 64; bit != 0; bit /= 2) {
    if ((below | bit) < 0x7e && fp8_value(below | bit) <= x) below |= bit;
  }
  const float middle = (fp8_value(below) + fp8_value(below + 1)) / 2;
  return below + (x > middle || (x == middle && below % 2));
}

}  // namespace

extern "C" {

u32 amdgcn_workitem_id_x() { return thread_idx(); }
u32 amdgcn_workitem_id_y() { return 0; }
u32 amdgcn_workitem_id_z() { return 0; }
u32 amdgcn_workgroup_id_x() { return block_idx(); }

const ImplicitArguments* amdgcn_implicitarg_ptr() {
  alignas(8) thread_local ImplicitArguments arguments;
  arguments = {{grid_blocks(), 1, 1}, {u16(block_threads()), 1, 1}};
  return &arguments;
}

const DispatchPacket* amdgcn_dispatch_ptr() {
  thread_local DispatchPacket packet;
  packet = {0, 1, {u16(block_threads()), 1, 1}, 0, {grid_blocks() * block_threads(), 1, 1}};
  return &packet;
}

u32 amdgcn_readfirstlane_i32(u32 value) { return uniform(value); }
u32 amdgcn_readfirstlane_i1(u32 value) { return uniform(value); }
// Only the lowest bit of an `i1` is defined.
u64 amdgcn_ballot_i64(u32 vote) { return ballot(vote & 1); }
u32 amdgcn_ds_bpermute(u32 byte, u32 value) { return shuffle(value, byte / 4); }
u32 amdgcn_readlane_i32(u32 value, u32 lane) { return shuffle(value, lane); }
u64 amdgcn_readlane_i64(u64 value, u32 lane) {
  const u64 low = shuffle(u32(value), lane), high = shuffle(u32(value >> 32), lane);
  return low | high << 32;
}

float amdgcn_cvt_f32_fp8(u32 word, u32 byte) { return fp8_value(word >> 8 * byte); }
u32 amdgcn_cvt_pk_fp8_f32(float low, float high, u32 old, u32 is_upper) {
  const u32 pair = fp8_code(low) | fp8_code(high) << 8;
  return is_upper & 1 ? (old & 0xffff) | pair << 16 : (old & 0xffff0000) | pair;
}

void amdgcn_wave_barrier() { wave_barrier(); }
void amdgcn_s_barrier() { block_barrier(); }
u64 amdgcn_s_memrealtime() { return clock_ticks(); }
void amdgcn_s_sleep(u32) { pause(); }

}  // extern "C"

}  // namespace moeway
