//! The calls of a PE: their order on its streams, and the faults that they leave.
//!
//! A call only queues kernels, so it cannot report its own fault. The kernels agree on the fault,
//! fill their results with NaN, and leave the fault in a status word. The kernels of later calls
//! then give NaN too, until [`GpuPe::settle`] raises the fault. A rank that raised it alone would
//! skip calls that the others make. So [`GpuPe::roll_call`] first gives every GPU of a launch the
//! fault that any of them holds.

use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use parking_lot::MutexGuard;

use super::abi::{self, MAX_PES};
use super::heap::STAGING_OFFSET;
use super::{GpuPe, GridChoice, progress};
use crate::core::fault::{self, Fault, Signature};
use crate::core::verb::Verb;
use crate::gpu::driver::{Event, OwnedStream, Stream};
use crate::{Error, Result, ensure, settings};

/// Which PE holds which rank of a call.
#[derive(Clone, Copy, Debug)]
pub enum Members<'a> {
    /// There is one group, and rank `r` is PE `r`.
    InOrder,
    /// The host has the list.
    Listed {
        /// The PE of each rank of each group.
        pes: &'a [u8],
        /// The address of this PE's rank and group, as two int32, against which the kernel checks
        /// the list. Zero skips the check. A call that runs beside other work does not read it,
        /// since its caller may reuse that memory at once.
        place: u64,
    },
    /// The list is in device memory, because only the compiled program knows it.
    OnDevice {
        /// The address of this PE's rank and group, as two int32.
        place: u64,
        /// The address of an int32 PE number for each rank of each group.
        table: u64,
    },
}

/// What the host knows of the rounds that it has queued.
#[derive(Default)]
pub(super) struct Queue {
    last_serial: u64,
    last_mark: u32,
    last_stream: usize,
    timeout: Duration,
    /// Made by the first call that runs beside other work.
    side: Option<Side>,
    /// A fault was raised, and the device has yet to forget it.
    must_clear: bool,
    /// The PE is out of step with its peers for good.
    failure: Option<Error>,
    num_waits: u64,
}

/// The second stream, on which calls run beside the other work of their caller's stream.
struct Side {
    stream: OwnedStream,
    event: Event,
    /// Whether it has calls that the caller's stream does not wait for yet.
    is_ahead: bool,
}

/// Hands out the kernel arguments for each round of one call.
pub struct Rounds<'a> {
    queue: MutexGuard<'a, Queue>,
    stream: Stream<'a>,
    call: abi::Call,
    next_round: u32,
    is_recorded: bool,
    is_beside: bool,
}

impl Rounds<'_> {
    /// Makes these rounds a continuation of the previous call. If that call had a fault, they do
    /// not wait for any peer. So ranks that disagree on the number of rounds stay in step.
    pub fn resume(&mut self) {
        self.next_round += 1;
    }

    /// The stream that the kernels belong on.
    pub fn stream(&self) -> Stream<'_> {
        match &self.queue.side {
            Some(side) if self.is_beside => side.stream.get(),
            _ => self.stream,
        }
    }

    /// The arguments of the next kernel. The last kernel of each round must conclude it.
    pub fn arguments(&mut self, starts_round: bool) -> abi::Call {
        if starts_round {
            let queue = &mut *self.queue;
            queue.last_mark = queue.last_mark.checked_add(1).unwrap_or(1);
            (self.call.mark, self.call.round) = (queue.last_mark, self.next_round);
            self.next_round += 1;
            // A recording may run at any time, and any number of times.
            if !self.is_recorded {
                queue.last_serial += 1;
                self.call.serial = queue.last_serial;
            }
        }
        self.call
    }

    /// Passes on the outcome of a kernel launch. After an error the peers wait for a kernel that
    /// never runs, so this PE fails for good.
    pub fn or_fail(&mut self, outcome: Result<()>) -> Result<()> {
        outcome.inspect_err(|error| _ = self.queue.failure.get_or_insert(error.clone()))
    }
}

