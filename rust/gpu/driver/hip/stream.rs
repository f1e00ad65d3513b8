//! Streams, the events between them, and the copies that are queued on them.

use std::ffi::c_void;
use std::marker::PhantomData;
use std::ptr;

use hip_sys::hiprt::{hipEvent_t, hipMemcpyKind, hipStream_t};

use super::{Device, api, library};
use crate::{Error, Result, hip};

/// A stream that somebody else owns: XLA, the user, or an [`OwnedStream`].
#[derive(Clone, Copy)]
pub struct Stream<'a> {
    device: Device,
    handle: usize,
    owner: PhantomData<&'a ()>,
}

impl Stream<'_> {
    /// Borrows a `hipStream_t`. Null is the default stream of the thread's current device.
    ///
    /// # Safety
    ///
    /// `handle` is null, or a stream that outlives the result.
    pub unsafe fn from_raw(handle: *mut c_void) -> Result<Self> {
        let library = library()?;
        // SAFETY: the caller's promise.
        let ordinal = unsafe { (library.api.hipGetStreamDeviceId)(handle.cast()) };
        if ordinal < 0 {
            return Err(Error::Rocm(format!(
                "the stream {handle:?} does not belong to {}; the process may hold two copies of HIP",
                library.name
            )));
        }
        Ok(Self {
            device: Device { library, ordinal },
            handle: handle as usize,
            owner: PhantomData,
        })
    }

    /// The GPU that runs its work.
    pub fn device(self) -> Device {
        self.device
    }

    /// The `hipStream_t`.
    pub fn raw(self) -> hipStream_t {
        self.handle as hipStream_t
    }

    /// Waits for all its work. moeway's kernels have deadlines, but RCCL's do not.
    pub fn synchronize(self) -> Result<()> {
        // SAFETY: the stream is alive.
        unsafe { hip!(self.device, hipStreamSynchronize(self.raw())) }
    }

    /// Whether its work is being recorded in a graph, and does not run now.
    pub fn is_recording(self) -> Result<bool> {
        // The default stream cannot be recorded, and asking about it fails while any other stream
        // is being recorded.
        let (mut status, is_default) = (0_u32, self.handle == 0);
        if !is_default {
            let status = (&raw mut status).cast();
            // SAFETY: the stream is alive, and the call writes one enum of this size.
            unsafe { hip!(self.device, hipStreamIsCapturing(self.raw(), status)) }?;
        }
        Ok(status != 0)
    }

    /// Makes its later work wait for the work that `other` has now. The host does not wait.
    pub fn follow(self, other: Stream<'_>, event: &mut Event) -> Result<()> {
        let event = event.handle as hipEvent_t;
        // SAFETY: the streams and the event are alive, and nobody else records the event.
        unsafe {
            hip!(other.device, hipEventRecord(event, other.raw()))?;
            hip!(self.device, hipStreamWaitEvent(self.raw(), event, 0))
        }
    }

    /// Queues the zeroing of `num_bytes` at `to`.
    ///
    /// # Safety
    ///
    /// The bytes are device memory that the caller may write until the work is done.
    pub unsafe fn zero(self, to: u64, num_bytes: usize) -> Result<()> {
        let (device, to) = (self.device, to as *mut c_void);
        // SAFETY: the caller's promise.
        unsafe { hip!(device, hipMemsetAsync(to, 0, num_bytes, self.raw())) }
    }

    /// Queues the storing of `count` copies of `value` at `to`.
    ///
    /// # Safety
    ///
    /// As for [`Self::zero`].
    pub unsafe fn fill(self, to: u64, value: i32, count: usize) -> Result<()> {
        let (device, to) = (self.device, to as *mut c_void);
        // SAFETY: the caller's promise.
        unsafe { hip!(device, hipMemsetD32Async(to, value, count, self.raw())) }
    }

    /// Queues a copy between any two of the host and the GPUs that this one can address.
    ///
    /// # Safety
    ///
    /// Until the work is done, `from` is readable and `to` is the caller's to write.
    pub unsafe fn copy(self, to: u64, from: u64, num_bytes: usize) -> Result<()> {
        let (to, from) = (to as *mut c_void, from as *const c_void);
        let (device, kind) = (self.device, hipMemcpyKind::hipMemcpyDefault);
        // SAFETY: the caller's promise.
        unsafe {
            hip!(
                device,
                hipMemcpyAsync(to, from, num_bytes, kind, self.raw())
            )
        }
    }

    /// Copies `bytes` to the device, and waits.
    ///
    /// # Safety
    ///
    /// `to` starts that many bytes of device memory that the caller may write.
    pub unsafe fn upload(self, to: u64, bytes: &[u8]) -> Result<()> {
        // SAFETY: the caller's promise, and `bytes` is borrowed until the copy is done.
        unsafe { self.copy(to, bytes.as_ptr() as u64, bytes.len()) }?;
        self.synchronize()
    }

    /// Fills `bytes` from the device, and waits.
    ///
    /// # Safety
    ///
    /// `from` starts that many bytes of device memory.
    pub unsafe fn download(self, from: u64, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: the caller's promise, and `bytes` is borrowed until the copy is done.
        unsafe { self.copy(bytes.as_mut_ptr() as u64, from, bytes.len()) }?;
        self.synchronize()
    }
}

