//! Combine and the weight gradient: each rank reads the rows that its `slots` name.

use super::element::{Element, Isa, Sum};
use super::rows::{Landing, Offer, part_of};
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
        pages::prefer_huge(bytemuck::cast_slice_mut(out));
        let work = self.bytes_per_token::<E>();
        tasks.push_rows(out, self.row_len, work, move |first_token, run| {
            pages::prepare(bytemuck::cast_slice_mut(run));
            let mut landings = vec![Landing::default(); self.top_k];
            for (token, out) in (first_token..).zip(run.chunks_exact_mut(self.row_len)) {
                let first_slot = token * self.top_k;
                let slots = &self.slots[first_slot..][..self.top_k];
                let mut terms = Vec::with_capacity(self.top_k);
                for (idx, landing) in landings.iter_mut().enumerate() {
                    let weight = match weights {
                        Some(weights) => weights[first_slot + idx],
                        None if slots[..idx].contains(&slots[idx]) => continue,
                        None => E::Sum::ONE,
                    };
                    terms.extend(self.row(slots[idx], landing)?.map(|row| (weight, row)));
                }
                arithmetic::weighted_sum(isa, &terms, out);
            }
            Ok(())
        });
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
