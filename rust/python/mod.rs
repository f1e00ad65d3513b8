//! The private extension module, `moeway._native`. Its stub is `python/moeway/_native.pyi`.

/// Adds functions to a module.
macro_rules! add_functions {
    ($module:expr, $($function:ident),+) => {
        $($module.add_function(wrap_pyfunction!($function, $module)?)?;)+
    };
}

mod exit;
mod gpu;
mod hosts;
mod peers;
mod shmem;
mod verbs;

use std::ffi::c_void;
use std::ptr;
use std::time::Duration;

use pyo3::exceptions::{PyMemoryError, PyRuntimeError, PyTimeoutError, PyValueError};
use pyo3::prelude::*;

use crate::ffi::{self, Memory, Target};
use crate::{Error, settings};

impl From<Error> for PyErr {
    fn from(error: Error) -> Self {
        let message = error.to_string();
        match error.cause() {
            Error::Config { .. } | Error::Invalid(_) => PyValueError::new_err(message),
            Error::Exhausted { .. } => PyMemoryError::new_err(message),
            Error::Timeout { .. } => PyTimeoutError::new_err(message),
            _ => PyRuntimeError::new_err(message),
        }
    }
}

/// Wraps the address of a static or a function in the unnamed capsule that JAX expects.
fn capsule(py: Python<'_>, address: *mut c_void) -> PyResult<Bound<'_, PyAny>> {
    // SAFETY: `py` shows that the thread is attached to the interpreter, and the call returns a new
    // reference, or null with an exception set.
    unsafe {
        Bound::from_owned_ptr_or_err(py, pyo3::ffi::PyCapsule_New(address, ptr::null(), None))
    }
}

/// A target's name, whether its buffers are in host memory, and its handler.
type PyTarget<'py> = (&'static str, bool, Bound<'py, PyAny>);

#[pyfunction]
fn targets(py: Python<'_>) -> PyResult<Vec<PyTarget<'_>>> {
    let all = [
        crate::cpu::handlers::targets(),
        crate::cpu::released::targets(),
        crate::gpu::targets(),
        crate::shmem::targets(),
        crate::mori::cpu::targets(),
        crate::mori::gpu::targets(),
    ];
    let wrap = |target: Target| {
        let handler = capsule(py, target.handler as *mut c_void)?;
        Ok((target.name, target.memory == Memory::Host, handler))
    };
    all.into_iter().flatten().map(wrap).collect()
}

/// The name of the type in which XLA keeps the number of each custom call, and the capsules of its
/// id and its description. Python registers the type with them.
#[pyfunction]
fn site_type(py: Python<'_>) -> PyResult<(&'static str, Bound<'_, PyAny>, Bound<'_, PyAny>)> {
    let (id, info) = ffi::site_type();
    Ok((ffi::SITE_TYPE_NAME, capsule(py, id)?, capsule(py, info)?))
}

#[pyfunction]
fn get_settings() -> (f64, Option<usize>, Option<String>) {
    let now = settings::get();
    (now.timeout.as_secs_f64(), now.heap_size, now.interface)
}

#[pyfunction]
fn set_settings(timeout: f64, heap_size: Option<usize>, interface: Option<String>) -> PyResult<()> {
    let timeout = Duration::try_from_secs_f64(timeout)
        .map_err(|error| PyValueError::new_err(format!("timeout: {error}")))?;
    settings::update(|settings| {
        *settings = settings::Settings {
            timeout,
            heap_size,
            interface,
        }
    });
    Ok(())
}

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("VERSION", env!("CARGO_PKG_VERSION"))?;
    module.add("FFI_VERSION", ffi::API_VERSION)?;
    add_functions!(module, targets, site_type, get_settings, set_settings);
    gpu::register(module)?;
    peers::register(module)?;
    hosts::register(module)?;
    shmem::register(module)?;
    verbs::register(module)?;
    Ok(())
}
