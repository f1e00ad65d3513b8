//! The arrays that a rank offers to its group, and how a peer reads a row of one.

use std::borrow::Cow;

use super::element::{Element, Isa};
use super::workers::Tasks;
use super::{cache, wire};
use crate::core::codec::{Codec, Wire};
use crate::core::tensor::{Float, Tensor, cast, cast_mut};
use crate::{Error, Result, with_element};

/// A copy of this size for another process has left the cache by the time that it is read.
const STREAMED_PARCEL_BYTES: usize = 4 << 20;

/// The arrays that the other ranks of a group read from one rank.
pub type Offer<'a> = Vec<Rows<'a>>;

/// How a row changes on its way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    /// It arrives as it is stored.
    Plain,
    /// It is stored whole, and is quantised and restored as it is read.
    Pending(Codec, Float),
    /// It is stored quantised, and is restored as it is read.
    Applied(Codec, Float),
}

/// An array of rows. Those that nobody is to read may be missing.
#[derive(Clone, Copy)]
pub struct Rows<'a> {
    /// The stored rows.
    pub bytes: &'a [u8],
    /// The bytes of a row as it arrives.
    pub row_bytes: usize,
    /// How a row changes on its way.
    pub encoding: Encoding,
    /// The number of each stored row, in ascending order. Without them, the rows are the first ones.
    pub numbers: Option<&'a [u32]>,
}

impl<'a> Rows<'a> {
    /// The rows of an operand. `codec` applies if they are floating point.
    pub fn of(tensor: Tensor<'a>, codec: Option<Codec>) -> Result<Self> {
        Ok(Self {
            bytes: tensor.bytes,
            row_bytes: tensor.shape.row_bytes()?,
            numbers: None,
            encoding: match (codec, tensor.shape.dtype.float()) {
                (Some(codec), Some(float)) => Encoding::Pending(codec, float),
                _ => Encoding::Plain,
            },
        })
    }

    /// The rows with these `numbers`, as [`Self::send`] stored them in `bytes`.
    pub fn sent<'b>(&self, numbers: &'b [u32], bytes: &'b [u8]) -> Rows<'b> {
        let encoding = match self.encoding {
            Encoding::Pending(codec, float) => Encoding::Applied(codec, float),
            other => other,
        };
        Rows {
            bytes,
            encoding,
            row_bytes: self.row_bytes,
            numbers: Some(numbers),
        }
    }

    /// The bytes of a row in the form in which it travels.
    pub fn sent_row_bytes(&self) -> usize {
        let (Encoding::Pending(codec, float) | Encoding::Applied(codec, float)) = self.encoding
        else {
            return self.row_bytes;
        };
        with_element!(float, E => match codec {
            Codec::Wire(wire) => wire.encoded_bytes(self.row_bytes / size_of::<E>()),
            Codec::Quant(quant) => quant.encoded_bytes::<E>(self.row_bytes / size_of::<E>()),
        })
    }

    /// Writes a row in the form in which it travels.
    pub fn send(&self, idx: usize, out: &mut [u8]) -> Result<()> {
        let row = self.stored(idx)?;
        match self.encoding {
            Encoding::Pending(codec, float) => with_element!(float, E => match codec {
                Codec::Wire(format) => wire::encode::<E>(Isa::detect(), format, cast(row)?, out),
                Codec::Quant(quant) => quant.encode::<E>(Isa::detect(), cast(row)?, out),
            }),
            _ => out.copy_from_slice(row),
        }
        Ok(())
    }

    /// Adds the tasks that [send](Self::send) the rows with these `numbers` to `out`, in turn.
    pub fn send_all(self, numbers: &'a [u32], out: &'a mut [u8], tasks: &mut Tasks<'a>) {
        let stride = self.sent_row_bytes();
        let is_large =
            out.len() >= STREAMED_PARCEL_BYTES && stride >= cache::MIN_STREAMED_ROW_BYTES;
        tasks.push_rows(out, stride, self.row_bytes, move |first, run| {
            for (&row, out) in numbers[first..].iter().zip(run.chunks_exact_mut(stride)) {
                match is_large && self.encoding == Encoding::Plain {
                    // SAFETY: a task writes each row once, and its thread ends with a fence.
                    true => unsafe { cache::stream(self.stored(row as usize)?, out) },
                    false => self.send(row as usize, out)?,
                }
            }
            Ok(())
        });
    }

