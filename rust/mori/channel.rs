//! What the calls of one rank share: its staging area, and its history.
//!
//! Each call opens with a [`Team::gather`](crate::shmem::Team::gather). After it, every rank has
//! finished the call before, so the staging areas are free, and all know how large they must be.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Weak};

use bytemuck::Zeroable;
use parking_lot::Mutex;

use super::Config;
use super::history::History;
use super::route::Hosts;
use crate::cpu::kernels::pages;
use crate::peers::Atomic;
use crate::shmem::{Handle, Pe};
use crate::{Error, Result, ensure};

const ALIGNMENT: usize = 128;

/// The state of one rank, from its first call until it is finalized.
pub(super) struct Channel {
    pe: Weak<Pe>,
    pub hosts: Hosts,
    /// Whether a dispatch or a combine is under way.
    pub is_busy: AtomicBool,
    /// The number of calls that have used the staging area, and the area.
    staging: Mutex<(u64, Option<Handle>)>,
    pub history: Mutex<History>,
}

impl Channel {
    /// The PE of this process that `config` names, and its channel.
    pub fn of(config: &Config) -> Result<(Arc<Pe>, Arc<Self>)> {
        static CHANNELS: Mutex<Vec<Arc<Channel>>> = Mutex::new(Vec::new());
        let (rank, world_size) = (config.rank, config.world_size);
        let mut pes = Pe::live();
        pes.retain(|pe| (pe.my_pe(), pe.n_pes()) == (rank, world_size));
        ensure!(
            pes.len() == 1,
            "the config says rank {rank} of {world_size}, but this process has {} such ranks; \
             call mori.jax.shmem_init_attr({rank}, {world_size}) once",
            pes.len()
        );
        let (pe, mut channels) = (pes.remove(0), CHANNELS.lock());
        channels.retain(|channel| channel.pe.strong_count() > 0);
        let is_own = |channel: &&Arc<Self>| channel.pe.as_ptr() == Arc::as_ptr(&pe);
        if let Some(channel) = channels.iter().find(is_own) {
            return Ok((pe, channel.clone()));
        }
        let channel = Arc::new(Self {
            pe: Arc::downgrade(&pe),
            hosts: Hosts::of(pe.team().heap())?,
            is_busy: AtomicBool::new(false),
            staging: Mutex::new((0, None)),
            history: Mutex::default(),
        });
        channels.push(channel.clone());
        Ok((pe, channel))
    }

    /// Gives all ranks a staging area with room for `plan`, which all have worked out alike.
    pub fn stage<'a>(&self, pe: &'a Pe, plan: &Plan) -> Result<Stage<'a>> {
        let (stamp, area) = &mut *self.staging.lock();
        let needed = plan.ends.iter().copied().max().unwrap_or(0);
        if let Some(outgrown) = area.take_if(|area| (area.num_bytes as usize) < needed) {
            pe.free(&outgrown)?;
        }
        let malloc = |num_bytes: usize| {
            let like = Handle {
                num_bytes: num_bytes as u64,
                ..Handle::zeroed()
            };
            pe.malloc(like, ALIGNMENT, "mori's staging area")
        };
        let area = match *area {
            Some(area) => area,
            None => *area.insert(malloc(needed.saturating_mul(2)).or_else(
                |error| match error {
                    Error::Exhausted { .. } => malloc(needed),
                    _ => Err(error),
                },
            )?),
        };
        *stamp += 1;
        Ok(Stage {
            pe,
            start: area.offset as usize,
            stamp: *stamp,
        })
    }
}

/// Hands out the offsets of one call in every rank's staging area.
pub(super) struct Plan {
    ends: Vec<usize>,
}

impl Plan {
    /// An area starts with a word for each [`Flag`] of each rank.
    pub fn new(num_ranks: usize) -> Self {
        let ends = vec![16 * num_ranks; num_ranks];
        Self { ends }
    }

