//! Copies a tile of 8-bit numbers side by side into the L1 cache, in a form that is quick to widen.
//!
//! The rows of a tile share a few sets of that cache, so each line is read only once. Zen 3 also
//! widens float16 twice as fast from memory as from registers.

use half::{bf16, f16};

use super::band::{COLUMNS, DEPTH};
use super::numbers::{E4m3, E5m2, RUN, Streamed};
use super::vector::Widen;
use crate::cpu::kernels::element::Isa;

/// A tile as it is staged.
pub type Staged<T> = [[<T as Streamed>::Staged; COLUMNS]; DEPTH];

/// How a stored number is staged.
pub trait Stage: Streamed<Staged: Widen> {
    /// Wider numbers are read in place.
    const IS_STAGED: bool = size_of::<Self>() == 1;

    /// Stages a run, whose vectors go where [`Self::place`] says.
    #[inline(always)]
    fn stage_run(_isa: Isa, run: &[Self; RUN], to: &mut [Self::Staged; RUN]) {
        Self::stage_all(run, to);
    }

    /// Where the vector at `idx` in a tile is staged. It only moves the bits of `idx` about.
    #[inline(always)]
    fn place(_isa: Isa, idx: usize) -> usize {
        idx
    }
}

impl Stage for f32 {}
impl Stage for f16 {}
impl Stage for bf16 {}
impl Stage for i8 {}
impl Stage for E5m2 {}

#[cfg(not(target_arch = "x86_64"))]
impl Stage for E4m3 {}

/// Working on bytes takes three steps for every five that words take.
///
/// The bits of a code's float16 are 128 times the sum of the code and a second byte. That one is -128
/// where one more than the code is negative, and zero elsewhere. Only a NaN may change its sign.
#[cfg(target_arch = "x86_64")]
impl Stage for E4m3 {
    #[inline(always)]
    fn stage_run(isa: Isa, run: &[Self; RUN], to: &mut [f16; RUN]) {
        use {bytemuck::cast, std::arch::x86_64::*};

        if isa == Isa::PORTABLE {
            return Self::stage_all(run, to);
        }
        // SAFETY: every other instruction set has AVX2.
        *to = cast(unsafe {
            let (codes, top) = (cast(*run), _mm256_set1_epi8(i8::MIN));
            let seconds = _mm256_and_si256(_mm256_add_epi8(codes, _mm256_set1_epi8(1)), top);
            [
                _mm256_maddubs_epi16(top, _mm256_unpacklo_epi8(codes, seconds)),
                _mm256_maddubs_epi16(top, _mm256_unpackhi_epi8(codes, seconds)),
            ]
        });
    }

    /// Unpacking swaps the two middle vectors of each run.
    #[inline(always)]
    fn place(isa: Isa, idx: usize) -> usize {
        match isa == Isa::PORTABLE {
            true => idx,
            false => idx & 4 | (idx & 1) << 1 | idx >> 1 & 1,
        }
    }
}
