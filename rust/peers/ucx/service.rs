//! The thread that owns the worker. It sleeps whenever there is no traffic.

use std::cell::Cell;
use std::io::{self, Write};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{mem, ptr};

use super::Interface;
use super::inbox::{Inbox, Transfer};
use super::link::{Command, Hub, Payload};
use super::message::{EAGER_BYTES, Header, Message};
use super::worker::{Endpoint, Worker};
use crate::Result;

const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(250);
/// After this many heartbeats without an answer, the peer is named on standard error. Waits still
/// go on until their timeout, because a host that has lost power cannot be told from a link that
/// may come back.
const NUM_BEATS_TO_WARN: u32 = 20;
/// How long closing the connections may take. It needs nothing of the peers.
const CLOSING: Duration = Duration::from_secs(2);

/// The way to one peer.
enum Route {
    /// Its address is not known yet, so the commands for it wait here.
    Unknown(Vec<Command>),
    Open {
        endpoint: Endpoint,
        nonce: u64,
        num_sent: u64,
        /// Nothing follows a goodbye.
        said_goodbye: bool,
    },
    Closed,
}

pub struct Service {
    worker: Worker,
    /// The worker's address, which peers connect to.
    pub address: Vec<u8>,
    hub: Arc<Hub>,
    inbox: Rc<Inbox>,
    routes: Vec<Route>,
    num_closing: Rc<Cell<usize>>,
}

impl Service {
    pub fn new(hub: Arc<Hub>, interface: &Interface) -> Result<Self> {
        let inbox = Rc::new(Inbox::new(hub.clone()));
        let receiver = inbox.clone();
        let worker = Worker::new(interface, move |header, arrival| {
            receiver.receive(header, arrival)
        })?;
        Ok(Self {
            address: worker.address()?,
            routes: hub.links.iter().map(|_| Route::Unknown(vec![])).collect(),
            num_closing: Rc::default(),
            worker,
            hub,
            inbox,
        })
    }

    /// Serves until it is told to stop.
    pub fn run(mut self) -> Result<()> {
        let mut next_beat = Instant::now() + HEARTBEAT_INTERVAL;
        loop {
            let commands = self.hub.take_commands();
            let mut is_busy = !commands.is_empty();
            for command in commands {
                if !self.obey(command) {
                    return self.stop();
                }
            }
            is_busy |= self.worker.progress();
            for Transfer { peer, pending, to } in self.inbox.take_transfers() {
                let inbox = self.inbox.clone();
                let done = move |outcome| inbox.transferred(peer, outcome);
                // SAFETY: the inbox has checked the range, and the hub keeps the segment mapped.
                unsafe { self.worker.accept(pending, to, done) };
                is_busy = true;
            }
            let now = Instant::now();
            if now >= next_beat {
                next_beat = now + HEARTBEAT_INTERVAL;
                self.beat();
            } else if !is_busy && let Some(events) = self.worker.arm()? {
                self.hub.sleep(events, next_beat - now);
            }
        }
    }

    /// Carries out a command. Returns false if the thread is to stop.
    fn obey(&mut self, command: Command) -> bool {
        if let Command::Send { peer, .. } = command
            && let Route::Unknown(waiting) = &mut self.routes[peer]
        {
            waiting.push(command);
            return true;
        }
        match command {
            Command::Connect {
                peer,
                nonce,
                address,
            } => self.connect(peer, nonce, &address),
            Command::Send {
                peer,
                message,
                payload,
                loan,
            } => self.send(peer, message, payload, loan),
            Command::Close { peer } => self.close(peer),
            Command::Stop => return false,
        }
        true
    }

