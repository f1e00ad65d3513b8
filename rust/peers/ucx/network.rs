//! One peer's presence on the network, from its first hello to its goodbye.

use std::sync::{Arc, Once, Weak, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::interface::{Interface, REMEDY};
use super::link::{Command, Hub, Payload, State};
use super::message::Message;
use super::remote::Remote;
use super::service::Service;
use crate::core::error::catch_panic;
use crate::peers::deadline::Deadline;
use crate::peers::segment::Card;
use crate::peers::segment::Segment;
use crate::peers::window::Health;
use crate::peers::window::Window;
use crate::{Error, Result, settings};

/// How long to wait for a peer's first message. It has published its address, so it should answer
/// at once.
const GREETING: Duration = Duration::from_secs(30);
/// When this peer leaves, it does not wait for a peer that has been silent for this long.
const PATIENCE: Duration = Duration::from_secs(3);

/// The networks that must say goodbye if the process exits.
static RUNNING: Mutex<Vec<Weak<Network>>> = Mutex::new(Vec::new());

/// Serves a segment to the peers on other hosts, and opens windows on theirs.
pub struct Network {
    hub: Arc<Hub>,
    interface: Interface,
    address: Vec<u8>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl Network {
    /// Starts to listen on `interface` as peer `own_idx`, whose segment is `own`.
    pub fn start(
        own_idx: usize,
        num_peers: usize,
        own: Arc<Segment>,
        interface: Interface,
    ) -> Result<Arc<Self>> {
        let hub = Arc::new(Hub::new(own_idx, num_peers, own)?);
        let (report, started) = mpsc::channel();
        let serve = {
            let (hub, interface) = (hub.clone(), interface.clone());
            move || serve(&hub, &interface, report)
        };
        let thread = thread::Builder::new()
            .name("moeway-ucx".into())
            .spawn(serve);
        let thread = thread.map_err(|error| Error::system("starting a thread", error))?;
        let lost = |_| Error::Internal("the network's thread has ended".into());
        let address = started.recv().map_err(lost)?.map_err(|error| match error {
            Error::Network(_) => error,
            _ => Error::Network(format!("UCX cannot use {interface}: {error}; {REMEDY}")),
        })?;
        let network = Arc::new(Self {
            hub,
            interface,
            address,
            thread: Mutex::new(Some(thread)),
        });
        leave_at_exit(&network);
        Ok(network)
    }

    /// What peers pass to [`Self::open`].
    pub fn address(&self) -> &[u8] {
        &self.address
    }

    /// Opens a window on `peer`, and waits to hear from it. Messages call it `name`.
    ///
    /// # Safety
    ///
    /// `address` came from [`Self::address`].
    pub unsafe fn open(
        &self,
        peer: usize,
        name: String,
        card: Card,
        address: Vec<u8>,
    ) -> Result<Arc<dyn Window>> {
        let (hub, nonce) = (self.hub.clone(), card.nonce);
        hub.submit(Command::Connect {
            peer,
            nonce,
            address,
        });
        let remote = Remote {
            hub,
            peer,
            card,
            name,
        };
        let mut state = self.hub.links[peer].state.lock();
        let deadline = Deadline::after(settings::timeout().min(GREETING));
        let cause = match remote.wait(&mut state, deadline, |state| state.heard.is_some()) {
            Ok(()) => {
                state.name = Some(remote.name.clone());
                return Ok(Arc::new(remote));
            }
            Err(error @ Error::Interrupted { .. }) => return Err(error),
            Err(_) => state.failure.as_ref().map(Error::to_string),
        };
        let cause = cause.unwrap_or_else(|| format!("no answer in {:.0?}", deadline.elapsed()));
        Err(Error::Network(format!(
            "{} cannot be reached through {} ({cause}); if it is running, check the firewall, and \
             on each host {REMEDY}",
            remote.name, self.interface
        )))
    }

    /// Says goodbye, waits until what was sent has arrived at the peers that answer, and stops.
    fn leave(&self, exits: bool) {
        if self.hub.is_forked() {
            return std::mem::forget(self.thread.try_lock().map(|mut thread| thread.take()));
        }
        let mut thread = self.thread.lock();
        let Some(thread) = thread.take() else {
            return;
        };
        let is_present = |state: &State| state.heard.is_some() && state.end.is_none();
        for (peer, link) in self.hub.links.iter().enumerate() {
            let (mut state, goodbye) = (link.state.lock(), Message::Goodbye { exits });
            if is_present(&state) {
                self.hub.send(peer, &mut state, goodbye, Payload::NONE, 0);
            }
        }
        // It is not a `Deadline`, since those have all ended by the time the process exits.
        let limit = Instant::now() + settings::timeout();
        for link in &self.hub.links {
            let mut state = link.state.lock();
            while let Some(heard) = state.heard.filter(|_| is_present(&state)) {
                let until = limit.min(heard + PATIENCE);
                if Instant::now() >= until {
                    break;
                }
                link.changed.wait_until(&mut state, until);
            }
        }
        self.hub.submit(Command::Stop);
        let _ = thread.join();
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        self.leave(false);
    }
}

/// The life of the worker's thread. It reports the worker's address first.
fn serve(hub: &Arc<Hub>, interface: &Interface, report: mpsc::Sender<Result<Vec<u8>>>) {
    let outcome = catch_panic(|| {
        let service = Service::new(hub.clone(), interface)?;
        let _ = report.send(Ok(service.address.clone()));
        service.run()
    });
    let cause = match outcome {
        Ok(()) => "this process has left the network".to_owned(),
        Err(error) => {
            let cause = format!("this process's network has failed: {error}");
            let _ = report.send(Err(error));
            cause
        }
    };
    for link in &hub.links {
        link.update(|state| {
            state.is_closed = true;
            if state.end.is_none() {
                state.end = Some(Health::Dead);
                state.failure = Some(Error::Network(cause.clone()));
            }
        });
    }
}

/// Makes the network leave when the process exits. Writes return before they are sent, so some may
/// still be queued then. And its thread must be out of UCX before that library's destructors run.
fn leave_at_exit(network: &Arc<Network>) {
    extern "C" fn on_exit() {
        // In a forked child, the lock may be held by a thread that is not there.
        let running = RUNNING.try_lock_for(Duration::from_secs(1));
        for network in running
            .iter()
            .flat_map(|all| all.iter())
            .filter_map(Weak::upgrade)
        {
            network.leave(true);
        }
    }
    static REGISTERED: Once = Once::new();
    // SAFETY: the function takes nothing, and this library is never unloaded.
    REGISTERED.call_once(|| _ = unsafe { libc::atexit(on_exit) });
    let mut running = RUNNING.lock();
    running.retain(|network| network.strong_count() > 0);
    running.push(Arc::downgrade(network));
}
