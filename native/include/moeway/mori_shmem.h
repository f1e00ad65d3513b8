// shmem.h under the C names of mori's device library, which are also those of the bitcode.
//
// A call with nothing to return gives 0, or 1 if it failed. Queue pairs do not exist between the
// GPUs of a host, so their numbers are ignored.
#pragma once

#include "shmem.h"

#ifndef MOEWAY_SHMEM_API
#define MOEWAY_SHMEM_API extern "C" MOEWAY_DEVICE
#endif

namespace moeway::shmem::mori {

// Turns one of mori's operation codes into an `Op`. mori has separate codes for the plain, the
// signalling and the fetching form of a set and of an add, and 21 is its compare-and-swap. Any
// other code is an error.
MOEWAY_DEVICE bool decode(int code, Op& op) {
  const bool sets = code == 3 || code == 9 || code == 20;
  const bool adds = code == 4 || code == 10 || code == 16;
  op = sets ? Op::Set : adds ? Op::Add : Op::CompareSwap;
  return sets || adds || code == 21 || world().fail(FaultKind::BadOperation, code);
}

MOEWAY_DEVICE u64 fetch(void* dest, u64 value, u64 compare, int code, int pe) {
  Op op;
  return decode(code, op) ? world().atomic(static_cast<u64*>(dest), op, value, compare, pe) : 0;
}

// The same for a call that has no value to compare with, so a compare-and-swap is an error too.
MOEWAY_DEVICE bool decode_update(int code, Op& op) {
  return decode(code, op) && (op != Op::CompareSwap || world().fail(FaultKind::BadOperation, code));
}

MOEWAY_DEVICE int update(void* dest, u64 value, int code, int pe) {
  Op op;
  if (!decode_update(code, op) || !world().ptr(static_cast<u64*>(dest), pe)) return 1;
  world().atomic(static_cast<u64*>(dest), op, value, 0, pe);
  return 0;
}

template <Scope kScope>
MOEWAY_DEVICE int put_signal(void* dest, const void* source, u64 num_bytes, void* signal, u64 value,
                             int code, int pe) {
  Op op;
  u64* word = static_cast<u64*>(signal);
  return !(decode_update(code, op) &&
           world().put_signal<kScope>(dest, source, num_bytes, word, value, op, pe));
}

// The bytes of `count` values. It saturates, so that a huge count still fails the range check.
template <class T>
MOEWAY_DEVICE u64 bytes_of(u64 count) {
  return count > ~0ull / sizeof(T) ? ~0ull : count * sizeof(T);
}

using int32 = __INT32_TYPE__;
using int64 = __INT64_TYPE__;
using uint32 = __UINT32_TYPE__;
using uint64 = __UINT64_TYPE__;

// Holds the C names alone, so that nothing else reaches the global namespace with them.
namespace names {

MOEWAY_SHMEM_API int mori_shmem_my_pe() { return world().my_pe(); }
MOEWAY_SHMEM_API int mori_shmem_n_pes() { return world().n_pes(); }
MOEWAY_SHMEM_API uint64 mori_shmem_ptr(uint64 dest, int pe) {
  return uint64(world().ptr(reinterpret_cast<u8*>(dest), pe));
}
MOEWAY_SHMEM_API uint64 mori_shmem_ptr_p2p(uint64 dest, int, int pe) {
  return mori_shmem_ptr(dest, pe);
}

MOEWAY_SHMEM_API int mori_shmem_barrier_all_thread() { return !world().barrier_all<Thread>(); }
MOEWAY_SHMEM_API int mori_shmem_barrier_all_block() { return !world().barrier_all<Block>(); }

#define MOEWAY_ORDER(name)                                                              \
  MOEWAY_SHMEM_API int mori_shmem_##name##_thread() { return world().name(), 0; }       \
  MOEWAY_SHMEM_API int mori_shmem_##name##_thread_pe(int) { return world().name(), 0; } \
  MOEWAY_SHMEM_API int mori_shmem_##name##_thread_pe_qp(int, int) { return world().name(), 0; }
MOEWAY_ORDER(quiet)
MOEWAY_ORDER(fence)
#undef MOEWAY_ORDER

#define MOEWAY_BYTES(name, kScope)                                                                \
  MOEWAY_SHMEM_API int mori_shmem_putmem_nbi_##name(void* dest, const void* source, uint64 bytes, \
                                                    int pe, int) {                                \
    return !world().put<kScope>(dest, source, bytes, pe);                                         \
  }                                                                                               \
  MOEWAY_SHMEM_API int mori_shmem_getmem_nbi_##name(void* dest, const void* source, uint64 bytes, \
                                                    int pe, int) {                                \
    return !world().get<kScope>(dest, source, bytes, pe);                                         \
  }                                                                                               \
  MOEWAY_SHMEM_API int mori_shmem_putmem_nbi_signal_##name(void* dest, const void* source,        \
                                                           uint64 bytes, void* signal,            \
                                                           uint64 value, int op, int pe, int) {   \
    return put_signal<kScope>(dest, source, bytes, signal, value, op, pe);                        \
  }
