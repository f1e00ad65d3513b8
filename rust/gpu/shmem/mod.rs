//! `moeway.shmem` on a GPU: the symmetric arrays are in its heap, and the host reaches them through
//! copies and small kernels. [`requests`] has the operations of compiled programs.

mod handlers;
mod requests;

use std::any::Any;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Acquire};
use std::sync::{Arc, Weak};

use bytemuck::Zeroable;
pub use handlers::{Work, on_emulator, on_gpu, targets};
use parking_lot::Mutex;
use requests::Requests;

use super::{GpuPe, GridChoice, HeapSize, Seat, abi, join, self_check};
use crate::gpu::driver::{Caching, DeviceMemory, OwnedStream, Pinned, Stream};
use crate::peers::{self, Atomic, Directory, Health, Window};
use crate::shmem::{self, Memory};
use crate::{Error, Result, ensure};

const BOUNCE_BYTES: usize = 4 << 20;

/// The shmem PEs of this process that have had a GPU.
static SESSIONS: Mutex<Vec<Weak<Session>>> = Mutex::new(Vec::new());

/// The GPU that a PE is to have.
#[derive(Clone, Copy)]
pub struct Gpu {
    /// HIP's number for it.
    pub ordinal: usize,
    /// The JAX device that stands for it, where it is the emulator's.
    pub device_id: Option<i32>,
}

/// Something that calls verbs on a session's GPU, and rewords their faults in its own terms.
/// `moeway.mori` is the only one.
pub trait Tenant: Any + Send {
    /// Waits for the calls that were queued, and raises their fault.
    fn settle(&mut self, pe: &GpuPe) -> Result<()>;
}

/// A GPU that holds the arrays of a shmem PE.
pub struct Session {
    owner: Weak<shmem::Pe>,
    device_id: Option<i32>,
    pub(super) requests: Requests,
    /// What the drop-in keeps on this GPU, once it has made a call.
    pub tenant: Mutex<Option<Box<dyn Tenant>>>,
    /// Stands for XLA's stream on the emulator.
    pub(super) program_stream: OwnedStream,
    /// The host's stream, and where its atomics leave the word that they found.
    host: Mutex<(OwnedStream, Pinned<Word>)>,
    /// The host's puts and gets are copied through this buffer on the PE's own GPU. HIP would run a
    /// direct copy between the host and another GPU on that GPU's null stream, where it could be
    /// stuck behind a kernel that is waiting for the same copy.
    bounce: DeviceMemory,
    pe: Arc<GpuPe>,
}

impl Drop for Session {
    /// Freeing its memory waits for the kernels.
    fn drop(&mut self) {
        self.pe.stop();
    }
}

struct Word(AtomicU64);

// SAFETY: it is an atomic integer.
unsafe impl Zeroable for Word {}

impl Session {
    /// Makes a shmem PE whose arrays are on `gpu`. All PEs must have one.
    pub fn init(
        own: usize,
        num_pes: usize,
        heap_size: Option<usize>,
        directory: Arc<dyn Directory>,
        gpu: Gpu,
    ) -> Result<Arc<shmem::Pe>> {
        let team = shmem::join(
            own,
            num_pes,
            (peers::DEFAULT_BYTES, "a GPU"),
            directory.clone(),
        )?;
        // The GPUs come first, so that PEs of several hosts learn so even if they cannot connect.
        let seats = [Seat {
            pe_idx: own,
            ordinal: gpu.ordinal,
        }];
        let pes = join(&*directory, &seats, num_pes, HeapSize::for_shmem(heap_size));
        let pes = pes.map_err(|error| match error {
            Error::SeveralHosts(pe) => Error::Rocm(format!(
                "rank {pe} is on another host, or in another container, and symmetric memory on \
                 GPUs serves one host; across hosts, use moeway.route, moeway.dispatch and \
                 moeway.combine"
            )),
            _ => error,
        })?;
        let owner = shmem::Pe::init(team, peers::DEFAULT_BYTES)?;
        let attached = Self::attach(&owner, &*directory, &pes, gpu.device_id);
        if let Err(error) = owner.team().or_give_up(attached) {
            // It waits for nobody once the PE has given up.
            return owner.finalize().and(Err(error));
        }
        Ok(owner)
    }

    fn attach(
        owner: &Arc<shmem::Pe>,
        directory: &dyn Directory,
        pes: &[Arc<GpuPe>],
        device_id: Option<i32>,
    ) -> Result<()> {
        let session = Self::new(owner, pes[0].clone(), device_id);
        let outcome = session
            .as_ref()
            .map(|_| "init on a GPU")
            .map_err(Error::clone);
        owner.team().agree_or_fail(outcome)?;
        let session = session?;
        self_check::on_first_connection(directory, pes)?;
        let windows = (0..owner.n_pes()).map(|pe| PeerWindow {
            session: session.clone(),
            pe,
        });
        owner.attach(Arc::new(GpuMemory(windows.collect())))
    }

