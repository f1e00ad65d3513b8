//! What Python needs to trace the verbs: the config codec and the limits.

use pyo3::prelude::*;

use crate::Result;
use crate::core::config::{self, Config};
use crate::core::fault;
use crate::cpu::kernels::element::Isa;
use crate::cpu::kernels::workers;

/// Checks the fields of a config, in their order, and gives its packed form.
#[pyfunction]
fn pack_config(fields: Vec<i32>) -> Result<Vec<i32>> {
    Ok(Config::unpack(&[&[config::VERSION], &fields[..]].concat())?
        .pack()?
        .into())
}

/// The message for a fault record of the XLA back end, or an empty string if it holds no fault.
#[pyfunction]
fn describe_fault(packed_config: Vec<i32>, record: Vec<i32>) -> Result<String> {
    let error = fault::raise_packed(&Config::unpack(&packed_config)?, &record).err();
    Ok(error.map(|error| error.to_string()).unwrap_or_default())
}

/// The instruction set that the CPU's kernels use, and the number of threads that share a large
/// call.
#[pyfunction]
fn cpu_features() -> (&'static str, usize) {
    (Isa::detect().name(), workers::num_threads())
}

pub(super) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("MAX_DEVICES", config::MAX_DEVICES)?;
    module.add("MAX_EXPERTS", config::MAX_EXPERTS)?;
    module.add("MAX_TOP_K", config::MAX_TOP_K)?;
    module.add("MAX_LENDING_RANKS", config::MAX_LENDING_RANKS)?;
    module.add("MAX_ROWS", config::MAX_ROWS)?;
    module.add("MAX_BUFFER_BYTES", config::MAX_BUFFER_BYTES)?;
    add_functions!(module, pack_config, describe_fault, cpu_features);
    Ok(())
}
