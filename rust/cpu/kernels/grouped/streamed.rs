//! The product for few rows, as in decoding, where reading the matrix is all the work.
//!
//! The matrix is read once, in place, and widened on its way into the sums. Its scales never touch
//! its values. A scale that a row's values share goes into that row's factor, and one that a
//! column's values share multiplies their sum.

use bytemuck::Pod;
use half::{bf16, f16};

use super::band::{Band, DEPTH, SET, Strided, Sums, whole_depth};
use super::numbers::{E4m3, E5m2, Fp8, Numbers, RUN};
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
        ($type:ty, $add:ident, $unit:expr) => {
            Some(|isa, product, piece| {
                multiply::<$type>(isa, product, piece, $unit, |band, _scales, sums| {
                    #[cfg(target_arch = "x86_64")]
                    if isa.is_avx512() {
                        // SAFETY: `Isa::detect` has found AVX-512 with BW and VBMI.
                        return unsafe { super::avx512::add(band, _scales, sums) };
                    }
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
///
/// In AVX-512 alone, `add` may be given the scales of the columns, if its band is a whole block.
fn multiply<T: Pod>(
    isa: Isa,
    product: &Product<'_>,
    piece: &mut Piece<'_>,
    unit: f32,
    add: impl Fn(Band<'_, T>, Option<&[f32]>, &mut Sums),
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
    // AVX-512 works on two runs at once, so a last one may be padding.
    let stride = width.next_multiple_of(if isa.is_avx512() { 2 * RUN } else { RUN });
    let starts = (0..stride)
        .step_by(RUN)
        .map(|start| column + start.min(width - 1));
    let own_blocks = column / block_len..(column + width).div_ceil(block_len);
    let blocks = starts.map(|start| start / block_len - own_blocks.start);
    let factor_offsets = Vec::from_iter(blocks.map(|idx| idx / SET * height * SET + idx % SET));
    let num_blocks = row_len.div_ceil(block_len);
    let is_band_a_block = isa.is_avx512() && block_height.is_some_and(|height| height <= DEPTH);

    let (num_scales, num_sums) = (DEPTH * num_blocks, height * stride);
    let lens = [
        height * depth,
        DEPTH * height * own_blocks.len().next_multiple_of(SET),
        num_scales + SET,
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
                matrix.read_scales(isa, first, column, &mut line[..width]);
                matrix.prefetch_scales(end, column, width);
            }
            for start in (first..end).step_by(whole_depth::<T>(isa)) {
                let terms = start..end.min(start + whole_depth::<T>(isa));
                if block_width.is_some() {
                    matrix.prefetch_scales(start + 2 * DEPTH, 0, num_scales);
                    matrix.read_scales(isa, start, 0, &mut row_scales[..terms.len() * num_blocks]);
                }
                let scales = &row_scales[own_blocks.start..];
                make_factors(
                    isa,
                    (&rows[start..], depth),
                    (scales, num_blocks),
                    [terms.len(), height],
                    factors,
                );
                let band = Band {
                    values: &values[start * row_len..],
                    row_len,
                    depth: terms.len(),
                    width,
                    height,
                    factors,
                    factor_offsets: &factor_offsets,
                };
                match is_band_a_block {
                    true => add(band, Some(line), totals),
                    false => add(band, None, sums),
                }
            }
            if !is_band_a_block {
                move_scaled(isa, sums, line.as_chunks().0, totals);
            }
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

/// Fills a band's `factors` with the first terms of each row, times their scales.
///
/// The rows, and the scales of the terms, each come with the distance from one to the next. A term's
/// last set may take in scales that are not its own, but nobody reads those factors.
fn make_factors(
    isa: Isa,
    (rows, row_len): (&[f32], usize),
    (scales, num_blocks): (&[f32], usize),
    [num_terms, height]: [usize; 2],
    factors: &mut [f32],
) {
    let factors = factors.as_chunks_mut::<SET>().0;
    let num_sets = factors.len() / (DEPTH * height);
    isa.run(
        #[inline(always)]
        |_| {
            for row in 0..height {
                let values = &rows[row * row_len..][..num_terms];
                for set_idx in 0..num_sets {
                    let scales =
                        Strided::<_, SET>::new(&scales[set_idx * SET..], num_blocks, num_terms);
                    for (term, value) in values.iter().enumerate() {
                        factors[(term * num_sets + set_idx) * height + row] =
                            scales.get(term).map(|scale| value * scale);
                    }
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
