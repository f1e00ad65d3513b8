//! Fetches the next band of a matrix, a little for each term of each tile of the current one.

use std::array;

use super::band::{Band, COLUMNS, DEPTH};
use crate::cpu::kernels::cache;

/// The rows that follow a band.
///
/// They are cut into parts of a few rows. The parts are fetched side by side, each from its start to
/// its end. An Intel core reads 1.5 times as fast from eight places as from one, so it gets eight
/// parts. An AMD core is fastest with one.
pub struct NextBand<T> {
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
    /// Starts at the row after the last of `band`.
    #[inline(always)]
    pub fn of(band: &Band<'_, T>) -> Self {
        let most_rows = if is_amd() { DEPTH } else { DEPTH / 8 };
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
    pub fn fetch(&self, term: usize) {
        let start = self.row.wrapping_add(self.column + self.offsets[term]);
        cache::prefetch(start.cast(), size_of::<[T; COLUMNS]>());
    }

    /// Moves on to the next tile.
    #[inline(always)]
    pub fn advance(&mut self) {
        self.column += self.step;
        if self.column == self.width {
            (self.row, self.column) = (self.row.wrapping_add(self.row_len), 0);
        }
    }
}

/// Only AMD's processors have SSE4a.
fn is_amd() -> bool {
    #[cfg(target_arch = "x86_64")]
    return is_x86_feature_detected!("sse4a");
    #[cfg(not(target_arch = "x86_64"))]
    false
}
