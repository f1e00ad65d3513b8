//! Lets a peer sleep until another has written to its memory.
//!
//! The writer writes, fences, and then looks for sleepers. A sleeper announces itself, fences,
//! and then looks at the memory. So at least one of the two sees the other, and a ring costs no
//! system call while nobody sleeps. The words are generic so that a model checker can supply them.

use std::ptr;
use std::sync::atomic::{self, AtomicU32, Ordering};
use std::time::Duration;

/// An atomic counter that a thread can sleep on.
pub trait Word {
    /// Its value, with acquire ordering.
    fn get(&self) -> u32;
    /// Adds to it, wrapping, with release ordering.
    fn add(&self, step: u32);
    /// Sleeps if it holds `expected`, until [`Self::wake`] and for at most `limit`.
    fn sleep(&self, expected: u32, limit: Duration);
    /// Wakes all its sleepers.
    fn wake(&self);
    /// A sequentially consistent fence.
    fn fence();
}

/// The doorbell of one segment. All zeros is its starting state.
#[derive(Default)]
#[repr(C)]
pub struct Doorbell<W = AtomicU32> {
    rings: W,
    sleepers: W,
}

impl<W: Word> Doorbell<W> {
    /// Wakes whoever waits for something that this thread has written.
    pub fn ring(&self) {
        W::fence();
        if self.sleepers.get() != 0 {
            self.rings.add(1);
            self.rings.wake();
        }
    }

    /// Returns at once if `ready()` is true. Otherwise it sleeps until the next ring, for at most
    /// `limit`. The result is what `ready()` returned.
    pub fn sleep_unless(&self, limit: Duration, ready: impl FnOnce() -> bool) -> bool {
        self.sleepers.add(1);
        W::fence();
        let rings = self.rings.get();
        let is_ready = ready();
        if !is_ready {
            self.rings.sleep(rings, limit);
        }
        self.sleepers.add(u32::MAX);
        is_ready
    }
}

impl Word for AtomicU32 {
    fn get(&self) -> u32 {
        self.load(Ordering::Acquire)
    }

    fn add(&self, step: u32) {
        self.fetch_add(step, Ordering::Release);
    }

    fn sleep(&self, expected: u32, limit: Duration) {
        let limit = libc::timespec {
            tv_sec: limit.as_secs() as _,
            tv_nsec: limit.subsec_nanos().into(),
        };
        futex(self, libc::FUTEX_WAIT, expected, Some(&limit));
    }

    fn wake(&self) {
        futex(self, libc::FUTEX_WAKE, i32::MAX as u32, None);
    }

    fn fence() {
        atomic::fence(Ordering::SeqCst);
    }
}

/// Every failure of these two operations is an early wake-up, which callers allow for.
fn futex(word: &AtomicU32, operation: libc::c_int, value: u32, limit: Option<&libc::timespec>) {
    let limit = limit.map_or(ptr::null(), ptr::from_ref);
    // SAFETY: the kernel only reads the word and the limit, which are both live.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), operation, value, limit) };
}
