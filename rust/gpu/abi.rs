//! What the host and the kernels share. native/kernels/common/abi.h and native/include hold the same
//! layouts, and say what each field means. Device addresses are integers here.

#![allow(missing_docs)]

use std::sync::atomic::{AtomicU32, AtomicU64};

use bytemuck::{Pod, Zeroable};

pub use super::driver::LANES;
use crate::Error;
use crate::core::fault::{Fault, Signature, kind, stopped};

/// The most GPUs in a world.
pub const MAX_PES: usize = 256;
pub const ANY_PE: usize = MAX_PES;
pub const STOP_ALL: u32 = u32::MAX;
/// The most arrays that one round of a dispatch carries.
pub const MAX_PAYLOADS: usize = 8;
/// The notes at the start of every heap.
pub const MAILBOX_BYTES: usize = 4 * MAX_PES * 128;
/// What a token asks of a rank for one slot.
pub const ORDER_BYTES: usize = 16;

pub const MAX_WAVES: usize = 16;
/// The bytes of a row that a wave copies at once.
pub const PIECE_BYTES: usize = 4096;
/// The numbers that a lane converts at once.
pub const PER_LANE: usize = 8;
/// The numbers that a wave converts at once.
pub const STEP: usize = PER_LANE * LANES;
/// The steps of the route kernel.
pub const ROUTE_STEPS: u32 = 3;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Real {
    F16,
    Bf16,
    F32,
    F64,
    Bytes,
}

