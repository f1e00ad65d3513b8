//! A PE's share of the symmetric heap, and how its peers come to address it.
//!
//! Every heap is one uncached allocation of the same size and layout: the mailbox of the verbs'
//! protocol, a page for the shmem barrier, a spare page, three staging areas, and the rest for
//! symmetric allocations.

use std::ops::Range;
use std::sync::{Arc, Weak};

use bytemuck::{Pod, Zeroable};
use parking_lot::Mutex;

use super::abi::MAILBOX_BYTES;
use super::summons;
use crate::gpu::driver::{Caching, Device, DeviceMemory, ImportedMemory, IpcHandle, OwnedStream};
use crate::peers::{BASE_ALIGNMENT, Card, Segment};
use crate::{Error, Result, ensure, settings};

/// The default `heap_size`. XLA takes three quarters of a GPU's memory, and two heaps of this size
/// fit in the rest of an MI210's.
const DEFAULT_BYTES: usize = 2 << 30;
const MIN_BYTES: usize = 1 << 20;
const PAGE: usize = 4096;

/// Where the shmem barrier counts.
pub const ARRIVALS_OFFSET: usize = MAILBOX_BYTES;
/// A page of each heap that no kernel uses.
pub const SPARE_OFFSET: usize = ARRIVALS_OFFSET + PAGE;
/// Where the staging areas start. native/kernels/common/team.h says which call takes which.
pub const STAGING_OFFSET: usize = SPARE_OFFSET + PAGE;
const NUM_AREAS: usize = 3;
/// Each staging area starts with room for signals. That is the area's size divided by this, up to a
/// limit.
const SIGNAL_SHARE: usize = 32;
const MAX_SIGNAL_BYTES: usize = 1 << 20;

/// The bytes of the two parts of a heap.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct HeapSize {
    /// Up to the end of the staging areas.
    pub exchange: usize,
    /// For symmetric allocations.
    pub symmetric: usize,
}

impl HeapSize {
    /// The size of the verbs' heap, which has no symmetric allocations.
    pub fn for_verbs() -> Self {
        Self {
            exchange: settings::get().heap_size.unwrap_or(DEFAULT_BYTES),
            symmetric: 0,
        }
    }

    /// The size of a shmem heap. All of `heap_size` is for symmetric allocations, and the staging
    /// areas of `moeway.mori` come on top of that.
    pub fn for_shmem(heap_size: Option<usize>) -> Self {
        let symmetric = heap_size.unwrap_or(DEFAULT_BYTES);
        Self {
            exchange: symmetric
                .clamp(MIN_BYTES, DEFAULT_BYTES / 2)
                .next_multiple_of(PAGE),
            symmetric,
        }
    }

    /// The bytes of each staging area.
    pub fn area_bytes(self) -> usize {
        (self.exchange - STAGING_OFFSET) / NUM_AREAS / PAGE * PAGE
    }

    /// Those of them that hold signals.
    pub fn signal_bytes(self) -> usize {
        (self.area_bytes() / SIGNAL_SHARE).min(MAX_SIGNAL_BYTES)
    }

    /// Those that hold rows and tables.
    pub fn room(self) -> usize {
        self.area_bytes() - self.signal_bytes()
    }

    /// A value of `exchange` for which [`Self::room`] is at least `room`.
    pub fn exchange_with_room(room: usize) -> usize {
        let signal_bytes = room.div_ceil(SIGNAL_SHARE - 1).min(MAX_SIGNAL_BYTES);
        STAGING_OFFSET + NUM_AREAS * (room + signal_bytes).next_multiple_of(PAGE)
    }
}

/// The heaps of this process. A peer in the same process takes a reference from here, which keeps
/// the memory alive as an IPC mapping would.
static HEAPS: Mutex<Vec<Weak<DeviceMemory>>> = Mutex::new(Vec::new());

/// What a PE tells the others, by any means, so that they can reach its heap.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct GpuCard {
    pid: u64,
    bus_id: [u8; 32],
    address: u64,
    /// From the allocation's start to the heap's.
    skew: u64,
    size: HeapSize,
    /// HIP's status from making `handle`. It matters only to a peer in another process.
    export_status: u64,
    handle: IpcHandle,
    pub(super) num_compute_units: usize,
    /// The host memory for [`summons`]. A world uses its first PE's.
    pub(super) board: Card,
}

impl GpuCard {
    /// Reads what [`Self::as_bytes`] gave.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        bytemuck::try_pod_read_unaligned(bytes)
            .map_err(|_| Error::Invalid("a peer runs another release of moeway".into()))
    }

    /// The id of the process that owns the heap.
    pub fn pid(&self) -> u32 {
        self.pid as u32
    }

    /// The form in which it travels.
    pub fn as_bytes(&self) -> &[u8] {
        bytemuck::bytes_of(self)
    }
}

/// One GPU's heap, zeroed.
pub struct GpuHeap {
    memory: Arc<DeviceMemory>,
    card: GpuCard,
    _board: Segment,
}

