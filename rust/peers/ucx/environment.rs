//! The variables that UCX sees while it starts.
//!
//! `setenv` could free the environment under another thread's `getenv`, and variables that stay
//! would reach child processes and other users of UCX. So a longer copy stands in for a while.
//! Nobody may call `setenv` meanwhile. In Rust that is unsafe while other threads run, and Python
//! does it only while it holds the interpreter's lock, which [`GUARD`] takes.

use std::ffi::{CStr, c_char};
use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicPtr, Ordering::SeqCst};

use parking_lot::Mutex;

use crate::{Error, Result};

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

/// Runs a function while no other thread can change the environment. The interpreter sets it.
pub static GUARD: OnceLock<fn(&mut dyn FnMut())> = OnceLock::new();

/// Runs `work` with [`ENVIRONMENT`] added to the process's. The user's own values come first.
pub(super) fn with_environment<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    let (mut work, mut outcome) = (Some(work), None);
    let mut run = || outcome = work.take().map(with_stand_in);
    match GUARD.get() {
        Some(guard) => guard(&mut run),
        None => run(),
    }
    outcome.unwrap_or_else(|| {
        Err(Error::Network(
            "UCX cannot start as the process exits".into(),
        ))
    })
}

fn with_stand_in<T>(work: impl FnOnce() -> T) -> T {
    static ALONE: Mutex<()> = Mutex::new(());
    let _alone = ALONE.lock();
    // SAFETY: it is an aligned pointer, which the C library reads and writes whole.
    let current = unsafe { AtomicPtr::from_ptr(&raw mut environ) };
    let original = current.load(SeqCst);
    // SAFETY: the environment is null or an array that ends with a null, and nobody changes it now.
    let entry = |idx| (!original.is_null()).then(|| unsafe { original.add(idx).read() });
    let mut entries = Vec::from_iter((0..).map_while(entry).take_while(|entry| !entry.is_null()));
    let is_unset = |entry: &&CStr| {
        let name = entry.to_str().ok().and_then(|entry| entry.split_once('='));
        name.is_some_and(|(name, _)| std::env::var_os(name).is_none())
    };
    entries.extend(ENVIRONMENT.into_iter().filter(is_unset).map(CStr::as_ptr));
    // It is never freed, since another thread may be reading it at any time from now on.
    let stand_in = [&entries[..], &[ptr::null()]].concat().leak().as_mut_ptr();
    current.store(stand_in, SeqCst);
    let outcome = work();
    current.store(original, SeqCst);
    outcome
}
