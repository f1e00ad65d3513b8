//! One peer's block of shared memory.
//!
//! It is a `memfd`, so it has no name, takes no room in /dev/shm, gets its pages as they are
//! touched, and is gone with the last process that maps it. Peers open it through
//! `/proc/PID/fd`, which the kernel allows only to the same user.

use std::arch::asm;
use std::fs::{File, OpenOptions, Permissions};
use std::hash::{BuildHasher, RandomState};
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::sync::LazyLock;
use std::sync::atomic::{self, AtomicU64, Ordering::SeqCst};
use std::{fs, io, ptr, slice};

use bytemuck::{Pod, Zeroable};

use super::doorbell::Doorbell;
use super::{Atomic, Health, HostId, Process, Window};
use crate::{Error, Result, ensure};

/// Offset 0 has an address that is a multiple of this, in every process.
pub const BASE_ALIGNMENT: usize = 2 << 20;
/// The room for the [`Header`], which lies just before offset 0. It keeps huge pages aligned.
const HEADER_BYTES: usize = BASE_ALIGNMENT;

#[repr(C)]
struct Header {
    nonce: AtomicU64,
    has_left: AtomicU64,
    doorbell: Doorbell,
}

/// All that a peer needs to find a segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Card {
    /// Where it is.
    pub host: HostId,
    /// Its bytes.
    pub size: u64,
    /// A random number that is also stored in the segment, to prove that the right one was opened.
    pub nonce: u64,
    pid: u32,
    fd: i32,
}

impl Card {
    /// Fails unless a range lies within the segment.
    pub fn check_range(&self, offset: usize, len: usize) -> Result<()> {
        let size = self.size as usize;
        ensure!(
            offset.checked_add(len).is_some_and(|end| end <= size),
            "{len} bytes at offset {offset} are outside the heap of {size} bytes"
        );
        Ok(())
    }

    /// Fails unless the segment has an aligned word at `offset`.
    pub fn check_word(&self, offset: usize) -> Result<()> {
        self.check_range(offset, 8)?;
        ensure!(
            offset.is_multiple_of(8),
            "an atomic word must be aligned to 8 bytes, but its offset is {offset}"
        );
        Ok(())
    }
}

/// A mapping of a block of shared memory, which starts as zeros.
pub struct Segment {
    card: Card,
    owner: Process,
    is_owned: bool,
    file: File,
    mapping: Mapping,
}

impl Segment {
    /// Makes a segment of `size` bytes, which this process owns.
    pub fn create(size: usize) -> Result<Self> {
        let (host, pid) = (HostId::own()?, std::process::id());
        let create = || {
            let file = sealed_file(size.saturating_add(HEADER_BYTES))?;
            let (size, fd) = (size as u64, file.as_raw_fd());
            let nonce = RandomState::new().hash_one(pid);
            file.write_all_at(&nonce.to_ne_bytes(), 0)?;
            Ok(Self {
                card: Card {
                    host,
                    size,
                    nonce,
                    pid,
                    fd,
                },
                owner: Process::watch(pid)?,
                mapping: Mapping::new(&file, size as usize)?,
                is_owned: true,
                file,
            })
        };
        create().map_err(|error: io::Error| Error::System {
            call: "making the shared heap",
            cause: format!("{error}; its size is {size} bytes, which MOEWAY_HEAP_SIZE sets"),
        })
    }

    /// Maps the segment of another peer of this host. `None` means that the owner has gone.
    pub fn open(card: Card) -> Result<Option<Self>> {
        let open = || {
            let owner = Process::watch(card.pid)?;
            let path = format!("/proc/{}/fd/{}", card.pid, card.fd);
            // The descriptor may have been reused for anything, even a pipe that would block.
            let (target, mut nonce) = (fs::read_link(&path)?, [0; 8]);
            if !target.to_string_lossy().starts_with("/memfd:moeway") {
                return Ok(None);
            }
            let file = OpenOptions::new().read(true).write(true).open(path)?;
            file.read_exact_at(&mut nonce, 0)?;
            let size = file.metadata()?.len().saturating_sub(HEADER_BYTES as u64);
            if (u64::from_ne_bytes(nonce), size) != (card.nonce, card.size) {
                return Ok(None);
            }
            Ok(Some(Self {
                card,
                owner,
                mapping: Mapping::new(&file, size as usize)?,
                is_owned: false,
                file,
            }))
        };
        open().or_else(|error: io::Error| match Process::watch(card.pid) {
            Ok(owner)
                if owner.health() != Health::Dead && error.kind() != io::ErrorKind::NotFound =>
            {
                Err(Error::system("mapping a peer's heap", error))
            }
            _ => Ok(None),
        })
    }

