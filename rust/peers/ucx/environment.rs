//! The variables that UCX sees while it starts.
//!
//! `setenv` could free the environment under another thread's `getenv`, and variables that stay
//! would reach child processes and other users of UCX. So a longer copy stands in for a while.

use std::ffi::{CStr, c_char};
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering::SeqCst};

use parking_lot::Mutex;

/// What UCX reads as it starts. Its calls for these differ between releases; its variables do not.
const ENVIRONMENT: [&CStr; 10] = [
    // It would otherwise take the process's signals, and patch `mmap`.
    c"UCX_ERROR_SIGNALS=",
    c"UCX_DEBUG_SIGNO=0",
    c"UCX_MEM_EVENTS=n",
    // Connecting to a host that is out of reach must not block the worker's thread.
    c"UCX_TCP_CONN_NB=y",
    // A silent peer may come back, so only moeway's own deadline gives up on it.
    c"UCX_TCP_KEEPIDLE=inf",
    c"UCX_KEEPALIVE_INTERVAL=inf",
    // An eager message then takes one system call on each side.
    c"UCX_TCP_TX_SEG_SIZE=260K",
    c"UCX_TCP_RX_SEG_SIZE=260K",
    // Newer releases pass over a bridge, even a named one. Older ones do not know this variable.
    c"UCX_TCP_BRIDGE_ENABLE=y",
    c"UCX_WARN_UNUSED_ENV_VARS=n",
];

unsafe extern "C" {
    static mut environ: *mut *const c_char;
}

/// Runs `work` with [`ENVIRONMENT`] added to the process's. The user's own values come first.
pub(super) fn with_environment<T>(work: impl FnOnce() -> T) -> T {
    static ALONE: Mutex<()> = Mutex::new(());
    let _alone = ALONE.lock();
    // SAFETY: it is an aligned pointer, which the C library reads and writes whole.
    let current = unsafe { AtomicPtr::from_ptr(&raw mut environ) };
    let original = current.load(SeqCst);
    // SAFETY: it is the environment.
    let mut entries = unsafe { entries_of(original) };
    let is_unset = |entry: &&CStr| {
        let name = entry.to_str().ok().and_then(|entry| entry.split_once('='));
        name.is_some_and(|(name, _)| std::env::var_os(name).is_none())
    };
    entries.extend(ENVIRONMENT.into_iter().filter(is_unset).map(CStr::as_ptr));
    // It is never freed, since another thread may be reading it at any time from now on.
    let stand_in = [&entries[..], &[ptr::null()]].concat().leak().as_mut_ptr();
    current.store(stand_in, SeqCst);
    let outcome = work();
    // If another thread has set a variable in the meantime, what it has made must stay.
    // SAFETY: it has the form of the environment.
    if unsafe { entries_of(stand_in) } == entries {
        let _ = current.compare_exchange(stand_in, original, SeqCst, SeqCst);
    }
    outcome
}

/// # Safety
///
/// `list` is null, or an array that ends with a null.
unsafe fn entries_of(list: *mut *const c_char) -> Vec<*const c_char> {
    if list.is_null() {
        return Vec::new();
    }
    // SAFETY: nothing past the null is read.
    let entries = (0..).map(|idx| unsafe { list.add(idx).read() });
    entries.take_while(|entry| !entry.is_null()).collect()
}
