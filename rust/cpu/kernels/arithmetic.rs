//! The arithmetic on single rows.
//!
//! Each kernel is written once and compiled for each [`Isa`]. The order of its operations is
//! fixed, so every instruction set, and the GPU, gives the same bits.

use std::ops::Range;

use super::cache;
use super::element::{Element, Isa, Sum};
use crate::core::codec::Wire;

/// The elements whose sums stay in registers together.
const TILE: usize = 64;
/// The partial sums of a dot product: eight for each lane of a GPU wave.
const NUM_PARTIALS: usize = 512;
const MAX_BLOCK_LEN: usize = Wire::Fp8.block_len();

/// Runs `$body` on each `$tile` of `0..$len`. Whole tiles get a copy of the code in which their
/// length is a constant.
macro_rules! for_tiles {
    ($tile:ident in $len:expr, $tile_len:expr, $body:block) => {{
        let (len, tile_len) = ($len, $tile_len);
        for idx in 0..len / tile_len {
            let $tile: Range<usize> = idx * tile_len..idx * tile_len + tile_len;
            $body
        }
        if len % tile_len != 0 {
            let $tile: Range<usize> = len - len % tile_len..len;
            $body
        }
    }};
}

/// Writes the sum of `weight * row` over `terms`, in their order.
pub fn weighted_sum<E: Element>(isa: Isa, terms: &[(E::Sum, &[E])], out: &mut [E]) {
    isa.run(
        #[inline(always)]
        |isa| {
            for_tiles!(tile in out.len(), TILE, {
                let mut sums = [E::Sum::ZERO; TILE];
                for &(weight, row) in terms {
                    let values = widened(isa, &row[tile.clone()]);
                    for idx in 0..TILE {
                        sums[idx] = weight.fma(values[idx], sums[idx]);
                    }
                }
                let out = &mut out[tile];
                E::narrow_all(isa, &sums[..out.len()], out);
            })
        },
    );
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

/// Runs `$body` with `$wire` as a constant, so that its format folds into the loops.
macro_rules! for_wire {
    ($wire:ident, $body:expr) => {
        match $wire {
            Wire::Fp8 => {
                let $wire = Wire::Fp8;
                $body
            }
            Wire::Fp4 => {
                let $wire = Wire::Fp4;
                $body
            }
        }
    };
}

/// Quantises `row` into [`Wire::encoded_bytes`] bytes.
pub fn encode<E: Element>(isa: Isa, wire: Wire, row: &[E], out: &mut [u8]) {
    isa.run(
        #[inline(always)]
        |isa| {
            for_wire!(
                wire,
                for_tiles!(block in row.len(), wire.block_len(), {
                    let out = &mut out[wire.encoded_bytes(block.start)..];
                    encode_block(isa, wire, &row[block], out);
                })
            )
        },
    );
}

/// Restores the row that [`encode`] wrote.
pub fn decode<E: Element>(isa: Isa, wire: Wire, encoded: &[u8], out: &mut [E]) {
    isa.run(
        #[inline(always)]
        |isa| {
            for_wire!(
                wire,
                for_tiles!(block in out.len(), wire.block_len(), {
                    let encoded = &encoded[wire.encoded_bytes(block.start)..];
                    decode_block(isa, wire, encoded, &mut out[block]);
                })
            )
        },
    );
}

#[inline(always)]
fn encode_block<E: Element>(isa: Isa, wire: Wire, block: &[E], out: &mut [u8]) {
    let (format, len) = (wire.format(), block.len());
    let mut sums = [E::Sum::ZERO; MAX_BLOCK_LEN];
    E::widen_all(isa, block, &mut sums[..len]);
    let mut values = [0.0; MAX_BLOCK_LEN];
    for idx in 0..len {
        values[idx] = sums[idx].to_f32();
    }
    let scale = format.scale(&values[..len]);
    let mut codes = [0; MAX_BLOCK_LEN];
    for idx in 0..len {
        codes[idx] = format.encode(values[idx] / scale);
    }

    let (header, out) = out[..wire.encoded_bytes(len)].split_at_mut(4);
    header.copy_from_slice(&scale.to_le_bytes());
    match wire {
        Wire::Fp8 => out.copy_from_slice(&codes[..len]),
        Wire::Fp4 => {
            for (byte, [low, high]) in out.iter_mut().zip(codes.as_chunks().0) {
                *byte = low | high << 4;
            }
        }
    }
}

#[inline(always)]
fn decode_block<E: Element>(isa: Isa, wire: Wire, encoded: &[u8], out: &mut [E]) {
    let (format, len) = (wire.format(), out.len());
    let (header, encoded) = encoded[..wire.encoded_bytes(len)].split_at(4);
    let scale = f32::from_le_bytes([header[0], header[1], header[2], header[3]]);
    let mut codes = [0; MAX_BLOCK_LEN];
    match wire {
        Wire::Fp8 => codes[..len].copy_from_slice(encoded),
        Wire::Fp4 => {
            for (pair, byte) in codes.as_chunks_mut().0.iter_mut().zip(encoded) {
                *pair = [byte & 0xf, byte >> 4];
            }
        }
    }
    let mut sums = [E::Sum::ZERO; MAX_BLOCK_LEN];
    for idx in 0..len {
        sums[idx] = E::Sum::from_f32(format.restore(codes[idx], scale));
    }
    E::narrow_all(isa, &sums[..len], out);
}

/// At most a tile of elements, widened and padded with zeros.
#[inline(always)]
fn widened<E: Element>(isa: Isa, elements: &[E]) -> [E::Sum; TILE] {
    cache::prefetch_after(elements);
    let mut values = [E::Sum::ZERO; TILE];
    E::widen_all(isa, elements, &mut values[..elements.len()]);
    values
}
