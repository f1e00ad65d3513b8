//! Which rank relays each batch, how long the batches are, and where their tokens went.

use std::collections::BTreeMap;

use super::Config;
use crate::Result;
use crate::core::config::Place;
use crate::core::plan::{self, NOWHERE, Slot, Tables, Tally};
use crate::core::verb::Sizes;
use crate::peers::Heap;

/// Which ranks share a host. Hosts are numbered in the order of their first ranks.
pub(super) struct Hosts {
    /// The ranks of each host, in ascending order.
    pub ranks: Vec<Vec<usize>>,
    /// Each rank's host, and its position there.
    places: Vec<(usize, usize)>,
}

impl Hosts {
    pub fn of(heap: &Heap) -> Result<Self> {
        let (mut numbers, mut ranks, mut places) = (BTreeMap::new(), Vec::new(), Vec::new());
        for rank in 0..heap.num_peers() {
            let host = *numbers.entry(heap.card(rank)?.host).or_insert(ranks.len());
            ranks.resize(numbers.len(), Vec::new());
            places.push((host, ranks[host].len()));
            ranks[host].push(rank);
        }
        Ok(Self { ranks, places })
    }

    pub fn host_of(&self, rank: usize) -> usize {
        self.places[rank].0
    }

    /// The ranks of the host of `rank`, itself included.
    pub fn neighbours(&self, rank: usize) -> &[usize] {
        &self.ranks[self.host_of(rank)]
    }

    /// The rank of `host` that holds the batch of `sender`.
    pub fn relay(&self, sender: usize, host: usize) -> usize {
        self.ranks[host][self.places[sender].1 % self.ranks[host].len()]
    }
}

/// Sorts a rank's tokens. Gives those of its batch for each host, and its row of the [`Census`].
pub(super) fn sort(config: &Config, hosts: &Hosts, ids: &[i32]) -> (Vec<Vec<i32>>, Vec<u32>) {
    let mut batches = vec![Vec::new(); hosts.ranks.len()];
    let mut counts = vec![0; config.world_size];
    let mut last_tokens = vec![-1; config.world_size];
    for (token, ids) in (0..).zip(ids.chunks_exact(config.top_k)) {
        for rank in ids.iter().filter_map(|&id| config.rank_of(id)) {
            counts[rank] += u32::from(std::mem::replace(&mut last_tokens[rank], token) != token);
            let batch = &mut batches[hosts.host_of(rank)];
            if batch.last() != Some(&token) {
                batch.push(token);
            }
        }
    }
    counts.extend(batches.iter().map(|batch| batch.len() as u32));
    (batches, counts)
}

/// What every rank knows of a dispatch, so that all lay out their memory alike.
pub(super) struct Census {
    /// The rows that each rank receives.
    pub num_rows: Vec<usize>,
    /// The tokens of each sender's batch for each host.
    pub batch_lens: Vec<Vec<usize>>,
}

impl Census {
    /// Reads the row of every rank, and names the first that would overflow.
    pub fn new(config: &Config, payloads: &[Vec<u8>]) -> Result<Self> {
        let (mut num_rows, mut batch_lens) = (vec![0; config.world_size], Vec::new());
        for payload in payloads {
            let words = payload.as_chunks().0.iter();
            let mut counts = words.map(|&word| u32::from_ne_bytes(word) as usize);
            for (total, count) in num_rows.iter_mut().zip(&mut counts) {
                *total += count;
            }
            batch_lens.push(counts.collect());
        }
        let capacity = config.capacity();
        match num_rows.iter().position(|&demand| demand > capacity) {
            Some(rank) => Err(config.overflow(rank, num_rows[rank])),
            None => Ok(Self {
                num_rows,
                batch_lens,
            }),
        }
    }
}

/// Where the tokens of one batch went on its host.
pub(super) struct Spread {
    pub sender: usize,
    /// The most rows of one token.
    width: usize,
    slots: Vec<Slot>,
}

impl Spread {
    /// Keeps each token's rows once, in the order of its slots.
    fn new(sender: usize, width: usize, top_k: usize, slots: &[Slot]) -> Self {
        let mut kept = Vec::with_capacity(slots.len() / top_k * width);
        for slots in slots.chunks_exact(top_k) {
            let start = kept.len();
            for slot in slots {
                if *slot != NOWHERE && !kept[start..].contains(slot) {
                    kept.push(*slot);
                }
            }
            kept.resize(start + width, NOWHERE);
        }
        Self {
            sender,
            width,
            slots: kept,
        }
    }

    /// The rank and the row of each copy of the token at `position` of the batch.
    pub fn rows(&self, position: usize) -> impl Iterator<Item = [usize; 2]> {
        let slots = self.slots[position * self.width..][..self.width].iter();
        let used = slots.take_while(|&&slot| slot != NOWHERE);
        used.map(|slot| slot.map(|number| number as usize))
    }
}

/// Plans a host's share of a dispatch from the `ids` of every sender's batch for it.
///
/// Gives the sender and the position in its batch of each of this rank's rows, and the spread of
/// each batch that this rank relays.
pub(super) fn spread(
    config: &Config,
    hosts: &Hosts,
    ids: &[&[i32]],
) -> Result<(Vec<[usize; 2]>, Vec<Spread>)> {
    let (layout, own, top_k) = (config.rank_layout(), config.rank, config.top_k);
    let host = hosts.host_of(own);
    let is_here = |id| config.rank_of(id).map(|rank| hosts.host_of(rank)) == Some(host);
    let count = |(sender, ids): (usize, &&[i32])| {
        let ids = Vec::from_iter(ids.iter().map(|&id| if is_here(id) { id } else { -1 }));
        Tally::count(&layout, Place::rank(sender), &ids, top_k)
    };
    let words: Vec<_> = ids.iter().enumerate().map(count).collect::<Result<_>>()?;
    let tallies = words.iter().map(|words| Tally::view(&layout, words));
    let tallies = tallies.collect::<Result<Vec<_>>>()?;

    let num_tokens = config.max_tokens;
    let (mut source, mut expert) = (vec![0; layout.capacity], vec![0; layout.capacity]);
    let (mut origins, mut spreads) = (Vec::new(), Vec::new());
    for sender in (0..ids.len()).filter(|&sender| hosts.relay(sender, host) == own) {
        let mut slots = vec![NOWHERE; ids[sender].len()];
        let tables = Tables {
            group_sizes: &mut [0],
            num_rows: &mut 0,
            demand: &mut 0,
            source: &mut source,
            expert: &mut expert,
            slots: &mut slots,
        };
        let sizes = Sizes { num_tokens, top_k };
        plan::fill(&layout, sizes, sender, &tallies, tables);
        let width = top_k.min(hosts.ranks[host].len());
        spreads.push(Spread::new(sender, width, top_k, &slots));
        if sender == own {
            let used = source.iter().map_while(|&at| usize::try_from(at).ok());
            origins.extend(used.map(|at| [at / num_tokens, at % num_tokens]));
        }
    }
    Ok((origins, spreads))
}

/// What one rank keeps of a dispatch, to undo it.
pub(super) struct Route {
    /// The number of the call, which is the same on all ranks.
    pub stamp: u64,
    pub census: Census,
    /// The tokens of this rank's batch for each host, in ascending order.
    pub batches: Vec<Vec<i32>>,
    /// The rank and the token that each of this rank's rows came from.
    pub sources: Vec<[usize; 2]>,
    /// The batches that this rank relayed, its own among them.
    pub spreads: Vec<Spread>,
}
