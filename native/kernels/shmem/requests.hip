// moeway.shmem: one operation of a compiled program, and the copies and atomics of the host.
//
// The numbers and the handles of an operation are in device memory, so the kernel checks them.
// After a failure, the operations that are already queued do nothing, and fill their outputs with
// NaN, or with zeros where the dtype has none.

#include <moeway/shmem.h>

#include "../common/rows.h"

namespace moeway::shmem {

MOEWAY_DEVICE void copy_on_grid(u8* to, const u8* from, u64 num_bytes) {
  for_each_wave(1, Piece::num_pieces(num_bytes), [&](u32, u32 piece_idx) {
    Piece piece(num_bytes, piece_idx);
    piece.load(from);
    piece.store(to);
  });
}

// One operation with its operands. `copy` and `finish` may be called only if `check` has refused
// nothing.
class Request {
 public:
  MOEWAY_DEVICE explicit Request(const ShmemArgs& args) : args_(args), numbers_(*args.numbers) {}

  // Returns why the operation must not run, or a refusal whose cause is `kNone`. Every lane of the
  // wave must call this.
  MOEWAY_DEVICE Refusal check() const {
    for (u32 i = 0; i < args_.num_handles; ++i) {
      if (!is_live(args_.handles[i])) return {Refusal::kHandle, i, 0, 0};
    }
    const Operation operation = args_.operation;
    if (operation > Operation::WaitUntil) return {};
    if (operation != Operation::WaitUntil && u64(numbers_.pe) >= args_.world.num_pes) {
      return {Refusal::kPe, 0, numbers_.pe, 0};
    }
    if (operation == Operation::PutSignal && !fits_word(1, numbers_.signal_offset)) {
      return {Refusal::kWord, 1, numbers_.signal_offset, 8};
    }
    if (operation >= Operation::Atomic) {
      return fits_word(0, numbers_.offset) ? Refusal{}
                                           : Refusal{Refusal::kWord, 0, numbers_.offset, 8};
    }
    if (fits(0, numbers_.offset, args_.num_bytes)) return {};
    return {Refusal::kRange, 0, numbers_.offset, args_.num_bytes};
  }

  // The whole grid shares a put or a get.
  MOEWAY_DEVICE void copy() const {
    if (args_.operation > Operation::PutSignal) return;
    u8* remote = args_.world.ptr(own(0, numbers_.offset), numbers_.pe, args_.num_bytes);
    const bool gets = args_.operation == Operation::Get;
    copy_on_grid(gets ? args_.data : remote, gets ? remote : args_.data, args_.num_bytes);
  }

  // The rest of the operation, which one thread does once the copy has ended: a signal, an atomic,
  // a wait or a barrier.
  MOEWAY_DEVICE Refusal finish() const {
    const World& world = args_.world;
    const Op op = Op(args_.modifier);
    if (args_.operation == Operation::PutSignal) {
      world.atomic(word(1, numbers_.signal_offset), op, numbers_.value, numbers_.expected,
                   numbers_.pe);
    } else if (args_.operation == Operation::Atomic) {
      const u64 old = world.atomic(word(0, numbers_.offset), op, numbers_.value, numbers_.expected,
                                   numbers_.pe);
      acquire_fence();
      if (args_.num_bytes == 8) store_streaming(args_.data, old);
      if (args_.num_bytes == 4) {
        if (old != (args_.handles[0].is_signed ? u64(i32(old)) : u32(old))) {
          return {Refusal::kNarrow, 0, i64(old), 4};
        }
        store_streaming(args_.data, u32(old));
      }
    } else if (args_.operation == Operation::WaitUntil) {
      const u64* flag = word(0, numbers_.offset);
      const Compare compare = Compare(args_.modifier);
      if (args_.handles[0].is_signed) {
        world.wait_until(reinterpret_cast<const i64*>(flag), compare, i64(numbers_.value));
      } else {
        world.wait_until(flag, compare, numbers_.value);
      }
    } else if (args_.operation == Operation::BarrierAll) {
      world.barrier_all();
    }
    const bool waits =
        args_.operation == Operation::WaitUntil || args_.operation == Operation::BarrierAll;
    return waits && world.has_failed() ? Refusal{Refusal::kWait, 0, 0, 0} : Refusal{};
  }

 private:
  MOEWAY_DEVICE bool is_live(const Handle& handle) const {
    bool found = false;
    for (u32 i = lane_idx(); i < args_.num_live; i += kLanes) {
      const Handle& live = args_.live[i];
      found |= live.owner == handle.owner && live.serial == handle.serial &&
               live.offset == handle.offset && live.num_bytes == handle.num_bytes &&
               live.item_bytes == handle.item_bytes;
    }
    return ballot(found) != 0;
  }

  MOEWAY_DEVICE bool fits(u32 array, i64 first, u64 num_bytes) const {
    const Handle& handle = args_.handles[array];
    // No heap is large enough for the product to wrap once `first` is this small.
    return u64(first) <= handle.num_bytes && num_bytes <= handle.num_bytes &&
           first * handle.item_bytes <= i64(handle.num_bytes - num_bytes);
  }
  MOEWAY_DEVICE bool fits_word(u32 array, i64 first) const {
    return args_.handles[array].item_bytes == 8 && fits(array, first, 8);
  }

  MOEWAY_DEVICE u8* own(u32 array, i64 first) const {
    return args_.world.heap + args_.handles[array].offset + first * args_.handles[array].item_bytes;
  }
  MOEWAY_DEVICE u64* word(u32 array, i64 first) const {
    return reinterpret_cast<u64*>(own(array, first));
  }

  const ShmemArgs& args_;
  const Numbers& numbers_;
};

MOEWAY_KERNEL(moeway_shmem, ShmemArgs) {
  ShmemState& state = *args.state;
  const Request request(args);
  const bool is_skipped = state.failed_epoch == args.epoch;

  // 1. Every block checks the request, and does its part of the copy.
  Refusal refusal = request.check();
  if (!is_skipped && refusal.cause == Refusal::kNone) {
    request.copy();
  } else if (args.operation == Operation::Get || args.operation == Operation::Atomic) {
    poison(whole_grid(), args.data, args.num_bytes, args.poison);
  }
  if (!is_last_block(&state.finished) || thread_idx() != 0) return;

  // 2. One thread of the last block passes the handles on, and finishes the operation.
  for (u32 i = 0; i < args.num_handles; ++i) args.next_handles[i] = args.handles[i];
  release_fence();
  if (!is_skipped && refusal.cause == Refusal::kNone) refusal = request.finish();

  // 3. It tells the host of any failure, and then that the operation has ended.
  if (!is_skipped && refusal.cause != Refusal::kNone) {
    state.failed_epoch = args.epoch;
    args.report->refusal = refusal;
    args.report->handle = args.handles[refusal.array];
    release_fence();
    store_flag(&args.report->operation, u32(args.operation) + 1);
    release_fence();
  }
  store_flag(&args.report->completed, args.serial);
}

// A put or a get that the host asks for, outside any compiled program.
MOEWAY_KERNEL(moeway_copy, CopyArgs) {
  acquire_fence();
  copy_on_grid(args.to, args.from, args.num_bytes);
  release_fence();
}

// An atomic that the host asks for. It is launched with one wave.
MOEWAY_KERNEL(moeway_atomic, AtomicArgs) {
  if (thread_idx() != 0) return;
  release_fence();
  const u64 old = args.world.atomic(args.word, Op(args.op), args.value, args.expected, args.pe);
  acquire_fence();
  store_flag(args.old, old);
}

}  // namespace moeway::shmem