/// A heap as one GPU addresses it.
pub enum Mapping {
    /// A heap of this process, reached by peer access.
    Local(Arc<DeviceMemory>),
    /// A heap of another process, reached by an IPC handle.
    Imported(ImportedMemory),
}

impl Mapping {
    /// The first byte of the heap, which `card` describes.
    pub fn address(&self, card: &GpuCard) -> u64 {
        card.skew
            + match self {
                Self::Local(memory) => memory.address(),
                Self::Imported(memory) => memory.address(),
            }
    }
}

impl GpuHeap {
    /// Allocates a heap on `device`.
    pub fn new(device: Device, size: HeapSize) -> Result<Self> {
        let num_bytes = size.exchange.saturating_add(size.symmetric);
        // Symmetric allocations are aligned from the heap's start, which HIP may put on any page.
        let alignment = if size.symmetric > 0 {
            BASE_ALIGNMENT
        } else {
            1
        };
        let allocated = num_bytes.saturating_add(alignment - 1);
        ensure!(
            size.exchange >= MIN_BYTES,
            "a GPU heap needs a heap_size of at least 1M, not {num_bytes}"
        );
        let memory = DeviceMemory::new(device, allocated, Caching::Uncached).map_err(|error| {
            Error::Rocm(format!(
                "{error}: GPU {} has no room for a heap of {num_bytes} bytes; lower \
                 moeway.configure(heap_size=...) or MOEWAY_HEAP_SIZE, or leave more memory free \
                 with XLA_PYTHON_CLIENT_MEM_FRACTION",
                device.ordinal()
            ))
        })?;
        let stream = OwnedStream::new(device)?;
        // SAFETY: the memory is ours, and outlives the wait below.
        unsafe { stream.get().zero(memory.address(), allocated) }?;
        stream.get().synchronize()?;

        let board = Segment::create(summons::BOARD_BYTES)?;
        let mut card = GpuCard {
            pid: std::process::id().into(),
            bus_id: device.bus_id()?,
            address: memory.address(),
            skew: memory.address().next_multiple_of(alignment as u64) - memory.address(),
            size,
            num_compute_units: device.num_compute_units()?,
            board: board.card(),
            ..GpuCard::zeroed()
        };
        match memory.export() {
            Ok(handle) => card.handle = handle,
            Err(Error::Hip { code, .. }) => card.export_status = code.into(),
            Err(error) => return Err(error),
        }
        let memory = Arc::new(memory);
        let mut heaps = HEAPS.lock();
        heaps.retain(|heap| heap.strong_count() > 0);
        heaps.push(Arc::downgrade(&memory));
        Ok(Self {
            memory,
            card,
            _board: board,
        })
    }

    /// The GPU that holds it.
    pub fn device(&self) -> Device {
        self.memory.device()
    }

    /// What the peers need.
    pub fn card(&self) -> GpuCard {
        self.card
    }

    /// Keeps the memory allocated until the result is dropped.
    pub fn keep_alive(&self) -> Mapping {
        Mapping::Local(self.memory.clone())
    }

    /// The bytes of its parts.
    pub fn size(&self) -> HeapSize {
        self.card.size
    }

    /// The offsets of the last staging area's room, which no peer touches between two calls.
    pub fn staging(&self) -> Range<usize> {
        let end = STAGING_OFFSET + NUM_AREAS * self.size().area_bytes();
        end - self.size().room()..end
    }

    /// The offsets of symmetric allocations.
    pub fn symmetric(&self) -> Range<usize> {
        self.size().exchange..self.size().exchange + self.size().symmetric
    }

    /// Makes the heap of PE `pe`, which is on this host, addressable from this heap's GPU.
    pub fn reach(&self, pe: usize, card: &GpuCard) -> Result<Mapping> {
        let [ours, theirs] = [self.card.size, card.size].map(|size| match size.symmetric {
            0 => size.exchange,
            symmetric => symmetric,
        });
        ensure!(
            self.card.size == card.size,
            "ranks disagree: heap_size is {ours} here, but {theirs} on PE {pe}"
        );
        if card.pid != self.card.pid {
            // Two PEs cannot share a GPU: the kernels of one would spin while those of the other
            // wait for room to run.
            ensure!(
                card.bus_id != self.card.bus_id,
                "it shares the GPU at {} with the process of PE {pe}; give each process its own, \
                 as with local_device_ids= of jax.distributed.initialize",
                String::from_utf8_lossy(&card.bus_id).trim_end_matches('\0')
            );
            let library = self.device().library();
            library.call("hipIpcGetMemHandle", |_| card.export_status as u32)?;
            return ImportedMemory::open(self.device(), card.handle).map(Mapping::Imported);
        }
        let heaps: Vec<_> = HEAPS.lock().iter().filter_map(Weak::upgrade).collect();
        let memory = heaps
            .into_iter()
            .find(|heap| heap.address() == card.address);
        let memory = memory.ok_or_else(|| Error::Invalid(format!("PE {pe} has freed its heap")))?;
        self.device().enable_peer_access(memory.device())?;
        Ok(Mapping::Local(memory))
    }
}
