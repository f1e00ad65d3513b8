//! Dispatch: each rank fills its rows from the tokens that `source` names.

use super::element::{Element, Isa, Sum};
use super::rows::{Encoding, Landing, Offer, foreign_routing, part_of};
use super::workers::{self, Tasks};
use super::{arithmetic, cache, pages};
use crate::core::config::Place;
use crate::core::plan::Slot;
use crate::core::tensor::{cast, cast_mut};
use crate::{Error, Result};

/// Results of this size, over a whole group, would not stay in the cache for the experts anyway.
const STREAMED_BYTES: usize = 64 << 20;
/// The same where rows come from other processes, whose copies of them need the cache too.
const STREAMED_BYTES_BETWEEN_PROCESSES: usize = 16 << 20;

/// The receiving side of one rank's dispatch.
#[derive(Clone, Copy)]
pub(super) struct Receiver<'a> {
    pub place: Place,
    /// What `source` counts for each rank.
    pub num_tokens: usize,
    /// The byte that fills the rows after the last one in use.
    pub padding: u8,
    pub source: &'a [i32],
    pub group: &'a [Offer<'a>],
}

/// A row to write, and the token that it takes.
struct Delivery<'a> {
    row: usize,
    sender: usize,
    token: usize,
    /// The token as it arrives.
    bytes: &'a [u8],
    /// Whether the result is too large for the cache.
    is_streamed: bool,
}

impl<'a> Receiver<'a> {
    /// Copies the rows of the array at position `part` of each offer.
    pub fn copy(self, part: usize, out: &'a mut [u8], tasks: &mut Tasks<'a>) {
        self.fill(part, out, true, tasks, |delivery, out| {
            match delivery.is_streamed {
                // SAFETY: a task writes each row once, and its thread ends with a fence.
                true => unsafe { cache::stream(delivery.bytes, out) },
                false => out.copy_from_slice(delivery.bytes),
            }
            Ok(())
        });
    }

    /// Scales each row by the weights of its slots. An offer is slots, weights and tokens.
    pub fn scale<E: Element>(self, out: &'a mut [u8], tasks: &mut Tasks<'a>) {
        let isa = Isa::detect();
        self.fill(2, out, false, tasks, move |delivery, out| {
            let of_token =
                |part| part_of(self.group, delivery.sender, part)?.stored(delivery.token);
            let (slots, weights) = (cast::<Slot>(of_token(0)?)?, cast::<E::Sum>(of_token(1)?)?);
            let here = [self.place.rank as i32, delivery.row as i32];
            let mine = slots.iter().zip(weights).filter(|(slot, _)| **slot == here);
            let factor = mine.fold(E::Sum::ZERO, |sum, (_, &weight)| sum + weight);
            arithmetic::scale::<E>(isa, factor, cast(delivery.bytes)?, cast_mut(out)?);
            Ok(())
        });
    }

    /// Multiplies each row of `rows` with its token, and gives zero for padding. An offer is as
    /// for [`Self::scale`].
    pub fn multiply<E: Element>(self, rows: &'a [E], out: &'a mut [E::Sum], tasks: &mut Tasks<'a>) {
        let (isa, row_len) = (
            Isa::detect(),
            rows.len().checked_div(out.len()).unwrap_or(0),
        );
        let (used, padding) = out.split_at_mut(num_used(self.source));
        padding.fill(E::Sum::ZERO);
        let multiply_run = move |first_row: usize, run: &mut [E::Sum]| {
            let mut landing = Landing::default();
            for (row, out) in (first_row..).zip(run) {
                *out = E::Sum::ZERO;
                if let Some((sender, token)) = self.origin(row)? {
                    let token = cast(part_of(self.group, sender, 2)?.read(token, &mut landing)?)?;
                    *out = arithmetic::dot(isa, token, &rows[row * row_len..][..row_len]);
                }
            }
            Ok(())
        };
        tasks.push_rows(used, 1, 2 * row_len * size_of::<E>(), move |first, run| {
            multiply_run(first, run).map_err(|error: Error| error.on(self.place))
        });
    }

