// Runs one block: a fiber for each lane, switched at barriers, wave operations and pauses.
//
// A wave runs as far as it can before the next one starts, and the order of the waves is reversed
// at every other block, so code that lacks a barrier gets wrong values. ThreadSanitizer does not
// instrument this file: the scheduler's state is shared by all the waves.

#include <sys/mman.h>
#include <xmmintrin.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <memory>
#include <thread>

#include "runtime.h"
#include "sanitizers.h"

// Saves the callee-saved registers and the stack pointer in `*from`, and resumes `to`.
extern "C" void moeway_switch_stack(void** from, void* to);
asm(R"(
  .pushsection .text
  .type moeway_switch_stack, @function
  .hidden moeway_switch_stack
  .globl moeway_switch_stack
moeway_switch_stack:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  pop %rax
  jmp *%rax
  .size moeway_switch_stack, . - moeway_switch_stack
  .popsection
)");

namespace moeway::simt {
thread_local constinit Position position = {};
}

namespace moeway::emulator {
namespace {

// Not a power of two, so that the tops of the stacks do not share cache sets.
constexpr std::size_t kStackBytes = (128 << 10) + 320;
constexpr std::size_t kAllStacks = kStackBytes * kMaxBlockThreads;

// The bit of the calling lane's wave, in a mask of the block's waves.
u32 own_wave_bit() { return 1u << thread_idx() / kLanes; }

// What a lane waits for: the other lanes of its wave, those of its block, or the end of a pause.
enum class Waiting : u8 { Nothing, Wave, Barrier, Time, Ended };

class Block {
 public:
  Block() : stacks_(mmap(nullptr, kAllStacks, PROT_READ | PROT_WRITE, kStackFlags, -1, 0)) {
    if (stacks_ != MAP_FAILED) madvise(stacks_, kAllStacks, MADV_NOHUGEPAGE);
  }
  ~Block() {
    if (stacks_ != MAP_FAILED) munmap(stacks_, kAllStacks);
  }

  hipError_t run(const Launch& launch, unsigned block);

  // The rest is called on a lane's own stack.
  void wait(Waiting reason);
  void fail(hipError_t error, const char* why);
  const simt::Pooled& pool(u32 value);
  void barrier();
  void through_port(const void* from, const void* to);
  int device() const { return launch_->device; }
  const void* module_global() const { return launch_->module_global; }

  // Channels for ThreadSanitizer: what the waves have fenced, and what the port has read from
  // atomics. sanitizers.h explains both words.
  char released = 0, heard = 0;
  // A bit for each wave that has stores which it has not fenced, and for each that has entered a
  // block barrier in that state.
  u32 unfenced = 0, unfenced_at_barrier = 0;

 private:
  static constexpr int kStackFlags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

  struct Lane {
    void* stack_pointer;
    Waiting waiting;
  };
  struct Wave {
    sanitizers::Actor actor;
    simt::Pooled gathering, pooled;
  };

  static void enter();
  char* stack_of(u32 thread) const { return static_cast<char*>(stacks_) + thread * kStackBytes; }
  void start(u32 thread);
  void resume(u32 thread);
  void advance(u32 wave_idx);
  void schedule();
  u32 num_waiting(u32 first, u32 num_lanes, Waiting reason) const {
    return std::count_if(lanes_ + first, lanes_ + first + num_lanes,
                         [&](const Lane& lane) { return lane.waiting == reason; });
  }

