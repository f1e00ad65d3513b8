//! The PEs of this process that serve JAX's devices, and when they raise their faults. Python
//! connects them before the first call.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::{Mutex, RwLock};

use super::{GpuPe, Members, kernels};
use crate::core::verb::Verb;
use crate::ffi::{Launch, Launches};
use crate::gpu::driver::Stream;
use crate::{Error, Result};

/// How many begun calls are remembered. One GPU never has more than this in flight.
const MAX_BEGUN: usize = 1024;

static LOCAL: RwLock<Vec<Arc<Local>>> = RwLock::new(Vec::new());
/// The PE number of each JAX device that is in the world of this process, by its id.
static NUMBERS: RwLock<BTreeMap<i32, u8>> = RwLock::new(BTreeMap::new());
static BLOCKING: AtomicBool = AtomicBool::new(false);

/// A PE of this process, and the JAX device that it serves.
pub struct Local {
    /// The PE.
    pub pe: Arc<GpuPe>,
    device_id: i32,
    launches: Mutex<Launches>,
    /// Whether [`Self::check`] has raised a fault that other processes may not have raised yet. If
    /// so, the next launch asks for a roll call.
    is_wary: AtomicBool,
    /// The addresses of the arrays of each call that has been begun and not finished.
    begun: Mutex<VecDeque<Vec<usize>>>,
    /// The faults that the PEs of this process have met, by id. An entry holds the error until it
    /// has been raised, and then `None`. When two faults meet in a roll call the GPUs keep only
    /// one, so the other survives only here.
    faults: Arc<Mutex<BTreeMap<u64, Option<Error>>>>,
}

impl Local {
    /// Notes a call, and returns whether it is the first of its launch on this GPU.
    pub fn begins(&self, launch: Launch) -> bool {
        self.launches.lock().begins(launch)
    }

    /// Notes the arrays of a call that is begun.
    pub fn note_begun(&self, addresses: Vec<usize>) {
        let mut begun = self.begun.lock();
        // A launch that fails in between never finishes its calls.
        begun.truncate(MAX_BEGUN - 1);
        begun.push_front(addresses);
    }

    /// Forgets such a call, and returns whether there was one with these arrays.
    pub fn forget_begun(&self, addresses: &[usize]) -> bool {
        let mut begun = self.begun.lock();
        let found = begun.iter().position(|own| own == addresses);
        found.and_then(|idx| begun.remove(idx)).is_some()
    }

    /// Prepares `stream` for `verb` between `pes`, which must all make this call. If any of them
    /// holds a fault, all raise it, at this call or a later one. With no fault, the host does not
    /// wait.
    pub fn attend(&self, stream: Stream<'_>, verb: Verb, pes: &[u8]) -> Result<()> {
        let is_member = |local: &&Arc<Self>| pes.contains(&(local.pe.pe_idx() as u8));
        let has_news = |local: &Arc<Self>| local.pe.shows_fault() || local.is_wary.load(Relaxed);
        let wants = LOCAL.read().iter().filter(is_member).any(has_news);
        if self.pe.summons.take_turn(pes, wants)? {
            self.is_wary.store(false, Relaxed);
            self.catch_up(stream, verb)?;
            self.meet(stream, verb, pes)?;
            self.settle()?;
        }
        self.pe.finish(stream)
    }

    /// Like [`Self::take_stock`], but it also waits for the recorded calls on `stream`. The host
    /// does not know about those, so it queues a round for this PE alone, which ends after them.
    pub fn catch_up(&self, stream: Stream<'_>, verb: Verb) -> Result<()> {
        self.meet(stream, verb, &[self.pe.pe_idx() as u8])?;
        self.take_stock()
    }

    fn meet(&self, stream: Stream<'_>, verb: Verb, pes: &[u8]) -> Result<()> {
        let (members, mesh) = (Members::Listed { pes, place: 0 }, (pes.len(), 1));
        // SAFETY: these members have no table in device memory.
        unsafe { self.pe.roll_call(stream, members, mesh, verb) }
    }

    /// Waits for the calls that were queued, and raises their fault.
    pub fn settle(&self) -> Result<()> {
        if let Some((id, _)) = self.pe.pending_fault()? {
            self.faults.lock().insert(id, None);
        }
        self.pe.settle()
    }

    /// Waits for the calls that were queued, and notes their fault without raising it. If this
    /// process has raised that fault already, in a launch on other GPUs, it is cleared from this
    /// GPU.
    fn take_stock(&self) -> Result<()> {
        if let Some((id, error)) = self.pe.pending_fault()?
            && self
                .faults
                .lock()
                .entry(id)
                .or_insert(Some(error))
                .is_none()
        {
            // Clear the fault. Its error has been raised already, so it is dropped.
            let _ = self.pe.settle();
        }
        Ok(())
    }

    /// Waits for the calls that were queued, and raises a fault that this process has yet to raise.
    pub fn check(&self) -> Result<()> {
        let outcome = self.take_stock().and_then(|()| self.settle());
        outcome.inspect_err(|_| self.is_wary.store(true, Relaxed))?;
        let displaced = self.faults.lock().values_mut().find_map(Option::take);
        displaced.map_or(Ok(()), Err)
    }
}

/// Makes `pes` serve the JAX devices with these ids, in place of any others.
pub fn install(pes: Vec<(i32, Arc<GpuPe>)>) {
    let faults = Arc::default();
    let local = pes.into_iter().map(|(device_id, pe)| {
        Arc::new(Local {
            pe,
            device_id,
            launches: Mutex::default(),
            is_wary: AtomicBool::new(false),
            begun: Mutex::default(),
            faults: Arc::clone(&faults),
        })
    });
    // Dropping a PE waits for its GPU, so that is done without the lock.
    let replaced = std::mem::replace(&mut *LOCAL.write(), local.collect());
    drop(replaced);
}

/// Says which PE each JAX device of this process's world is.
pub fn set_numbers(numbers: BTreeMap<i32, u8>) {
    *NUMBERS.write() = numbers;
}

/// The PE numbers of the JAX devices with these ids.
pub fn numbers_of(ids: &[i32]) -> Result<Vec<u8>> {
    let numbers = NUMBERS.read();
    let number = |id| {
        let problem = || format!("the program spans device {id}, which is not a GPU of this host");
        numbers
            .get(id)
            .copied()
            .ok_or_else(|| Error::Rocm(problem()))
    };
    ids.iter().map(number).collect()
}

/// The PEs of this process.
pub fn local() -> Vec<Arc<Local>> {
    LOCAL.read().clone()
}

/// The PE on the GPU with HIP's `ordinal`.
pub fn on_gpu(ordinal: usize) -> Result<Arc<Local>> {
    find(|local| local.pe.device().ordinal() == ordinal)
}

/// The PE that serves the JAX device `id`.
pub fn of_device(id: i32) -> Result<Arc<Local>> {
    find(|local| local.device_id == id)
}

fn find(wanted: impl Fn(&Local) -> bool) -> Result<Arc<Local>> {
    kernels::ensure_built()?;
    let found = LOCAL.read().iter().find(|local| wanted(local)).cloned();
    found.ok_or_else(|| {
        Error::Rocm(
            "the GPUs are not connected; call moeway.rocm.connect() in every process before \
             running a program that was lowered elsewhere"
                .into(),
        )
    })
}

/// Whether each call waits for its kernels, and so raises its own fault.
pub fn is_blocking() -> bool {
    BLOCKING.load(Relaxed)
}

/// Sets [`is_blocking`]. All processes must agree on it.
pub fn set_blocking(blocking: bool) {
    BLOCKING.store(blocking, Relaxed);
}
