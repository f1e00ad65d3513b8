//! Which peers of a call share a host, who relays for whom, and which tokens go where. It is pure,
//! and every peer works out the same relays.

use std::collections::HashMap;
use std::hash::Hash;

use crate::core::plan::Slot;

/// The hosts of a call's peers. Hosts are numbered in the order of their first peers.
#[derive(Clone, Debug)]
pub struct Topology {
    host_of: Vec<usize>,
    /// The peers of each host, in order.
    members: Vec<Vec<usize>>,
}

impl Topology {
    /// Takes what identifies the host of each peer.
    pub fn new<Id: Eq + Hash>(ids: impl IntoIterator<Item = Id>) -> Self {
        let (mut numbers, mut members) = (HashMap::new(), Vec::new());
        let number = |(peer, id)| {
            let host = *numbers.entry(id).or_insert_with(|| {
                members.push(Vec::new());
                members.len() - 1
            });
            members[host].push(peer);
            host
        };
        let host_of = ids.into_iter().enumerate().map(number).collect();
        Self { host_of, members }
    }

    /// The number of peers.
    pub fn num_peers(&self) -> usize {
        self.host_of.len()
    }

    /// The number of hosts.
    pub fn num_hosts(&self) -> usize {
        self.members.len()
    }

    /// The host of a peer.
    pub fn host_of(&self, peer: usize) -> usize {
        self.host_of[peer]
    }

    /// The peers of a host, in order.
    pub fn members(&self, host: usize) -> &[usize] {
        &self.members[host]
    }

    /// The peers that are not on `host`, in order.
    pub fn outsiders(&self, host: usize) -> impl Iterator<Item = usize> {
        (0..self.num_peers()).filter(move |&peer| self.host_of[peer] != host)
    }

    /// The peer of `host` that receives the parcel of `sender`, which is on another host. Senders
    /// are spread evenly over the peers of `host`.
    pub fn relay(&self, sender: usize, host: usize) -> usize {
        let members = self.members(host);
        let nth_outsider = sender - members.partition_point(|&member| member < sender);
        members[nth_outsider % members.len()]
    }

    /// The host of a slot's row. A slot that was dropped, or names no peer, has none.
    pub fn host_of_slot(&self, [rank, row]: Slot) -> Option<usize> {
        let host = self.host_of.get(usize::try_from(rank).ok()?);
        host.copied().filter(|_| row >= 0)
    }

    /// For each host, the tokens that have a slot there, in order and each once.
    pub fn tokens_by_host(&self, slots: &[Slot], top_k: usize) -> Vec<Vec<u32>> {
        let mut tokens = vec![Vec::new(); self.num_hosts()];
        for (token, slots) in (0..).zip(slots.chunks(top_k.max(1))) {
            for host in slots.iter().filter_map(|&slot| self.host_of_slot(slot)) {
                if tokens[host].last() != Some(&token) {
                    tokens[host].push(token);
                }
            }
        }
        tokens
    }
}
