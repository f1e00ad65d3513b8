//! What the peers need from Python: the job, a directory, Ctrl-C, and notice of the exit.

use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::cpu::exchange::matcher;
use crate::cpu::settle::{CENSUS, Census};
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

/// The module `moeway._jax.census`, which knows what the interpreter and JAX are running.
struct PyCensus(Py<PyAny>);

impl PyCensus {
    /// Calls a function of the module. If that fails, as at exit, the answer is the default.
    fn ask<T: Default + for<'py> FromPyObjectOwned<'py, Error = PyErr>>(
        &self,
        question: &'static str,
    ) -> T {
        in_python(question, |py| {
            self.0.call_method0(py, question)?.extract(py)
        })
        .unwrap_or_default()
    }
}

impl Census for PyCensus {
    fn python_threads(&self) -> Vec<u32> {
        self.ask("python_threads")
    }

    fn is_in_callback(&self) -> bool {
        self.ask("is_in_callback")
    }

    fn has_other_launches(&self) -> bool {
        self.ask("has_other_launches")
    }
}

#[pyfunction]
fn set_census(census: Py<PyAny>) {
    CENSUS.get_or_init(|| Box::new(PyCensus(census)));
}

#[pyfunction]
fn set_job_describer(describe: Py<PyAny>) {
    matcher::set_describer(move || {
        in_python("asking JAX about the job", |py| {
            let (own, num_processes, directory) = describe.call0(py)?.extract(py)?;
            Ok((own, num_processes, Arc::new(PyDirectory(directory)) as _))
        })
    });
}

#[pyfunction]
fn wind_down(py: Python<'_>) {
    py.detach(super::exit::wind_down);
}

pub(super) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    add_functions!(module, end_waits_on_ctrl_c, set_census, set_job_describer);
    add_functions!(module, wind_down);
    Ok(())
}
