//! The state that calling threads share with the thread that owns the UCX worker.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{mem, ptr};

use parking_lot::{Condvar, Mutex};

use super::message::{Message, Words};
use crate::peers::segment::Segment;
use crate::peers::window::Health;
use crate::{Error, Result};

/// A peer that has been silent for this long is stalled.
const SILENCE: Duration = Duration::from_millis(1500);

/// What a message carries.
pub enum Payload {
    Owned(Vec<u8>),
    /// Bytes of this peer's segment, or of a caller that waits until they are no longer needed.
    Lent(*const [u8]),
}

// SAFETY: lent bytes are only read, and outlive the message.
unsafe impl Send for Payload {}

impl Payload {
    pub const NONE: Self = Self::Owned(Vec::new());

    pub fn bytes(&self) -> *const [u8] {
        match self {
            Self::Owned(bytes) => ptr::from_ref(bytes.as_slice()),
            Self::Lent(bytes) => *bytes,
        }
    }

    /// How many bytes it adds to a link's backlog.
    pub fn weight(&self) -> usize {
        size_of::<Words>() + self.bytes().len()
    }
}

/// Work for the thread that owns the worker.
pub enum Command {
    /// Connects to a peer, unless that is done.
    Connect {
        peer: usize,
        nonce: u64,
        address: Vec<u8>,
    },
    /// Sends a message. `loan`, unless it is 0, ends when the payload is no longer needed.
    Send {
        peer: usize,
        message: Message,
        payload: Payload,
        loan: u64,
    },
    /// Breaks the connection to a peer.
    Close { peer: usize },
    /// Breaks every connection, and ends the thread.
    Stop,
}

/// A caller's wait for the worker: for an answer, or for the return of bytes that it lent.
pub struct Call {
    /// Where the rest of the answer goes. It may be written only while the call is in its link's
    /// [`State::calls`].
    pub rest: *mut [u8],
}

// SAFETY: the bytes belong to the call, which is only used under its link's lock.
unsafe impl Send for Call {}

/// The state of the conversation with one peer.
#[derive(Default)]
pub struct State {
    /// What messages call the peer, once there is a window on it.
    pub name: Option<String>,
    /// How many heartbeats this peer has sent since it last heard from the other.
    pub num_silent_beats: u32,
    /// When the last message came.
    pub heard: Option<Instant>,
    /// [`Health::Left`] or [`Health::Dead`], once the conversation is over.
    pub end: Option<Health>,
    /// Why it is over, if it ended in a failure.
    pub failure: Option<Error>,
    /// Whether the connection is closed: the worker no longer reads any bytes that were lent for
    /// this peer, and accepts no more.
    pub is_closed: bool,
    /// The bytes that wait to be sent.
    pub backlog: usize,
    /// The number of writes so far, and how many of them are known to have arrived.
    pub num_writes: u64,
    pub num_confirmed: u64,
    pub last_call: u64,
    /// The calls that are not done.
    pub calls: HashMap<u64, Call>,
}

impl State {
    pub fn health(&self) -> Health {
        let is_silent = self.heard.is_none_or(|heard| heard.elapsed() > SILENCE);
        self.end.unwrap_or(match is_silent {
            true => Health::Stalled,
            false => Health::Alive,
        })
    }
}

/// A [`State`], and a way to wait for it to change.
#[derive(Default)]
pub struct Link {
    pub state: Mutex<State>,
    pub changed: Condvar,
}

impl Link {
    /// Changes the state, and wakes those who wait on it.
    pub fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let outcome = change(&mut self.state.lock());
        self.changed.notify_all();
        outcome
    }
}

/// One peer's links, and the worker's queue.
pub struct Hub {
    pub own_idx: usize,
    pub own: Arc<Segment>,
    pub links: Vec<Link>,
    /// The process that has the worker's thread.
    pid: u32,
    commands: Mutex<Vec<Command>>,
    /// An eventfd, which is readable while there are commands.
    bell: File,
}

impl Hub {
    pub fn new(own_idx: usize, num_peers: usize, own: Arc<Segment>) -> Result<Self> {
        // SAFETY: the call takes no pointer.
        let fd = unsafe { libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK) };
        if fd < 0 {
            return Err(Error::system("eventfd", io::Error::last_os_error()));
        }
        Ok(Self {
            own_idx,
            own,
            links: (0..num_peers).map(|_| Link::default()).collect(),
            pid: std::process::id(),
            commands: Mutex::default(),
            // SAFETY: the descriptor is new, so nothing else owns it.
            bell: unsafe { File::from_raw_fd(fd) },
        })
    }

    /// Whether this is a copy in a forked child, where nobody serves it and any lock may be held.
    pub fn is_forked(&self) -> bool {
        self.pid != std::process::id()
    }

    pub fn submit(&self, command: Command) {
        let mut commands = self.commands.lock();
        commands.push(command);
        if commands.len() == 1 {
            drop(commands);
            // The write fails only if the eventfd's counter is full, and then the worker wakes
            // anyway.
            let _ = (&self.bell).write(&1u64.to_ne_bytes());
        }
    }

    /// Queues a message for `peer`, and counts it in `state`, which is that of its link.
    pub fn send(
        &self,
        peer: usize,
        state: &mut State,
        message: Message,
        payload: Payload,
        loan: u64,
    ) {
        state.backlog += payload.weight();
        self.submit(Command::Send {
            peer,
            message,
            payload,
            loan,
        });
    }

    /// Ends the conversation with `peer` in a failure, unless it has ended.
    pub fn fail(&self, peer: usize, failure: Error) {
        self.links[peer].update(|state| {
            if state.end.is_none() {
                (state.end, state.failure) = (Some(Health::Dead), Some(failure));
            }
        });
        self.submit(Command::Close { peer });
    }

    /// The commands so far, in order.
    pub fn take_commands(&self) -> Vec<Command> {
        mem::take(&mut self.commands.lock())
    }

    /// Sleeps until there are commands or `events` is readable, for at most `limit`.
    pub fn sleep(&self, events: RawFd, limit: Duration) {
        let mut watched = [self.bell.as_raw_fd(), events].map(|fd| libc::pollfd {
            fd,
            events: libc::POLLIN,
            revents: 0,
        });
        // SAFETY: the array is live. A failure is an early wake-up, which the caller allows for.
        unsafe { libc::poll(watched.as_mut_ptr(), 2, limit.as_millis() as i32 + 1) };
        if watched[0].revents != 0 {
            let _ = (&self.bell).read(&mut [0; 8]);
        }
    }
}