  void* stacks_;
  const Launch* launch_ = nullptr;
  hipError_t error_ = hipSuccess;
  u32 num_blocks_run_ = 0, num_barriers_passed_ = 0;
  char barrier_channels_[2] = {}, ended_channel_ = 0;
  void* scheduler_stack_pointer_ = nullptr;
  MOEWAY_IF_ASAN(const void* scheduler_stack_ = nullptr; std::size_t scheduler_stack_size_ = 0;)
  sanitizers::Actor scheduler_ = nullptr, port_ = nullptr;
  Lane lanes_[kMaxBlockThreads] = {};
  Wave waves_[kMaxBlockThreads / kLanes] = {};
};

thread_local constinit Block* running = nullptr;

hipError_t Block::run(const Launch& launch, unsigned block) {
  if (stacks_ == MAP_FAILED) return hipErrorOutOfMemory;
  // A thread inherits flush-to-zero from XLA's threads, and the GPU keeps subnormals.
  _mm_setcsr(_MM_MASK_MASK);
  running = this;
  launch_ = &launch;
  error_ = hipSuccess;
  ++num_blocks_run_;
  unfenced = unfenced_at_barrier = 0;
  simt::position = {0, block, launch.block_threads << launch.is_faulty, launch.grid_blocks};

  const u32 num_waves = launch.block_threads / kLanes;
  for (u32 thread = 0; thread < launch.block_threads; ++thread) start(thread);
  scheduler_ = sanitizers::current_actor();
  port_ = sanitizers::new_actor();
  for (u32 wave = 0; wave < num_waves; ++wave) waves_[wave].actor = sanitizers::new_actor();
  schedule();
  sanitizers::acquire(&ended_channel_);
  for (u32 wave = 0; wave < num_waves; ++wave) sanitizers::delete_actor(waves_[wave].actor);
  sanitizers::delete_actor(port_);
  return error_;
}

// Lays out a lane's stack so that the first switch to it pops six registers and jumps to `enter`.
void Block::start(u32 thread) {
  // Lanes never return, so their last frames leave AddressSanitizer's poison behind.
  MOEWAY_IF_ASAN(sanitizers::allow(stack_of(thread + 1) - 4096, 4096));
  void** top = reinterpret_cast<void**>(stack_of(thread + 1));
  top[-1] = nullptr;
  top[-2] = reinterpret_cast<void*>(&enter);
  top[-3] = nullptr;  // The frame pointer, which ends a stack trace.
  lanes_[thread] = {top - 8, Waiting::Nothing};
}

void Block::enter() {
  Block& block = *running;
  MOEWAY_IF_ASAN(__sanitizer_finish_switch_fiber(nullptr, &block.scheduler_stack_,
                                                 &block.scheduler_stack_size_));
  block.launch_->kernel->run(block.launch_->args);
  sanitizers::release(&block.ended_channel_);
  block.wait(Waiting::Ended);
}

void Block::resume(u32 thread) {
  simt::position.thread = thread;
  MOEWAY_IF_ASAN(void* frames;
                 __sanitizer_start_switch_fiber(&frames, stack_of(thread), kStackBytes));
  moeway_switch_stack(&scheduler_stack_pointer_, lanes_[thread].stack_pointer);
  MOEWAY_IF_ASAN(__sanitizer_finish_switch_fiber(frames, nullptr, nullptr));
}

void Block::wait(Waiting reason) {
  Lane& lane = lanes_[thread_idx()];
  lane.waiting = reason;
  MOEWAY_IF_ASAN(void* frames = nullptr;
                 __sanitizer_start_switch_fiber(reason == Waiting::Ended ? nullptr : &frames,
                                                scheduler_stack_, scheduler_stack_size_));
  moeway_switch_stack(&lane.stack_pointer, scheduler_stack_pointer_);
  MOEWAY_IF_ASAN(__sanitizer_finish_switch_fiber(frames, nullptr, nullptr));
}

void Block::fail(hipError_t error, const char* why) {
  std::fprintf(stderr, "HIP emulator: %s, block %u on device %d: %s\n", launch_->kernel->name,
               block_idx(), device(), why);
  error_ = error;
}

// Runs a wave until each of its lanes waits for something outside the wave.
void Block::advance(u32 wave_idx) {
  Wave& wave = waves_[wave_idx];
  const u32 first = wave_idx * kLanes;
  sanitizers::become(wave.actor);
  while (error_ == hipSuccess) {
    for (u32 thread = first; thread < first + kLanes && error_ == hipSuccess; ++thread) {
      const Waiting waiting = lanes_[thread].waiting;
      if (waiting == Waiting::Nothing || waiting == Waiting::Time) resume(thread);
    }
    if (num_waiting(first, kLanes, Waiting::Wave) != kLanes) break;
    wave.pooled = wave.gathering;
    for (u32 thread = first; thread < first + kLanes; ++thread) {
      lanes_[thread].waiting = Waiting::Nothing;
    }
  }
  sanitizers::become(scheduler_);
}

// Runs the waves in turn until all lanes have ended, and opens a barrier once all have reached it.
void Block::schedule() {
  using std::chrono::microseconds;
  const u32 num_threads = launch_->block_threads, num_waves = num_threads / kLanes;
  for (u32 num_naps = 0;;) {
    for (u32 i = 0; i < num_waves; ++i) advance(num_blocks_run_ % 2 ? i : num_waves - 1 - i);
    if (error_ != hipSuccess || num_waiting(0, num_threads, Waiting::Ended) == num_threads) return;
    if (num_waiting(0, num_threads, Waiting::Time) != 0) {
      std::this_thread::sleep_for(microseconds(std::min(10 * ++num_naps, 2000u)));
    } else if (num_waiting(0, num_threads, Waiting::Barrier) == num_threads) {
      for (u32 thread = 0; thread < num_threads; ++thread)
        lanes_[thread].waiting = Waiting::Nothing;
      ++num_barriers_passed_;
      num_naps = 0;
    } else {
      return fail(hipErrorLaunchFailure, "only some lanes reached a barrier or a wave operation");
    }
  }
}

const simt::Pooled& Block::pool(u32 value) {
  Wave& wave = waves_[thread_idx() / kLanes];
  const u32 lane = thread_idx() % kLanes;
  wave.gathering.values[lane] = value;
  wave.gathering.nonzero = (wave.gathering.nonzero & ~(1ull << lane)) | u64(value != 0) << lane;
  wait(Waiting::Wave);
  return wave.pooled;
}

void Block::barrier() {
  const char* channel = &barrier_channels_[num_barriers_passed_ % 2];
  sanitizers::release(channel);
  unfenced_at_barrier |= unfenced & own_wave_bit();
  wait(Waiting::Barrier);
  sanitizers::acquire(channel);
}

// As the block's port, passes on to the channel `to` all that was released to the channel `from`.
void Block::through_port(const void* from, const void* to) {
  sanitizers::become(port_);
  sanitizers::acquire(from);
  sanitizers::release(to);
  sanitizers::become(waves_[thread_idx() / kLanes].actor);
}

}  // namespace

hipError_t run_block(const Launch& launch, unsigned block) {
  thread_local const auto runner = std::make_unique<Block>();
  const hipError_t error = runner->run(launch, block);
  if (simt::is_counting) flush_counts(launch.device);
  return error;
}

}  // namespace moeway::emulator

