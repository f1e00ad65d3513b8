//! The inner loop of the streamed product in AVX-512, whose registers hold the sums of six rows.
//!
//! It is written in vectors, because the compiler does not keep so many sums in registers unaided.

mod widen;

use std::arch::x86_64::*;
use std::array;

use bytemuck::cast;

use self::widen::Widen;
use super::band::{Band, DEPTH, Strided, Sums};
use super::numbers::RUN;
use super::piece::even_share;
use crate::cpu::kernels::cache;

/// The columns of a tile: two runs, which are four vectors.
const COLUMNS: usize = 2 * RUN;
/// The most rows of a tile.
const TILE_ROWS: usize = 6;

/// Adds the terms of a band to `sums`, which has an even number of runs of columns.
///
/// With `scales`, each column's terms are first added up alone, and then multiplied by its scale.
#[target_feature(enable = "avx512bw,avx512vbmi")]
pub fn add<T: Widen>(band: Band<'_, T>, scales: Option<&[f32]>, sums: &mut Sums) {
    let tile_rows = even_share(band.height, TILE_ROWS);
    let add_whole_tiles = |band: Band<'_, T>, scales, sums: &mut Sums| {
        for first_row in (0..band.height).step_by(tile_rows) {
            match tile_rows.min(band.height - first_row) {
                1 => add_rows::<T, 1>(band, first_row, scales, sums),
                2 => add_rows::<T, 2>(band, first_row, scales, sums),
                3 => add_rows::<T, 3>(band, first_row, scales, sums),
                4 => add_rows::<T, 4>(band, first_row, scales, sums),
                5 => add_rows::<T, 5>(band, first_row, scales, sums),
                _ => add_rows::<T, TILE_ROWS>(band, first_row, scales, sums),
            }
        }
    };
    add_whole_tiles(band, scales, sums);

    // The columns that are left are padded to a whole tile.
    let (start, len) = (band.width / COLUMNS * COLUMNS, band.width % COLUMNS);
    if len > 0 {
        let mut padded = [[T::zeroed(); COLUMNS]; DEPTH];
        for (term, to) in padded[..band.depth].iter_mut().enumerate() {
            to[..len].copy_from_slice(&band.values[term * band.row_len + start..][..len]);
        }
        let rest = Band {
            values: padded.as_flattened(),
            row_len: COLUMNS,
            width: COLUMNS,
            factor_offsets: &band.factor_offsets[start / RUN..],
            ..band
        };
        let scales = scales.map(|scales| &scales[start..]);
        add_whole_tiles(rest, scales, &mut sums[start / RUN * band.height..]);
    }
}

/// The same for `ROWS` rows of sums, in the columns that make whole tiles.
#[inline(never)]
#[target_feature(enable = "avx512bw,avx512vbmi")]
fn add_rows<T: Widen, const ROWS: usize>(
    band: Band<'_, T>,
    first_row: usize,
    scales: Option<&[f32]>,
    sums: &mut Sums,
) {
    let (tables, mut next_band) = (T::tables(), NextBand::of(&band));
    for idx in 0..band.width / COLUMNS {
        let values =
            Strided::<T, COLUMNS>::new(&band.values[idx * COLUMNS..], band.row_len, band.depth);
        let factors = [
            band.factors_of::<ROWS>(2 * idx, first_row),
            band.factors_of::<ROWS>(2 * idx + 1, first_row),
        ];
        let (left, right) = sums[2 * idx * band.height + first_row..].split_at_mut(band.height);
        let (left, right) = (&mut left[..ROWS], &mut right[..ROWS]);

        let mut tile = [[_mm512_setzero_ps(); 4]; ROWS];
        if scales.is_none() {
            for row in 0..ROWS {
                tile[row] = cast([left[row], right[row]]);
            }
        }
        for term in 0..band.depth.min(DEPTH) {
            next_band.fetch(term);
            // SAFETY: this function has the features that `widen` needs.
            let wide = unsafe { T::widen(tables, values.get(term)) };
            for (row, sums) in tile.iter_mut().enumerate() {
                for part in 0..4 {
                    let factor = _mm512_set1_ps(factors[part / 2].get(term, row));
                    sums[part] = _mm512_fmadd_ps(factor, wide[part], sums[part]);
                }
            }
        }
        if let Some(scales) = scales {
            let scales: [__m512; 4] = cast(scales.as_chunks::<COLUMNS>().0[idx]);
            for row in 0..ROWS {
                let before: [__m512; 4] = cast([left[row], right[row]]);
                for part in 0..4 {
                    tile[row][part] = _mm512_fmadd_ps(tile[row][part], scales[part], before[part]);
                }
            }
        }
        for row in 0..ROWS {
            [left[row], right[row]] = cast(tile[row]);
        }
        next_band.advance();
    }
}

/// Fetches the rows that follow a band, a little for each term of each tile.
///
/// They are cut into parts of a few rows. The parts are fetched side by side, each from its start to
/// its end. An Intel core reads 1.5 times as fast from eight places as from one, so it gets eight
/// parts. An AMD core is fastest with one.
struct NextBand<T> {
    /// The row of the first part that is being fetched.
    row: *const T,
    /// The column at which the current tile starts to fetch.
    column: usize,
    /// Where each term of a tile fetches, in values from that row and column.
    offsets: [usize; DEPTH],
    /// The values that a tile fetches of each part.
    step: usize,
    row_len: usize,
    /// The columns of the band's whole tiles. It is a multiple of `step`.
    width: usize,
}

impl<T> NextBand<T> {
    #[inline(always)]
    fn of(band: &Band<'_, T>) -> Self {
        // Only AMD's processors have SSE4a.
        let most_rows = if is_x86_feature_detected!("sse4a") {
            DEPTH
        } else {
            DEPTH / 8
        };
        // A part's rows are the greatest power of two that divides all three.
        let (num_tiles, row_len) = (band.width / COLUMNS, band.row_len);
        let part_rows = 1 << (most_rows | band.depth | num_tiles).trailing_zeros();
        Self {
            row: band.values.as_ptr().wrapping_add(band.depth * row_len),
            column: 0,
            offsets: array::from_fn(|term| {
                let in_part = term & (part_rows - 1);
                (term - in_part) * row_len + in_part * COLUMNS
            }),
            step: part_rows * COLUMNS,
            row_len,
            width: num_tiles * COLUMNS,
        }
    }

    /// Fetches what falls to one term of the tile.
    #[inline(always)]
    fn fetch(&self, term: usize) {
        let start = self.row.wrapping_add(self.column + self.offsets[term]);
        cache::prefetch(start.cast(), size_of::<[T; COLUMNS]>());
    }

    /// Moves on to the next tile.
    #[inline(always)]
    fn advance(&mut self) {
        self.column += self.step;
        if self.column == self.width {
            (self.row, self.column) = (self.row.wrapping_add(self.row_len), 0);
        }
    }
}
