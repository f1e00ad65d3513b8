//! Combine and the weight gradient across hosts, where the rows stay on their host.
//!
//! A rank sends its relay the slots of its tokens, with their weights or the tokens themselves. The
//! relay makes the same call on those, with the slots of other hosts left out, and sends the
//! results back. In a combine, the sender then adds each host's partial sum where the token's first
//! slot on that host stood.

use super::{Crossing, Topic};
use crate::core::codec::Codec;
use crate::core::plan::{NOWHERE, Slot};
use crate::core::tensor::{Shape, Tensor, TensorMut, cast};
use crate::core::verb::{Terms, Verb, float};
use crate::cpu::exchange::local::Rank;
use crate::cpu::exchange::parcel::{self, CHUNK_BYTES, Parcel};
use crate::cpu::kernels::element::{Element, Sum};
use crate::cpu::kernels::workers::Tasks;
use crate::cpu::kernels::{Offer, Participant, Rows};
use crate::{Result, with_element};

/// What a rank has asked of another host.
struct Question {
    host: usize,
    /// The tokens that have a slot there.
    tokens: Vec<u32>,
    /// Where the row for each of them is to arrive.
    reply_offset: usize,
}

/// The operands that have a row for each token: the slots, and the weights or the tokens.
fn per_token<'a, 'b>(participant: &'a Participant<'b>) -> &'a [Tensor<'b>] {
    &participant.operands[1..participant.operands.len() - 1]
}

fn arrays_of<'a>(participant: &Participant<'a>) -> Result<Offer<'a>> {
    per_token(participant)
        .iter()
        .map(|&array| Rows::of(array, None))
        .collect()
}

/// Rows of a result, as a relay has made them. Partial sums travel in the config's wire format.
fn reply_rows<'a>(like: &Participant<'_>, shape: &'a Shape, bytes: &'a [u8]) -> Result<Rows<'a>> {
    let codec = like
        .terms
        .codec()
        .filter(|codec| matches!(codec, Codec::Wire(_)));
    Rows::of(Tensor { shape, bytes }, codec)
}

