// Kernels that call the device library by its C names. library.rs launches them, one block each.

#include <moeway/mori_shmem.h>

namespace library_test {

using namespace moeway;
using int64 = __INT64_TYPE__;
using uint64 = __UINT64_TYPE__;

constexpr u32 kOddBytes = 3001;

// mori's operation codes.
constexpr int kSet = 3, kSignalSet = 9, kSignalAdd = 10, kSwap = 20, kCompareSwap = 21;

// It lies in symmetric memory, which starts as zeros.
struct Arena {
  u32 failed_line, finished;
  uint64 signal, counter, swapped, winner, num_winners;
  int64 level;
  char letter;
  unsigned short half;
  float single;
  double pair[2];
  u8 bytes[4][kOddBytes + 2];
};

#define CHECK(condition) \
  if (!(condition)) store_flag(&arena->failed_line, u32(__LINE__))

MOEWAY_DEVICE u8 pattern(int pe, u32 i) { return pe * 37 + i % 251; }

// A put of each scope, at an odd address and of an odd size, and a get of the first.
MOEWAY_DEVICE void copies(Arena* arena, int me, int next, int previous) {
  MOEWAY_SHARED u8 source[kOddBytes], fetched[kOddBytes];
  const u32 thread = thread_idx();
  for (u32 i = thread; i < kOddBytes; i += block_threads()) source[i] = pattern(me, i);
  auto& rows = arena->bytes;
  uint64* signal = &arena->signal;
  CHECK(!mori_shmem_putmem_nbi_signal_block(rows[0] + 1, source, kOddBytes, signal, 1, kSignalAdd,
                                            next, 0));
  if (thread < kLanes) {
    CHECK(!mori_shmem_putmem_nbi_signal_warp(rows[1] + 1, source, kOddBytes, signal, 2, kSignalAdd,
                                             next, 0));
  }
  if (thread == block_threads() - 1) {
    CHECK(!mori_shmem_putmem_nbi_thread(rows[2] + 1, source, kOddBytes, next, 0));
    mori_shmem_fence_thread();
    CHECK(!mori_shmem_putmem_nbi_signal_thread(rows[3] + 1, source, kOddBytes, signal, 4,
                                               kSignalAdd, next, 0));
  }
  CHECK(mori_shmem_uint64_wait_until_greater_than(signal, 6) == 7);
  for (u32 i = thread; i < 4 * kOddBytes; i += block_threads()) {
    CHECK(rows[i % 4][1 + i / 4] == pattern(previous, i / 4));
    CHECK(rows[i % 4][0] == 0 && rows[i % 4][kOddBytes + 1] == 0);
  }
  CHECK(!mori_shmem_getmem_nbi_block(fetched, rows[0] + 1, kOddBytes, next, 0));
  for (u32 i = thread; i < kOddBytes; i += block_threads()) CHECK(fetched[i] == pattern(me, i));
}

MOEWAY_DEVICE void scalars_and_atomics(Arena* arena, int me, int next, int previous) {
  const double pair[2] = {0.5 + me, -1.0};
  CHECK(!mori_shmem_char_p(&arena->letter, 'a' + me, next, 0));
  CHECK(!mori_shmem_ushort_p(&arena->half, 60000 + me, next, 0));
  CHECK(!mori_shmem_float_p(&arena->single, 1.5f * me, next, 0));
  CHECK(!mori_shmem_put_double_nbi_thread(arena->pair, pair, 2, next, 0));
  CHECK(mori_shmem_atomic_uint64_fetch_thread(&arena->swapped, 5, 0, kSwap, next, 0) == 0);
  CHECK(mori_shmem_uint64_atomic_fetch_add_thread(&arena->swapped, me, next, 0) == 5);
  if (mori_shmem_atomic_uint64_fetch_thread(&arena->winner, 1 + me, 0, kCompareSwap, 0, 0) == 0) {
    CHECK(!mori_shmem_uint64_atomic_add_thread(&arena->num_winners, 1, 0, 0));
  }
  mori_shmem_quiet_thread_pe(next);
  CHECK(!mori_shmem_atomic_int64_nonfetch_thread(&arena->level, -3, kSet, next, 0));

  CHECK(!mori_shmem_int64_wait_until_equals(&arena->level, -3));
  CHECK(mori_shmem_int64_wait_until_greater_than(&arena->level, -4) == -3);
  CHECK(arena->letter == 'a' + previous && arena->half == 60000 + previous);
  CHECK(arena->single == 1.5f * previous && load_flag(&arena->swapped) == 5u + previous);
  CHECK(arena->pair[0] == 0.5 + previous && arena->pair[1] == -1.0);
  double back[2];
  CHECK(!mori_shmem_get_double_nbi_thread(back, arena->pair, 2, next, 0) && back[0] == pair[0]);
  CHECK(*reinterpret_cast<char*>(mori_shmem_ptr(uint64(&arena->letter), next)) == 'a' + me);
}

extern "C" __global__ void exercise(Arena* arena) {
  const int me = mori_shmem_my_pe(), size = mori_shmem_n_pes();
  const int next = (me + 1) % size, previous = (me + size - 1) % size;
  copies(arena, me, next, previous);
  if (thread_idx() == 0) scalars_and_atomics(arena, me, next, previous);
  CHECK(!mori_shmem_uint64_atomic_add_thread(&arena->counter, 1, 0, 0));
  CHECK(!mori_shmem_barrier_all_block());
  if (thread_idx() != 0) return;
  CHECK(me != 0 || (arena->counter == size * block_threads() && arena->num_winners == 1));
  CHECK(!mori_shmem_barrier_all_thread());
  arena->finished = 1;
}

// Makes the mistake with this number, and stores what the call returned. library.rs lists the
// errors that they must give.
extern "C" __global__ void blunder(Arena* arena, u8* heap_end, u32 mistake) {
  if (thread_idx() != 0) return;
  u32 result = 0;
  const u64 data[2] = {~0ull, ~0ull};
  uint64* word = &arena->signal;
  if (mistake == 0) result = mori_shmem_uint64_p(word, 1, -1, 0);
  if (mistake == 1) result = mori_shmem_putmem_nbi_thread(heap_end - 15, data, 16, 0, 0);
  if (mistake == 2)
    result = mori_shmem_putmem_nbi_thread(reinterpret_cast<u8*>(arena) - 1, data, 1, 0, 0);
  if (mistake == 3) result = mori_shmem_put_uint64_nbi_thread(word, word, 1ull << 61, 0, 0);
  if (mistake == 4)
    result = mori_shmem_putmem_nbi_signal_thread(word, data, 8, heap_end - 12, 1, kSignalSet, 0, 0);
  if (mistake == 5) result = mori_shmem_atomic_uint64_nonfetch_thread(word, 1, kCompareSwap, 0, 0);
  if (mistake == 6) result = mori_shmem_uint64_wait_until_equals(word, 1);
  if (mistake == 7) result = mori_shmem_barrier_all_thread();
  arena->finished = result;
}

#undef CHECK

}  // namespace library_test
