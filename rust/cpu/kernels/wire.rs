//! Quantises and restores rows in the formats of [`Wire`].
//!
//! The loops work on magnitudes, and put the signs back at the end. Like the rest of the
//! arithmetic, each is written once and compiled for each [`Isa`].

#[cfg(target_arch = "x86_64")]
use {
    super::{element::is_bf16, lookup},
    bytemuck::{cast_slice, cast_slice_mut},
    half::bf16,
};

use super::arithmetic::for_tiles;
use super::cache;
use super::element::{Element, Isa, Sum};
use super::workers::Tasks;
use crate::core::codec::Wire;
use crate::core::tensor::{Tensor, TensorMut, cast};
use crate::core::verb::float;
use crate::{Error, Result, ensure, with_element};

const MAX_BLOCK_LEN: usize = Wire::Fp8.block_len();
/// The values whose scales are all found before any is used, so that no division waits for one.
const RUN_LEN: usize = 512;
/// No value of a block with a smaller scale overflows when it is restored.
const HUGE_SCALE: f32 = f32::MAX / 1024.0;

/// Runs `$body` with `$wire` as a constant, so that its format folds into the loops.
macro_rules! for_wire {
    ($isa:ident, $wire:ident, $body:expr) => {
        for_wire!($isa, $wire, $body, Fp8 Fp4 Mxfp8 Mxfp4)
    };
    ($isa:ident, $wire:ident, $body:expr, $($format:ident)*) => {
        match $wire {$(
            Wire::$format => $isa.run(
                #[inline(always)]
                |$isa| {
                    let $wire = Wire::$format;
                    $body
                },
            ),
        )*}
    };
}

/// Runs `$body` on the range of each `$block` of `$row`, with its `$scale`.
macro_rules! for_blocks {
    ($isa:ident, $wire:ident, ($block:ident, $scale:ident) in $row:expr, $body:block) => {
        for_wire!($isa, $wire, for_tiles!(run in $row.len(), RUN_LEN, {
            let scales = scales_of($isa, $wire, &$row[run.clone()]);
            for_tiles!(part in run.len(), $wire.block_len(), {
                let $scale = scales[part.start / $wire.block_len()];
                let $block = run.start + part.start..run.start + part.start + part.len();
                cache::prefetch_from(&$row[$block.clone()], cache::LONG_PREFETCH_BYTES);
                $body
            })
        }))
    };
}

/// Quantises `row` into [`Wire::encoded_bytes`] bytes.
pub fn encode<E: Element>(isa: Isa, wire: Wire, row: &[E], out: &mut [u8]) {
    let (codes, scales) = out.split_at_mut(wire.code_bytes(row.len()));
    encode_apart(isa, wire, row, codes, scales);
}

/// Restores the row that [`encode`] wrote.
pub fn decode<E: Element>(isa: Isa, wire: Wire, encoded: &[u8], out: &mut [E]) {
    let (codes, scales) = encoded.split_at(wire.code_bytes(out.len()));
    for_wire!(
        isa,
        wire,
        for_tiles!(block in out.len(), wire.block_len(), {
            let scale = wire.read_scale(&scales[wire.scale_at(block.start)..]);
            let codes = &codes[wire.code_bytes(block.start)..];
            decode_block(isa, wire, codes, scale, &mut out[block]);
        })
    );
}

/// Writes what [`encode`] and then [`decode`] would make of `row`, without making the codes.
pub fn round<E: Element>(isa: Isa, wire: Wire, row: &[E], out: &mut [E]) {
    #[cfg(target_arch = "x86_64")]
    if can_look_up::<E>(isa) {
        let exact = |row: &[bf16], out: &mut [bf16]| compute_rounded(isa, wire, row, out);
        let (row, out) = (cast_slice(row), cast_slice_mut(out));
        return match isa.is_avx512() {
            // SAFETY: `Isa::detect` has found AVX-512 with BW and VBMI.
            true => unsafe { lookup::avx512::round(wire, row, out, &exact) },
            // SAFETY: `can_look_up` has seen that the processor has AVX2.
            false => unsafe { lookup::round(wire, row, out, &exact) },
        };
    }
    compute_rounded(isa, wire, row, out);
}

