//! Quantises bfloat16 rows by table, in a third of the time that arithmetic takes.
//!
//! Byte shuffles look up the [`stairs`] for 32 values at once. Blocks that the tables do not cover
//! are rare, and go to the arithmetic. The loops here are for AVX2. [`avx512`] only rounds.

mod avx2;
pub mod avx512;
mod stairs;

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use half::bf16;

use self::avx2::{
    Pair, Span, encode_4_bits, encode_8_bits, extremes, mend, round_4_bits, round_fp8, round_mxfp8,
};
use self::stairs::tables;
use super::cache;
use super::element::Element;
use crate::core::codec::Wire;

/// The values whose blocks' largest magnitudes are found together.
const RUN_LEN: usize = 1024;

/// Writes the codes and the scales of some blocks.
type Encode<'a> = dyn Fn(&[bf16], &mut [u8], &mut [u8]) + 'a;

/// Writes each block of `row` as it is after travelling, or calls `exact` to do so.
#[target_feature(enable = "avx2")]
pub fn round(wire: Wire, row: &[bf16], out: &mut [bf16], exact: &dyn Fn(&[bf16], &mut [bf16])) {
    let tables = tables(wire);
    let rest = match wire {
        Wire::Fp8 => each_block::<4>(row, |at, block, span| {
            let (stairs, out) = (span.stairs(tables), &mut out[at]);
            for (&pair, out) in block.iter().zip(cast_slice_mut(out)) {
                *out = round_fp8(stairs, pair);
            }
            if !(span.is_normal() || mend(block, span, cast_slice_mut(out))) {
                exact(cast_slice(block), out);
            }
        }),
        Wire::Mxfp8 => each_block::<1>(row, |at, block, span| {
            let out = &mut out[at];
            cast_slice_mut(out)[0] = round_mxfp8(block[0], span);
            if !(span.is_normal() || mend(block, span, cast_slice_mut(out))) {
                exact(cast_slice(block), out);
            }
        }),
        _ => each_block::<1>(row, |at, block, span| match span.is_usual() {
            true => {
                cast_slice_mut(&mut out[at])[0] = round_4_bits(span.stairs(tables), block[0], span)
            }
            false => exact(cast_slice(block), &mut out[at]),
        }),
    };
    if rest < row.len() {
        exact(&row[rest..], &mut out[rest..]);
    }
}

/// Writes the codes and the scale of each block of `row`, or calls `exact` to do so.
#[target_feature(enable = "avx2")]
pub fn encode(wire: Wire, row: &[bf16], codes: &mut [u8], scales: &mut [u8], exact: &Encode<'_>) {
    let tables = tables(wire);
    macro_rules! each_block_of {
        ($wire:expr, $is_quick:ident, $encode:ident) => {
            each_block::<{ $wire.block_len() / 32 }>(row, |at, block, span| {
                let codes = &mut codes[$wire.code_bytes(at.start)..][..$wire.code_bytes(at.len())];
                let scale = &mut scales[$wire.scale_at(at.start)..];
                if !span.$is_quick() {
                    return exact(&row[at], codes, scale);
                }
                $wire.write_scale($wire.scale(bf16::from_bits(span.largest).widen()), scale);
                for (&pair, out) in block.iter().zip(cast_slice_mut(codes)) {
                    *out = $encode(span.stairs(tables), pair, span);
                }
            })
        };
    }
    let rest = match wire {
        Wire::Fp8 => each_block_of!(Wire::Fp8, is_normal, encode_8_bits),
        Wire::Fp4 => each_block_of!(Wire::Fp4, is_usual, encode_4_bits),
        Wire::Mxfp8 => each_block_of!(Wire::Mxfp8, is_normal, encode_8_bits),
        Wire::Mxfp4 => each_block_of!(Wire::Mxfp4, is_usual, encode_4_bits),
    };
    exact(
        &row[rest..],
        &mut codes[wire.code_bytes(rest)..],
        &mut scales[wire.scale_at(rest)..],
    );
}

/// Calls `visit` with the place in the row of each whole block of `N` pairs, the block and its
/// span. It gives the place where the rest of the row begins.
#[inline]
#[target_feature(enable = "avx2")]
fn each_block<const N: usize>(
    row: &[bf16],
    mut visit: impl FnMut(Range<usize>, &[Pair; N], Span),
) -> usize {
    let (blocks, len): (&[[Pair; N]], _) = (row.as_chunks().0.as_chunks().0.as_chunks().0, 32 * N);
    let mut start = 0;
    for run in blocks.chunks(RUN_LEN / len) {
        // These come first, so that no lookup waits for its table.
        let [mut most, mut least] = [[[0; 8]; RUN_LEN / 32 / 8]; 2];
        for (idx, blocks) in run.chunks(8).enumerate() {
            (most[idx], least[idx]) = extremes(blocks);
        }
        let spans = most.as_flattened().iter().zip(least.as_flattened());
        for (block, (&largest, &least)) in run.iter().zip(spans) {
            cache::prefetch_from(block, cache::LONG_PREFETCH_BYTES);
            visit(start..start + len, block, Span { largest, least });
            start += len;
        }
    }
    start
}
