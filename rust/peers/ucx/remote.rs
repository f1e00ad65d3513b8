//! A window on the segment of a peer on another host.

use std::ptr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::MutexGuard;

use super::link::{Call, Hub, Link, Payload, State};
use super::message::{EAGER_BYTES, Message};
use crate::peers::deadline::Deadline;
use crate::peers::segment::Card;
use crate::peers::window::Atomic;
use crate::peers::window::Health;
use crate::peers::window::Window;
use crate::{Error, Result};

/// A put of up to this many bytes is copied, so that its caller need not wait for the worker.
const COPIED_BYTES: usize = 16 << 10;
/// A put of up to this many bytes is sent at once, as eager messages. A longer one is announced
/// first, which is worth the extra round trip.
const STREAMED_BYTES: usize = 2 << 20;
/// A writer waits while this many bytes are still to be sent.
const BACKLOG_BYTES: usize = 4 << 20;
/// Longer transfers go in pieces of this size, each with a deadline of its own.
const PIECE_BYTES: usize = 64 << 20;
/// How often a wait looks at its deadline.
const CHECK_INTERVAL: Duration = Duration::from_millis(20);
/// How long a put may go on after its wait has ended, before the connection is broken to stop it.
const GRACE: Duration = Duration::from_secs(1);

type Guard<'a> = MutexGuard<'a, State>;

pub struct Remote {
    pub hub: Arc<Hub>,
    pub peer: usize,
    pub card: Card,
    /// What messages call the peer.
    pub name: String,
}

impl Remote {
    fn link(&self) -> &Link {
        &self.hub.links[self.peer]
    }

    fn lock(&self) -> Result<Guard<'_>> {
        match self.hub.is_forked() {
            false => Ok(self.link().state.lock()),
            true => Err(Error::Network(format!(
                "{} is on another host, which a forked child cannot reach",
                self.name
            ))),
        }
    }

    /// Waits until `ready` holds, and fails if the conversation ends first.
    pub fn wait(
        &self,
        state: &mut Guard<'_>,
        deadline: Deadline,
        ready: impl Fn(&State) -> bool,
    ) -> Result<()> {
        while !ready(state) {
            self.check_present(state)?;
            deadline.check(|| self.name.clone())?;
            self.link().changed.wait_for(state, CHECK_INTERVAL);
        }
        Ok(())
    }

    fn check_present(&self, state: &State) -> Result<()> {
        match (state.end, &state.failure) {
            (None, _) => Ok(()),
            (Some(Health::Left), _) => Err(Error::Left(self.name.clone())),
            (_, Some(failure @ Error::Network(_))) => Err(failure.clone()),
            _ => Err(Error::Died(self.name.clone())),
        }
    }

    /// Queues a write once the backlog has room for it. If the payload is lent, it returns the
    /// number of the loan.
    fn write(&self, state: &mut Guard<'_>, message: Message, payload: Payload) -> Result<u64> {
        self.wait(state, Deadline::start(), |state| {
            state.backlog < BACKLOG_BYTES
        })?;
        self.check_present(state)?;
        state.num_writes += 1;
        let loan = match payload {
            Payload::Lent(_) => begin(state, &mut []),
            Payload::Owned(_) => 0,
        };
        self.hub.send(self.peer, state, message, payload, loan);
        Ok(loan)
    }

    /// Puts `bytes` from where they are, and returns once the worker no longer needs them.
    fn lend(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        let step = match bytes.len() <= STREAMED_BYTES {
            true => EAGER_BYTES,
            false => bytes.len(),
        };
        let (mut state, mut loans) = (self.lock()?, Vec::new());
        let mut pieces = bytes.chunks(step).zip((offset as u64..).step_by(step));
        let outcome = pieces.try_for_each(|(piece, offset)| {
            loans.push(self.write(&mut state, Message::Put { offset }, Payload::Lent(piece))?);
            Ok(())
        });
        let is_back = |state: &State| {
            state.is_closed || !loans.iter().any(|loan| state.calls.contains_key(loan))
        };
        let outcome = outcome.and_then(|()| self.wait(&mut state, Deadline::start(), is_back));
        let changed = &self.link().changed;
        changed.wait_while_for(&mut state, |state| !is_back(state), GRACE);
        if !is_back(&state) {
            let problem = format!("a put to {} was abandoned, so it is cut off", self.name);
            MutexGuard::unlocked(&mut state, || {
                self.hub.fail(self.peer, Error::Network(problem))
            });
            // This wait needs no deadline: closing does not depend on the peer, and the worker's
            // thread never blocks.
            changed.wait_while(&mut state, |state| !is_back(state));
        }
        // Only a failed link is an error. A peer that said goodbye may have left because these
        // bytes arrived.
        outcome.and_then(|()| match state.failure {
            Some(_) => self.check_present(&state),
            None => Ok(()),
        })
    }

    /// Sends a request, and waits until its reply has filled `answer`. `ask` builds the request
    /// from the number that the reply will carry.
    fn ask(&self, answer: &mut [u8], ask: impl FnOnce(u64) -> Message) -> Result<()> {
        let mut state = self.lock()?;
        self.check_present(&state)?;
        let (call, num_writes) = (begin(&mut state, answer), state.num_writes);
        self.hub
            .send(self.peer, &mut state, ask(call), Payload::NONE, 0);
        let outcome = self.wait(&mut state, Deadline::start(), |state| {
            !state.calls.contains_key(&call)
        });
        state.calls.remove(&call);
        outcome?;
        state.num_confirmed = state.num_confirmed.max(num_writes);
        Ok(())
    }
}

