//! What the inner loops of the streamed product work on: a few rows of a matrix, cut into tiles.

use std::ops::Range;

use bytemuck::Pod;

use super::numbers::RUN;
use super::piece::even_share;
use crate::cpu::kernels::element::Isa;

/// The most rows of the matrix that are read side by side.
pub const DEPTH: usize = 32;
/// The columns of a tile. In 8 bits they are one cache line.
pub const COLUMNS: usize = 2 * RUN;
/// The most rows of sums in a tile.
pub const TILE_ROWS: usize = 6;

/// The rows of a whole band.
///
/// Without AVX-512, the loop for wide numbers comes back to each cache line. So it takes few rows,
/// whose lines cannot push each other out of the L1 cache.
#[inline(always)]
pub fn whole_depth<T>(isa: Isa) -> usize {
    match isa.is_avx512() || size_of::<T>() == 1 {
        true => DEPTH,
        false => DEPTH / 4,
    }
}

/// Some columns of up to [`DEPTH`] rows of a matrix, and what they are multiplied by.
#[derive(Clone, Copy)]
pub struct Band<'a, T> {
    /// From its first value on.
    pub values: &'a [T],
    pub row_len: usize,
    pub depth: usize,
    pub width: usize,
    /// The rows of sums.
    pub height: usize,
    /// `[blocks, height]`, where a *block* is the columns that share the scale of a term.
    pub factors: &'a [Factors],
    /// For each run of columns, where the factors of its block begin.
    pub factor_offsets: &'a [usize],
}

/// A number for each column of a tile.
pub type Line = [f32; COLUMNS];
/// What each term of a band is multiplied by, for one row of sums.
pub type Factors = [f32; DEPTH];

/// What a band is added to. Both arrays of sums are `[tiles, rows]`.
///
/// The terms that share their columns' scales are a *span*. They are first added up alone, and that
/// partial sum is then scaled and added to the total.
pub struct Sums<'a> {
    pub partials: &'a mut [Line],
    pub totals: &'a mut [Line],
    /// Whether the band starts a span, so that `partials` holds garbage.
    pub is_first: bool,
    /// The scales of each tile, if the band ends a span.
    pub scales: Option<&'a [Line]>,
}

/// Some rows of sums, which fill tiles of one height.
pub struct Rows {
    pub all: Range<usize>,
    /// From 1 to [`TILE_ROWS`].
    pub per_tile: usize,
}

/// One tile of a band, and its share of [`Sums`] in `ROWS` rows.
pub struct Tile<'a, T, const ROWS: usize> {
    pub values: Strided<'a, T, COLUMNS>,
    /// Those of each of its runs.
    pub factors: [&'a [Factors; ROWS]; 2],
    pub partials: &'a mut [Line; ROWS],
    pub totals: &'a mut [Line; ROWS],
    pub is_first: bool,
    pub scales: Option<&'a Line>,
}

impl<'a, T: Pod> Band<'a, T> {
    /// Adds its terms to `sums`, by way of an inner loop that takes only whole tiles.
    pub fn add(
        self,
        mut sums: Sums<'_>,
        mut add_rows: impl FnMut(Band<'_, T>, Rows, &mut Sums<'_>),
    ) {
        let most = even_share(self.height, TILE_ROWS);
        let (split, end) = (self.height / most * most, self.height);
        let mut add_whole_tiles = |band: Band<'_, T>, sums: &mut Sums<'_>| {
            for (all, per_tile) in [(0..split, most), (split..end, end - split)] {
                if per_tile > 0 {
                    add_rows(band, Rows { all, per_tile }, sums);
                }
            }
        };
        let (num_whole, len) = (self.width / COLUMNS, self.width % COLUMNS);
        if num_whole > 0 {
            add_whole_tiles(self, &mut sums);
        }

        // The columns that are left are padded to a whole tile.
        if len > 0 {
            let (start, mut padded) = (num_whole * COLUMNS, [[T::zeroed(); COLUMNS]; DEPTH]);
            for (term, to) in padded[..self.depth].iter_mut().enumerate() {
                to[..len].copy_from_slice(&self.values[term * self.row_len + start..][..len]);
            }
            let rest = Band {
                values: padded.as_flattened(),
                row_len: COLUMNS,
                width: COLUMNS,
                factor_offsets: &self.factor_offsets[start / RUN..],
                ..self
            };
            let mut sums = Sums {
                partials: &mut sums.partials[num_whole * self.height..],
                totals: &mut sums.totals[num_whole * self.height..],
                scales: sums.scales.map(|scales| &scales[num_whole..]),
                is_first: sums.is_first,
            };
            add_whole_tiles(rest, &mut sums);
        }
    }

    /// The tile at `idx`, with the rows of sums from `first_row` on.
    #[inline(always)]
    pub fn tile<'b, const ROWS: usize>(
        &self,
        idx: usize,
        first_row: usize,
        sums: &'b mut Sums<'_>,
    ) -> Tile<'b, T, ROWS>
    where
        'a: 'b,
    {
        let start = idx * self.height + first_row;
        let factors_of = |run_idx: usize| {
            let from_first = &self.factors[self.factor_offsets[run_idx] + first_row..];
            &from_first.as_chunks().0[0]
        };
        Tile {
            values: self.values_of(idx),
            factors: [factors_of(2 * idx), factors_of(2 * idx + 1)],
            partials: &mut sums.partials[start..].as_chunks_mut().0[0],
            totals: &mut sums.totals[start..].as_chunks_mut().0[0],
            is_first: sums.is_first,
            scales: sums.scales.map(|scales| &scales[idx]),
        }
    }

    /// The values of the tile at `idx`.
    #[inline(always)]
    pub fn values_of(&self, idx: usize) -> Strided<'a, T, COLUMNS> {
        Strided::new(&self.values[idx * COLUMNS..], self.row_len, self.depth)
    }
}

/// The first `LEN` values of each of some rows. The bounds are checked once, outside the inner loop.
#[derive(Clone, Copy)]
pub struct Strided<'a, T, const LEN: usize> {
    values: &'a [T],
    row_len: usize,
    depth: usize,
}

impl<'a, T, const LEN: usize> Strided<'a, T, LEN> {
    #[inline(always)]
    pub fn new(values: &'a [T], row_len: usize, depth: usize) -> Self {
        let values = &values[..(depth - 1) * row_len + LEN];
        Self {
            values,
            row_len,
            depth,
        }
    }

    #[inline(always)]
    pub fn depth(&self) -> usize {
        self.depth
    }

    #[inline(always)]
    pub fn get(&self, row: usize) -> &'a [T; LEN] {
        assert!(row < self.depth);
        // SAFETY: `new` has seen that `values` holds `LEN` values of each of `depth` rows.
        unsafe { &*self.values.as_ptr().add(row * self.row_len).cast() }
    }
}