MOEWAY_BYTES(thread, Thread)
MOEWAY_BYTES(warp, Wave)
MOEWAY_BYTES(block, Block)
#undef MOEWAY_BYTES

#define MOEWAY_TYPED(T)                                                                        \
  MOEWAY_SHMEM_API int mori_shmem_put_##T##_nbi_thread(T* dest, const T* source, uint64 count, \
                                                       int pe, int) {                          \
    return !world().put(dest, source, bytes_of<T>(count), pe);                                 \
  }                                                                                            \
  MOEWAY_SHMEM_API int mori_shmem_get_##T##_nbi_thread(T* dest, const T* source, uint64 count, \
                                                       int pe, int) {                          \
    return !world().get(dest, source, bytes_of<T>(count), pe);                                 \
  }
MOEWAY_TYPED(uint32)
MOEWAY_TYPED(uint64)
MOEWAY_TYPED(float)
MOEWAY_TYPED(double)
#undef MOEWAY_TYPED

#define MOEWAY_SCALAR(name, T)                                                \
  MOEWAY_SHMEM_API int mori_shmem_##name##_p(T* dest, T value, int pe, int) { \
    return !world().p(dest, value, pe);                                       \
  }
MOEWAY_SCALAR(char, char)
MOEWAY_SCALAR(short, short)
MOEWAY_SCALAR(int, int)
MOEWAY_SCALAR(long, long)
MOEWAY_SCALAR(longlong, long long)
MOEWAY_SCALAR(uchar, unsigned char)
MOEWAY_SCALAR(ushort, unsigned short)
MOEWAY_SCALAR(uint, unsigned int)
MOEWAY_SCALAR(ulong, unsigned long)
MOEWAY_SCALAR(ulonglong, unsigned long long)
MOEWAY_SCALAR(int32, int32)
MOEWAY_SCALAR(int64, int64)
MOEWAY_SCALAR(uint32, uint32)
MOEWAY_SCALAR(uint64, uint64)
MOEWAY_SCALAR(float, float)
MOEWAY_SCALAR(double, double)
#undef MOEWAY_SCALAR

#define MOEWAY_ATOMICS(T)                                                                        \
  MOEWAY_SHMEM_API int mori_shmem_atomic_##T##_nonfetch_thread(T* dest, T value, int op, int pe, \
                                                               int) {                            \
    return update(dest, value, op, pe);                                                          \
  }                                                                                              \
  MOEWAY_SHMEM_API T mori_shmem_atomic_##T##_fetch_thread(T* dest, T value, T compare, int op,   \
                                                          int pe, int) {                         \
    return fetch(dest, value, compare, op, pe);                                                  \
  }                                                                                              \
  MOEWAY_SHMEM_API int mori_shmem_##T##_atomic_add_thread(T* dest, T value, int pe, int) {       \
    return update(dest, value, 4, pe);                                                           \
  }                                                                                              \
  MOEWAY_SHMEM_API T mori_shmem_##T##_atomic_fetch_add_thread(T* dest, T value, int pe, int) {   \
    return fetch(dest, value, 0, 16, pe);                                                        \
  }
MOEWAY_ATOMICS(uint64)
MOEWAY_ATOMICS(int64)
#undef MOEWAY_ATOMICS

#define MOEWAY_WAITS(T)                                                           \
  MOEWAY_SHMEM_API int mori_shmem_##T##_wait_until_equals(T* word, T value) {     \
    return !world().ptr(word, world().pe) ||                                      \
           world().wait_until(word, Compare::Equal, value) != value;              \
  }                                                                               \
  MOEWAY_SHMEM_API T mori_shmem_##T##_wait_until_greater_than(T* word, T value) { \
    return world().wait_until(word, Compare::Greater, value);                     \
  }
MOEWAY_WAITS(int32)
MOEWAY_WAITS(uint32)
MOEWAY_WAITS(int64)
MOEWAY_WAITS(uint64)
#undef MOEWAY_WAITS

}  // namespace names
}  // namespace moeway::shmem::mori

using namespace moeway::shmem::mori::names;
