//! XLA's table of functions, and errors in both directions.

use std::ffi::CString;
use std::ptr;

use super::sys;
use crate::{Error, Result};

/// The FFI version that the handlers declare, and the oldest that they accept. Declaring one
/// newer than the runtime's would break JAX's start-up.
pub const API_VERSION: (i32, i32) = (sys::XLA_FFI_API_MAJOR as i32, sys::XLA_FFI_API_MINOR as i32);

/// Calls a function of the table and gives back its argument struct. Each field that is named
/// gets the variable of that name, and the others are zero.
///
/// It must be used inside `unsafe`: the caller vouches for the pointers among the fields.
macro_rules! invoke {
    ($api:expr, $function:ident($($field:ident),* $(,)?)) => {{
        let function = (*$api.table()).$function;
        let mut args = $crate::ffi::api::zeroed_args(function);
        args.struct_size = size_of_val(&args);
        $(args.$field = $field;)*
        $api.call(stringify!($function), function, args)
    }};
}
pub(super) use invoke;

/// An entry of the table.
type Function<Args> = Option<unsafe extern "C" fn(*mut Args) -> *mut sys::XLA_FFI_Error>;

/// The argument struct of a function, with every field zero.
pub(super) fn zeroed_args<Args: Default>(_: Function<Args>) -> Args {
    Args::default()
}

/// XLA's table of functions.
#[derive(Clone, Copy)]
pub(super) struct Api(*const sys::XLA_FFI_Api);

// SAFETY: the table is an immutable static of XLA's, and its functions may be called on any thread.
unsafe impl Send for Api {}

impl Api {
    /// # Safety
    ///
    /// `table` is the `api` of a call frame. Only [`Self::check_version`] and [`Self::error`],
    /// which read the part that every version has, may be used until the check has passed.
    pub unsafe fn new(table: *const sys::XLA_FFI_Api) -> Self {
        Self(table)
    }

    pub fn table(self) -> *const sys::XLA_FFI_Api {
        self.0
    }

    /// Refuses a runtime whose structs may differ from the header's.
    pub fn check_version(self) -> Result<()> {
        // SAFETY: every version of the table starts with these fields.
        let (size, version) = unsafe { ((*self.0).struct_size, (*self.0).api_version) };
        let (major, minor) = (version.major_version, version.minor_version);
        let complete = size >= sys::XLA_FFI_Api_STRUCT_SIZE as usize;
        if major == API_VERSION.0 && minor >= API_VERSION.1 && complete {
            return Ok(());
        }
        Err(Error::Xla(format!(
            "this jaxlib has version {major}.{minor}, but moeway needs {}.{} or a later minor \
             version; upgrade whichever of the two is older",
            API_VERSION.0, API_VERSION.1
        )))
    }

    /// # Safety
    ///
    /// `function` is from this table, and `args` is valid for it.
    pub unsafe fn call<Args>(
        self,
        name: &str,
        function: Function<Args>,
        mut args: Args,
    ) -> Result<Args> {
        let function = function.ok_or_else(|| Error::Xla(format!("{name} is missing")))?;
        // SAFETY: the caller's promise.
        let error = unsafe { function(&mut args) };
        if error.is_null() {
            return Ok(args);
        }
        // The call that would give the error's text changed its struct after FFI 0.3.
        let mut destroy = sys::XLA_FFI_Error_Destroy_Args {
            struct_size: size_of::<sys::XLA_FFI_Error_Destroy_Args>(),
            extension_start: ptr::null_mut(),
            error,
        };
        // SAFETY: the table is complete, and the error is ours to destroy.
        unsafe { (*self.0).XLA_FFI_Error_Destroy.map(|f| f(&mut destroy)) };
        Err(Error::Xla(format!("{name} failed")))
    }

    /// Makes an error for XLA to own.
    pub fn error(self, error: &Error) -> *mut sys::XLA_FFI_Error {
        let message = CString::new(error.to_string().replace('\0', " ")).unwrap_or_default();
        // JAX turns some codes, INVALID_ARGUMENT among them, into ValueError on some paths only.
        let errc = match error.cause() {
            Error::Timeout { .. } => sys::XLA_FFI_Error_Code_DEADLINE_EXCEEDED,
            Error::Internal(_) => sys::XLA_FFI_Error_Code_INTERNAL,
            _ => sys::XLA_FFI_Error_Code_FAILED_PRECONDITION,
        };
        let mut args = sys::XLA_FFI_Error_Create_Args {
            struct_size: size_of::<sys::XLA_FFI_Error_Create_Args>(),
            extension_start: ptr::null_mut(),
            message: message.as_ptr(),
            errc,
        };
        // SAFETY: every version has this function first, and it copies the message.
        unsafe { (*self.0).XLA_FFI_Error_Create.map(|f| f(&mut args)) }.unwrap_or(ptr::null_mut())
    }
}
