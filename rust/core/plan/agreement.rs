//! The part of the plan that every device works out alike, from the lengths in the tallies.

use std::ops::Range;

use super::buckets::{self, Bucket};
use super::{Tally, trim};
use crate::core::config::{Config, Overflow};
use crate::core::fault::unlike_placement;
use crate::{Error, Result};

/// The buckets of every device of the mesh.
pub struct Agreement<'a> {
    pub(super) config: Config,
    /// The tally of each device.
    pub(super) tallies: Vec<Tally<'a>>,
    /// The length of each queue, for each expert group.
    pub(super) totals: Vec<Vec<usize>>,
    /// The buckets of the whole mesh: those of the first device, then those of the second, and so
    /// on.
    pub(super) buckets: Vec<Bucket>,
    /// The rows that each of those gets, with its padding.
    pub(super) sizes: Vec<usize>,
    /// The rows that each device would need so as to drop nothing.
    pub(super) demands: Vec<usize>,
    /// Whether no device has met a fault.
    pub(super) is_ok: bool,
}

/// What one rank sends to one bucket.
pub(super) struct Share {
    /// The entries of its tally that ask for the bucket.
    pub entries: Range<usize>,
    /// How many of them get a row.
    pub num_kept: usize,
    /// The rows of the bucket that come before theirs.
    pub offset: usize,
}

impl<'a> Agreement<'a> {
    /// Lays out the receive buffer of every device. An overflow, or placements that differ, show
    /// only here, where all tallies are known, and the first such fault is raised. If the config
    /// flags faults it is only noted, and an expert group whose placements differ routes nothing.
    pub fn reach(config: &Config, tallies: Vec<Tally<'a>>) -> Result<Self> {
        let (mut fault, mut totals, mut buckets) = (None, Vec::new(), Vec::new());
        for (group_idx, group) in tallies.chunks(config.num_ranks).enumerate() {
            let mut own_totals = vec![0; config.num_queues()];
            group.iter().for_each(|tally| tally.add_to(&mut own_totals));
            let difference = first_difference(config, group_idx, group);
            buckets.extend(match group[0].placement {
                [] => buckets::owned(config, &own_totals),
                table if difference.is_some() => vec![Bucket::default(); table.len()],
                table => buckets::placed(table, &own_totals),
            });
            totals.push(own_totals);
            fault = fault.or(difference);
        }

        let (capacity, alignment) = (config.capacity, config.alignment);
        let mut sizes = Vec::from_iter(buckets.iter().map(|bucket| bucket.num_blocks(config)));
        let mut demands = Vec::new();
        for (device_idx, own) in sizes.chunks_mut(config.num_local_buckets()).enumerate() {
            let demand = own.iter().sum::<usize>() * alignment;
            if demand > capacity && config.on_overflow == Overflow::Error {
                let place = config.place(device_idx);
                fault.get_or_insert(Error::Overflow {
                    place,
                    demand,
                    capacity,
                });
            }
            match config.on_overflow {
                Overflow::Drop => trim::in_order(own, capacity / alignment),
                Overflow::Error | Overflow::Trim => trim::evenly(own, capacity / alignment),
            }
            own.iter_mut().for_each(|size| *size *= alignment);
            demands.push(demand);
        }
        let is_ok = fault.is_none() && !tallies.iter().any(|tally| tally.is_flagged);
        match fault {
            Some(fault) if !config.planning.flags_faults => Err(fault),
            _ => Ok(Self {
                config: *config,
                tallies,
                totals,
                buckets,
                sizes,
                demands,
                is_ok,
            }),
        }
    }

    /// What each rank of the expert group sends to the bucket at `idx` of [`Self::buckets`].
    pub(super) fn shares(&self, idx: usize) -> Vec<Share> {
        let (Bucket { queue, stretch }, num_ranks) = (&self.buckets[idx], self.config.num_ranks);
        let Some(queue) = *queue else {
            return Vec::new();
        };
        let first = idx / self.config.num_local_buckets() / num_ranks * num_ranks;
        let mut position = 0;
        let asked = Vec::from_iter(self.tallies[first..][..num_ranks].iter().map(|tally| {
            let entries = tally.queue(queue);
            position += entries.len();
            within(stretch, position - entries.len(), entries)
        }));
        let mut sizes = Vec::from_iter(asked.iter().map(Range::len));
        match self.config.on_overflow {
            Overflow::Drop => trim::in_order(&mut sizes, self.sizes[idx]),
            Overflow::Error | Overflow::Trim => trim::evenly(&mut sizes, self.sizes[idx]),
        }
        let mut end = 0;
        let shares = asked.into_iter().zip(sizes).map(|(entries, num_kept)| {
            end += num_kept;
            Share {
                entries,
                num_kept,
                offset: end - num_kept,
            }
        });
        shares.collect()
    }

    /// What one device sends to that bucket. The device's entries start at `position` of the
    /// bucket's queue. The other ranks' tallies are read only if the bucket has to drop rows.
    pub(super) fn share(
        &self,
        idx: usize,
        device_idx: usize,
        queue: usize,
        position: usize,
    ) -> Share {
        let stretch = &self.buckets[idx].stretch;
        let entries = within(stretch, position, self.tallies[device_idx].queue(queue));
        if stretch.len() > self.sizes[idx] && !entries.is_empty() {
            return self
                .shares(idx)
                .swap_remove(device_idx % self.config.num_ranks);
        }
        Share {
            num_kept: entries.len(),
            entries,
            offset: position.saturating_sub(stretch.start),
        }
    }
}

/// Those of `entries`, which start at `position` of their queue, that lie in `stretch`.
fn within(stretch: &Range<usize>, position: usize, entries: Range<usize>) -> Range<usize> {
    let entry_at = |at: usize| entries.start + at.saturating_sub(position).min(entries.len());
    entry_at(stretch.start)..entry_at(stretch.end)
}

/// The first entry in which a rank's placement is not that of the first rank of its group.
fn first_difference(config: &Config, group_idx: usize, group: &[Tally<'_>]) -> Option<Error> {
    let (expected, width) = (group[0].placement, config.planning.num_placed);
    let rank = group.iter().position(|tally| tally.placement != expected)?;
    let found = group[rank].placement;
    let idx = found.iter().zip(expected).position(|(a, b)| a != b)?;
    let place = config.place(group_idx * config.num_ranks + rank);
    Some(unlike_placement(
        place,
        (idx / width, idx % width),
        found[idx],
        expected[idx],
    ))
}