/// Lists a new call, and gives its number. The caller removes it before `answer` goes away.
fn begin(state: &mut State, answer: &mut [u8]) -> u64 {
    state.last_call += 1;
    let rest = ptr::from_mut(answer);
    state.calls.insert(state.last_call, Call { rest });
    state.last_call
}

/// Nobody reads the memory of a peer that has left, so a write to it succeeds, as on one host.
fn unless_left(outcome: Result<()>) -> Result<()> {
    match outcome {
        Err(Error::Left(_)) => Ok(()),
        _ => outcome,
    }
}

impl Window for Remote {
    fn put(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.card.check_range(offset, bytes.len())?;
        let mut pieces = bytes
            .chunks(PIECE_BYTES)
            .zip((offset..).step_by(PIECE_BYTES));
        unless_left(pieces.try_for_each(|(piece, offset)| {
            if piece.len() > COPIED_BYTES {
                return self.lend(offset, piece);
            }
            let (offset, copy) = (offset as u64, Payload::Owned(piece.to_vec()));
            let mut state = self.lock()?;
            self.write(&mut state, Message::Put { offset }, copy)
                .map(drop)
        }))
    }

    fn get(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        self.card.check_range(offset, out.len())?;
        let mut pieces = out
            .chunks_mut(PIECE_BYTES)
            .zip((offset..).step_by(PIECE_BYTES));
        pieces.try_for_each(|(piece, offset)| {
            let (offset, len) = (offset as u64, piece.len() as u64);
            self.ask(piece, |call| Message::Get { call, offset, len })
        })
    }

    fn atomic(&self, offset: usize, operation: Atomic) -> Result<u64> {
        self.card.check_word(offset)?;
        let (mut old, offset) = ([0; 8], offset as u64);
        self.ask(&mut old, |call| Message::Atomic {
            call,
            offset,
            operation,
        })?;
        Ok(u64::from_ne_bytes(old))
    }

    fn signal(&self, offset: usize, operation: Atomic) -> Result<()> {
        self.card.check_word(offset)?;
        let message = Message::Atomic {
            call: 0,
            offset: offset as u64,
            operation,
        };
        let queued = self.write(&mut self.lock()?, message, Payload::NONE);
        unless_left(queued.map(drop))
    }

    fn quiet(&self) -> Result<()> {
        let state = self.lock()?;
        if state.num_confirmed == state.num_writes {
            return Ok(());
        }
        drop(state);
        let (offset, len) = (0, 0);
        unless_left(self.ask(&mut [], |call| Message::Get { call, offset, len }))
    }

    fn health(&self) -> Health {
        self.lock().map_or(Health::Dead, |state| state.health())
    }
}
