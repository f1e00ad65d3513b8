//! How GPUs become the PEs of one world, within a process or between those of a host.
//!
//! Each step is published with its outcome, so a failure on one PE is the same error on all.

use std::sync::Arc;

use super::{GpuCard, GpuHeap, GpuPe, HeapSize, kernels, watch};
use crate::gpu::driver::Device;
use crate::peers::{Directory, HostId};
use crate::{Error, Result, ensure};

/// A PE of this process that is to join.
#[derive(Clone, Copy)]
pub struct Seat {
    /// Its number in the world.
    pub pe_idx: usize,
    /// HIP's number for its GPU.
    pub ordinal: usize,
}

/// Gives each of `seats` a heap, and connects it to the others of the `num_pes`, which make this
/// call too. If the GPUs cannot serve, all get the same error.
pub fn join(
    directory: &dyn Directory,
    seats: &[Seat],
    num_pes: usize,
    size: HeapSize,
) -> Result<Vec<Arc<GpuPe>>> {
    for Seat { pe_idx, .. } in seats {
        ensure!(*pe_idx < num_pes, "there is no PE {pe_idx} among {num_pes}");
    }
    let step = Step(directory, seats, num_pes);

    let (_, hosts) = step.take("host", |_| {
        Ok(((), bytemuck::bytes_of(&HostId::own()?).to_vec()))
    })?;
    if let Some(pe) = hosts.iter().position(|host| *host != hosts[0]) {
        return Err(Error::SeveralHosts(pe));
    }

    let (heaps, cards) = step.take("card", |seat| {
        kernels::ensure_built()?;
        let heap = GpuHeap::new(Device::new(seat.ordinal)?, size)?;
        let card = heap.card().as_bytes().to_vec();
        Ok((heap, card))
    })?;

    // A heap must outlive the others' attempts to map it, even if its own PE fails.
    let _kept = Vec::from_iter(heaps.iter().map(GpuHeap::keep_alive));
    let mut heaps = heaps.into_iter();
    let (pes, _) = step.take("ready", |seat| {
        let heap = heaps
            .next()
            .ok_or_else(|| Error::Internal("a seat has no heap".into()))?;
        let cards = cards.iter().map(|bytes| GpuCard::from_bytes(bytes));
        let pe = GpuPe::connect(heap, seat.pe_idx, &cards.collect::<Result<Vec<_>>>()?)?;
        watch::start(&pe)?;
        Ok((pe, Vec::new()))
    })?;
    Ok(pes)
}

/// Work that every PE of a world does, and whose outcome all of them learn.
/// It holds the directory, the seats of this process, and the number of PEs.
pub(super) struct Step<'a>(pub &'a dyn Directory, pub &'a [Seat], pub usize);

impl Step<'_> {
    /// Runs `work` for each seat of this process. Each run gives a value to keep and bytes to
    /// publish. Returns the kept values, and the bytes of every PE of the world.
    pub fn take<T>(
        &self,
        topic: &str,
        mut work: impl FnMut(Seat) -> Result<(T, Vec<u8>)>,
    ) -> Result<(Vec<T>, Vec<Vec<u8>>)> {
        let &Self(directory, seats, num_pes) = self;
        let (topic, mut kept) = (&format!("gpu-{topic}"), Vec::new());
        for &seat in seats {
            let outcome = work(seat);
            directory.tell(
                topic,
                seat.pe_idx,
                outcome.as_ref().map(|(_, told)| &told[..]),
            )?;
            kept.extend(outcome.map(|(value, _)| value));
        }
        let hear = |pe| {
            let entry = directory.hear(topic, pe, &format!("the process of GPU {pe}"))?;
            Ok(entry.map_err(|problem| Error::Reported(format!("GPU {pe} of the job: {problem}"))))
        };
        // Every PE has finished the step before any acts on an error.
        let entries = (0..num_pes).map(hear).collect::<Result<Vec<_>>>()?;
        Ok((kept, entries.into_iter().collect::<Result<_>>()?))
    }
}