    fn connect(&mut self, peer: usize, nonce: u64, address: &[u8]) {
        let Route::Unknown(waiting) = &mut self.routes[peer] else {
            return;
        };
        let (waiting, hub) = (mem::take(waiting), self.hub.clone());
        let on_failure = move |outcome: Result<()>| {
            if let Err(error) = outcome {
                hub.fail(peer, error);
            }
        };
        // SAFETY: the address is that of a peer's worker, from the directory or from its hello.
        match unsafe { self.worker.connect(address, on_failure) } {
            Err(error) => return self.hub.fail(peer, error),
            Ok(endpoint) => {
                self.routes[peer] = Route::Open {
                    endpoint,
                    nonce,
                    num_sent: 0,
                    said_goodbye: false,
                }
            }
        }
        let nonce = self.hub.own.card().nonce;
        let address = Payload::Owned(self.address.clone());
        self.hub.links[peer].state.lock().backlog += address.weight();
        self.send(peer, Message::Hello { nonce }, address, 0);
        for command in waiting {
            self.obey(command);
        }
    }

    fn send(&mut self, peer: usize, message: Message, payload: Payload, loan: u64) {
        let (hub, bytes, weight) = (self.hub.clone(), payload.bytes(), payload.weight());
        let sent = move |outcome: Result<()>| {
            if let Err(error) = outcome {
                hub.fail(peer, error);
            }
            hub.links[peer].update(|state| {
                state.backlog -= weight;
                state.calls.remove(&loan);
            });
        };
        let Route::Open {
            endpoint,
            nonce,
            num_sent,
            said_goodbye: said_goodbye @ false,
        } = &mut self.routes[peer]
        else {
            return sent(Ok(()));
        };
        let header = Header {
            nonce: *nonce,
            sender: self.hub.own_idx as u32,
            sequence: *num_sent,
            message,
        };
        *num_sent += 1;
        *said_goodbye = matches!(message, Message::Goodbye { .. });
        let words = Rc::new(header.pack());
        let header = ptr::from_ref(bytemuck::bytes_of(&*words));
        let done = move |outcome| {
            drop((words, payload));
            sent(outcome);
        };
        let announces = bytes.len() > EAGER_BYTES;
        // SAFETY: `done` keeps the header and an owned payload. A lent one is in the segment, which
        // the hub keeps, or its owner waits until the loan ends or the link is closed.
        unsafe { self.worker.send(endpoint, (header, bytes), announces, done) };
    }

    /// Sends a heartbeat on each link that is idle, and names a peer that has fallen silent.
    fn beat(&mut self) {
        for (peer, link) in self.hub.links.iter().enumerate() {
            let (hub, mut state) = (&self.hub, link.state.lock());
            if state.end.is_some() || !matches!(self.routes[peer], Route::Open { .. }) {
                continue;
            }
            if state.backlog == 0 {
                hub.send(peer, &mut state, Message::Heartbeat, Payload::NONE, 0);
            }
            state.num_silent_beats = state.num_silent_beats.saturating_add(1);
            if state.num_silent_beats == NUM_BEATS_TO_WARN
                && let Some(name) = state.name.clone()
            {
                drop(state);
                let seconds = (HEARTBEAT_INTERVAL * NUM_BEATS_TO_WARN).as_secs();
                let _ = writeln!(
                    io::stderr(),
                    "moeway: {name} has been silent for {seconds} s: it is suspended, or its \
                     host or link is down. A wait for it ends at the timeout"
                );
            }
        }
    }

    fn close(&mut self, peer: usize) {
        let (hub, num_closing) = (self.hub.clone(), self.num_closing.clone());
        let closed = move |_| {
            hub.links[peer].update(|state| state.is_closed = true);
            num_closing.set(num_closing.get() - 1);
        };
        let route = mem::replace(&mut self.routes[peer], Route::Closed);
        if !matches!(route, Route::Closed) {
            self.num_closing.set(self.num_closing.get() + 1);
            match route {
                Route::Open { endpoint, .. } => self.worker.close(endpoint, closed),
                _ => closed(Ok(())),
            }
        }
    }

    fn stop(mut self) -> Result<()> {
        (0..self.routes.len()).for_each(|peer| self.close(peer));
        let start = Instant::now();
        while self.num_closing.get() > 0 && start.elapsed() < CLOSING {
            if !self.worker.progress() {
                std::thread::sleep(Duration::from_millis(1));
            }
        }
        Ok(())
    }
}
