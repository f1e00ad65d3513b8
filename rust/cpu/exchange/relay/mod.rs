//! The part of a call that crosses the network.
//!
//! Each rank has one *relay* on every other host, and puts one parcel in the heap of that relay's
//! process: its rows for those of its tokens that have a slot on the host.
//!
//! - In route and dispatch, the ranks of that host read the parcel in place.
//! - In combine and the weight gradient, the rows stay on their host, and the relay [`replies`].
//!
//! A combine that rounds twice needs each rank's sum. So on one host with a process for each rank,
//! it treats each process as a host, and one row for each token comes back from each rank.
//!
//! A relay first makes room for the parcels, and tells their senders where it is. No process waits
//! for a message before it has done that, and none waits for a reply before it has answered its own
//! senders. Processes take the expert groups in the same order. So the waits of a call form no
//! cycle. Calls that run side by side in a heap too small for both can still wait for each other's
//! room, until the timeout.

mod replies;

use std::collections::BTreeSet;
use std::ops::Range;

use super::local::Rank;
use super::parcel::Parcel;
use super::shared::{Address, Shared};
use crate::Result;
use crate::core::tensor::cast;
use crate::core::verb::Verb;
use crate::cpu::kernels::{Offer, Participant};
use crate::peers::topology::Topology;
use crate::peers::{CallId, Team, Window};

/// The kind of a message. Each message is about one sending rank, its *subject*, and holds one
/// number.
#[derive(Clone, Copy)]
enum Topic {
    /// Its relay has room for its parcel at this offset.
    Room,
    /// Its parcel has arrived at this offset of its relay's heap.
    Parcel,
    /// Its reply has arrived.
    Reply,
}

/// The ranks that read each other's offers, and the hosts that they are on. In its methods, ranks
/// are numbered from the first of them.
struct Crossing<'a> {
    shared: &'a Shared,
    team: &'a Team,
    /// The position in the mesh of the first.
    first: usize,
    addresses: &'a [Address],
    topology: Topology,
    /// The host of this process.
    host: usize,
}

