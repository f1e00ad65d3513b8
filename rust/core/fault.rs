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

/// The causes of a fault. native/include/moeway/status.h says what each means.
#[allow(missing_docs)]
pub mod kind {
    pub const NONE: u32 = 0;
    pub const BAD_ID: u32 = 1;
    pub const OVERFLOW: u32 = 2;
    pub const BAD_ROUTING: u32 = 3;
    pub const MISMATCH: u32 = 4;
    pub const TOO_FEW_ROWS: u32 = 5;
    pub const BAD_PE: u32 = 6;
    pub const BAD_ADDRESS: u32 = 7;
    pub const BAD_OPERATION: u32 = 8;
    pub const STALLED: u32 = 9;
    pub const STOPPED: u32 = 10;
    pub const DIED: u32 = 11;
    pub const BAD_MEMBERS: u32 = 12;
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

/// The kernels compare these words between the ranks.
pub type Signature = [u32; 14];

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
        config.weighted.into(),
        config.wire.map_or(0, |wire| wire as usize),
        row_bytes,
        rows.finish() as usize,
    ]
    .map(|word| word as u32)
}

/// The signature of the roll call that comes before `verb`. No verb has one like it.
pub fn roll_call_signature(verb: Verb) -> Signature {
    let mut words = Signature::default();
    words[0] = verb as u32;
    words
}

/// Puts one word of a signature into words.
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
        9 => format!("on_overflow={:?}", pick(&["error", "drop"])),
        10 => pick(&["no weights", "weights"]).into(),
        11 => format!("wire={}", pick(&["None", "\"fp8\"", "\"fp4\""])),
        12 => format!("rows of {value} bytes"),
        _ => format!("dtypes, shapes and options that hash to {value:08x}"),
    }
}

/// The error that `fault` stands for, if any. `timeout` is that of the latest call.
pub fn to_error(fault: Fault, timeout: Duration) -> Option<Error> {
    let group = (fault.num_groups > 1).then_some(fault.group as usize);
    let place = Place {
        rank: fault.rank as usize,
        group,
    };
    let error = match fault.kind {
        kind::NONE => return None,
        kind::BAD_ID => Error::ExpertId {
            place,
            token: (fault.location >> 32) as usize,
            slot: fault.location as u32 as usize,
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

/// Raises the fault of a route on the XLA back end, if there is one.
///
/// Exported programs store its form, which is six words: the cause, the position of the device at
/// fault, a token, a slot, and the two halves of a value.
pub fn raise_packed(config: &Config, words: &[i32]) -> Result<()> {
    let &[cause @ 0..=2, device_idx @ (0..), token, slot, low, high] = words else {
        return Err(Error::Invalid(format!("{words:?} is not a fault record")));
    };
    let join = |high: i32, low: i32| u64::from(high as u32) << 32 | u64::from(low as u32);
    let (kind, unit, expected) = match cause {
        0 => return Ok(()),
        1 => (kind::OVERFLOW, config.alignment, config.capacity),
        _ => (kind::BAD_ID, 1, config.num_experts),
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
