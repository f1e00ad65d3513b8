//! Eight floats in a register. Left to itself, the compiler does not keep a strip's sums in vectors.

#[cfg(target_arch = "x86_64")]
use std::arch::{asm, x86_64::*};
use std::array;

use bytemuck::{Pod, Zeroable, cast};
use half::{bf16, f16};

use super::numbers::Plain;
use crate::cpu::kernels::element::Isa;

/// The floats of a vector.
pub const LANES: usize = 8;

/// Its operations take the [`Isa`] that [`Isa::run`] gives, which is a constant.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub struct Vector(
    #[cfg(target_arch = "x86_64")] __m256,
    #[cfg(not(target_arch = "x86_64"))] [f32; LANES],
);

impl Vector {
    /// The same value in every lane.
    #[inline(always)]
    pub fn splat(_isa: Isa, value: f32) -> Self {
        #[cfg(target_arch = "x86_64")]
        if _isa != Isa::PORTABLE {
            // SAFETY: every instruction set but the portable one has AVX.
            return Self(unsafe { _mm256_set1_ps(value) });
        }
        cast([value; LANES])
    }

    /// `self * factor + addend`, rounded once.
    ///
    /// It is written in assembly, which the compiler keeps in order. Given an intrinsic, it mixes the
    /// steps of several terms, runs out of registers, and copies the sums from one to another.
    #[inline(always)]
    pub fn fma(self, _isa: Isa, factor: Self, addend: Self) -> Self {
        #[cfg(target_arch = "x86_64")]
        if _isa != Isa::PORTABLE {
            #[inline]
            #[target_feature(enable = "avx,fma")]
            fn add_to(mut sum: __m256, value: __m256, factor: __m256) -> __m256 {
                // SAFETY: this function has FMA, and the instruction touches only these registers.
                unsafe {
                    asm!(
                        "vfmadd231ps {}, {}, {}",
                        inout(ymm_reg) sum,
                        in(ymm_reg) value,
                        in(ymm_reg) factor,
                        options(nomem, nostack),
                    );
                }
                sum
            }
            // SAFETY: every instruction set but the portable one has AVX and FMA.
            return Self(unsafe { add_to(addend.0, self.0, factor.0) });
        }
        let [mut out, factor, addend]: [[f32; LANES]; 3] = cast([self, factor, addend]);
        for idx in 0..LANES {
            out[idx] = out[idx].mul_add(factor[idx], addend[idx]);
        }
        cast(out)
    }

    /// The columns of the square that has these rows.
    #[inline(always)]
    pub fn transpose(_isa: Isa, rows: [Self; LANES]) -> [Self; LANES] {
        #[cfg(target_arch = "x86_64")]
        if _isa != Isa::PORTABLE {
            #[inline]
            #[target_feature(enable = "avx")]
            fn shuffle(rows: [__m256; LANES]) -> [__m256; LANES] {
                // Interleaving twice transposes each square of four. Two of the squares then swap.
                let interleave = |[a, b, c, d]: [__m256; 4]| {
                    [
                        _mm256_unpacklo_ps(a, c),
                        _mm256_unpackhi_ps(a, c),
                        _mm256_unpacklo_ps(b, d),
                        _mm256_unpackhi_ps(b, d),
                    ]
                };
                let ([upper, lower], mut columns): ([_; 2], _) = (cast(rows), rows);
                let (upper, lower) = (interleave(interleave(upper)), interleave(interleave(lower)));
                for idx in 0..4 {
                    columns[idx] = _mm256_permute2f128_ps::<0x20>(upper[idx], lower[idx]);
                    columns[idx + 4] = _mm256_permute2f128_ps::<0x31>(upper[idx], lower[idx]);
                }
                columns
            }
            // SAFETY: every instruction set but the portable one has AVX.
            return cast(unsafe { shuffle(cast(rows)) });
        }
        let rows: [[f32; LANES]; LANES] = cast(rows);
        array::from_fn(|column| cast(rows.map(|row| row[column])))
    }
}

/// A stored number that fills a [`Vector`].
pub trait Widen: Plain {
    /// The same values.
    fn widen_vector(isa: Isa, values: &[Self; LANES]) -> Vector;
}

/// Implements [`Widen`] with an expression in AVX2.
macro_rules! widen {
    ($type:ty, |$values:ident| $avx2:expr) => {
        impl Widen for $type {
            #[inline(always)]
            fn widen_vector(_isa: Isa, &$values: &[Self; LANES]) -> Vector {
                #[cfg(target_arch = "x86_64")]
                if _isa != Isa::PORTABLE {
                    // SAFETY: every instruction set but the portable one has AVX2 and F16C.
                    return cast(unsafe { $avx2 });
                }
                cast($values.map(Plain::widen))
            }
        }
    };
}
widen!(f32, |values| _mm256_castsi256_ps(cast(values)));
widen!(f16, |values| _mm256_cvtph_ps(cast(values)));
widen!(bf16, |values| _mm256_slli_epi32::<16>(
    _mm256_cvtepu16_epi32(cast(values))
));
widen!(i8, |values| _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(
    _mm_cvtsi64_si128(cast(values))
)));
