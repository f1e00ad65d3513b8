//! Arrays as the exchange sees them: a dtype, dimensions and row-major bytes.

use std::fmt;

use bytemuck::Pod;

use crate::{Error, Result};

/// A floating-point type that rows can be summed in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Float {
    /// IEEE half precision.
    F16,
    /// The upper half of a float32.
    Bf16,
    /// IEEE single precision.
    F32,
    /// IEEE double precision.
    F64,
}

impl Float {
    /// The type of weights and partial sums for rows of this type.
    pub fn accumulator(self) -> Self {
        match self {
            Self::F64 => Self::F64,
            _ => Self::F32,
        }
    }
}

/// The type of an array's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DType {
    /// A type that arithmetic is done on.
    Float(Float),
    /// int32.
    I32,
    /// uint32.
    U32,
    /// int64.
    I64,
    /// uint64.
    U64,
    /// A type that is only ever copied: its name, and its width in bits.
    Opaque(&'static str, usize),
}

impl DType {
    /// XLA's token, which holds nothing and only orders calls.
    pub const TOKEN: Self = Self::Opaque("token", 0);

    fn name_and_bits(self) -> (&'static str, usize) {
        match self {
            Self::Float(Float::F16) => ("float16", 16),
            Self::Float(Float::Bf16) => ("bfloat16", 16),
            Self::Float(Float::F32) => ("float32", 32),
            Self::Float(Float::F64) => ("float64", 64),
            Self::I32 => ("int32", 32),
            Self::U32 => ("uint32", 32),
            Self::I64 => ("int64", 64),
            Self::U64 => ("uint64", 64),
            Self::Opaque(name, bits) => (name, bits),
        }
    }

    /// The width of an element. Those of under a byte are packed.
    pub fn bits(self) -> usize {
        self.name_and_bits().1
    }

    /// The byte that makes every element NaN, if the type has a NaN.
    pub fn nan_byte(self) -> Option<u8> {
        match self.name_and_bits().0 {
            "float4_e2m1fn" => None,
            name if name.ends_with("fnuz") => Some(0x80),
            name if name.contains("float") || name.starts_with("complex") => Some(0xff),
            _ => None,
        }
    }

    /// The type, if arithmetic is done on it.
    pub fn float(self) -> Option<Float> {
        match self {
            Self::Float(float) => Some(float),
            _ => None,
        }
    }
}

/// An array's dtype and dimensions.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Shape {
    /// The type of its elements.
    pub dtype: DType,
    /// Its dimensions, outermost first.
    pub dims: Vec<usize>,
}

impl Shape {
    /// A shape of the given dimensions.
    pub fn new(dtype: DType, dims: &[usize]) -> Self {
        let dims = dims.to_vec();
        Self { dtype, dims }
    }

    /// The same shape, but with `num_rows` on its first axis.
    pub fn with_rows(&self, num_rows: usize) -> Self {
        let dims = [&[num_rows], self.row_dims()].concat();
        Self::new(self.dtype, &dims)
    }

    /// The bytes of the whole array, unless they overflow.
    pub fn num_bytes(&self) -> Option<usize> {
        self.bits(&self.dims).map(|bits| bits.div_ceil(8))
    }

    /// The elements of one row, that is, of one position on the first axis.
    pub fn row_len(&self) -> usize {
        let dims = self.row_dims().iter();
        dims.fold(1, |len, &dim| len.saturating_mul(dim))
    }

    /// The bytes of one row. Rows that would share a byte are an error.
    pub fn row_bytes(&self) -> Result<usize> {
        let bits = self.bits(self.row_dims()).filter(|bits| bits % 8 == 0);
        bits.map(|bits| bits / 8)
            .ok_or_else(|| Error::Invalid(format!("the rows of {self} are not whole bytes")))
    }

    fn row_dims(&self) -> &[usize] {
        self.dims.get(1..).unwrap_or_default()
    }

    fn bits(&self, dims: &[usize]) -> Option<usize> {
        dims.iter()
            .try_fold(self.dtype.bits(), |bits, &dim| bits.checked_mul(dim))
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.dtype.name_and_bits().0, self.dims)
    }
}

/// An operand in host memory.
#[derive(Clone, Copy)]
pub struct Tensor<'a> {
    /// Its shape.
    pub shape: &'a Shape,
    /// Its contents.
    pub bytes: &'a [u8],
}

/// A result in host memory. It holds garbage until it is written.
pub struct TensorMut<'a> {
    /// Its shape.
    pub shape: &'a Shape,
    /// Its contents.
    pub bytes: &'a mut [u8],
}

/// Views bytes as elements. An empty slice may have any address.
pub fn cast<T: Pod>(bytes: &[u8]) -> Result<&[T]> {
    if bytes.is_empty() {
        return Ok(&[]);
    }
    bytemuck::try_cast_slice(bytes).map_err(miscast)
}

/// Views bytes as elements to write. An empty slice may have any address.
pub fn cast_mut<T: Pod>(bytes: &mut [u8]) -> Result<&mut [T]> {
    if bytes.is_empty() {
        return Ok(&mut []);
    }
    bytemuck::try_cast_slice_mut(bytes).map_err(miscast)
}

fn miscast(error: bytemuck::PodCastError) -> Error {
    Error::Invalid(format!("a buffer does not fit its dtype: {error}"))
}