    fn new(owner: &Arc<shmem::Pe>, pe: Arc<GpuPe>, device_id: Option<i32>) -> Result<Arc<Self>> {
        let (device, mut all) = (pe.device(), SESSIONS.lock());
        all.retain(|session| session.strong_count() > 0);
        let mut others = all
            .iter()
            .filter_map(Weak::upgrade)
            .filter(|other| other.owner().is_some());
        ensure!(
            !others.any(|other| other.pe.device().ordinal() == device.ordinal()),
            "another PE of this process has GPU {} already; give each its own with device= or \
             jax.default_device",
            device.ordinal()
        );
        let session = Arc::new(Self {
            owner: Arc::downgrade(owner),
            device_id,
            requests: Requests::new(device)?,
            tenant: Mutex::default(),
            program_stream: OwnedStream::new(device)?,
            bounce: DeviceMemory::new(device, BOUNCE_BYTES, Caching::Cached)?,
            host: Mutex::new((OwnedStream::new(device)?, Pinned::new(device)?)),
            pe,
        });
        all.push(Arc::downgrade(&session));
        Ok(session)
    }

    /// The session of `owner`, if its arrays are on a GPU.
    pub fn of(owner: &shmem::Pe) -> Result<Arc<Self>> {
        Self::find(|session| std::ptr::eq(session.owner.as_ptr(), owner)).ok_or_else(|| {
            Error::Invalid("this PE's arrays are not on a GPU; pass device= to shmem.init".into())
        })
    }

    /// The session on the GPU with HIP's `ordinal`.
    pub fn on_gpu(ordinal: usize) -> Result<Arc<Self>> {
        Self::find(|session| session.pe.device().ordinal() == ordinal).ok_or_else(no_pe_here)
    }

    /// The session that stands for the JAX device `id`.
    pub fn of_device(id: i32) -> Result<Arc<Self>> {
        Self::find(|session| session.device_id == Some(id)).ok_or_else(no_pe_here)
    }

    /// The sessions of this process that have not been finalized.
    pub(super) fn all() -> Vec<Arc<Self>> {
        let mut all = Vec::from_iter(SESSIONS.lock().iter().filter_map(Weak::upgrade));
        all.retain(|session| session.owner().is_some());
        all
    }

    fn find(wanted: impl Fn(&Self) -> bool) -> Option<Arc<Self>> {
        Self::all().into_iter().find(|session| wanted(session))
    }

    /// The shmem PE, until it is finalized.
    pub fn owner(&self) -> Option<Arc<shmem::Pe>> {
        shmem::Pe::live()
            .into_iter()
            .find(|pe| std::ptr::eq(self.owner.as_ptr(), &**pe))
    }

    /// Its connection to the other GPUs.
    pub fn pe(&self) -> &GpuPe {
        &self.pe
    }

    /// Queues a barrier between all PEs on a `hipStream_t`.
    ///
    /// # Safety
    ///
    /// `stream` is null, or a live stream.
    pub unsafe fn barrier_on(&self, stream: *mut std::ffi::c_void) -> Result<()> {
        self.take_fault()?;
        // SAFETY: the caller's promise.
        self.pe
            .device()
            .with(|| self.pe.barrier(unsafe { Stream::from_raw(stream) }?))
    }

    /// Waits for the verbs that were queued, and raises their fault.
    pub fn settle(&self) -> Result<()> {
        let mut tenant = self.tenant.lock();
        tenant.as_mut().map_or(Ok(()), |it| it.settle(&self.pe))
    }

    /// Raises what has gone wrong in a kernel, once.
    pub fn take_fault(&self) -> Result<()> {
        self.requests.take_fault(&self.pe)?;
        self.pe.take_shmem_fault()
    }
}

fn no_pe_here() -> Error {
    Error::Invalid(
        "no PE has its arrays on the GPU that runs this program; run it on the device that was \
         JAX's default, or was passed, at init, and before finalize"
            .into(),
    )
}

/// A window on each PE.
struct GpuMemory(Vec<PeerWindow>);

impl GpuMemory {
    fn own(&self) -> &PeerWindow {
        &self.0[self.0[0].session.pe.pe_idx()]
    }
}

impl Memory for GpuMemory {
    fn range(&self) -> Range<usize> {
        self.own().session.pe.heap().symmetric()
    }

