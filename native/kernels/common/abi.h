// What the host and the kernels share. rust/gpu/abi.rs holds the same layouts.
#pragma once

#include <moeway/shmem.h>

namespace moeway {

constexpr u32 kMaxPayloads = 8;
constexpr u32 kSignatureWords = 16;
constexpr u32 kRouteTables = 13;

enum class Real : u32 { F16, BF16, F32, F64, Bytes };
// The last three are those of the drop-in; see blockwise.h.
enum class Wire : u32 { None, Fp8, Fp4, Cast8, Blocks8, Blocks4 };
// With `I32InRange`, an id past the last expert is no error, and names no expert.
enum class IdType : u32 { I32, U32, I64, U64, I32InRange };

enum class Overflow : u32 { Error, Drop, Trim };

// What a route tells the whole mesh besides a fault that ends it.
struct Remark {
  u32 is_flagged;
  u32 demand;
};

// What one PE tells another at a meeting. `call` is written last.
struct alignas(128) Note {
  u64 call;
  u32 signature[kSignatureWords];
  Remark remark;
  Fault fault;
};

enum Meeting : u32 { kOpen, kClose };

// The start of every heap: the note that each PE left for each of a call's two meetings.
struct Mailbox {
  Note notes[2][kMaxPes];
};

// A PE's own device memory, which no peer touches.
struct State {
  Fault fault;         // Agreed with the team at the end of a call. The host clears it.
  u64 found;           // Nonzero once this call has seen a bad operand; the largest report wins.
  u32 missing;         // Nonzero once a wait has failed; see `Team::give_up`.
  u32 finished;        // The blocks of this kernel that are done.
  u64 calls[kMaxPes];  // The calls made so far with each PE. They only increase.
  u8* heaps[kMaxPes];  // Each PE's heap, as this GPU addresses it, or null past the last PE.
};

// What every kernel is told about the call that it belongs to.
struct Call {
  State* state;
  Status* status;
  const i32* members;  // The PE at [group][rank] of the mesh, or null when rank r is PE r.
  const i32* place;    // This PE's rank and group, or null with `members`.
  u64 staging;         // Where the staging area starts in every heap.
  u64 timeout_ticks;
  u64 serial;
  u32 pe;
  u32 num_ranks;
  u32 num_groups;
  u32 round;                       // A call that outgrows the staging area takes several rounds.
  u32 signature[kSignatureWords];  // What all members must agree on.
};

// Where one (token, k) goes: negative when it is not kept.
struct Slot {
  i32 rank;
  i32 row;
};

struct Routing {
  i32* source;  // [capacity]
  Slot* slots;  // [num_tokens, top_k]
  u32 num_tokens;
  u32 max_tokens;  // The most tokens on any rank: source = rank * max_tokens + token.
  u32 top_k;
  u32 capacity;
};

struct RouteArgs {
  Call call;
  Routing routing;
  const void* ids;
  const i32* placement;  // These two may be null.
  const i32* priority;
  i32* group_sizes;
  i32* num_rows;
  i32* demand;
  i32* expert;
  i32* layout;  // These three are null unless the route reports.
  i32* totals;
  i32* status;
  u64 tables[kRouteTables];  // Offsets in the staging area; see verbs/route/tables.h.
  IdType id_type;
  u32 num_experts;
  u32 num_queues;
  u32 experts_per_queue;
  u32 queues_per_rank;
  u32 buckets_per_rank;
  u32 alignment;
  u32 lending_limit;
  Overflow on_overflow;
  u32 flags_faults;
  u32 first_step;
  u32 last_step;
};

// The rows of one array, and the place where they wait in the staging area.
struct Payload {
  const u8* input;
  u8* output;
  u64 row_bytes;
  u64 staged_offset;
  u64 staged_row_bytes;
  Real real;  // `Bytes` when the rows are only copied.
  Wire wire;
  u32 num_rows;  // Those that the input of a combine has, which may be under the capacity.
  u16 padding;   // The byte that dispatch fills padding rows with.
  u16 poison;    // The byte that it fills all rows with after a fault.
};

// The part of a call that one round carries out.
struct Window {
  u64 begin;
  u64 end;
};

struct DispatchArgs {
  Call call;
  Routing routing;
  const void* weights;  // Null, or [num_tokens, top_k]. Row scales are staged at offset 0.
  Window tokens;
  Window bytes;  // The part of each row. Only rows that are copied unchanged are ever cut.
  u64 num_payloads;
  Payload payloads[kMaxPayloads];
};

// For combine and for the weight gradient, whose tokens fetch rows from the experts.
struct FetchArgs {
  Call call;
  Routing routing;
  const void* factors;  // Combine's weights or null; the weight gradient's x.
  Window rows;
  Window columns;
  Payload payload;
};

struct PositionArgs {
  const i32* source;
  i32* positions;
  u64 capacity;
  u32 num_ranks, max_tokens;
};

// The rest is for moeway.shmem. These three are those of rust/shmem.
enum class Operation : u32 { Put, Get, PutSignal, Atomic, WaitUntil, Fence, Quiet, BarrierAll };

// XLA holds them as arrays of uint32.
#pragma pack(push, 4)
struct Handle {
  u32 owner, serial;
  u64 offset, num_bytes;
  u32 item_bytes, is_signed;
};

struct Numbers {
  i64 pe, offset;
  u64 value, expected;
  i64 signal_offset;
};
#pragma pack(pop)

// Why an operation failed.
struct Refusal {
  enum Cause : u32 { kNone, kHandle, kPe, kRange, kWord, kNarrow, kWait } cause;
  u32 array;   // The position of the handle at fault.
  i64 number;  // The PE, the first element, or the word that is too wide.
  u64 num_bytes;
};

// Pinned host memory. `operation` is written last, and is one more than its code.
struct ShmemReport {
  Refusal refusal;
  Handle handle;
  u64 completed;  // The serial of the last operation to end.
  u32 operation;
};

struct ShmemState {
  u32 finished;      // The blocks of this kernel that are done.
  u32 failed_epoch;  // Operations of this epoch do nothing.
};

struct ShmemArgs {
  shmem::World world;
  ShmemState* state;
  ShmemReport* report;
  const Handle* live;  // The arrays that the PE has.
  const Numbers* numbers;
  const Handle* handles;
  Handle* next_handles;
  u8* data;  // The input of a put; otherwise the output.
  u64 num_bytes;
  u64 serial;
  u32 num_live;
  u32 num_handles;
  Operation operation;
  u32 modifier;  // An `Op` or a `Compare`.
  u32 epoch;     // It goes up when the host has raised a fault.
  u32 poison;    // The byte that fills the output after a fault.
};

struct CopyArgs {
  u8* to;
  const u8* from;
  u64 num_bytes;
};

struct AtomicArgs {
  shmem::World world;
  u64* word;
  u64* old;  // Pinned host memory.
  u64 value, expected;
  u32 op, pe;
};

}  // namespace moeway
