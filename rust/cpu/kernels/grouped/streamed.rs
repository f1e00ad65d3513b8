//! The product for few rows, as in decoding, where reading the matrix is all the work.
//!
//! The matrix is read from memory once, a tile at a time, and widened on its way into the sums. Its
//! scales never touch its values. A scale that a row's values share goes into that row's factor, and
//! one that a column's values share multiplies their sum.

use half::{bf16, f16};

use super::band::{Band, COLUMNS, Rows, Sums, whole_depth};
use super::factors::{Blocks, Maker};
use super::narrow;
use super::numbers::{E4m3, E5m2, Numbers, RUN, Streamed};
use super::piece::{Kernel, Piece, Product, with_scratch};
use crate::Result;
use crate::core::tensor::cast;
use crate::cpu::kernels::element::Isa;

/// The most rows of a piece, and the most sums, which should stay in cache.
pub const HEIGHT: usize = 24;
pub const AREA: usize = 16 << 10;
/// With fewer terms to a scale, scaling their sums would take as long as making them.
const MIN_BLOCK_HEIGHT: usize = 16;

/// The kernel for a product in float32, if there is one. Each piece must start at a multiple of
/// [`RUN`] columns.
pub fn kernel(product: &Product<'_>) -> Option<Kernel> {
    let (numbers, _, row_len) = product.right.stored();
    let fits = |[height, width]: [usize; 2]| match width {
        1 => height >= MIN_BLOCK_HEIGHT,
        _ => height == 1 && (width % RUN == 0 || width >= row_len),
    };
    let is_transposed = product.is_left_transposed || product.is_right_transposed;
    if is_transposed || !product.right.block().is_none_or(fits) {
        return None;
    }
    macro_rules! with {
        ($type:ty) => {
            Some(|isa, product, piece| {
                #[cfg(target_arch = "x86_64")]
                if isa.is_avx512() {
                    return multiply::<$type>(isa, product, piece, |band, rows, sums| {
                        // SAFETY: `Isa::detect` has found AVX-512 with BW and VBMI.
                        unsafe { super::avx512::add_rows(band, rows, sums) }
                    });
                }
                let mut inner = narrow::Loop::<$type>::new();
                multiply(isa, product, piece, |band, rows, sums| {
                    inner.add_rows(isa, band, rows, sums)
                })
            })
        };
    }
    match numbers {
        Numbers::F32(_) => with!(f32),
        Numbers::F16(_) => with!(f16),
        Numbers::Bf16(_) => with!(bf16),
        Numbers::Int8(_) => with!(i8),
        Numbers::E4m3(_) => with!(E4m3),
        Numbers::E5m2(_) => with!(E5m2),
        _ => None,
    }
}

/// Computes a piece with the inner loop `add_rows`, whose terms lack a factor of [`Streamed::UNIT`].
fn multiply<T: Streamed>(
    isa: Isa,
    product: &Product<'_>,
    piece: &mut Piece<'_>,
    mut add_rows: impl FnMut(Band<'_, T>, Rows, &mut Sums<'_>),
) -> Result<()> {
    let (matrix, depth) = (product.right, product.depth);
    let (_, bytes, row_len) = matrix.stored();
    let (height, width, column) = (piece.rows.len(), piece.width, piece.first_column);
    let values = &cast::<T>(bytes)?[column..];
    let block_height = match matrix.block() {
        Some([height, 1]) => Some(height),
        _ => None,
    };
    let (span, band_depth) = (block_height.unwrap_or(depth), whole_depth::<T>(isa));
    let blocks = Blocks::of(matrix, piece);
    let factor_offsets = blocks.factor_offsets(piece);

    let stride = width.next_multiple_of(COLUMNS);
    let mut lens = [stride, height * stride, height * stride, 0, 0, 0, 0];
    lens[3..].copy_from_slice(&blocks.scratch_lens(height, depth));
    with_scratch::<f32, _, _>(lens, |[line, partials, totals, room @ ..]| {
        let mut factors = Maker::new(isa, product, piece.first_row, blocks, room);
        line.fill(1.0);
        totals.fill(0.0);
        let (partials, totals) = (partials.as_chunks_mut().0, totals.as_chunks_mut().0);
        for first in (0..depth).step_by(span) {
            let end = depth.min(first + span);
            if block_height.is_some() {
                matrix.read_scales(isa, first, column, &mut line[..width]);
                matrix.prefetch_scales(end, column, width);
            }
            for start in (first..end).step_by(band_depth) {
                let terms = start..end.min(start + band_depth);
                let sums = Sums {
                    partials,
                    totals,
                    is_first: start == first,
                    scales: (terms.end == end).then_some(line.as_chunks().0),
                };
                let band = Band {
                    values: &values[start * row_len..],
                    row_len,
                    depth: terms.len(),
                    width,
                    height,
                    factors: factors.make(isa, terms),
                    factor_offsets: &factor_offsets,
                };
                band.add(sums, &mut add_rows);
            }
        }
        (0..height).try_for_each(|row| {
            let tiles = totals[row..].iter().step_by(height);
            for (to, tile) in line.as_chunks_mut().0.iter_mut().zip(tiles) {
                *to = tile.map(|total| total * T::UNIT);
            }
            piece.write(isa, row, line)
        })
    })
}
