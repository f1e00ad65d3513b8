//! Advice to Linux about the pages of large results.
//!
//! XLA maps fresh memory for each large result on every launch, so page faults cost more than
//! the copy unless the pages are huge, and padding is cheapest when it is never touched.

use std::io::{Error, ErrorKind::WouldBlock};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// The size of a huge page on x86-64, and a multiple of every base page size.
const HUGE_PAGE_BYTES: usize = 2 << 20;
/// Below this, a system call costs more than it can save.
const MIN_ADVISED_BYTES: usize = 128 << 10;

static PAGE_BYTES: LazyLock<usize> = LazyLock::new(|| {
    // SAFETY: the call takes no pointer.
    let size = unsafe { libc::sysconf(libc::_SC_PAGESIZE) };
    size.try_into().unwrap_or(HUGE_PAGE_BYTES)
});

/// Asks for huge pages under a buffer that is about to be written. It is only a hint.
pub fn prefer_huge(buffer: &mut [u8]) {
    advise(whole_pages(buffer, HUGE_PAGE_BYTES).1, libc::MADV_HUGEPAGE);
}

/// Moves shared memory that has just been written into huge pages, which most systems do not give
/// it by themselves. Pages that are huge already cost little. After a refusal it tries no more.
pub fn make_huge(buffer: &mut [u8]) {
    static IS_REFUSED: AtomicBool = AtomicBool::new(false);
    let pages = whole_pages(buffer, HUGE_PAGE_BYTES).1;
    if !pages.is_empty() && !IS_REFUSED.load(Relaxed) && !advise(pages, libc::MADV_COLLAPSE) {
        IS_REFUSED.store(Error::last_os_error().kind() != WouldBlock, Relaxed);
    }
}

/// Faults in a run that is about to be written, with one call in place of a trap for each page.
/// It is only a hint.
pub fn prepare(run: &mut [u8]) {
    let pages = whole_pages(run, *PAGE_BYTES).1;
    // Within a launch XLA reuses its buffers. Their pages are there already, and the call would
    // still walk every one of them.
    if pages.len() >= MIN_ADVISED_BYTES && !is_resident(&pages[pages.len() - *PAGE_BYTES..]) {
        advise(pages, libc::MADV_POPULATE_WRITE);
    }
}

fn is_resident(page: &[u8]) -> bool {
    let mut state = 0;
    // SAFETY: the call writes one byte for the one page, and does not touch the page.
    unsafe { libc::mincore(page.as_ptr().cast_mut().cast(), 1, &mut state) == 0 && state & 1 == 1 }
}

/// Fills a buffer with zeros. Whole pages are handed back to Linux in place of being written. The
/// rest of the huge page that the buffer starts in is written, because splitting that page would
/// cost more.
pub fn zero(buffer: &mut [u8]) {
    let head_len = whole_pages(buffer, HUGE_PAGE_BYTES).0.len();
    let (head, rest) = buffer.split_at_mut(head_len);
    let (_, pages, tail) = whole_pages(rest, *PAGE_BYTES);
    // Discarded pages read as zeros only in private anonymous memory, which is also the only
    // kind that MADV_FREE accepts.
    if !(advise(pages, libc::MADV_FREE) && advise(pages, libc::MADV_DONTNEED)) {
        pages.fill(0);
    }
    head.fill(0);
    tail.fill(0);
}

/// Splits a buffer around the pages that lie wholly inside it.
fn whole_pages(buffer: &mut [u8], page_bytes: usize) -> (&mut [u8], &mut [u8], &mut [u8]) {
    let head_len = buffer.as_ptr().addr().wrapping_neg() % page_bytes;
    let (head, rest) = buffer.split_at_mut(head_len.min(buffer.len()));
    let (pages, tail) = rest.split_at_mut(rest.len() - rest.len() % page_bytes);
    (head, pages, tail)
}

fn advise(pages: &mut [u8], advice: libc::c_int) -> bool {
    // SAFETY: the pages are borrowed exclusively, and no advice used here does more than change
    // their contents.
    pages.len() >= MIN_ADVISED_BYTES
        && unsafe { libc::madvise(pages.as_mut_ptr().cast(), pages.len(), advice) } == 0
}
