//! The tables that are looked up.
//!
//! Doubling a whole block doubles its result. So what becomes of a bfloat16 depends only on the
//! seven mantissa bits of its block's largest magnitude, and on how far below that it lies. For each
//! such mantissa the result is a staircase with few steps. The tables are made by running the
//! arithmetic, so the bits are the same.
//!
//! The *depth* of a value is how much less its bits are than those of the largest magnitude.

use std::array;
use std::ops::Range;
use std::sync::OnceLock;

use half::bf16;

use crate::core::codec::Wire;
use crate::cpu::kernels::element::Element;

/// What the bits of a bfloat16 gain when it doubles. A binade is the values with one exponent.
pub const BINADE: u16 = 128;
/// The largest magnitudes for which nothing underflows or overflows.
pub const USUAL: Range<u16> = 32 * BINADE..240 * BINADE;
/// In 8 bits, a value within this of the largest is normal, so it rounds alike in every binade.
pub const NORMAL_DEPTH: u16 = 14 * BINADE;
/// In 4 bits, a value this far below the largest rounds to zero.
pub const ZERO_DEPTH: u16 = 680;
/// In 4 bits, a value's depth below the largest times this has its bin in the high byte.
pub const STRETCH: u16 = 6;

/// A staircase over 16 bins, none of which holds more than one edge.
///
/// In 8 bits it spans the binade that lies two below the largest magnitude's, and a bin is eight
/// mantissas. In 4 bits it runs down from the largest magnitude to zero.
#[derive(Clone, Copy, Default)]
#[repr(align(16))]
pub struct Stairs {
    /// In 8 bits, the first holds what to add to a mantissa so that an eighth of the sum is its
    /// step. In 4 bits, it holds the step after the edge, and the second the last place before it.
    pub bins: [[u8; 16]; 2],
    /// The low and the high byte of each step's result. In 8 bits that is its height above the
    /// binade's first value, and in 4 bits its depth below twice the largest magnitude.
    pub results: [[u8; 16]; 2],
    /// The code of step 0.
    pub code: u8,
}

/// The staircase for each mantissa of a largest magnitude.
pub type Tables = [Stairs; BINADE as usize];

/// The tables of a format, which are made when they are first needed.
pub fn tables(wire: Wire) -> &'static Tables {
    static TABLES: [OnceLock<Tables>; Wire::BY_CODE.len()] = [const { OnceLock::new() }; _];
    TABLES[wire as usize].get_or_init(|| {
        array::from_fn(|mantissa| {
            let largest = bf16::ONE.to_bits() + mantissa as u16;
            let code = |bits| quantized(wire, largest, bits).0;
            let result = |bits| restored(wire, largest, bits);
            match wire.format().bits {
                8 => Stairs::of_8_bits(code, result),
                _ => Stairs::of_4_bits(largest, code, result),
            }
        })
    })
}

/// The code and the scale of the bfloat16 with these `bits`, in a block with this `largest` magnitude.
fn quantized(wire: Wire, largest: u16, bits: u16) -> (u8, f32) {
    let value = |bits| bf16::from_bits(bits).widen();
    let scale = wire.scale(value(largest));
    (wire.format().encode(value(bits) / scale), scale)
}

/// The bits with which that bfloat16 arrives.
pub fn restored(wire: Wire, largest: u16, bits: u16) -> u16 {
    let (code, scale) = quantized(wire, largest, bits);
    bf16::narrow(wire.format().restore(code, scale)).to_bits()
}

/// What a saturating subtraction must take from twice the largest magnitude to leave `bits`.
pub fn depth_below_twice(largest: u16, bits: u16) -> u16 {
    match bits {
        0 => u16::MAX,
        _ => largest + BINADE - bits,
    }
}

impl Stairs {
    fn of_8_bits(code: impl Fn(u16) -> u8, result: impl Fn(u16) -> u16) -> Self {
        let base = bf16::ONE.to_bits() - 2 * BINADE;
        let mut stairs = Self {
            code: code(base),
            ..Self::default()
        };
        for mantissa in 0..BINADE {
            let step = code(base + mantissa) - stairs.code;
            stairs.set(step, result(base + mantissa).wrapping_sub(base));
            // The last mantissa on a bin's first step is taken to the end of that step's eight.
            if code(base + mantissa) == code(base + mantissa / 8 * 8) {
                stairs.bins[0][usize::from(mantissa / 8)] =
                    (8 * step + 7).wrapping_sub(mantissa as u8);
            }
        }
        stairs
    }

    fn of_4_bits(largest: u16, code: impl Fn(u16) -> u8, result: impl Fn(u16) -> u16) -> Self {
        let mut stairs = Self {
            code: code(largest),
            ..Self::default()
        };
        for depth in 0..(16 * 256_u16).div_ceil(STRETCH) {
            let (bits, [place, bin]) = (largest - depth, (depth * STRETCH).to_le_bytes());
            let step = stairs.code - code(bits);
            stairs.set(step, depth_below_twice(largest, result(bits)));
            if code(bits) == code(largest - (256 * u16::from(bin)).div_ceil(STRETCH)) {
                stairs.bins[0][usize::from(bin)] = step + 1;
                stairs.bins[1][usize::from(bin)] = place;
            }
        }
        stairs
    }

    fn set(&mut self, step: u8, result: u16) {
        let [low, high] = &mut self.results;
        [low[usize::from(step)], high[usize::from(step)]] = result.to_le_bytes();
    }
}
