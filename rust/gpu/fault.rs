//! What the ranks of a call must agree on, and the errors that kernels report.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use super::abi::{ANY_PE, Fault, SIGNATURE_WORDS, fault_kind};
use crate::Error;
use crate::core::config::{Config, Place};
use crate::core::tensor::Shape;
use crate::core::verb::Verb;

/// The kernels compare these words between the ranks.
pub type Signature = [u32; SIGNATURE_WORDS];

/// What the first word of a signature stands for.
const OPERATIONS: [&str; 4] = [
    Verb::Route.name(),
    Verb::Dispatch.name(),
    Verb::Combine.name(),
    Verb::Dot.name(),
];

/// The signature of a verb. `payloads` are the arrays whose rows travel, and `terms` is whatever
/// else the ranks must agree on.
pub fn signature(
    verb: Verb,
    config: &Config,
    max_tokens: usize,
    top_k: usize,
    payloads: &[&Shape],
    terms: &str,
) -> Signature {
    let mut rows = DefaultHasher::new();
    terms.hash(&mut rows);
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
        fault_kind::NONE => return None,
        fault_kind::BAD_ID => Error::ExpertId {
            place,
            token: (fault.location >> 32) as usize,
            slot: fault.location as u32 as usize,
            id: fault.value.into(),
            num_experts: fault.expected as usize,
        },
        fault_kind::OVERFLOW => Error::Overflow {
            place,
            demand: fault.value as usize,
            capacity: fault.expected as usize,
        },
        fault_kind::BAD_ROUTING => {
            Error::Invalid("the routing holds an index that route did not write".into()).on(place)
        }
        fault_kind::TOO_FEW_ROWS => Error::Invalid(format!(
            "the dispatch gave it {} rows, but it passes fewer",
            fault.value
        ))
        .on(place),
        fault_kind::MISMATCH => Error::Disagreement {
            first: Place {
                rank: 0,
                group: group.map(|_| 0),
            },
            first_has: describe(fault.location, fault.expected),
            second: place,
            second_has: describe(fault.location, fault.value),
        },
        fault_kind::STALLED => Error::Timeout {
            awaited: place.to_string(),
            timeout,
        },
        fault_kind::STOPPED => stopped(place.to_string()),
        fault_kind::DIED => Error::Died(place.to_string()),
        fault_kind::BAD_MEMBERS => Error::Invalid(format!(
            "the table of members on GPU {} names a GPU that is not connected, or does not have \
             this one at its place",
            fault.value
        )),
        kind => Error::Internal(format!("a kernel reported fault {kind}")),
    };
    Some(error.during(OPERATIONS.get(fault.verb as usize).unwrap_or(&"moeway")))
}

/// The error that a shmem operation of a kernel left as `word`.
pub fn of_shmem(word: u64, num_pes: usize, first_dead: u32) -> Error {
    let (kind, value) = ((word >> 56) as u32, word << 8 >> 8);
    let awaited = match value as usize {
        ANY_PE => "a signal".to_owned(),
        pe => format!("PE {pe}"),
    };
    match kind {
        fault_kind::BAD_PE => {
            Error::Invalid(format!("there is no PE {} among {num_pes}", value as i32))
        }
        fault_kind::BAD_ADDRESS => Error::Invalid(format!(
            "the range at {value:#x} is not aligned, or is not within symmetric memory"
        )),
        fault_kind::BAD_OPERATION => Error::Invalid(format!(
            "operation code {} is not one that the call takes",
            value as i32
        )),
        fault_kind::STALLED => Error::Timeout {
            awaited,
            timeout: crate::settings::timeout(),
        },
        fault_kind::STOPPED => stopped(awaited),
        fault_kind::DIED if value as usize == ANY_PE => Error::Died(format!("PE {first_dead}")),
        fault_kind::DIED => Error::Died(awaited),
        kind => Error::Internal(format!("a kernel reported fault {kind}")),
    }
}

fn stopped(awaited: String) -> Error {
    Error::Interrupted {
        cause: "Ctrl-C or the exit of the process",
        awaited,
    }
}
