//! What Python asks about hosts and the network between them.

use std::hint::black_box;
use std::time::Instant;

use pyo3::prelude::*;

use crate::core::config::Config;
use crate::core::plan::{Agreement, Choices, NOWHERE, Tables, Tally};
use crate::peers::HostId;
use crate::peers::topology::Topology;
use crate::peers::ucx::{self, Interface};
use crate::{Result, ensure};

#[pyfunction]
fn host_id() -> PyResult<Vec<u8>> {
    Ok(bytemuck::bytes_of(&HostId::own()?).to_vec())
}

#[pyfunction]
fn ucx_library(py: Python<'_>) -> PyResult<(&'static str, (u32, u32, u32))> {
    // Another thread may be loading it, and waiting for the interpreter's lock.
    let library = py.detach(ucx::library)?;
    Ok((&library.name, library.version))
}

#[pyfunction]
fn network_interfaces() -> PyResult<Vec<String>> {
    Ok(Interface::all()?.iter().map(Interface::to_string).collect())
}

#[pyfunction]
fn choose_interface(coordinator: Option<&str>) -> PyResult<String> {
    Ok(Interface::choose(coordinator)?.to_string())
}

/// The shortest time, in seconds over `rounds` tries, that the last rank of a group takes to work
/// out its tables and its relays. It lets the benchmark plan for more ranks than it can run. `ids`
/// are those of every rank.
#[pyfunction]
fn time_planning(
    packed_config: Vec<i32>,
    ids: Vec<Vec<i32>>,
    top_k: usize,
    ranks_per_host: usize,
    rounds: usize,
) -> Result<f64> {
    let config = Config::unpack(&packed_config)?;
    ensure!(
        ids.len() == config.num_ranks && top_k > 0 && ranks_per_host > 0,
        "the sizes do not fit the config"
    );
    let count = |rank: usize| {
        let choices = Choices {
            ids: &ids[rank],
            top_k,
            placement: &[],
            priority: &[],
        };
        Tally::count(&config, config.place(rank), choices)
    };
    let mut words = (0..ids.len()).map(count).collect::<Result<Vec<_>>>()?;
    let (rank, num_slots) = (ids.len() - 1, ids[ids.len() - 1].len());
    let num_tokens = num_slots / top_k;
    let mut best = f64::INFINITY;
    for _ in 0..rounds {
        let start = Instant::now();
        words[rank] = count(rank)?;
        let tallies = words.iter().map(|words| Tally::view(&config, words));
        let tallies = tallies.collect::<Result<Vec<_>>>()?;
        let agreement = Agreement::reach(&config, tallies)?;
        let mut slots = vec![NOWHERE; num_slots];
        let tables = Tables {
            group_sizes: &mut vec![0; config.num_local_buckets()],
            num_rows: &mut 0,
            demand: &mut 0,
            source: &mut vec![0; config.capacity],
            expert: &mut vec![0; config.capacity],
            slots: &mut slots,
            layout: &mut vec![0; config.num_ranks * config.num_local_buckets()],
            totals: &mut vec![0; config.num_queues()],
            status: &mut [0; 2],
        };
        tables.fill(&agreement, rank, num_tokens);
        let topology = Topology::new((0..ids.len()).map(|rank| rank / ranks_per_host));
        black_box(
            topology
                .outsiders(0)
                .map(|sender| topology.relay(sender, 0))
                .max(),
        );
        black_box(topology.tokens_by_host(&slots, top_k));
        best = best.min(start.elapsed().as_secs_f64());
    }
    Ok(best)
}

pub(super) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    ucx::ENVIRONMENT_GUARD.get_or_init(|| |work| _ = Python::try_attach(|_| work()));
    add_functions!(module, time_planning, host_id, ucx_library);
    add_functions!(module, network_interfaces, choose_interface);
    Ok(())
}