/// Computes `result` from `offers` as the rank `like` would, but with `per_token` in place of its
/// slots and, if a second array is given, of its weights or tokens.
fn compute(
    terms: &Terms,
    like: &Participant<'_>,
    per_token: &[Tensor<'_>],
    offers: &[Offer<'_>],
    result: TensorMut<'_>,
) -> Result<()> {
    let (mut operands, results) = (like.operands.clone(), vec![result]);
    operands[1..][..per_token.len()].copy_from_slice(per_token);
    let participant = Participant::new(terms, like.device_idx, &operands, &results)?;
    let mut tasks = Tasks::default();
    participant.pull(offers, results, &mut tasks)?;
    tasks.run()
}

impl Crossing<'_> {
    /// Writes the results of `ranks`, given the offers of this host.
    pub(super) fn fetch(&self, ranks: Vec<Rank<'_, '_>>, offers: &[Offer<'_>]) -> Result<()> {
        let (like, shape) = (ranks[0].0, ranks[0].1.results[0].shape);
        let (arrays, form) = (arrays_of(like)?, reply_rows(like, shape, &[])?);
        self.make_room(|_| parcel::num_bytes(&arrays, like.sizes.num_tokens))?;
        let questions = ranks
            .iter()
            .map(|(participant, _)| self.ask(participant, form.sent_row_bytes()));
        let questions = questions.collect::<Result<Vec<_>>>()?;

        for sender in self.senders() {
            let start = self.hear(sender, Topic::Parcel, sender)?;
            let parcel = self
                .shared
                .open(self.team.heap().own_idx(), start, &arrays)?;
            self.answer(like, sender, &parcel, offers, shape)?;
            self.tell(sender, Topic::Reply, sender, 0)?;
        }

        for ((participant, mut part), questions) in ranks.into_iter().zip(questions) {
            let (own, mut replies) = (participant.device_idx - self.first, Vec::new());
            for Question {
                host,
                tokens,
                reply_offset,
            } in &questions
            {
                let relay = self.topology.relay(own, *host);
                let len = tokens.len() * form.sent_row_bytes();
                self.hear(relay, Topic::Reply, own)?;
                // SAFETY: the reply has arrived, and its room is part of the call's loan.
                let bytes = unsafe { self.team.heap().own().bytes(*reply_offset, len) }?;
                replies.push((relay, form.sent(tokens, bytes)));
            }
            match participant.terms.verb {
                Verb::Dot => {
                    self.merge_products(participant, offers, &replies, part.results.remove(0))
                }
                _ => self.add_partial_sums(participant, offers, &replies, part.results.remove(0)),
            }?;
        }
        Ok(())
    }

    /// Sends each other host the tokens of a rank that have a slot there.
    fn ask(&self, participant: &Participant<'_>, reply_row_bytes: usize) -> Result<Vec<Question>> {
        let mut tokens = self.tokens_by_host(participant)?;
        let ask = |host: usize| {
            let tokens = std::mem::take(&mut tokens[host]);
            let reply_offset = self.shared.loan.take(tokens.len() * reply_row_bytes)?;
            let parcel = Parcel {
                arrays: arrays_of(participant)?,
                numbers: &tokens,
                reply_offset,
            };
            self.send(participant.device_idx - self.first, host, &parcel)?;
            Ok(Question {
                host,
                tokens,
                reply_offset,
            })
        };
        self.other_hosts().map(ask).collect()
    }

    /// Works out this host's part in the results of `sender`, and sends it a chunk at a time.
    fn answer(
        &self,
        like: &Participant<'_>,
        sender: usize,
        parcel: &Parcel<'_>,
        offers: &[Offer<'_>],
        result: &Shape,
    ) -> Result<()> {
        let slots = self.only_here(parcel.arrays[0].bytes)?;
        let mut arrays = parcel.arrays.clone();
        arrays[0].bytes = bytemuck::cast_slice(&slots);
        // The offers already say whether single rows are quantised. A partial sum is quantised only
        // once, as it is sent, so this call must not do it too.
        let mut terms = like.terms.clone();
        terms.config.wire = None;
        let (row_bytes, num_tokens) = (result.row_bytes()?, parcel.numbers.len());
        let chunk_len = CHUNK_BYTES.div_ceil(row_bytes.max(1));
        let mut room = vec![0_u64; (chunk_len.min(num_tokens) * row_bytes).div_ceil(8)];

        for first in (0..num_tokens).step_by(chunk_len) {
            let len = chunk_len.min(num_tokens - first);
            let shapes = Vec::from_iter(per_token(like).iter().map(|it| it.shape.with_rows(len)));
            let operands = arrays.iter().zip(&shapes).map(|(rows, shape)| Tensor {
                shape,
                bytes: &rows.bytes[first * rows.row_bytes..][..len * rows.row_bytes],
            });
            let shape = &result.with_rows(len);
            let bytes = &mut bytemuck::cast_slice_mut(&mut room)[..len * row_bytes];
            compute(
                &terms,
                like,
                &Vec::from_iter(operands),
                offers,
                TensorMut { shape, bytes },
            )?;

            let rows = reply_rows(like, shape, bytes)?;
            let offset = parcel
                .reply_offset
                .saturating_add(first * rows.sent_row_bytes());
            self.window(sender)?.put(offset, &rows.encoded()?)?;
        }
        Ok(())
    }

    /// A copy of `slots` in which those on other hosts go nowhere.
    fn only_here(&self, slots: &[u8]) -> Result<Vec<Slot>> {
        let keep = |&slot: &Slot| match self.topology.host_of_slot(slot) {
            Some(host) if host != self.host => NOWHERE,
            _ => slot,
        };
        Ok(cast(slots)?.iter().map(keep).collect())
    }

    /// Sums this host's rows and the partial sums, which stand in as the offers of their relays.
    fn add_partial_sums(
        &self,
        own: &Participant<'_>,
        offers: &[Offer<'_>],
        replies: &[(usize, Rows<'_>)],
        result: TensorMut<'_>,
    ) -> Result<()> {
        let (mut operands, mut offers, top_k) =
            (per_token(own).to_vec(), offers.to_vec(), own.sizes.top_k);
        let (all, mut slots) = (cast(operands[0].bytes)?, self.only_here(operands[0].bytes)?);
        let mut replaced = Vec::new();
        for &(relay, rows) in replies {
            offers[relay] = vec![rows];
            let host = Some(self.topology.host_of(relay));
            for &token in rows.numbers.unwrap_or_default() {
                let first = token as usize * top_k;
                let is_there = |&slot| self.topology.host_of_slot(slot) == host;
                if let Some(idx) = all[first..][..top_k].iter().position(is_there) {
                    slots[first + idx] = [relay as i32, token as i32];
                    replaced.push(first + idx);
                }
            }
        }
        operands[0].bytes = bytemuck::cast_slice(&slots);
        with_element!(float(result.shape)?, E => {
            let mut weights: Vec<<E as Element>::Sum>;
            if let Some(operand) = operands.get_mut(1) {
                weights = cast(operand.bytes)?.to_vec();
                replaced.iter().for_each(|&idx| weights[idx] = Sum::ONE);
                operand.bytes = bytemuck::cast_slice(&weights);
            }
            compute(own.terms, own, &operands, &offers, result)
        })
    }

    /// Works out the products of this host's slots, and takes those of the others from the replies.
    fn merge_products(
        &self,
        own: &Participant<'_>,
        offers: &[Offer<'_>],
        replies: &[(usize, Rows<'_>)],
        TensorMut { shape, bytes }: TensorMut<'_>,
    ) -> Result<()> {
        let (mut table, slots) = (own.operands[1], self.only_here(own.operands[1].bytes)?);
        table.bytes = bytemuck::cast_slice(&slots);
        compute(own.terms, own, &[table], offers, TensorMut { shape, bytes })?;
        for (_, rows) in replies {
            for &token in rows.numbers.unwrap_or_default() {
                // Each product is computed on one host and is all zero bits on the others, so OR
                // merges them.
                let out = bytes[token as usize * rows.row_bytes..].iter_mut();
                out.zip(rows.stored(token as usize)?)
                    .for_each(|(out, byte)| *out |= byte);
            }
        }
        Ok(())
    }
}