namespace moeway {

using emulator::running;

const void* simt::module_global() { return running->module_global(); }
const simt::Pooled& simt::pool(u32 value) { return running->pool(value); }
void simt::count(Traffic traffic, const void* address, std::size_t size) {
  emulator::count_access(running->device(), traffic, address, size);
}
void simt::after_store() { running->unfenced |= emulator::own_wave_bit(); }
void simt::before_atomic_write(const void* word) {
  if (running->unfenced_at_barrier != 0) {
    running->fail(hipErrorLaunchFailure, "a flag follows the stores of a wave that did not fence");
    running->wait(emulator::Waiting::Ended);
  }
  running->through_port(&running->released, word);
}
void simt::after_atomic_read(const void* word) { running->through_port(word, &running->heard); }

void simt::check_flag(const void* flag) {
  if (emulator::access_to(running->device(), flag, 1) == emulator::Access::Coherent) return;
  running->fail(hipErrorIllegalAddress, "a flag is in memory that is cached or not mapped here");
  running->wait(emulator::Waiting::Ended);
}

void block_barrier() { running->barrier(); }
void pause() { running->wait(emulator::Waiting::Time); }

// On x86 these two have only to stop the compiler.
void release_fence() {
  std::atomic_signal_fence(std::memory_order_release);
  sanitizers::release(&running->released);
  running->unfenced &= ~emulator::own_wave_bit();
  running->unfenced_at_barrier &= ~emulator::own_wave_bit();
}
void acquire_fence() {
  sanitizers::acquire(&running->heard);
  std::atomic_signal_fence(std::memory_order_acquire);
}

u64 clock_ticks() {
  const std::chrono::nanoseconds now = std::chrono::steady_clock::now().time_since_epoch();
  return now.count() / (1'000'000 / emulator::kClockKilohertz);
}

}  // namespace moeway
