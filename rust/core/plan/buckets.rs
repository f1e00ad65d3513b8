//! Which stretch of which queue each bucket of each rank is asked to hold.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;

use crate::core::config::Config;

/// One run of rows in a receive buffer. The default value is a bucket that is not in use.
#[derive(Clone, Default)]
pub(super) struct Bucket {
    /// The queue whose tokens it holds.
    pub queue: Option<usize>,
    /// The positions in that queue.
    pub stretch: Range<usize>,
}

impl Bucket {
    /// The blocks of `alignment` rows that it needs.
    pub fn num_blocks(&self, config: &Config) -> usize {
        self.stretch.len().div_ceil(config.alignment)
    }
}

/// The buckets that a placement `table` asks for. The replicas of an expert share its queue evenly,
/// in order.
pub(super) fn placed(table: &[i32], totals: &[usize]) -> Vec<Bucket> {
    let queue_of = |&id: &i32| Some(id as usize).filter(|&queue| queue < totals.len());
    let (mut num_replicas, mut num_seen) = (vec![0; totals.len()], vec![0; totals.len()]);
    for queue in table.iter().filter_map(queue_of) {
        num_replicas[queue] += 1;
    }
    let mut replica = |queue: usize| {
        let bound = |nth| totals[queue] * nth / num_replicas[queue];
        num_seen[queue] += 1;
        Bucket {
            queue: Some(queue),
            stretch: bound(num_seen[queue] - 1)..bound(num_seen[queue]),
        }
    };
    Vec::from_iter(
        table
            .iter()
            .map(|id| queue_of(id).map(&mut replica).unwrap_or_default()),
    )
}

/// The buckets without a placement. Each queue goes to the rank that owns it, except for the parts
/// that overloaded ranks lend to the spare buckets of others.
pub(super) fn owned(config: &Config, totals: &[usize]) -> Vec<Bucket> {
    let (num_owned, num_local) = (config.num_owned(), config.num_local_buckets());
    let mut buckets = vec![Bucket::default(); config.num_ranks * num_local];
    for (queue, &total) in totals.iter().enumerate() {
        buckets[queue / num_owned * num_local + queue % num_owned] = Bucket {
            queue: Some(queue),
            stretch: 0..total,
        };
    }
    if num_local > num_owned {
        lend(config, &mut buckets);
    }
    buckets
}

/// Moves rows from ranks that are over the limit to the spare buckets of ranks that have room, as
/// Walker's alias method levels probabilities. It counts in blocks of `alignment` rows, so that
/// cutting a queue adds no padding.
///
/// In each step, the rank with the most room borrows from the rank that is furthest over. A rank
/// borrows only once, so it needs no more spares than one rank owns experts.
///
/// The borrower takes just the lender's excess if the other ranks have room for all other excess.
/// Otherwise it takes more, up to all its room, and the lender then has room and borrows in its
/// turn. So no step brings the total room below the total excess, and with a spare for each owned
/// expert, every rank fits whenever the sum does. Ties go to the lowest rank or expert.
fn lend(config: &Config, buckets: &mut [Bucket]) {
    let (num_owned, num_local) = (config.num_owned(), config.num_local_buckets());
    let limit = config.lending_limit();
    let (mut overloaded, mut with_room) = (Ranking::default(), Ranking::default());
    for (rank, own) in buckets.chunks(num_local).enumerate() {
        let load: usize = own.iter().map(|bucket| bucket.num_blocks(config)).sum();
        overloaded.push(rank, load.saturating_sub(limit));
        with_room.push(rank, limit.saturating_sub(load));
    }
    while let (Some((lender, excess)), Some((borrower, room))) = (overloaded.pop(), with_room.pop())
    {
        let wanted = room.min(excess + overloaded.total.saturating_sub(with_room.total));
        let mut given = 0;
        for spare in borrower * num_local + num_owned..(borrower + 1) * num_local {
            let own = buckets[lender * num_local..][..num_owned].iter_mut();
            let fullest = own.min_by_key(|bucket| Reverse(bucket.num_blocks(config)));
            let Some(fullest) = fullest.filter(|it| given < wanted && !it.stretch.is_empty())
            else {
                break;
            };
            let num_blocks = fullest.num_blocks(config).min(wanted - given);
            let (cut, end) = (
                (fullest.num_blocks(config) - num_blocks) * config.alignment,
                fullest.stretch.end,
            );
            fullest.stretch.end = cut;
            buckets[spare] = Bucket {
                queue: fullest.queue,
                stretch: cut..end,
            };
            given += num_blocks;
        }
        overloaded.push(lender, excess.saturating_sub(given));
        with_room.push(lender, given.saturating_sub(excess));
    }
}

/// The ranks that have some excess, or some room, with the largest amount first.
#[derive(Default)]
struct Ranking {
    ranks: BinaryHeap<(usize, Reverse<usize>)>,
    total: usize,
}

impl Ranking {
    fn push(&mut self, rank: usize, amount: usize) {
        self.ranks
            .extend((amount > 0).then_some((amount, Reverse(rank))));
        self.total += amount;
    }

    fn pop(&mut self) -> Option<(usize, usize)> {
        let (amount, Reverse(rank)) = self.ranks.pop()?;
        self.total -= amount;
        Some((rank, amount))
    }
}
