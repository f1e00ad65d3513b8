//! The small floating-point formats that rows are quantised to while they travel.
//!
//! A row is cut into blocks, and each block has one scale. A block that holds an infinity or a
//! NaN gets a NaN scale, so all of it arrives as NaN. Zeros arrive as zeros of the same sign.
//! Nothing here branches on a value, so the loops vectorise where they are inlined.

/// How rows are encoded while they travel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Codec {
    /// In one of the formats that `wire=` names.
    Wire(Wire),
    /// In a format of mori's.
    Quant(Quant),
}

/// A quantised format for rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wire {
    /// [`E4M3`], with a float32 scale per 128 values.
    Fp8 = 1,
    /// [`E2M1`], with a float32 scale per 32 values.
    Fp4 = 2,
    /// OCP's MXFP8: [`E4M3`], with an E8M0 scale per 32 values.
    Mxfp8 = 3,
    /// OCP's MXFP4: [`E2M1`], with an E8M0 scale per 32 values.
    Mxfp4 = 4,
}

impl Wire {
    /// The format that each code of a packed config stands for. Code 0 is for rows that are not
    /// quantised.
    pub const BY_CODE: [Option<Self>; 5] = [
        None,
        Some(Self::Fp8),
        Some(Self::Fp4),
        Some(Self::Mxfp8),
        Some(Self::Mxfp4),
    ];

    /// The format of one value.
    pub const fn format(self) -> Minifloat {
        match self {
            Self::Fp8 | Self::Mxfp8 => E4M3,
            Self::Fp4 | Self::Mxfp4 => E2M1,
        }
    }

    /// Whether a scale is a power of two, stored as its float32 exponent field.
    pub const fn is_microscaled(self) -> bool {
        matches!(self, Self::Mxfp8 | Self::Mxfp4)
    }

    /// The values that share a scale. A row's last block may be shorter.
    pub const fn block_len(self) -> usize {
        match self {
            Self::Fp8 => 128,
            _ => 32,
        }
    }

    /// The bytes of one scale.
    pub const fn scale_bytes(self) -> usize {
        if self.is_microscaled() { 1 } else { 4 }
    }

    /// The bytes of the codes of `len` values. Two 4-bit codes share a byte, low half first.
    pub const fn code_bytes(self, len: usize) -> usize {
        (len * self.format().bits as usize).div_ceil(8)
    }

    /// The bytes of `len` encoded values: all their codes, and then the scales of their blocks.
    pub const fn encoded_bytes(self, len: usize) -> usize {
        self.code_bytes(len) + self.scale_bytes() * len.div_ceil(self.block_len())
    }

    /// The byte offset, among a row's scales, of the scale that applies to value number `idx`.
    pub const fn scale_at(self, idx: usize) -> usize {
        idx / self.block_len() * self.scale_bytes()
    }

    /// The scale of a block with this largest magnitude.
    ///
    /// In an MX format it is the magnitude's power of two over the format's largest power of two,
    /// as section 6.3 of the specification has it. So the largest values of a block may saturate.
    #[inline(always)]
    pub fn scale(self, largest: f32) -> f32 {
        let exponent = |value: f32| value.to_bits() >> 23;
        let top = exponent(self.format().max) - exponent(1.0);
        match self.is_microscaled() && largest.is_finite() {
            true => e8m0(exponent(largest).saturating_sub(top) as u8),
            false => self.format().scale(&[largest]),
        }
    }

    /// Stores a scale in [`Self::scale_bytes`] bytes.
    #[inline(always)]
    pub fn write_scale(self, scale: f32, out: &mut [u8]) {
        match self.is_microscaled() {
            true => out[0] = (scale.to_bits() >> 23) as u8,
            false => out[..4].copy_from_slice(&scale.to_le_bytes()),
        }
    }

    /// The scale that [`Self::write_scale`] stored.
    #[inline(always)]
    pub fn read_scale(self, bytes: &[u8]) -> f32 {
        match self.is_microscaled() {
            true => e8m0(bytes[0]),
            false => f32::from_le_bytes([bytes[0], bytes[1], bytes[2], bytes[3]]),
        }
    }
}

/// The value of a `float8_e8m0fnu`: two to the power of `code - 127`, or NaN for 255.
#[inline(always)]
pub fn e8m0(code: u8) -> f32 {
    // As an exponent field alone, 0 would be zero and 255 infinity. For those two codes the top bit
    // of the fraction is set too, which makes them 2^-127 and NaN.
    let code = u32::from(code);
    f32::from_bits(code << 23 | ((code.wrapping_sub(1) | (code + 1)) & 1 << 8) << 14)
}

/// The blocks of a row in a [`Quant`]. With few elements, the last ones are empty.
pub const NUM_BLOCKS: usize = 56;

/// The formats of mori's combine. The blockwise ones cut a row into [`NUM_BLOCKS`] blocks, whatever
/// its length.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Quant {
    /// Rows travel as they are.
    #[default]
    None = 0,
    /// It saturates to e4m3, with no scale. NaN stays NaN.
    Fp8DirectCast = 1,
    /// e4m3, with a scale in the blocks that would saturate.
    Fp8BlockwiseQuant = 2,
    /// e2m1, with each block's largest magnitude scaled to 6.
    Fp4BlockwiseQuant = 3,
}

