//! A PE's share of the symmetric heap, and how its peers come to address it.
//!
//! Every heap is one uncached allocation of the same size and layout: the mailbox of the verbs'
//! protocol, a page for the shmem barrier, a spare page, the staging area for rows, and the rest
//! for symmetric allocations.

use std::ops::Range;
use std::sync::{Arc, Weak};

use bytemuck::{Pod, Zeroable};
use parking_lot::Mutex;

use super::abi::MAILBOX_BYTES;
use crate::gpu::driver::{Caching, Device, DeviceMemory, ImportedMemory, IpcHandle, OwnedStream};
use crate::peers::BASE_ALIGNMENT;
use crate::{Error, Result, ensure, settings};

/// The `heap_size` unless it is set. Two such fit beside the three quarters of an MI210's memory
/// that XLA takes.
const DEFAULT_BYTES: usize = 2 << 30;
const MIN_BYTES: usize = 1 << 20;
const PAGE: usize = 4096;

/// Where the shmem barrier counts.
pub const ARRIVALS_OFFSET: usize = MAILBOX_BYTES;
/// A page of each heap that no kernel uses.
pub const SPARE_OFFSET: usize = ARRIVALS_OFFSET + PAGE;
/// Where the staging area starts.
pub const STAGING_OFFSET: usize = SPARE_OFFSET + PAGE;

/// The bytes of the two parts of a heap.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct HeapSize {
    /// Up to the end of the staging area.
    pub exchange: usize,
    /// For symmetric allocations.
    pub symmetric: usize,
}

impl HeapSize {
    /// The verbs only stage rows.
    pub fn for_verbs() -> Self {
        Self {
            exchange: settings::get().heap_size.unwrap_or(DEFAULT_BYTES),
            symmetric: 0,
        }
    }

    /// All of `heap_size` can be allocated, and the drop-in stages its rows beside that.
    pub fn for_shmem(heap_size: Option<usize>) -> Self {
        let symmetric = heap_size.unwrap_or(DEFAULT_BYTES);
        Self {
            exchange: symmetric
                .clamp(MIN_BYTES, DEFAULT_BYTES / 2)
                .next_multiple_of(PAGE),
            symmetric,
        }
    }
}

/// The heaps of this process. A peer within it holds on to the memory, as a mapping would.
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

        let mut card = GpuCard {
            pid: std::process::id().into(),
            bus_id: device.bus_id()?,
            address: memory.address(),
            skew: memory.address().next_multiple_of(alignment as u64) - memory.address(),
            size,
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
        Ok(Self { memory, card })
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

    /// The offsets that rows are staged in.
    pub fn staging(&self) -> Range<usize> {
        STAGING_OFFSET..self.card.size.exchange
    }

    /// The offsets of symmetric allocations.
    pub fn symmetric(&self) -> Range<usize> {
        self.staging().end..self.staging().end + self.card.size.symmetric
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
            // The kernels of one would spin while those of the other wait for room to run.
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
