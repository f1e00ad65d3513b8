//! The back end for AMD GPUs, through the kernels of native/kernels.
//!
//! Each GPU has a [`GpuHeap`], and becomes a [`GpuPe`] once it is connected to the heaps of the
//! others. It is used only after its kernels have passed the [`self_check`]. An [`Exchange`] queues
//! one rank's part of a verb on a stream. [`world`] holds the PEs that serve JAX, [`handlers`] take
//! XLA's calls to them, and [`emulator`] does the same on XLA's CPU platform, where the [`driver`]
//! is the stand-in of native/emulator.
//!
//! A job has a world of PEs for each of its [`hosts`]. Where a mesh spans several, a [`muster`]
//! takes each fault to all of them.
//!
//! A [`Session`] is a PE that serves `moeway.shmem` and `moeway.mori`, with a heap of its own.

pub mod abi;
pub mod driver;
pub mod emulator;
mod exchange;
pub mod handlers;
pub mod heap;
pub mod hosts;
mod join;
pub mod kernels;
pub mod library;
pub mod muster;
mod pe;
mod progress;
mod queue;
pub mod self_check;
pub mod shmem;
pub mod summons;
mod watch;
pub mod world;

pub use exchange::{DeviceArray, Exchange};
pub use heap::{GpuCard, GpuHeap, HeapSize};
pub use join::{Seat, join};
pub use kernels::GridChoice;
pub use pe::GpuPe;
pub use queue::{Members, Rounds};
pub use shmem::{Gpu, Session};
pub use watch::wind_down;

/// The targets for the ROCm platform, and those that stand for them on the emulator.
pub fn targets() -> Vec<crate::ffi::Target> {
    [
        handlers::targets(),
        emulator::targets(),
        muster::targets(),
        shmem::targets(),
    ]
    .concat()
}
