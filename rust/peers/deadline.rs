//! What ends a wait early: its deadline, Ctrl-C, or the exit of the process.

use std::ffi::c_int;
use std::sync::Once;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};
use std::{mem, ptr};

use crate::{Error, Result, settings};

static NUM_INTERRUPTS: AtomicUsize = AtomicUsize::new(0);
static EXITING: AtomicBool = AtomicBool::new(false);
/// The handler that SIGINT had before ours.
static NEXT_HANDLER: AtomicUsize = AtomicUsize::new(0);

/// The bounds of one wait.
#[derive(Clone, Copy)]
pub struct Deadline {
    start: Instant,
    timeout: Duration,
    num_interrupts: usize,
}

impl Deadline {
    /// Starts a wait of at most the configured timeout.
    pub fn start() -> Self {
        Self::after(settings::timeout())
    }

    /// Starts a wait of at most `timeout`.
    pub fn after(timeout: Duration) -> Self {
        Self {
            start: Instant::now(),
            timeout,
            num_interrupts: NUM_INTERRUPTS.load(SeqCst),
        }
    }

    /// How long the wait has been.
    pub fn elapsed(&self) -> Duration {
        self.start.elapsed()
    }

    /// How long to sleep before looking again: longer as the wait goes on.
    pub fn pause(&self) -> Duration {
        (self.elapsed() / 8).clamp(Duration::from_micros(200), Duration::from_millis(50))
    }

    /// Fails if the wait for `awaited()` must end.
    pub fn check(&self, awaited: impl FnOnce() -> String) -> Result<()> {
        let cause = if NUM_INTERRUPTS.load(SeqCst) != self.num_interrupts {
            "Ctrl-C"
        } else if EXITING.load(SeqCst) {
            "the exit of the process"
        } else if self.elapsed() > self.timeout {
            let (awaited, timeout) = (awaited(), self.timeout);
            return Err(Error::Timeout { awaited, timeout });
        } else {
            return Ok(());
        };
        let awaited = awaited();
        Err(Error::Interrupted { cause, awaited })
    }
}

/// Ends every wait, now and from now on.
pub fn end_waits_for_exit() {
    EXITING.store(true, SeqCst);
}

/// Makes SIGINT end the waits in progress, and then do what it did before.
///
/// Python acts on a signal only between bytecodes, so it cannot end a wait by itself. Nothing is
/// installed unless the signal has a plain handler, as Python's is.
pub fn end_waits_on_ctrl_c() {
    extern "C" fn on_interrupt(signal: c_int) {
        NUM_INTERRUPTS.fetch_add(1, SeqCst);
        // SAFETY: it is the address of a handler of this type, stored before ours was installed.
        let next: extern "C" fn(c_int) = unsafe { mem::transmute(NEXT_HANDLER.load(SeqCst)) };
        next(signal);
    }
    static INSTALLED: Once = Once::new();
    // SAFETY: all zeros is a valid `sigaction`, and our handler only touches atomics before it
    // calls the one that the signal already had.
    INSTALLED.call_once(|| unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        if libc::sigaction(libc::SIGINT, ptr::null(), &mut action) == 0
            && ![libc::SIG_DFL, libc::SIG_IGN].contains(&action.sa_sigaction)
            && action.sa_flags & libc::SA_SIGINFO == 0
        {
            NEXT_HANDLER.store(action.sa_sigaction, SeqCst);
            action.sa_sigaction = on_interrupt as *const () as usize;
            libc::sigaction(libc::SIGINT, &action, ptr::null_mut());
        }
    });
}
