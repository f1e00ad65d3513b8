//! Combine and the weight gradient: each rank reads the rows that its `slots` name.

use super::cache::{self, Room};
use super::element::{Element, Isa, Sum};
use super::rows::{Encoding, Landing, Offer, Rows, part_of};
use super::workers::Tasks;
use super::{arithmetic, pages, wire};
use crate::Result;
use crate::core::codec::Wire;
use crate::core::config::Place;
use crate::core::plan::Slot;
use crate::core::tensor::cast;

/// The tokens of one rank, as they take their rows back. An offer is the rows alone.
#[derive(Clone, Copy)]
pub(super) struct Collector<'a> {
    pub place: Place,
    pub top_k: usize,
    pub row_len: usize,
    pub slots: &'a [Slot],
    pub group: &'a [Offer<'a>],
}

impl<'a> Collector<'a> {
    /// Sums each token's rows: one term per slot with weights, and one per row without.
    pub fn sum<E: Element>(
        self,
        weights: Option<&'a [E::Sum]>,
        out: &'a mut [E],
        tasks: &mut Tasks<'a>,
    ) {
        let (isa, mut strips) = (Isa::detect(), Room::default());
        self.for_each_token(out, tasks, move |token, landings, out| {
            let terms = self.terms(token, weights, |_| true, landings)?;
            add_up(isa, &terms, &mut strips, out);
            Ok(())
        });
    }

    /// Sums each token's rows on each rank, and then those sums in the order of their first slots.
    /// A rank's sum is rounded, and arrives as a row of the array `like` would.
    pub fn sum_by_rank<E: Element>(
        self,
        weights: Option<&'a [E::Sum]>,
        like: Rows<'a>,
        out: &'a mut [E],
        tasks: &mut Tasks<'a>,
    ) {
        let (isa, mut sums, mut landing) = (Isa::detect(), Vec::new(), Landing::default());
        let mut strips = Room::default();
        self.for_each_token(out, tasks, move |token, landings, out| {
            let mut ranks = Vec::with_capacity(self.top_k);
            for &[rank, row] in self.slots_of(token) {
                if row >= 0 && !ranks.contains(&rank) {
                    ranks.push(rank);
                }
            }
            let len = ranks.len() * self.row_len;
            sums.resize(len.max(sums.len()), E::zeroed());
            for (&rank, sum) in ranks.iter().zip(sums.chunks_exact_mut(self.row_len)) {
                let terms = self.terms(token, weights, |there| there == rank, landings)?;
                add_up(isa, &terms, &mut strips, sum);
                // A row that came quantised is a sum that was made elsewhere.
                let stored = part_of(self.group, rank as usize, 0)?.encoding;
                if like.encoding != Encoding::Plain && stored == Encoding::Plain {
                    let bytes = bytemuck::cast_slice(sum);
                    Rows { bytes, ..like }.read(0, &mut landing)?;
                    sum.copy_from_slice(cast(landing.row(like.row_bytes))?);
                }
            }
            let terms = sums[..len].chunks_exact(self.row_len);
            let terms = Vec::from_iter(terms.map(|sum| (E::Sum::ONE, sum)));
            arithmetic::weighted_sum(isa, &terms, out);
            Ok(())
        });
    }

    /// Adds the tasks that call `write(token, landings, out)`, with a landing for each slot.
    fn for_each_token<E: Element>(
        self,
        out: &'a mut [E],
        tasks: &mut Tasks<'a>,
        write: impl FnMut(usize, &mut [Landing], &mut [E]) -> Result<()> + Clone + Send + 'a,
    ) {
        pages::prefer_huge(bytemuck::cast_slice_mut(out));
        let work = self.bytes_per_token::<E>();
        tasks.push_rows(out, self.row_len, work, move |first_token, run| {
            pages::prepare(bytemuck::cast_slice_mut(run));
            let (mut write, mut landings) = (write.clone(), vec![Landing::default(); self.top_k]);
            let mut tokens = (first_token..).zip(run.chunks_exact_mut(self.row_len));
            tokens.try_for_each(|(token, out)| write(token, &mut landings, out))
        });
    }

