//! The arithmetic on single rows.
//!
//! Each kernel is written once and compiled for each [`Isa`]. The order of its operations is
//! fixed, so every instruction set, and the GPU, gives the same bits.

use bytemuck::{cast_slice, cast_slice_mut, pod_read_unaligned};
use half::bf16;

use super::cache;
use super::element::{Element, Isa, Sum, is_bf16};

/// The elements whose sums stay in registers together.
const TILE: usize = 64;
/// The partial sums of a dot product: eight for each lane of a GPU wave.
const NUM_PARTIALS: usize = 512;

/// Runs `$body` on each `$tile` of `0..$len`. Whole tiles get a copy of the code in which their
/// length is a constant.
macro_rules! for_tiles {
    ($tile:ident in $len:expr, $tile_len:expr, $body:block) => {{
        let (len, tile_len) = ($len, $tile_len);
        for idx in 0..len / tile_len {
            let $tile: std::ops::Range<usize> = idx * tile_len..idx * tile_len + tile_len;
            $body
        }
        if len % tile_len != 0 {
            let $tile: std::ops::Range<usize> = len - len % tile_len..len;
            $body
        }
    }};
}
pub(super) use for_tiles;

/// Writes the sum of `weight * row` over `terms`, in their order.
pub fn weighted_sum<E: Element>(isa: Isa, terms: &[(E::Sum, &[E])], out: &mut [E]) {
    isa.run(
        #[inline(always)]
        |isa| {
            for_tiles!(tile in out.len(), TILE, {
                if is_bf16::<E>() && tile.len() == TILE {
                    sum_in_pairs(terms, tile.start, &mut out[tile]);
                } else {
                    let mut sums = [E::Sum::ZERO; TILE];
                    for &(weight, row) in terms {
                        let values = widened(isa, &row[tile.clone()]);
                        for idx in 0..TILE {
                            sums[idx] = weight.fma(values[idx], sums[idx]);
                        }
                    }
                    let out = &mut out[tile];
                    E::narrow_all(isa, &sums[..out.len()], out);
                }
            })
        },
    );
}

/// One tile of that sum in bfloat16. A lane of a vector takes two neighbours, so none is shuffled.
#[inline(always)]
fn sum_in_pairs<E: Element>(terms: &[(E::Sum, &[E])], start: usize, out: &mut [E]) {
    let [mut lows, mut highs] = [[0.0; TILE / 2]; 2];
    for &(weight, row) in terms {
        let (weight, values) = (weight.to_f32(), &row[start..][..TILE]);
        cache::prefetch_after(values);
        let pairs: [u32; TILE / 2] = pod_read_unaligned(cast_slice(values));
        for idx in 0..TILE / 2 {
            lows[idx] = weight.mul_add(f32::from_bits(pairs[idx] << 16), lows[idx]);
            highs[idx] = weight.mul_add(f32::from_bits(pairs[idx] & 0xffff_0000), highs[idx]);
        }
    }
    let (narrow, mut pairs) = (|sum| u32::from(bf16::narrow(sum).to_bits()), [0; TILE / 2]);
    for idx in 0..TILE / 2 {
        pairs[idx] = narrow(lows[idx]) | narrow(highs[idx]) << 16;
    }
    cast_slice_mut::<E, u8>(out).copy_from_slice(cast_slice(&pairs));
}

/// Writes `factor * row`.
pub fn scale<E: Element>(isa: Isa, factor: E::Sum, row: &[E], out: &mut [E]) {
    isa.run(
        #[inline(always)]
        |isa| {
            for_tiles!(tile in out.len(), TILE, {
                let mut values = widened(isa, &row[tile.clone()]);
                for value in &mut values {
                    *value = factor * *value;
                }
                let out = &mut out[tile];
                E::narrow_all(isa, &values[..out.len()], out);
            })
        },
    );
}

/// The dot product of two rows. Element `i` goes to partial sum `i % 512`; then the upper half
/// of the partial sums is added to the lower until one is left.
pub fn dot<E: Element>(isa: Isa, left: &[E], right: &[E]) -> E::Sum {
    isa.run(
        #[inline(always)]
        |isa| {
            let mut partials = [E::Sum::ZERO; NUM_PARTIALS];
            for_tiles!(tile in left.len(), TILE, {
                let (left, right) = (&left[tile.clone()], &right[tile.clone()]);
                let partials = &mut partials[tile.start % NUM_PARTIALS..][..left.len()];
                let (left, right) = (widened(isa, left), widened(isa, right));
                for (idx, partial) in partials.iter_mut().enumerate() {
                    *partial = left[idx].fma(right[idx], *partial);
                }
            });
            for level in (0..NUM_PARTIALS.ilog2()).rev() {
                let (lower, upper) = partials.split_at_mut(1 << level);
                for (lower, &upper) in lower.iter_mut().zip(&*upper) {
                    *lower = *lower + upper;
                }
            }
            E::Sum::narrow(partials[0])
        },
    )
}

/// At most a tile of elements, widened and padded with zeros.
#[inline(always)]
fn widened<E: Element>(isa: Isa, elements: &[E]) -> [E::Sum; TILE] {
    cache::prefetch_after(elements);
    let mut values = [E::Sum::ZERO; TILE];
    E::widen_all(isa, elements, &mut values[..elements.len()]);
    values
}