/// Does the part of the work of `ranks` that needs other hosts. For route and dispatch, it adds the
/// offers of those hosts to `offers`. For combine and the weight gradient, it writes the results
/// itself. It returns the ranks whose results it has not written.
pub fn cross<'a, 'b>(
    shared: &'a Shared,
    mut ranks: Vec<Rank<'a, 'b>>,
    offers: &mut [Offer<'a>],
) -> Result<Vec<Rank<'a, 'b>>> {
    let mut rest = Vec::new();
    while let Some(&(participant, _)) = ranks.first() {
        let readers = participant.readers();
        let mut group =
            Vec::from_iter(ranks.extract_if(.., |(other, _)| other.readers() == readers));
        let crossing = Crossing::new(shared, readers.clone(), participant)?;
        let offers = &mut offers[readers];
        match participant.terms.verb {
            _ if crossing.topology.num_hosts() == 1 => {}
            Verb::Route | Verb::Dispatch => crossing.spread(&group, offers)?,
            Verb::Combine | Verb::Dot => crossing.fetch(std::mem::take(&mut group), offers)?,
        }
        rest.append(&mut group);
    }
    Ok(rest)
}

impl<'a> Crossing<'a> {
    fn new(shared: &'a Shared, readers: Range<usize>, own: &Participant<'_>) -> Result<Self> {
        let team = &*shared.meeting.team;
        let first = readers.start;
        let addresses = &shared.addresses[readers];
        let hosts = addresses.iter().map(|&Address { peer, .. }| {
            let process = shared.sums_for_neighbours.then_some(peer);
            Ok((team.heap().card(peer)?.host, process))
        });
        let topology = Topology::new(hosts.collect::<Result<Vec<_>>>()?);
        let host = topology.host_of(own.device_idx - first);
        Ok(Self {
            shared,
            team,
            first,
            addresses,
            topology,
            host,
        })
    }

    /// Route and dispatch: sends the parcels of `ranks`, and adds those of other hosts to `offers`.
    fn spread(&self, ranks: &[Rank<'_, '_>], offers: &mut [Offer<'a>]) -> Result<()> {
        let own_peer = self.team.heap().own_idx();
        let like = offers[ranks[0].0.device_idx - self.first].clone();
        self.make_room(|sender| self.addresses[sender].max_bytes)?;
        for (participant, _) in ranks {
            let own = participant.device_idx - self.first;
            // Its own parcel has the rows in the form in which they travel.
            let arrays = self
                .shared
                .open(own_peer, self.addresses[own].offset, &like)?
                .arrays;
            let tokens = self.tokens_by_host(participant)?;
            let mut parcel = Parcel {
                arrays,
                numbers: &[],
                reply_offset: 0,
            };
            for host in self.other_hosts() {
                parcel.numbers = &tokens[host];
                self.send(own, host, &parcel)?;
            }
        }
        // As a relay, tell every process of this host where each parcel has arrived.
        let members = self.topology.members(self.host).iter();
        let peers: BTreeSet<_> = members.map(|&member| self.addresses[member].peer).collect();
        for sender in self.senders() {
            let start = self.hear(sender, Topic::Parcel, sender)?;
            for &peer in &peers {
                self.team
                    .tell(peer, self.id(Topic::Parcel, sender), start)?;
            }
        }
        for sender in self.topology.outsiders(self.host) {
            let relay = self.topology.relay(sender, self.host);
            let start = self.hear(relay, Topic::Parcel, sender)?;
            offers[sender] = self
                .shared
                .open(self.addresses[relay].peer, start, &like)?
                .arrays;
        }
        Ok(())
    }

    /// The tokens of a rank that have a slot on each host. In a route the offer is a single row,
    /// the tally, which every host needs.
    fn tokens_by_host(&self, rank: &Participant<'_>) -> Result<Vec<Vec<u32>>> {
        if rank.terms.verb == Verb::Route {
            return Ok(vec![vec![0]; self.topology.num_hosts()]);
        }
        let slots = cast(rank.operands[1].bytes)?;
        Ok(self.topology.tokens_by_host(slots, rank.sizes.top_k))
    }

    /// The other hosts, starting with the next so that not all send to the same one at once.
    fn other_hosts(&self) -> impl Iterator<Item = usize> + use<> {
        let (host, num_hosts) = (self.host, self.topology.num_hosts());
        (1..num_hosts).map(move |step| (host + step) % num_hosts)
    }

    /// The ranks whose relay on this host is in this process.
    fn senders(&self) -> impl Iterator<Item = usize> {
        let peer_of_relay = |sender| self.addresses[self.topology.relay(sender, self.host)].peer;
        let outsiders = self.topology.outsiders(self.host);
        outsiders.filter(move |&sender| peer_of_relay(sender) == self.team.heap().own_idx())
    }

    /// Takes `num_bytes(sender)` for the parcel of each of [`Self::senders`], and tells it where.
    fn make_room(&self, num_bytes: impl Fn(usize) -> usize) -> Result<()> {
        self.senders().try_for_each(|sender| {
            self.tell(
                sender,
                Topic::Room,
                sender,
                self.shared.loan.take(num_bytes(sender))?,
            )
        })
    }

    /// Sends a parcel of the rank `own` to its relay on `host`.
    fn send(&self, own: usize, host: usize, parcel: &Parcel<'_>) -> Result<()> {
        let relay = self.topology.relay(own, host);
        let room = self.hear(relay, Topic::Room, own)?;
        parcel.put(self.window(relay)?, room)?;
        self.tell(relay, Topic::Parcel, own, room)
    }

    /// Tells the process of `rank` a number. It arrives after all that this thread has put there.
    fn tell(&self, rank: usize, topic: Topic, subject: usize, number: usize) -> Result<()> {
        self.team
            .tell(self.addresses[rank].peer, self.id(topic, subject), number)
    }

    /// Waits for the number that the process of `rank` tells this one.
    fn hear(&self, rank: usize, topic: Topic, subject: usize) -> Result<usize> {
        self.team
            .hear(self.addresses[rank].peer, self.id(topic, subject))
    }

    fn id(&self, topic: Topic, subject: usize) -> CallId {
        let step = (topic as u32 + 1) << 16 | (self.first + subject) as u32;
        CallId {
            step,
            ..self.shared.meeting.id
        }
    }

    fn window(&self, rank: usize) -> Result<&'a dyn Window> {
        self.team.heap().window(self.addresses[rank].peer)
    }
}
