//! A processing element: one GPU that is connected to the others of its world.
//!
//! A call only queues kernels, so it cannot report a fault of its own. The kernels agree on the
//! fault, fill their results with NaN, as do those of later calls, and leave it in a status word.
//! [`GpuPe::settle`] raises it. A rank that raises alone skips calls that the others make, so
//! [`GpuPe::roll_call`] first gives every member of a launch the fault that any of them holds.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use bytemuck::Zeroable;
use parking_lot::{Mutex, MutexGuard};

use super::abi::{self, MAX_PES, STOP_ALL};
use super::heap::{ARRIVALS_OFFSET, GpuCard, GpuHeap, Mapping, STAGING_OFFSET};
use super::kernels::{GridChoice, Kernels};
use super::progress;
use crate::core::fault::{self, Fault, Signature};
use crate::core::verb::Verb;
use crate::gpu::driver::{Device, DeviceMemory, Pinned, Stream};
use crate::{Error, Result, ensure, settings};

/// Which PE holds which rank of a call.
#[derive(Clone, Copy, Debug)]
pub enum Members {
    /// There is one group, and rank `r` is PE `r`.
    InOrder,
    /// Device memory says, as it must when only the compiled program knows.
    OnDevice {
        /// The address of this PE's rank and group, as two int32.
        place: u64,
        /// The address of an int32 PE number for each rank of each group.
        table: u64,
    },
}

/// One GPU that is connected to the others of its world.
pub struct GpuPe {
    pe_idx: usize,
    pids: Vec<u32>,
    clock_kilohertz: usize,
    queue: Mutex<Queue>,
    // Freeing this waits for the kernels, so it comes before what else they use.
    state: DeviceMemory,
    status: Pinned<abi::Status>,
    kernels: Kernels,
    bases: Vec<u64>,
    _mappings: Vec<Mapping>,
    heap: GpuHeap,
}

/// What the host knows of the rounds that it has queued.
#[derive(Default)]
struct Queue {
    last_serial: u64,
    last_stream: usize,
    timeout: Duration,
    /// A fault was raised, and the device has yet to forget it.
    must_clear: bool,
    /// The PE is out of step with its peers for good.
    failure: Option<Error>,
}

/// Hands out the kernel arguments for each round of one call.
pub struct Rounds<'a> {
    queue: MutexGuard<'a, Queue>,
    call: abi::Call,
    next_round: u32,
}

impl Rounds<'_> {
    /// Makes these later rounds of the call before. After a fault in that, they meet nobody, so
    /// ranks that disagree on the number of rounds stay in step.
    pub fn resume(&mut self) {
        self.next_round += 1;
    }

    /// The arguments of the next kernel. The last kernel of each round must conclude it.
    pub fn arguments(&mut self, starts_round: bool) -> abi::Call {
        if starts_round {
            self.queue.last_serial += 1;
            (self.call.serial, self.call.round) = (self.queue.last_serial, self.next_round);
            self.next_round += 1;
        }
        self.call
    }

    /// Passes on the outcome of a launch. An error leaves the peers waiting, so it ends the PE's use.
    pub fn or_fail(&mut self, outcome: Result<()>) -> Result<()> {
        outcome.inspect_err(|error| _ = self.queue.failure.get_or_insert(error.clone()))
    }
}

impl GpuPe {
    /// Connects `heap` to the heaps of `cards`, which hold its own card at `pe_idx`.
    pub fn connect(heap: GpuHeap, pe_idx: usize, cards: &[GpuCard]) -> Result<Arc<Self>> {
        let (device, num_pes) = (heap.device(), cards.len());
        ensure!(
            num_pes <= MAX_PES,
            "{num_pes} GPUs are over the limit of {MAX_PES}"
        );
        ensure!(
            cards
                .get(pe_idx)
                .is_some_and(|card| card.as_bytes() == heap.card().as_bytes()),
            "this GPU is not PE {pe_idx} of the {num_pes}"
        );
        let kernels = Kernels::load(device)?;
        let mappings = cards
            .iter()
            .enumerate()
            .map(|(pe, card)| heap.reach(pe, card));
        let mappings = mappings.collect::<Result<Vec<_>>>()?;

        let bases = Vec::from_iter(
            mappings
                .iter()
                .zip(cards)
                .map(|(heap, card)| heap.address(card)),
        );
        let mut initial = abi::State::zeroed();
        initial.heaps[..num_pes].copy_from_slice(&bases);
        let state = DeviceMemory::holding(device, bytemuck::bytes_of(&initial))?;
        Ok(Arc::new(Self {
            pe_idx,
            pids: cards.iter().map(GpuCard::pid).collect(),
            clock_kilohertz: device.clock_kilohertz()?,
            queue: Mutex::default(),
            state,
            status: Pinned::new(device)?,
            kernels,
            bases,
            _mappings: mappings,
            heap,
        }))
    }

