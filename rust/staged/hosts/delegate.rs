//! Combine and the weight gradient across hosts: rows stay on their host.
//!
//! A device sends its relay the slots of its tokens, with their weights or the tokens themselves.
//! The relay makes the same call on those, with the slots of other hosts left out, and sends the
//! results back. A partial sum then takes the place of the first slot that it stands for.

use super::Crossing;
use super::bundle::{self, Bundle, CHUNK_BYTES, Outgoing};
use super::mailbox::Topic;
use crate::Result;
use crate::core::plan::{NOWHERE, Slot};
use crate::core::tensor::{Shape, Tensor, TensorMut, cast, cast_mut};
use crate::core::verb::{Verb, float};
use crate::cpu::kernels::element::Sum;
use crate::cpu::kernels::workers::Tasks;
use crate::cpu::kernels::{Offer, Rows};
use crate::staged::parcel::LINE;
use crate::{ensure, with_element};

/// What another host has worked out for this device.
struct Reply<'a> {
    relay: usize,
    /// The tokens that it has a row for.
    tokens: &'a [u32],
    rows: Rows<'a>,
}

pub(super) fn pull(
    crossing: &Crossing<'_>,
    own: &Offer<'_>,
    mut results: Vec<TensorMut<'_>>,
) -> Result<()> {
    let (topology, mail, operands) = (&crossing.topology, &crossing.mail, crossing.operands);
    ensure!(results.len() == 1, "there is not one result");
    let result = results.remove(0);
    let (num_tokens, top_k) = (operands[1].shape.dims[0], operands[1].shape.dims[1]);
    let tokens_by_host = topology.tokens_by_host(cast(operands[1].bytes)?, top_k);
    let per_token = operands[1..operands.len() - 1].iter();
    let arrays = &per_token
        .map(|&x| Rows::of(x, None))
        .collect::<Result<Vec<_>>>()?;
    let form = reply_form(crossing, result.shape, &[])?;

    let reply_bytes = |host: usize| tokens_by_host[host].len() * form.sent(&[]).stride();
    let reply_room = |host| reply_bytes(host).next_multiple_of(LINE);
    let all_replies = crossing.other_hosts().map(reply_room).sum();
    let bundle_bytes = bundle::num_bytes(arrays, num_tokens);
    let (senders, mut reply_offset) = crossing.welcome(bundle_bytes, all_replies)?;
    let mut awaited = Vec::new();
    for host in crossing.other_hosts() {
        let tokens = &tokens_by_host[host];
        let bundle = Outgoing {
            arrays,
            tokens,
            reply_offset,
        };
        crossing.send(host, bundle)?;
        awaited.push((host, reply_offset));
        reply_offset += reply_room(host);
    }

    let mut offers = crossing.offers_here(own)?;
    let segment = crossing.segment(crossing.own_idx)?;
    for sender in senders {
        let start = mail.wait(Topic::Bundle, sender, sender)?;
        // SAFETY: it has arrived, and its room goes with this device's parcel, which the collect
        // releases after this function has returned.
        let bundle = unsafe { Bundle::open(segment, start, arrays, num_tokens) }?;
        answer(crossing, sender, &bundle, &offers, result.shape)?;
        mail.tell(sender, Topic::Reply, crossing.own_idx, 0)?;
    }

    let mut replies = Vec::new();
    for (host, offset) in awaited {
        let relay = topology.relay(crossing.own_idx, host);
        mail.wait(Topic::Reply, relay, relay)?;
        // SAFETY: as above.
        let rows = form.sent(unsafe { segment.bytes(offset, reply_bytes(host)) }?);
        let tokens = &tokens_by_host[host];
        replies.push(Reply {
            relay,
            tokens,
            rows,
        });
    }
    match crossing.request.verb {
        Verb::Dot => merge_products(crossing, &offers, &replies, result),
        _ => {
            for reply in &replies {
                offers[reply.relay] = vec![reply.rows];
            }
            add_partial_sums(crossing, &offers, &replies, result)
        }
    }
}

/// Rows of a result, as a relay has made them. Partial sums travel in the call's wire format.
fn reply_form<'a>(crossing: &Crossing<'_>, shape: &'a Shape, bytes: &'a [u8]) -> Result<Rows<'a>> {
    let request = crossing.request;
    let wire = request.config.wire.filter(|_| request.verb != Verb::Dot);
    Rows::of(Tensor { shape, bytes }, wire)
}

