//! Spreads the work of a call over all cores, however many ranks there are.

use std::collections::VecDeque;
use std::iter;
use std::num::NonZero;
use std::sync::LazyLock;

use parking_lot::Mutex;
use rayon_core::{ThreadPool, ThreadPoolBuilder};

use super::cache;
use crate::Result;

/// Below this much work, waking another thread costs more than it saves.
const MIN_BYTES_PER_THREAD: usize = 512 << 10;
/// Small enough that the threads finish together.
const MAX_TASK_BYTES: usize = 2 << 20;

/// The threads that help the caller. Without them, the caller does all the work.
static HELPERS: LazyLock<Option<ThreadPool>> = LazyLock::new(|| {
    let num_helpers = std::thread::available_parallelism().map_or(1, NonZero::get) - 1;
    let builder = ThreadPoolBuilder::new().thread_name(|idx| format!("moeway-work-{idx}"));
    (num_helpers > 0).then(|| builder.num_threads(num_helpers).build().ok())?
});

/// The threads that share a large call.
pub fn num_threads() -> usize {
    1 + HELPERS.as_ref().map_or(0, ThreadPool::current_num_threads)
}

type Task<'a> = Box<dyn FnOnce() -> Result<()> + Send + 'a>;

/// Independent pieces of work, none of which waits. They may [stream](cache::stream) their results.
#[derive(Default)]
pub struct Tasks<'a> {
    tasks: Vec<Task<'a>>,
    num_bytes: usize,
}

impl<'a> Tasks<'a> {
    /// Adds a task that takes about as long as copying `num_bytes`.
    pub fn push(&mut self, num_bytes: usize, task: impl FnOnce() -> Result<()> + Send + 'a) {
        self.num_bytes += num_bytes;
        self.tasks.push(Box::new(task));
    }

    /// Cuts `out` into runs of rows of `row_len`, and adds `write(first_row, run)` for each.
    /// Writing one row takes about as long as copying `bytes_per_row`.
    pub fn push_rows<T: Send>(
        &mut self,
        out: &'a mut [T],
        row_len: usize,
        bytes_per_row: usize,
        write: impl Fn(usize, &mut [T]) -> Result<()> + Clone + Send + 'a,
    ) {
        // Even the shortest row costs a lookup in the routing.
        let bytes_per_row = bytes_per_row.max(64);
        let share = out.len() / row_len.max(1) * bytes_per_row / (4 * num_threads());
        let task_bytes = share.clamp(MIN_BYTES_PER_THREAD / 2, MAX_TASK_BYTES);
        self.push_runs(out, row_len, bytes_per_row, task_bytes, write);
    }

    /// The same with runs that take about as long as copying `task_bytes`.
    pub fn push_runs<T: Send>(
        &mut self,
        out: &'a mut [T],
        row_len: usize,
        bytes_per_row: usize,
        task_bytes: usize,
        write: impl Fn(usize, &mut [T]) -> Result<()> + Clone + Send + 'a,
    ) {
        if out.is_empty() {
            return;
        }
        let rows_per_task = task_bytes.div_ceil(bytes_per_row);
        for (idx, run) in out.chunks_mut(rows_per_task * row_len).enumerate() {
            let write = write.clone();
            let num_bytes = run.len() / row_len * bytes_per_row;
            self.push(num_bytes, move || write(idx * rows_per_task, run));
        }
    }

    /// Runs every task, and returns the error of the earliest that failed.
    pub fn run(self) -> Result<()> {
        let wanted = (self.num_bytes / MIN_BYTES_PER_THREAD).min(self.tasks.len());
        let num_workers = wanted.clamp(1, num_threads());
        // Each worker starts on its own stretch of neighbouring tasks. If two threads fault in the
        // same huge page at once, each of them clears it.
        let stretch_len = self.tasks.len().div_ceil(num_workers);
        let mut tasks = self.tasks.into_iter().enumerate();
        let stretch = |_| Mutex::new(tasks.by_ref().take(stretch_len).collect::<VecDeque<_>>());
        let stretches: Vec<_> = (0..num_workers).map(stretch).collect();
        let failures = Mutex::new(Vec::new());
        let work = |worker: usize| {
            let _guard = WorkerGuard(swap_float_mode(None));
            let own = iter::from_fn(|| stretches[worker].lock().pop_front());
            let others = stretches[worker + 1..].iter().chain(&stretches[..worker]);
            let stolen = others.flat_map(|other| iter::from_fn(|| other.lock().pop_back()));
            for (idx, task) in own.chain(stolen) {
                if let Err(error) = task() {
                    failures.lock().push((idx, error));
                }
            }
        };
        match HELPERS.as_ref().filter(|_| num_workers > 1) {
            Some(helpers) => helpers.in_place_scope(|scope| {
                for worker in 1..num_workers {
                    scope.spawn(move |_| work(worker));
                }
                work(0);
            }),
            None => work(0),
        }
        let earliest = failures
            .into_inner()
            .into_iter()
            .min_by_key(|(idx, _)| *idx);
        earliest.map_or(Ok(()), |(_, error)| Err(error))
    }
}

/// Lives while a thread runs tasks, and holds the floating-point mode that the thread had before.
/// Dropping it restores that mode, and completes the stores that the tasks have streamed.
///
/// XLA's threads flush subnormals to zero, and threads that they start inherit that. While this
/// lives the thread keeps them, so the bits do not depend on which thread ran a task.
struct WorkerGuard(u64);

impl Drop for WorkerGuard {
    fn drop(&mut self) {
        cache::fence();
        swap_float_mode(Some(self.0));
    }
}

/// Sets the thread's floating-point control register, by default to IEEE behaviour, and returns
/// what it held.
fn swap_float_mode(mode: Option<u64>) -> u64 {
    let mut old = 0_u64;
    #[cfg(target_arch = "x86_64")]
    // SAFETY: both pointers are to live words. The new mode is the default, which compiled code
    // assumes, or the one that the thread had before.
    unsafe {
        let new = mode.unwrap_or(0x1f80);
        std::arch::asm!("stmxcsr [{}]", "ldmxcsr [{}]", in(reg) &mut old, in(reg) &new);
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: the new mode is the default, which compiled code assumes, or the one that the
    // thread had before.
    unsafe {
        let new = mode.unwrap_or(0);
        std::arch::asm!("mrs {}, fpcr", "msr fpcr, {}", out(reg) old, in(reg) new);
    }
    old
}
