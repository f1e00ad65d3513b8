//! Widens a tile's 64 stored numbers to float32, in AVX-512.

use std::arch::x86_64::*;
use std::array;
use std::sync::LazyLock;

use bytemuck::{Pod, cast};
use half::{bf16, f16};

use crate::cpu::kernels::grouped::band::COLUMNS;
use crate::cpu::kernels::grouped::numbers::{E4m3, E5m2, Streamed};

/// A stored number that the loop widens.
pub trait Widen: Pod {
    /// The lookup tables that widening needs, which the loop keeps in registers.
    type Tables: Copy + Default;

    /// The tables of this type.
    fn tables() -> Self::Tables {
        Default::default()
    }

    /// Widens one row of a tile. Floats of 8 bits come out divided by [`Streamed::UNIT`].
    ///
    /// # Safety
    ///
    /// The processor has AVX-512 with BW and VBMI.
    unsafe fn widen(tables: Self::Tables, values: &[Self; COLUMNS]) -> [__m512; 4];
}

macro_rules! widen {
    ($type:ty, |$values:ident| $body:expr) => {
        impl Widen for $type {
            type Tables = ();

            #[inline]
            #[target_feature(enable = "avx512bw,avx512vbmi")]
            unsafe fn widen((): (), &$values: &[Self; COLUMNS]) -> [__m512; 4] {
                $body
            }
        }
    };
}
widen!(f32, |values| cast(values));
widen!(f16, |values| each(cast(values), |x| _mm512_cvtph_ps(x)));
widen!(i8, |values| each(cast(values), |x| _mm512_cvtepi32_ps(
    _mm512_cvtepi8_epi32(x)
)));
widen!(bf16, |values| each(cast(values), |x| cast(
    _mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(x))
)));

#[inline(always)]
fn each<T>([a, b, c, d]: [T; 4], widen: impl Fn(T) -> __m512) -> [__m512; 4] {
    [widen(a), widen(b), widen(c), widen(d)]
}

/// The low and the high byte of the bfloat16 for each magnitude of a float of 8 bits, divided by
/// [`Streamed::UNIT`].
#[derive(Clone, Copy, Default)]
pub struct Bytes([[[u64; 8]; 2]; 2]);

impl Bytes {
    fn of<T: Streamed<Staged = f16>>() -> Self {
        let value = |code: usize| cast::<_, T>(code as u8).stage().to_f32().to_bits();
        Self(
            [16, 24].map(|shift| {
                cast::<[u8; 128], _>(array::from_fn(|code| (value(code) >> shift) as u8))
            }),
        )
    }
}

macro_rules! widen_fp8 {
    ($type:ty) => {
        impl Widen for $type {
            type Tables = Bytes;

            fn tables() -> Bytes {
                static BYTES: LazyLock<Bytes> = LazyLock::new(Bytes::of::<$type>);
                *BYTES
            }

            #[inline]
            #[target_feature(enable = "avx512bw,avx512vbmi")]
            unsafe fn widen(bytes: Bytes, &values: &[Self; COLUMNS]) -> [__m512; 4] {
                look_up(bytes, cast(values))
            }
        }
    };
}
widen_fp8!(E4m3);
widen_fp8!(E5m2);

/// Widens 64 floats of 8 bits, in three quarters of the steps that going through float16 takes.
#[inline]
#[target_feature(enable = "avx512bw,avx512vbmi")]
fn look_up(Bytes([low, high]): Bytes, codes: __m512i) -> [__m512; 4] {
    /// Unpacking, and splitting even from odd, shuffle the values. This shuffle undoes that beforehand.
    const ORDER: [u8; 64] = {
        let (mut order, mut idx) = ([0; 64], 0);
        while idx < 64 {
            let (lane, half, pair, is_odd) = (idx / 16, idx / 8 % 2, idx / 2 % 4, idx % 2);
            order[idx] = (32 * half + 16 * is_odd + 4 * lane + pair) as u8;
            idx += 1;
        }
        order
    };
    let codes = _mm512_permutexvar_epi8(cast(ORDER), codes);
    let byte =
        |[first, last]: [[u64; 8]; 2]| _mm512_permutex2var_epi8(cast(first), codes, cast(last));
    let signs = _mm512_and_si512(codes, _mm512_set1_epi8(i8::MIN));
    let (low, high) = (byte(low), _mm512_or_si512(byte(high), signs));
    let (first, last) = (
        _mm512_unpacklo_epi8(low, high),
        _mm512_unpackhi_epi8(low, high),
    );
    let even = |pairs| cast(_mm512_slli_epi32::<16>(pairs));
    let odd = |pairs| cast(_mm512_and_si512(pairs, _mm512_set1_epi32(-1 << 16)));
    [even(first), odd(first), even(last), odd(last)]
}
