// The GPU's intrinsics, for the kernels as the GPU compiler optimised them; see retarget.py.
// An intrinsic that is missing here fails the link, which names it.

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
// Only the lowest bit of an `i1` is defined.
u64 amdgcn_ballot_i64(u32 vote) { return ballot(vote & 1); }
u32 amdgcn_ds_bpermute(u32 byte, u32 value) { return shuffle(value, byte / 4); }
u32 amdgcn_readlane_i32(u32 value, u32 lane) { return shuffle(value, lane); }
u64 amdgcn_readlane_i64(u64 value, u32 lane) {
  const u64 low = shuffle(u32(value), lane), high = shuffle(u32(value >> 32), lane);
  return low | high << 32;
}

void amdgcn_wave_barrier() { wave_barrier(); }
void amdgcn_s_barrier() { block_barrier(); }
u64 amdgcn_s_memrealtime() { return clock_ticks(); }
void amdgcn_s_sleep(u32) { pause(); }

}  // extern "C"

}  // namespace moeway
