//! The entry point of every handler: the version handshake, the stages, and errors.

use std::ptr;

use super::api::{API_VERSION, Api};
use super::{Call, site, sys};
use crate::core::error::catch_panic;
use crate::{Error, Result};

/// Where the buffers of a handler's calls are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Memory {
    /// The handler is for the CPU platform, and takes the instantiate stage too.
    Host,
    /// The handler is for a GPU platform, and takes the initialize stage too.
    Device,
}

/// A handler, ready to be registered.
#[derive(Clone, Copy)]
pub struct Target {
    /// The custom call's target name. Exported programs store it, so it never changes.
    pub name: &'static str,
    /// Where its buffers are.
    pub memory: Memory,
    /// The function that serves every stage.
    pub handler: unsafe extern "C" fn(*mut sys::XLA_FFI_CallFrame) -> *mut sys::XLA_FFI_Error,
}

/// What a handler for a GPU platform may do besides executing.
#[derive(Clone, Copy, Default)]
pub struct Extras {
    /// Runs for each custom call of a launch, before XLA queues any work of that launch.
    pub initialize: Option<fn(Call<'_>) -> Result<()>>,
    /// Whether XLA may record the handler's work in a command buffer, and run that in its place.
    pub is_recordable: bool,
}

/// Makes a [`Target`] from its name, its [`Memory`], the operation that its errors name, a
/// `fn(Call) -> Result<()>`, and any [`Extras`].
#[macro_export]
macro_rules! target {
    ($name:expr, $memory:expr, $operation:expr, $execute:expr) => {
        $crate::target!($name, $memory, $operation, $execute, Default::default())
    };
    ($name:expr, $memory:expr, $operation:expr, $execute:expr, $extras:expr) => {{
        unsafe extern "C" fn handler(
            frame: *mut $crate::ffi::sys::XLA_FFI_CallFrame,
        ) -> *mut $crate::ffi::sys::XLA_FFI_Error {
            let (memory, operation, extras) = ($memory, $operation, $extras);
            let execute: fn($crate::ffi::Call<'_>) -> $crate::Result<()> = $execute;
            // SAFETY: XLA calls this with a live frame, on the platform that `memory` stands for.
            unsafe { $crate::ffi::enter(frame, memory, operation, execute, extras) }
        }
        $crate::ffi::Target {
            name: $name,
            memory: $memory,
            handler,
        }
    }};
}

/// Makes the [`Target`] of each verb from the start of their names, their [`Memory`], and a
/// `fn(Verb, Call) -> Result<()>`. The [`Extras`] may follow, with such a function to initialize.
#[macro_export]
macro_rules! verb_targets {
    ($prefix:literal, $memory:expr, $execute:expr) => {
        $crate::verb_targets!($prefix, $memory, $execute, |_, _| Ok(()), false)
    };
    ($prefix:literal, $memory:expr, $execute:expr, $initialize:expr, $is_recordable:expr) => {
        $crate::verb_targets!($prefix, $memory, [$execute, $initialize], $is_recordable;
            Route "route", Dispatch "dispatch", Combine "combine", Dot "dot")
    };
    ($prefix:literal, $memory:expr, $stages:expr, $is_recordable:expr;
        $($verb:ident $name:literal),*) => {{
        use $crate::core::verb::Verb;
        const STAGES: [fn(Verb, $crate::ffi::Call<'_>) -> $crate::Result<()>; 2] = $stages;
        [$($crate::target!(
            concat!($prefix, $name),
            $memory,
            Verb::$verb.name(),
            |call| STAGES[0](Verb::$verb, call),
            $crate::ffi::Extras {
                initialize: Some(|call| STAGES[1](Verb::$verb, call)),
                is_recordable: $is_recordable,
            }
        )),*]
    }};
}

/// Serves one call frame. No panic leaves it.
///
/// # Safety
///
/// `frame` is a live call frame of XLA's, whose buffers are in `memory`.
pub unsafe fn enter(
    frame: *mut sys::XLA_FFI_CallFrame,
    memory: Memory,
    operation: &'static str,
    execute: fn(Call<'_>) -> Result<()>,
    extras: Extras,
) -> *mut sys::XLA_FFI_Error {
    // SAFETY: the caller's promise. The table's version is checked before it is relied on.
    let (frame, api) = unsafe { (&mut *frame, Api::new((*frame).api)) };
    let outcome = catch_panic(|| {
        // SAFETY: a frame's extension is null or starts with the common header.
        if let Some(extension) = unsafe { frame.extension_start.as_ref() }
            && extension.type_ == sys::XLA_FFI_Extension_Metadata
        {
            // SAFETY: the type tag says which struct it is.
            unsafe { describe(frame.extension_start.cast(), memory, extras) };
            return Ok(());
        }
        api.check_version()?;
        match frame.stage {
            // SAFETY: the frame is live, and of this stage.
            sys::XLA_FFI_ExecutionStage_INSTANTIATE => unsafe { site::assign(api, frame.ctx) },
            sys::XLA_FFI_ExecutionStage_INITIALIZE if memory == Memory::Device => {
                site::assign_on_gpu();
                let Some(initialize) = extras.initialize else {
                    return Ok(());
                };
                // SAFETY: as below. This stage has the same buffers and attributes.
                initialize(unsafe { Call::new(frame, memory, operation) }?)
            }
            sys::XLA_FFI_ExecutionStage_EXECUTE => {
                // SAFETY: the caller's promise, and the two checks above.
                execute(unsafe { Call::new(frame, memory, operation) }?)
            }
            stage => Err(Error::Xla(format!("stage {stage} is not served"))),
        }
    });
    match outcome {
        // Given both an error and a future, XLA would free buffers that the future still guards.
        Err(error) if frame.future.is_null() => api.error(&error.during(operation)),
        _ => ptr::null_mut(),
    }
}

/// Answers the query that XLA makes as it registers a handler.
///
/// # Safety
///
/// `extension` is the metadata extension of a live frame.
unsafe fn describe(
    extension: *mut sys::XLA_FFI_Metadata_Extension,
    memory: Memory,
    extras: Extras,
) {
    // SAFETY: the caller's promise. `import moeway` refuses a JAX whose struct is shorter.
    let metadata = unsafe { &mut *(*extension).metadata };
    metadata.api_version = sys::XLA_FFI_Api_Version {
        struct_size: size_of::<sys::XLA_FFI_Api_Version>(),
        extension_start: ptr::null_mut(),
        major_version: API_VERSION.0,
        minor_version: API_VERSION.1,
    };
    metadata.traits = match extras.is_recordable {
        true => sys::XLA_FFI_HANDLER_TRAITS_COMMAND_BUFFER_COMPATIBLE,
        false => 0,
    };
    if memory == Memory::Host {
        metadata.state_type_id = site::type_id();
    }
}
