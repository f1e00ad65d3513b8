//! Calls that complete after their handler has returned.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use super::api::{Api, invoke};
use super::{Buffers, sys};
use crate::core::tensor::{Tensor, TensorMut};
use crate::{Error, Result, threads};

static NUM_DEFERRED: AtomicUsize = AtomicUsize::new(0);

/// The calls that are deferred, or whose completion is still running XLA's code.
pub fn num_deferred() -> usize {
    NUM_DEFERRED.load(SeqCst)
}

/// A call that XLA is waiting for. Dropping it fails the call, so none is ever forgotten.
pub struct Deferred {
    api: Api,
    future: *mut sys::XLA_FFI_Future,
    buffers: Buffers,
    operation: &'static str,
    outcome: Option<Result<()>>,
}

// SAFETY: XLA allows a future to be set from any thread.
unsafe impl Send for Deferred {}

impl Deferred {
    /// # Safety
    ///
    /// `future` has not been set, and `buffers` stay valid until it is.
    pub(super) unsafe fn new(
        api: Api,
        future: *mut sys::XLA_FFI_Future,
        buffers: Buffers,
        operation: &'static str,
    ) -> Self {
        NUM_DEFERRED.fetch_add(1, SeqCst);
        Self {
            api,
            future,
            buffers,
            operation,
            outcome: None,
        }
    }

    /// The operands and results.
    pub fn buffers(&self) -> &Buffers {
        &self.buffers
    }

    /// The contents of the operands and results; see [`Buffers::tensors`].
    pub fn tensors(&mut self) -> Result<(Vec<Tensor<'_>>, Vec<TensorMut<'_>>)> {
        self.buffers.tensors()
    }

    /// Completes the call on another thread, and returns at once.
    pub fn complete(self, outcome: Result<()>) {
        threads::spawn(move || self.complete_here(outcome));
    }

    /// Completes the call on this thread. XLA runs the rest of the device's program inside this
    /// function, so it may block for long: nothing else may depend on the thread.
    pub fn complete_here(mut self, outcome: Result<()>) {
        self.outcome = Some(outcome);
    }
}

/// Sets the future, exactly once.
impl Drop for Deferred {
    fn drop(&mut self) {
        let abandoned = || Err(Error::Internal("the call was abandoned".into()));
        let outcome = self.outcome.take().unwrap_or_else(abandoned);
        let (api, future) = (self.api, self.future);
        // SAFETY: the future lives until it is set, which happens only here; XLA takes the error.
        // Both functions fail only on a wrong struct size, and there is nobody left to tell.
        unsafe {
            match outcome.map_err(|error| api.error(&error.during(self.operation))) {
                Ok(()) => drop(invoke!(api, XLA_FFI_Future_SetAvailable(future))),
                Err(error) => drop(invoke!(api, XLA_FFI_Future_SetError(future, error))),
            }
        }
        NUM_DEFERRED.fetch_sub(1, SeqCst);
    }
}