    /// The sender and the token of a row, unless it is padding.
    fn origin(self, row: usize) -> Result<Option<(usize, usize)>> {
        let Ok(source) = usize::try_from(self.source[row]) else {
            return Ok(None);
        };
        let sender = source
            .checked_div(self.num_tokens)
            .ok_or_else(foreign_routing)?;
        Ok(Some((sender, source % self.num_tokens)))
    }

    /// Calls `write` for each row in use with its token from array `part`, and pads the rest.
    ///
    /// Where reading a token is dear, because it is quantised or far from the cache, each task
    /// takes many rows, in the order of their tokens, and so reads a token once. `is_copy` says
    /// that `write` only copies, so a token may be restored straight into the first of its rows.
    fn fill(
        self,
        part: usize,
        out: &'a mut [u8],
        is_copy: bool,
        tasks: &mut Tasks<'a>,
        write: impl Fn(Delivery<'_>, &mut [u8]) -> Result<()> + Copy + Send + 'a,
    ) {
        let row_bytes = out.len().checked_div(self.source.len()).unwrap_or(0);
        pages::prefer_huge(out);
        let (used, padding) = out.split_at_mut(num_used(self.source) * row_bytes);
        tasks.push(padding.len().min(1 << 20), move || {
            match self.padding {
                0 => pages::zero(padding),
                byte => padding.fill(byte),
            }
            Ok(())
        });

        let is_wide = row_bytes >= cache::MIN_STREAMED_ROW_BYTES;
        let mut arrays = self.group.iter().filter_map(|offer| offer.get(part));
        let limit = match arrays.clone().any(|rows| rows.numbers.is_some()) {
            true => STREAMED_BYTES_BETWEEN_PROCESSES,
            false => STREAMED_BYTES,
        };
        let is_streamed = is_wide && used.len() * self.group.len() >= limit;
        let by_token = is_streamed || is_wide && arrays.any(|x| x.encoding != Encoding::Plain);
        let write_run = move |first_row: usize, run: &mut [u8]| {
            pages::prepare(run);
            let mut rows: Vec<_> = (first_row..).zip(run.chunks_exact_mut(row_bytes)).collect();
            if by_token {
                rows.sort_by_key(|(row, _)| self.source[*row]);
            }
            let written =
                self.deliver(part, &mut rows, is_streamed, is_copy && !is_streamed, write);
            written.map_err(|error| error.on(self.place))
        };
        if by_token {
            let num_tasks = (2 * workers::num_threads()).div_ceil(self.group.len());
            let task_bytes = used.len().div_ceil(num_tasks);
            tasks.push_runs(used, row_bytes, row_bytes, task_bytes, write_run);
        } else {
            tasks.push_rows(used, row_bytes, row_bytes, write_run);
        }
    }

    /// Writes numbered rows. Neighbours that hold the same token share one read of it.
    fn deliver(
        self,
        part: usize,
        rows: &mut [(usize, &mut [u8])],
        is_streamed: bool,
        restores_in_place: bool,
        write: impl Fn(Delivery<'_>, &mut [u8]) -> Result<()>,
    ) -> Result<()> {
        let mut landing = Landing::default();
        for rows in rows.chunk_by_mut(|(a, _), (b, _)| self.source[*a] == self.source[*b]) {
            let Some((sender, token)) = self.origin(rows[0].0)? else {
                rows.iter_mut().for_each(|(_, out)| out.fill(0));
                continue;
            };
            let tokens = part_of(self.group, sender, part)?;
            let (bytes, rows) = match rows {
                [(_, first), rest @ ..]
                    if restores_in_place && tokens.encoding != Encoding::Plain =>
                {
                    tokens.read_into(token, first, &mut landing.encoded)?;
                    (&**first, rest)
                }
                _ => (tokens.read(token, &mut landing)?, rows),
            };
            for &mut (row, ref mut out) in rows {
                let delivery = Delivery {
                    row,
                    sender,
                    token,
                    bytes,
                    is_streamed,
                };
                write(delivery, out)?;
            }
        }
        Ok(())
    }
}

/// The rows up to the last that is not padding.
pub(super) fn num_used(source: &[i32]) -> usize {
    let last = source.iter().rposition(|&source| source >= 0);
    last.map_or(0, |row| row + 1)
}
