//! How the custom calls of `moeway.shmem` and `moeway.mori` reach a [`Session`], on the ROCm
//! platform and on the emulator.

use super::Session;
use super::requests::Request;
use crate::core::error::catch_panic;
use crate::ffi::{Buffers, Call, Launch, Target};
use crate::gpu::driver::Stream;
use crate::gpu::handlers::stream_of;
use crate::{Result, ensure};

/// What a call holds besides its buffers.
pub trait Work: Send + 'static {
    /// Raises the fault of an earlier launch, or else queues the call.
    ///
    /// # Safety
    ///
    /// The buffers are memory of the session's GPU, and stay valid until `stream` has run the call.
    unsafe fn queue(
        &self,
        session: &Session,
        launch: Launch,
        stream: Stream<'_>,
        buffers: &Buffers,
    ) -> Result<()>;
}

/// A call's target for the ROCm platform, and the one that stands for it on the CPU's. `$read`
/// gives the [`Work`] of a call.
#[macro_export]
macro_rules! session_targets {
    ($name:literal, $operation:expr, $read:expr) => {{
        use $crate::ffi::Memory::{Device, Host};
        use $crate::gpu::shmem::{on_emulator, on_gpu};
        let gpu = concat!("moeway_rocm_", $name);
        let cpu = concat!("moeway_emulated_", $name);
        [
            $crate::target!(gpu, Device, $operation, |call| on_gpu($read(&call)?, &call)),
            $crate::target!(cpu, Host, $operation, |call| on_emulator(
                $read(&call)?,
                call
            )),
        ]
    }};
}

/// The targets of `moeway.shmem`.
pub fn targets() -> Vec<Target> {
    session_targets!("shmem", "shmem", Request::read).into()
}

/// Serves a call of the ROCm platform.
pub fn on_gpu(work: impl Work, call: &Call<'_>) -> Result<()> {
    let stream = stream_of(call)?;
    let session = Session::on_gpu(stream.device().ordinal())?;
    // SAFETY: the buffers of a call on this platform are valid on its stream.
    unsafe { work.queue(&session, call.launch()?, stream, call.buffers()) }
}

/// Serves a call on the emulator. XLA's tokens order these calls, so each only waits for the stream.
pub fn on_emulator(work: impl Work, call: Call<'_>) -> Result<()> {
    let (session, launch) = (Session::of_device(call.device_ordinal()?)?, call.launch()?);
    ensure!(
        session.pe().device().library().is_emulator,
        "MOEWAY_HIP_LIBRARY is not the emulator"
    );
    call.run_later(move |call| {
        let stream = session.program_stream.get();
        // SAFETY: the emulator's device memory is the host's, and the buffers outlive the wait.
        let queued =
            catch_panic(|| unsafe { work.queue(&session, launch, stream, call.buffers()) });
        queued.and(stream.synchronize())
    })
}
