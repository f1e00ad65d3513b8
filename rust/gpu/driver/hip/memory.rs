//! Device memory, its mapping into other processes, and pinned host memory.
//!
//! Device addresses are integers, since the host must not read through them. A failure to release
//! memory is ignored: it means that the runtime is already shutting down.

use std::ffi::c_void;
use std::ops::Deref;
use std::ptr::{self, NonNull};

use bytemuck::Zeroable;
use hip_sys::hiprt::hipIpcMemHandle_t;

use super::{Device, OwnedStream, api};
use crate::{Error, Result, hip};

/// What lets another process of this host map a [`DeviceMemory`].
pub type IpcHandle = [u8; 64];

/// Whether a GPU's caches may hold some memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Caching {
    /// Ordinary memory, coherent with other GPUs only between kernels.
    Cached,
    /// Memory that running kernels of several GPUs can share.
    Uncached,
}

/// An allocation on a GPU. It starts with any contents.
pub struct DeviceMemory {
    device: Device,
    address: u64,
    num_bytes: usize,
}

impl DeviceMemory {
    /// Allocates `num_bytes` on `device`.
    pub fn new(device: Device, num_bytes: usize, caching: Caching) -> Result<Self> {
        let flags = match caching {
            Caching::Cached => api::MALLOC_DEFAULT,
            Caching::Uncached => api::MALLOC_UNCACHED,
        };
        let mut start = ptr::null_mut();
        // SAFETY: the call writes one pointer.
        unsafe { hip!(device, hipExtMallocWithFlags(&mut start, num_bytes, flags)) }?;
        Ok(Self {
            device,
            address: start as u64,
            num_bytes,
        })
    }

    /// Allocates cached memory on `device` that holds `bytes`.
    pub fn holding(device: Device, bytes: &[u8]) -> Result<Self> {
        let this = Self::new(device, bytes.len(), Caching::Cached)?;
        // SAFETY: the memory is new, and of this size.
        unsafe { OwnedStream::new(device)?.get().upload(this.address, bytes) }?;
        Ok(this)
    }

    /// The GPU that holds it.
    pub fn device(&self) -> Device {
        self.device
    }

    /// Its first byte.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// Its size.
    pub fn num_bytes(&self) -> usize {
        self.num_bytes
    }

    /// The handle for other processes. This one must use the address instead.
    pub fn export(&self) -> Result<IpcHandle> {
        let (device, start) = (self.device, self.address as *mut c_void);
        let mut handle = hipIpcMemHandle_t { reserved: [0; 64] };
        // SAFETY: the call writes one handle, and `start` is the base of a live allocation.
        unsafe { hip!(device, hipIpcGetMemHandle(&mut handle, start)) }?;
        Ok(bytemuck::cast(handle.reserved))
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        let (device, start) = (self.device, self.address as *mut c_void);
        // SAFETY: the allocation is ours, and the call first waits for the device's kernels.
        let _ = unsafe { hip!(device, hipFree(start)) };
    }
}

/// Another process's [`DeviceMemory`], mapped for one GPU of this one.
pub struct ImportedMemory {
    device: Device,
    address: u64,
}

impl ImportedMemory {
    /// Maps the memory that `handle` stands for, for the kernels of `device`.
    pub fn open(device: Device, handle: IpcHandle) -> Result<Self> {
        let handle = hipIpcMemHandle_t {
            reserved: bytemuck::cast(handle),
        };
        let (mut start, flags) = (ptr::null_mut(), api::IPC_LAZY_PEER_ACCESS);
        // SAFETY: the call writes one pointer, and the driver checks the handle.
        unsafe { hip!(device, hipIpcOpenMemHandle(&mut start, handle, flags)) }?;
        Ok(Self {
            device,
            address: start as u64,
        })
    }

    /// Its first byte, in this process.
    pub fn address(&self) -> u64 {
        self.address
    }
}

impl Drop for ImportedMemory {
    fn drop(&mut self) {
        let (device, start) = (self.device, self.address as *mut c_void);
        // SAFETY: the mapping is ours.
        let _ = unsafe { hip!(device, hipIpcCloseMemHandle(start)) };
    }
}

/// A value in host memory that running kernels read and write too, so `T` is made of atomics.
pub struct Pinned<T> {
    device: Device,
    value: NonNull<T>,
    device_address: u64,
}

// SAFETY: it owns a `T`, and gives out shared references alone.
unsafe impl<T: Send> Send for Pinned<T> {}
// SAFETY: as above.
unsafe impl<T: Sync> Sync for Pinned<T> {}

impl<T: Zeroable> Pinned<T> {
    /// Allocates a zeroed value for the kernels of `device`.
    pub fn new(device: Device) -> Result<Self> {
        let (mut start, mut on_device) = (ptr::null_mut(), ptr::null_mut());
        let flags = api::HOST_MALLOC_COHERENT;
        // SAFETY: the call writes one pointer.
        unsafe { hip!(device, hipHostMalloc(&mut start, size_of::<T>(), flags)) }?;
        let value = NonNull::new(start.cast::<T>())
            .ok_or_else(|| Error::Rocm("hipHostMalloc returned no memory".into()))?;
        // SAFETY: the allocation starts a page, and is large enough.
        unsafe { value.write(T::zeroed()) };
        let mut this = Self {
            device,
            value,
            device_address: 0,
        };
        // SAFETY: the call writes one pointer, and `start` is pinned.
        unsafe { hip!(device, hipHostGetDevicePointer(&mut on_device, start, 0)) }?;
        this.device_address = on_device as u64;
        Ok(this)
    }

    /// Where kernels find it.
    pub fn device_address(&self) -> u64 {
        self.device_address
    }
}

impl<T> Deref for Pinned<T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: `new` initialised the value, which lives as long as `self`.
        unsafe { self.value.as_ref() }
    }
}

impl<T> Drop for Pinned<T> {
    fn drop(&mut self) {
        let (device, start) = (self.device, self.value.as_ptr().cast());
        // SAFETY: the allocation is ours, and the call first waits for the device's kernels.
        let _ = unsafe { hip!(device, hipHostFree(start)) };
    }
}