    /// All its rows, none of which may be missing, in the form in which they travel.
    pub fn encoded(self) -> Result<Cow<'a, [u8]>> {
        if !matches!(self.encoding, Encoding::Pending(..)) || self.bytes.is_empty() {
            return Ok(self.bytes.into());
        }
        let numbers = Vec::from_iter(0..(self.bytes.len() / self.row_bytes) as u32);
        let mut out = vec![0; numbers.len() * self.sent_row_bytes()];
        let mut tasks = Tasks::default();
        self.send_all(&numbers, &mut out, &mut tasks);
        tasks.run()?;
        Ok(out.into())
    }

    /// A row as it arrives: in place if it can be, and otherwise in `landing`.
    pub(super) fn read<'b>(&'b self, idx: usize, landing: &'b mut Landing) -> Result<&'b [u8]> {
        if self.encoding == Encoding::Plain {
            return self.stored(idx);
        }
        let row = landing.row.take(self.row_bytes);
        self.read_into(idx, row, &mut landing.encoded)?;
        Ok(row)
    }

    /// The same, but a row that has only to be rounded is left as it is, and comes with its format.
    pub(super) fn read_unrounded<'b, E: Element>(
        &'b self,
        idx: usize,
        landing: &'b mut Landing,
    ) -> Result<(&'b [E], Option<Wire>)> {
        Ok(match self.encoding {
            Encoding::Pending(Codec::Wire(wire), _) => (cast(self.stored(idx)?)?, Some(wire)),
            _ => (cast(self.read(idx, landing)?)?, None),
        })
    }

    /// Writes a row as it arrives. `encoded` is room for its codes.
    pub(super) fn read_into(
        &self,
        idx: usize,
        out: &mut [u8],
        encoded: &mut Vec<u8>,
    ) -> Result<()> {
        let (isa, mut stored) = (Isa::detect(), self.stored(idx)?);
        let (Encoding::Pending(codec, float) | Encoding::Applied(codec, float)) = self.encoding
        else {
            out.copy_from_slice(stored);
            return Ok(());
        };
        let is_pending = matches!(self.encoding, Encoding::Pending(..));
        with_element!(float, E => match codec {
            Codec::Wire(format) if is_pending => wire::round::<E>(isa, format, cast(stored)?, cast_mut(out)?),
            Codec::Wire(format) => wire::decode::<E>(isa, format, stored, cast_mut(out)?),
            Codec::Quant(quant) => {
                if is_pending {
                    encoded.resize(self.sent_row_bytes(), 0);
                    self.send(idx, encoded)?;
                    stored = encoded;
                }
                quant.decode::<E>(isa, stored, cast_mut(out)?);
            }
        });
        Ok(())
    }

    /// A row as it is stored.
    pub fn stored(&self, idx: usize) -> Result<&'a [u8]> {
        let position = match self.numbers {
            Some(numbers) => numbers.binary_search(&(idx as u32)).ok(),
            None => Some(idx),
        };
        let stride = match self.encoding {
            Encoding::Applied(..) => self.sent_row_bytes(),
            _ => self.row_bytes,
        };
        let rest = position.and_then(|position| self.bytes.get(position.checked_mul(stride)?..));
        rest.and_then(|rest| rest.get(..stride))
            .ok_or_else(foreign_routing)
    }
}

/// Room to restore one quantised row in.
#[derive(Clone, Default)]
pub(super) struct Landing {
    row: cache::Room,
    pub encoded: Vec<u8>,
}

impl Landing {
    /// The row of `num_bytes` that was last restored here.
    pub fn row(&mut self, num_bytes: usize) -> &[u8] {
        self.row.take(num_bytes)
    }
}

/// The array at position `part` of the offer of `rank`.
pub(super) fn part_of<'a>(
    group: &'a [Offer<'a>],
    rank: usize,
    part: usize,
) -> Result<&'a Rows<'a>> {
    let rows = group.get(rank).and_then(|offer| offer.get(part));
    rows.ok_or_else(foreign_routing)
}

/// The error of a table that names a row that is not there.
pub fn foreign_routing() -> Error {
    Error::Invalid(
        "the routing points to a row that does not exist; \
         use a Routing unchanged, under the mesh and the spec that made it"
            .into(),
    )
}
