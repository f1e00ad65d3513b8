//! A processing element: its team, its memory, and the arrays that it has allocated.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use bytemuck::{Pod, Zeroable};
use parking_lot::{Mutex, RwLock};

use super::Memory;
use super::memory::HostMemory;
use crate::core::config::{MAX_DEVICES, Place};
use crate::peers::{Allocator, BASE_ALIGNMENT, Directory, LINE, Record, Team, meeting};
use crate::{Error, Result, ensure};

/// The PEs of this process between their init and their finalize, by id.
static LIVE: RwLock<BTreeMap<u32, Arc<Pe>>> = RwLock::new(BTreeMap::new());

/// Names one array of one PE. A compiled program takes it as eight uint32.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Handle {
    /// The [`Pe::id`] of its owner.
    pub owner: u32,
    /// Tells it from earlier arrays at the same offset.
    pub serial: u32,
    /// Where it starts in every PE's memory.
    pub offset: u64,
    /// Its size.
    pub num_bytes: u64,
    /// The size of an element.
    pub item_bytes: u32,
    /// 1 if its elements are signed integers, and otherwise 0.
    pub is_signed: u32,
}

impl Handle {
    /// The offsets that it takes.
    pub fn range(&self) -> Range<usize> {
        self.offset as usize..(self.offset + self.num_bytes) as usize
    }
}

/// The record of allocations. All PEs make the same calls, so it is the same on all.
struct Books {
    allocator: Allocator,
    num_allocations: u32,
}

impl Books {
    fn new(range: Range<usize>) -> Result<Self> {
        let mut allocator = Allocator::new(range.end);
        // The offsets below the range are not for arrays, so one block takes them for good.
        if range.start > 0 {
            allocator.allocate(range.start, 1)?;
        }
        Ok(Self {
            allocator,
            num_allocations: 0,
        })
    }
}

/// One of the processes or threads that share symmetric memory.
pub struct Pe {
    id: u32,
    team: Arc<Team>,
    memory: RwLock<Arc<dyn Memory>>,
    /// The lock is held for the whole of each collective call that changes the books.
    books: Mutex<Books>,
    /// The allocated arrays, by offset.
    arrays: RwLock<BTreeMap<u64, Handle>>,
}

impl Pe {
    /// Connects to the other PEs of a team that [`join`] has made for `size` bytes of arrays.
    pub fn init(team: Arc<Team>, size: usize) -> Result<Arc<Self>> {
        static NEXT_ID: AtomicU32 = AtomicU32::new(1);
        let heap = team.heap().clone();
        heap.connect(0..heap.num_peers())?;
        team.agree("init")?;
        let memory = HostMemory { heap, size };
        let pe = Arc::new(Self {
            id: NEXT_ID.fetch_add(1, Relaxed),
            team,
            books: Mutex::new(Books::new(memory.range())?),
            memory: RwLock::new(Arc::new(memory)),
            arrays: RwLock::default(),
        });
        LIVE.write().insert(pe.id, pe.clone());
        Ok(pe)
    }

    /// The PEs of this process, oldest first.
    pub fn live() -> Vec<Arc<Self>> {
        LIVE.read().values().cloned().collect()
    }

    /// The PE that allocated an array.
    pub fn owner_of(handle: &Handle) -> Result<Arc<Self>> {
        LIVE.read().get(&handle.owner).cloned().ok_or_else(|| {
            Error::Invalid("the array's PE has been finalized, or is in another process".into())
        })
    }

    /// Makes `memory`, such as a GPU's, the home of the arrays. All PEs must call it, and before
    /// they allocate any array.
    pub fn attach(&self, memory: Arc<dyn Memory>) -> Result<()> {
        let mut books = self.books.lock();
        ensure!(books.num_allocations == 0, "the PE has arrays already");
        let range = memory.range();
        self.team
            .agree(&format!("init with the offsets {range:?}"))?;
        *books = Books::new(range)?;
        *self.memory.write() = memory;
        Ok(())
    }

    /// Waits for all PEs, after which this one can no longer be used. Its memory is unmapped when
    /// the last reference to it is dropped.
    pub fn finalize(&self) -> Result<()> {
        let outcome = self
            .team
            .leave(|| self.quiet().and_then(|()| self.team.agree("finalize")));
        LIVE.write().remove(&self.id);
        self.arrays.write().clear();
        outcome
    }

    /// A number that no other PE of this process has had.
    pub fn id(&self) -> u32 {
        self.id
    }

    /// Its number among the PEs.
    pub fn my_pe(&self) -> usize {
        self.team.heap().own_idx()
    }

    /// The number of PEs.
    pub fn n_pes(&self) -> usize {
        self.team.heap().num_peers()
    }

    /// Its connection to the others.
    pub fn team(&self) -> &Arc<Team> {
        &self.team
    }

    /// Where the arrays are.
    pub fn memory(&self) -> Arc<dyn Memory> {
        self.memory.read().clone()
    }

    /// Names this PE and `operation` in an error.
    pub fn explain(&self, operation: &'static str, error: Error) -> Error {
        match error {
            // A full heap is not the fault of one PE, so its message names none.
            Error::Exhausted { .. } => error.during(operation),
            _ => error.on(Place::rank(self.my_pe())).during(operation),
        }
    }

