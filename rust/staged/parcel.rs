//! The copy of a device's offer that lies in its process's heap.
//!
//! A parcel is its stamp, and then each array of the offer in the form in which it travels. Rows
//! keep their positions, but only those that another rank reads are written.

use std::collections::HashSet;
use std::sync::atomic::{self, Ordering::SeqCst};

use super::board::NUM_RECEIPTS;
use super::ticket::{Locator, Ticket};
use super::world::{Device, World};
use crate::cpu::kernels::workers::Tasks;
use crate::cpu::kernels::{Offer, Participant, Rows};
use crate::peers::{Allocator, Segment};
use crate::{Error, Result, ensure};

/// The alignment of the arrays, and the room for the stamp.
pub const LINE: usize = 128;

/// The room for parcels in this process's heap.
pub struct Store {
    start: usize,
    allocator: Allocator,
    next_stamp: u64,
    receipts: HashSet<u64>,
}

impl Store {
    /// A store in the `size` bytes from offset `start`.
    pub fn new(start: usize, size: usize) -> Self {
        Self {
            start,
            allocator: Allocator::new(size),
            next_stamp: 1,
            receipts: HashSet::new(),
        }
    }

    /// A block with a receipt of its own.
    pub fn allocate(&mut self, len: usize) -> Result<Locator> {
        ensure!(
            self.receipts.len() < NUM_RECEIPTS,
            "{NUM_RECEIPTS} calls are in flight in this process, which is the limit"
        );
        let offset = self.start + self.allocator.allocate(len, LINE)?;
        // Receipts are taken in turn, so that a late release cannot meet a newer parcel's.
        let receipt = |stamp| stamp % NUM_RECEIPTS as u64;
        while !self.receipts.insert(receipt(self.next_stamp)) {
            self.next_stamp += 1;
        }
        let stamp = self.next_stamp;
        self.next_stamp += 1;
        Ok(Locator {
            offset: offset as u64,
            len: len as u64,
            stamp,
            receipt: receipt(stamp),
        })
    }
}

/// Makes the parcel of `participant`.
pub(super) fn pack(world: &World, participant: &Participant<'_>) -> Result<Locator> {
    let offer = participant.offer()?;
    let len = offer.iter().fold(LINE, |at, rows| {
        at.next_multiple_of(LINE) + rows.sent_bytes()
    });
    let locator = world.store.lock().allocate(len)?;
    let written = write(world, &locator, &offer, &participant.wanted_by_others()?);
    if written.is_err() {
        free(world, [locator])?;
    }
    written.map(|()| locator)
}

fn write(world: &World, locator: &Locator, offer: &Offer<'_>, wanted: &[bool]) -> Result<()> {
    let own = world.heap.own();
    let (offset, len) = (locator.offset as usize, locator.len as usize);
    own.reserve(offset, len)?;
    world.board().clear_receipt(locator.receipt)?;
    // SAFETY: the block was just allocated, and no ticket names it yet.
    let mut rest = unsafe { own.bytes_mut(offset + LINE, len - LINE) }?;
    let mut tasks = Tasks::default();
    for rows in offer {
        let (room, stride) = (rows.sent_bytes(), rows.sent(&[]).stride());
        let (out, after) = rest.split_at_mut(room.next_multiple_of(LINE).min(rest.len()));
        rest = after;
        tasks.push_rows(&mut out[..room], stride, stride, move |first_row, run| {
            let mut run = (first_row..).zip(run.chunks_exact_mut(stride));
            run.try_for_each(|(row, out)| {
                if wanted[row] {
                    rows.send(row, out)
                } else {
                    Ok(())
                }
            })
        });
    }
    tasks.run()?;
    own.word(offset)?.store(locator.stamp, SeqCst);
    Ok(())
}

/// The offset of `len` bytes that are freed together with the parcel of `ticket`, the device's own.
pub(super) fn annex(device: &Device<'_>, ticket: &Ticket, len: usize) -> Result<usize> {
    let mut store = device.world.store.lock();
    let offset = store.start + store.allocator.allocate(len, LINE)?;
    drop(store);
    let annex = Locator {
        offset: offset as u64,
        len: len as u64,
        ..ticket.parcel
    };
    device.ledger.lock().lend_with(&ticket.parcel, annex);
    device.world.heap.own().reserve(offset, len)?;
    Ok(offset)
}

/// Takes back the room of parcels that nobody reads any more.
pub(super) fn free(world: &World, parcels: impl IntoIterator<Item = Locator>) -> Result<()> {
    for parcel in parcels {
        let offset = parcel.offset as usize;
        world.heap.own().word(offset)?.store(0, SeqCst);
        let mut store = world.store.lock();
        let start = store.start;
        store.receipts.remove(&parcel.receipt);
        store.allocator.free(offset - start)?;
    }
    Ok(())
}

/// The offer in a peer's parcel. It has the arrays of `own`, of which the last may be of another
/// length.
///
/// # Safety
///
/// The parcel is not released while the offer lives.
pub(super) unsafe fn open<'a>(
    segment: &'a Segment,
    locator: &Locator,
    own: &Offer<'_>,
) -> Result<Offer<'a>> {
    check_stamp(segment, locator)?;
    let len = (locator.len as usize).saturating_sub(LINE);
    // SAFETY: the owner wrote the parcel before its ticket, and leaves it until it is released.
    let mut rest = unsafe { segment.bytes(locator.offset as usize + LINE, len) }?;
    let mut next = |(idx, rows): (usize, &Rows<'_>)| {
        let len = if idx + 1 < own.len() {
            rows.sent_bytes()
        } else {
            rest.len()
        };
        let bytes = rest.get(..len).unwrap_or_default();
        rest = rest.get(len.next_multiple_of(LINE)..).unwrap_or_default();
        rows.sent(bytes)
    };
    Ok(own.iter().enumerate().map(&mut next).collect())
}

/// Fails if a parcel has been freed, and so may have changed under the reads before this.
pub(super) fn check_stamp(segment: &Segment, locator: &Locator) -> Result<()> {
    atomic::fence(SeqCst);
    match segment.word(locator.offset as usize)?.load(SeqCst) == locator.stamp {
        true => Ok(()),
        false => Err(Error::Internal("a peer's rows were freed early".into())),
    }
}
