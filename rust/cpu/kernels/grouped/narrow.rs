//! The inner loop of the streamed product where the sums of a whole tile do not fit in registers.
//!
//! A tile is added in [strips](Strip) of as many columns as do fit. The next tile is
//! [staged](super::stage) meanwhile, which keeps the units that do not multiply busy.
//!
//! Everything in the loop must be inlined. One call, as by `for_each`, takes the instruction set and
//! the bounds out of the compiler's sight, and doubles the time.

use std::ops::Range;

use bytemuck::{Zeroable, cast_ref};

use super::ahead::NextBand;
use super::band::{Band, COLUMNS, Rows, Strided, Sums, TILE_ROWS, Tile, whole_depth};
use super::numbers::RUN;
use super::stage::{Stage, Staged};
use super::strip::Strip;
use super::vector::LANES;
use crate::cpu::kernels::element::Isa;

/// The loop, with room for two staged tiles.
#[repr(align(64))]
pub struct Loop<T: Stage>([Staged<T>; 2]);

impl<T: Stage> Loop<T> {
    pub fn new() -> Self {
        Self(Zeroable::zeroed())
    }

    /// The inner loop that [`Band::add`] takes.
    pub fn add_rows(&mut self, isa: Isa, band: Band<'_, T>, rows: Rows, sums: &mut Sums<'_>) {
        // A strip has 8 to 12 vectors of sums. Fewer would wait for each other, and more would spill.
        match rows.per_tile {
            1 => self.add_tiles::<1, 8>(isa, band, rows.all, sums),
            2 => self.add_tiles::<2, 4>(isa, band, rows.all, sums),
            3 => self.add_tiles::<3, 4>(isa, band, rows.all, sums),
            4 => self.add_tiles::<4, 2>(isa, band, rows.all, sums),
            5 => self.add_tiles::<5, 2>(isa, band, rows.all, sums),
            _ => self.add_tiles::<TILE_ROWS, 2>(isa, band, rows.all, sums),
        }
    }

    /// The same for tiles of `ROWS` rows, in strips that are `VECTORS` wide.
    #[inline(never)]
    fn add_tiles<const ROWS: usize, const VECTORS: usize>(
        &mut self,
        isa: Isa,
        band: Band<'_, T>,
        rows: Range<usize>,
        sums: &mut Sums<'_>,
    ) {
        isa.run(
            #[inline(always)]
            move |isa| {
                // AVX-512 has a loop of its own, so this one need not be compiled for it.
                assert!(!isa.is_avx512());
                let (band, num_tiles) = (band, band.width / COLUMNS);
                let mut next_band = NextBand::of(&band);
                let [mut current, mut next] = self.0.each_mut();
                for term in 0..band.depth {
                    Self::stage(isa, band.values_of(0), term, current);
                }
                for idx in 0..num_tiles {
                    let coming = band.values_of((idx + 1).min(num_tiles - 1));
                    // The first tile of these columns prepares the next ones.
                    Self::add_tile::<ROWS, VECTORS>(
                        isa,
                        band.tile(idx, rows.start, sums),
                        current,
                        #[inline(always)]
                        |term| {
                            next_band.fetch(term);
                            Self::stage(isa, coming, term, next);
                        },
                    );
                    for first_row in (rows.start + ROWS..rows.end).step_by(ROWS) {
                        let tile = band.tile(idx, first_row, sums);
                        Self::add_tile::<ROWS, VECTORS>(isa, tile, current, |_| {});
                    }
                    next_band.advance();
                    (current, next) = (next, current);
                }
            },
        );
    }

    /// Adds a tile, which has been `staged`. It calls `prepare` once for each term, at an even pace.
    #[inline(always)]
    fn add_tile<const ROWS: usize, const VECTORS: usize>(
        isa: Isa,
        mut tile: Tile<'_, T, ROWS>,
        staged: &Staged<T>,
        mut prepare: impl FnMut(usize),
    ) {
        let (num_strips, stored) = (COLUMNS / LANES / VECTORS, tile.values);
        let values = |term: usize| match T::IS_STAGED {
            true => &staged[term],
            false => cast_ref(stored.get(term)),
        };
        let (depth, share) = (stored.depth(), whole_depth::<T>(isa) / num_strips);
        if depth < whole_depth::<T>(isa) {
            for term in 0..depth {
                prepare(term);
            }
        }
        for idx in 0..num_strips {
            let mut strip = Strip::<ROWS, VECTORS>::load(&tile, idx);
            if depth < whole_depth::<T>(isa) {
                for term in 0..depth {
                    strip.add::<T>(isa, term, values(term));
                }
            } else {
                for step in 0..share {
                    for part in 0..num_strips {
                        let term = step * num_strips + part;
                        strip.add::<T>(isa, term, values(term));
                    }
                    // Zen 3 is faster with this after the terms than before them.
                    prepare(idx * share + step);
                }
            }
            strip.store(isa, &mut tile);
        }
    }

    /// Stages one term of a tile, if its numbers are of 8 bits.
    #[inline(always)]
    fn stage(isa: Isa, tile: Strided<'_, T, COLUMNS>, term: usize, to: &mut Staged<T>) {
        if !T::IS_STAGED {
            return;
        }
        let (runs, to) = (tile.get(term).as_chunks().0, to[term].as_chunks_mut().0);
        for idx in 0..COLUMNS / RUN {
            T::stage_run(isa, &runs[idx], &mut to[idx]);
        }
    }
}