    /// What peers need to find it.
    pub fn card(&self) -> Card {
        self.card
    }

    /// Its bytes.
    pub fn size(&self) -> usize {
        self.card.size as usize
    }

    /// The process that made it.
    pub fn owner(&self) -> &Process {
        &self.owner
    }

    /// What its owner sleeps on.
    pub fn doorbell(&self) -> &Doorbell {
        &self.header().doorbell
    }

    /// The address of a range, which stays valid as long as `self`.
    pub fn address(&self, offset: usize, len: usize) -> Result<*mut u8> {
        self.card.check_range(offset, len)?;
        Ok(self.mapping.base.wrapping_add(offset))
    }

    /// The word at `offset`. After changing it, ring the [`Self::doorbell`].
    pub fn word(&self, offset: usize) -> Result<&AtomicU64> {
        self.card.check_word(offset)?;
        let address = self.mapping.base.wrapping_add(offset);
        // SAFETY: it is mapped as long as `self`, and aligned since the base is.
        Ok(unsafe { AtomicU64::from_ptr(address.cast()) })
    }

    /// A range, to read in place.
    ///
    /// # Safety
    ///
    /// No peer writes the range while the slice lives.
    pub unsafe fn bytes(&self, offset: usize, len: usize) -> Result<&[u8]> {
        // SAFETY: the range is mapped as long as `self`; the rest is the caller's promise.
        Ok(unsafe { slice::from_raw_parts(self.address(offset, len)?, len) })
    }

    /// A range, to write in place.
    ///
    /// # Safety
    ///
    /// No other thread or peer touches the range while the slice lives.
    #[allow(clippy::mut_from_ref)]
    pub unsafe fn bytes_mut(&self, offset: usize, len: usize) -> Result<&mut [u8]> {
        // SAFETY: the range is mapped as long as `self`; the rest is the caller's promise.
        Ok(unsafe { slice::from_raw_parts_mut(self.address(offset, len)?, len) })
    }

    /// Commits the pages of a range if touching them could otherwise raise SIGBUS. That can happen
    /// only when the kernel is set never to overcommit, so elsewhere this does nothing.
    pub fn reserve(&self, offset: usize, len: usize) -> Result<()> {
        static NEVER_OVERCOMMITS: LazyLock<bool> = LazyLock::new(|| {
            fs::read("/proc/sys/vm/overcommit_memory").is_ok_and(|mode| mode.starts_with(b"2"))
        });
        match *NEVER_OVERCOMMITS {
            true => self.fallocate("reserving memory for the heap", 0, offset, len),
            false => Ok(()),
        }
    }

    /// Gives the pages of a range back to the system. It then reads as zeros.
    pub fn discard(&self, offset: usize, len: usize) -> Result<()> {
        let mode = libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE;
        self.fallocate("returning memory of the heap", mode, offset, len)
    }

    fn fallocate(&self, call: &'static str, mode: i32, offset: usize, len: usize) -> Result<()> {
        self.address(offset, len)?;
        let (fd, start) = (self.file.as_raw_fd(), (HEADER_BYTES + offset) as _);
        // SAFETY: the descriptor is open, and the call only changes what the range holds.
        if len > 0 && unsafe { libc::fallocate(fd, mode, start, len as _) } != 0 {
            return Err(Error::system(call, io::Error::last_os_error()));
        }
        Ok(())
    }

    fn header(&self) -> &Header {
        // SAFETY: the mapping starts with it, it is all atomics, and any bytes are valid for it.
        unsafe { &*self.mapping.base.sub(HEADER_BYTES).cast() }
    }
}

impl Window for Segment {
    fn put(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        let to = self.address(offset, bytes.len())?;
        // SAFETY: both ranges are live. Views of this one exist only where their holder has
        // promised that nobody writes it.
        unsafe { copy_shared(bytes.as_ptr(), to, bytes.len()) };
        self.doorbell().ring();
        Ok(())
    }

    fn get(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        let from = self.address(offset, out.len())?;
        // SAFETY: both ranges are live. Any bytes are valid as bytes.
        unsafe { copy_shared(from, out.as_mut_ptr(), out.len()) };
        Ok(())
    }

