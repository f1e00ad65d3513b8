//! What a heap needs from Python: a directory, Ctrl-C, and notice of the exit.

use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::cpu::settle::{self, PythonThreads};
use crate::peers::{Directory, deadline};
use crate::{Error, Result};

/// Runs `work` in the interpreter, from any thread. `what` names it in an error.
pub(super) fn in_python<T>(
    what: &'static str,
    work: impl FnOnce(Python<'_>) -> PyResult<T>,
) -> Result<T> {
    let outcome = Python::try_attach(|py| work(py).map_err(|error| error.to_string()));
    let outcome = outcome.unwrap_or_else(|| Err("the interpreter is exiting".into()));
    outcome.map_err(|cause| Error::System { call: what, cause })
}

/// A Python object with the methods of `moeway._jax.private.Directory`.
pub(super) struct PyDirectory(pub Py<PyAny>);

impl Directory for PyDirectory {
    fn publish(&self, key: &str, value: &[u8]) -> Result<()> {
        in_python("telling the other processes of this one", |py| {
            let arguments = (key, PyBytes::new(py, value));
            self.0.call_method1(py, "publish", arguments).map(drop)
        })
    }

    fn lookup(&self, key: &str) -> Result<Option<Vec<u8>>> {
        in_python("looking for the other processes", |py| {
            self.0.call_method1(py, "lookup", (key,))?.extract(py)
        })
    }

    fn coordinator(&self) -> Result<Option<String>> {
        in_python("looking for the coordinator", |py| {
            let address = self.0.bind(py).getattr_opt("coordinator")?;
            address.map_or(Ok(None), |address| address.extract())
        })
    }
}

#[pyfunction]
fn end_waits_on_ctrl_c() {
    deadline::end_waits_on_ctrl_c();
}

#[pyfunction]
fn set_thread_census(census: Py<PyAny>) {
    settle::set_census(move || {
        let answer = in_python("listing threads", |py| census.call0(py)?.extract(py));
        let (ids, in_callback) = answer.unwrap_or_default();
        PythonThreads { ids, in_callback }
    });
}

#[pyfunction]
fn wind_down(py: Python<'_>) {
    py.detach(super::exit::wind_down);
}

pub(super) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(end_waits_on_ctrl_c, module)?)?;
    module.add_function(wrap_pyfunction!(set_thread_census, module)?)?;
    module.add_function(wrap_pyfunction!(wind_down, module)?)
}
