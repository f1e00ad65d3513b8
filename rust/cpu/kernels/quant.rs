//! Encodes and restores rows in the formats of [`Quant`].
//!
//! An encoded row is its little-endian float32 scales, and then its codes; two 4-bit codes share a
//! byte, low half first. As on the wire, a block that holds an infinity or a NaN arrives as NaN.

use crate::core::codec::{E2M1, E4M3, Minifloat, NUM_BLOCKS, Quant};
use crate::cpu::kernels::element::{Element, Isa, Sum};

const E4M3_NAN: u8 = 0x7f;

impl Quant {
    /// Writes a row, which is not empty, as [`Self::encoded_bytes`] bytes.
    pub fn encode<E: Element>(self, isa: Isa, row: &[E], out: &mut [u8]) {
        isa.run(
            #[inline(always)]
            |_| match self {
                Self::None => out.copy_from_slice(bytemuck::cast_slice(row)),
                Self::Fp8DirectCast => {
                    for (code, element) in out.iter_mut().zip(row) {
                        let value = element.widen().to_f32();
                        *code = E4M3.encode(value) | (u8::from(value.is_nan()) * E4M3_NAN);
                    }
                }
                Self::Fp8BlockwiseQuant => {
                    let (scales, codes) = out.split_at_mut(4 * NUM_BLOCKS);
                    encode_blocks(E4M3, 1.0, row, scales, codes);
                }
                Self::Fp4BlockwiseQuant => {
                    let (scales, pairs) = out.split_at_mut(4 * NUM_BLOCKS);
                    let mut codes = vec![0; 2 * pairs.len()];
                    encode_blocks(E2M1, 0.0, row, scales, &mut codes);
                    for (pair, [low, high]) in pairs.iter_mut().zip(codes.as_chunks().0) {
                        *pair = low | high << 4;
                    }
                }
            },
        );
    }

    /// Restores the row that [`Self::encode`] wrote.
    pub fn decode<E: Element>(self, isa: Isa, encoded: &[u8], out: &mut [E]) {
        isa.run(
            #[inline(always)]
            |_| match self {
                Self::None => bytemuck::cast_slice_mut(out).copy_from_slice(encoded),
                Self::Fp8DirectCast => restore(E4M3, 1.0, encoded, out),
                Self::Fp8BlockwiseQuant => {
                    let (scales, codes) = encoded.split_at(4 * NUM_BLOCKS);
                    decode_blocks(E4M3, scales, codes, out);
                }
                Self::Fp4BlockwiseQuant => {
                    let (scales, pairs) = encoded.split_at(4 * NUM_BLOCKS);
                    let codes = Vec::from_iter(pairs.iter().map(|pair| [pair & 0xf, pair >> 4]));
                    decode_blocks(E2M1, scales, codes.as_flattened(), out);
                }
            },
        );
    }
}

#[inline(always)]
fn encode_blocks<E: Element>(
    format: Minifloat,
    min_scale: f32,
    row: &[E],
    scales: &mut [u8],
    codes: &mut [u8],
) {
    let block_len = row.len().div_ceil(NUM_BLOCKS);
    let mut values = vec![0.0; block_len];
    let blocks = row.chunks(block_len).zip(codes.chunks_mut(block_len));
    for ((block, codes), stored) in blocks.zip(scales.as_chunks_mut().0) {
        let values = &mut values[..block.len()];
        for (value, element) in values.iter_mut().zip(block) {
            *value = element.widen().to_f32();
        }
        // Unlike `max`, this keeps a NaN.
        let scale = format.scale(values).clamp(min_scale, f32::MAX);
        *stored = scale.to_le_bytes();
        for (code, &value) in codes.iter_mut().zip(&*values) {
            *code = format.encode(value / scale);
        }
    }
}

#[inline(always)]
fn decode_blocks<E: Element>(format: Minifloat, scales: &[u8], codes: &[u8], out: &mut [E]) {
    let block_len = out.len().div_ceil(NUM_BLOCKS);
    let blocks = out.chunks_mut(block_len).zip(codes.chunks(block_len));
    for ((block, codes), &scale) in blocks.zip(scales.as_chunks().0) {
        restore(format, f32::from_le_bytes(scale), codes, block);
    }
}

#[inline(always)]
fn restore<E: Element>(format: Minifloat, scale: f32, codes: &[u8], out: &mut [E]) {
    for (element, &code) in out.iter_mut().zip(codes) {
        *element = E::narrow(E::Sum::from_f32(format.restore(code, scale)));
    }
}
