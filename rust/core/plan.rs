//! The routing plan: which row of which rank each slot of each token goes to.
//!
//! A *bucket* is a run of rows in a receive buffer: an expert's, or in the rank layout a whole
//! rank's. Each rank first sorts its own tokens into buckets ([`Tally::count`]). From the tallies
//! of its group it then works out its own tables ([`fill`]), in time linear in its slots, its
//! capacity, and ranks × buckets.

use crate::core::config::{Config, Overflow, Place};
use crate::core::verb::Sizes;
use crate::{Error, Result, ensure};

/// The destination rank of a slot, and its row there.
pub type Slot = [i32; 2];
/// A slot that has no expert, or was dropped.
pub const NOWHERE: Slot = [-1, -1];

/// One rank's tokens, sorted into buckets. It is a view of plain words, so that it can travel.
#[derive(Clone, Copy)]
pub struct Tally<'a> {
    /// Where each bucket starts in `tokens`, and where the last one ends.
    starts: &'a [i32],
    /// The bucket of each slot, or -1.
    buckets: &'a [i32],
    /// The tokens of each bucket in ascending order, each once.
    tokens: &'a [i32],
}

impl<'a> Tally<'a> {
    /// Sorts a rank's `[tokens, top_k]` ids into the words that [`Self::view`] reads.
    pub fn count<Id: Copy + Into<i128>>(
        config: &Config,
        place: Place,
        ids: &[Id],
        top_k: usize,
    ) -> Result<Vec<i32>> {
        let num_experts = config.num_experts;
        let num_buckets = num_buckets(config);
        let experts_per_bucket = (num_experts / num_buckets) as i32;
        let mut words = vec![0; num_buckets + 1 + 2 * ids.len()];
        let (starts, rest) = words.split_at_mut(num_buckets + 1);
        let (buckets, tokens) = rest.split_at_mut(ids.len());

        for (idx, (bucket, &id)) in buckets.iter_mut().zip(ids).enumerate() {
            let id = id.into();
            if id >= num_experts as i128 {
                let (token, slot) = (idx / top_k, idx % top_k);
                return Err(Error::ExpertId {
                    place,
                    token,
                    slot,
                    id,
                    num_experts,
                });
            }
            *bucket = if id < 0 {
                -1
            } else {
                id as i32 / experts_per_bucket
            };
        }
        number_slots(buckets, top_k, num_buckets, |_, _, bucket, position| {
            starts[bucket + 1] = position as i32 + 1;
        });
        for bucket in 0..num_buckets {
            starts[bucket + 1] += starts[bucket];
        }
        number_slots(buckets, top_k, num_buckets, |_, token, bucket, position| {
            tokens[starts[bucket] as usize + position] = token as i32;
        });
        Ok(words)
    }

    /// Reads the words of [`Self::count`].
    pub fn view(config: &Config, words: &'a [i32]) -> Result<Self> {
        let split = words.split_at_checked(num_buckets(config) + 1);
        let (starts, rest) = split.unwrap_or_default();
        let (buckets, tokens) = rest.split_at(rest.len() / 2);
        ensure!(
            starts.first() == Some(&0)
                && starts.is_sorted()
                && starts[starts.len() - 1] as usize <= tokens.len(),
            "a rank's tally of expert ids is damaged"
        );
        Ok(Self {
            starts,
            buckets,
            tokens,
        })
    }

    fn tokens(&self, bucket: usize) -> &'a [i32] {
        &self.tokens[self.starts[bucket] as usize..self.starts[bucket + 1] as usize]
    }
}

/// The tables of one rank, to be written in full by [`fill`].
pub struct Tables<'a> {
    /// The rows of each local bucket, with its padding, after drops.
    pub group_sizes: &'a mut [i32],
    /// The sum of `group_sizes`.
    pub num_rows: &'a mut i32,
    /// What `num_rows` would be with no limit, held to the largest int32.
    pub demand: &'a mut i32,
    /// For each row, `source_rank * num_tokens + token`, or -1.
    pub source: &'a mut [i32],
    /// For each row, its local bucket, or -1.
    pub expert: &'a mut [i32],
    /// Where each of this rank's slots goes.
    pub slots: &'a mut [Slot],
}

