// What the host and the kernels share. rust/gpu/abi.rs holds the same layouts.
#pragma once

#include <moeway/shmem.h>

namespace moeway {

constexpr u32 kMaxPayloads = 8;
constexpr u32 kSignatureWords = 16;
constexpr u32 kRouteTables = 15;

enum class Real : u32 { F16, BF16, F32, F64, Bytes };
// The last three are those of the drop-in; see blockwise.h.
enum class Wire : u32 { None, Fp8, Fp4, Mxfp8, Mxfp4, Cast8, Blocks8, Blocks4 };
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
  u16 area;        // The staging area that it takes the call to have.
  u16 is_flagged;  // These two are its remark.
  u32 demand;
  Fault fault;
};

enum Meeting : u32 { kFirst, kSecond };

// The start of every heap: the notes that each PE has left, for odd and even calls between the two.
struct Mailbox {
  Note notes[2][2][kMaxPes];
};

// The kinds of task that the blocks of a kernel claim.
enum Duty : u32 { kPreparing, kSending };

// A PE's own device memory, which no peer touches.
struct State {
  Fault fault;          // Agreed with the team at the end of a call. The host clears it.
  u64 found;            // Nonzero once this call has seen a bad operand; the largest report wins.
  u32 missing;          // Nonzero once a wait has failed; see `Team::give_up`.
  u32 finished;         // The blocks of this kernel that are done.
  u32 claimed[2];       // The tasks of each duty that blocks have taken.
  u32 prepared;         // The tasks of the first duty that are done.
  u32 running;          // The `mark` of the round that has begun, or zero.
  u64 num_rounds;       // All that have ended.
  u64 num_whole_calls;  // The calls so far between all PEs of the world.
  u64 calls[kMaxPes];   // The calls made so far with each PE. They only increase.
  u8* heaps[kMaxPes];   // Each PE's heap, as this GPU addresses it, or null past the last PE.
};

// What every kernel is told about the call that it belongs to. Nothing in it counts calls, so a
// launch can be recorded and run again.
struct Call {
  State* state;
  Status* status;
  const i32* members;  // The PE at [group][rank] of the mesh, or null if `listed` has them.
  const i32* place;    // This PE's rank and group, or null if its position in `listed` says.
  u64 staging;         // Where the three staging areas start in every heap.
  u64 area_bytes;
  u64 signal_bytes;  // The part at the start of each area that holds signals, and never rows.
  u64 serial;        // What the host knows the round by, or zero in a recording.
  u32 mark;          // It differs between any two rounds that could overlap, and is not zero.
  u32 pe;
  u32 num_pes;
  u32 num_ranks;
  u32 num_groups;
  u32 round;                       // A call that outgrows a staging area takes several rounds.
  u32 signature[kSignatureWords];  // What all members must agree on.
  u8 listed[kMaxPes];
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

// What a token asks of a rank for one of its slots.
struct Order {
  u32 row;
  u32 k;
  u64 weight;  // The bits of a float or a double.
};

// For every verb that moves rows. A round is cut into tiles, each a strip of some tokens' rows.
struct RowsArgs {
  Call call;
  Routing routing;
  const void* weights;  // Null, or [num_tokens, top_k].
  const u8* others;     // The weight gradient's x, or what a dispatch with products multiplies by.
  u8* products;
  Window tokens;
  Window bytes;  // The part of each row.
  u64 strip_bytes;
  u64 counts_offset;  // In the staging area: [ranks, tokens] the orders of each token,
  u64 orders_offset;  // and [ranks, tokens, top_k] those orders.
  u32 tile_tokens;
  u32 num_strips;
  u32 num_tiles;
  u32 num_payloads;
  Payload payloads[kMaxPayloads];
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
