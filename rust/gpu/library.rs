//! The shmem device library, for other people's kernels: its files, and its state in a module.

use std::ffi::{CStr, c_void};

use super::{GpuPe, kernels};
use crate::gpu::driver::{self, OwnedStream};
use crate::{Error, Result, ensure};

/// The variable of native/include/moeway/shmem.h that holds an [`abi::World`](super::abi::World).
const WORLD: &CStr = c"moeway_shmem_world";

macro_rules! headers {
    ($($name:literal),*) => {
        [$(($name, include_str!(concat!("../../native/include/moeway/", $name)))),*]
    };
}

/// Each file of `include/moeway`, by name.
pub const HEADERS: [(&str, &str); 5] = headers!(
    "arch/amdgcn.h",
    "hardware.h",
    "status.h",
    "shmem.h",
    "mori_shmem.h"
);

/// In the order of [`kernels::architectures`].
const BITCODE: &[&[u8]] = include!(concat!(env!("OUT_DIR"), "/bitcode.rs"));

/// The library as LLVM bitcode for `architecture`.
pub fn bitcode(architecture: &str) -> Result<&'static [u8]> {
    kernels::ensure_built()?;
    let built = kernels::architectures();
    // A GPU's full name has features after its architecture, as in "gfx942:sramecc+:xnack-".
    let base = |name: &'_ str| name.split(':').next().map(str::to_owned);
    let found = built
        .iter()
        .position(|name| base(name) == base(architecture));
    found.map(|idx| BITCODE[idx]).ok_or_else(|| {
        Error::Invalid(format!(
            "this build has the device library for {}, not {architecture}; install moeway again \
             with that in MOEWAY_ROCM_ARCHS",
            built.join(", ")
        ))
    })
}

/// Lets the kernels of `module` use the symmetric heap of `pe`, with the current timeout.
///
/// # Safety
///
/// `module` is a `hipModule_t` that is loaded on the PE's GPU, and none of its kernels is running.
/// They are not launched after the PE is dropped.
pub unsafe fn module_init(pe: &GpuPe, module: *mut c_void) -> Result<()> {
    ensure!(!module.is_null(), "the module is null");
    // SAFETY: the caller's promise.
    let found = unsafe { driver::find_global(pe.device(), module, WORLD) }?;
    let (address, num_bytes) = found.ok_or_else(|| {
        Error::Invalid(format!(
            "the module has no {WORLD:?}, so none of its kernels uses moeway's device library"
        ))
    })?;
    let world = pe.shmem_world();
    ensure!(
        num_bytes == size_of_val(&world),
        "the module was compiled against the device library of another release of moeway"
    );
    let stream = OwnedStream::new(pe.device())?;
    // SAFETY: the variable is of this size, and no kernel is reading it.
    unsafe { stream.get().upload(address, bytemuck::bytes_of(&world)) }
}
