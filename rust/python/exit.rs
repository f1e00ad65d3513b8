//! Lets the process exit cleanly while calls are in flight.
//!
//! moeway's threads run the rest of XLA's programs, so they must be done before XLA is torn down.

use std::ffi::{c_int, c_void};
use std::io::Write;
use std::thread::sleep;
use std::time::Duration;

use crate::Error;
use crate::cpu::settle;
use crate::ffi::{next_site, num_deferred};
use crate::peers::{Deadline, deadline};

/// How long the calls in flight may go on, since peers may need them. Those that are left then have
/// as long again to fail.
const GRACE: Duration = Duration::from_secs(3);

unsafe extern "C" {
    /// glibc's `atexit` for a function that is told the exit status.
    fn on_exit(function: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
}

/// Lets the calls in flight finish, and fails those that take too long. A GPU's fault that no call
/// has raised is printed, and makes the process fail.
pub fn wind_down() {
    // Each compiled custom call gets a site number, counting from 1. If none has been given out, no
    // program has a call to make.
    if next_site() > 1 {
        drain();
    }
    report(crate::gpu::wind_down());
    deadline::end_waits_for_exit();
    if num_deferred() > 0 {
        drain();
    }
}

fn report(mut faults: Vec<Error>) {
    faults.dedup();
    for fault in &faults {
        let _ = writeln!(
            std::io::stderr(),
            "moeway: a call on a GPU failed, and no later call raised its error: {fault}"
        );
    }
    if !faults.is_empty() {
        // SAFETY: the function ignores its argument, and Python never unloads this library.
        unsafe { on_exit(fail_unless_failing, std::ptr::null_mut()) };
    }
}

/// Turns an exit status of 0 into 1, which Python's `atexit` hooks cannot do. This runs after all
/// of those, and after Python's files are flushed, so it cuts short nothing that the program wanted
/// to save.
extern "C" fn fail_unless_failing(status: c_int, _: *mut c_void) {
    if status == 0 {
        // SAFETY: null stands for every stream of C's, and `_exit` takes no pointer.
        unsafe {
            libc::fflush(std::ptr::null_mut());
            libc::_exit(1)
        }
    }
}

/// Waits until no call is in flight, for at most [`GRACE`].
fn drain() {
    let deadline = Deadline::after(GRACE);
    while deadline.elapsed() < GRACE {
        // A program that was launched may not have reached its first call yet.
        settle::wait_for(&[std::process::id()], deadline);
        if num_deferred() == 0 {
            return;
        }
        sleep(Duration::from_millis(10));
    }
}
