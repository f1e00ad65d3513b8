//! Checks on a routing that has been through the user's hands.

use super::Slot;
use crate::Result;
use crate::core::config::Config;
use crate::core::fault::made_elsewhere;
use crate::core::verb::Sizes;

/// The mark that Python puts in place of each slot's rank when it finds that another rank made the
/// routing. The slot's row then holds the bitwise complement of that rank.
const FOREIGN: i32 = -3;

/// Refuses slots that carry that mark.
pub fn check_maker(slots: &[Slot]) -> Result<()> {
    match slots.first() {
        Some(&[FOREIGN, row]) => Err(made_elsewhere(!row)),
        _ => Ok(()),
    }
}

/// A hash of the tables of the device at `device_idx`, or `None` if they name a rank or a row that
/// does not exist. Each row is added by the rank that holds it and taken away by the rank of its
/// token, so the hashes of tables that belong together add up to zero.
pub fn checksum(
    config: &Config,
    sizes: Sizes,
    device_idx: usize,
    source: &[i32],
    slots: &[Slot],
) -> Option<u64> {
    let rank = device_idx % config.num_ranks;
    let hash = |source: usize, to: usize, row: usize| {
        let exists = source < config.num_ranks * sizes.num_tokens
            && to < config.num_ranks
            && row < config.capacity;
        let mix = |word: u64| (word ^ word >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let holder = (device_idx - rank + to + 1) as u64;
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
