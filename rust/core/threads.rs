//! A pool of parked threads that grows, for jobs that may block for long.
//!
//! A job never queues behind another, because it may be what the other is waiting for.

use std::collections::VecDeque;
use std::thread;
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::core::error::catch_panic;

const IDLE_LIFETIME: Duration = Duration::from_secs(30);
/// Jobs run XLA's compiled code, which expects a stack like that of XLA's own threads.
const STACK_BYTES: usize = 16 << 20;

type Job = Box<dyn FnOnce() + Send>;

struct Pool {
    jobs: VecDeque<Job>,
    num_idle: usize,
}

static POOL: Mutex<Pool> = Mutex::new(Pool {
    jobs: VecDeque::new(),
    num_idle: 0,
});
static JOB_ADDED: Condvar = Condvar::new();

/// Starts `job` on a thread of its own. If the system has no more threads, it runs on this one.
pub fn spawn(job: impl FnOnce() + Send + 'static) {
    let mut pool = POOL.lock();
    pool.jobs.push_back(Box::new(job));
    if pool.jobs.len() <= pool.num_idle {
        drop(pool);
        JOB_ADDED.notify_one();
        return;
    }
    let builder = thread::Builder::new().name("moeway-call".into());
    if builder.stack_size(STACK_BYTES).spawn(serve).is_ok() {
        pool.num_idle += 1;
    } else if let Some(job) = pool.jobs.pop_back() {
        drop(pool);
        job();
    }
}

fn serve() {
    let mut pool = POOL.lock();
    loop {
        if let Some(job) = pool.jobs.pop_front() {
            pool.num_idle -= 1;
            // The panic needs no report here. Any call that the job held fails when it is dropped.
            let _ = MutexGuard::unlocked(&mut pool, || {
                catch_panic(|| {
                    job();
                    Ok(())
                })
            });
            pool.num_idle += 1;
        } else if JOB_ADDED.wait_for(&mut pool, IDLE_LIFETIME).timed_out() && pool.jobs.is_empty() {
            pool.num_idle -= 1;
            return;
        }
    }
}
