//! The two ways to fit sizes into a budget, and the choice of a sender's rows by priority.

use std::cmp::Reverse;
use std::ops::Range;

/// Gives each of `sizes` what it asks for in turn, until the budget is spent.
pub(super) fn in_order(sizes: &mut [usize], mut budget: usize) {
    for size in sizes {
        *size = budget.min(*size);
        budget -= *size;
    }
}

/// Caps all of `sizes` at the highest level that fits the budget. What is then left of the budget
/// goes to the first sizes that were capped, one to each.
pub(super) fn evenly(sizes: &mut [usize], budget: usize) {
    let sum_under = |level: usize| sizes.iter().map(|&size| size.min(level)).sum::<usize>();
    if sum_under(usize::MAX) <= budget {
        return;
    }
    // Each step raises the level by sharing what is left among the sizes that are still above it.
    let (mut level, mut left) = (0, budget);
    loop {
        match left / sizes.iter().filter(|&&size| size > level).count() {
            0 => break,
            share => level += share,
        }
        left = budget - sum_under(level);
    }
    for size in sizes.iter_mut().filter(|size| **size > level) {
        *size = level + usize::from(left > 0);
        left = left.saturating_sub(1);
    }
}

/// Calls `keep` with the `num_kept` of `entries` that have the highest priorities, in their own
/// order. Among equals, and where there are no priorities, the earliest stay.
pub(super) fn for_each_kept(
    entries: Range<usize>,
    num_kept: usize,
    priorities: &[i32],
    keep: impl FnMut(usize),
) {
    if priorities.is_empty() || num_kept == entries.len() {
        return entries.take(num_kept).for_each(keep);
    }
    let key = |entry: &usize| (Reverse(priorities[*entry]), *entry);
    let first_cut = key(Vec::from_iter(entries.clone())
        .select_nth_unstable_by_key(num_kept, key)
        .1);
    entries
        .filter(|entry| key(entry) < first_cut)
        .for_each(keep);
}
