//! Compares what every kernel gives on a GPU with the CPU's bits.
//!
//! Users build the kernels with compilers that no test has seen, and a compiler's fault is silent.
//! So the first connection runs a short check, and `doctor` a long one. It is a collective: the
//! PEs make the calls in pairs, so that rows cross the links too.

mod shmem;
mod trial;
mod verbs;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::thread;

use parking_lot::Mutex;

use self::trial::Bench;
use super::join::Step;
use super::{GpuPe, Seat};
use crate::core::error::catch_panic;
use crate::peers::Directory;
use crate::{Error, Result};

/// The GPUs that have passed, by HIP's number, each with whether it had peers. Without one, no
/// row passes through a staging area unchanged.
static PASSED: Mutex<BTreeSet<(usize, bool)>> = Mutex::new(BTreeSet::new());

/// How many widths of rows are tried.
#[derive(Clone, Copy)]
pub enum Depth {
    /// Two for each kernel and dtype, which end within a lane's share.
    Short,
    /// Every width up to three lanes' shares, and some on both sides of each longer unit of work.
    Long,
}

impl Depth {
    /// The widths for the kind of call that has this number.
    fn widths(self, kind_idx: usize) -> Vec<usize> {
        match self {
            Self::Short => vec![1 + kind_idx % 7, 1025 + (kind_idx + 3) % 7],
            Self::Long => {
                let odd = 1 + kind_idx % 7;
                let edges = [32, 128, 512, 1024, 2048].map(|unit| [unit - odd, unit, unit + odd]);
                (1..=24).chain(edges.into_iter().flatten()).collect()
            }
        }
    }
}

/// Runs the short check on `pes`, unless every GPU of their world has passed it. The processes of
/// the others make this call too, and after a failure all get the same [`Error::Reported`].
pub fn on_first_connection(directory: &dyn Directory, pes: &[Arc<GpuPe>]) -> Result<()> {
    let Some(num_pes) = pes.first().map(|pe| pe.num_pes()) else {
        return Ok(());
    };
    let seats = Vec::from_iter(pes.iter().map(|pe| Seat {
        pe_idx: pe.pe_idx(),
        ordinal: pe.device().ordinal(),
    }));
    let (step, key) = (Step(directory, &seats, num_pes), |seat: Seat| {
        (seat.ordinal, num_pes > 1)
    });
    let (_, have_passed) = step.take("passed", |seat| {
        Ok(((), vec![PASSED.lock().contains(&key(seat)).into()]))
    })?;
    if have_passed.iter().all(|passed| passed == &[1]) {
        return Ok(());
    }
    let mut benches = pes.iter().map(|pe| Bench::new(pe));
    let (benches, _) = step.take("bench", |_| {
        benches.next().transpose().map(|bench| (bench, Vec::new()))
    })?;
    let benches = Vec::from_iter(benches.into_iter().flatten());
    let mut outcomes = run_on(&benches, Depth::Short).into_iter();
    step.take("checked", |_| {
        outcomes.next().transpose().map(|_| ((), Vec::new()))
    })?;
    PASSED.lock().extend(seats.iter().copied().map(key));
    Ok(())
}

/// Checks each of `pes`, which have no call in flight, and gives the number of calls that it has
/// compared. The processes of the world's other PEs make this call too.
pub fn run(pes: &[Arc<GpuPe>], depth: Depth) -> Result<Vec<usize>> {
    let benches = pes.iter().map(|pe| Bench::new(pe));
    let benches = benches.collect::<Result<Vec<_>>>()?;
    run_on(&benches, depth).into_iter().collect()
}

/// The benches come from the caller, since allocating may wait for a kernel that waits for it.
fn run_on(benches: &[Bench<'_>], depth: Depth) -> Vec<Result<usize>> {
    let check = |bench: &Bench<'_>| {
        verbs::check(bench, depth)?;
        shmem::check(bench, depth)?;
        bench.verdict()
    };
    thread::scope(|scope| {
        let threads = Vec::from_iter(benches.iter().map(|bench| {
            thread::Builder::new().spawn_scoped(scope, move || catch_panic(|| check(bench)))
        }));
        let outcomes = threads.into_iter().map(|thread| {
            let thread = thread.map_err(|error| Error::system("starting a thread", error))?;
            (thread.join()).unwrap_or_else(|_| Err(Error::Internal("a check panicked".into())))
        });
        outcomes.collect()
    })
}
