//! The identity of a custom call within a compiled program.
//!
//! An attribute cannot give it, because XLA repeats attributes when it inlines a function or
//! unrolls a loop. XLA does instantiate each copy once, for all devices of the process.
//!
//! A GPU runs its calls in order, so it needs only to tell launches apart. There each launch takes
//! a new site number in XLA's initialize stage, which runs on the thread that then makes the
//! launch's calls.

use std::cell::{Cell, UnsafeCell};
use std::ffi::c_void;
use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering};

use super::api::{Api, invoke};
use super::sys;
use crate::Result;

/// The name under which Python registers [`site_type`].
pub const SITE_TYPE_NAME: &str = "moeway_site";

struct SiteType {
    id: UnsafeCell<sys::XLA_FFI_TypeId>,
    info: sys::XLA_FFI_TypeInfo,
}

// SAFETY: XLA writes the id once, on import and before any handler is registered; from then on
// both fields are only read.
unsafe impl Sync for SiteType {}

static SITE_TYPE: SiteType = SiteType {
    id: UnsafeCell::new(sys::XLA_FFI_TypeId { type_id: 0 }),
    info: sys::XLA_FFI_TypeInfo {
        struct_size: size_of::<sys::XLA_FFI_TypeInfo>(),
        extension_start: ptr::null_mut(),
        deleter: Some(delete),
    },
};

static NEXT_SITE: AtomicU64 = AtomicU64::new(1);

thread_local! {
    static GPU_SITE: Cell<u64> = const { Cell::new(0) };
}

/// Gives a new site number to the GPU launch that this thread is starting.
pub(super) fn assign_on_gpu() {
    GPU_SITE.set(NEXT_SITE.fetch_add(1, Ordering::Relaxed));
}

/// The site of the GPU launch that this thread is running.
pub(super) fn get_on_gpu() -> u64 {
    GPU_SITE.get()
}

/// The state is a number in the guise of a pointer, so there is nothing to free.
extern "C" fn delete(_state: *mut c_void) {}

/// The addresses of the state's type id and type info, for `jax.ffi.register_ffi_type`.
pub fn site_type() -> (*mut c_void, *mut c_void) {
    let info = ptr::from_ref(&SITE_TYPE.info).cast_mut();
    (SITE_TYPE.id.get().cast(), info.cast())
}

/// A number above every site that has been assigned so far.
pub fn next_site() -> u64 {
    NEXT_SITE.load(Ordering::Relaxed)
}

pub(super) fn type_id() -> sys::XLA_FFI_TypeId {
    // SAFETY: nothing writes the id once handlers are registered.
    unsafe { *SITE_TYPE.id.get() }
}

/// # Safety
///
/// `ctx` is the context of a live instantiate-stage frame.
pub(super) unsafe fn assign(api: Api, ctx: *mut sys::XLA_FFI_ExecutionContext) -> Result<()> {
    let state = ptr::without_provenance_mut(NEXT_SITE.fetch_add(1, Ordering::Relaxed) as usize);
    let (stage, type_id) = (sys::XLA_FFI_ExecutionStage_INSTANTIATE, SITE_TYPE.id.get());
    // SAFETY: the caller's promise; XLA never looks through the state pointer.
    unsafe { invoke!(api, XLA_FFI_State_Set(ctx, stage, type_id, state)) }.map(drop)
}

/// # Safety
///
/// `ctx` is the context of a live execute-stage frame.
pub(super) unsafe fn get(api: Api, ctx: *mut sys::XLA_FFI_ExecutionContext) -> Result<u64> {
    let (stage, type_id) = (sys::XLA_FFI_ExecutionStage_INSTANTIATE, SITE_TYPE.id.get());
    // SAFETY: the caller's promise.
    let args = unsafe { invoke!(api, XLA_FFI_State_Get(ctx, stage, type_id)) };
    Ok(args?.state.addr() as u64)
}
