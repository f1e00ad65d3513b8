//! The record in which a device reports a fault, and the error that it stands for.
//!
//! The GPU's kernels and the XLA back end cannot write text, so both leave a [`Fault`]. Only the
//! host turns it into an [`Error`], so every back end has the same words for the same cause.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use bytemuck::{Pod, Zeroable};

use crate::core::config::{Config, Place};
use crate::core::tensor::Shape;
use crate::core::verb::{Terms, Verb};
use crate::{Error, Result};

/// The causes of a fault. `FaultKind` in native/include/moeway/status.h has the same numbers.
pub mod kind {
    /// There is no fault.
    pub const NONE: u32 = 0;
    /// An expert id is past the last expert.
    pub const BAD_ID: u32 = 1;
    /// More rows are bound for a rank than its buffer holds.
    pub const OVERFLOW: u32 = 2;
    /// A routing holds an index that no route has written.
    pub const BAD_ROUTING: u32 = 3;
    /// The ranks of a call have different signatures.
    pub const MISMATCH: u32 = 4;
    /// The operand of a combine ends before the last row that is in use.
    pub const TOO_FEW_ROWS: u32 = 5;
    /// A shmem operation names a PE that does not exist.
    pub const BAD_PE: u32 = 6;
    /// A shmem operation names an address outside the symmetric heap.
    pub const BAD_ADDRESS: u32 = 7;
    /// A shmem operation asks for an update that it does not have.
    pub const BAD_OPERATION: u32 = 8;
    /// A wait reached its deadline.
    pub const STALLED: u32 = 9;
    /// The host ended a wait, because of Ctrl-C or the exit of the process.
    pub const STOPPED: u32 = 10;
    /// The process of a peer has ended.
    pub const DIED: u32 = 11;
    /// The table of a call's GPUs does not match those that are connected.
    pub const BAD_MEMBERS: u32 = 12;
    /// An entry of a placement is neither an expert nor -1.
    pub const BAD_PLACEMENT: u32 = 13;
    /// A token asks for an expert that the placement has on no rank.
    pub const UNPLACED: u32 = 14;
    /// A priority is NaN.
    pub const BAD_PRIORITY: u32 = 15;
    /// The ranks of an expert group passed different placements.
    pub const UNLIKE_PLACEMENT: u32 = 16;
    /// A routing was made by another rank.
    pub const FOREIGN_ROUTING: u32 = 17;
    /// Two calls ran on one GPU at the same time.
    pub const OVERLAPPED: u32 = 18;
    /// The GPUs are out of step, because they once disagreed about a call's mesh.
    pub const ASTRAY: u32 = 19;
}

/// A fault. native/include/moeway/status.h has the same layout, and says what each field means.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
#[allow(missing_docs)]
pub struct Fault {
    pub kind: u32,
    pub verb: u32,
    pub rank: u16,
    pub group: u16,
    pub num_groups: u32,
    pub id: u64,
    pub value: u64,
    pub expected: u64,
    pub location: u64,
}

/// What a rank takes a call to be: its verb, sizes and options. The GPU's kernels compare these
/// words between the ranks.
pub type Signature = [u32; 16];

/// What the first word of a signature stands for.
const OPERATIONS: [&str; 4] = [
    Verb::Route.name(),
    Verb::Dispatch.name(),
    Verb::Combine.name(),
    Verb::Dot.name(),
];

/// The signature of a call. `payloads` are the arrays whose rows travel.
pub fn signature(terms: &Terms, max_tokens: usize, top_k: usize, payloads: &[&Shape]) -> Signature {
    let (verb, config, mut rows) = (terms.verb, terms.config, DefaultHasher::new());
    let planning = config.planning;
    terms.label.hash(&mut rows);
    payloads
        .iter()
        .for_each(|shape| shape.with_rows(0).to_string().hash(&mut rows));
    let row_bytes: usize = payloads.iter().flat_map(|shape| shape.row_bytes()).sum();
    [
        verb as usize,
        config.num_ranks,
        config.num_groups,
        config.num_experts,
        max_tokens,
        top_k,
        config.layout as usize,
        config.alignment,
        config.capacity,
        config.on_overflow as usize,
        usize::from(config.weighted)
            | usize::from(config.with_products) << 1
            | usize::from(config.rounds_twice) << 2,
        config.wire.map_or(0, |wire| wire as usize),
        row_bytes,
        rows.finish() as usize,
        (planning.num_spares + planning.num_placed) << 1 | usize::from(planning.num_placed > 0),
        planning.num_rounds << 2
            | usize::from(planning.prioritised) << 1
            | usize::from(planning.flags_faults),
    ]
    .map(|word| word as u32)
}

