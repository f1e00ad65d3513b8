//! HIP, loaded at run time: [`api`] has the raw calls, and the other files own what they create.
//!
//! HIP keeps a current device for each thread. Every method here sets the device that it needs and
//! puts the old one back, so it can be called from any thread, XLA's included.

pub mod api;
mod device;
mod memory;
mod module;
mod stream;

pub use api::{Library, library};
pub use device::Device;
pub use memory::{Caching, DeviceMemory, ImportedMemory, IpcHandle, Pinned};
pub use module::{Function, Grid, Module, find_global};
pub use stream::{Event, OwnedStream, Stream};

/// The lanes of a wave, as in native/include/moeway/arch/amdgcn.h.
pub const LANES: usize = 64;