    /// Allocates a zeroed array on every PE. `like` gives its size and its elements, and `label`
    /// says what it is, which all PEs must agree on.
    pub fn malloc(&self, like: Handle, alignment: usize, label: &str) -> Result<Handle> {
        let (mut books, num_bytes) = (self.books.lock(), like.num_bytes as usize);
        let call = format!("malloc of {num_bytes} bytes ({label}, aligned to {alignment})");
        let mut allocator = books.allocator.clone();
        // Placing the array fails on all PEs or on none, if they agree on the call. Reserving its
        // pages may fail on one alone, so that outcome goes into the meeting.
        let placed = match alignment {
            ..=BASE_ALIGNMENT => allocator.allocate(num_bytes, alignment),
            _ => Err(Error::Invalid(format!(
                "the alignment must be at most {BASE_ALIGNMENT}, not {alignment}"
            ))),
        };
        let reserve = |&offset| self.memory().reserve(offset..offset + num_bytes);
        let reserved = placed.as_ref().map_or(Ok(()), reserve);
        self.team.agree_or_fail(reserved.map(|()| &*call))?;

        let handle = Handle {
            owner: self.id,
            serial: books.num_allocations,
            offset: placed? as u64,
            ..like
        };
        books.allocator = allocator;
        books.num_allocations = books.num_allocations.wrapping_add(1);
        self.arrays.write().insert(handle.offset, handle);
        Ok(handle)
    }

    /// Frees an array on every PE, once all have finished with it.
    pub fn free(&self, handle: &Handle) -> Result<()> {
        let mut books = self.books.lock();
        self.check(handle)?;
        self.team.or_give_up(self.quiet())?;
        let (serial, num_bytes) = (handle.serial, handle.num_bytes);
        let call = format!("free of allocation {serial}, of {num_bytes} bytes");
        self.team.agree(&call)?;
        self.arrays.write().remove(&handle.offset);
        books.allocator.free(handle.offset as usize)?;
        // No PE can write to this range again until all have met in the next malloc, so clearing it
        // needs no further barrier.
        self.team.or_give_up(self.memory().clear(handle.range()))
    }

    /// Fails unless `handle` names an array that this PE has now.
    pub fn check(&self, handle: &Handle) -> Result<()> {
        ensure!(handle.owner == self.id, "the array belongs to another PE");
        ensure!(
            self.arrays.read().get(&handle.offset) == Some(handle),
            "the array has been freed"
        );
        Ok(())
    }

    /// The arrays that it has now.
    pub fn arrays(&self) -> Vec<Handle> {
        self.arrays.read().values().copied().collect()
    }

    /// The array that holds `offset`.
    pub fn array_at(&self, offset: u64) -> Option<Handle> {
        let arrays = self.arrays.read();
        let (_, handle) = arrays.range(..=offset).next_back()?;
        (offset < handle.offset + handle.num_bytes.max(1)).then_some(*handle)
    }

    /// Fails unless there is a PE with the number `pe`.
    pub fn peer(&self, pe: i64) -> Result<usize> {
        let n_pes = self.n_pes();
        let found = usize::try_from(pe).ok().filter(|&pe| pe < n_pes);
        found.ok_or_else(|| Error::Invalid(format!("there is no PE {pe} among {n_pes}")))
    }

    /// Returns once all that this PE has written has arrived.
    pub fn quiet(&self) -> Result<()> {
        let memory = self.memory();
        (0..self.n_pes()).try_for_each(|pe| memory.window(pe)?.quiet())
    }

    /// Returns once all PEs have come here, and all that they wrote has arrived.
    pub fn barrier_all(&self) -> Result<()> {
        self.team.or_give_up(self.quiet())?;
        self.team.agree("barrier_all")
    }
}

/// Makes a heap with `size` bytes for the arrays of PE `own`, and as many for the rows of
/// `moeway.mori`. It waits for all `num_pes`, and fails unless they passed the same `num_pes`,
/// `size` and `device`.
pub fn join(
    own: usize,
    num_pes: usize,
    (size, device): (usize, &str),
    directory: Arc<dyn Directory>,
) -> Result<Arc<Team>> {
    ensure!(
        (1..=MAX_DEVICES).contains(&num_pes),
        "n_pes must be from 1 to {MAX_DEVICES}, not {num_pes}"
    );
    ensure!(own < num_pes, "there is no PE {own} among {num_pes}");
    // A heap is of no use unless it has room for one array.
    Allocator::new(size).allocate(LINE, LINE)?;
    let key = |pe| format!("terms/{pe}");
    ensure!(
        directory.lookup(&key(own))?.is_none(),
        "another process or thread has joined as PE {own} already"
    );
    let terms = format!("calls init with n_pes={num_pes} on {device} and a heap of {size} bytes");
    directory.publish(&key(own), terms.as_bytes())?;
    let remedy = "the PEs are out of step until they finalize and init again";
    let wording = ("rank", remedy);
    // Publish this PE's card before any wait, so that the others can tell if it dies while waiting.
    let team = Team::new(wording, (own, num_pes), (size, size), directory.clone())?;
    // PEs that disagree on `num_pes` would wait for different sets of PEs, and some would time out.
    // So compare each with PE 0 as soon as it arrives.
    let record_of = |pe| -> Result<Record> {
        let rank = Place::rank(pe).to_string();
        let terms = directory.wait_for(&key(pe), &|| rank.clone())?;
        let terms = Ok(String::from_utf8_lossy(&terms).into_owned());
        Ok(Record {
            rank,
            terms,
            words: Vec::new(),
        })
    };
    (0..num_pes).try_for_each(|pe| meeting::agree(&[record_of(0)?, record_of(pe)?]))?;
    Ok(team)
}