/// Makes the call on the rows of `offers`, with other operands in place of those per token.
fn compute(
    crossing: &Crossing<'_>,
    per_token: &[Tensor<'_>],
    offers: &[Offer<'_>],
    result: TensorMut<'_>,
) -> Result<()> {
    let mut operands = crossing.operands.to_vec();
    operands[1..][..per_token.len()].copy_from_slice(per_token);
    let participant = crossing.participant(&operands)?;
    let mut tasks = Tasks::default();
    participant.pull(offers, vec![result], &mut tasks)?;
    tasks.run()
}

/// The same slots, but for those on other hosts.
fn only_here(crossing: &Crossing<'_>, slots: &[u8]) -> Result<Vec<Slot>> {
    let keep = |&slot: &Slot| match crossing.topology.host_of_slot(slot) {
        Some(host) if host != crossing.host => NOWHERE,
        _ => slot,
    };
    Ok(cast(slots)?.iter().map(keep).collect())
}

/// Works out this host's part in the results of `sender`, and sends it a chunk at a time.
fn answer(
    crossing: &Crossing<'_>,
    sender: usize,
    bundle: &Bundle<'_>,
    offers: &[Offer<'_>],
    result: &Shape,
) -> Result<()> {
    let slots = only_here(crossing, bundle.arrays[0].bytes)?;
    let mut arrays = bundle.arrays.clone();
    arrays[0].bytes = bytemuck::cast_slice(&slots);
    let form = reply_form(crossing, result, &[])?;
    let (row_bytes, stride) = (form.row_bytes, form.sent(&[]).stride());
    let (num_tokens, chunk_len) = (bundle.tokens.len(), CHUNK_BYTES.div_ceil(row_bytes.max(1)));
    let mut room = vec![0_u64; (chunk_len.min(num_tokens) * row_bytes).div_ceil(8)];
    let mut encoded = Vec::new();

    for first in (0..num_tokens).step_by(chunk_len) {
        let len = chunk_len.min(num_tokens - first);
        let like = crossing.operands[1..].iter();
        let shapes: Vec<_> = like.map(|operand| operand.shape.with_rows(len)).collect();
        let per_token = arrays.iter().zip(&shapes).map(|(rows, shape)| Tensor {
            shape,
            bytes: &rows.bytes[first * rows.row_bytes..][..len * rows.row_bytes],
        });
        let shape = &result.with_rows(len);
        let bytes = &mut bytemuck::cast_slice_mut(&mut room)[..len * row_bytes];
        let out = TensorMut { shape, bytes };
        compute(crossing, &per_token.collect::<Vec<_>>(), offers, out)?;

        let rows = reply_form(crossing, shape, bytes)?;
        let sent = match rows.sent(&[]).encoding == rows.encoding {
            true => rows.bytes,
            false => encode(rows, &mut encoded)?,
        };
        let window = crossing.mail.window(sender)?;
        window.put(bundle.reply_offset.saturating_add(first * stride), sent)?;
    }
    Ok(())
}

fn encode<'a>(rows: Rows<'_>, out: &'a mut Vec<u8>) -> Result<&'a [u8]> {
    let (stride, mut tasks) = (rows.sent(&[]).stride(), Tasks::default());
    out.resize(rows.sent_bytes(), 0);
    tasks.push_rows(out, stride, rows.row_bytes, move |first_row, run| {
        let mut run = (first_row..).zip(run.chunks_exact_mut(stride));
        run.try_for_each(|(row, out)| rows.send(row, out))
    });
    tasks.run().map(|()| out.as_slice())
}

/// The positions in `slots` of those that row `row` of a reply stands for.
fn slots_of<'a>(
    crossing: &'a Crossing<'_>,
    slots: &'a [Slot],
    reply: &Reply<'_>,
    row: usize,
) -> impl Iterator<Item = usize> + use<'a> {
    let (topology, top_k) = (&crossing.topology, crossing.operands[1].shape.dims[1]);
    let (host, first) = (
        topology.host_of(reply.relay),
        reply.tokens[row] as usize * top_k,
    );
    (first..first + top_k).filter(move |&idx| topology.host_of_slot(slots[idx]) == Some(host))
}

/// Sums this host's rows and the partial sums, which `offers` hold as those of their relays.
fn add_partial_sums(
    crossing: &Crossing<'_>,
    offers: &[Offer<'_>],
    replies: &[Reply<'_>],
    result: TensorMut<'_>,
) -> Result<()> {
    let mut per_token = crossing.operands[1..crossing.operands.len() - 1].to_vec();
    let (all, mut slots) = (
        cast(per_token[0].bytes)?,
        only_here(crossing, per_token[0].bytes)?,
    );
    let mut partial = Vec::new();
    for reply in replies {
        for row in 0..reply.tokens.len() {
            if let Some(idx) = slots_of(crossing, all, reply, row).next() {
                slots[idx] = [reply.relay as i32, row as i32];
                partial.push(idx);
            }
        }
    }
    per_token[0].bytes = bytemuck::cast_slice(&slots);
    with_element!(float(result.shape)?, E => {
        type Weight = <E as crate::cpu::kernels::element::Element>::Sum;
        let mut weights: Vec<Weight>;
        if let Some(operand) = per_token.get_mut(1) {
            weights = cast(operand.bytes)?.to_vec();
            partial.iter().for_each(|&idx| weights[idx] = Weight::ONE);
            operand.bytes = bytemuck::cast_slice(&weights);
        }
        compute(crossing, &per_token, offers, result)
    })
}

/// Works out the products of this host's slots, and copies those of the others from the replies.
fn merge_products(
    crossing: &Crossing<'_>,
    offers: &[Offer<'_>],
    replies: &[Reply<'_>],
    TensorMut { shape, bytes }: TensorMut<'_>,
) -> Result<()> {
    let table = crossing.operands[1];
    let (all, top_k) = (cast(table.bytes)?, table.shape.dims[1]);
    let slots = only_here(crossing, table.bytes)?;
    let here = Tensor {
        shape: table.shape,
        bytes: bytemuck::cast_slice(&slots),
    };
    compute(crossing, &[here], offers, TensorMut { shape, bytes })?;
    with_element!(float(shape)?, Product => {
        let out = cast_mut::<Product>(bytes)?;
        for reply in replies {
            let products = cast::<Product>(reply.rows.bytes)?;
            for row in 0..reply.tokens.len() {
                for idx in slots_of(crossing, all, reply, row) {
                    out[idx] = products[row * top_k + idx % top_k];
                }
            }
        }
    });
    Ok(())
}
