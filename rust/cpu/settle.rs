//! Picks a safe moment to hand XLA an error.
//!
//! A device that gets an error skips the rest of its program. If another device is already in an
//! independent `psum` that the first now skips, it waits there until XLA aborts the process. All
//! devices run the same program, so once none of them has anything left to run, each has done
//! every collective that does not depend on the failed call, and none can be stranded.
//!
//! XLA does not say what a device has left to run, so this module reads the state of the threads
//! from `/proc`. One such reading is called a *look*.

use std::fs;
use std::sync::OnceLock;
use std::thread::sleep;
use std::time::Duration;

use super::exchange;
use crate::peers::{Deadline, Meeting, Record};
use crate::settings;

/// For this long, any thread that runs may be running the program. After that only XLA's threads
/// and moeway's count, since the others may never rest.
const BRIEFLY: Duration = Duration::from_millis(1500);
const PAUSE: Duration = Duration::from_millis(2);
/// How many looks in a row must find nothing running. One is not enough, because work that passes
/// from thread to thread can slip between its reads.
const NUM_QUIET_LOOKS: usize = 3;

/// The name that a thread has while it looks, so that such threads ignore each other.
const LOOKER: &std::ffi::CStr = c"moeway-settle";

/// What the interpreter knows of the programs of this process.
pub trait Census: Send + Sync {
    /// The ids of the threads that Python has started.
    fn python_threads(&self) -> Vec<u32>;

    /// Whether a program is in a host callback, where it may sleep and yet not be idle.
    fn is_in_callback(&self) -> bool;

    /// Whether launches are pending on more than one set of devices. XLA's threads may then be
    /// busy with another program than the one that has failed.
    fn has_other_launches(&self) -> bool;
}

/// The interpreter sets this as it imports moeway.
pub static CENSUS: OnceLock<Box<dyn Census>> = OnceLock::new();

/// What a look finds. Of the findings of several processes, the highest counts.
#[derive(Clone, Copy, PartialEq)]
enum Finding {
    Idle,
    Busy,
    OutOfTime,
}

/// Returns once this process is running no program, or at the timeout.
pub fn wait_until_idle() {
    wait_for(&[std::process::id()], deadline());
}

/// Returns once none of the given processes is running a program, or at `deadline`.
pub fn wait_for(pids: &[u32], deadline: Deadline) {
    wait(pids, deadline, |finding| finding);
}

/// The timeout, but long enough to get past the time in which any thread counts.
pub fn deadline() -> Deadline {
    Deadline::after(settings::timeout().max(2 * BRIEFLY))
}

/// For a call that has failed in all its processes, waits until all of them are idle. It then
/// closes the launch, which tells the others that this process will join no more of its calls. The
/// processes compare their findings after each look, so all stop after the same one.
pub fn wait_and_close(failed: &Meeting) {
    let mut round = failed.clone();
    round.id = failed.id.of_launch();
    let rank = failed.team.rank_of(failed.team.heap().own_idx());
    wait(&[std::process::id()], deadline(), |finding| {
        round.id.iteration += 1;
        let (rank, words) = (rank.clone(), vec![finding as usize]);
        let record = Record {
            rank,
            terms: Ok(String::new()),
            words,
        };
        let records = round.join(&record).and_then(|()| round.conclude());
        match records.map(|all| all.into_iter().flat_map(|record| record.words).max()) {
            Ok(Some(0)) => Finding::Idle,
            Ok(Some(1)) => Finding::Busy,
            _ => Finding::OutOfTime,
        }
    });
    // If this fails the process has given up, and its next call says so.
    let _ = failed.close();
}

/// Whether this process has nothing to run now: in any thread, or in those that run programs.
pub fn is_idle(any_thread: bool) -> bool {
    let is_quiet = |_| {
        sleep(PAUSE);
        !is_running(&[std::process::id()], any_thread) && !is_in_callback()
    };
    as_looker(|| (0..NUM_QUIET_LOOKS).all(is_quiet))
}

