//! One peer's own segment, its windows on the others, and its waits for them.

use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;

use super::{Card, Deadline, Directory, Health, Segment, Window};
use crate::peers::ucx::{Interface, Network};
use crate::{Error, Result, core::error, ensure};

/// The size of a heap unless it is configured. Only the pages that are touched take memory.
pub const DEFAULT_BYTES: usize = 16 << 30;
/// How long a wait spins, yielding its core, before it goes to sleep. Waking from sleep is slower.
const YIELDING: Duration = Duration::from_micros(50);
/// How often a wait asks after the health of its peers.
const CHECK_INTERVAL: Duration = Duration::from_millis(20);

struct Peer {
    card: Card,
    window: Arc<dyn Window>,
}

/// One peer's view of a heap.
pub struct Heap {
    /// What messages call a peer, such as "rank".
    noun: &'static str,
    own_idx: usize,
    own: Arc<Segment>,
    peers: Vec<OnceLock<Peer>>,
    directory: Arc<dyn Directory>,
    connecting: Mutex<()>,
    /// The network transport. It is started when the first peer on another host is connected.
    network: OnceLock<Result<Arc<Network>>>,
}

impl Heap {
    /// Makes the segment of peer `own_idx`, and publishes its card. It waits for nobody.
    pub fn new(
        noun: &'static str,
        own_idx: usize,
        num_peers: usize,
        size: usize,
        directory: Arc<dyn Directory>,
    ) -> Result<Self> {
        ensure!(
            own_idx < num_peers,
            "there is no {noun} {own_idx} among {num_peers}"
        );
        let own = Arc::new(Segment::create(size)?);
        let card = own.card();
        directory.tell("card", own_idx, Ok(bytemuck::bytes_of(&card)))?;
        let peers: Vec<_> = (0..num_peers).map(|_| OnceLock::new()).collect();
        let window = own.clone();
        peers[own_idx].get_or_init(|| Peer { card, window });
        Ok(Self {
            noun,
            own_idx,
            own,
            peers,
            directory,
            connecting: Mutex::new(()),
            network: OnceLock::new(),
        })
    }

    /// Opens a window on each of `peers`, which must make the same call. A segment can be opened
    /// only while its owner holds it, so hold one meeting before any peer leaves.
    pub fn connect(&self, peers: impl IntoIterator<Item = usize>) -> Result<()> {
        for idx in peers {
            let slot = self.slot(idx)?;
            if slot.get().is_some() {
                continue;
            }
            let bytes = self.await_entry("card", idx)?;
            let card: Card = bytemuck::try_pod_read_unaligned(&bytes).map_err(|_| {
                Error::Invalid(format!("{} runs another release of moeway", self.name(idx)))
            })?;
            if card.host != self.own.card().host {
                let window = self.open_remote(idx, card)?;
                slot.get_or_init(|| Peer { card, window });
            }
            let _alone = self.connecting.lock();
            if slot.get().is_none() {
                let window = Arc::new(Segment::open(card)?.ok_or(Error::Died(self.name(idx)))?);
                slot.get_or_init(|| Peer { card, window });
            }
        }
        Ok(())
    }

    fn open_remote(&self, idx: usize, card: Card) -> Result<Arc<dyn Window>> {
        let network = self.network.get_or_init(|| self.join_network()).clone()?;
        let address = self.await_entry("address", idx)?;
        // SAFETY: the peer has published its network's address.
        unsafe { network.open(idx, self.name(idx), card, address) }
    }

    /// Starts to listen, and publishes the address, or else the reason why there is none.
    fn join_network(&self) -> Result<Arc<Network>> {
        let network = self.directory.coordinator().and_then(|coordinator| {
            let interface = Interface::choose(coordinator.as_deref())?;
            Network::start(self.own_idx, self.peers.len(), self.own.clone(), interface)
        });
        let address = network.as_ref().map(|network| network.address());
        self.directory
            .tell("address", self.own_idx, address)
            .and(network)
    }

