// The functions of moeway/hardware.h for the host. A block is a thread, and a lane is a fiber.
#pragma once

#include <cstddef>
#include <functional>
#include <utility>
#include <vector>

#define MOEWAY_DEVICE inline
#define MOEWAY_SHARED static thread_local
#define MOEWAY_UNROLL _Pragma("GCC unroll 16")
// Registers a kernel with the emulator. The entry is never destroyed, since the kernel may run
// while the process exits.
#define MOEWAY_REGISTER(name) \
  [[gnu::used]] static const auto* const name##_entry = new ::moeway::simt::Kernel(#name, name)
#define MOEWAY_KERNEL(name, Args)     \
  static void name(const Args& args); \
  MOEWAY_REGISTER(name);              \
  static void name(const Args& args)
#define MOEWAY_MODULE_GLOBAL(T, name)                                 \
  static const ::moeway::simt::Global name##_entry(#name, sizeof(T)); \
  inline const T& get_##name() { return *static_cast<const T*>(::moeway::simt::module_global()); }

namespace moeway {
constexpr u32 kLanes = 64;
}

namespace moeway::simt {

// Constructing one makes the kernel known to hipModuleGetFunction.
struct Kernel {
  struct Parameter {
    std::size_t offset, size;
  };

  template <class... Args>
  Kernel(const char* name, void (*function)(Args...)) : name(name) {
    (add(sizeof(Args), alignof(Args)), ...);
    run = [this, function](const void* args) {
      [&]<std::size_t... kIdx>(std::index_sequence<kIdx...>) {
        function(*reinterpret_cast<const std::decay_t<Args>*>(static_cast<const char*>(args) +
                                                              parameters[kIdx].offset)...);
      }(std::index_sequence_for<Args...>{});
    };
    announce();
  }

  const char* name;
  std::vector<Parameter> parameters;
  std::size_t args_size = 0;
  std::function<void(const void* args)> run;

 private:
  void add(std::size_t size, std::size_t alignment);
  void announce() const;
};

// Constructing one makes a variable known to hipModuleGetGlobal. A module holds at most one.
struct Global {
  Global(const char* name, std::size_t size);
};
// The variable of the running kernel's module.
const void* module_global();

struct Position {
  u32 thread, block, block_threads, grid_blocks;
};
extern thread_local constinit Position position;

// The values that the lanes of a wave passed to their last call of `pool`, and a bit for each value
// that is not zero.
struct Pooled {
  u32 values[kLanes];
  u64 nonzero;
};
// Waits until every lane of the wave has passed a value. Ballots and shuffles are built on it.
const Pooled& pool(u32 value);

// The memory model that ThreadSanitizer checks; see sanitizers.h.
void before_atomic_write(const void* word);
void after_atomic_read(const void* word);

// Notes that this wave has stored part of a row. If it passes a block barrier without a release
// fence, the launch fails at the block's next flag.
void after_store();

// While a count is being taken, each streaming access and each flag is reported; see counts.cpp.
extern bool is_counting;
enum class Traffic { Row, Flag };
void count(Traffic traffic, const void* address, std::size_t size);

// Fails the launch unless a GPU could use `flag` to talk to another GPU or to the host.
void check_flag(const void* flag);

}  // namespace moeway::simt

namespace moeway {

inline u32 thread_idx() { return simt::position.thread; }
inline u32 block_idx() { return simt::position.block; }
inline u32 block_threads() { return simt::position.block_threads; }
inline u32 grid_blocks() { return simt::position.grid_blocks; }
inline u32 flat_thread_idx() { return thread_idx(); }
inline u32 flat_block_threads() { return block_threads(); }

inline u32 uniform(u32 value) { return value; }
template <class T>
T per_lane(T value) {
  return value;
}
inline u32 afresh(u32 value) { return value; }
inline u64 ballot(bool vote) { return simt::pool(vote).nonzero; }
inline u32 shuffle(u32 value, u32 lane) { return simt::pool(value).values[lane % kLanes]; }

inline void wave_barrier() { simt::pool(0); }
void block_barrier();
void release_fence();
inline void release_uncached() { release_fence(); }
void acquire_fence();
u64 clock_ticks();
void pause();

template <class T>
T atomic_load(const T* word) {
  const T value = __atomic_load_n(word, __ATOMIC_RELAXED);
  simt::after_atomic_read(word);
  return value;
}
template <class T>
T atomic_add(T* word, T value) {
  simt::before_atomic_write(word);
  const T before = __atomic_fetch_add(word, value, __ATOMIC_RELAXED);
  simt::after_atomic_read(word);
  return before;
}
template <class T>
void atomic_or(T* word, T value) {
  __atomic_fetch_or(word, value, __ATOMIC_RELAXED);
}
template <class T>
void atomic_max(T* word, T value) {
  T seen = __atomic_load_n(word, __ATOMIC_RELAXED);
  while (seen < value && !__atomic_compare_exchange_n(word, &seen, value, true, __ATOMIC_RELAXED,
                                                      __ATOMIC_RELAXED)) {
  }
}
inline u32 take_number(u32* next) { return __atomic_fetch_add(next, 1, __ATOMIC_RELAXED); }
inline u32 atomic_swap(u32* word, u32 value) {
  return __atomic_exchange_n(word, value, __ATOMIC_RELAXED);
}
inline void shared_max(u32* word, u32 value) { atomic_max(word, value); }

template <class T>
T load_flag(const T* flag) {
  simt::check_flag(flag);
  return atomic_load(flag);
}
template <class T>
void store_flag(T* flag, T value) {
  simt::check_flag(flag);
  simt::before_atomic_write(flag);
  if (simt::is_counting) simt::count(simt::Traffic::Flag, flag, sizeof value);
  __atomic_store_n(flag, value, __ATOMIC_RELAXED);
}

inline u64 update_flag(u64* flag, Op op, u64 value, u64 expected) {
  if (op == Op::Fetch) return load_flag(flag);
  const auto updated = [&](u64 old) {
    const u64 by_op[] = {old,
                         value,
                         old + value,
                         old & value,
                         old | value,
                         old ^ value,
                         old == expected ? value : old,
                         old < value ? value : old};
    return by_op[u32(op)];
  };
  simt::check_flag(flag);
  simt::before_atomic_write(flag);
  u64 seen = __atomic_load_n(flag, __ATOMIC_RELAXED);
  while (!__atomic_compare_exchange_n(flag, &seen, updated(seen), true, __ATOMIC_RELAXED,
                                      __ATOMIC_RELAXED)) {
  }
  simt::after_atomic_read(flag);
  return seen;
}

template <class T>
T load_streaming(const void* address) {
  T value;
  __builtin_memcpy(&value, address, sizeof value);
  if (simt::is_counting) simt::count(simt::Traffic::Row, address, sizeof value);
  return value;
}
template <class T>
void store_streaming(void* address, T value) {
  __builtin_memcpy(address, &value, sizeof value);
  simt::after_store();
  if (simt::is_counting) simt::count(simt::Traffic::Row, address, sizeof value);
}

}  // namespace moeway