#[derive(Clone, Copy)]
pub enum IdType {
    I32,
    U32,
    I64,
    U64,
    I32InRange,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct State {
    pub fault: Fault,
    pub found: u64,
    pub missing: u32,
    pub finished: u32,
    pub claimed: [u32; 2],
    pub prepared: u32,
    pub running: u32,
    pub num_rounds: u64,
    pub num_whole_calls: u64,
    pub calls: [u64; MAX_PES],
    pub heaps: [u64; MAX_PES],
}

#[repr(C)]
pub struct Status {
    pub completed: AtomicU64,
    pub fault: [AtomicU64; size_of::<Fault>() / 8],
    pub shmem_fault: AtomicU64,
    pub broken: AtomicU32,
    pub stops: AtomicU32,
    pub dead: [AtomicU32; MAX_PES + 1],
    pub timeout_ticks: AtomicU64,
    pub num_begun: AtomicU64,
    pub num_ended: AtomicU64,
}

// SAFETY: it is made of atomic integers.
unsafe impl Zeroable for Status {}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Call {
    pub state: u64,
    pub status: u64,
    pub members: u64,
    pub place: u64,
    pub staging: u64,
    pub area_bytes: u64,
    pub signal_bytes: u64,
    pub serial: u64,
    pub mark: u32,
    pub pe: u32,
    pub num_pes: u32,
    pub num_ranks: u32,
    pub num_groups: u32,
    pub round: u32,
    pub signature: Signature,
    pub listed: [u8; MAX_PES],
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Routing {
    pub source: u64,
    pub slots: u64,
    pub num_tokens: u32,
    pub max_tokens: u32,
    pub top_k: u32,
    pub capacity: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct RouteArgs {
    pub call: Call,
    pub routing: Routing,
    pub ids: u64,
    pub placement: u64,
    pub priority: u64,
    pub group_sizes: u64,
    pub num_rows: u64,
    pub demand: u64,
    pub expert: u64,
    pub layout: u64,
    pub totals: u64,
    pub status: u64,
    pub tables: [u64; 15],
    pub id_type: u32,
    pub num_experts: u32,
    pub num_queues: u32,
    pub experts_per_queue: u32,
    pub queues_per_rank: u32,
    pub buckets_per_rank: u32,
    pub alignment: u32,
    pub lending_limit: u32,
    pub on_overflow: u32,
    pub flags_faults: u32,
    pub first_step: u32,
    pub last_step: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Payload {
    pub input: u64,
    pub output: u64,
    pub row_bytes: u64,
    pub staged_offset: u64,
    pub staged_row_bytes: u64,
    pub real: u32,
    pub wire: u32,
    pub num_rows: u32,
    pub padding: u16,
    pub poison: u16,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Window {
    pub begin: u64,
    pub end: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct RowsArgs {
    pub call: Call,
    pub routing: Routing,
    pub weights: u64,
    pub others: u64,
    pub products: u64,
    pub tokens: Window,
    pub bytes: Window,
    pub strip_bytes: u64,
    pub counts_offset: u64,
    pub orders_offset: u64,
    pub tile_tokens: u32,
    pub num_strips: u32,
    pub num_tiles: u32,
    pub num_payloads: u32,
    pub payloads: [Payload; MAX_PAYLOADS],
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct World {
    pub heaps: u64,
    pub heap: u64,
    pub status: u64,
    pub arrivals: u64,
    pub begin: u64,
    pub end: u64,
    pub timeout_ticks: u64,
    pub pe: u32,
    pub num_pes: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct PositionArgs {
    pub source: u64,
    pub positions: u64,
    pub capacity: u64,
    pub num_ranks: u32,
    pub max_tokens: u32,
}

pub const SHMEM_STATE_BYTES: usize = 8;

pub mod refusal {
    pub const HANDLE: u32 = 1;
    pub const PE: u32 = 2;
    pub const RANGE: u32 = 3;
    pub const WORD: u32 = 4;
    pub const NARROW: u32 = 5;
}

/// A `Refusal`, and the handle that follows it.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Refused {
    pub cause: u32,
    pub array: u32,
    pub number: i64,
    pub num_bytes: u64,
    pub handle: [u64; 4],
}

#[repr(C)]
pub struct ShmemReport {
    pub details: [AtomicU64; size_of::<Refused>() / 8],
    pub completed: AtomicU64,
    pub operation: AtomicU32,
}

// SAFETY: it is made of atomic integers.
unsafe impl Zeroable for ShmemReport {}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct ShmemArgs {
    pub world: World,
    pub state: u64,
    pub report: u64,
    pub live: u64,
    pub numbers: u64,
    pub handles: u64,
    pub next_handles: u64,
    pub data: u64,
    pub num_bytes: u64,
    pub serial: u64,
    pub num_live: u32,
    pub num_handles: u32,
    pub operation: u32,
    pub modifier: u32,
    pub epoch: u32,
    pub poison: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct AtomicArgs {
    pub world: World,
    pub word: u64,
    pub old: u64,
    pub value: u64,
    pub expected: u64,
    pub op: u32,
    pub pe: u32,
}

/// The error that a shmem operation of a kernel left as `word`.
pub fn shmem_error(word: u64, num_pes: usize, first_dead: u32) -> Error {
    let (kind, value) = ((word >> 56) as u32, word << 8 >> 8);
    let awaited = match value as usize {
        ANY_PE => "a signal".to_owned(),
        pe => format!("PE {pe}"),
    };
    match kind {
        kind::BAD_PE => Error::Invalid(format!("there is no PE {} among {num_pes}", value as i32)),
        kind::BAD_ADDRESS => Error::Invalid(format!(
            "the range at {value:#x} is not aligned, or is not within symmetric memory"
        )),
        kind::BAD_OPERATION => Error::Invalid(format!(
            "operation code {} is not one that the call takes",
            value as i32
        )),
        kind::STALLED => Error::Timeout {
            awaited,
            timeout: crate::settings::timeout(),
        },
        kind::STOPPED => stopped(awaited),
        kind::DIED if value as usize == ANY_PE => Error::Died(format!("PE {first_dead}")),
        kind::DIED => Error::Died(awaited),
        kind => Error::Internal(format!("a kernel reported fault {kind}")),
    }
}
