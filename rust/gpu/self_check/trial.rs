//! One launch of the check: memory as it is before the kernels, and as it must be after them.

use std::ops::Range;

use parking_lot::Mutex;

use crate::gpu::driver::{Caching, DeviceMemory, OwnedStream, Stream};
use crate::gpu::{GpuPe, GridChoice, kernels};
use crate::{Error, Result, ensure};

/// Room for the arrays of the largest trial.
const SCRATCH_BYTES: usize = 1 << 20;
/// Fills the results beforehand, and the gap after every array.
const FILLER: u8 = 0x7b;
const GAP_BYTES: usize = 16;

/// So few waves that each takes several pieces of work.
pub(super) const SMALL_GRID: GridChoice = GridChoice {
    num_blocks: Some(2),
    num_waves: Some(1),
};

/// What one PE's trials share.
pub(super) struct Bench<'a> {
    pub pe: &'a GpuPe,
    scratch: DeviceMemory,
    stream: OwnedStream,
    /// The number of trials, and what the first one that failed has found.
    tally: Mutex<(usize, Option<String>)>,
}

impl<'a> Bench<'a> {
    pub fn new(pe: &'a GpuPe) -> Result<Self> {
        Ok(Self {
            pe,
            scratch: DeviceMemory::new(pe.device(), SCRATCH_BYTES, Caching::Cached)?,
            stream: OwnedStream::new(pe.device())?,
            tally: Mutex::default(),
        })
    }

    /// Starts a trial in ordinary memory.
    pub fn trial(&self) -> Trial<'_> {
        self.trial_at(self.scratch.address(), 0..SCRATCH_BYTES)
    }

    /// Starts a trial in the PE's staging area, which is its own between two calls.
    pub fn trial_in_heap(&self) -> Trial<'_> {
        self.trial_at(self.pe.shmem_world().heap, self.pe.heap().staging())
    }

    fn trial_at(&self, base: u64, offsets: Range<usize>) -> Trial<'_> {
        Trial {
            bench: self,
            start: base + offsets.start as u64,
            room: offsets.len(),
            before: Vec::new(),
            after: Vec::new(),
        }
    }

    /// The number of trials, if all have passed.
    pub fn verdict(&self) -> Result<usize> {
        match &*self.tally.lock() {
            (num_trials, None) => Ok(*num_trials),
            (_, Some(finding)) => Err(Error::Rocm(format!(
                "its kernels fail moeway's self-check: {finding}. They were compiled by {}; \
                 install moeway again with another compiler, which ROCM_PATH chooses, and please \
                 report it",
                kernels::compiler()
            ))),
        }
    }
}

/// Arrays that lie one after the other on the GPU.
pub(super) struct Trial<'a> {
    bench: &'a Bench<'a>,
    start: u64,
    room: usize,
    before: Vec<u8>,
    after: Vec<u8>,
}

impl Trial<'_> {
    /// Adds an array that the kernels change, and gives its address.
    pub fn changed(&mut self, before: &[u8], after: &[u8]) -> u64 {
        let offset = self.before.len();
        let end = (offset + before.len() + GAP_BYTES).next_multiple_of(GAP_BYTES);
        for (image, bytes) in [(&mut self.before, before), (&mut self.after, after)] {
            image.extend(bytes);
            image.resize(end, FILLER);
        }
        self.start + offset as u64
    }

    /// Adds an array that they only read.
    pub fn operand(&mut self, bytes: &[u8]) -> u64 {
        self.changed(bytes, bytes)
    }

    /// Adds an array that they must fill with `bytes`.
    pub fn result(&mut self, bytes: &[u8]) -> u64 {
        self.changed(&vec![FILLER; bytes.len()], bytes)
    }

    /// Lets `launch` queue the kernels, and compares every byte. A difference is only noted, since
    /// the peers go on to the next trial.
    pub fn run(mut self, what: &str, launch: impl FnOnce(Stream<'_>) -> Result<()>) -> Result<()> {
        let (pe, stream) = (self.bench.pe, self.bench.stream.get());
        ensure!(self.before.len() <= self.room, "no room to check {what}");
        // SAFETY: the bytes fit, and no kernel uses them between two trials.
        unsafe { stream.upload(self.start, &self.before) }?;
        let outcome = launch(stream);
        // SAFETY: as above. The copy follows the kernels.
        unsafe { stream.download(self.start, &mut self.before) }?;
        outcome?;
        let finding = match pe.settle().and(pe.take_shmem_fault()) {
            Err(error) if pe.has_failed() => return Err(error),
            Err(error) => Some(format!("{what} reports a fault ({error})")),
            Ok(()) => (self.before.iter().zip(&self.after).enumerate())
                .find(|(_, (found, wanted))| found != wanted)
                .map(|(idx, (found, wanted))| {
                    let bytes = format!("byte {idx} is {found:#04x}, not {wanted:#04x}");
                    format!("{what} differs from the CPU's result ({bytes})")
                }),
        };
        let (num_trials, first_finding) = &mut *self.bench.tally.lock();
        *num_trials += 1;
        *first_finding = first_finding.take().or(finding);
        Ok(())
    }
}
