//! The types that an operand's values and scales are stored in, and how each is widened.

use std::array;
use std::sync::LazyLock;

use bytemuck::{Pod, Zeroable};
use half::{bf16, f16};

use crate::core::codec::{E2M1, e8m0};
use crate::core::tensor::{DType, Float, Tensor, cast};
use crate::cpu::kernels::element::{Element, Isa, Sum};
use crate::{Error, Result};

/// How many numbers are widened at a time.
pub const RUN: usize = 32;

/// A stored number that a vector instruction or two widen.
pub trait Plain: Pod + Sync {
    /// The same value.
    fn widen(self) -> f32;

    /// The same for a run.
    #[inline(always)]
    fn widen_run(_isa: Isa, run: &[Self; RUN]) -> [f32; RUN] {
        let mut wide = [0.0; RUN];
        for idx in 0..RUN {
            wide[idx] = run[idx].widen();
        }
        wide
    }
}

impl Plain for f32 {
    #[inline(always)]
    fn widen(self) -> f32 {
        self
    }
}

impl Plain for bf16 {
    #[inline(always)]
    fn widen(self) -> f32 {
        Element::widen(self)
    }
}

impl Plain for i8 {
    #[inline(always)]
    fn widen(self) -> f32 {
        self.into()
    }
}

impl Plain for f16 {
    #[inline(always)]
    fn widen(self) -> f32 {
        Element::widen(self)
    }

    #[inline(always)]
    fn widen_run(isa: Isa, run: &[Self; RUN]) -> [f32; RUN] {
        let mut wide = [0.0; RUN];
        Self::widen_all(isa, run, &mut wide);
        wide
    }
}

/// A number that the streamed product reads. Floats of 8 bits are widened by way of float16.
pub trait Streamed: Pod + Sync {
    /// The form that it is widened from.
    type Staged: Plain;
    /// The power of two that [`Self::stage`] leaves out. A sum of many terms needs it only once.
    const UNIT: f32 = 1.0;

    /// The value over [`Self::UNIT`].
    fn stage(self) -> Self::Staged;

    /// The same for a run.
    #[inline(always)]
    fn stage_all(run: &[Self; RUN], to: &mut [Self::Staged; RUN]) {
        for idx in 0..RUN {
            to[idx] = run[idx].stage();
        }
    }
}

impl<T: Plain> Streamed for T {
    type Staged = T;

    #[inline(always)]
    fn stage(self) -> T {
        self
    }
}

/// float8_e5m2, which is the upper half of a float16.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub struct E5m2(u8);

impl Streamed for E5m2 {
    type Staged = f16;

    #[inline(always)]
    fn stage(self) -> f16 {
        f16::from_bits(u16::from(self.0) << 8)
    }
}

/// float8_e4m3fn, whose exponent has one bit fewer than a float16's.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub struct E4m3(i8);

impl Streamed for E4m3 {
    type Staged = f16;
    const UNIT: f32 = 256.0;

    #[inline(always)]
    fn stage(self) -> f16 {
        // The sign is now in bits 15 and 14. Bit 14 must be set for NaN alone, and only NaN carries
        // into it.
        let bits = (i16::from(self.0) << 7) as u16;
        f16::from_bits(bits ^ (bits.wrapping_add(1 << 7) & 1 << 14))
    }
}

/// float8_e8m0fnu, which is the exponent of a float32.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub struct E8m0(u8);

impl Plain for E8m0 {
    #[inline(always)]
    fn widen(self) -> f32 {
        e8m0(self.0)
    }
}

/// The value of each byte.
type Table = [f32; 256];

/// The rarer types of 8 bits, each with the bits of its fraction and the bias of its exponent.
const RARE: [(&str, u32, i32); 5] = [
    ("float8_e4m3fnuz", 3, 8),
    ("float8_e5m2fnuz", 2, 16),
    ("float8_e4m3b11fnuz", 3, 11),
    ("float8_e4m3", 3, 7),
    ("float8_e3m4", 4, 3),
];

static TABLES: LazyLock<[Table; RARE.len()]> = LazyLock::new(|| {
    RARE.map(|(name, fraction_bits, bias)| {
        array::from_fn(|byte| {
            let (exponent, fraction) =
                ((byte & 0x7f) >> fraction_bits, byte % (1 << fraction_bits));
            let significand = fraction | usize::from(exponent > 0) << fraction_bits;
            let power = exponent.max(1) as i32 - bias - fraction_bits as i32;
            let is_last = exponent == 0x7f >> fraction_bits;
            let magnitude = match name.ends_with("fnuz") {
                true if byte == 0x80 => f32::NAN,
                false if is_last && fraction > 0 => f32::NAN,
                false if is_last => f32::INFINITY,
                _ => significand as f32 * 2_f32.powi(power),
            };
            if byte < 0x80 { magnitude } else { -magnitude }
        })
    })
});

