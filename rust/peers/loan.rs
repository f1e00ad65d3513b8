//! The blocks of its store that a peer lends to the others for one call.
//!
//! The blocks of a call form a [`Loan`]. Its first block holds a counter, to which each reader adds
//! one when it has finished. The owner never waits for that unless it runs out of room.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use parking_lot::Mutex;

use super::team::{LINE, Store, Team};
use crate::{Error, Result};

/// The blocks of one call. Once it is dropped and its readers have finished, their room is free.
pub struct Loan {
    team: Arc<Team>,
    blocks: Mutex<Vec<usize>>,
    /// The other peers that may read it. Clear this if none will, so that its room is freed at
    /// once.
    pub readers: Vec<usize>,
}

impl Loan {
    /// A loan with no blocks.
    pub fn new(team: Arc<Team>, readers: Vec<usize>) -> Self {
        Self {
            team,
            blocks: Mutex::default(),
            readers,
        }
    }

    /// Takes the block that holds the counter, and gives its offset. It must be the first.
    pub fn open(&self) -> Result<usize> {
        let counter = self.take(LINE)?;
        self.team.heap().own().word(counter)?.store(0, SeqCst);
        Ok(counter)
    }

    /// Takes a block, and gives its offset. If there is no room, it first waits until the loans of
    /// earlier calls have been released. If that wait fails, this peer gives up.
    pub fn take(&self, len: usize) -> Result<usize> {
        let (team, mut offset) = (&self.team, 0);
        let try_to_take = || {
            let Store {
                start,
                allocator,
                lent,
            } = &mut *team.store.lock();
            let is_read = |(blocks, readers): &mut (Vec<usize>, Vec<usize>)| {
                let counter = team.heap().own().word(blocks[0]);
                counter.is_ok_and(|counter| counter.load(SeqCst) as usize >= readers.len())
            };
            for block in lent.extract_if(.., is_read).flat_map(|(blocks, _)| blocks) {
                allocator.free(block - *start)?;
            }
            match allocator.allocate(len, LINE) {
                Err(Error::Exhausted { .. }) if !lent.is_empty() => return Ok(false),
                found => offset = *start + found?,
            }
            Ok(true)
        };
        let oldest_readers = || team.store.lock().lent.first().map(|loan| loan.1.clone());
        match team.wait(try_to_take, || oldest_readers().unwrap_or_default()) {
            Err(error @ Error::Exhausted { .. }) => return Err(error),
            outcome => team.or_give_up(outcome)?,
        }
        self.blocks.lock().push(offset);
        team.heap().own().reserve(offset, len).map(|()| offset)
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        let loan = (
            std::mem::take(self.blocks.get_mut()),
            std::mem::take(&mut self.readers),
        );
        if !loan.0.is_empty() {
            self.team.store.lock().lent.push(loan);
        }
    }
}