    /// Its number in the world.
    pub fn pe_idx(&self) -> usize {
        self.pe_idx
    }

    /// The PEs of the world.
    pub fn num_pes(&self) -> usize {
        self.bases.len()
    }

    /// The process of each PE.
    pub fn process_ids(&self) -> &[u32] {
        &self.pids
    }

    /// Its GPU.
    pub fn device(&self) -> Device {
        self.heap.device()
    }

    /// Its own heap.
    pub fn heap(&self) -> &GpuHeap {
        &self.heap
    }

    /// The address of PE `pe`'s heap, for this GPU's kernels and copies.
    pub fn heap_address(&self, pe: usize) -> Option<u64> {
        self.bases.get(pe).copied()
    }

    /// Its kernels.
    pub fn kernels(&self) -> &Kernels {
        &self.kernels
    }

    /// Fails every wait for `pe`, now and later, because its process has ended.
    pub fn mark_dead(&self, pe: usize) {
        let (any, own) = (&self.status.dead[abi::ANY_PE], &self.status.dead[pe]);
        if any.load(Relaxed) == 0 {
            any.store(pe as u32 + 1, Release);
        }
        own.store(1, Release);
    }

    /// Whether it is of no use to wait for `pe`, because of its death or this PE's state.
    pub fn is_cut_off(&self, pe: usize) -> bool {
        let mut flags = [&self.status.broken]
            .into_iter()
            .chain(self.status.dead.get(pe));
        flags.any(|flag| flag.load(Acquire) != 0) || self.status.stops.load(Acquire) == STOP_ALL
    }

    /// Fails the waits that this PE's kernels are in.
    pub fn interrupt(&self) {
        // The only error is that all waits have been stopped already.
        let _ = self
            .status
            .stops
            .fetch_update(Release, Relaxed, |stops| stops.checked_add(1));
    }

    /// Fails every wait of this PE's kernels, now and later.
    pub fn stop(&self) {
        self.status.stops.store(STOP_ALL, Release);
    }

    /// What the kernels of the device library need, with the current timeout.
    pub fn shmem_world(&self) -> abi::World {
        let symmetric = self.heap.symmetric();
        abi::World {
            heaps: self.state.address() + std::mem::offset_of!(abi::State, heaps) as u64,
            heap: self.bases[self.pe_idx],
            status: self.status.device_address(),
            arrivals: ARRIVALS_OFFSET as u64,
            begin: symmetric.start as u64,
            end: symmetric.end as u64,
            timeout_ticks: self.ticks(settings::timeout()),
            pe: self.pe_idx as u32,
            num_pes: self.num_pes() as u32,
        }
    }

    /// Raises the fault that a shmem operation of a kernel has left, once.
    pub fn take_shmem_fault(&self) -> Result<()> {
        let word = self.status.shmem_fault.load(Acquire);
        if word == 0 {
            return Ok(());
        }
        self.status.shmem_fault.store(0, Release);
        let first_dead = self.first_dead().unwrap_or_default();
        Err(abi::shmem_error(word, self.num_pes(), first_dead))
    }

    /// The first PE whose process ended.
    pub(super) fn first_dead(&self) -> Option<u32> {
        self.status.dead[abi::ANY_PE].load(Acquire).checked_sub(1)
    }

    fn ticks(&self, time: Duration) -> u64 {
        (time.as_secs_f64() * 1e3 * self.clock_kilohertz as f64) as u64
    }

