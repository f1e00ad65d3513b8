//! The operands and results of a call.

use std::slice;

use super::{Memory, sys};
use crate::core::tensor::{DType, Float, Shape, Tensor, TensorMut};
use crate::{Error, Result, ensure};

/// An operand or a result, in host or device memory.
#[derive(Debug)]
pub struct Buffer {
    shape: Shape,
    data: *mut u8,
    num_bytes: usize,
}

// SAFETY: a `Buffer` only describes memory. `Buffers` gives access, under Rust's borrowing rules.
unsafe impl Send for Buffer {}
// SAFETY: as above.
unsafe impl Sync for Buffer {}

impl Buffer {
    /// # Safety
    ///
    /// `raw` is a buffer of a live call frame.
    pub(super) unsafe fn new(raw: *const sys::XLA_FFI_Buffer) -> Result<Self> {
        // SAFETY: the caller's promise; `dims` has `rank` entries.
        let (raw, dims) = unsafe { (&*raw, array((*raw).dims, (*raw).rank as usize)) };
        let dims: Result<_, _> = dims.iter().map(|&dim| usize::try_from(dim)).collect();
        let shape = Shape {
            dtype: dtype(raw.dtype)?,
            dims: dims.map_err(|_| Error::Xla("a buffer has a negative dimension".into()))?,
        };
        match shape.num_bytes() {
            Some(num_bytes) if num_bytes == 0 || !raw.data.is_null() => Ok(Self {
                shape,
                data: raw.data.cast(),
                num_bytes,
            }),
            _ => Err(Error::Xla(format!("a buffer of {shape} has no memory"))),
        }
    }

    /// Its dtype and dimensions.
    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    /// Its address, which is null or dangling when it is empty.
    pub fn address(&self) -> *mut u8 {
        self.data
    }

    /// Its size.
    pub fn num_bytes(&self) -> usize {
        self.num_bytes
    }

    fn overlaps(&self, other: &Self) -> bool {
        let (start, other_start) = (self.data.addr(), other.data.addr());
        start.max(other_start) < (start + self.num_bytes).min(other_start + other.num_bytes)
    }
}

/// All the buffers of one call. They are valid until the call completes.
#[derive(Debug)]
pub struct Buffers {
    pub(super) operands: Vec<Buffer>,
    pub(super) results: Vec<Buffer>,
    pub(super) memory: Memory,
}

impl Buffers {
    /// The operands.
    pub fn operands(&self) -> &[Buffer] {
        &self.operands
    }

    /// The results.
    pub fn results(&self) -> &[Buffer] {
        &self.results
    }

    /// The contents of buffers in host memory. No result may alias another buffer.
    pub fn tensors(&mut self) -> Result<(Vec<Tensor<'_>>, Vec<TensorMut<'_>>)> {
        ensure!(self.memory == Memory::Host, "the buffers are on a device");
        for (idx, result) in self.results.iter().enumerate() {
            let mut others = self.operands.iter().chain(&self.results[..idx]);
            ensure!(
                !others.any(|other| other.overlaps(result)),
                "result {idx} shares memory with another buffer of the call"
            );
        }
        let operands = self.operands.iter().map(|buffer| Tensor {
            shape: &buffer.shape,
            // SAFETY: XLA keeps an operand alive and unchanged until the call completes, which
            // takes the value that `self` is borrowed from.
            bytes: unsafe { array(buffer.data, buffer.num_bytes) },
        });
        let results = self.results.iter().map(|buffer| TensorMut {
            shape: &buffer.shape,
            bytes: match buffer.num_bytes {
                0 => &mut [],
                // SAFETY: until the call completes the result is ours alone; it overlaps no
                // other buffer, and `self` is borrowed exclusively.
                len => unsafe { slice::from_raw_parts_mut(buffer.data, len) },
            },
        });
        Ok((operands.collect(), results.collect()))
    }
}

/// # Safety
///
/// Unless `len` is zero, `data` points to `len` values that last, unchanged, for `'a`.
pub(super) unsafe fn array<'a, T>(data: *const T, len: usize) -> &'a [T] {
    match len {
        0 => &[],
        // SAFETY: the caller's promise.
        _ => unsafe { slice::from_raw_parts(data, len) },
    }
}

fn dtype(code: sys::XLA_FFI_DataType) -> Result<DType> {
    Ok(match code {
        sys::XLA_FFI_DataType_F16 => DType::Float(Float::F16),
        sys::XLA_FFI_DataType_BF16 => DType::Float(Float::Bf16),
        sys::XLA_FFI_DataType_F32 => DType::Float(Float::F32),
        sys::XLA_FFI_DataType_F64 => DType::Float(Float::F64),
        sys::XLA_FFI_DataType_S32 => DType::I32,
        sys::XLA_FFI_DataType_U32 => DType::U32,
        sys::XLA_FFI_DataType_S64 => DType::I64,
        sys::XLA_FFI_DataType_U64 => DType::U64,
        sys::XLA_FFI_DataType_PRED => DType::Opaque("bool", 8),
        sys::XLA_FFI_DataType_S4 => DType::Opaque("int4", 4),
        sys::XLA_FFI_DataType_U4 => DType::Opaque("uint4", 4),
        sys::XLA_FFI_DataType_S8 => DType::Opaque("int8", 8),
        sys::XLA_FFI_DataType_U8 => DType::Opaque("uint8", 8),
        sys::XLA_FFI_DataType_S16 => DType::Opaque("int16", 16),
        sys::XLA_FFI_DataType_U16 => DType::Opaque("uint16", 16),
        sys::XLA_FFI_DataType_C64 => DType::Opaque("complex64", 64),
        sys::XLA_FFI_DataType_C128 => DType::Opaque("complex128", 128),
        sys::XLA_FFI_DataType_F4E2M1FN => DType::Opaque("float4_e2m1fn", 4),
        sys::XLA_FFI_DataType_F8E3M4 => DType::Opaque("float8_e3m4", 8),
        sys::XLA_FFI_DataType_F8E4M3 => DType::Opaque("float8_e4m3", 8),
        sys::XLA_FFI_DataType_F8E4M3B11FNUZ => DType::Opaque("float8_e4m3b11fnuz", 8),
        sys::XLA_FFI_DataType_F8E4M3FN => DType::Opaque("float8_e4m3fn", 8),
        sys::XLA_FFI_DataType_F8E4M3FNUZ => DType::Opaque("float8_e4m3fnuz", 8),
        sys::XLA_FFI_DataType_F8E5M2 => DType::Opaque("float8_e5m2", 8),
        sys::XLA_FFI_DataType_F8E5M2FNUZ => DType::Opaque("float8_e5m2fnuz", 8),
        sys::XLA_FFI_DataType_F8E8M0FNU => DType::Opaque("float8_e8m0fnu", 8),
        sys::XLA_FFI_DataType_TOKEN => DType::TOKEN,
        _ => return Err(Error::Xla(format!("data type {code} is not supported"))),
    })
}