/// Looks until [`NUM_QUIET_LOOKS`] in a row find nothing running. `share` turns this process's
/// finding into that of all processes.
fn wait(pids: &[u32], deadline: Deadline, mut share: impl FnMut(Finding) -> Finding) {
    let look = || {
        let is_early = deadline.elapsed() < BRIEFLY;
        let is_excused = || !is_early && CENSUS.get().is_some_and(|it| it.has_other_launches());
        let is_working = || exchange::is_under_way() || is_running(pids, is_early);
        match deadline.check(String::new) {
            Err(_) => Finding::OutOfTime,
            Ok(()) if is_in_callback() => Finding::Busy,
            Ok(()) if is_working() && !is_excused() => Finding::Busy,
            Ok(()) => Finding::Idle,
        }
    };
    as_looker(|| {
        let mut num_quiet = 0;
        while num_quiet < NUM_QUIET_LOOKS {
            let while_busy = deadline.pause().max(PAUSE);
            sleep(if num_quiet > 0 { PAUSE } else { while_busy });
            num_quiet = match share(look()) {
                Finding::Idle => num_quiet + 1,
                Finding::Busy => 0,
                Finding::OutOfTime => return,
            };
        }
    });
}

/// Runs `work` with this thread renamed to [`LOOKER`].
fn as_looker<T>(work: impl FnOnce() -> T) -> T {
    let mut name = [0_u8; 16];
    // SAFETY: the first call writes at most 16 bytes, and the second reads a C string.
    unsafe {
        libc::prctl(libc::PR_GET_NAME, name.as_mut_ptr());
        libc::prctl(libc::PR_SET_NAME, LOOKER.as_ptr());
    }
    let outcome = work();
    // SAFETY: `name` holds the C string that the kernel wrote.
    unsafe { libc::prctl(libc::PR_SET_NAME, name.as_ptr()) };
    outcome
}

fn is_in_callback() -> bool {
    CENSUS.get().is_some_and(|census| census.is_in_callback())
}

/// Whether a thread of one of the processes is running: any thread, or one that runs programs.
fn is_running(pids: &[u32], any_thread: bool) -> bool {
    let tasks = pids
        .iter()
        .flat_map(|pid| fs::read_dir(format!("/proc/{pid}/task")));
    let stats = tasks
        .flatten()
        .flatten()
        .flat_map(|task| fs::read_to_string(task.path().join("stat")));
    let threads = Vec::from_iter(stats.filter_map(|line| Thread::read(&line)));
    let runs_programs = |thread: &Thread| {
        // JAX 0.9.1 leaves the threads of one of XLA's two pools without a name. But it starts both
        // pools together, so those threads are known by their time of birth.
        let is_twin = |other: &Thread| {
            other.name.contains("XLAEigen") && other.born.abs_diff(thread.born) < 10
        };
        let is_pythons = || {
            CENSUS
                .get()
                .is_some_and(|it| it.python_threads().contains(&thread.id))
        };
        ["XLA", "moeway-call", "moeway-work"]
            .iter()
            .any(|name| thread.name.contains(name))
            || threads.iter().any(is_twin) && !is_pythons()
    };
    let mut running = threads
        .iter()
        .filter(|it| it.is_running && it.name.as_bytes() != LOOKER.to_bytes());
    running.any(|thread| any_thread || runs_programs(thread))
}

struct Thread {
    id: u32,
    name: String,
    is_running: bool,
    /// When it started, in hundredths of a second.
    born: u64,
}

impl Thread {
    /// The line reads "id (name) state ...", and only the name can hold a parenthesis.
    fn read(line: &str) -> Option<Self> {
        let (id, rest) = line.split_once(" (")?;
        let (name, fields) = rest.rsplit_once(") ")?;
        Some(Self {
            id: id.parse().ok()?,
            name: name.into(),
            is_running: fields.starts_with(['R', 'D']),
            born: fields.split(' ').nth(19)?.parse().ok()?,
        })
    }
}
