//! Where the symmetric arrays are.

use std::ops::Range;
use std::sync::Arc;

use crate::Result;
use crate::peers::{Heap, Window};

/// The memory of every PE, as one of them reaches it. Offsets mean the same on all.
pub trait Memory: Send + Sync {
    /// The offsets that arrays may take. They start as zeros.
    fn range(&self) -> Range<usize>;

    /// The memory of PE `pe`.
    fn window(&self, pe: usize) -> Result<&dyn Window>;

    /// The address of offset 0 of PE `pe`, if this PE has one for it.
    fn address(&self, pe: usize) -> Option<usize>;

    /// Makes sure that a range of this PE's memory can be written.
    fn reserve(&self, range: Range<usize>) -> Result<()>;

    /// Makes a range of this PE's memory read as zeros again.
    fn clear(&self, range: Range<usize>) -> Result<()>;
}

/// The first `size` bytes of a heap in host memory.
pub(super) struct HostMemory {
    pub heap: Arc<Heap>,
    pub size: usize,
}

impl Memory for HostMemory {
    fn range(&self) -> Range<usize> {
        0..self.size
    }

    fn window(&self, pe: usize) -> Result<&dyn Window> {
        self.heap.window(pe)
    }

    fn address(&self, pe: usize) -> Option<usize> {
        let base = self.window(pe).ok()?.mapped()?.address(0, 0).ok()?;
        Some(base.expose_provenance())
    }

    fn reserve(&self, range: Range<usize>) -> Result<()> {
        self.heap.own().reserve(range.start, range.len())
    }

    fn clear(&self, range: Range<usize>) -> Result<()> {
        self.heap.own().discard(range.start, range.len())
    }
}
