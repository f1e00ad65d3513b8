//! One rank's tokens, sorted into the queues.

use std::ops::Range;

use crate::core::config::{Config, Place};
use crate::core::fault::{bad_placement, bad_priority, unplaced};
use crate::{Error, Result, ensure};

/// Priorities arrive as integers that sort as the user's numbers do. This one stands for a NaN.
pub const NAN_PRIORITY: i32 = i32::MIN;

/// The operands of one rank's route. Those that the config leaves out are empty.
#[derive(Clone, Copy)]
pub struct Choices<'a, Id> {
    /// The expert of each slot.
    pub ids: &'a [Id],
    /// The slots of each token.
    pub top_k: usize,
    /// The expert of each bucket of each rank, or -1.
    pub placement: &'a [i32],
    /// The priority of each slot.
    pub priority: &'a [i32],
}

/// One rank's tokens in each queue. It is a view of an array of int32, so that it can travel
/// between processes. An *entry* is one token in one queue, however many of its slots ask for that
/// queue.
#[derive(Clone, Copy)]
pub struct Tally<'a> {
    /// Whether the operands held a fault that was not raised.
    pub(super) is_flagged: bool,
    /// The rank's `placement` operand, which the ranks compare.
    pub(super) placement: &'a [i32],
    /// The first entry of each queue, and the end of the last.
    starts: &'a [i32],
    /// The entry of each slot, or -1.
    pub(super) entries: &'a [i32],
    /// The token of each entry. They ascend within a queue.
    pub(super) tokens: &'a [i32],
    /// The highest priority among the slots of each entry, if there are priorities.
    pub(super) priorities: &'a [i32],
}

impl<'a> Tally<'a> {
    /// Checks a rank's operands, and gives the words that [`Self::view`] reads.
    pub fn count<Id: Copy + Into<i128>>(
        config: &Config,
        place: Place,
        choices: Choices<'_, Id>,
    ) -> Result<Vec<i32>> {
        let (num_slots, top_k) = (choices.ids.len(), choices.top_k.max(1));
        let mut words = [&[0], choices.placement].concat();
        let head_len = words.len();
        let tail_len = config.num_queues() + 1 + 2 * num_slots + choices.priority.len();
        words.resize(head_len + tail_len, 0);
        let (head, rest) = words.split_at_mut(head_len);
        let (starts, rest) = rest.split_at_mut(config.num_queues() + 1);
        let (entries, rest) = rest.split_at_mut(num_slots);
        let (tokens, priorities) = rest.split_at_mut(num_slots);

        match choices.find_queues(config, place, entries) {
            Some(_) if config.planning.flags_faults => head[0] = 1,
            Some(fault) => return Err(fault.on(place)),
            None => {}
        }
        // `entries` now holds the queue of each slot. Count the tokens in each queue.
        let mut last_tokens = vec![usize::MAX; config.num_queues()];
        for (token, queues) in entries.chunks(top_k).enumerate() {
            for queue in queues.iter().filter_map(|&it| usize::try_from(it).ok()) {
                starts[queue + 1] += i32::from(last_tokens[queue] != token);
                last_tokens[queue] = token;
            }
        }
        for queue in 0..config.num_queues() {
            starts[queue + 1] += starts[queue];
        }
        // Put each token in its queues, and replace the queue of each slot by its entry.
        let mut ends = starts.to_vec();
        last_tokens.fill(usize::MAX);
        for (token, slots) in entries.chunks_mut(top_k).enumerate() {
            for slot in slots.iter_mut().filter(|queue| **queue >= 0) {
                let queue = *slot as usize;
                ends[queue] += i32::from(last_tokens[queue] != token);
                last_tokens[queue] = token;
                *slot = ends[queue] - 1;
                tokens[*slot as usize] = token as i32;
            }
        }
        priorities.fill(NAN_PRIORITY);
        for (&priority, &entry) in choices.priority.iter().zip(&*entries) {
            if let Some(highest) = priorities.get_mut(entry as usize) {
                *highest = priority.max(*highest);
            }
        }
        Ok(words)
    }

    /// Reads the words of [`Self::count`].
    pub fn view(config: &Config, mut words: &'a [i32]) -> Result<Self> {
        let table_len = config.num_ranks * config.planning.num_placed;
        let fixed_len = 2 + table_len + config.num_queues();
        let num_arrays = 2 + usize::from(config.planning.prioritised);
        let num_slots = words.len().saturating_sub(fixed_len) / num_arrays;
        let mut take = |len| words.split_off(..len).unwrap_or_default();
        let tally = Self {
            is_flagged: take(1) == [1],
            placement: take(table_len),
            starts: take(config.num_queues() + 1),
            entries: take(num_slots),
            tokens: take(num_slots),
            priorities: take((num_arrays - 2) * num_slots),
        };
        let starts = tally.starts;
        ensure!(
            starts.first() == Some(&0)
                && starts.is_sorted()
                && starts[starts.len() - 1] as usize <= num_slots,
            "a rank's tally of expert ids is damaged"
        );
        Ok(tally)
    }

    /// Its entries in a queue.
    pub(super) fn queue(&self, queue: usize) -> Range<usize> {
        self.starts[queue] as usize..self.starts[queue + 1] as usize
    }

    /// Adds the number of its entries in each queue to `totals`.
    pub(super) fn add_to(&self, totals: &mut [usize]) {
        for (total, bounds) in totals.iter_mut().zip(self.starts.windows(2)) {
            *total += (bounds[1] - bounds[0]) as usize;
        }
    }
}

impl<Id: Copy + Into<i128>> Choices<'_, Id> {
    /// Writes the queue of each slot, or -1, and gives the first fault. A bad id counts as no
    /// expert, and a NaN counts as the lowest priority.
    fn find_queues(&self, config: &Config, place: Place, queues: &mut [i32]) -> Option<Error> {
        let (num_experts, num_placed) = (config.num_experts, config.planning.num_placed);
        let (mut fault, mut is_placed) = (None, vec![num_placed == 0; num_experts]);
        for (idx, &id) in self.placement.iter().enumerate() {
            match is_placed.get_mut(id as usize) {
                Some(is_placed) => *is_placed = true,
                None if id == -1 || fault.is_some() => {}
                None => {
                    fault = Some(bad_placement(
                        (idx / num_placed, idx % num_placed),
                        id,
                        num_experts,
                    ))
                }
            }
        }
        let experts_per_queue = (num_experts / config.num_queues()) as i32;
        let at = |idx| (idx / self.top_k, idx % self.top_k);
        for (idx, (queue, &id)) in queues.iter_mut().zip(self.ids).enumerate() {
            let id = id.into();
            let is_expert = (0..num_experts as i128).contains(&id);
            if is_expert && is_placed[id as usize] {
                *queue = id as i32 / experts_per_queue;
                continue;
            }
            *queue = -1;
            if id >= 0 && fault.is_none() {
                let (token, slot) = at(idx);
                fault = Some(match is_expert {
                    true => unplaced((token, slot), id as usize),
                    false => Error::ExpertId {
                        place,
                        token,
                        slot,
                        id,
                        num_experts,
                    },
                });
            }
        }
        let is_bad = |(&priority, &queue): (&i32, &i32)| priority == NAN_PRIORITY && queue >= 0;
        let first_nan = self.priority.iter().zip(&*queues).position(is_bad);
        fault.or(first_nan.map(|idx| bad_priority(at(idx))))
    }
}