/// A stream of our own, which does not wait for the default stream.
pub struct OwnedStream(Stream<'static>);

impl OwnedStream {
    /// Creates a stream on `device`.
    pub fn new(device: Device) -> Result<Self> {
        let (mut handle, flags) = (ptr::null_mut(), api::STREAM_NON_BLOCKING);
        // SAFETY: the call writes one pointer.
        unsafe { hip!(device, hipStreamCreateWithFlags(&mut handle, flags)) }?;
        Ok(Self::owning(device, handle))
    }

    /// Creates a stream of the highest priority. HIP shares a few hardware queues among all streams
    /// of one priority, so at XLA's priority this stream could be stuck behind any of XLA's
    /// kernels.
    pub fn urgent(device: Device) -> Result<Self> {
        let (mut handle, flags) = (ptr::null_mut(), api::STREAM_NON_BLOCKING);
        let (mut lowest, mut highest) = (0, 0);
        // SAFETY: the first call writes two integers, and the second one pointer.
        unsafe {
            hip!(
                device,
                hipDeviceGetStreamPriorityRange(&mut lowest, &mut highest)
            )?;
            hip!(
                device,
                hipStreamCreateWithPriority(&mut handle, flags, highest)
            )?;
        }
        Ok(Self::owning(device, handle))
    }

    fn owning(device: Device, handle: hipStream_t) -> Self {
        Self(Stream {
            device,
            handle: handle as usize,
            owner: PhantomData,
        })
    }

    /// Borrows it.
    pub fn get(&self) -> Stream<'_> {
        self.0
    }
}

impl Drop for OwnedStream {
    fn drop(&mut self) {
        let (device, handle) = (self.0.device, self.0.raw());
        // SAFETY: the stream is ours, and every borrow of it has ended.
        let _ = unsafe { hip!(device, hipStreamDestroy(handle)) };
    }
}

/// What [`Stream::follow`] marks a stream with.
pub struct Event {
    device: Device,
    handle: usize,
}

impl Event {
    /// Creates an event for the streams of `device`.
    pub fn new(device: Device) -> Result<Self> {
        let (mut handle, flags) = (ptr::null_mut(), api::EVENT_WITHOUT_TIMING);
        // SAFETY: the call writes one pointer.
        unsafe { hip!(device, hipEventCreateWithFlags(&mut handle, flags)) }?;
        Ok(Self {
            device,
            handle: handle as usize,
        })
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        let (device, handle) = (self.device, self.handle as hipEvent_t);
        // SAFETY: the event is ours, and HIP keeps it for as long as a stream needs it.
        let _ = unsafe { hip!(device, hipEventDestroy(handle)) };
    }
}
