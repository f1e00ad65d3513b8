//! One execution of a handler.

use std::ffi::c_void;

use super::api::{Api, invoke};
use super::buffer::{Buffer, Buffers, array};
use super::{Deferred, Launch, Memory, site, sys};
use crate::core::error::catch_panic;
use crate::core::tensor::{Tensor, TensorMut};
use crate::{Error, Result, ensure, threads};

/// Calls a function of XLA's table that takes only the context of a [`Call`].
macro_rules! ask {
    ($call:expr, $function:ident) => {{
        let (api, ctx) = ($call.api, $call.frame.ctx);
        // SAFETY: the context is that of a live frame.
        unsafe { invoke!(api, $function(ctx)) }
    }};
}

/// One execution of a handler. It completes when the handler returns, unless it is deferred.
pub struct Call<'a> {
    frame: &'a mut sys::XLA_FFI_CallFrame,
    api: Api,
    buffers: Buffers,
    operation: &'static str,
}

impl<'a> Call<'a> {
    /// # Safety
    ///
    /// XLA passed `frame` for an execute or initialize stage, its version has passed the check, and
    /// its buffers are in `memory`.
    pub(super) unsafe fn new(
        frame: &'a mut sys::XLA_FFI_CallFrame,
        memory: Memory,
        operation: &'static str,
    ) -> Result<Self> {
        let decode = |kinds: *const u32, pointers: *const *mut c_void, len: i64| {
            let len = len as usize;
            // SAFETY: XLA's lists have `size` entries each.
            let (kinds, pointers) = unsafe { (array(kinds, len), array(pointers, len)) };
            ensure!(
                kinds
                    .iter()
                    .all(|&kind| kind == sys::XLA_FFI_ArgType_BUFFER),
                "an operand or result is not a buffer"
            );
            // SAFETY: an entry of this kind points to an `XLA_FFI_Buffer`.
            let buffer = |&raw: &*mut c_void| unsafe { Buffer::new(raw.cast()) };
            pointers.iter().map(buffer).collect()
        };
        let buffers = Buffers {
            operands: decode(frame.args.types, frame.args.args, frame.args.size)?,
            results: decode(frame.rets.types, frame.rets.rets, frame.rets.size)?,
            memory,
        };
        Ok(Self {
            // SAFETY: the caller's promise.
            api: unsafe { Api::new(frame.api) },
            frame,
            buffers,
            operation,
        })
    }

    /// The operands and results.
    pub fn buffers(&self) -> &Buffers {
        &self.buffers
    }

    /// The contents of the operands and results; see [`Buffers::tensors`].
    pub fn tensors(&mut self) -> Result<(Vec<Tensor<'_>>, Vec<TensorMut<'_>>)> {
        self.buffers.tensors()
    }

    /// The attribute `name`, which must be an array of int32.
    pub fn int32s(&self, name: &str) -> Result<&[i32]> {
        let attrs = &self.frame.attrs;
        for idx in 0..attrs.size as usize {
            // SAFETY: the three lists have `size` entries, which last as long as the frame.
            let (kind, found, value) = unsafe {
                let span = **attrs.names.add(idx);
                let found = array(span.ptr.cast::<u8>(), span.len);
                (*attrs.types.add(idx), found, *attrs.attrs.add(idx))
            };
            if found != name.as_bytes() || kind != sys::XLA_FFI_AttrType_ARRAY {
                continue;
            }
            // SAFETY: an attribute of this kind is an `XLA_FFI_Array`.
            let value = unsafe { *value.cast::<sys::XLA_FFI_Array>() };
            if value.dtype == sys::XLA_FFI_DataType_S32 {
                // SAFETY: it holds `size` values of its dtype, which last as long as the frame.
                return Ok(unsafe { array(value.data.cast(), value.size) });
            }
        }
        Err(Error::Invalid(format!(
            "the call has no int32 array attribute named {name}"
        )))
    }

    /// Identifies this custom call of this executable, on every device of the process. Only
    /// handlers of host memory have one.
    pub fn site(&self) -> Result<u64> {
        // SAFETY: the context is this live frame's.
        unsafe { site::get(self.api, self.frame.ctx) }
    }

    /// The launch that the call belongs to.
    pub fn launch(&self) -> Result<Launch> {
        let site = match self.buffers.memory {
            Memory::Host => self.site()?,
            Memory::Device => site::get_on_gpu(),
        };
        Ok(Launch::new(self.run_id()?, site, site::next_site()))
    }

    /// XLA's id of this launch, the same on every device of the process. It may repeat; see
    /// [`Launch`].
    pub fn run_id(&self) -> Result<i64> {
        Ok(ask!(self, XLA_FFI_RunId_Get)?.run_id)
    }

    /// The device's ordinal. On the CPU it is a global id; it is never a rank.
    pub fn device_ordinal(&self) -> Result<i32> {
        Ok(ask!(self, XLA_FFI_DeviceOrdinal_Get)?.device_ordinal)
    }

    /// The GPU stream that the call's work belongs on.
    pub fn stream(&self) -> Result<*mut c_void> {
        Ok(ask!(self, XLA_FFI_Stream_Get)?.stream)
    }

    /// Runs `work` on a thread of its own, and completes the call with its outcome. The rest of the
    /// program runs on that thread, and by then all that `work` held has been dropped.
    pub fn run_later(
        self,
        work: impl FnOnce(&mut Deferred) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let mut call = self.defer()?;
        threads::spawn(move || {
            let outcome = catch_panic(|| work(&mut call));
            call.complete_here(outcome);
        });
        Ok(())
    }

    /// Lets the handler return at once, and complete the call later from any thread.
    ///
    /// A handler must not wait for a peer on XLA's thread: beside an independent collective that
    /// deadlocks. After this, the handler's own return value is ignored.
    pub fn defer(self) -> Result<Deferred> {
        // SAFETY: the call takes no pointer.
        let args = unsafe { invoke!(self.api, XLA_FFI_Future_Create()) };
        self.frame.future = args?.future;
        // SAFETY: the future is new, and XLA keeps the frame's buffers until it is set.
        Ok(unsafe { Deferred::new(self.api, self.frame.future, self.buffers, self.operation) })
    }
}
