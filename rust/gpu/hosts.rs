//! Connects the GPUs of a job, as one world of PEs for each of its hosts.

use std::sync::Arc;

use super::join::Step;
use super::{GpuPe, HeapSize, Seat, join, self_check};
use crate::peers::topology::Topology;
use crate::peers::{Directory, HostId};
use crate::{Error, Result, ensure};

/// The GPUs of this process, once all of the job's are connected.
pub struct Connected {
    /// The host of each GPU of the job. A host's PEs are numbered in the order of the job's GPUs.
    pub topology: Topology,
    /// A PE for each seat, whose kernels have passed the self-check.
    pub pes: Vec<Arc<GpuPe>>,
}

/// Connects `seats`, which are numbered among all `num_gpus` of the job, to the others of their
/// host. Every process makes this call, and if any host cannot serve, all get the same error.
pub fn connect(directory: &dyn Directory, seats: &[Seat], num_gpus: usize) -> Result<Connected> {
    for Seat { pe_idx, .. } in seats {
        ensure!(
            *pe_idx < num_gpus,
            "there is no GPU {pe_idx} among {num_gpus}"
        );
    }
    let step = Step(directory, seats, num_gpus);
    let (_, ids) = step.take("host", |_| {
        Ok(((), bytemuck::bytes_of(&HostId::own()?).to_vec()))
    })?;
    let topology = Topology::new(ids);
    let on_own_host = connect_host(directory, seats, &topology);
    if topology.num_hosts() > 1 {
        let outcome = on_own_host.as_ref().map_err(|error| {
            Error::Reported(error.to_string().replacen("of the job", "of its host", 1))
        });
        let size = HeapSize::for_verbs().exchange.to_string();
        let (_, sizes) = step.take("joined", |_| {
            outcome.clone().map(|_| ((), size.clone().into()))
        })?;
        // All heaps must have one size. Otherwise a call could fit on some hosts and fail on
        // others.
        if let Some(gpu) = sizes.iter().position(|size| *size != sizes[0]) {
            let [first, other] = [0, gpu].map(|gpu| String::from_utf8_lossy(&sizes[gpu]));
            return Err(Error::Reported(format!(
                "ranks disagree: heap_size is {first} on GPU 0 of the job, but {other} on GPU {gpu}"
            )));
        }
    }
    on_own_host.map(|pes| Connected { topology, pes })
}

fn connect_host(
    directory: &dyn Directory,
    seats: &[Seat],
    topology: &Topology,
) -> Result<Vec<Arc<GpuPe>>> {
    let Some(first) = seats.first() else {
        return Ok(Vec::new());
    };
    let host = topology.host_of(first.pe_idx);
    let (directory, members) = (OfHost(directory, host), topology.members(host));
    let seats = Vec::from_iter(seats.iter().map(|&seat| Seat {
        pe_idx: members.partition_point(|&member| member < seat.pe_idx),
        ..seat
    }));
    let pes = join(&directory, &seats, members.len(), HeapSize::for_verbs())?;
    self_check::on_first_connection(&directory, &pes)?;
    Ok(pes)
}

/// The part of the job's directory that one host uses.
struct OfHost<'a>(&'a dyn Directory, usize);

impl Directory for OfHost<'_> {
    fn publish(&self, key: &str, value: &[u8]) -> Result<()> {
        self.0.publish(&format!("host-{}/{key}", self.1), value)
    }

    fn lookup(&self, key: &str) -> Result<Option<Vec<u8>>> {
        self.0.lookup(&format!("host-{}/{key}", self.1))
    }
}
