//! What Python needs to connect the GPUs, and to say what is installed.

use std::collections::BTreeMap;
use std::path::PathBuf;

use pyo3::prelude::*;

use super::peers::PyDirectory;
use crate::gpu::driver::{self, Device};
use crate::gpu::self_check::{self, Depth};
use crate::gpu::{Seat, hosts, kernels, library, muster, world};
use crate::peers::{Directory, LocalDirectory};
use crate::{Error, Result};

/// Connects this process's GPUs, each given as its JAX id, its number in the job and its HIP
/// ordinal. On success it returns `None` and the host of each GPU of the job. If the GPUs cannot
/// serve, and every process has learnt so, it returns the reason and an empty list.
#[pyfunction]
fn rocm_connect(
    py: Python<'_>,
    gpus: Vec<(i32, usize, usize)>,
    num_gpus: usize,
    directory: Option<Py<PyAny>>,
) -> Result<(Option<String>, Vec<usize>)> {
    let directory: Box<dyn Directory> = match directory {
        Some(directory) => Box::new(PyDirectory(directory)),
        None => Box::new(LocalDirectory::default()),
    };
    let seats = Vec::from_iter(
        gpus.iter()
            .map(|&(_, pe_idx, ordinal)| Seat { pe_idx, ordinal }),
    );
    let connect = || {
        let hosts::Connected { topology, pes } = hosts::connect(&*directory, &seats, num_gpus)?;
        if let Some(seat) = seats.first() {
            muster::set_host(topology.host_of(seat.pe_idx));
        }
        world::install(gpus.iter().map(|gpu| gpu.0).zip(pes).collect());
        Ok((0..num_gpus).map(|gpu| topology.host_of(gpu)).collect())
    };
    match py.detach(connect) {
        Ok(hosts) => Ok((None, hosts)),
        Err(Error::Reported(reason)) => Ok((Some(reason), Vec::new())),
        Err(error) => Err(error.during("connecting the GPUs")),
    }
}

#[pyfunction]
fn rocm_set_numbers(numbers: BTreeMap<i32, u8>) {
    world::set_numbers(numbers);
}

/// How often the host has waited for each connected GPU.
#[pyfunction]
fn rocm_num_waits() -> Vec<u64> {
    Vec::from_iter(world::local().iter().map(|local| local.pe.num_waits()))
}

/// Runs the long self-check on the connected GPUs, and gives the number of calls that it compared
/// on each.
#[pyfunction]
fn rocm_sweep(py: Python<'_>) -> Result<Vec<usize>> {
    let pes = Vec::from_iter(world::local().iter().map(|local| local.pe.clone()));
    py.detach(|| self_check::run(&pes, Depth::Long))
}

/// Waits for the calls that are queued on the connected GPUs, and raises the first fault.
#[pyfunction]
fn rocm_settle(py: Python<'_>) -> Result<()> {
    // One fault is raised at a time, so that the next check finds any other.
    let check = |local: &world::Local| local.pe.await_recordings().and_then(|()| local.check());
    py.detach(|| world::local().iter().try_for_each(|local| check(local)))
}

/// Names the folders in which HIP is looked for, unless JAX has loaded it.
#[pyfunction]
fn rocm_set_library_folders(folders: Vec<PathBuf>) {
    driver::api::set_folders(folders);
}

#[pyfunction]
fn rocm_compiler() -> &'static str {
    kernels::compiler()
}

#[pyfunction]
fn rocm_set_blocking(blocking: bool) {
    world::set_blocking(blocking);
}

#[pyfunction]
fn rocm_is_blocking() -> bool {
    world::is_blocking()
}

#[pyfunction]
fn rocm_architectures() -> Result<Vec<&'static str>> {
    kernels::ensure_built().map(|()| kernels::architectures())
}

#[pyfunction]
fn rocm_bundle() -> &'static [u8] {
    kernels::bundle()
}

#[pyfunction]
fn rocm_bitcode(architecture: &str) -> Result<&'static [u8]> {
    library::bitcode(architecture)
}

#[pyfunction]
fn rocm_headers() -> Vec<(&'static str, &'static str)> {
    library::HEADERS.to_vec()
}

/// The library's name, its version, and whether it is the emulator.
#[pyfunction]
fn rocm_library() -> Result<(&'static str, (i32, i32), bool)> {
    driver::library().map(|library| (&*library.name, library.version, library.is_emulator))
}

#[pyfunction]
fn rocm_gpu_names() -> Result<Vec<String>> {
    (0..Device::count()?)
        .map(|ordinal| Device::new(ordinal)?.name())
        .collect()
}

#[pyfunction]
fn rocm_current_gpu() -> Result<usize> {
    Device::current().map(Device::ordinal)
}

pub(super) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    add_functions!(module, rocm_connect, rocm_sweep, rocm_settle);
    add_functions!(module, rocm_set_library_folders, rocm_compiler);
    add_functions!(module, rocm_set_blocking, rocm_architectures, rocm_bundle);
    add_functions!(module, rocm_bitcode, rocm_headers, rocm_current_gpu);
    add_functions!(module, rocm_library, rocm_gpu_names);
    add_functions!(module, rocm_set_numbers, rocm_num_waits, rocm_is_blocking);
    Ok(())
}
