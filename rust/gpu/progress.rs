//! The host's wait for the kernels that it has queued.

use std::thread;
use std::time::{Duration, Instant};

use super::GpuPe;
use crate::{Error, Result};

/// How long a stream may make no progress once a peer is dead.
const AFTER_A_DEATH: Duration = Duration::from_secs(5);

/// Waits until the count that `completed()` gives has reached `last`.
///
/// Each kernel has a timeout of its own, and waits at most `timeout` in each of its two meetings.
/// The deadline here is for a stream that is stuck before it reaches the kernel.
pub(super) fn wait(
    pe: &GpuPe,
    last: u64,
    timeout: Duration,
    mut completed: impl FnMut() -> Result<u64>,
) -> Result<()> {
    let (mut seen, mut since) = (completed()?, Instant::now());
    while seen < last {
        let waited = since.elapsed();
        if waited > timeout.saturating_mul(3) + Duration::from_secs(5) {
            let awaited = format!("the earlier work of GPU {}", pe.device().ordinal());
            return Err(Error::Timeout { awaited, timeout });
        }
        // A kernel names a dead peer itself, but the stream may be stuck before it, in RCCL.
        if let Some(dead) = pe.first_dead().filter(|_| waited > AFTER_A_DEATH) {
            return Err(Error::Died(format!("the process of GPU {dead}")));
        }
        match waited.as_micros() {
            0..200 => thread::yield_now(),
            _ => thread::sleep((waited / 16).min(Duration::from_millis(1))),
        }
        let now = completed()?;
        if now > seen {
            (seen, since) = (now, Instant::now());
        }
    }
    Ok(())
}
