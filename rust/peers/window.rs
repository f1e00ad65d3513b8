//! What a peer can do to another's memory, wherever that is.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use super::Segment;
use crate::Result;

/// An operation on an aligned 64-bit word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Atomic {
    /// Leaves it as it is.
    Fetch,
    /// Replaces it.
    Set(u64),
    /// Adds to it, wrapping.
    Add(u64),
    /// Keeps the bits that both have.
    And(u64),
    /// Sets bits.
    Or(u64),
    /// Flips bits.
    Xor(u64),
    /// Raises it to at least this, as an unsigned number.
    Max(u64),
    /// Replaces it if it holds `expected`.
    CompareSwap {
        /// What it must hold.
        expected: u64,
        /// What it then gets.
        value: u64,
    },
}

impl Atomic {
    /// Every operation with these operands, in the order of their codes. Exported programs store
    /// the codes, and `Op` in native/include/moeway/hardware.h has the same.
    pub fn all(value: u64, expected: u64) -> [Self; 8] {
        use Atomic::{Add, And, CompareSwap, Fetch, Max, Or, Set, Xor};
        let (swap, v) = (CompareSwap { expected, value }, value);
        [Fetch, Set(v), Add(v), And(v), Or(v), Xor(v), swap, Max(v)]
    }

    /// Applies it to `word`, and gives what that held before.
    pub fn apply(self, word: &AtomicU64) -> u64 {
        match self {
            Self::Fetch => word.load(SeqCst),
            Self::Set(value) => word.swap(value, SeqCst),
            Self::Add(value) => word.fetch_add(value, SeqCst),
            Self::And(value) => word.fetch_and(value, SeqCst),
            Self::Or(value) => word.fetch_or(value, SeqCst),
            Self::Xor(value) => word.fetch_xor(value, SeqCst),
            Self::Max(value) => word.fetch_max(value, SeqCst),
            Self::CompareSwap { expected, value } => word
                .compare_exchange(expected, value, SeqCst, SeqCst)
                .unwrap_or_else(|found| found),
        }
    }

    /// Its code, its value, and what it expects.
    pub fn pack(self) -> [u64; 3] {
        use Atomic::{Add, And, CompareSwap, Fetch, Max, Or, Set, Xor};
        let (value, expected) = match self {
            Fetch => (0, 0),
            Set(v) | Add(v) | And(v) | Or(v) | Xor(v) | Max(v) => (v, 0),
            CompareSwap { expected, value } => (value, expected),
        };
        let code = Self::all(value, expected).iter().position(|&it| it == self);
        [code.unwrap_or(0) as u64, value, expected]
    }
}

/// What is known of a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Health {
    /// It is running.
    Alive,
    /// It is suspended or out of reach, and may come back.
    Stalled,
    /// It has given up its heap in good order.
    Left,
    /// Its process has ended.
    Dead,
}

/// One peer's memory, by offset. Every range is checked, and every wait has a deadline.
///
/// What one thread does through one window takes effect in order, and each write wakes the
/// owner's [`Heap::wait`](super::Heap::wait).
pub trait Window: Send + Sync {
    /// Writes `bytes`, which may be reused on return though they may not have arrived.
    fn put(&self, offset: usize, bytes: &[u8]) -> Result<()>;

    /// Reads into `out`.
    fn get(&self, offset: usize, out: &mut [u8]) -> Result<()>;

    /// Applies `operation`, and gives what the word held before.
    fn atomic(&self, offset: usize, operation: Atomic) -> Result<u64>;

    /// Applies `operation` after the writes before it, without waiting for the peer.
    fn signal(&self, offset: usize, operation: Atomic) -> Result<()> {
        self.atomic(offset, operation).map(drop)
    }

    /// Returns once every write so far has arrived.
    fn quiet(&self) -> Result<()>;

    /// What is known of the peer now. It does not wait.
    fn health(&self) -> Health;

    /// The memory itself, if this process maps it.
    fn mapped(&self) -> Option<&Segment> {
        None
    }
}
