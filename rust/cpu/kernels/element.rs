//! The floating-point types of rows, and their conversions to and from the type of sums.
//!
//! Narrowing rounds to nearest even and stores every NaN as one quiet NaN, because the payload
//! that arithmetic leaves in a NaN differs between instruction sets.

use std::any::TypeId;
use std::ops::{Add, Mul};

use bytemuck::Pod;
use half::{bf16, f16};

/// The type of weights and partial sums.
pub trait Sum: Element<Sum = Self> + Add<Output = Self> + Mul<Output = Self> {
    /// Positive zero.
    const ZERO: Self;
    /// One.
    const ONE: Self;
    /// `self * factor + addend`, rounded once.
    fn fma(self, factor: Self, addend: Self) -> Self;
    /// The nearest float32.
    fn to_f32(self) -> f32;
    /// The same value.
    fn from_f32(value: f32) -> Self;
}

/// The type of a row's elements.
pub trait Element: Pod + Send + Sync {
    /// The type that it is summed in.
    type Sum: Sum;

    /// The same value, as a sum.
    fn widen(self) -> Self::Sum;

    /// The nearest value.
    fn narrow(sum: Self::Sum) -> Self;

    /// Widens `from` into `to`, of the same length.
    #[inline(always)]
    fn widen_all(_isa: Isa, from: &[Self], to: &mut [Self::Sum]) {
        for (to, from) in to.iter_mut().zip(from) {
            *to = from.widen();
        }
    }

    /// Narrows `from` into `to`, of the same length.
    #[inline(always)]
    fn narrow_all(_isa: Isa, from: &[Self::Sum], to: &mut [Self]) {
        for (to, &from) in to.iter_mut().zip(from) {
            *to = Self::narrow(from);
        }
    }
}

/// Whether `E` is bfloat16, on a machine where the first of two is the low half of a `u32`.
#[inline(always)]
pub fn is_bf16<E: Element>() -> bool {
    cfg!(target_endian = "little") && TypeId::of::<E>() == TypeId::of::<bf16>()
}

/// An instruction set that this processor is known to have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Isa(Level);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd)]
enum Level {
    Portable,
    Avx2,
    Avx512,
}

impl Isa {
    /// What every processor of the architecture has.
    pub const PORTABLE: Self = Self(Level::Portable);

    /// The best that this processor has.
    pub fn detect() -> Self {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c")
        {
            // The processors that lack VBMI2 slow their clock for 512-bit vectors.
            let is_wide = is_x86_feature_detected!("avx512bw")
                && is_x86_feature_detected!("avx512vl")
                && is_x86_feature_detected!("avx512vbmi")
                && is_x86_feature_detected!("avx512vbmi2");
            return Self(if is_wide { Level::Avx512 } else { Level::Avx2 });
        }
        Self::PORTABLE
    }

    /// All that this processor has.
    pub fn all() -> impl Iterator<Item = Self> {
        let levels = [Level::Portable, Level::Avx2, Level::Avx512].into_iter();
        levels.filter(|&level| level <= Self::detect().0).map(Self)
    }

    /// Whether it is AVX-512 with VBMI, which has 32 vector registers of 64 bytes.
    #[inline(always)]
    pub fn is_avx512(self) -> bool {
        self.0 == Level::Avx512
    }

    /// Its name, for reports.
    pub fn name(self) -> &'static str {
        match self.0 {
            Level::Portable => "portable",
            Level::Avx2 => "AVX2 and FMA",
            Level::Avx512 => "AVX-512",
        }
    }

    /// Runs `kernel` compiled for this instruction set. Mark the closure `#[inline(always)]`.
    #[inline(always)]
    pub fn run<T>(self, kernel: impl FnOnce(Self) -> T) -> T {
        #[cfg(target_arch = "x86_64")]
        {
            #[target_feature(enable = "avx2,fma,f16c")]
            fn with_avx2<T>(kernel: impl FnOnce(Isa) -> T) -> T {
                kernel(Isa(Level::Avx2))
            }
            #[target_feature(enable = "avx2,fma,f16c,avx512bw,avx512vl")]
            fn with_avx512<T>(kernel: impl FnOnce(Isa) -> T) -> T {
                kernel(Isa(Level::Avx512))
            }
            match self.0 {
                // SAFETY: a level is only made once `detect` has found its features.
                Level::Avx512 => return unsafe { with_avx512(kernel) },
                // SAFETY: as above.
                Level::Avx2 => return unsafe { with_avx2(kernel) },
                Level::Portable => {}
            }
        }
        kernel(Self::PORTABLE)
    }
}

