//! Code objects on a GPU, and kernel launches.

use std::ffi::{CStr, c_void};
use std::ptr;
use std::sync::Arc;

use bytemuck::NoUninit;
use hip_sys::hiprt::{hipError_t, hipFunction_t, hipModule_t};

use super::{Device, Stream, api};
use crate::{Result, hip};

/// A code object that is loaded on one GPU.
pub struct Module {
    device: Device,
    handle: usize,
}

/// A kernel of a [`Module`], which it keeps loaded.
pub struct Function {
    module: Arc<Module>,
    handle: usize,
}

/// The size of a launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grid {
    /// The blocks.
    pub num_blocks: u32,
    /// The threads of each block.
    pub num_threads: u32,
}

impl Module {
    /// Loads the code object for `device` out of an offload bundle.
    ///
    /// # Safety
    ///
    /// `bundle` is the whole of a compiler's output: HIP takes no length.
    pub unsafe fn load(device: Device, bundle: &'static [u8]) -> Result<Arc<Self>> {
        let (mut handle, image) = (ptr::null_mut(), bundle.as_ptr().cast());
        // SAFETY: the caller's promise, and the call writes one pointer.
        unsafe { hip!(device, hipModuleLoadData(&mut handle, image)) }?;
        Ok(Arc::new(Self {
            device,
            handle: handle as usize,
        }))
    }

    /// The `hipModule_t`.
    pub fn raw(&self) -> *mut c_void {
        self.handle as *mut c_void
    }

    /// The kernel called `name`.
    pub fn function(self: &Arc<Self>, name: &CStr) -> Result<Function> {
        let (device, module, mut handle) =
            (self.device, self.handle as hipModule_t, ptr::null_mut());
        // SAFETY: the module is loaded, and the call writes one pointer.
        unsafe {
            hip!(
                device,
                hipModuleGetFunction(&mut handle, module, name.as_ptr())
            )
        }?;
        Ok(Function {
            module: self.clone(),
            handle: handle as usize,
        })
    }
}

/// The address and size of a module's variable, if it has one of that name.
///
/// # Safety
///
/// `module` is a `hipModule_t` that is loaded on `device`.
pub unsafe fn find_global(
    device: Device,
    module: *mut c_void,
    name: &CStr,
) -> Result<Option<(u64, usize)>> {
    let (mut start, mut num_bytes, name) = (ptr::null_mut(), 0, name.as_ptr());
    // SAFETY: the caller's promise, and the call writes one pointer and one size.
    let outcome = unsafe {
        hip!(
            device,
            hipModuleGetGlobal(&mut start, &mut num_bytes, module.cast(), name)
        )
    };
    match outcome {
        Err(error) if api::is(&error, hipError_t::hipErrorNotFound) => Ok(None),
        outcome => outcome.map(|()| Some((start as u64, num_bytes))),
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        let (device, module) = (self.device, self.handle as hipModule_t);
        // SAFETY: the module is ours, and no `Function` of it is left.
        let _ = unsafe { hip!(device, hipModuleUnload(module)) };
    }
}

impl Function {
    /// Queues the kernel on a stream of its GPU.
    ///
    /// # Safety
    ///
    /// `args` has the layout of the kernel's parameters. The module, and the memory that the
    /// kernel uses, stay valid until it ends.
    pub unsafe fn launch<A: NoUninit>(
        &self,
        stream: Stream<'_>,
        grid: Grid,
        args: &A,
    ) -> Result<()> {
        let tag = ptr::without_provenance_mut::<c_void>;
        let mut size = size_of::<A>();
        // HIP_LAUNCH_PARAM_BUFFER_POINTER, HIP_LAUNCH_PARAM_BUFFER_SIZE and HIP_LAUNCH_PARAM_END.
        let mut extra = [
            tag(1),
            ptr::from_ref(args).cast_mut().cast(),
            tag(2),
            (&raw mut size).cast(),
            tag(3),
        ];
        let (device, kernel) = (self.module.device, self.handle as hipFunction_t);
        let (blocks, threads, stream) = (grid.num_blocks, grid.num_threads, stream.raw());
        let (none, extra) = (ptr::null_mut(), extra.as_mut_ptr());
        // SAFETY: the caller's promise. HIP copies the arguments before it returns.
        unsafe {
            hip!(
                device,
                hipModuleLaunchKernel(kernel, blocks, 1, 1, threads, 1, 1, 0, stream, none, extra)
            )
        }
    }
}
