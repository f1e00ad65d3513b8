//! Runs the GPU handlers under XLA's CPU platform, with the emulator in place of HIP.
//!
//! A GPU runs the calls of a program in one order, the same on every device. XLA's CPU runtime
//! starts independent calls in any order, so this module restores one. Each call first draws a
//! ticket, and the program gathers the tickets, which shows that every device has its operands.
//! The first device of the mesh then runs its calls as they come, and tells each of the others
//! which ticket is next through the spare page of that one's heap.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicI32, AtomicU64, Ordering::SeqCst};
use std::thread::sleep;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::handlers::{IDENTIFY, Request, identify};
use super::heap::SPARE_OFFSET;
use super::world::{self, Local};
use crate::core::error::catch_panic;
use crate::core::tensor::{cast, cast_mut};
use crate::core::verb::Verb;
use crate::cpu::settle;
use crate::ffi::{Buffers, Call, Deferred, Memory, Target};
use crate::gpu::driver::{OwnedStream, Stream};
use crate::{Error, Result, ensure, settings, target, threads, verb_targets};

/// The targets for the CPU platform.
pub fn targets() -> Vec<Target> {
    let number = target!("moeway_emulated_pe", Memory::Host, IDENTIFY, |call| {
        let runner = Runner::of(&call)?;
        let stream = runner.side_stream.get();
        // SAFETY: the emulator's device memory is the host's, and the result outlives the wait.
        unsafe { identify(&runner.local.pe, stream, call.buffers().results()) }?;
        stream.synchronize()
    });
    let ticket = target!(
        "moeway_emulated_ticket",
        Memory::Host,
        IDENTIFY,
        draw_ticket
    );
    [
        &verb_targets!("moeway_emulated_", Memory::Host, execute)[..],
        &[number, ticket],
    ]
    .concat()
}

fn draw_ticket(mut call: Call<'_>) -> Result<()> {
    static NEXT: AtomicI32 = AtomicI32::new(0);
    for result in call.tensors()?.1 {
        cast_mut(result.bytes)?.fill(NEXT.fetch_add(1, SeqCst));
    }
    Ok(())
}

/// A verb's operands are those of the ROCm platform, and then the gathered tickets.
fn execute(verb: Verb, mut call: Call<'_>) -> Result<()> {
    let request = Request::read(verb, &call)?;
    let turn = match &call.tensors()?.0[..] {
        [_, members, .., tickets] => Turn::new(cast(members.bytes)?, cast(tickets.bytes)?)?,
        _ => return Err(Error::Invalid("the call lacks its tickets".into())),
    };
    submit(call, Some(turn), move |local, stream, buffers| {
        let operands = &buffers.operands()[..buffers.operands().len() - 1];
        // SAFETY: as `submit` promises.
        unsafe { request.serve(local, stream, operands, buffers.results()) }
    })
}