/// The value of each float4_e2m1fn.
static FP4: LazyLock<[f32; 16]> = LazyLock::new(|| array::from_fn(|code| E2M1.decode(code as u8)));

/// The elements of an array.
#[derive(Clone, Copy)]
pub enum Numbers<'a> {
    F64(&'a [f64]),
    F32(&'a [f32]),
    F16(&'a [f16]),
    Bf16(&'a [bf16]),
    Int8(&'a [i8]),
    E4m3(&'a [E4m3]),
    E5m2(&'a [E5m2]),
    E8m0(&'a [E8m0]),
    /// Two to a byte, with the first in the lower half.
    E2m1(&'a [u8]),
    Rare(&'a [u8], &'static Table),
}

impl<'a> Numbers<'a> {
    /// Those of `tensor`, if a product can be made of them.
    pub fn new(tensor: Tensor<'a>) -> Result<Self> {
        let Tensor { shape, bytes } = tensor;
        Ok(match shape.dtype {
            DType::Float(Float::F64) => Self::F64(cast(bytes)?),
            DType::Float(Float::F32) => Self::F32(cast(bytes)?),
            DType::Float(Float::F16) => Self::F16(cast(bytes)?),
            DType::Float(Float::Bf16) => Self::Bf16(cast(bytes)?),
            DType::Opaque("int8", _) => Self::Int8(cast(bytes)?),
            DType::Opaque("float8_e4m3fn", _) => Self::E4m3(cast(bytes)?),
            DType::Opaque("float8_e5m2", _) => Self::E5m2(cast(bytes)?),
            DType::Opaque("float8_e8m0fnu", _) => Self::E8m0(cast(bytes)?),
            DType::Opaque("float4_e2m1fn", _) => Self::E2m1(bytes),
            dtype => {
                let idx = RARE.iter().position(|it| dtype == DType::Opaque(it.0, 8));
                let unfit = || Error::Invalid(format!("{shape} is neither floats nor int8"));
                Self::Rare(bytes, &TABLES[idx.ok_or_else(unfit)?])
            }
        })
    }

    /// Fills `to` with the values from position `start` on.
    pub fn read<S: Sum>(self, isa: Isa, start: usize, to: &mut [S]) {
        let range = start..start + to.len();
        isa.run(
            #[inline(always)]
            |isa| match self {
                Self::F32(all) => widen_all(isa, &all[range], to),
                Self::F16(all) => widen_all(isa, &all[range], to),
                Self::Bf16(all) => widen_all(isa, &all[range], to),
                Self::Int8(all) => widen_all(isa, &all[range], to),
                Self::E4m3(all) => widen_all(isa, &all[range], to),
                Self::E5m2(all) => widen_all(isa, &all[range], to),
                Self::E8m0(all) => widen_all(isa, &all[range], to),
                // An operand of float64 makes the sums float64.
                Self::F64(all) => to.copy_from_slice(bytemuck::cast_slice(&all[range])),
                Self::E2m1(pairs) => {
                    let table = *FP4;
                    for (to, idx) in to.iter_mut().zip(range) {
                        *to = S::from_f32(table[usize::from(pairs[idx / 2] >> (idx % 2 * 4) & 15)]);
                    }
                }
                Self::Rare(all, table) => {
                    for (to, &byte) in to.iter_mut().zip(&all[range]) {
                        *to = S::from_f32(table[usize::from(byte)]);
                    }
                }
            },
        );
    }
}

#[inline(always)]
fn widen_all<T: Streamed, S: Sum>(isa: Isa, from: &[T], to: &mut [S]) {
    let ((runs, rest), (to_runs, to_rest)) = (from.as_chunks(), to.as_chunks_mut::<RUN>());
    for (to, run) in to_runs.iter_mut().zip(runs) {
        let mut staged = [Zeroable::zeroed(); RUN];
        T::stage_all(run, &mut staged);
        let wide = Plain::widen_run(isa, &staged);
        for idx in 0..RUN {
            to[idx] = S::from_f32(wide[idx] * T::UNIT);
        }
    }
    for (to, &from) in to_rest.iter_mut().zip(rest) {
        *to = S::from_f32(Plain::widen(from.stage()) * T::UNIT);
    }
}