/// Under [`Overflow::Error`], names the first device of the mesh whose buffer is too small.
pub fn check_capacity(config: &Config, mesh: &[Tally<'_>]) -> Result<()> {
    if config.on_overflow == Overflow::Drop {
        return Ok(());
    }
    let sizes = mesh
        .chunks(config.num_ranks)
        .flat_map(|group| padded_sizes(config, group));
    let sizes: Vec<usize> = sizes.collect();
    for (device_idx, sizes) in sizes.chunks(config.num_local_buckets()).enumerate() {
        let demand = sizes.iter().sum();
        if demand > config.capacity {
            return Err(Error::Overflow {
                place: config.place(device_idx),
                demand,
                capacity: config.capacity,
            });
        }
    }
    Ok(())
}

/// Writes the tables of `rank`. Rows past the capacity are dropped.
pub fn fill(config: &Config, sizes: Sizes, rank: usize, group: &[Tally<'_>], out: Tables<'_>) {
    let (capacity, num_local) = (config.capacity, config.num_local_buckets());
    let padded = padded_sizes(config, group);
    let mut first_rows = vec![0; padded.len()];
    for bucket in (0..padded.len()).filter(|bucket| bucket % num_local != 0) {
        first_rows[bucket] = first_rows[bucket - 1] + padded[bucket - 1];
    }

    // What this rank receives.
    out.source.fill(-1);
    out.expert.fill(-1);
    let mut demand = 0;
    for (local, bucket) in (rank * num_local..(rank + 1) * num_local).enumerate() {
        let senders = group.iter().enumerate().flat_map(|(sender, tally)| {
            let base = (sender * sizes.num_tokens) as i32;
            tally.tokens(bucket).iter().map(move |token| base + token)
        });
        for (row, source) in (demand..capacity).zip(senders) {
            out.source[row] = source;
            out.expert[row] = local as i32;
        }
        out.group_sizes[local] = padded[bucket].min(capacity.saturating_sub(demand)) as i32;
        demand += padded[bucket];
    }
    *out.num_rows = demand.min(capacity) as i32;
    *out.demand = demand.try_into().unwrap_or(i32::MAX);

    // What it sends: in each bucket, its rows follow those of the lower ranks.
    for tally in &group[..rank] {
        for (bucket, first_row) in first_rows.iter_mut().enumerate() {
            *first_row += tally.tokens(bucket).len();
        }
    }
    out.slots.fill(NOWHERE);
    let buckets = group[rank].buckets;
    number_slots(buckets, sizes.top_k, padded.len(), |idx, _, bucket, nth| {
        let row = first_rows[bucket] + nth;
        if row < capacity {
            out.slots[idx] = [(bucket / num_local) as i32, row as i32];
        }
    });
}

/// A hash of the tables of the device at `mesh_idx`, or `None` if they name a rank or a row that
/// does not exist. Each row is added by the rank that holds it and taken away by the rank of its
/// token, so the hashes of tables that belong together add up to zero.
pub fn checksum(
    config: &Config,
    sizes: Sizes,
    mesh_idx: usize,
    source: &[i32],
    slots: &[Slot],
) -> Option<u64> {
    let rank = mesh_idx % config.num_ranks;
    let hash = |source: usize, to: usize, row: usize| {
        let exists = source < config.num_ranks * sizes.num_tokens
            && to < config.num_ranks
            && row < config.capacity;
        let mix = |word: u64| (word ^ word >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let holder = (mesh_idx - rank + to + 1) as u64;
        exists.then(|| mix(mix(mix((source << 32 | row) as u64) ^ holder)))
    };
    let mut sum = 0_u64;
    for (row, &source) in source.iter().enumerate() {
        if source >= 0 {
            sum = sum.wrapping_add(hash(source as usize, rank, row)?);
        }
    }
    for (token, slots) in (rank * sizes.num_tokens..).zip(slots.chunks(sizes.top_k.max(1))) {
        for (idx, slot @ &[to, row]) in slots.iter().enumerate() {
            if row >= 0 && !slots[..idx].contains(slot) {
                sum = sum.wrapping_sub(hash(token, to as usize, row as usize)?);
            }
        }
    }
    Some(sum)
}

fn num_buckets(config: &Config) -> usize {
    config.num_local_buckets() * config.num_ranks
}

/// The rows of every bucket of a group, rounded up to the alignment.
fn padded_sizes(config: &Config, group: &[Tally<'_>]) -> Vec<usize> {
    let mut sizes = vec![0; num_buckets(config)];
    for tally in group {
        for (size, bounds) in sizes.iter_mut().zip(tally.starts.windows(2)) {
            *size += (bounds[1] - bounds[0]) as usize;
        }
    }
    for size in &mut sizes {
        *size = size.next_multiple_of(config.alignment);
    }
    sizes
}

/// Calls `visit(slot_idx, token, bucket, position)` for each slot that has a bucket. The position
/// is the token's among the rank's tokens in that bucket, so repeated ids share one.
fn number_slots(
    buckets: &[i32],
    top_k: usize,
    num_buckets: usize,
    mut visit: impl FnMut(usize, usize, usize, usize),
) {
    let mut seen = vec![(usize::MAX, 0); num_buckets];
    for (token, slots) in buckets.chunks(top_k.max(1)).enumerate() {
        for (slot, &bucket) in slots.iter().enumerate() {
            let Ok(bucket) = usize::try_from(bucket) else {
                continue;
            };
            let (last_token, count) = &mut seen[bucket];
            *count += usize::from(*last_token != token);
            *last_token = token;
            visit(token * top_k + slot, token, bucket, *count - 1);
        }
    }
}
