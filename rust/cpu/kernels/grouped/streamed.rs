//! The product for few rows, as in decoding, where reading the matrix is all the work.
//!
//! The matrix is read once, in place, and widened on its way into the sums. Its scales never touch
//! its values. A scale that a row's values share goes into that row's factor, and one that a
//! column's values share multiplies their sum.

use bytemuck::Pod;
use half::{bf16, f16};

use super::band::{Band, DEPTH, Sums, whole_depth};
use super::numbers::{E4m3, E5m2, Fp8, Numbers, RUN};
use super::piece::{Kernel, Piece, Product, with_scratch};
use crate::Result;
use crate::core::tensor::cast;
use crate::cpu::kernels::element::Isa;

/// The most rows of a piece, and the most sums, which should stay in cache.
pub const HEIGHT: usize = 24;
pub const AREA: usize = 16 << 10;

/// The kernel for a product in float32, if there is one. Each piece must start at a multiple of
/// [`RUN`] columns.
pub fn kernel(product: &Product<'_>) -> Option<Kernel> {
    let (numbers, _, row_len) = product.right.stored();
    let fits = |[height, width]: [usize; 2]| match width {
        1 => height >= DEPTH,
        _ => height == 1 && (width % RUN == 0 || width >= row_len),
    };
    let is_transposed = product.is_left_transposed || product.is_right_transposed;
    if is_transposed || !product.right.block().is_none_or(fits) {
        return None;
    }
    macro_rules! with {
        ($type:ty, $add:ident, $unit:expr) => {
            Some(|isa, product, piece| {
                multiply::<$type>(isa, product, piece, $unit, |band, sums| {
                    band.$add(isa, sums)
                })
            })
        };
    }
    match numbers {
        Numbers::F32(_) => with!(f32, add, 1.0),
        Numbers::F16(_) => with!(f16, add, 1.0),
        Numbers::Bf16(_) => with!(bf16, add, 1.0),
        Numbers::Int8(_) => with!(i8, add, 1.0),
        Numbers::E4m3(_) => with!(E4m3, add_fp8, E4m3::UNIT),
        Numbers::E5m2(_) => with!(E5m2, add_fp8, E5m2::UNIT),
        _ => None,
    }
}

/// Computes a piece with `add`, whose terms lack a factor of `unit`.
fn multiply<T: Pod>(
    isa: Isa,
    product: &Product<'_>,
    piece: &mut Piece<'_>,
    unit: f32,
    add: impl Fn(Band<'_, T>, &mut Sums),
) -> Result<()> {
    let (matrix, depth) = (product.right, product.depth);
    let (_, bytes, row_len) = matrix.stored();
    let (height, width, column) = (piece.rows.len(), piece.width, piece.first_column);
    let values = &cast::<T>(bytes)?[column..];
    let (block_height, block_width) = match matrix.block() {
        Some([height, 1]) => (Some(height), None),
        block => (None, block.map(|[_, width]| width)),
    };
    let (span, block_len) = (
        block_height.unwrap_or(depth),
        block_width.unwrap_or(row_len),
    );
    let starts = (column..column + width).step_by(RUN);
    let blocks: Vec<_> = starts.map(|start| start / block_len).collect();
    let (num_blocks, stride) = (row_len.div_ceil(block_len), blocks.len() * RUN);

    let (num_scales, num_sums) = (DEPTH * num_blocks, height * stride);
    let lens = [
        height * depth,
        height * num_scales,
        num_scales,
        stride,
        num_sums,
        num_sums,
    ];
    with_scratch::<f32, _, _>(lens, |[rows, factors, row_scales, line, sums, totals]| {
        for (idx, row) in rows.chunks_exact_mut(depth).enumerate() {
            product.left.read(isa, piece.first_row + idx, 0, row);
        }
        row_scales.fill(1.0);
        line.fill(1.0);
        sums.fill(0.0);
        totals.fill(0.0);
        let (sums, totals) = (sums.as_chunks_mut().0, totals.as_chunks_mut().0);
        for first in (0..depth).step_by(span) {
            let end = depth.min(first + span);
            if block_height.is_some() {
                matrix.prefetch_scales(first, column, width);
            }
            for start in (first..end).step_by(whole_depth::<T>()) {
                let terms = start..end.min(start + whole_depth::<T>());
                if block_width.is_some() {
                    matrix.prefetch_scales(start + 2 * DEPTH, 0, num_scales);
                    matrix.read_scales(isa, start, 0, &mut row_scales[..terms.len() * num_blocks]);
                }
                for row in 0..height {
                    let to = &mut factors[row * num_scales..][..num_scales];
                    scale_terms(isa, &rows[row * depth..][terms.clone()], row_scales, to);
                }
                let band = Band {
                    values: &values[start * row_len..],
                    row_len,
                    depth: terms.len(),
                    width,
                    height,
                    factors,
                    num_blocks,
                    blocks: &blocks,
                };
                add(band, sums);
            }
            if block_height.is_some() {
                matrix.read_scales(isa, first, column, &mut line[..width]);
            }
            move_scaled(isa, sums, line.as_chunks().0, totals);
        }
        (0..height).try_for_each(|row| {
            let runs = totals[row..].iter().step_by(height);
            for (to, run) in line.as_chunks_mut().0.iter_mut().zip(runs) {
                *to = run.map(|total| total * unit);
            }
            piece.write(isa, row, line)
        })
    })
}

/// Multiplies each term by its row of `scales`, which like `factors` is `[DEPTH, blocks]`.
fn scale_terms(isa: Isa, terms: &[f32], scales: &[f32], factors: &mut [f32]) {
    let num_blocks = scales.len() / DEPTH;
    isa.run(
        #[inline(always)]
        |_| {
            for (idx, term) in terms.iter().enumerate() {
                let (runs, rest) = scales[idx * num_blocks..][..num_blocks].as_chunks::<8>();
                let (to_runs, to_rest) = factors[idx * num_blocks..][..num_blocks].as_chunks_mut();
                for (to, run) in to_runs.iter_mut().zip(runs) {
                    *to = run.map(|scale| term * scale);
                }
                for (to, scale) in to_rest.iter_mut().zip(rest) {
                    *to = term * scale;
                }
            }
        },
    );
}

/// Adds `sums` times their columns' scales to `totals`, and leaves zeros in `sums`.
fn move_scaled(isa: Isa, sums: &mut Sums, scales: &[[f32; RUN]], totals: &mut Sums) {
    let height = sums.len() / scales.len();
    isa.run(
        #[inline(always)]
        |_| {
            for (run_idx, &scales) in scales.iter().enumerate() {
                for at in run_idx * height..(run_idx + 1) * height {
                    let (sum, mut total) = (std::mem::take(&mut sums[at]), totals[at]);
                    for idx in 0..RUN {
                        total[idx] = sum[idx].mul_add(scales[idx], total[idx]);
                    }
                    totals[at] = total;
                }
            }
        },
    );
}
