//! This process's heap for the verbs, and the devices of the job. The first call makes it.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::board::Board;
use super::gate::{self, GateState};
use super::ledger::Ledger;
use super::parcel::Store;
use crate::peers::{self, Directory, Heap};
use crate::{Error, Result, settings};

/// The processes and CPU devices of a `jax.distributed` job.
pub struct Job {
    /// This process's number.
    pub process_idx: usize,
    /// The number of processes.
    pub num_processes: usize,
    /// Each device's id and process, in the same order in every process.
    pub devices: Vec<(i32, usize)>,
    /// Where the processes find each other.
    pub directory: Arc<dyn Directory>,
}

type Describe = Box<dyn Fn() -> Result<Job> + Send + Sync>;

static DESCRIBE: OnceLock<Describe> = OnceLock::new();
static WORLD: OnceLock<World> = OnceLock::new();

/// Says how to learn about the job, which may not have started yet.
pub fn set_describer(describe: impl Fn() -> Result<Job> + Send + Sync + 'static) {
    DESCRIBE.get_or_init(|| Box::new(describe));
}

/// Names, on standard error, a peer that died while XLA's own gather was waiting for it.
pub fn report_deaths() {
    if let Some(world) = WORLD.get() {
        gate::report_deaths(world);
    }
}

/// What the devices of this process share.
pub(super) struct World {
    pub heap: Heap,
    pub store: Mutex<Store>,
    devices: Vec<(i32, usize)>,
    /// The state of each of this process's devices, by its position among all.
    local: HashMap<usize, (Mutex<Ledger>, Mutex<GateState>)>,
}

/// One of this process's devices.
pub(super) struct Device<'a> {
    pub world: &'a World,
    /// Its position among all devices of the job.
    pub idx: usize,
    pub ledger: &'a Mutex<Ledger>,
    pub gate: &'a Mutex<GateState>,
}

/// The world, which is made if there is none. It waits for no other process.
pub(super) fn join() -> Result<&'static World> {
    static JOINING: Mutex<()> = Mutex::new(());
    if let Some(world) = WORLD.get() {
        return Ok(world);
    }
    let _alone = JOINING.lock();
    if let Some(world) = WORLD.get() {
        return Ok(world);
    }
    let describe = DESCRIBE.get();
    let describe = describe.ok_or_else(|| Error::Internal("the job is unknown".into()))?;
    let world = World::new(describe()?)?;
    let world = WORLD.get_or_init(|| world);
    gate::start_watchdog(world);
    Ok(world)
}

impl World {
    fn new(job: Job) -> Result<Self> {
        let size = settings::get().heap_size.unwrap_or(peers::DEFAULT_BYTES);
        let (own_idx, num_devices) = (job.process_idx, job.devices.len());
        let board_bytes = Board::num_bytes(job.num_processes, num_devices);
        let total = board_bytes + size;
        let heap = Heap::new("process", own_idx, job.num_processes, total, job.directory)?;
        heap.own().reserve(0, board_bytes)?;
        let own = (0..num_devices).filter(|&idx| job.devices[idx].1 == own_idx);
        Ok(Self {
            store: Mutex::new(Store::new(board_bytes, size)),
            local: own.map(|idx| (idx, Default::default())).collect(),
            heap,
            devices: job.devices,
        })
    }

    pub fn board(&self) -> Board<'_> {
        Board {
            heap: &self.heap,
            num_devices: self.devices.len(),
        }
    }

    pub fn num_devices(&self) -> usize {
        self.devices.len()
    }

    /// The process of the device at a position among all.
    pub fn process_of(&self, device: usize) -> Result<usize> {
        let process = self.devices.get(device).map(|&(_, process)| process);
        process.ok_or_else(|| Error::Invalid(format!("the job has no device {device}")))
    }

    /// The devices of this process.
    pub fn local_devices(&self) -> impl Iterator<Item = Device<'_>> {
        self.local.iter().map(|(&idx, (ledger, gate))| Device {
            world: self,
            idx,
            ledger,
            gate,
        })
    }

    /// The device of this process that has JAX's `id`.
    pub fn device(&self, id: i32) -> Result<Device<'_>> {
        let mut devices = self.local_devices();
        let found = devices.find(|device| self.devices[device.idx].0 == id);
        found.ok_or_else(|| Error::Invalid(format!("this process has no CPU device {id}")))
    }

    /// False once every process is known to be on this host.
    pub fn may_span_hosts(&self) -> bool {
        let mapped = self.heap.connected().filter_map(|(_, peer)| peer.mapped());
        mapped.count() < self.heap.num_peers()
    }

    /// Waits until this process's writes have arrived. After a failure nobody waits for them, and
    /// a late one could land in room that a later launch has taken.
    pub fn quiet(&self) {
        for (_, window) in self.heap.connected() {
            // A peer that is needed and cannot be reached is named by the next gate.
            let _ = window.quiet();
        }
    }

    /// The processes of this host that are connected.
    pub fn pids(&self) -> Vec<u32> {
        let mapped = self.heap.connected().filter_map(|(_, peer)| peer.mapped());
        mapped.map(|segment| segment.owner().pid()).collect()
    }
}