impl Quant {
    /// Every type, by its code.
    pub const ALL: [Self; 4] = [
        Self::None,
        Self::Fp8DirectCast,
        Self::Fp8BlockwiseQuant,
        Self::Fp4BlockwiseQuant,
    ];

    /// The bytes of an encoded row of `len` elements.
    pub fn encoded_bytes<E>(self, len: usize) -> usize {
        match self {
            Self::None => len * size_of::<E>(),
            Self::Fp8DirectCast => len,
            Self::Fp8BlockwiseQuant => 4 * NUM_BLOCKS + len,
            Self::Fp4BlockwiseQuant => 4 * NUM_BLOCKS + len.div_ceil(2),
        }
    }
}

/// A floating-point format of at most eight bits, with subnormals and no infinity.
#[derive(Clone, Copy, Debug)]
pub struct Minifloat {
    /// The width of a code, with its sign.
    pub bits: u32,
    mantissa_bits: u32,
    /// The float32 exponent field of the smallest normal number.
    min_exponent: u32,
    /// The largest finite value.
    pub max: f32,
}

/// `float8_e4m3fn`.
pub const E4M3: Minifloat = Minifloat {
    bits: 8,
    mantissa_bits: 3,
    min_exponent: 127 - 6,
    max: 448.0,
};

/// `float4_e2m1fn`.
pub const E2M1: Minifloat = Minifloat {
    bits: 4,
    mantissa_bits: 1,
    min_exponent: 127,
    max: 6.0,
};

impl Minifloat {
    /// The code nearest to `value`, ties to even. Anything past the range, NaN too, saturates.
    #[inline(always)]
    pub fn encode(self, value: f32) -> u8 {
        let magnitude = f32::from_bits(value.abs().to_bits().min(self.max.to_bits()));
        (self.encode_magnitude(magnitude) | (value.to_bits() >> 31) << (self.bits - 1)) as u8
    }

    /// The code nearest to a magnitude that rounds to at most [`Self::max`].
    #[inline(always)]
    pub fn encode_magnitude(self, magnitude: f32) -> u32 {
        // Adding the shifter rounds the magnitude, and leaves it in the sum's last bits as a count
        // of the format's steps. The shifter's own last bits hold the rest of the code, which
        // follows from the magnitude's power of two.
        let binade = self.binade(magnitude) - (self.min_exponent << 23);
        let shifter = self.shifter(magnitude) + (binade >> (23 - self.mantissa_bits));
        (magnitude + f32::from_bits(shifter)).to_bits() & 0xff
    }

    /// The value of the code that [`Self::encode_magnitude`] gives.
    #[inline(always)]
    pub fn round_magnitude(self, magnitude: f32) -> f32 {
        let shifter = f32::from_bits(self.shifter(magnitude));
        (magnitude + shifter) - shifter
    }

    /// The bits of the power of two whose addition rounds off all that the format does not keep.
    #[inline(always)]
    fn shifter(self, magnitude: f32) -> u32 {
        self.binade(magnitude) + ((23 - self.mantissa_bits) << 23)
    }

    /// The bits of a magnitude's power of two, or of the smallest normal number.
    #[inline(always)]
    fn binade(self, magnitude: f32) -> u32 {
        (magnitude.to_bits() & 0x7f80_0000).max(self.min_exponent << 23)
    }

    /// The value of a code.
    #[inline(always)]
    pub fn decode(self, code: u8) -> f32 {
        let sign_bit = self.bits - 1;
        let field = (u32::from(code) & ((1 << sign_bit) - 1)) << (23 - self.mantissa_bits);
        let normal = f32::from_bits(field + ((self.min_exponent - 1) << 23));
        let min_normal = f32::from_bits(self.min_exponent << 23);
        // A subnormal code has no leading one, and the exponent of the smallest normal.
        let magnitude = match normal {
            _ if normal < min_normal => 2.0 * normal - min_normal,
            _ if normal > self.max => f32::NAN,
            _ => normal,
        };
        f32::from_bits(magnitude.to_bits() | (u32::from(code) >> sign_bit) << 31)
    }

    /// The scale that maps the largest magnitude of `block` to [`Self::max`].
    #[inline(always)]
    pub fn scale(self, block: &[f32]) -> f32 {
        // As integers, magnitudes keep their order, and NaN is the largest.
        let largest = block.iter().map(|v| v.abs().to_bits()).fold(0, u32::max);
        match f32::from_bits(largest) {
            largest if largest.is_finite() => (largest / self.max).max(f32::MIN_POSITIVE),
            _ => f32::NAN,
        }
    }

    /// The value that `code` stands for in a block with this scale.
    #[inline(always)]
    pub fn restore(self, code: u8, scale: f32) -> f32 {
        (self.decode(code) * scale).clamp(f32::MIN, f32::MAX)
    }
}