    /// The terms of a token, on the ranks for which `counts` holds.
    fn terms<'b, E: Element>(
        &'b self,
        token: usize,
        weights: Option<&[E::Sum]>,
        counts: impl Fn(i32) -> bool,
        landings: &'b mut [Landing],
    ) -> Result<Vec<Term<'b, E>>> {
        let (slots, mut terms) = (self.slots_of(token), Vec::with_capacity(self.top_k));
        for (idx, landing) in landings.iter_mut().enumerate() {
            let weight = match weights {
                _ if !counts(slots[idx][0]) => continue,
                Some(weights) => weights[token * self.top_k + idx],
                None if slots[..idx].contains(&slots[idx]) => continue,
                None => E::Sum::ONE,
            };
            let row = self.row(slots[idx], |rows, row| rows.read_unrounded(row, landing))?;
            terms.extend(row.map(|(row, wire)| Term { weight, row, wire }));
        }
        Ok(terms)
    }

    fn slots_of(&self, token: usize) -> &'a [Slot] {
        &self.slots[token * self.top_k..][..self.top_k]
    }

    /// Multiplies each token of `x` with the row of each of its slots.
    pub fn dot<E: Element>(self, x: &'a [E], out: &'a mut [E::Sum], tasks: &mut Tasks<'a>) {
        let isa = Isa::detect();
        let work = self.bytes_per_token::<E>();
        tasks.push_rows(out, self.top_k, work, move |first_token, run| {
            let mut landing = Landing::default();
            for (idx, out) in (first_token * self.top_k..).zip(run) {
                let token = &x[idx / self.top_k * self.row_len..][..self.row_len];
                let row = self.row(self.slots[idx], |rows, row| {
                    cast(rows.read(row, &mut landing)?)
                })?;
                *out = row.map_or(E::Sum::ZERO, |row| arithmetic::dot(isa, token, row));
            }
            Ok(())
        });
    }

    /// What `read` makes of the row of a slot, if the slot is kept.
    fn row<T>(
        &self,
        [rank, row]: Slot,
        read: impl FnOnce(&'a Rows<'a>, usize) -> Result<T>,
    ) -> Result<Option<T>> {
        if row < 0 {
            return Ok(None);
        }
        let found = part_of(self.group, rank as usize, 0).and_then(|rows| read(rows, row as usize));
        found.map(Some).map_err(|error| error.on(self.place))
    }

    fn bytes_per_token<E>(&self) -> usize {
        (1 + self.top_k) * self.row_len * size_of::<E>()
    }
}

/// One term of a token's sum.
struct Term<'a, E: Element> {
    weight: E::Sum,
    row: &'a [E],
    /// The format that the row has yet to be rounded to.
    wire: Option<Wire>,
}

/// Writes the sum of the terms.
///
/// Rows that need rounding take turns, a strip at a time. Memory then fetches all of them while one
/// is being rounded, and the rounded strips stay in the L1 cache.
fn add_up<E: Element>(isa: Isa, terms: &[Term<'_, E>], room: &mut Room, out: &mut [E]) {
    if terms.iter().all(|term| term.wire.is_none()) {
        let terms = Vec::from_iter(terms.iter().map(|term| (term.weight, term.row)));
        return arithmetic::weighted_sum(isa, &terms, out);
    }
    // A strip is whole blocks of every format. Without AVX-512, `round` costs more to start.
    let strip_len = if isa.is_avx512() { 256 } else { 1024 };
    let strips = bytemuck::cast_slice_mut(room.take(terms.len() * strip_len * size_of::<E>()));
    // From there on, `round` fetches ahead by itself.
    let head_len = strip_len.max(512).min(out.len());
    for term in terms {
        cache::prefetch_from(&term.row[..head_len], 0);
    }
    for (idx, out) in out.chunks_mut(strip_len).enumerate() {
        let rounded = terms
            .iter()
            .zip(strips.chunks_exact_mut(strip_len))
            .map(|(term, strip)| {
                let (row, strip) = (
                    &term.row[idx * strip_len..][..out.len()],
                    &mut strip[..out.len()],
                );
                let Some(format) = term.wire else {
                    return (term.weight, row);
                };
                wire::round(isa, format, row, strip);
                (term.weight, &*strip)
            });
        arithmetic::weighted_sum(isa, &Vec::from_iter(rounded), out);
    }
}