macro_rules! sum {
    ($type:ty, $quiet_nan:expr) => {
        impl Sum for $type {
            const ZERO: Self = 0.0;
            const ONE: Self = 1.0;

            #[inline(always)]
            fn fma(self, factor: Self, addend: Self) -> Self {
                self.mul_add(factor, addend)
            }

            #[inline(always)]
            fn to_f32(self) -> f32 {
                self as f32
            }

            #[inline(always)]
            fn from_f32(value: f32) -> Self {
                value.into()
            }
        }

        impl Element for $type {
            type Sum = Self;

            #[inline(always)]
            fn widen(self) -> Self {
                self
            }

            #[inline(always)]
            fn narrow(sum: Self) -> Self {
                // In integers, since the compiler may take any NaN for any other.
                let is_nan = sum.abs().to_bits() > Self::INFINITY.to_bits();
                Self::from_bits(if is_nan { $quiet_nan } else { sum.to_bits() })
            }
        }
    };
}
sum!(f32, 0x7fc0_0000);
sum!(f64, 0x7ff8_0000_0000_0000);

/// The `half` crate's conversions branch on NaN, which keeps them from vectorising.
impl Element for bf16 {
    type Sum = f32;

    #[inline(always)]
    fn widen(self) -> f32 {
        f32::from_bits(u32::from(self.to_bits()) << 16)
    }

    #[inline(always)]
    fn narrow(sum: f32) -> Self {
        let bits = f32::narrow(sum).to_bits();
        Self::from_bits(((bits + 0x7fff + (bits >> 16 & 1)) >> 16) as u16)
    }
}

impl Element for f16 {
    type Sum = f32;

    #[inline(always)]
    fn widen(self) -> f32 {
        self.to_f32_const()
    }

    #[inline(always)]
    fn narrow(sum: f32) -> Self {
        Self::from_f32_const(f32::narrow(sum))
    }

    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    fn widen_all(isa: Isa, from: &[Self], to: &mut [f32]) {
        use std::arch::x86_64::_mm256_cvtph_ps;
        in_eights(isa, from, to, Self::widen, |eight| {
            // SAFETY: `in_eights` calls this only where the processor has F16C.
            bytemuck::cast(unsafe { _mm256_cvtph_ps(bytemuck::cast(eight)) })
        });
    }

    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    fn narrow_all(isa: Isa, from: &[f32], to: &mut [Self]) {
        use std::arch::x86_64::{_MM_FROUND_TO_NEAREST_INT, _mm256_cvtps_ph};
        in_eights(isa, from, to, Self::narrow, |eight| {
            let eight = bytemuck::cast(eight.map(f32::narrow));
            // SAFETY: `in_eights` calls this only where the processor has F16C.
            bytemuck::cast(unsafe { _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(eight) })
        });
    }
}

/// Converts with `vector` as far as the instruction set allows, and the rest with `scalar`.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn in_eights<From: Copy, To>(
    isa: Isa,
    from: &[From],
    to: &mut [To],
    scalar: impl Fn(From) -> To,
    vector: impl Fn([From; 8]) -> [To; 8],
) {
    let split = if isa.0 >= Level::Avx2 {
        from.len() / 8 * 8
    } else {
        0
    };
    let (from, from_rest) = from.split_at(split);
    let (to, to_rest) = to.split_at_mut(split);
    for (to, &from) in to.as_chunks_mut().0.iter_mut().zip(from.as_chunks().0) {
        *to = vector(from);
    }
    for (to, &from) in to_rest.iter_mut().zip(from_rest) {
        *to = scalar(from);
    }
}
