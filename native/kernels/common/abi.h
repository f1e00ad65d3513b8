// What the host and the kernels share. rust/gpu/abi.rs holds the same layouts. team.h explains
// meetings, notes and staging areas, and verbs/tiles.h explains orders and tiles.
#pragma once

#include <moeway/shmem.h>

namespace moeway {

constexpr u32 kMaxPayloads = 8;
constexpr u32 kSignatureWords = 16;
constexpr u32 kRouteTables = 15;

// The dtype of a row's values. With `Bytes`, the row is only copied.
enum class Real : u32 { F16, BF16, F32, F64, Bytes };
// The format in which rows travel. The last three are those of moeway.mori; see blockwise.h.
enum class Wire : u32 { None, Fp8, Fp4, Mxfp8, Mxfp4, Cast8, Blocks8, Blocks4 };
// With `I32InRange`, an id past the last expert is no error, and names no expert.
enum class IdType : u32 { I32, U32, I64, U64, I32InRange };

enum class Overflow : u32 { Error, Drop, Trim };

// What a route tells the whole mesh even when it does not fail: whether it has found a fault that
// `on_error="flag"` lets pass, and the most rows that a rank of its expert group needs.
struct Remark {
  u32 is_flagged;
  u32 demand;
};

// What one PE tells another at a meeting. `call` is written last.
struct alignas(128) Note {
  u64 call;  // The number of this call among those between the two PEs.
  u32 signature[kSignatureWords];
  u16 area;        // The staging area that the sender has chosen for the call.
  u16 is_flagged;  // This field and the next are the sender's `Remark`.
  u32 demand;
  Fault fault;
};

enum Meeting : u32 { kFirst, kSecond };

// The start of every heap, where the other PEs leave their notes. The indices are the parity of the
// call's number, the meeting, and the sender. With the parity, a PE that is one call ahead does not
// overwrite a note that is still being read.
struct Mailbox {
  Note notes[2][2][kMaxPes];
};

// The kinds of task that the blocks of a kernel claim: pushing orders, and pushing tiles.
enum Duty : u32 { kPreparing, kSending };

// A PE's own device memory, which no peer touches.
struct State {
  Fault fault;          // Agreed with the team at the end of a call. The host clears it.
  u64 found;            // Nonzero once this call has seen a bad operand; see `Team::report`.
  u32 missing;          // Nonzero once a wait has failed; see `Team::give_up`.
  u32 finished;         // The blocks of this kernel that are done.
  u32 claimed[2];       // The tasks of each duty that blocks have taken.
  u32 prepared;         // The tasks of `kPreparing` that are done.
  u32 running;          // The `mark` of the round that has begun, or zero.
  u64 num_rounds;       // The rounds that have ended.
  u64 num_whole_calls;  // The calls so far between all PEs of the world.
  u64 calls[kMaxPes];   // The calls made so far with each PE. They only increase.
  u8* heaps[kMaxPes];   // Each PE's heap, as this GPU addresses it, or null past the last PE.
};

// What every kernel is told about the call that it belongs to. The counters of calls are in `State`
// and not here, so that a HIP graph can record a launch and replay it.
struct Call {
  State* state;
  Status* status;
  const i32* members;  // The PE at [group][rank] of the mesh, or null if `listed` has them.
  const i32* place;    // This PE's rank and group, or null if they follow from `listed`.
  u64 staging;         // Where the three staging areas start in every heap.
  u64 area_bytes;
  u64 signal_bytes;  // The part at the start of each area that holds signals, and never rows.
  u64 serial;        // The host's number for the round, or zero in a HIP graph.
  u32 mark;          // It differs between any two rounds that could overlap, and is not zero.
  u32 pe;
  u32 num_pes;
  u32 num_ranks;
  u32 num_groups;
  u32 round;                       // A call that outgrows a staging area takes several rounds.
  u32 signature[kSignatureWords];  // What all members must agree on.
  u8 listed[kMaxPes];              // The table of members, when the host knows it.
};

// Where one (token, k) goes. Both fields are negative when the slot has no expert or was dropped.
struct Slot {
  i32 rank;
  i32 row;
};

struct Routing {
  i32* source;  // [capacity] the token in each row, or -1 for padding.
  Slot* slots;  // [num_tokens, top_k]
  u32 num_tokens;
  u32 max_tokens;  // The most tokens on any rank: source = rank * max_tokens + token.
  u32 top_k;
  u32 capacity;
};

// `Tables` in rust/core/plan/tables.rs says what the results hold.
struct RouteArgs {
  Call call;
  Routing routing;
  const void* ids;
  const i32* placement;  // Null if there is none.
  const i32* priority;   // Null if there is none.
  i32* group_sizes;
  i32* num_rows;
  i32* demand;
  i32* expert;
  i32* layout;  // This and the next two are null unless the config asks for reports.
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
  u32 lending_limit;  // The load that lending aims for, in blocks of `alignment` rows.
  Overflow on_overflow;
  u32 flags_faults;  // Nonzero with `on_error="flag"`.
  u32 first_step;    // The first and the last `route::Step` that this launch runs.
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
  u32 num_rows;  // The rows of the input of a combine, which may be fewer than the capacity.
  u16 padding;   // The byte that dispatch fills padding rows with.
  u16 poison;    // The byte that it fills all rows with after a fault.
};

// A range of tokens, or of the bytes of a row. A round moves one range of each.
struct Window {
  u64 begin;
  u64 end;
};

// What a token asks of a rank for one of its slots.
struct Order {
  u32 row;
  u32 k;
  u64 weight;  // The bits of a float, or of a double for float64 rows.
};

// The arguments of every verb that moves rows. A round is cut into tiles. Each has `tile_tokens`
// tokens, and one *strip* of their rows, which is `strip_bytes` long.
struct RowsArgs {
  Call call;
  Routing routing;
  const void* weights;  // Null, or [num_tokens, top_k].
  const u8* others;     // The weight gradient's x, or what a dispatch with products multiplies by.
  u8* products;         // [capacity] the second result of a dispatch with products.
  Window tokens;
  Window bytes;  // The part of each row.
  u64 strip_bytes;
  u64 counts_offset;  // In the staging area, [ranks, tokens] the number of orders of each token.
  u64 orders_offset;  // In the staging area, [ranks, tokens, top_k] the orders themselves.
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

// The rest is for moeway.shmem. rust/shmem defines `Operation`, `Handle` and `Numbers`.
enum class Operation : u32 { Put, Get, PutSignal, Atomic, WaitUntil, Fence, Quiet, BarrierAll };

// A `Handle` names a symmetric array, and `Numbers` are the operands of an operation. XLA holds
// both as arrays of uint32, so they are aligned to four bytes only.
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

// It lies in pinned host memory. After a failure, `operation` is written last, as the code of the
// operation plus one, so zero means that nothing has failed.
struct ShmemReport {
  Refusal refusal;
  Handle handle;
  u64 completed;  // The serial of the last operation to end.
  u32 operation;
};

struct ShmemState {
  u32 finished;      // The blocks of this kernel that are done.
  u32 failed_epoch;  // The `epoch` of the last failure. The rest of that epoch does nothing.
};

struct ShmemArgs {
  shmem::World world;
  ShmemState* state;
  ShmemReport* report;
  const Handle* live;  // The handles of the arrays that the PE has allocated and not freed.
  const Numbers* numbers;
  const Handle* handles;
  Handle* next_handles;  // The result into which `handles` is copied.
  u8* data;              // The input of a put; otherwise the output.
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
