//! Messages between the peers of a heap.
//!
//! Each peer's segment has a ring of bytes for every other peer to write into. The owner copies
//! what has arrived into a table, where a message waits under the identity of its call until that
//! call takes it. So calls may come in any order, and no call holds up another's messages.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use bytemuck::{Pod, Zeroable};
use parking_lot::Mutex;

use super::heap::Heap;
use super::window::{Atomic, Window};
use crate::{Error, Result};

/// A *lane* is the part of a segment that one other peer writes: two counters and a ring. This
/// counter holds the bytes that the other peer has written into the ring.
const WRITTEN: usize = 0;
/// This counter is for the opposite direction. It holds the bytes of this peer's that the other
/// peer has read, and so says how much room there is to send more.
const FREED: usize = 64;
const RING: usize = 128;
const RING_BYTES: usize = LANE_BYTES - RING;
/// The room that a segment keeps for each peer.
pub const LANE_BYTES: usize = 16 << 10;

/// Identifies one step of one call. Every peer that takes part works out the same value.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
#[repr(C)]
pub struct CallId {
    /// A hash of the devices of the mesh. It is zero for the calls of a whole team.
    pub mesh: u64,
    /// How many launches, or calls of the team, came before on that mesh.
    pub launch: u64,
    /// A hash of the calls of the program. It is zero for what concerns the whole launch.
    pub program: u32,
    /// The number of the custom call within its program.
    pub site: u32,
    /// How many times the launch has passed that site before.
    pub iteration: u32,
    /// Tells the messages of one call apart. It is zero for the meeting that opens the call.
    pub step: u32,
}

impl CallId {
    /// The lowest id that any call of the same launch can have.
    pub fn of_launch(self) -> Self {
        Self {
            mesh: self.mesh,
            launch: self.launch,
            ..Self::default()
        }
    }
}

/// What precedes the bytes of a message in a ring.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Envelope {
    id: CallId,
    len: u64,
}

/// The messages of one peer that have arrived and have not been taken.
pub type Arrived = BTreeMap<CallId, Vec<u8>>;

/// The traffic with one peer, in both directions.
#[derive(Default)]
struct Lane {
    /// The bytes for which the peer's ring has had no room yet.
    unsent: Vec<u8>,
    num_sent: usize,
    /// The start of a message whose end has yet to arrive.
    partial: Vec<u8>,
    num_read: usize,
    /// What the peer was last told of `num_read`.
    num_freed: usize,
    arrived: Arrived,
}

/// One peer's end of the messages. No method waits for another peer to make a call, though a send
/// to another host may wait for the network.
pub struct Mail {
    heap: Arc<Heap>,
    /// The offset of the first lane, in every segment.
    start: usize,
    lanes: Vec<Mutex<Lane>>,
}

impl Mail {
    /// Uses [`LANE_BYTES`] for each peer, from offset `start`.
    pub fn new(heap: Arc<Heap>, start: usize) -> Self {
        let lanes = (0..heap.num_peers()).map(|_| Mutex::default()).collect();
        Self { heap, start, lanes }
    }

    /// Sends a message to a peer that is connected, or to this one. What does not fit in the
    /// peer's ring goes with a later [`Self::flush`].
    pub fn send(&self, peer: usize, id: CallId, bytes: &[u8]) -> Result<()> {
        let mut lane = self.lanes[peer].lock();
        if peer == self.heap.own_idx() {
            lane.arrived.insert(id, bytes.to_vec());
            self.heap.own().doorbell().ring();
            return Ok(());
        }
        let len = bytes.len() as u64;
        lane.unsent
            .extend(bytemuck::bytes_of(&Envelope { id, len }));
        lane.unsent.extend(bytes);
        drop(lane);
        self.flush(peer).map(drop)
    }

    /// Sends as many of the waiting bytes as the peer has room for. Returns whether none are left.
    pub fn flush(&self, peer: usize) -> Result<bool> {
        let (mut lane, theirs) = (self.lanes[peer].lock(), self.lane(self.heap.own_idx()));
        while !lane.unsent.is_empty() {
            let in_use = lane.num_sent.saturating_sub(self.word(peer, FREED)?);
            let at = lane.num_sent % RING_BYTES;
            let len = lane.unsent.len().min(RING_BYTES - in_use.max(at));
            if len == 0 {
                return Ok(false);
            }
            let (window, total) = (self.heap.window(peer)?, lane.num_sent + len);
            let put = window.put(theirs + RING + at, &lane.unsent[..len]);
            match put.and_then(|()| window.signal(theirs + WRITTEN, Atomic::Set(total as u64))) {
                // Leave the death to be reported by the wait for this peer, which knows its rank.
                Err(Error::Died(_)) => return Ok(false),
                outcome => outcome?,
            }
            lane.unsent.drain(..len);
            lane.num_sent = total;
        }
        Ok(true)
    }

    /// Reads the new messages of `peer`. Then it passes all its messages that have not been taken
    /// to `look`, which may remove some.
    pub fn look<T>(&self, peer: usize, look: impl FnOnce(&mut Arrived) -> T) -> Result<T> {
        let lane = &mut *self.lanes[peer].lock();
        let written = self.word(peer, WRITTEN)?.min(lane.num_freed + RING_BYTES);
        while lane.num_read < written {
            let (at, end) = (lane.num_read % RING_BYTES, lane.partial.len());
            let len = (written - lane.num_read).min(RING_BYTES - at);
            lane.partial.resize(end + len, 0);
            self.heap
                .own()
                .get(self.lane(peer) + RING + at, &mut lane.partial[end..])?;
            lane.num_read += len;
        }
        if lane.num_read - lane.num_freed >= RING_BYTES / 2 {
            let window = self.heap.window(peer)?;
            let word = self.lane(self.heap.own_idx()) + FREED;
            // A peer that cannot be told has gone, and needs no more room.
            let _ = window.signal(word, Atomic::Set(lane.num_read as u64));
            lane.num_freed = lane.num_read;
        }
        while let Some((envelope, rest)) = lane.partial.split_at_checked(size_of::<Envelope>())
            && let Envelope { id, len } = bytemuck::pod_read_unaligned(envelope)
            && let Some(bytes) = rest.get(..len as usize)
        {
            lane.arrived.insert(id, bytes.to_vec());
            lane.partial.drain(..size_of::<Envelope>() + len as usize);
        }
        Ok(look(&mut lane.arrived))
    }

    fn lane(&self, peer: usize) -> usize {
        self.start + peer * LANE_BYTES
    }

    fn word(&self, peer: usize, offset: usize) -> Result<usize> {
        Ok(self.heap.own().word(self.lane(peer) + offset)?.load(SeqCst) as usize)
    }
}
