//! The one-sided operations: their packed form, their checks and their effect.
//!
//! Exported programs store the packed form, so a version's meaning never changes.

use bytemuck::{Pod, Zeroable};

use super::{Handle, Memory, Pe};
use crate::core::config::choice;
use crate::core::error::list;
use crate::peers::{Atomic, Health};
use crate::{Error, Result, ensure};

const VERSION: i32 = 1;

/// What is done to a 64-bit word: a position in [`Atomic::all`]. A request cannot ask for the last
/// of those, `Max`.
type Update = usize;

/// How the word that a PE waits on must compare with the value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Comparison(&'static str, [bool; 3]);

impl Comparison {
    /// Each one's symbol, and whether a smaller, an equal and a larger word satisfy it.
    const ALL: [Self; 6] = [
        Self("==", [false, true, false]),
        Self("!=", [true, false, true]),
        Self(">", [false, false, true]),
        Self(">=", [false, true, true]),
        Self("<", [true, false, false]),
        Self("<=", [true, true, false]),
    ];

    fn holds(self, word: i128, value: i128) -> bool {
        self.1[(word.cmp(&value) as isize + 1) as usize]
    }
}

/// The static part of a request. It acts on the first array, and a signal is in the second.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    /// Writes the input.
    Put,
    /// Reads the output.
    Get,
    /// Writes the input, and then updates a signal.
    PutSignal(Update),
    /// Updates a word. If there is an output, it gets what the word held.
    Atomic(Update),
    /// Waits on a word of this PE's.
    WaitUntil(Comparison),
    /// Orders the writes to each PE.
    Fence,
    /// Completes the writes.
    Quiet,
    /// Completes the writes, and waits for all PEs.
    BarrierAll,
}

impl Operation {
    /// Reads the version, the operation, and its update or comparison.
    pub fn unpack(packed: &[i32]) -> Result<Self> {
        let &[VERSION, code, modifier] = packed else {
            let problem = format!("is {packed:?}, not three values that start with {VERSION}");
            let field = "request";
            return Err(Error::Config { field, problem });
        };
        let update = || choice("update", modifier, &[0, 1, 2, 3, 4, 5, 6]);
        let operations = [
            Ok(Self::Put),
            Ok(Self::Get),
            update().map(Self::PutSignal),
            update().map(Self::Atomic),
            choice("comparison", modifier, &Comparison::ALL).map(Self::WaitUntil),
            Ok(Self::Fence),
            Ok(Self::Quiet),
            Ok(Self::BarrierAll),
        ];
        choice("operation", code, &operations.each_ref())?.clone()
    }

    /// The operation, as messages name it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Put => "shmem.put",
            Self::Get => "shmem.get",
            Self::PutSignal(_) => "shmem.put_signal",
            Self::Atomic(_) => "shmem.atomic",
            Self::WaitUntil(_) => "shmem.wait_until",
            Self::Fence => "shmem.fence",
            Self::Quiet => "shmem.quiet",
            Self::BarrierAll => "shmem.barrier_all",
        }
    }
}

/// The part of a request that a program may compute. An operation ignores those it does not need.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Numbers {
    /// The PE whose array it is.
    pub pe: i64,
    /// The first element, counting through the flattened array.
    pub offset: i64,
    /// The operand of an update or a comparison.
    pub value: u64,
    /// What [`Atomic::CompareSwap`] expects.
    pub expected: u64,
    /// The element of the signal array.
    pub signal_offset: i64,
}

/// One operation of one PE.
#[derive(Clone, Debug)]
pub struct Request {
    /// What to do.
    pub operation: Operation,
    /// Where, and with which value.
    pub numbers: Numbers,
    /// The arrays that it acts on, and then those that it is only ordered with.
    pub handles: Vec<Handle>,
}

impl Request {
    /// Whether it can finish without waiting for any other PE.
    pub fn is_immediate(&self, pe: &Pe) -> bool {
        let memory = pe.memory();
        let is_mapped = |pe| memory.window(pe).is_ok_and(|to| to.mapped().is_some());
        match self.operation {
            Operation::Fence => true,
            Operation::Quiet => (0..pe.n_pes()).all(is_mapped),
            Operation::BarrierAll | Operation::WaitUntil(_) => false,
            _ => is_mapped(self.numbers.pe as usize),
        }
    }

    /// Carries it out. If a check fails, nothing has been written.
    pub fn run(&self, pe: &Pe, input: &[u8], output: &mut [u8]) -> Result<()> {
        let outcome = self.apply(pe, &*pe.memory(), input, output);
        outcome.map_err(|error| pe.explain(self.operation.name(), error))
    }

