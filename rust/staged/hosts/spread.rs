//! Route and dispatch across hosts: a token crosses once to each host that has a row for it.

use super::Crossing;
use super::bundle::{self, Bundle, Outgoing};
use super::mailbox::Topic;
use crate::Result;
use crate::core::tensor::{Tensor, TensorMut, cast};
use crate::core::verb::Verb;
use crate::cpu::kernels::{Offer, foreign_routing};
use crate::staged::{Outcome, collect};

pub(super) fn pull(
    crossing: &Crossing<'_>,
    own: &Offer<'_>,
    results: Vec<TensorMut<'_>>,
) -> Result<Outcome> {
    let (topology, mail, host) = (&crossing.topology, &crossing.mail, crossing.host);
    let is_route = crossing.request.verb == Verb::Route;
    let (num_tokens, tokens_by_host) = match is_route {
        // A tally is one row, which every host needs.
        true => (1, vec![vec![0]; topology.num_hosts()]),
        false => {
            let slots = crossing.operands[1];
            let tokens = topology.tokens_by_host(cast(slots.bytes)?, slots.shape.dims[1]);
            (slots.shape.dims[0], tokens)
        }
    };
    let (senders, _) = crossing.welcome(bundle::num_bytes(own, num_tokens), 0)?;

    // The parcel has the rows in the form in which they travel.
    let arrays = &crossing.parcel_of(crossing.own_idx, own)?;
    for host in crossing.other_hosts() {
        let (tokens, reply_offset) = (&tokens_by_host[host], 0);
        let bundle = Outgoing {
            arrays,
            tokens,
            reply_offset,
        };
        crossing.send(host, bundle)?;
    }
    for sender in senders {
        let start = mail.wait(Topic::Bundle, sender, sender)?;
        let members = topology.members(host).iter();
        for &member in members.filter(|&&member| member != crossing.own_idx) {
            mail.tell(member, Topic::Bundle, sender, start)?;
        }
    }

    let mut offers = crossing.offers_here(own)?;
    let mut tokens_by_sender = vec![None; offers.len()];
    for sender in topology.outsiders(host) {
        let relay = topology.relay(sender, host);
        let start = mail.wait(Topic::Bundle, sender, relay)?;
        // SAFETY: it has arrived, and its room goes with the relay's parcel, which the collect
        // releases after this function has returned.
        let bundle = unsafe { Bundle::open(crossing.segment(relay)?, start, own, num_tokens) }?;
        (offers[sender], tokens_by_sender[sender]) = (bundle.arrays, Some(bundle.tokens));
    }
    let mut operands = crossing.operands.to_vec();
    let source;
    if !is_route {
        source = renumber(cast(operands[0].bytes)?, num_tokens, &tokens_by_sender)?;
        let (shape, bytes) = (operands[0].shape, bytemuck::cast_slice(&source));
        operands[0] = Tensor { shape, bytes };
    }
    let participant = crossing.participant(&operands)?;
    collect::finish(crossing.request, &participant, &offers, results)
}

/// Makes each row's `source` name the position of its token in the sender's bundle, if it has one.
fn renumber(source: &[i32], num_tokens: usize, bundles: &[Option<&[u32]>]) -> Result<Vec<i32>> {
    let mut renumbered = source.to_vec();
    for source in renumbered.iter_mut().filter(|source| **source >= 0) {
        let sender = (*source as usize).checked_div(num_tokens);
        if let Some(Some(tokens)) = sender.and_then(|sender| bundles.get(sender)) {
            let token = *source as usize % num_tokens;
            let position = tokens.binary_search(&(token as u32));
            *source -= (token - position.map_err(|_| foreign_routing())?.min(token)) as i32;
        }
    }
    Ok(renumbered)
}
