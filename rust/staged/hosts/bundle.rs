//! What a device sends to its relay on another host: its rows for some of its tokens.
//!
//! A bundle is a header, the numbers of the tokens, and then their rows of each array, packed.

use crate::core::tensor::cast;
use crate::cpu::kernels::{Offer, Rows};
use crate::peers::{Segment, Window};
use crate::staged::parcel::LINE;
use crate::{Error, Result};

/// Rows are packed this many bytes at a time, so that they are still in the cache as they are sent.
pub const CHUNK_BYTES: usize = 1 << 20;

/// The number of tokens, and where the sender wants its reply.
type Header = [u64; 2];

/// The offset of each array in a bundle of `num_tokens`, and then its size.
fn offsets(arrays: &[Rows<'_>], num_tokens: usize) -> Vec<usize> {
    let mut offsets = vec![(size_of::<Header>() + 4 * num_tokens).next_multiple_of(LINE)];
    for (idx, rows) in arrays.iter().enumerate() {
        let end = offsets[idx] + num_tokens * rows.sent(&[]).stride();
        offsets.push(end.next_multiple_of(LINE));
    }
    offsets
}

/// The bytes of a bundle of `num_tokens`.
pub fn num_bytes(arrays: &[Rows<'_>], num_tokens: usize) -> usize {
    offsets(arrays, num_tokens)[arrays.len()]
}

/// A bundle to send.
pub struct Outgoing<'a> {
    /// Arrays that have a row for each of the sender's tokens.
    pub arrays: &'a [Rows<'a>],
    pub tokens: &'a [u32],
    /// Where in its own heap the sender wants a reply, if the verb has one.
    pub reply_offset: usize,
}

impl Outgoing<'_> {
    /// Writes the bundle at `start` of a peer's heap.
    pub fn put(&self, window: &dyn Window, start: usize) -> Result<()> {
        let offsets = offsets(self.arrays, self.tokens.len());
        let header: Header = [self.tokens.len() as u64, self.reply_offset as u64];
        let mut chunk = Vec::with_capacity(CHUNK_BYTES.min(offsets[self.arrays.len()]));
        chunk.extend_from_slice(bytemuck::bytes_of(&header));
        chunk.extend_from_slice(bytemuck::cast_slice(self.tokens));
        let mut num_sent = 0;
        for (rows, offset) in self.arrays.iter().zip(offsets) {
            let stride = rows.sent(&[]).stride();
            chunk.resize(offset - num_sent, 0);
            for &token in self.tokens {
                if chunk.len() + stride > CHUNK_BYTES {
                    window.put(start + num_sent, &chunk)?;
                    num_sent += chunk.len();
                    chunk.clear();
                }
                chunk.extend_from_slice(rows.stored(token as usize)?);
            }
        }
        window.put(start + num_sent, &chunk)
    }
}

/// A bundle that has arrived.
pub struct Bundle<'a> {
    /// Their rows are those of `tokens`.
    pub arrays: Offer<'a>,
    pub tokens: &'a [u32],
    pub reply_offset: usize,
}

impl<'a> Bundle<'a> {
    /// Reads a bundle of at most `max_tokens`, whose arrays are like those of `own`.
    ///
    /// # Safety
    ///
    /// It has arrived at `start`, and its room is not freed while the result lives.
    pub unsafe fn open(
        segment: &'a Segment,
        start: usize,
        own: &[Rows<'_>],
        max_tokens: usize,
    ) -> Result<Self> {
        // SAFETY: the caller's promise, for ranges that lie within the bundle's room.
        let bytes = |at, len| unsafe { segment.bytes(start + at, len) };
        let header = bytemuck::pod_read_unaligned::<Header>(bytes(0, size_of::<Header>())?);
        let [num_tokens, reply_offset] = header.map(|word| word as usize);
        if num_tokens > max_tokens {
            return Err(Error::Internal("a bundle is damaged".into()));
        }
        let array = |(rows, at): (&Rows<'_>, usize)| {
            Ok(rows.sent(bytes(at, num_tokens * rows.sent(&[]).stride())?))
        };
        let arrays = own.iter().zip(offsets(own, num_tokens)).map(array);
        Ok(Self {
            arrays: arrays.collect::<Result<_>>()?,
            tokens: cast(bytes(size_of::<Header>(), 4 * num_tokens)?)?,
            reply_offset,
        })
    }
}