/// The signature of the roll call that comes before `verb`. A roll call is a round that moves no
/// rows, and only shares the GPUs' faults. Its count of ranks is zero, which no verb's is.
pub fn roll_call_signature(verb: Verb) -> Signature {
    let mut words = Signature::default();
    words[0] = verb as u32;
    words
}

/// Says, for a message, what `value` means as the word at `word_idx` of a [`Signature`].
fn describe(word_idx: u64, value: u64) -> String {
    let pick = |names: &[&'static str]| names.get(value as usize).copied().unwrap_or("?");
    match word_idx {
        0 => format!("a call of {}", pick(&OPERATIONS)),
        1 if value == 0 => "the first call of a launch".into(),
        1 => format!("{value} ranks"),
        2 => format!("{value} expert groups"),
        3 => format!("num_experts={value}"),
        4 => format!("{value} tokens"),
        5 => format!("top-{value}"),
        6 => format!("layout={:?}", pick(&["expert", "rank"])),
        7 => format!("alignment={value}"),
        8 => format!("capacity={value}"),
        9 => format!("on_overflow={:?}", pick(&["error", "drop", "trim"])),
        10 => format!(
            "{} and rounding={:?}",
            ["no weights", "weights", "?", "weights, their gradient"][value as usize & 3],
            ["once", "twice"][value as usize >> 2 & 1]
        ),
        11 if value == 0 => "wire=None".into(),
        11 => format!("wire={:?}", pick(&["", "fp8", "fp4", "mxfp8", "mxfp4"])),
        12 => format!("rows of {value} bytes"),
        13 => format!("dtypes, shapes and options that hash to {value:08x}"),
        14 if value & 1 == 0 => format!("spares={}", value >> 1),
        14 => format!("a placement of {} groups a rank", value >> 1),
        _ => format!(
            "on_error={:?}, {} priority and {} rounds",
            ["raise", "flag"][value as usize & 1],
            ["no", "a"][value as usize >> 1 & 1],
            value >> 2
        ),
    }
}

/// The error that `fault` stands for, if any. `timeout` is that of the latest call.
pub fn to_error(fault: Fault, timeout: Duration) -> Option<Error> {
    let group = (fault.num_groups > 1).then_some(fault.group as usize);
    let place = Place {
        rank: fault.rank as usize,
        group,
    };
    let at = (
        (fault.location >> 32) as usize,
        fault.location as u32 as usize,
    );
    let error = match fault.kind {
        kind::NONE => return None,
        kind::BAD_ID => Error::ExpertId {
            place,
            token: at.0,
            slot: at.1,
            id: fault.value.into(),
            num_experts: fault.expected as usize,
        },
        kind::OVERFLOW => Error::Overflow {
            place,
            demand: fault.value as usize,
            capacity: fault.expected as usize,
        },
        kind::BAD_ROUTING => {
            Error::Invalid("the routing holds an index that route did not write".into()).on(place)
        }
        kind::BAD_PLACEMENT => {
            bad_placement(at, fault.value as i32, fault.expected as usize).on(place)
        }
        kind::UNPLACED => unplaced(at, fault.value as usize).on(place),
        kind::BAD_PRIORITY => bad_priority(at).on(place),
        kind::UNLIKE_PLACEMENT => {
            unlike_placement(place, at, fault.value as i32, fault.expected as i32)
        }
        kind::FOREIGN_ROUTING => made_elsewhere(fault.value as i32).on(place),
        kind::TOO_FEW_ROWS => too_few_rows(fault.value as usize).on(place),
        kind::MISMATCH => Error::Disagreement {
            first: Place {
                rank: 0,
                group: group.map(|_| 0),
            },
            first_has: describe(fault.location, fault.expected),
            second: place,
            second_has: describe(fault.location, fault.value),
        },
        kind::STALLED => Error::Timeout {
            awaited: place.to_string(),
            timeout,
        },
        kind::STOPPED => stopped(place.to_string()),
        kind::DIED => Error::Died(place.to_string()),
        kind::BAD_MEMBERS => Error::Invalid(format!(
            "the table of members on GPU {} names a GPU that is not connected, or does not have \
             this one at its place",
            fault.value
        )),
        kind::ASTRAY => Error::Rocm(
            "the GPUs are out of step, since they once disagreed about a call's mesh; restart the \
             job"
            .into(),
        ),
        kind::OVERLAPPED => Error::Rocm(
            "two calls ran at once; do not set XLA's --xla_gpu_command_buffer_scheduling_mode to \
             CONCURRENT"
                .into(),
        )
        .on(place),
        kind => Error::Internal(format!("a kernel reported fault {kind}")),
    };
    Some(error.during(OPERATIONS.get(fault.verb as usize).unwrap_or(&"moeway")))
}

/// The error of a kernel's wait for `awaited` that the host has ended.
pub fn stopped(awaited: String) -> Error {
    Error::Interrupted {
        cause: "Ctrl-C or the exit of the process",
        awaited,
    }
}

/// The error of a combine whose operand ends before the last of the `num_rows` that are in use.
pub fn too_few_rows(num_rows: usize) -> Error {
    Error::Invalid(format!(
        "the dispatch gave it {num_rows} rows, but it passes fewer"
    ))
}

/// The error of an entry of a placement that is neither an expert nor -1.
pub fn bad_placement((rank, bucket): (usize, usize), id: i32, num_experts: usize) -> Error {
    Error::Invalid(format!(
        "placement[{rank}, {bucket}] is {id}, but it must be -1 or an expert below {num_experts}"
    ))
}

/// The error of an id whose expert is in no group of the placement.
pub fn unplaced((token, slot): (usize, usize), id: usize) -> Error {
    Error::Invalid(format!(
        "expert_ids[{token}, {slot}] is {id}, but the placement has that expert on no rank"
    ))
}

/// The error of a priority that cannot be compared.
pub fn bad_priority((token, slot): (usize, usize)) -> Error {
    Error::Invalid(format!("priority[{token}, {slot}] is NaN"))
}

/// The error of a placement whose entry is `id` at `place`, and `expected` on the first rank.
pub fn unlike_placement(
    place: Place,
    (rank, bucket): (usize, usize),
    id: i32,
    expected: i32,
) -> Error {
    let entry = |id| format!("placement[{rank}, {bucket}] = {id}");
    Error::Disagreement {
        first: Place { rank: 0, ..place },
        first_has: entry(expected),
        second: place,
        second_has: entry(id),
    }
}

/// The error of a routing that the rank `maker` has made.
pub fn made_elsewhere(maker: i32) -> Error {
    Error::Invalid(format!(
        "the routing was made by rank {maker}; pass a Routing into shard_map with the mesh and \
         the spec that it came out with. From moe, that is P((*data_axes, *expert_axes)) whatever \
         the order in token_spec, such as P((\"dp\", \"ep\"))"
    ))
}

/// Raises the fault of a route on the XLA back end, if there is one.
///
/// Exported programs store the form of that record, which is six words: the cause, the position of
/// the device at fault, the two indices of the entry at fault, and the low and the high half of a
/// value. For placements that differ, the low half is that device's entry and the high half is the
/// first rank's.
pub fn raise_packed(config: &Config, words: &[i32]) -> Result<()> {
    let &[cause @ 0..=7, device_idx @ (0..), token, slot, low, high] = words else {
        return Err(Error::Invalid(format!("{words:?} is not a fault record")));
    };
    let join = |high: i32, low: i32| u64::from(high as u32) << 32 | u64::from(low as u32);
    let (kind, unit, expected) = match cause {
        0 => return Ok(()),
        1 => (kind::OVERFLOW, config.alignment, config.capacity),
        2 => (kind::BAD_ID, 1, config.num_experts),
        3 => (kind::UNPLACED, 1, 0),
        4 => (kind::BAD_PRIORITY, 1, 0),
        5 => (kind::UNLIKE_PLACEMENT, 1, high as usize),
        6 => (kind::BAD_PLACEMENT, 1, config.num_experts),
        _ => (kind::FOREIGN_ROUTING, 1, 0),
    };
    let place = config.place(device_idx as usize);
    let fault = Fault {
        kind,
        verb: Verb::Route as u32,
        rank: place.rank as u16,
        group: place.group.unwrap_or(0) as u16,
        num_groups: config.num_groups as u32,
        id: 0,
        value: join(high, low).saturating_mul(unit as u64),
        expected: expected as u64,
        location: join(token, slot),
    };
    to_error(fault, Duration::ZERO).map_or(Ok(()), Err)
}