/// Runs `work` as a handler of the ROCm platform would run, on the GPU that stands for the call's
/// device. The buffers stay valid until the stream has drained. Calls with no `turn` run in the
/// order in which they come.
pub fn submit(
    call: Call<'_>,
    turn: Option<Turn>,
    work: impl FnOnce(&Local, Stream<'_>, &Buffers) -> Result<()> + Send + 'static,
) -> Result<()> {
    let gpu = Runner::of(&call)?;
    let job = Job {
        call: call.defer()?,
        turn,
        work: Box::new(work),
    };
    let mut jobs = gpu.jobs.lock();
    jobs.waiting.push(job);
    if !std::mem::replace(&mut jobs.is_served, true) {
        drop(jobs);
        threads::spawn(move || gpu.serve());
    }
    Ok(())
}

/// What the devices of a mesh know one call by.
#[derive(Clone)]
pub struct Turn {
    members: Vec<usize>,
    /// The first member's number and ticket, never zero.
    key: u64,
}

impl Turn {
    /// Takes the PE numbers and the tickets that were gathered over the mesh.
    pub fn new(members: &[i32], tickets: &[i32]) -> Result<Self> {
        ensure!(
            !members.is_empty() && members.len() == tickets.len(),
            "the tickets do not fit"
        );
        Ok(Self {
            members: members.iter().map(|&pe| pe as usize).collect(),
            key: (members[0] as u64 + 1) << 32 | u64::from(tickets[0] as u32),
        })
    }
}

type Work = Box<dyn FnOnce(&Local, Stream<'_>, &Buffers) -> Result<()> + Send>;

struct Job {
    call: Deferred,
    turn: Option<Turn>,
    work: Work,
}

#[derive(Default)]
struct Jobs {
    waiting: Vec<Job>,
    /// Whether a thread is working through them.
    is_served: bool,
}

/// What XLA's ROCm platform would hold for one device.
struct Runner {
    local: Arc<Local>,
    stream: OwnedStream,
    /// For work that has no place in the order.
    side_stream: OwnedStream,
    jobs: Mutex<Jobs>,
}

impl Runner {
    fn of(call: &Call<'_>) -> Result<Arc<Self>> {
        static GPUS: Mutex<BTreeMap<i32, Arc<Runner>>> = Mutex::new(BTreeMap::new());
        let id = call.device_ordinal()?;
        let (local, mut gpus) = (world::of_device(id)?, GPUS.lock());
        if let Some(gpu) = gpus.get(&id).filter(|gpu| Arc::ptr_eq(&gpu.local, &local)) {
            return Ok(gpu.clone());
        }
        let device = local.pe.device();
        ensure!(
            device.library().is_emulator,
            "MOEWAY_HIP_LIBRARY is not the emulator"
        );
        let gpu = Arc::new(Self {
            stream: OwnedStream::new(device)?,
            side_stream: OwnedStream::new(device)?,
            jobs: Mutex::default(),
            local,
        });
        gpus.insert(id, gpu.clone());
        Ok(gpu)
    }

    fn serve(self: Arc<Self>) {
        while let Some(Job { call, work, .. }) = self.next_job() {
            let queued = catch_panic(|| work(&self.local, self.stream.get(), call.buffers()));
            let drained = self.stream.get().synchronize();
            match queued.and(drained) {
                Ok(()) => call.complete(Ok(())),
                Err(error) => {
                    let mut pids = self.local.pe.process_ids().to_vec();
                    pids.dedup();
                    threads::spawn(move || {
                        settle::wait_until_idle(&pids);
                        call.complete_here(Err(error));
                    });
                }
            }
        }
    }

    /// Waits for the turn of a job, unless there are none.
    fn next_job(&self) -> Option<Job> {
        let (start, own) = (Instant::now(), self.local.pe.pe_idx());
        let slot = self.slot(own)?;
        loop {
            let mut jobs = self.jobs.lock();
            if jobs.waiting.is_empty() {
                jobs.is_served = false;
                return None;
            }
            let (called, overdue) = (slot.load(SeqCst), start.elapsed() > settings::timeout());
            // A call whose first member is gone, or is no PE, runs anyway. Its kernels report that.
            let is_due = |turn: &Turn| {
                turn.key == called
                    || (called == 0 && turn.members[0] == own)
                    || overdue
                    || self.slot(turn.members[0]).is_none()
                    || self.local.pe.is_cut_off(turn.members[0])
            };
            let due = jobs
                .waiting
                .iter()
                .position(|job| job.turn.as_ref().is_none_or(is_due));
            if let Some(idx) = due {
                let job = jobs.waiting.remove(idx);
                drop(jobs);
                match &job.turn {
                    Some(turn) if turn.members[0] == own => self.announce(turn),
                    Some(turn) if turn.key == called => slot.store(0, SeqCst),
                    _ => {}
                }
                return Some(job);
            }
            drop(jobs);
            nap(start);
        }
    }

    /// Tells the other members that `turn` is next, once each has taken up the one before.
    fn announce(&self, turn: &Turn) {
        let start = Instant::now();
        for &pe in &turn.members[1..] {
            let Some(slot) = self.slot(pe) else { continue };
            while slot.compare_exchange(0, turn.key, SeqCst, SeqCst).is_err()
                && start.elapsed() < settings::timeout()
                && !self.local.pe.is_cut_off(pe)
            {
                nap(start);
            }
        }
    }

    /// Holds the key of the call that `pe` is to run next, or zero.
    fn slot(&self, pe: usize) -> Option<&AtomicU64> {
        let address = self.local.pe.heap_address(pe)? + SPARE_OFFSET as u64;
        // SAFETY: the emulator's memory is the host's, `self.local` keeps it mapped, and only these
        // atomics touch the spare page.
        Some(unsafe { AtomicU64::from_ptr(address as *mut u64) })
    }
}

fn nap(start: Instant) {
    sleep((start.elapsed() / 8).clamp(Duration::from_micros(20), Duration::from_millis(1)));
}
