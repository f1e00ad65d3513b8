//! The part of a collect that crosses the network, when a call's devices are on several hosts.
//!
//! Each device has one *relay* on every other host ([`topology`]), and sends it one [`bundle`]:
//! its rows for those of its tokens that have a slot there.
//!
//! - In route and dispatch, the devices of that host read the bundle in place ([`spread`]).
//! - In combine and the weight gradient, the relay works on its host's rows for the sender, and
//!   replies with one partial result per token ([`delegate`]).
//!
//! Only the tickets show who is where. So a relay first makes room for its bundles, and tells the
//! senders through their [`mailbox`]es. No device waits before it has done that, and none
//! waits for a reply before it has served its own senders, so the waits form no cycle.

mod bundle;
mod delegate;
pub mod mailbox;
mod spread;

use crate::peers::topology::Topology;
use mailbox::{Mail, Topic};

use super::ticket::Ticket;
use super::world::Device;
use super::{Outcome, Request, parcel};
use crate::core::tensor::{Tensor, TensorMut};
use crate::core::verb::Verb;
use crate::cpu::kernels::{Offer, Participant};
use crate::peers::Segment;
use crate::{Error, Result};

/// Where the devices that hold `tickets` are. They are connected.
pub(super) fn locate(device: &Device<'_>, tickets: &[Ticket]) -> Result<Topology> {
    let world = device.world;
    let host = |ticket: &Ticket| {
        Ok(world
            .heap
            .card(world.process_of(ticket.device as usize)?)?
            .host)
    };
    let hosts: Result<Vec<_>> = tickets.iter().map(host).collect();
    Ok(Topology::new(hosts?))
}

/// One device's part in a call that spans hosts. Its *peers* are those of [`Request::readers`].
struct Crossing<'a> {
    device: &'a Device<'a>,
    request: &'a Request,
    operands: &'a [Tensor<'a>],
    topology: Topology,
    mail: Mail<'a>,
    /// This device's position among its peers, and its host.
    own_idx: usize,
    host: usize,
}

/// Writes the results of a call, given the tickets of the mesh and the topology of its readers.
pub(super) fn pull(
    device: &Device<'_>,
    request: &Request,
    tickets: &[Ticket],
    topology: Topology,
    (operands, results): (&[Tensor<'_>], Vec<TensorMut<'_>>),
) -> Result<Outcome> {
    let own_idx = request.mesh_idx - request.readers().start;
    let crossing = Crossing {
        mail: Mail::new(device, request, tickets, request.readers()),
        host: topology.host_of(own_idx),
        device,
        request,
        operands,
        topology,
        own_idx,
    };
    let participant = crossing.participant(operands)?;
    let own = participant.offer()?;
    match request.verb {
        Verb::Route | Verb::Dispatch => spread::pull(&crossing, &own, results),
        Verb::Combine | Verb::Dot => {
            delegate::pull(&crossing, &own, results).map(|()| Outcome::Done)
        }
    }
}

impl<'a> Crossing<'a> {
    /// This device's part in the same verb, with other operands.
    fn participant<'b>(&self, operands: &[Tensor<'b>]) -> Result<Participant<'b>> {
        let request = self.request;
        Participant::new(request.verb, request.config, request.place(), operands)
    }

    /// The other hosts, starting with the next so that not all send to the same one at once.
    fn other_hosts(&self) -> impl Iterator<Item = usize> + use<> {
        let (host, num_hosts) = (self.host, self.topology.num_hosts());
        (1..num_hosts).map(move |step| (host + step) % num_hosts)
    }

    /// Makes room for a bundle of `bundle_bytes` from each peer whose relay this device is, and
    /// tells them. Returns those peers, and the offset of `more_bytes` of further room.
    ///
    /// The room goes with this device's parcel, so it lasts until its host is done with that.
    fn welcome(&self, bundle_bytes: usize, more_bytes: usize) -> Result<(Vec<usize>, usize)> {
        let senders: Vec<_> = self.topology.senders_to(self.own_idx).collect();
        let bundles = senders.len() * bundle_bytes;
        let ticket = self.mail.ticket(self.own_idx);
        let start = parcel::annex(self.device, ticket, bundles + more_bytes)?;
        for (idx, &sender) in senders.iter().enumerate() {
            let room = start + idx * bundle_bytes;
            self.mail.tell(sender, Topic::Room, self.own_idx, room)?;
        }
        Ok((senders, start + bundles))
    }

    /// Sends a bundle to this device's relay on `host`.
    fn send(&self, host: usize, bundle: bundle::Outgoing<'_>) -> Result<()> {
        let relay = self.topology.relay(self.own_idx, host);
        let room = self.mail.wait(Topic::Room, relay, relay)?;
        bundle.put(self.mail.window(relay)?, room)?;
        self.mail.tell(relay, Topic::Bundle, self.own_idx, room)
    }

    /// The heap of a peer on this host.
    fn segment(&self, peer: usize) -> Result<&'a Segment> {
        let segment = self.mail.window(peer)?.mapped();
        segment.ok_or_else(|| Error::Internal("a peer of this host is not mapped".into()))
    }

    /// The offer in the parcel of a peer on this host, or of this device.
    fn parcel_of(&self, peer: usize, own: &Offer<'_>) -> Result<Offer<'a>> {
        // SAFETY: the collect releases the parcels after `pull` has returned.
        unsafe { parcel::open(self.segment(peer)?, &self.mail.ticket(peer).parcel, own) }
    }

    /// The offer of each peer. Those of other hosts are empty.
    fn offers_here<'b>(&self, own: &Offer<'b>) -> Result<Vec<Offer<'b>>>
    where
        'a: 'b,
    {
        let mut offers = vec![Offer::new(); self.topology.num_peers()];
        for &peer in self.topology.members(self.host) {
            offers[peer] = match peer == self.own_idx {
                true => own.clone(),
                false => self.parcel_of(peer, own)?,
            };
        }
        Ok(offers)
    }
}
