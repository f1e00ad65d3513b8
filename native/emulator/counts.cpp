// Counts what the kernels do, for `python -m moeway bench gpu --counts`.
//
// Every streaming access counts, which is how all rows and orders move, and so does every flag that
// is stored. Plain reads of a routing's tables do not. An access to another GPU's memory crosses a
// link, and is also an access to that memory.

#include <cstring>
#include <mutex>
#include <utility>

#include "../kernels/common/abi.h"
#include "runtime.h"

namespace moeway::simt {
bool is_counting = false;
}

namespace moeway::emulator {
namespace {

// python/moeway/_cli/bench/counts.py reads these.
struct Counts {
  u64 launches;
  u64 notes;         // The notes that this GPU has left with others at meetings.
  u64 link_bytes;    // The bytes that its kernels have moved to or from other GPUs.
  u64 memory_bytes;  // The bytes that any GPU has moved to or from this one's memory.
  // The part of `memory_bytes` that was moved after another GPU's last access to this memory.
  u64 late_bytes;
};

std::mutex mutex;
Counts totals[kNumDevices];

// Each thread adds up its accesses here without the lock, and flushes them at its next flag or at
// the end of its block.
struct Pending {
  u64 bytes[kNumDevices];
  // The allocation that was last found, which saves looking up most addresses.
  const char* start;
  Location last;
};
thread_local constinit Pending pending = {};

}  // namespace

void count_launch(int device) {
  const std::lock_guard lock(mutex);
  ++totals[device].launches;
}

void flush_counts(int device) {
  const std::lock_guard lock(mutex);
  for (int owner = 0; owner < kNumDevices; ++owner) {
    const u64 num_bytes = std::exchange(pending.bytes[owner], 0);
    if (num_bytes == 0) continue;
    totals[owner].memory_bytes += num_bytes;
    totals[owner].late_bytes = owner == device ? totals[owner].late_bytes + num_bytes : 0;
    if (owner != device) totals[device].link_bytes += num_bytes;
  }
}

void count_access(int device, simt::Traffic traffic, const void* address, std::size_t size) {
  const char* at = static_cast<const char*>(address);
  Location location = {pending.last.owner, std::size_t(at - pending.start), pending.last.size};
  if (location.offset >= location.size && (location = locate(address)).owner != kNoOwner) {
    pending.start = at - location.offset;
    pending.last = location;
  }
  if (location.owner == kTheHost) return;
  const int owner = location.owner == kNoOwner ? device : location.owner;
  pending.bytes[owner] += size;
  if (traffic == simt::Traffic::Row) return;
  flush_counts(device);
  const std::lock_guard lock(mutex);
  totals[device].notes += owner != device && location.offset < sizeof(Mailbox);
}

// With null `results`, it starts a count. Otherwise it ends the count, and writes the totals of the
// first `num_devices`. No kernel may be running.
HIP_API void moeway_emulator_count(Counts* results, int num_devices) {
  simt::is_counting = !results;
  if (results) std::memcpy(results, totals, num_devices * sizeof(Counts));
  std::memset(totals, 0, sizeof totals);
}

}  // namespace moeway::emulator
