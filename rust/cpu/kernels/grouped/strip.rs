//! As many columns of a tile as have their sums in registers together.

use bytemuck::{Zeroable, cast};

use super::band::{COLUMNS, Factors, Line, Tile};
use super::numbers::RUN;
use super::stage::Stage;
use super::vector::{LANES, Vector, Widen};
use crate::cpu::kernels::element::Isa;

/// The sums of a strip while they are in registers.
pub struct Strip<'a, const ROWS: usize, const VECTORS: usize> {
    sums: [[Vector; VECTORS]; ROWS],
    /// Those of its first run of columns and of its last.
    factors: [&'a [Factors; ROWS]; 2],
    /// The position of its first vector in the tile.
    start: usize,
}

/// Repeats `$body` for each `$idx` below a constant of at most 8. The sums stay in registers only if
/// every loop over them is unrolled, which the compiler does not promise.
macro_rules! unroll {
    ($idx:ident in $len:ident, $body:expr) => {
        unroll!($idx in $len, $body, 0 1 2 3 4 5 6 7)
    };
    ($idx:ident in $len:ident, $body:expr, $($value:literal)*) => {{
        const { assert!($len <= 8) };
        $(if const { $value < $len } {
            // The remainder keeps the copies that never run within the bounds of an array.
            let $idx: usize = $value % $len;
            $body;
        })*
    }};
}

impl<'a, const ROWS: usize, const VECTORS: usize> Strip<'a, ROWS, VECTORS> {
    /// The strip at `idx` in a tile.
    #[inline(always)]
    pub fn load<T>(tile: &Tile<'a, T, ROWS>, idx: usize) -> Self {
        let (start, mut sums) = (idx * VECTORS, [[Vector::zeroed(); VECTORS]; ROWS]);
        if !tile.is_first {
            unroll!(row in ROWS, sums[row] = vectors_of(&tile.partials[row], start));
        }
        let [left, right] = tile.factors;
        let factors = [if start * LANES < RUN { left } else { right }, right];
        Self {
            sums,
            factors,
            start,
        }
    }

    /// Adds a term, from the `values` of the whole tile.
    #[inline(always)]
    pub fn add<T: Stage>(&mut self, isa: Isa, term: usize, values: &[T::Staged; COLUMNS]) {
        // There are registers for all the factors of a term, or else for all its values.
        if const { ROWS < VECTORS } {
            unroll!(idx in VECTORS, {
                unroll!(row in ROWS, self.add_vector::<T>(isa, term, values, row, idx));
            });
        } else {
            unroll!(row in ROWS, {
                unroll!(idx in VECTORS, self.add_vector::<T>(isa, term, values, row, idx));
            });
        }
    }

    #[inline(always)]
    fn add_vector<T: Stage>(
        &mut self,
        isa: Isa,
        term: usize,
        values: &[T::Staged; COLUMNS],
        row: usize,
        idx: usize,
    ) {
        let factor = Vector::splat(isa, self.factors[idx * LANES / RUN][row][term]);
        let place = T::place(isa, self.start) + T::place(isa, idx);
        let wide = Widen::widen_vector(isa, &values.as_chunks().0[place]);
        self.sums[row][idx] = wide.fma(isa, factor, self.sums[row][idx]);
    }

    /// Puts the sums back in the tile: scaled into its totals at the end of a span, and else as they are.
    #[inline(always)]
    pub fn store<T>(mut self, isa: Isa, tile: &mut Tile<'_, T, ROWS>) {
        let mut home = &mut *tile.partials;
        if let Some(scales) = tile.scales {
            home = tile.totals;
            let scales: [_; VECTORS] = vectors_of(scales, self.start);
            unroll!(row in ROWS, {
                let totals: [_; VECTORS] = vectors_of(&home[row], self.start);
                let sums = &mut self.sums[row];
                unroll!(idx in VECTORS, sums[idx] = sums[idx].fma(isa, scales[idx], totals[idx]));
            });
        }
        unroll!(row in ROWS, {
            let to = home[row].as_chunks_mut::<LANES>().0;
            unroll!(idx in VECTORS, to[self.start + idx] = cast(self.sums[row][idx]));
        });
    }
}

/// Some vectors of a line, from the one at `start` on.
#[inline(always)]
fn vectors_of<const LEN: usize>(line: &Line, start: usize) -> [Vector; LEN] {
    let mut vectors = [Vector::zeroed(); LEN];
    unroll!(idx in LEN, vectors[idx] = cast(line.as_chunks::<LANES>().0[start + idx]));
    vectors
}