/// Whether tables can serve. Every instruction set but the portable one has AVX2.
#[cfg(target_arch = "x86_64")]
fn can_look_up<E: Element>(isa: Isa) -> bool {
    is_bf16::<E>() && isa != Isa::PORTABLE
}

fn compute_rounded<E: Element>(isa: Isa, wire: Wire, row: &[E], out: &mut [E]) {
    for_blocks!(isa, wire, (block, scale) in row, {
        let (row, out) = (&row[block.clone()], &mut out[block]);
        match scale < HUGE_SCALE {
            true => round_block(isa, wire, row, scale, out),
            false => round_odd_block(wire, row, scale, out),
        }
    });
}

/// The custom call that quantises a matrix on its own rank. Its results are the codes of each row,
/// in whole bytes, and the scales.
pub fn quantize(code: i32, operands: &[Tensor<'_>], results: &mut [TensorMut<'_>]) -> Result<()> {
    let wire = Wire::BY_CODE.get(code as usize).copied().flatten();
    let (Some(wire), [x], [codes, scales]) = (wire, operands, results) else {
        let wanted = "quantising takes a wire format and one operand, and gives two results";
        return Err(Error::Invalid(wanted.into()));
    };
    let len = x.shape.row_len();
    let code_bytes = wire.code_bytes(len);
    let scale_bytes = wire.encoded_bytes(len) - code_bytes;
    with_element!(float(x.shape)?, E => {
        let (rows, isa) = (cast::<E>(x.bytes)?, Isa::detect());
        let num_rows = rows.len().checked_div(len).unwrap_or(0);
        ensure!(
            [codes.bytes.len(), scales.bytes.len()] == [code_bytes, scale_bytes].map(|it| it * num_rows),
            "the results do not have the shapes that the operand implies"
        );
        let run_len = (1_usize << 16).div_ceil(len.max(1));
        let mut tasks = Tasks::default();
        let runs = rows.chunks((run_len * len).max(1));
        let runs = runs.zip(codes.bytes.chunks_mut((run_len * code_bytes).max(1)));
        for ((rows, codes), scales) in runs.zip(scales.bytes.chunks_mut((run_len * scale_bytes).max(1))) {
            tasks.push(2 * size_of_val(rows), move || {
                let outs = codes.chunks_mut(code_bytes).zip(scales.chunks_mut(scale_bytes));
                for (row, (codes, scales)) in rows.chunks(len).zip(outs) {
                    encode_apart(isa, wire, row, codes, scales);
                }
                Ok(())
            });
        }
        tasks.run()
    })
}

fn encode_apart<E: Element>(isa: Isa, wire: Wire, row: &[E], codes: &mut [u8], scales: &mut [u8]) {
    #[cfg(target_arch = "x86_64")]
    if can_look_up::<E>(isa) {
        let exact = |row: &[bf16], codes: &mut _, scales: &mut _| {
            compute_encoded(isa, wire, row, codes, scales)
        };
        // SAFETY: `can_look_up` has seen that the processor has AVX2.
        return unsafe { lookup::encode(wire, cast_slice(row), codes, scales, &exact) };
    }
    compute_encoded(isa, wire, row, codes, scales);
}

fn compute_encoded<E: Element>(
    isa: Isa,
    wire: Wire,
    row: &[E],
    codes: &mut [u8],
    scales: &mut [u8],
) {
    for_blocks!(isa, wire, (block, scale) in row, {
        wire.write_scale(scale, &mut scales[wire.scale_at(block.start)..]);
        let codes = &mut codes[wire.code_bytes(block.start)..];
        encode_block(isa, wire, &row[block], scale, codes);
    });
}

/// The scale of each block of a run.
#[inline(always)]
fn scales_of<E: Element>(isa: Isa, wire: Wire, run: &[E]) -> [f32; RUN_LEN / 32] {
    let mut largest = [0; RUN_LEN / 32];
    for_tiles!(block in run.len(), wire.block_len(), {
        let (idx, block) = (block.start / wire.block_len(), &run[block]);
        // As integers, magnitudes keep their order, and NaN is the largest.
        let values = as_f32(isa, block);
        largest[idx] = values[..block.len()].iter().map(|v| v.abs().to_bits()).fold(0, u32::max);
    });
    let mut scales = [0.0; RUN_LEN / 32];
    for idx in 0..RUN_LEN / wire.block_len() {
        scales[idx] = wire.scale(f32::from_bits(largest[idx]));
    }
    scales
}

