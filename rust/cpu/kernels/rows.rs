//! The arrays that a rank offers to its group, and how a peer reads a row of one.

use super::arithmetic;
use super::element::Isa;
use crate::core::codec::Wire;
use crate::core::tensor::{Float, Tensor, cast, cast_mut};
use crate::{Error, Result, with_element};

/// The arrays that the other ranks of a group read from one rank.
pub type Offer<'a> = Vec<Rows<'a>>;

/// How a row changes on its way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    /// It arrives as it is stored.
    Plain,
    /// It is stored whole, and is quantised and restored as it is read.
    Pending(Wire, Float),
    /// It is stored quantised, and is restored as it is read.
    Applied(Wire, Float),
}

/// An array of rows. The last rows may be missing if nobody is to read them.
#[derive(Clone, Copy)]
pub struct Rows<'a> {
    /// The stored rows.
    pub bytes: &'a [u8],
    /// The bytes of a row as it arrives.
    pub row_bytes: usize,
    /// How a row changes on its way.
    pub encoding: Encoding,
}

impl<'a> Rows<'a> {
    /// The rows of an operand. `wire` applies if they are floating point.
    pub fn of(tensor: Tensor<'a>, wire: Option<Wire>) -> Result<Self> {
        Ok(Self {
            bytes: tensor.bytes,
            row_bytes: tensor.shape.row_bytes()?,
            encoding: match (wire, tensor.shape.dtype.float()) {
                (Some(wire), Some(float)) => Encoding::Pending(wire, float),
                _ => Encoding::Plain,
            },
        })
    }

    /// The same rows, as [`Self::send`] stored them in `bytes`.
    pub fn sent<'b>(&self, bytes: &'b [u8]) -> Rows<'b> {
        let encoding = match self.encoding {
            Encoding::Pending(wire, float) => Encoding::Applied(wire, float),
            other => other,
        };
        Rows {
            bytes,
            encoding,
            row_bytes: self.row_bytes,
        }
    }

    /// The bytes of a stored row.
    pub fn stride(&self) -> usize {
        match self.encoding {
            Encoding::Applied(wire, float) => {
                wire.encoded_bytes(with_element!(float, E => self.row_bytes / size_of::<E>()))
            }
            _ => self.row_bytes,
        }
    }

    /// The bytes of all rows in the form in which they travel.
    pub fn sent_bytes(&self) -> usize {
        let num_rows = self.bytes.len().checked_div(self.stride()).unwrap_or(0);
        num_rows * self.sent(&[]).stride()
    }

    /// Writes a row in the form in which it travels.
    pub fn send(&self, idx: usize, out: &mut [u8]) -> Result<()> {
        let row = self.stored(idx)?;
        match self.encoding {
            Encoding::Pending(wire, float) => {
                with_element!(float, E => arithmetic::encode::<E>(Isa::detect(), wire, cast(row)?, out));
            }
            _ => out.copy_from_slice(row),
        }
        Ok(())
    }

    /// Writes a row as it arrives.
    pub fn read_into(&self, idx: usize, out: &mut [u8], scratch: &mut Vec<u8>) -> Result<()> {
        match self.encoding {
            Encoding::Plain => out.copy_from_slice(self.stored(idx)?),
            Encoding::Pending(..) => {
                scratch.resize(self.sent(&[]).stride(), 0);
                self.send(idx, scratch)?;
                self.sent(scratch).read_into(0, out, &mut Vec::new())?;
            }
            Encoding::Applied(wire, float) => with_element!(float, E => {
                arithmetic::decode::<E>(Isa::detect(), wire, self.stored(idx)?, cast_mut(out)?);
            }),
        }
        Ok(())
    }

    /// A row as it arrives: in place if it can be, and otherwise in `landing`.
    pub(super) fn read<'b>(&'b self, idx: usize, landing: &'b mut Landing) -> Result<&'b [u8]> {
        if self.encoding == Encoding::Plain {
            return self.stored(idx);
        }
        landing.row.resize(self.row_bytes.div_ceil(8), 0);
        let row = &mut bytemuck::cast_slice_mut(&mut landing.row)[..self.row_bytes];
        self.read_into(idx, row, &mut landing.encoded)?;
        Ok(row)
    }

    /// A row as it is stored.
    pub fn stored(&self, idx: usize) -> Result<&'a [u8]> {
        let stride = self.stride();
        let rest = idx.checked_mul(stride).and_then(|at| self.bytes.get(at..));
        rest.and_then(|rest| rest.get(..stride))
            .ok_or_else(foreign_routing)
    }
}

/// Room to restore one quantised row in.
#[derive(Clone, Default)]
pub(super) struct Landing {
    row: Vec<u64>,
    encoded: Vec<u8>,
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
