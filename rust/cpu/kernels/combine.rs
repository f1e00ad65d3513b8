//! Combine and the weight gradient: each rank reads the rows that its `slots` name.

use super::element::{Element, Isa, Sum};
use super::rows::{Encoding, Landing, Offer, Rows, part_of};
use super::workers::Tasks;
use super::{arithmetic, pages};
use crate::Result;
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
        let isa = Isa::detect();
        self.for_each_token(out, tasks, move |token, landings, out| {
            let terms = self.terms(token, weights, |_| true, landings)?;
            arithmetic::weighted_sum(isa, &terms, out);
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
                arithmetic::weighted_sum(isa, &terms, sum);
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

    /// The weight and the row of each term of a token, on the ranks for which `counts` holds.
    fn terms<'b, E: Element>(
        &'b self,
        token: usize,
        weights: Option<&[E::Sum]>,
        counts: impl Fn(i32) -> bool,
        landings: &'b mut [Landing],
    ) -> Result<Vec<(E::Sum, &'b [E])>> {
        let (slots, mut terms) = (self.slots_of(token), Vec::with_capacity(self.top_k));
        for (idx, landing) in landings.iter_mut().enumerate() {
            let weight = match weights {
                _ if !counts(slots[idx][0]) => continue,
                Some(weights) => weights[token * self.top_k + idx],
                None if slots[..idx].contains(&slots[idx]) => continue,
                None => E::Sum::ONE,
            };
            self.prefetch(token * self.top_k + idx + 1);
            terms.extend(self.row(slots[idx], landing)?.map(|row| (weight, row)));
        }
        Ok(terms)
    }

    /// Starts to fetch the row of the slot at this position among all slots.
    fn prefetch(&self, position: usize) {
        if let Some(&[rank @ 0..=i32::MAX, row @ 0..=i32::MAX]) = self.slots.get(position)
            && let Ok(rows) = part_of(self.group, rank as usize, 0)
        {
            rows.prefetch(row as usize);
        }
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
                let row = self.row(self.slots[idx], &mut landing)?;
                *out = row.map_or(E::Sum::ZERO, |row| arithmetic::dot(isa, token, row));
            }
            Ok(())
        });
    }

    /// The row of a slot, if it is kept.
    fn row<'b, E: Element>(
        &'b self,
        [rank, row]: Slot,
        landing: &'b mut Landing,
    ) -> Result<Option<&'b [E]>> {
        if row < 0 {
            return Ok(None);
        }
        let rows = part_of(self.group, rank as usize, 0);
        let bytes = rows.and_then(|rows| rows.read(row as usize, landing));
        let row = bytes.and_then(cast).map_err(|error| error.on(self.place))?;
        Ok(Some(row))
    }

    fn bytes_per_token<E>(&self) -> usize {
        (1 + self.top_k) * self.row_len * size_of::<E>()
    }
}