/// A magnitude of a block over its scale, which is finite. It rounds to a value of the format.
#[inline(always)]
fn unscaled(wire: Wire, magnitude: f32, scale: f32) -> f32 {
    match wire.is_microscaled() {
        // A power of two has an exact reciprocal.
        true => {
            let bits = (magnitude * scale.recip()).to_bits();
            f32::from_bits(bits.min(wire.format().max.to_bits()))
        }
        false => magnitude / scale,
    }
}

#[inline(always)]
fn encode_block<E: Element>(isa: Isa, wire: Wire, block: &[E], scale: f32, out: &mut [u8]) {
    let (format, len) = (wire.format(), block.len());
    let out = &mut out[..wire.code_bytes(len)];
    if scale.is_nan() {
        return out.fill(0);
    }
    let code = |magnitude| format.encode_magnitude(unscaled(wire, magnitude, scale));
    let (values, mut codes) = (as_f32(isa, block), [0; MAX_BLOCK_LEN]);
    for idx in 0..len {
        let sign = values[idx].to_bits() >> 31 << (format.bits - 1);
        codes[idx] = (code(values[idx].abs()) | sign) as u8;
    }
    if format.bits == 8 {
        return out.copy_from_slice(&codes[..len]);
    }
    for (byte, [low, high]) in out.iter_mut().zip(codes.as_chunks().0) {
        *byte = low | high << 4;
    }
}

#[inline(always)]
fn decode_block<E: Element>(isa: Isa, wire: Wire, encoded: &[u8], scale: f32, out: &mut [E]) {
    let (format, len) = (wire.format(), out.len());
    let (encoded, mut codes) = (&encoded[..wire.code_bytes(len)], [0; MAX_BLOCK_LEN]);
    if format.bits == 8 {
        codes[..len].copy_from_slice(encoded);
    } else {
        for (pair, byte) in codes.as_chunks_mut().0.iter_mut().zip(encoded) {
            *pair = [byte & 0xf, byte >> 4];
        }
    }
    let mut sums = [E::Sum::ZERO; MAX_BLOCK_LEN];
    for idx in 0..len {
        sums[idx] = E::Sum::from_f32(format.restore(codes[idx], scale));
    }
    E::narrow_all(isa, &sums[..len], out);
}

#[inline(always)]
fn round_block<E: Element>(isa: Isa, wire: Wire, block: &[E], scale: f32, out: &mut [E]) {
    let len = block.len();
    let round = |magnitude| {
        wire.format()
            .round_magnitude(unscaled(wire, magnitude, scale))
            * scale
    };
    let (values, mut sums) = (as_f32(isa, block), [E::Sum::ZERO; MAX_BLOCK_LEN]);
    for idx in 0..len {
        sums[idx] = E::Sum::from_f32(round(values[idx].abs()).copysign(values[idx]));
    }
    E::narrow_all(isa, &sums[..len], out);
}

/// The same for a block that is not finite, or may overflow.
#[cold]
fn round_odd_block<E: Element>(wire: Wire, block: &[E], scale: f32, out: &mut [E]) {
    let mut codes = [0; MAX_BLOCK_LEN];
    encode_block(Isa::PORTABLE, wire, block, scale, &mut codes);
    decode_block(Isa::PORTABLE, wire, &codes, scale, out);
}

#[inline(always)]
fn as_f32<E: Element>(isa: Isa, block: &[E]) -> [f32; MAX_BLOCK_LEN] {
    let (mut sums, mut values) = ([E::Sum::ZERO; MAX_BLOCK_LEN], [0.0; MAX_BLOCK_LEN]);
    E::widen_all(isa, block, &mut sums[..block.len()]);
    for idx in 0..block.len() {
        values[idx] = sums[idx].to_f32();
    }
    values
}
