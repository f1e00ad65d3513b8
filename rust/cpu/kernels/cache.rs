//! Hints to the processor's caches, for rows that do not fit in them.

use bytemuck::{Pod, Zeroable};

/// The bytes of a cache line.
pub const LINE: usize = 64;
/// How far ahead of its reader a row is fetched. The hardware stops at the end of each page.
const PREFETCH_BYTES: usize = 512;
/// The same for a reader that scans a stretch of a row before it works on it.
pub const LONG_PREFETCH_BYTES: usize = 2048;
/// Narrower rows are not worth streaming, or sorting to be read once.
pub const MIN_STREAMED_ROW_BYTES: usize = 512;

/// Scratch memory that starts on a cache line, so that no vector in it straddles two.
#[derive(Clone, Default)]
pub struct Room(Vec<Line>);

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Line([u8; LINE]);

impl Room {
    /// Its first bytes, which keep what was last written to them. It grows as needed.
    pub fn take(&mut self, num_bytes: usize) -> &mut [u8] {
        let num_lines = num_bytes.div_ceil(LINE).max(self.0.len());
        self.0.resize(num_lines, Line::zeroed());
        &mut bytemuck::cast_slice_mut(&mut self.0)[..num_bytes]
    }
}

/// Starts to fetch what follows `tile` by a short way.
#[inline(always)]
pub fn prefetch_after<T>(tile: &[T]) {
    prefetch_from(tile, PREFETCH_BYTES);
}

/// Starts to fetch as many bytes as `tile` has, from `distance` bytes further on.
#[inline(always)]
pub fn prefetch_from<T>(tile: &[T], distance: usize) {
    let start = tile.as_ptr().wrapping_byte_add(distance);
    prefetch(start.cast(), size_of_val(tile));
}

/// Starts to fetch `num_bytes` from `start` on, which may be any address.
#[inline(always)]
pub fn prefetch(start: *const u8, num_bytes: usize) {
    for offset in (0..num_bytes).step_by(LINE) {
        let _ahead = start.wrapping_add(offset);
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch reads nothing and cannot fault, whatever the address.
        unsafe {
            use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
            _mm_prefetch::<_MM_HINT_T0>(_ahead.cast());
        }
    }
}

/// Copies past the caches, which saves reading the lines that are about to be overwritten.
///
/// # Safety
///
/// Nothing touches `to` again until this thread has called [`fence`].
pub unsafe fn stream(from: &[u8], to: &mut [u8]) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx") && from.len() == to.len() {
        // SAFETY: the processor has AVX, and the caller has promised the fence.
        return unsafe { stream_with_avx(from, to) };
    }
    to.copy_from_slice(from);
}

/// Completes this thread's calls of [`stream`].
pub fn fence() {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has the instruction.
    unsafe {
        std::arch::x86_64::_mm_sfence()
    };
}

/// # Safety
///
/// As for [`stream`].
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx")]
unsafe fn stream_with_avx(from: &[u8], to: &mut [u8]) {
    use std::arch::x86_64::{__m256i, _mm256_stream_si256};

    let head_len = (to.as_ptr().addr().wrapping_neg() % LINE).min(to.len());
    let ((to_head, to), (from_head, from)) = (to.split_at_mut(head_len), from.split_at(head_len));
    let (to_lines, to_tail) = to.as_chunks_mut::<LINE>();
    let (from_lines, from_tail) = from.as_chunks::<LINE>();
    to_head.copy_from_slice(from_head);
    to_tail.copy_from_slice(from_tail);
    for (to, &from) in to_lines.iter_mut().zip(from_lines) {
        let (to, [low, high]) = (to.as_mut_ptr().cast::<__m256i>(), bytemuck::cast(from));
        // SAFETY: the line is aligned and borrowed exclusively, and the caller of `stream` has
        // promised a fence before any other access to it.
        unsafe {
            _mm256_stream_si256(to, low);
            _mm256_stream_si256(to.add(1), high);
        }
    }
}
