//! Applies the messages of other hosts to this peer's segment, in the order in which they were sent.
//!
//! UCX may deliver them in any order, so each has a sequence number, and one that comes early is
//! kept. A small message is applied at once. A large put is only announced: its bytes are fetched
//! afterwards, and the later messages of its sender wait until they have been written.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ptr;
use std::sync::Arc;
use std::time::Instant;

use super::link::{Command, Hub, Payload, State};
use super::message::{EAGER_BYTES, Header, Message};
use super::worker::{Arrival, Pending};
use crate::peers::window::{Health, Window};
use crate::{Error, Result, ensure};

/// The payload of a message that has arrived before one that was sent earlier.
enum Kept {
    Bytes(Vec<u8>),
    Pending(Pending),
}

/// The messages of one peer.
#[derive(Default)]
struct Queue {
    /// The sequence number of the first message that has not been applied in full.
    next: u64,
    early: BTreeMap<u64, (Message, Kept)>,
}

/// A large put whose bytes may now be fetched. `to` has been checked to lie within the segment.
pub struct Transfer {
    pub peer: usize,
    pub pending: Pending,
    pub to: *mut u8,
}

pub struct Inbox {
    hub: Arc<Hub>,
    queues: Vec<RefCell<Queue>>,
    transfers: RefCell<Vec<Transfer>>,
}

impl Inbox {
    pub fn new(hub: Arc<Hub>) -> Self {
        Self {
            queues: hub.links.iter().map(|_| RefCell::default()).collect(),
            transfers: RefCell::default(),
            hub,
        }
    }

    /// Takes a message from the worker. One that is not meant for this segment is ignored.
    pub fn receive(&self, header: &[u8], arrival: Arrival<'_>) {
        let is_ours = |header: &Header| {
            header.nonce == self.hub.own.card().nonce
                && (header.sender as usize) < self.queues.len()
        };
        let Some(header) = Header::unpack(header).filter(is_ours) else {
            return;
        };
        let peer = header.sender as usize;
        match &mut *self.hub.links[peer].state.lock() {
            State {
                is_closed: true, ..
            } => return,
            state => (state.heard, state.num_silent_beats) = (Some(Instant::now()), 0),
        }
        let mut queue = self.queues[peer].borrow_mut();
        if header.sequence == queue.next {
            let is_done = self.apply(peer, header.message, arrival);
            self.go_on(peer, &mut queue, is_done);
        } else {
            let kept = match arrival {
                Arrival::Eager(bytes) => Kept::Bytes(bytes.to_vec()),
                Arrival::Announced(pending) => Kept::Pending(pending),
            };
            queue.early.insert(header.sequence, (header.message, kept));
        }
    }

    /// Gives the large puts to fetch. The caller reports the end of each to [`Self::transferred`].
    pub fn take_transfers(&self) -> Vec<Transfer> {
        self.transfers.take()
    }

    /// Notes that the bytes of a large put have been written, or why they never will be.
    pub fn transferred(&self, peer: usize, outcome: Result<()>) {
        match outcome {
            Ok(()) => {
                self.hub.own.doorbell().ring();
                self.go_on(peer, &mut self.queues[peer].borrow_mut(), true);
            }
            Err(error) => self.hub.fail(peer, error),
        }
    }

    /// Applies the messages that came early, until one is missing or has yet to be fetched.
    /// `is_done` says whether the message numbered `queue.next` has been applied in full.
    fn go_on(&self, peer: usize, queue: &mut Queue, mut is_done: bool) {
        while is_done {
            queue.next += 1;
            is_done = match queue.early.remove(&queue.next) {
                Some((message, Kept::Bytes(bytes))) => {
                    self.apply(peer, message, Arrival::Eager(&bytes))
                }
                Some((message, Kept::Pending(pending))) => {
                    self.apply(peer, message, Arrival::Announced(pending))
                }
                None => false,
            };
        }
    }

    /// Applies a message, or queues its transfer, and returns whether it has been applied in full.
    /// A message that is not valid ends the connection to its sender.
    fn apply(&self, peer: usize, message: Message, arrival: Arrival<'_>) -> bool {
        let is_done = matches!(arrival, Arrival::Eager(_));
        let outcome = match (message, arrival) {
            (_, Arrival::Eager(bytes)) => self.obey(peer, message, bytes),
            (Message::Put { offset }, Arrival::Announced(pending)) => {
                let to = self.hub.own.address(offset as usize, pending.len);
                to.map(|to| {
                    self.transfers
                        .borrow_mut()
                        .push(Transfer { peer, pending, to })
                })
            }
            _ => Err(Error::Network(format!(
                "{message:?} came as an announcement"
            ))),
        };
        let Err(error) = outcome else {
            return is_done;
        };
        // UCX keeps the socket of a closed endpoint open, so the peer must be told in a message.
        self.say(peer, Message::Goodbye { exits: true }, Payload::NONE);
        self.hub.fail(peer, error);
        false
    }

    fn say(&self, peer: usize, message: Message, payload: Payload) {
        let mut state = self.hub.links[peer].state.lock();
        self.hub.send(peer, &mut state, message, payload, 0);
    }

    fn obey(&self, peer: usize, message: Message, bytes: &[u8]) -> Result<()> {
        let (hub, link) = (&*self.hub, &self.hub.links[peer]);
        let say = |message, payload| self.say(peer, message, payload);
        match message {
            Message::Hello { nonce } => {
                let address = bytes.to_vec();
                hub.submit(Command::Connect {
                    peer,
                    nonce,
                    address,
                });
                link.changed.notify_all();
            }
            Message::Heartbeat => {}
            Message::Goodbye { exits } => {
                let end = if exits { Health::Dead } else { Health::Left };
                link.update(|state| state.end = state.end.or(Some(end)));
                // Answer, because the peer does not leave until it knows that all its messages have
                // arrived.
                say(Message::Goodbye { exits: false }, Payload::NONE);
            }
            Message::Put { offset } => hub.own.put(offset as usize, bytes)?,
            Message::Get { call, offset, len } => {
                let len = len as usize;
                let start = hub.own.address(offset as usize, len)?;
                for at in (0..len.max(1)).step_by(EAGER_BYTES) {
                    let (start, len) = (start.wrapping_add(at), EAGER_BYTES.min(len - at));
                    let piece = Payload::Lent(ptr::slice_from_raw_parts(start, len));
                    say(Message::Answer { call }, piece);
                }
            }
            Message::Atomic {
                call,
                offset,
                operation,
            } => {
                let old = hub.own.atomic(offset as usize, operation)?;
                if call != 0 {
                    let old = Payload::Owned(old.to_ne_bytes().into());
                    say(Message::Answer { call }, old);
                }
            }
            Message::Answer { call } => self.answer(peer, call, bytes)?,
        }
        Ok(())
    }

    fn answer(&self, peer: usize, id: u64, bytes: &[u8]) -> Result<()> {
        let link = &self.hub.links[peer];
        let mut state = link.state.lock();
        // The call is no longer listed if the thread that made it has stopped waiting.
        let Some(call) = state.calls.get_mut(&id) else {
            return Ok(());
        };
        let (to, room) = (call.rest.cast::<u8>(), call.rest.len());
        ensure!(bytes.len() <= room, "an answer is longer than was asked");
        // SAFETY: there is room, which the caller keeps for us while its call is listed.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), to, bytes.len()) };
        call.rest = ptr::slice_from_raw_parts_mut(to.wrapping_add(bytes.len()), room - bytes.len());
        if call.rest.is_empty() {
            state.calls.remove(&id);
            drop(state);
            link.changed.notify_all();
        }
        Ok(())
    }
}
