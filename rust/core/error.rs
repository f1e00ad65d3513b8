//! Every way in which a call can fail.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use crate::core::config::Place;

/// The result of a call that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure. It is `Clone` because every rank of a collective gets the same one.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Error {
    /// A field of a config, packed or not, holds a value that is not allowed.
    #[error("bad config: {field} {problem}")]
    Config {
        /// The field at fault.
        field: &'static str,
        /// What is wrong with it.
        problem: String,
    },
    /// An operand, result, attribute or argument is not what the operation takes.
    #[error("{0}")]
    Invalid(String),
    /// An expert id is past the last expert.
    #[error("{place}: expert_ids[{token}, {slot}] is {id}, but num_experts is {num_experts}")]
    ExpertId {
        /// The rank that passed it.
        place: Place,
        /// The token that holds it.
        token: usize,
        /// Its position among the token's ids.
        slot: usize,
        /// The id.
        id: i128,
        /// One more than the largest valid id.
        num_experts: usize,
    },
    /// More rows are bound for a rank than its buffer holds.
    #[error(
        "{place} needs {demand} rows, but the capacity is {capacity}; \
         raise it, or pass on_overflow=\"drop\" or \"trim\", or more spares"
    )]
    Overflow {
        /// The rank that would overflow.
        place: Place,
        /// The rows that it needs.
        demand: usize,
        /// The rows that it has.
        capacity: usize,
    },
    /// The ranks of one collective call passed different arguments.
    #[error("ranks disagree: {first} has {first_has}, but {second} has {second_has}")]
    Disagreement {
        /// The lowest rank.
        first: Place,
        /// What it passed.
        first_has: String,
        /// The lowest rank that differs from it.
        second: Place,
        /// What that one passed.
        second_has: String,
    },
    /// A wait reached its deadline.
    #[error(
        "timed out after {} s waiting for {awaited}; every rank must make the same calls \
         (to wait longer, set moeway.configure(timeout=...) or MOEWAY_TIMEOUT)",
        timeout.as_secs_f64()
    )]
    Timeout {
        /// Who or what did not come.
        awaited: String,
        /// How long the wait was.
        timeout: Duration,
    },
    /// A wait was ended early.
    #[error("{cause} ended the wait for {awaited}")]
    Interrupted {
        /// What ended it.
        cause: &'static str,
        /// Who had not come.
        awaited: String,
    },
    /// The process of the named peer has ended.
    #[error("{0} has died or exited")]
    Died(String),
    /// The named peer has closed its heap in good order, and takes no more calls.
    #[error("{0} has finalised its heap")]
    Left(String),
    /// The heap has no room for a block.
    #[error(
        "the heap of {size} bytes has no room for {requested} more; it needs {needed} bytes: \
         set moeway.configure(heap_size=...) or MOEWAY_HEAP_SIZE"
    )]
    Exhausted {
        /// The bytes of the block.
        requested: usize,
        /// The smallest heap that would have had room.
        needed: usize,
        /// The bytes of the heap.
        size: usize,
    },
    /// Another rank's error, in its own words, which name the rank.
    #[error("{0}")]
    Reported(String),
    /// The operating system, UCX or Python refused a call.
    #[error("{call} failed: {cause}")]
    System {
        /// The call.
        call: &'static str,
        /// The system's message.
        cause: String,
    },
    /// HIP refused a call.
    #[error("{call} failed with {name} ({code})")]
    Hip {
        /// The call.
        call: &'static str,
        /// HIP's status.
        code: u32,
        /// The name of that status.
        name: String,
    },
    /// The GPUs cannot serve, for a reason that the message gives with its remedy.
    #[error("{0}")]
    Rocm(String),
    /// The GPU with this PE number cannot address the memory of the first.
    #[error(
        "GPUs 0 and {0} are on different hosts, or in different containers, and moeway's \
         kernels serve the GPUs of one"
    )]
    SeveralHosts(usize),
    /// The network cannot serve, for a reason that the message gives with its remedy.
    #[error("{0}")]
    Network(String),
    /// XLA refused a call, is too old, or gave what moeway cannot use.
    #[error("XLA FFI: {0}")]
    Xla(String),
    /// A bug in moeway: a panic that was caught.
    #[error("internal error, please report it: {0}")]
    Internal(String),
    /// A failure on one rank.
    #[error("{0}: {1}")]
    OnRank(Place, Box<Error>),
    /// A failure in one operation.
    #[error("{0}: {1}")]
    During(&'static str, Box<Error>),
}

impl Error {
    /// The error of the system call `call`.
    pub fn system(call: &'static str, cause: std::io::Error) -> Self {
        let cause = cause.to_string();
        Self::System { call, cause }
    }

    /// Names the rank that failed, unless the error already does.
    pub fn on(self, place: Place) -> Self {
        match self {
            Self::ExpertId { .. }
            | Self::Overflow { .. }
            | Self::Disagreement { .. }
            | Self::Reported(_)
            | Self::OnRank(..)
            | Self::During(..) => self,
            _ => Self::OnRank(place, Box::new(self)),
        }
    }

    /// Names the operation that failed, unless the error already does.
    pub fn during(self, operation: &'static str) -> Self {
        match self {
            Self::During(..) => self,
            _ => Self::During(operation, Box::new(self)),
        }
    }

    /// The error without the names of its rank and operation.
    pub fn cause(&self) -> &Self {
        match self {
            Self::OnRank(_, inner) | Self::During(_, inner) => inner.cause(),
            _ => self,
        }
    }
}

/// Joins names for a message, and shortens a long list.
pub fn list(names: impl IntoIterator<Item = impl ToString>) -> String {
    let mut names = names.into_iter();
    let first: Vec<_> = names.by_ref().take(8).map(|n| n.to_string()).collect();
    match names.count() {
        0 => first.join(", "),
        more => format!("{} and {more} more", first.join(", ")),
    }
}

/// Returns [`Error::Invalid`] with the formatted message unless the condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err($crate::Error::Invalid(format!($($message)+)));
        }
    };
}

/// Runs `work`, and turns a panic into [`Error::Internal`].
pub fn catch_panic<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|payload| {
        let text = payload.downcast_ref::<String>().map(String::as_str);
        let text = text.or_else(|| payload.downcast_ref::<&str>().copied());
        Err(Error::Internal(text.unwrap_or("a panic").to_owned()))
    })
}
