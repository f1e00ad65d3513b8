//! The directory behind a unique id.
//!
//! It is a log in a [`Segment`] of the id's maker, and the id is that segment's card. So it has no
//! name and no socket, only the same user of the same host can open it, no two ids share one, and
//! it is gone with the processes that hold it.

use crate::peers::{Atomic, Card, Directory, HostId, Segment, Window};
use crate::{Error, Result, ensure};

const NUM_BYTES: usize = 256 << 20;
/// The word that counts the entries that writers have claimed.
const NUM_ENTRIES: usize = 0;
/// The word that is set once nobody needs the entries any more.
const IS_SPENT: usize = 8;
/// The index has two words for each entry: where it starts, and the lengths of its key and value.
const INDEX: usize = 64;
const MAX_ENTRIES: usize = 1 << 16;
/// The word that counts the bytes that writers have claimed.
const NUM_CLAIMED: usize = 16;
const CONTENTS: usize = INDEX + 16 * MAX_ENTRIES;

/// Keys and values that the holders of one unique id share.
pub struct Notices(Segment);

impl Notices {
    /// Makes an empty directory. Others can open it as long as this value lives.
    pub fn create() -> Result<Self> {
        Segment::create(NUM_BYTES).map(Self)
    }

    /// Opens the directory of `card`. `None` means that it is on another host.
    pub fn open(card: Card) -> Result<Option<Self>> {
        if card.host != HostId::own()? {
            return Ok(None);
        }
        let notices = Segment::open(card)?.map(Self);
        let fresh = notices.filter(|notices| !notices.is_spent());
        ensure!(
            fresh.is_some(),
            "the unique id has been used already, or the process that made it has exited; \
             make a new one for each init"
        );
        Ok(fresh)
    }

    /// What others need to open it.
    pub fn card(&self) -> Card {
        self.0.card()
    }

    /// Records that the init it was made for is over.
    pub fn spend(&self) -> Result<()> {
        self.0.signal(IS_SPENT, Atomic::Set(1))
    }

    /// Whether [`Self::spend`] was called, in any process.
    pub fn is_spent(&self) -> bool {
        self.0.atomic(IS_SPENT, Atomic::Fetch) != Ok(0)
    }

    fn word(&self, offset: usize) -> Result<usize> {
        Ok(self.0.atomic(offset, Atomic::Fetch)? as usize)
    }

    fn read(&self, offset: usize, len: usize) -> Result<Vec<u8>> {
        self.0.address(offset, len)?;
        let mut bytes = vec![0; len];
        self.0.get(offset, &mut bytes)?;
        Ok(bytes)
    }
}

impl Directory for Notices {
    fn publish(&self, key: &str, value: &[u8]) -> Result<()> {
        let entry = [key.as_bytes(), value].concat();
        let idx = self.0.atomic(NUM_ENTRIES, Atomic::Add(1))? as usize;
        if idx >= MAX_ENTRIES {
            return Err(Error::Invalid("too many PEs hold this unique id".into()));
        }
        let claimed = Atomic::Add(entry.len() as u64);
        let start = CONTENTS + self.0.atomic(NUM_CLAIMED, claimed)? as usize;
        self.0.reserve(start, entry.len())?;
        self.0.put(start, &entry)?;
        let lengths = (key.len() as u64) << 32 | value.len() as u64;
        self.0.signal(INDEX + 16 * idx + 8, Atomic::Set(lengths))?;
        self.0.signal(INDEX + 16 * idx, Atomic::Set(start as u64))
    }

    fn lookup(&self, key: &str) -> Result<Option<Vec<u8>>> {
        for idx in 0..self.word(NUM_ENTRIES)?.min(MAX_ENTRIES) {
            // An entry that is still being written starts at 0.
            let start = self.word(INDEX + 16 * idx)?;
            let lengths = self.word(INDEX + 16 * idx + 8)?;
            let (key_len, value_len) = (lengths >> 32, lengths as u32 as usize);
            if start != 0 && key_len == key.len() && self.read(start, key_len)? == key.as_bytes() {
                return self.read(start + key_len, value_len).map(Some);
            }
        }
        Ok(None)
    }
}