    fn apply(&self, pe: &Pe, memory: &dyn Memory, input: &[u8], output: &mut [u8]) -> Result<()> {
        self.handles.iter().try_for_each(|array| pe.check(array))?;
        let numbers = self.numbers;
        let atomics = Atomic::all(numbers.value, numbers.expected);
        let array = |idx: usize| {
            let missing = || Error::Invalid("the call lacks an array".into());
            self.handles.get(idx).ok_or_else(missing)
        };
        let target = || memory.window(pe.peer(numbers.pe)?);
        match self.operation {
            Operation::Put => target()?.put(locate(array(0)?, numbers.offset, input.len())?, input),
            Operation::Get => {
                target()?.get(locate(array(0)?, numbers.offset, output.len())?, output)
            }
            Operation::PutSignal(update) => {
                let signal = locate_word(array(1)?, numbers.signal_offset)?;
                target()?.put(locate(array(0)?, numbers.offset, input.len())?, input)?;
                target()?.signal(signal, atomics[update])
            }
            Operation::Atomic(update) => {
                let word = locate_word(array(0)?, numbers.offset)?;
                if output.is_empty() {
                    return target()?.signal(word, atomics[update]);
                }
                let old = target()?.atomic(word, atomics[update])?;
                store(array(0)?, old, output)
            }
            Operation::WaitUntil(comparison) => self.wait_until(pe, memory, array(0)?, comparison),
            // A window keeps the writes that go through it in order.
            Operation::Fence => Ok(()),
            Operation::Quiet => pe.quiet(),
            Operation::BarrierAll => pe.barrier_all(),
        }
    }

    fn wait_until(
        &self,
        pe: &Pe,
        memory: &dyn Memory,
        array: &Handle,
        cmp: Comparison,
    ) -> Result<()> {
        let (offset, value) = (self.numbers.offset, widen(array, self.numbers.value));
        let (word, own) = (locate_word(array, offset)?, memory.window(pe.my_pe())?);
        let read = || Ok(widen(array, own.atomic(word, Atomic::Fetch)?));
        // Any other PE could be the one that will write the word, so the wait depends on all.
        let others = || Vec::from_iter((0..pe.n_pes()).filter(|&idx| idx != pe.my_pe()));
        let mut outcome = pe.team().wait(|| Ok(cmp.holds(read()?, value)), others);
        if let Err(Error::Timeout { awaited, .. } | Error::Interrupted { awaited, .. }) =
            &mut outcome
        {
            let heap = pe.team().heap();
            let stalled = (heap.connected()).filter(|(_, peer)| peer.health() == Health::Stalled);
            let suspects = match list(stalled.map(|(idx, _)| heap.name(idx))) {
                none if none.is_empty() => format!("it may be written by {awaited}"),
                stalled => format!("stalled: {stalled}"),
            };
            let (symbol, now) = (cmp.0, read()?);
            *awaited = format!("element {offset} to be {symbol} {value} (it is {now}; {suspects})");
        }
        outcome
    }
}

/// The offset in memory of `num_bytes` from element `first` of an array.
pub(crate) fn locate(array: &Handle, first: i64, num_bytes: usize) -> Result<usize> {
    let item_bytes = i128::from(array.item_bytes.max(1));
    let (start, size) = (i128::from(first) * item_bytes, array.num_bytes.into());
    ensure!(
        start >= 0 && start + num_bytes as i128 <= size,
        "{} elements at offset {first} do not fit in an array of {}",
        num_bytes as i128 / item_bytes,
        size / item_bytes
    );
    Ok(array.offset as usize + start as usize)
}

/// The offset in memory of one element of an array of 64-bit words.
pub(crate) fn locate_word(array: &Handle, element: i64) -> Result<usize> {
    ensure!(
        array.item_bytes == 8,
        "signals and atomics need an array of int64 or uint64"
    );
    locate(array, element, 8)
}

/// The number that a word of `array` stands for.
fn widen(array: &Handle, word: u64) -> i128 {
    match array.is_signed {
        0 => word.into(),
        _ => (word as i64).into(),
    }
}

/// Writes a word of `array` to `output`. That has only 32 bits unless the program uses
/// `jax_enable_x64`, and a word that does not fit is an error.
pub(crate) fn store(array: &Handle, word: u64, output: &mut [u8]) -> Result<()> {
    if let Ok(output) = <&mut [u8; 8]>::try_from(&mut *output) {
        *output = word.to_ne_bytes();
        return Ok(());
    }
    let number = widen(array, word);
    let fits = match array.is_signed {
        0 => u32::try_from(number).is_ok(),
        _ => i32::try_from(number).is_ok(),
    };
    ensure!(
        fits && output.len() == 4,
        "the word held {number}, which does not fit in 32 bits; turn on jax_enable_x64"
    );
    output.copy_from_slice(&(word as u32).to_ne_bytes());
    Ok(())
}
