//! A processing element: one GPU that is connected to the others of its world.
//! [`queue`](super::queue) holds its calls.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use bytemuck::Zeroable;
use parking_lot::Mutex;

use super::abi::{self, MAX_PES, STOP_ALL};
use super::heap::{ARRIVALS_OFFSET, GpuCard, GpuHeap, Mapping};
use super::kernels::{GridChoice, Kernels};
use super::queue::Queue;
use super::summons::Summons;
use crate::gpu::driver::{Device, DeviceMemory, Pinned, Stream};
use crate::peers::Segment;
use crate::{Error, Result, ensure, settings};

/// One GPU that is connected to the others of its world.
pub struct GpuPe {
    pe_idx: usize,
    pids: Vec<u32>,
    clock_kilohertz: usize,
    /// The smallest number of compute units that any GPU of the world has.
    pub(super) num_compute_units: usize,
    pub(super) summons: Summons,
    pub(super) queue: Mutex<Queue>,
    /// Whether XLA has recorded a call in a command buffer. If so, the GPU may be running calls
    /// that the host does not know of.
    pub(super) has_recorded: AtomicBool,
    // Freeing this waits for the kernels. It is declared before the other memory that they use, so
    // that it is dropped first.
    pub(super) state: DeviceMemory,
    pub(super) status: Pinned<abi::Status>,
    kernels: Kernels,
    bases: Vec<u64>,
    _mappings: Vec<Mapping>,
    heap: GpuHeap,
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
        let board = Segment::open(cards[0].board)?.ok_or_else(|| Error::Died("PE 0".into()))?;
        let num_compute_units = cards.iter().map(|card| card.num_compute_units).min();
        Ok(Arc::new(Self {
            pe_idx,
            pids: cards.iter().map(GpuCard::pid).collect(),
            clock_kilohertz: device.clock_kilohertz()?,
            num_compute_units: num_compute_units.unwrap_or(1),
            summons: Summons::new(board),
            queue: Mutex::default(),
            has_recorded: AtomicBool::new(false),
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

    pub(super) fn ticks(&self, time: Duration) -> u64 {
        (time.as_secs_f64() * 1e3 * self.clock_kilohertz as f64) as u64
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

    pub(super) fn ensure_own(&self, stream: Stream<'_>) -> Result<()> {
        let (ours, theirs) = (self.device().ordinal(), stream.device().ordinal());
        ensure!(
            ours == theirs,
            "the stream is on GPU {theirs}, but the PE is on GPU {ours}"
        );
        Ok(())
    }
}

impl Drop for GpuPe {
    fn drop(&mut self) {
        self.stop();
    }
}