    fn atomic(&self, offset: usize, operation: Atomic) -> Result<u64> {
        let old = operation.apply(self.word(offset)?);
        if operation != Atomic::Fetch {
            self.doorbell().ring();
        }
        Ok(old)
    }

    fn quiet(&self) -> Result<()> {
        atomic::fence(SeqCst);
        Ok(())
    }

    fn health(&self) -> Health {
        match self.header().has_left.load(SeqCst) {
            0 => self.owner.health(),
            _ => Health::Left,
        }
    }

    fn mapped(&self) -> Option<&Segment> {
        Some(self)
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        // A forked child has a copy of this value, but does not own the segment.
        if self.is_owned && self.card.pid == std::process::id() {
            self.header().has_left.store(1, SeqCst);
        }
    }
}

/// Copies between ranges that may overlap, and that other threads may be copying to or from.
///
/// To Rust, a plain copy that races with another is undefined. Inside `asm!` it is what the machine
/// does, where each byte is read and written atomically, so a race only mixes the two inputs.
///
/// # Safety
///
/// `from` can be read and `to` written for `len` bytes, and no reference covers those of `to`
/// unless it is the caller's own.
unsafe fn copy_shared(from: *const u8, to: *mut u8, len: usize) {
    let copy = libc::memmove as unsafe extern "C" fn(_, _, _) -> _;
    // SAFETY: the caller's promise. The block makes one call by the platform's convention.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("call {}", in(reg) copy, in("rdi") to, in("rsi") from, in("rdx") len, clobber_abi("C"));
        #[cfg(target_arch = "aarch64")]
        asm!("blr {}", in(reg) copy, in("x0") to, in("x1") from, in("x2") len, clobber_abi("C"));
        // Elsewhere the compiler is at least kept from seeing that it is a copy.
        #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
        std::hint::black_box(copy)(to.cast(), from.cast(), len);
    }
}

/// A file in memory that only this user can open, and that nobody can shrink under a mapping.
fn sealed_file(len: usize) -> io::Result<File> {
    let flags = libc::MFD_CLOEXEC | libc::MFD_ALLOW_SEALING;
    // SAFETY: the name is a C string.
    let fd = check(unsafe { libc::memfd_create(c"moeway".as_ptr(), flags) })?;
    // SAFETY: the descriptor is new, so nothing else owns it.
    let file = unsafe { File::from_raw_fd(fd) };
    file.set_permissions(Permissions::from_mode(0o600))?;
    file.set_len(len as u64)?;
    // SAFETY: the descriptor is open, and this command takes an integer.
    check(unsafe { libc::fcntl(fd, libc::F_ADD_SEALS, libc::F_SEAL_SHRINK) })?;
    Ok(file)
}

fn check(status: libc::c_int) -> io::Result<libc::c_int> {
    match status {
        0.. => Ok(status),
        _ => Err(io::Error::last_os_error()),
    }
}

/// A range of addresses, with a segment's file mapped inside it so that `base` is aligned.
struct Mapping {
    range: *mut [u8],
    base: *mut u8,
}

// SAFETY: the memory belongs to no thread, and `Segment` says how it may be used.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    fn new(file: &File, size: usize) -> io::Result<Self> {
        let mapped = |address| match address {
            libc::MAP_FAILED => Err(io::Error::last_os_error()),
            _ => Ok(address.cast::<u8>()),
        };
        let len = HEADER_BYTES + size;
        let room = len + BASE_ALIGNMENT;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        // SAFETY: it maps new addresses, which nothing can touch.
        let start = mapped(unsafe { libc::mmap(ptr::null_mut(), room, 0, flags, -1, 0) })?;
        let mapping = Self {
            range: ptr::slice_from_raw_parts_mut(start, room),
            base: start.map_addr(|start| (start + HEADER_BYTES).next_multiple_of(BASE_ALIGNMENT)),
        };
        let header = mapping.base.wrapping_sub(HEADER_BYTES).cast();
        let access = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_SHARED | libc::MAP_FIXED | libc::MAP_NORESERVE;
        // SAFETY: it replaces a part of the range that was just reserved.
        unsafe {
            mapped(libc::mmap(header, len, access, flags, file.as_raw_fd(), 0))?;
            // Both are hints. A core dump would touch every page.
            libc::madvise(header, len, libc::MADV_DONTDUMP);
            libc::madvise(header, len, libc::MADV_HUGEPAGE);
        }
        Ok(mapping)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is ours, and every view of it borrowed the segment.
        unsafe { libc::munmap(self.range.cast(), self.range.len()) };
    }
}