impl GpuPe {
    /// Starts a collective call between `num_ranks` times `num_groups` members. With `beside`, the
    /// call runs on the second stream. It starts after the work that is on `stream` now, but later
    /// work on `stream` does not wait for it until [`Self::finish`].
    pub fn call<'a>(
        &'a self,
        (stream, is_beside): (Stream<'a>, bool),
        members: Members<'_>,
        (num_ranks, num_groups): (usize, usize),
        signature: Signature,
    ) -> Result<Rounds<'a>> {
        self.ensure_own(stream)?;
        let (size, num_pes) = (num_ranks * num_groups, self.num_pes());
        ensure!(
            size <= num_pes,
            "the call spans {size} GPUs, but only {num_pes} are connected"
        );
        let mut listed: [u8; MAX_PES] = std::array::from_fn(|pe| pe as u8);
        let (place, members) = match members {
            Members::OnDevice { place, table } => (place, table),
            Members::Listed { pes, place } => {
                ensure!(
                    pes.len() == size,
                    "{} GPUs are listed, not {size}",
                    pes.len()
                );
                listed[..size].copy_from_slice(pes);
                (if is_beside { 0 } else { place }, 0)
            }
            Members::InOrder => {
                ensure!(
                    num_groups == 1 && self.pe_idx() < num_ranks,
                    "PE {} is not a rank of a single group of {num_ranks}",
                    self.pe_idx()
                );
                (0, 0)
            }
        };

