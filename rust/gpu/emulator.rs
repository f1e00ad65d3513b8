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

use super::handlers::{FINISH, IDENTIFY, Request, finish, identify};
use super::heap::SPARE_OFFSET;
use super::world::{self, Local};
use crate::core::error::catch_panic;
use crate::core::tensor::{cast, cast_mut};
use crate::cpu::settle;
use crate::ffi::{Call, Deferred, Launch, Memory, Target};
use crate::gpu::driver::OwnedStream;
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
    let finish = target!("moeway_emulated_finish", Memory::Host, FINISH, |call| {
        let runner = Runner::of(&call)?;
        call.run_later(move |call| {
            let stream = runner.stream.get();
            runner.settled(finish(&runner.local, stream, call.buffers()).and(stream.synchronize()))
        })
    });
    [
        &verb_targets!("moeway_emulated_", Memory::Host, |verb, call| {
            execute(Request::gathered(verb, &call)?, call)
        })[..],
        &verb_targets!("moeway_emulated_listed_", Memory::Host, |verb, call| {
            execute(Request::listed(verb, &call)?, call)
        }),
        &[number, ticket, finish],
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
fn execute(request: Request, mut call: Call<'_>) -> Result<()> {
    let (runner, launch) = (Runner::of(&call)?, call.launch()?);
    let operands = call.tensors()?.0;
    let [_, table, .., tickets] = &operands[..] else {
        return Err(Error::Invalid("the call lacks its tickets".into()));
    };
    let members = match request.pes() {
        Some(pes) => Vec::from_iter(pes.iter().map(|&pe| usize::from(pe))),
        None => Vec::from_iter(cast::<i32>(table.bytes)?.iter().map(|&pe| pe as usize)),
    };
    let tickets: &[i32] = cast(tickets.bytes)?;
    ensure!(
        !members.is_empty() && members.len() == tickets.len(),
        "the tickets do not fit"
    );
    let job = Job {
        request,
        launch,
        key: (members[0] as u64).wrapping_add(1) << 32 | u64::from(tickets[0] as u32),
        members,
        call: call.defer()?,
    };
    let mut jobs = runner.jobs.lock();
    jobs.waiting.push(job);
    if !std::mem::replace(&mut jobs.is_served, true) {
        drop(jobs);
        threads::spawn(move || runner.serve());
    }
    Ok(())
}

/// A call that waits for its turn.
struct Job {
    call: Deferred,
    request: Request,
    launch: Launch,
    /// The PE number of each device of the mesh.
    members: Vec<usize>,
    /// Identifies the call on all those devices. It is made of the first device's number and
    /// ticket, and is never zero.
    key: u64,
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
        while let Some(Job {
            call,
            request,
            launch,
            ..
        }) = self.next_job()
        {
            let (operands, results) = (call.buffers().operands(), call.buffers().results());
            let (stream, operands) = (self.stream.get(), &operands[..operands.len() - 1]);
            let queued = catch_panic(|| {
                // The ROCm platform does this in a stage that the CPU's does not have.
                if let Some(pes) = request.pes().filter(|_| self.local.begins(launch)) {
                    self.local.attend(stream, request.verb(), pes)?;
                }
                // SAFETY: the emulator's device memory is the host's, and the buffers outlive the
                // wait, which for a call that is only begun is that of its `finish`.
                unsafe { request.serve(&self.local, stream, operands, results) }
            });
            match queued.and(stream.synchronize()) {
                Ok(()) => call.complete(Ok(())),
                failure => {
                    let runner = self.clone();
                    threads::spawn(move || call.complete_here(runner.settled(failure)));
                }
            }
        }
    }

    /// Holds an error back until no device has anything else left to run.
    fn settled(&self, outcome: Result<()>) -> Result<()> {
        let mut pids = self.local.pe.process_ids().to_vec();
        pids.dedup();
        outcome.inspect_err(|_| settle::wait_for(&pids, settle::deadline()))
    }

    /// Waits until it is some job's turn, and takes that job. Returns `None` if no job is queued.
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
            let is_due = |job: &Job| {
                job.key == called
                    || (called == 0 && job.members[0] == own)
                    || overdue
                    || self.slot(job.members[0]).is_none()
                    || self.local.pe.is_cut_off(job.members[0])
            };
            if let Some(idx) = jobs.waiting.iter().position(is_due) {
                let job = jobs.waiting.remove(idx);
                drop(jobs);
                if job.members[0] == own {
                    self.announce(&job);
                } else if job.key == called {
                    slot.store(0, SeqCst);
                }
                return Some(job);
            }
            drop(jobs);
            nap(start);
        }
    }

    /// Tells the other members that `job` is next, after waiting for each to start the previous
    /// one.
    fn announce(&self, job: &Job) {
        let start = Instant::now();
        for &pe in &job.members[1..] {
            let Some(slot) = self.slot(pe) else { continue };
            while slot.compare_exchange(0, job.key, SeqCst, SeqCst).is_err()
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