    /// Takes room in the area of `rank` for arrays of `num_rows`, each with its stride.
    pub fn take<const N: usize>(
        &mut self,
        rank: usize,
        num_rows: usize,
        strides: [usize; N],
    ) -> Region<N> {
        let start = self.ends[rank].next_multiple_of(ALIGNMENT);
        let mut len = 0;
        let arrays = strides.map(|stride| {
            let first = usize::next_multiple_of(len, ALIGNMENT);
            len = first + num_rows * stride;
            (first, len)
        });
        self.ends[rank] = start + len;
        Region {
            rank,
            start,
            len,
            arrays,
        }
    }
}

/// Arrays that lie together in the staging area of one rank, and travel in one transfer.
#[derive(Clone, Copy)]
pub(super) struct Region<const N: usize> {
    pub rank: usize,
    start: usize,
    len: usize,
    /// Where each array starts and ends, from `start`.
    arrays: [(usize, usize); N],
}

/// What one rank tells another.
#[derive(Clone, Copy)]
pub(super) enum Flag {
    /// What it had to write to the other's area is there.
    Delivered = 0,
    /// Its own area is ready for its host to read.
    Readable = 1,
}

/// The staging areas, during one call.
pub(super) struct Stage<'a> {
    pe: &'a Pe,
    start: usize,
    pub stamp: u64,
}

impl<'a> Stage<'a> {
    /// Lets `fill` write a region: in place if it is mapped, and otherwise for one put.
    pub fn write<const N: usize>(
        &self,
        region: Region<N>,
        fill: impl FnOnce([&mut [u8]; N]) -> Result<()>,
    ) -> Result<()> {
        let window = self.pe.team().heap().window(region.rank)?;
        let (offset, len) = (self.start + region.start, region.len);
        let fill = |bytes: &mut [u8]| {
            let arrays = bytes.get_disjoint_mut(region.arrays.map(|(first, end)| first..end));
            fill(arrays.map_err(|error| Error::Internal(error.to_string()))?)
        };
        if let Some(segment) = window.mapped() {
            // SAFETY: a region has one writer, and nobody reads it until that one raises a flag.
            return fill(unsafe { segment.bytes_mut(offset, len) }?);
        }
        let mut words = vec![0_u64; len.div_ceil(8)];
        let bytes = &mut bytemuck::cast_slice_mut(&mut words)[..len];
        pages::prefer_huge(bytes);
        fill(bytes)?;
        window.put(offset, bytes)
    }

    /// The arrays of a region on this host, whose flag has been awaited.
    pub fn read<const N: usize>(&self, region: Region<N>) -> Result<[&'a [u8]; N]> {
        let segment = self.pe.team().heap().window(region.rank)?.mapped();
        let segment = segment.ok_or_else(|| Error::Internal("a neighbour is not mapped".into()))?;
        // SAFETY: its writer has finished, and it is not written again until this rank has come to
        // its next call.
        let bytes = unsafe { segment.bytes(self.start + region.start, region.len) }?;
        Ok(region.arrays.map(|(first, end)| &bytes[first..end]))
    }

    /// Raises this rank's `flag` on each of `ranks`, after what it has written to them.
    pub fn raise(&self, flag: Flag, ranks: &[usize]) -> Result<()> {
        let heap = self.pe.team().heap();
        let word = self.word(flag, heap.own_idx());
        let raise = |&rank| heap.window(rank)?.signal(word, Atomic::Set(self.stamp));
        ranks.iter().try_for_each(raise)
    }

    /// Waits for the `flag` of each of `ranks`.
    pub fn wait(&self, flag: Flag, ranks: &[usize]) -> Result<()> {
        (self.pe.team()).await_stamps(ranks, self.stamp, |rank| self.word(flag, rank))
    }

    fn word(&self, flag: Flag, rank: usize) -> usize {
        self.start + 8 * (2 * rank + flag as usize)
    }
}
