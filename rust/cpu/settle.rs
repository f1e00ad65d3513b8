//! Picks a safe moment to hand XLA an error.
//!
//! A device that gets an error skips the rest of its program. If another device is already in an
//! independent `psum` that the first now skips, it waits there until XLA aborts the process. All
//! devices run the same program, so once none of them has anything left to run, each has done
//! every collective that does not depend on the failed call, and none can be stranded.

use std::fs;
use std::thread::sleep;
use std::time::Duration;

use parking_lot::Mutex;

use crate::peers::Deadline;

/// For this long every thread may be running a program. Then Python's own threads no longer
/// count, since they may never rest.
const BRIEFLY: Duration = Duration::from_secs(3);
const PAUSE: Duration = Duration::from_millis(2);
/// Work that passes from thread to thread can slip between the reads of one look.
const NUM_QUIET_LOOKS: usize = 3;

/// The name that a thread has while it waits here, so that such threads ignore each other.
const WAITER: &std::ffi::CStr = c"moeway-settle";

/// What the interpreter knows of this process's threads.
#[derive(Default)]
pub struct PythonThreads {
    /// The ids of those that Python started.
    pub ids: Vec<u32>,
    /// Whether a program is in a host callback, where it may sleep and yet not be idle.
    pub in_callback: bool,
}

type Census = Box<dyn Fn() -> PythonThreads + Send>;
static CENSUS: Mutex<Option<Census>> = Mutex::new(None);

/// Says how to ask the interpreter.
pub fn set_census(census: impl Fn() -> PythonThreads + Send + 'static) {
    *CENSUS.lock() = Some(Box::new(census));
}

/// Returns once the given processes are running no program, or at the timeout.
pub fn wait_until_idle(pids: &[u32]) {
    wait_until_idle_or(
        pids,
        Deadline::after(crate::settings::timeout().max(BRIEFLY)),
    );
}

/// The same, until `deadline`.
pub fn wait_until_idle_or(pids: &[u32], deadline: Deadline) {
    let mut name = [0_u8; 16];
    // SAFETY: the first call writes at most 16 bytes, and the second reads a C string.
    unsafe {
        libc::prctl(libc::PR_GET_NAME, name.as_mut_ptr());
        libc::prctl(libc::PR_SET_NAME, WAITER.as_ptr());
    }
    let mut num_quiet = 0;
    while num_quiet < NUM_QUIET_LOOKS && deadline.check(String::new).is_ok() {
        sleep(if num_quiet > 0 {
            PAUSE
        } else {
            deadline.pause().max(PAUSE)
        });
        let mut python = CENSUS.lock().as_ref().map(|ask| ask()).unwrap_or_default();
        if deadline.elapsed() < BRIEFLY {
            python.ids.clear();
        }
        let busy = python.in_callback || pids.iter().any(|&pid| is_busy(pid, &python.ids));
        num_quiet = if busy { 0 } else { num_quiet + 1 };
    }
    // SAFETY: `name` holds the C string that the kernel wrote.
    unsafe { libc::prctl(libc::PR_SET_NAME, name.as_ptr()) };
}

fn is_busy(pid: u32, ignored: &[u32]) -> bool {
    let threads = fs::read_dir(format!("/proc/{pid}/task"));
    threads.into_iter().flatten().flatten().any(|thread| {
        // The line reads "tid (name) state ...".
        let stat = fs::read_to_string(thread.path().join("stat")).unwrap_or_default();
        let id = stat.split(' ').next().and_then(|id| id.parse().ok());
        stat.rsplit_once(") ").is_some_and(|(name, state)| {
            state.starts_with(['R', 'D'])
                && !name.as_bytes().ends_with(WAITER.to_bytes())
                && !id.is_some_and(|id| ignored.contains(&id))
        })
    })
}
