//! The form in which some rows of an offer lie in a heap.
//!
//! A parcel is a header, the numbers of its rows in ascending order, and then those rows of each
//! array, in the form in which they travel.

use crate::Result;
use crate::core::tensor::cast;
use crate::cpu::kernels::workers::Tasks;
use crate::cpu::kernels::{Offer, Rows};
use crate::peers::{LINE, Segment, Window};

/// Rows go to another host this many bytes at a time, so that they are sent while in the cache.
pub const CHUNK_BYTES: usize = 1 << 20;

/// The number of rows, the bytes of a row of the first array, and [`Parcel::reply_offset`]. The
/// row's size is there for route, whose one row is a tally: a rank with more tokens has a longer
/// one, so the reader cannot take the size from its own.
type Header = [usize; 3];

/// Some rows of some arrays.
pub struct Parcel<'a> {
    /// The arrays.
    pub arrays: Offer<'a>,
    /// The rows that it holds of each.
    pub numbers: &'a [u32],
    /// Where in its own heap the sender wants a reply, if it wants one.
    pub reply_offset: usize,
}

/// The offset of each array in a parcel of `num_rows`, and then its size.
fn offsets(arrays: &[Rows<'_>], num_rows: usize) -> Vec<usize> {
    let mut offsets = vec![(size_of::<Header>() + 4 * num_rows).next_multiple_of(LINE)];
    for (idx, rows) in arrays.iter().enumerate() {
        offsets.push((offsets[idx] + num_rows * rows.sent_row_bytes()).next_multiple_of(LINE));
    }
    offsets
}

/// The bytes of a parcel of `num_rows`.
pub fn num_bytes(arrays: &[Rows<'_>], num_rows: usize) -> usize {
    offsets(arrays, num_rows)[arrays.len()]
}

impl<'a> Parcel<'a> {
    fn head(&self) -> Vec<u8> {
        let row_bytes = self.arrays.first().map_or(0, |rows| rows.row_bytes);
        let header: Header = [self.numbers.len(), row_bytes, self.reply_offset];
        [
            bytemuck::bytes_of(&header),
            bytemuck::cast_slice(self.numbers),
        ]
        .concat()
    }

    /// Adds the tasks that write the parcel at the start of `out`, which has room for it.
    pub fn write(&self, out: &'a mut [u8], tasks: &mut Tasks<'a>) {
        let (head, offsets) = (self.head(), offsets(&self.arrays, self.numbers.len()));
        out[..head.len()].copy_from_slice(&head);
        let mut rest = &mut out[offsets[0]..];
        for (rows, bounds) in self.arrays.iter().zip(offsets.windows(2)) {
            let room;
            (room, rest) = rest.split_at_mut(bounds[1] - bounds[0]);
            let len = self.numbers.len() * rows.sent_row_bytes();
            rows.send_all(self.numbers, &mut room[..len], tasks);
        }
    }

    /// Puts the parcel at `start` of the heap of a peer on another host.
    pub fn put(&self, window: &dyn Window, start: usize) -> Result<()> {
        let (mut chunk, mut num_sent) = (self.head(), 0);
        for (rows, offset) in self
            .arrays
            .iter()
            .zip(offsets(&self.arrays, self.numbers.len()))
        {
            chunk.resize(offset - num_sent, 0);
            for &row in self.numbers {
                if chunk.len() + rows.sent_row_bytes() > CHUNK_BYTES {
                    window.put(start + num_sent, &chunk)?;
                    num_sent += chunk.len();
                    chunk.clear();
                }
                let end = chunk.len();
                chunk.resize(end + rows.sent_row_bytes(), 0);
                rows.send(row as usize, &mut chunk[end..])?;
            }
        }
        window.put(start + num_sent, &chunk)
    }

    /// Reads the parcel at `start`. Its arrays have the row sizes and encodings of `like`.
    ///
    /// # Safety
    ///
    /// The parcel has been written in full, and its room is not freed while the result lives.
    pub unsafe fn open(segment: &'a Segment, start: usize, like: &[Rows<'_>]) -> Result<Self> {
        // SAFETY: the caller's promise, for ranges that lie within the parcel.
        let bytes = |at, len| unsafe { segment.bytes(start + at, len) };
        let [num_rows, row_bytes, reply_offset]: Header =
            bytemuck::pod_read_unaligned(bytes(0, size_of::<Header>())?);
        let numbers = cast(bytes(size_of::<Header>(), num_rows.saturating_mul(4))?)?;
        let mut like = like.to_vec();
        like.iter_mut()
            .take(1)
            .for_each(|rows| rows.row_bytes = row_bytes);
        let array = |(rows, at): (&Rows<'_>, usize)| {
            Ok(rows.sent(numbers, bytes(at, num_rows * rows.sent_row_bytes())?))
        };
        let arrays = like.iter().zip(offsets(&like, num_rows)).map(array);
        Ok(Self {
            arrays: arrays.collect::<Result<_>>()?,
            numbers,
            reply_offset,
        })
    }
}
