//! What Python needs to trace the verbs: the config codec and the limits.

use pyo3::prelude::*;

use crate::core::codec::Wire;
use crate::core::config::{self, Config, Layout, Overflow};
use crate::core::fault;
use crate::cpu::kernels::element::Isa;
use crate::cpu::kernels::workers;
use crate::{Error, Result};

/// The attributes of `moeway._config.Config` that reach the handlers.
#[derive(FromPyObject)]
struct PyConfig {
    num_ranks: usize,
    num_experts: usize,
    capacity: usize,
    alignment: usize,
    layout: String,
    on_overflow: String,
    weighted: bool,
    wire: Option<String>,
}

fn named<T: Copy>(field: &'static str, name: &str, options: [(&str, T); 2]) -> Result<T> {
    let found = options.iter().find(|(option, _)| *option == name);
    found.map(|&(_, value)| value).ok_or_else(|| Error::Config {
        field,
        problem: format!("is {name:?}, not {:?} or {:?}", options[0].0, options[1].0),
    })
}

#[pyfunction]
fn pack_config(config: PyConfig, num_groups: usize) -> Result<Vec<i32>> {
    let layouts = [("expert", Layout::Expert), ("rank", Layout::Rank)];
    let policies = [("error", Overflow::Error), ("drop", Overflow::Drop)];
    let wires = [("fp8", Wire::Fp8), ("fp4", Wire::Fp4)];
    let wire = config.wire.map(|wire| named("wire", &wire, wires));
    let config = Config {
        num_ranks: config.num_ranks,
        num_groups,
        num_experts: config.num_experts,
        capacity: config.capacity,
        alignment: config.alignment,
        layout: named("layout", &config.layout, layouts)?,
        on_overflow: named("on_overflow", &config.on_overflow, policies)?,
        weighted: config.weighted,
        wire: wire.transpose()?,
    };
    Ok(config.pack()?.into())
}

#[pyfunction]
fn describe_fault(packed_config: Vec<i32>, record: Vec<i32>) -> Result<String> {
    let error = fault::raise_packed(&Config::unpack(&packed_config)?, &record).err();
    Ok(error.map(|error| error.to_string()).unwrap_or_default())
}

#[pyfunction]
fn cpu_features() -> (&'static str, usize) {
    (Isa::detect().name(), workers::num_threads())
}

pub(super) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("MAX_DEVICES", config::MAX_DEVICES)?;
    module.add("MAX_EXPERTS", config::MAX_EXPERTS)?;
    module.add("MAX_TOP_K", config::MAX_TOP_K)?;
    module.add("MAX_ROWS", config::MAX_ROWS)?;
    module.add("MAX_BUFFER_BYTES", config::MAX_BUFFER_BYTES)?;
    module.add_function(wrap_pyfunction!(pack_config, module)?)?;
    module.add_function(wrap_pyfunction!(describe_fault, module)?)?;
    module.add_function(wrap_pyfunction!(cpu_features, module)?)
}