    fn window(&self, pe: usize) -> Result<&dyn Window> {
        let window = self.0.get(pe).map(|window| window as _);
        window.ok_or_else(|| Error::Invalid(format!("there is no PE {pe}")))
    }

    fn address(&self, pe: usize) -> Option<usize> {
        self.own()
            .session
            .pe
            .heap_address(pe)
            .map(|base| base as usize)
    }

    /// A GPU's memory is committed when it is allocated.
    fn reserve(&self, _: Range<usize>) -> Result<()> {
        Ok(())
    }

    fn clear(&self, range: Range<usize>) -> Result<()> {
        let start = self.own().locate(range.start, range.len())?;
        let host = self.own().session.host.lock();
        // SAFETY: the range is within the heap, which outlives the wait.
        unsafe { host.0.get().zero(start, range.len()) }?;
        host.0.get().synchronize()
    }
}

/// Every operation has ended when it returns.
struct PeerWindow {
    session: Arc<Session>,
    pe: usize,
}

impl PeerWindow {
    /// # Safety
    ///
    /// Both ranges are memory that this PE's GPU maps, until `stream` has run the copy.
    unsafe fn copy(&self, stream: Stream<'_>, to: u64, from: u64, num_bytes: usize) -> Result<()> {
        let kernels = self.session.pe.kernels();
        let grid = kernels.grid(GridChoice::default(), num_bytes.div_ceil(abi::PIECE_BYTES));
        // SAFETY: the caller's promise; the words are the kernel's `CopyArgs`.
        unsafe {
            kernels
                .copy
                .launch(stream, grid, &[to, from, num_bytes as u64])
        }
    }

    /// The address of a range of the PE's arrays. An earlier kernel's fault is raised first.
    fn locate(&self, offset: usize, num_bytes: usize) -> Result<u64> {
        let pe = &self.session.pe;
        self.session.take_fault()?;
        let allowed = pe.heap().symmetric();
        ensure!(
            offset >= allowed.start && offset.saturating_add(num_bytes) <= allowed.end,
            "{num_bytes} bytes at offset {offset} are not within symmetric memory"
        );
        Ok(pe.heap_address(self.pe).unwrap_or_default() + offset as u64)
    }
}

impl Window for PeerWindow {
    fn put(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        let (to, host) = (self.locate(offset, bytes.len())?, self.session.host.lock());
        let (stream, bounce) = (host.0.get(), self.session.bounce.address());
        for (to, chunk) in (to..).step_by(BOUNCE_BYTES).zip(bytes.chunks(BOUNCE_BYTES)) {
            // SAFETY: the chunk fits both places, and the lock makes the buffer ours.
            unsafe {
                stream
                    .upload(bounce, chunk)
                    .and_then(|()| self.copy(stream, to, bounce, chunk.len()))
            }?;
        }
        stream.synchronize()
    }

    fn get(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        let (from, host) = (self.locate(offset, out.len())?, self.session.host.lock());
        let (stream, bounce) = (host.0.get(), self.session.bounce.address());
        for (from, chunk) in (from..)
            .step_by(BOUNCE_BYTES)
            .zip(out.chunks_mut(BOUNCE_BYTES))
        {
            // SAFETY: as in `put`.
            unsafe {
                self.copy(stream, bounce, from, chunk.len())
                    .and_then(|()| stream.download(bounce, chunk))
            }?;
        }
        Ok(())
    }

    fn atomic(&self, offset: usize, operation: Atomic) -> Result<u64> {
        self.locate(offset, 8)?;
        ensure!(
            offset.is_multiple_of(8),
            "the word at offset {offset} is not aligned"
        );
        let [op, value, expected] = operation.pack();
        let (pe, host) = (&self.session.pe, self.session.host.lock());
        let (world, (stream, old)) = (pe.shmem_world(), &*host);
        let args = abi::AtomicArgs {
            world,
            word: world.heap + offset as u64,
            old: old.device_address(),
            value,
            expected,
            op: op as u32,
            pe: self.pe as u32,
        };
        let grid = pe.kernels().grid(GridChoice::default(), 1);
        // SAFETY: the word is within the heap, and all that the kernel uses outlives the wait.
        unsafe { pe.kernels().atomic.launch(stream.get(), grid, &args) }?;
        stream.get().synchronize()?;
        Ok(old.0.load(Acquire))
    }

    fn quiet(&self) -> Result<()> {
        self.session.take_fault()?;
        self.session.settle()
    }

    fn health(&self) -> Health {
        let owner = self.session.owner.upgrade();
        let health =
            |owner: Arc<shmem::Pe>| Some(owner.team().heap().window(self.pe).ok()?.health());
        owner.and_then(health).unwrap_or(Health::Left)
    }
}
