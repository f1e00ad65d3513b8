//! The PEs of this process that serve JAX's devices, and when they raise their faults. Python
//! connects them before the first call.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::{Mutex, RwLock};

use super::{GpuPe, kernels};
use crate::ffi::{Launch, Launches};
use crate::{Error, Result};

static LOCAL: RwLock<Vec<Arc<Local>>> = RwLock::new(Vec::new());
static BLOCKING: AtomicBool = AtomicBool::new(false);

/// A PE of this process, and the JAX device that it serves.
pub struct Local {
    /// The PE.
    pub pe: Arc<GpuPe>,
    device_id: i32,
    launches: Mutex<Launches>,
    /// The faults that the PEs of this process have met, by id: each one's error until it has been
    /// raised. Of two faults that meet in a roll call, only this remembers the second.
    faults: Arc<Mutex<BTreeMap<u64, Option<Error>>>>,
}

impl Local {
    /// Notes a call, and returns whether it is the first of its launch on this GPU.
    pub fn begins(&self, launch: Launch) -> bool {
        self.launches.lock().begins(launch)
    }

    /// Waits for the calls that were queued, and raises their fault.
    pub fn settle(&self) -> Result<()> {
        if let Some((id, _)) = self.pe.pending_fault()? {
            self.faults.lock().insert(id, None);
        }
        self.pe.settle()
    }

    /// Waits for the calls that were queued, and notes their fault. The GPU forgets it if this
    /// process has raised it already, in a launch on other GPUs.
    pub fn take_stock(&self) -> Result<()> {
        if let Some((id, error)) = self.pe.pending_fault()?
            && self
                .faults
                .lock()
                .entry(id)
                .or_insert(Some(error))
                .is_none()
        {
            // This error is the one that has been raised.
            let _ = self.pe.settle();
        }
        Ok(())
    }

    /// Waits for the calls that were queued, and raises a fault that this process has yet to raise.
    pub fn check(&self) -> Result<()> {
        self.take_stock().and_then(|()| self.settle())?;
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
            faults: Arc::clone(&faults),
        })
    });
    // Dropping a PE waits for its GPU, so that is done without the lock.
    let replaced = std::mem::replace(&mut *LOCAL.write(), local.collect());
    drop(replaced);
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
