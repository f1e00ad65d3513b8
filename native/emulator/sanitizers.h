// What the sanitizers are told. Without them, all of this does nothing.
//
// ThreadSanitizer knows neither fences nor scopes, so the GPU's rules are built from its plain
// release and acquire on an address, which is called a *channel* here. Each wave is one of its
// fibers. Each block has one more fiber, the *port*, through which it talks to other blocks and
// GPUs. A release fence hands the wave's accesses to the port, and an atomic write passes on what
// the port holds, so a block barrier alone publishes nothing. Atomic reads and acquire fences go
// the other way.
//
// A fence also hands on what its wave has learnt at a barrier, so this cannot tell whether every
// wave fenced for itself. `simt::after_store` checks that.
#pragma once

#include <cstddef>

#ifndef __has_feature
#define __has_feature(feature) 0
#endif
#if defined(MOEWAY_TSAN) || defined(__SANITIZE_THREAD__) || __has_feature(thread_sanitizer)
#include <sanitizer/tsan_interface.h>
#define MOEWAY_IF_TSAN(...) __VA_ARGS__
#else
#define MOEWAY_IF_TSAN(...)
#endif
#if defined(__SANITIZE_ADDRESS__) || __has_feature(address_sanitizer)
#include <sanitizer/asan_interface.h>
#define MOEWAY_IF_ASAN(...) __VA_ARGS__
#else
#define MOEWAY_IF_ASAN(...)
#endif

namespace moeway::sanitizers {

inline void release([[maybe_unused]] const void* channel) {
  MOEWAY_IF_TSAN(__tsan_release(const_cast<void*>(channel)));
}
inline void acquire([[maybe_unused]] const void* channel) {
  MOEWAY_IF_TSAN(__tsan_acquire(const_cast<void*>(channel)));
}

// A fiber of ThreadSanitizer's. Only `release` and `acquire` order its accesses against others'.
using Actor = void*;

inline Actor current_actor() {
  MOEWAY_IF_TSAN(return __tsan_get_current_fiber());
  return nullptr;
}
inline Actor new_actor() {
  MOEWAY_IF_TSAN(return __tsan_create_fiber(0));
  return nullptr;
}
inline void delete_actor([[maybe_unused]] Actor actor) {
  MOEWAY_IF_TSAN(__tsan_destroy_fiber(actor));
}
[[gnu::always_inline]] inline void become([[maybe_unused]] Actor actor) {
  MOEWAY_IF_TSAN(__tsan_switch_to_fiber(actor, __tsan_switch_to_fiber_no_sync));
}

inline void forbid([[maybe_unused]] const void* start, [[maybe_unused]] std::size_t size) {
  MOEWAY_IF_ASAN(__asan_poison_memory_region(start, size));
}
inline void allow([[maybe_unused]] const void* start, [[maybe_unused]] std::size_t size) {
  MOEWAY_IF_ASAN(__asan_unpoison_memory_region(start, size));
}

}  // namespace moeway::sanitizers
