//! The inner loop of the streamed product in AVX-512, whose registers hold the sums of six rows.
//!
//! It is written in vectors, because the compiler does not keep so many sums in registers unaided.

mod widen;

use std::arch::x86_64::*;

use bytemuck::cast;

use self::widen::Widen;
use super::ahead::NextBand;
use super::band::{Band, COLUMNS, DEPTH, Rows, Sums, TILE_ROWS};

/// The inner loop that [`Band::add`] takes.
#[target_feature(enable = "avx512bw,avx512vbmi")]
pub fn add_rows<T: Widen>(band: Band<'_, T>, rows: Rows, sums: &mut Sums<'_>) {
    for first_row in rows.all.step_by(rows.per_tile) {
        match rows.per_tile {
            1 => add_tiles::<T, 1>(band, first_row, sums),
            2 => add_tiles::<T, 2>(band, first_row, sums),
            3 => add_tiles::<T, 3>(band, first_row, sums),
            4 => add_tiles::<T, 4>(band, first_row, sums),
            5 => add_tiles::<T, 5>(band, first_row, sums),
            _ => add_tiles::<T, TILE_ROWS>(band, first_row, sums),
        }
    }
}

#[inline(never)]
#[target_feature(enable = "avx512bw,avx512vbmi")]
fn add_tiles<T: Widen, const ROWS: usize>(band: Band<'_, T>, first_row: usize, to: &mut Sums<'_>) {
    let (tables, mut next_band) = (T::tables(), NextBand::of(&band));
    for idx in 0..band.width / COLUMNS {
        let tile = band.tile::<ROWS>(idx, first_row, to);
        let mut sums = [[_mm512_setzero_ps(); 4]; ROWS];
        if !tile.is_first {
            for (sums, &partials) in sums.iter_mut().zip(&*tile.partials) {
                *sums = cast(partials);
            }
        }
        for term in 0..band.depth.min(DEPTH) {
            next_band.fetch(term);
            // SAFETY: this function has the features that `widen` needs.
            let wide = unsafe { T::widen(tables, tile.values.get(term)) };
            for (row, sums) in sums.iter_mut().enumerate() {
                for part in 0..4 {
                    let factor = _mm512_set1_ps(tile.factors[part / 2][row][term]);
                    sums[part] = _mm512_fmadd_ps(factor, wide[part], sums[part]);
                }
            }
        }
        let mut home = tile.partials;
        if let Some(&scales) = tile.scales {
            home = tile.totals;
            let scales: [__m512; 4] = cast(scales);
            for row in 0..ROWS {
                let totals: [__m512; 4] = cast(home[row]);
                for part in 0..4 {
                    sums[row][part] = _mm512_fmadd_ps(sums[row][part], scales[part], totals[part]);
                }
            }
        }
        for row in 0..ROWS {
            home[row] = cast(sums[row]);
        }
        next_band.advance();
    }
}
