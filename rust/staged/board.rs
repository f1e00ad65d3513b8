//! The start of each process's heap, where its peers leave word.

use std::sync::atomic::Ordering::SeqCst;

use bytemuck::Zeroable;

use super::ticket::{Locator, Text};
use crate::core::config::{MAX_DEVICES, Place};
use crate::peers::{Atomic, Heap};
use crate::{Error, Result};

/// The most parcels that a process can have lent at once.
pub const NUM_RECEIPTS: usize = 1 << 12;
/// A device's word holds its count of posts above its latest rank and group.
const FIELD_BITS: u32 = MAX_DEVICES.ilog2() + 1;

/// One more than the number of a process that has given up, or zero.
const QUITTER: usize = 0;
const RECEIPTS: usize = 128;
const POSTS: usize = RECEIPTS + 8 * NUM_RECEIPTS;

/// The boards of all processes, which have one layout.
#[derive(Clone, Copy)]
pub struct Board<'a> {
    pub heap: &'a Heap,
    pub num_devices: usize,
}

impl Board<'_> {
    /// The bytes of a board, in whole pages.
    pub fn num_bytes(num_processes: usize, num_devices: usize) -> usize {
        (POSTS + 8 * num_devices + num_processes * size_of::<Text>()).next_multiple_of(4096)
    }

    /// Tells every process that is connected how many posts `device` has made.
    pub fn announce(&self, device: usize, num_posts: u64, place: Place) {
        let group = place.group.map_or(0, |group| group + 1);
        let word = (num_posts << FIELD_BITS | group as u64) << FIELD_BITS | place.rank as u64;
        for (_, window) in self.heap.connected() {
            // A peer that is needed and cannot be reached is named by the gate.
            let _ = window.signal(POSTS + 8 * device, Atomic::Max(word));
        }
    }

    /// How many posts `device` has announced, and its place in the latest.
    pub fn posts_of(&self, device: usize) -> (u64, Option<Place>) {
        let word = self.read(POSTS + 8 * device);
        let field = |idx| (word >> (idx * FIELD_BITS)) as usize % (1 << FIELD_BITS);
        let (rank, group) = (field(0), field(1).checked_sub(1));
        let place = (word != 0).then_some(Place { rank, group });
        (word >> (2 * FIELD_BITS), place)
    }

    /// Sets the count of a receipt of this process to zero.
    pub fn clear_receipt(&self, receipt: u64) -> Result<()> {
        self.heap
            .own()
            .word(receipt_offset(receipt))?
            .store(0, SeqCst);
        Ok(())
    }

    /// Tells `process` that `num_readers` are done with a parcel of its.
    pub fn release(&self, process: usize, parcel: &Locator, num_readers: usize) -> Result<()> {
        let window = self.heap.window(process)?;
        window.signal(
            receipt_offset(parcel.receipt),
            Atomic::Add(num_readers as u64),
        )
    }

    /// How many readers are done with a parcel of this process.
    pub fn num_releases(&self, parcel: &Locator) -> u64 {
        self.read(receipt_offset(parcel.receipt))
    }

    /// Ends the job's exchanges after an error that only this process has. It will not join the
    /// gather that its peers expect, so any later call could meet the wrong one of theirs.
    pub fn give_up(&self, error: &Error) {
        let own_idx = self.heap.own_idx();
        if self.read(QUITTER) != 0 {
            return;
        }
        let note = Text::new(&error.to_string());
        let (expected, value) = (0, own_idx as u64 + 1);
        for (_, window) in self.heap.connected() {
            // A peer that cannot be told meets its own deadline.
            let _ = window
                .put(self.note_offset(own_idx), bytemuck::bytes_of(&note))
                .and_then(|()| window.signal(QUITTER, Atomic::CompareSwap { expected, value }));
        }
    }

    /// Fails if a process has given up.
    pub fn check(&self) -> Result<()> {
        let Some(quitter) = self.read(QUITTER).checked_sub(1) else {
            return Ok(());
        };
        let mut note = Text::zeroed();
        let (own, offset) = (self.heap.own_idx(), self.note_offset(quitter as usize));
        let window = self.heap.window(own)?;
        window.get(offset, bytemuck::bytes_of_mut(&mut note))?;
        Err(Error::Reported(format!(
            "{}. That left the processes out of step, so restart the job",
            note.read()
        )))
    }

    fn note_offset(&self, process: usize) -> usize {
        POSTS + 8 * self.num_devices + process * size_of::<Text>()
    }

    fn read(&self, offset: usize) -> u64 {
        let word = self.heap.own().word(offset);
        word.map_or(0, |word| word.load(SeqCst))
    }
}

fn receipt_offset(receipt: u64) -> usize {
    RECEIPTS + 8 * (receipt as usize % NUM_RECEIPTS)
}
