//! Hands out offsets of a heap. The same calls give the same offsets, on every peer.

use std::collections::BTreeMap;

use crate::{Error, Result, ensure};

/// Blocks start on a cache line of their own.
const GRANULE: usize = 128;

/// A first-fit allocator. It keeps its books outside the heap, where no peer can damage them.
#[derive(Clone, Debug)]
pub struct Allocator {
    size: usize,
    /// The end of each free run, by its start. No two touch.
    free: BTreeMap<usize, usize>,
    /// The bytes that were asked for in each block, by its start.
    blocks: BTreeMap<usize, usize>,
}

impl Allocator {
    /// An allocator of the offsets below `size`.
    pub fn new(size: usize) -> Self {
        Self {
            size,
            free: BTreeMap::from([(0, size)]),
            blocks: BTreeMap::new(),
        }
    }

    /// The lowest offset that is a multiple of `alignment` and has `num_bytes` free.
    pub fn allocate(&mut self, num_bytes: usize, alignment: usize) -> Result<usize> {
        ensure!(
            alignment.is_power_of_two(),
            "the alignment must be a power of two, not {alignment}"
        );
        let place = |from: usize| {
            let start = from.checked_next_multiple_of(alignment)?;
            Some(start..start.checked_add(rounded(num_bytes)?)?)
        };
        let fit = self.free.iter().find_map(|(&from, &to)| {
            let block = place(from).filter(|block| block.end <= to)?;
            Some((from..to, block))
        });
        let Some((run, block)) = fit else {
            let last = self.blocks.last_key_value();
            let top = last.map_or(Some(0), |(start, &len)| Some(start + rounded(len)?));
            return Err(Error::Exhausted {
                requested: num_bytes,
                needed: top.and_then(place).map_or(usize::MAX, |block| block.end),
                size: self.size,
            });
        };
        self.free.remove(&run.start);
        let leftovers = [(run.start, block.start), (block.end, run.end)];
        self.free
            .extend(leftovers.into_iter().filter(|(from, to)| from < to));
        self.blocks.insert(block.start, num_bytes);
        Ok(block.start)
    }

    /// Takes back the block that starts at `offset`, and gives the bytes that it had.
    pub fn free(&mut self, offset: usize) -> Result<usize> {
        let num_bytes = self.blocks.remove(&offset).ok_or_else(|| {
            Error::Invalid(format!(
                "no allocated block starts at offset {offset} of the heap; was it freed already?"
            ))
        })?;
        let end = offset + rounded(num_bytes).unwrap_or_default();
        let end = self.free.remove(&end).unwrap_or(end);
        let before = self.free.range(..offset).next_back();
        let before = before.filter(|&(_, &to)| to == offset);
        self.free.insert(before.map_or(offset, |run| *run.0), end);
        Ok(num_bytes)
    }
}

/// Even an empty block takes room, so that it has an offset of its own.
fn rounded(num_bytes: usize) -> Option<usize> {
    num_bytes.max(1).checked_next_multiple_of(GRANULE)
}