    /// Waits for peer `idx` to publish its entry for `topic` in the directory.
    fn await_entry(&self, topic: &str, idx: usize) -> Result<Vec<u8>> {
        let entry = self.directory.hear(topic, idx, &self.name(idx))?;
        entry.map_err(|problem| Error::Network(format!("on {}, {problem}", self.name(idx))))
    }

    /// This peer's number.
    pub fn own_idx(&self) -> usize {
        self.own_idx
    }

    /// The number of peers, this one included.
    pub fn num_peers(&self) -> usize {
        self.peers.len()
    }

    /// This peer's memory.
    pub fn own(&self) -> &Segment {
        &self.own
    }

    /// What messages call peer `idx`.
    pub fn name(&self, idx: usize) -> String {
        format!("{} {idx}", self.noun)
    }

    /// The memory of a peer that is connected, or of this one.
    pub fn window(&self, idx: usize) -> Result<&dyn Window> {
        Ok(&*self.peer(idx)?.window)
    }

    /// The host and size of a peer that is connected, or of this one.
    pub fn card(&self, idx: usize) -> Result<Card> {
        Ok(self.peer(idx)?.card)
    }

    /// Whether [`Self::connect`] has nothing left to do for peer `idx`.
    pub fn is_connected(&self, idx: usize) -> bool {
        self.peers.get(idx).is_some_and(|slot| slot.get().is_some())
    }

    /// The peers that are connected, this one included.
    pub fn connected(&self) -> impl Iterator<Item = (usize, &dyn Window)> {
        let peers = self.peers.iter().enumerate();
        peers.filter_map(|(idx, slot)| Some((idx, &*slot.get()?.window)))
    }

    /// Waits until `ready()` is true. That function should look only at this peer's own memory.
    ///
    /// `awaited()` gives the number and the name of each peer that the wait still depends on. It
    /// fails if one of them has gone, at the timeout, on Ctrl-C, or as the process exits.
    pub fn wait(
        &self,
        mut ready: impl FnMut() -> Result<bool>,
        awaited: impl Fn() -> Vec<(usize, String)>,
    ) -> Result<()> {
        let (deadline, mut next_check) = (Deadline::start(), CHECK_INTERVAL);
        let mut outcome = ready();
        while outcome == Ok(false) {
            let elapsed = deadline.elapsed();
            if elapsed < YIELDING {
                thread::yield_now();
                outcome = ready();
            } else if elapsed < next_check {
                // The sleep is short at first, since a store through a pointer rings no bell.
                self.own.doorbell().sleep_unless(deadline.pause(), || {
                    outcome = ready();
                    outcome != Ok(false)
                });
            } else {
                next_check = elapsed + CHECK_INTERVAL;
                let verdict = self.check(&deadline, awaited());
                // Look once more, since a peer may have done its part just before it exited.
                outcome = ready().and_then(|done| if done { Ok(true) } else { verdict });
            }
        }
        outcome.map(drop)
    }

    /// Gives `Ok(false)` if a wait may go on.
    fn check(&self, deadline: &Deadline, awaited: Vec<(usize, String)>) -> Result<bool> {
        let with = |health| {
            let has = move |idx| self.window(idx).is_ok_and(|peer| peer.health() == health);
            let found = awaited.iter().find(|(idx, _)| has(*idx));
            found.map(|(_, name)| name.clone())
        };
        // Name a peer that died before any that left, since those may have left because of it.
        let gone = with(Health::Dead).map(Error::Died);
        if let Some(error) = gone.or_else(|| with(Health::Left).map(Error::Left)) {
            return Err(error);
        }
        deadline.check(|| error::list(awaited.iter().map(|(_, name)| name)))?;
        Ok(false)
    }

    fn slot(&self, idx: usize) -> Result<&OnceLock<Peer>> {
        let (slot, num_peers) = (self.peers.get(idx), self.peers.len());
        slot.ok_or_else(|| {
            Error::Invalid(format!("there is no {} among {num_peers}", self.name(idx)))
        })
    }

    fn peer(&self, idx: usize) -> Result<&Peer> {
        let peer = self.slot(idx)?.get();
        peer.ok_or_else(|| Error::Internal(format!("{} is not connected", self.name(idx))))
    }
}