    /// Whether every call that was queued has ended.
    pub fn is_idle(&self) -> bool {
        let queue = self.queue.try_lock();
        queue.is_some_and(|queue| queue.failure.is_some() || self.completed() >= queue.last_serial)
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

    /// Queues a round after which the members of a call of `verb` all hold one fault, or none.
    ///
    /// # Safety
    ///
    /// Each table of `members` is memory of the PE's GPU that stays valid until the round has run.
    pub unsafe fn roll_call(
        &self,
        stream: Stream<'_>,
        members: Members,
        mesh: (usize, usize),
        verb: Verb,
    ) -> Result<()> {
        let grid = self.kernels.grid(GridChoice::default(), 1);
        let signature = fault::roll_call_signature(verb);
        let mut rounds = self.call(stream, members, mesh, signature)?;
        // SAFETY: the caller's promise; all else that the kernel uses is owned by `self`.
        let outcome = unsafe {
            self.kernels
                .roll_call
                .launch(stream, grid, &rounds.arguments(true))
        };
        rounds.or_fail(outcome)
    }

    /// Queues the shmem barrier between all PEs. [`Self::take_shmem_fault`] raises its fault.
    pub fn barrier(&self, stream: Stream<'_>) -> Result<()> {
        self.ensure_own(stream)?;
        let grid = self.kernels.grid(GridChoice::default(), 1);
        // SAFETY: the kernel uses only what `self` owns, and dropping that waits for it.
        unsafe {
            self.kernels
                .barrier
                .launch(stream, grid, &self.shmem_world())
        }
    }

    fn ensure_own(&self, stream: Stream<'_>) -> Result<()> {
        let (ours, theirs) = (self.device().ordinal(), stream.device().ordinal());
        ensure!(
            ours == theirs,
            "the stream is on GPU {theirs}, but the PE is on GPU {ours}"
        );
        Ok(())
    }

    /// Starts a collective call between `num_ranks` times `num_groups` members.
    pub fn call(
        &self,
        stream: Stream<'_>,
        members: Members,
        (num_ranks, num_groups): (usize, usize),
        signature: Signature,
    ) -> Result<Rounds<'_>> {
        self.ensure_own(stream)?;
        let (size, num_pes) = (num_ranks * num_groups, self.num_pes());
        ensure!(
            size <= num_pes,
            "the call spans {size} GPUs, but only {num_pes} are connected"
        );
        let (place, members) = match members {
            Members::OnDevice { place, table } => (place, table),
            Members::InOrder if num_groups == 1 && self.pe_idx < num_ranks => (0, 0),
            Members::InOrder => {
                return Err(Error::Invalid(format!(
                    "PE {} is not a rank of a single group of {num_ranks}",
                    self.pe_idx
                )));
            }
        };

        let mut queue = self.queue.lock();
        self.ensure_in_step(&mut queue)?;
        // The calls of a PE share its staging area, and only one stream keeps them in order.
        if std::mem::replace(&mut queue.last_stream, stream.raw().addr()) != stream.raw().addr() {
            self.drain(&mut queue)?;
        }
        if std::mem::take(&mut queue.must_clear) {
            // SAFETY: the fault starts the state, which is ours.
            unsafe { stream.zero(self.state.address(), size_of::<Fault>()) }?;
        }
        queue.timeout = settings::timeout();
        let call = abi::Call {
            state: self.state.address(),
            status: self.status.device_address(),
            members,
            place,
            staging: STAGING_OFFSET as u64,
            timeout_ticks: self.ticks(queue.timeout),
            serial: 0,
            pe: self.pe_idx as u32,
            num_ranks: num_ranks as u32,
            num_groups: num_groups as u32,
            round: 0,
            signature,
        };
        Ok(Rounds {
            queue,
            call,
            next_round: 0,
        })
    }

    /// The rounds that have ended.
    pub(super) fn completed(&self) -> u64 {
        self.status.completed.load(Acquire)
    }

    fn fault(&self) -> Fault {
        bytemuck::cast(self.status.fault.each_ref().map(|word| word.load(Relaxed)))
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

    /// Waits for the last round.
    fn drain(&self, queue: &mut Queue) -> Result<()> {
        let (last, timeout) = (queue.last_serial, queue.timeout);
        let completed = || self.ensure_in_step(queue).map(|()| self.completed());
        let outcome = progress::wait(self, last, timeout, completed);
        outcome.inspect_err(|error| queue.failure = Some(error.clone()))?;
        self.ensure_in_step(queue)
    }
}

impl Drop for GpuPe {
    fn drop(&mut self) {
        self.stop();
    }
}
