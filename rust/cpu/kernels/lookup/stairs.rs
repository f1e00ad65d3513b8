//! The tables that are looked up.
//!
//! Doubling a whole block doubles its result. So what becomes of a bfloat16 depends only on the
//! seven mantissa bits of its block's largest magnitude, and on how far below that it lies. For each
//! such mantissa the result is a staircase with few steps. The tables are made by running the
//! arithmetic, so the bits are the same.

use std::array;
use std::sync::OnceLock;

use half::bf16;

use crate::core::codec::Wire;
use crate::cpu::kernels::element::Element;

/// What the bits of a bfloat16 gain when it doubles.
pub const BINADE: u16 = 128;
/// In 4 bits, a value's depth below the largest times this has its bucket in the high byte.
pub const STRETCH: u16 = 6;

/// A staircase over 16 buckets, none of which holds more than one edge.
///
/// In 8 bits it spans the binade that lies two below the largest magnitude's, and a bucket is eight
/// mantissas. In 4 bits it runs down from the largest magnitude to zero.
#[derive(Clone, Copy, Default)]
#[repr(align(16))]
pub struct Stairs {
    /// In 8 bits, the first holds what to add to a mantissa so that an eighth of the sum is its
    /// step. In 4 bits, it holds the step after the edge, and the second the last place before it.
    pub buckets: [[u8; 16]; 2],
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
            let (format, value) = (wire.format(), |bits| bf16::from_bits(bits).widen());
            let scale = wire.scale(value(largest));
            let code = |bits| format.encode(value(bits) / scale);
            let result = |bits| bf16::narrow(format.restore(code(bits), scale)).to_bits();
            match format.bits {
                8 => Stairs::of_8_bits(code, result),
                _ => Stairs::of_4_bits(largest, code, result),
            }
        })
    })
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
            // The last mantissa on a bucket's first step is taken to the end of that step's eight.
            if code(base + mantissa) == code(base + mantissa / 8 * 8) {
                stairs.buckets[0][usize::from(mantissa / 8)] =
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
            let (bits, [place, bucket]) = (largest - depth, (depth * STRETCH).to_le_bytes());
            let step = stairs.code - code(bits);
            // The subtraction saturates, so the greatest depth gives zero.
            let drop = if result(bits) == 0 {
                u16::MAX
            } else {
                largest + BINADE - result(bits)
            };
            stairs.set(step, drop);
            if code(bits) == code(largest - (256 * u16::from(bucket)).div_ceil(STRETCH)) {
                stairs.buckets[0][usize::from(bucket)] = step + 1;
                stairs.buckets[1][usize::from(bucket)] = place;
            }
        }
        stairs
    }

    fn set(&mut self, step: u8, result: u16) {
        let [low, high] = &mut self.results;
        [low[usize::from(step)], high[usize::from(step)]] = result.to_le_bytes();
    }
}