        let (mut queue, is_recorded) = (self.queue.lock(), stream.is_recording()?);
        ensure!(
            !(is_recorded && is_beside),
            "a call that runs beside others cannot be recorded"
        );
        self.has_recorded.fetch_or(is_recorded, Relaxed);
        if !is_recorded {
            self.take_up(&mut queue, stream, is_beside)?;
        }
        let size = self.heap().size();
        let call = abi::Call {
            state: self.state.address(),
            status: self.status.device_address(),
            members,
            place,
            staging: STAGING_OFFSET as u64,
            area_bytes: size.area_bytes() as u64,
            signal_bytes: size.signal_bytes() as u64,
            serial: 0,
            mark: 0,
            pe: self.pe_idx() as u32,
            num_pes: num_pes as u32,
            num_ranks: num_ranks as u32,
            num_groups: num_groups as u32,
            round: 0,
            signature,
            listed,
        };
        Ok(Rounds {
            queue,
            stream,
            call,
            next_round: 0,
            is_recorded,
            is_beside,
        })
    }

    /// Makes later work on `stream` wait for every call so far. Call it before XLA replays recorded
    /// calls on `stream`, and before anything uses the arrays of a call on the second stream.
    pub fn finish(&self, stream: Stream<'_>) -> Result<()> {
        self.ensure_own(stream)?;
        self.take_up(&mut self.queue.lock(), stream, false)
    }

    /// Orders the next call after all earlier ones, on either stream, because they share the
    /// staging areas.
    fn take_up(&self, queue: &mut Queue, stream: Stream<'_>, is_beside: bool) -> Result<()> {
        // Even a PE that has failed must keep a launch from using the arrays of a running kernel.
        if let Some(side) = queue
            .side
            .as_mut()
            .filter(|side| side.is_ahead && !is_beside)
        {
            stream.follow(side.stream.get(), &mut side.event)?;
            side.is_ahead = false;
        }
        self.ensure_in_step(queue)?;
        // If XLA has changed the stream, wait on the host. The old stream may have been destroyed,
        // so no event can be recorded on it.
        if std::mem::replace(&mut queue.last_stream, stream.raw().addr()) != stream.raw().addr() {
            self.drain(queue)?;
        }
        queue.timeout = settings::timeout();
        (self.status.timeout_ticks).store(self.ticks(queue.timeout), Relaxed);

        let (must_clear, mut next) = (std::mem::take(&mut queue.must_clear), stream);
        if is_beside {
            let side = match &mut queue.side {
                Some(side) => side,
                none => none.insert(Side {
                    stream: OwnedStream::urgent(self.device())?,
                    event: Event::new(self.device())?,
                    is_ahead: false,
                }),
            };
            side.is_ahead = true;
            next = side.stream.get();
            next.follow(stream, &mut side.event)?;
        }
        if must_clear {
            // SAFETY: the fault starts the state, which is ours.
            unsafe { next.zero(self.state.address(), size_of::<Fault>()) }?;
        }
        Ok(())
    }

    /// Queues a round after which the members of a call of `verb` all hold one fault, or none.
    ///
    /// # Safety
    ///
    /// Each table of `members` is memory of the PE's GPU that stays valid until the round has run.
    pub unsafe fn roll_call(
        &self,
        stream: Stream<'_>,
        members: Members<'_>,
        mesh: (usize, usize),
        verb: Verb,
    ) -> Result<()> {
        let kernels = self.kernels();
        let grid = kernels.grid(GridChoice::default(), 1);
        let signature = fault::roll_call_signature(verb);
        let mut rounds = self.call((stream, false), members, mesh, signature)?;
        // SAFETY: the caller's promise; all else that the kernel uses is owned by `self`.
        let outcome = unsafe { (kernels.roll_call).launch(stream, grid, &rounds.arguments(true)) };
        rounds.or_fail(outcome)
    }

    /// Whether every call that was queued has ended. A recorded one counts once it has begun.
    pub fn is_idle(&self) -> bool {
        let has_ended = self.num_rounds() >= self.status.num_begun.load(Acquire);
        let is_idle = |queue: MutexGuard<'_, Queue>| {
            queue.failure.is_some() || (has_ended && self.completed() >= queue.last_serial)
        };
        self.queue.try_lock().is_some_and(is_idle)
    }

    /// Starts a thread that ends when the recorded calls that are queued now have ended. Returns
    /// `None` if there can be none. Only HIP knows about those calls, and its wait has no timeout,
    /// which is why it needs a thread.
    pub(super) fn watch_recordings(&self) -> Result<Option<JoinHandle<Result<()>>>> {
        let (device, has_recorded) = (self.device(), self.has_recorded.load(Relaxed));
        let start = || thread::Builder::new().spawn(move || device.synchronize());
        let started = (has_recorded && self.status.broken.load(Acquire) == 0)
            .then(start)
            .transpose();
        started.map_err(|error| Error::system("starting a thread", error))
    }

    /// Waits for the recorded calls that are queued, and for all other work of the GPU.
    pub fn await_recordings(&self) -> Result<()> {
        let Some(watcher) = self.watch_recordings()?.filter(|_| !self.has_failed()) else {
            return Ok(());
        };
        let progress = || match watcher.is_finished() {
            true => Ok(u64::MAX),
            false => Ok(self.num_rounds()),
        };
        progress::wait(self, u64::MAX, settings::timeout(), progress)?;
        watcher.join().unwrap_or(Ok(()))
    }

    /// Whether a call has left a fault that has yet to be raised. It does not wait.
    pub fn shows_fault(&self) -> bool {
        self.fault().kind != fault::kind::NONE
    }

    /// Waits for the calls that were queued, and raises their fault. After a bad operand the PE
    /// then works again; after a missing peer it never does.
    pub fn settle(&self) -> Result<()> {
        let mut queue = self.queue.lock();
        self.drain(&mut queue)?;
        let Some(error) = self.reported(&queue) else {
            return Ok(());
        };
        self.status.fault[0].store(0, Relaxed);
        queue.must_clear = true;
        Err(error)
    }

    /// Waits for the calls that were queued, and gives the fault that [`Self::settle`] would raise
    /// and then forget. It comes with an id, which is the same on every PE that has met it.
    pub fn pending_fault(&self) -> Result<Option<(u64, Error)>> {
        let mut queue = self.queue.lock();
        self.drain(&mut queue)?;
        Ok(self.reported(&queue).map(|error| (self.fault().id, error)))
    }

    /// Whether it has raised an error after which it never works again.
    pub fn has_failed(&self) -> bool {
        self.queue.lock().failure.is_some()
    }

    /// How often the host has waited for its calls.
    pub fn num_waits(&self) -> u64 {
        self.queue.lock().num_waits
    }

    /// The rounds that have ended, recorded ones too.
    pub(super) fn num_rounds(&self) -> u64 {
        self.status.num_ended.load(Acquire)
    }

    fn completed(&self) -> u64 {
        self.status.completed.load(Acquire)
    }

    fn fault(&self) -> Fault {
        // The first word is written last, and read first.
        bytemuck::cast(self.status.fault.each_ref().map(|word| word.load(Acquire)))
    }

    fn reported(&self, queue: &Queue) -> Option<Error> {
        fault::to_error(self.fault(), queue.timeout)
    }

    fn ensure_in_step(&self, queue: &mut Queue) -> Result<()> {
        if queue.failure.is_none() && self.status.broken.load(Acquire) != 0 {
            queue.failure = self.reported(queue);
        }
        queue.failure.clone().map_or(Ok(()), Err)
    }

    /// Waits for the last round that was queued, and for any recorded one that has begun.
    fn drain(&self, queue: &mut Queue) -> Result<()> {
        let (last, timeout) = (queue.last_serial, queue.timeout);
        let begun = self.status.num_begun.load(Acquire);
        queue.num_waits += 1;
        // Recorded rounds may be ahead of the last queued one on the stream, so count those as
        // progress too.
        let progress = || {
            self.ensure_in_step(queue)?;
            let is_done = self.completed() >= last && self.num_rounds() >= begun;
            Ok(if is_done { u64::MAX } else { self.num_rounds() })
        };
        let outcome = progress::wait(self, u64::MAX, timeout, progress);
        outcome.inspect_err(|error| queue.failure = Some(error.clone()))?;
        self.ensure_in_step(queue)
    }
}
