//! The heap's signalling protocol under loom, which tries every interleaving and every reordering
//! that the memory model allows. Here a sleep has no time limit, so a lost wake-up is a deadlock.

use std::time::Duration;

use loom::cell::UnsafeCell;
use loom::sync::atomic::{self, AtomicU32, Ordering};
use loom::sync::{Condvar, Mutex};
use loom::thread;
use moeway::peers::doorbell::{Doorbell, Word};

/// A futex: the comparison and the sleep are one step for whoever wakes it.
#[derive(Default)]
struct Futex<const FENCES: bool> {
    value: AtomicU32,
    queue: Mutex<()>,
    woken: Condvar,
}

impl<const FENCES: bool> Word for Futex<FENCES> {
    fn get(&self) -> u32 {
        self.value.load(Ordering::Acquire)
    }

    fn add(&self, step: u32) {
        self.value.fetch_add(step, Ordering::Release);
    }

    fn sleep(&self, expected: u32, _limit: Duration) {
        let queue = self.queue.lock().unwrap();
        if self.value.load(Ordering::Relaxed) == expected {
            drop(self.woken.wait(queue));
        }
    }

    fn wake(&self) {
        drop(self.queue.lock());
        self.woken.notify_all();
    }

    fn fence() {
        if FENCES {
            atomic::fence(Ordering::SeqCst);
        }
    }
}

/// Each writer puts a value and signals; the owner waits for all signals, and reads the values.
fn put_signal_wait<const FENCES: bool>(num_writers: usize) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    model.check(move || {
        let payloads: Vec<_> = (0..num_writers).map(|_| UnsafeCell::new(0)).collect();
        let segment = (
            Doorbell::<Futex<FENCES>>::default(),
            AtomicU32::new(0),
            payloads,
        );
        let segment = std::rc::Rc::new(segment);
        for idx in 0..num_writers {
            let segment = segment.clone();
            thread::spawn(move || {
                let (doorbell, signal, payloads) = &*segment;
                // SAFETY: loom checks that no other access can race with this one.
                payloads[idx].with_mut(|payload| unsafe { *payload = 7 });
                signal.fetch_add(1, Ordering::Release);
                doorbell.ring();
            });
        }
        let (doorbell, signal, payloads) = &*segment;
        let ready = || signal.load(Ordering::Acquire) as usize == num_writers;
        while !doorbell.sleep_unless(Duration::MAX, ready) {}
        for payload in payloads {
            // SAFETY: as above.
            assert_eq!(payload.with(|payload| unsafe { *payload }), 7);
        }
    });
}

#[test]
fn no_wake_up_is_lost_and_the_payload_comes_before_its_signal() {
    put_signal_wait::<true>(1);
    put_signal_wait::<true>(2);
}

#[test]
#[should_panic(expected = "deadlock")]
fn without_its_fences_a_wake_up_is_lost() {
    put_signal_wait::<false>(1);
}
