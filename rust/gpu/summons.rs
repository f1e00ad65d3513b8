//! How the GPUs of a mesh agree on when to hold a roll call, without waiting while none is needed.
//!
//! The host threads that drive the GPUs each see a fault at a different moment. If one stopped for
//! a roll call alone, the others would never come. So each counts the *turns* at which it could
//! stop, and they share one word of host memory for the mesh.
//!
//! The word holds the latest turn that any thread has reached, or else the turn of a roll call that
//! has been asked for. A thread that wants a roll call asks for it at the first turn that nobody
//! has passed. Nobody then passes that turn until all have reached it.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use parking_lot::Mutex;

use crate::Result;
use crate::peers::Segment;

/// How many sets of GPUs can have a word. Any further set holds a roll call at every turn.
const NUM_ENTRIES: usize = 4096;
/// An entry is the key of its set, and then its word.
pub const BOARD_BYTES: usize = 16 * NUM_ENTRIES;

/// One PE's view of the words of its world.
pub struct Summons {
    board: Segment,
    /// The turns that this PE has taken with each set, by its key.
    turns: Mutex<HashMap<u64, u64>>,
}

impl Summons {
    /// `board` is the same segment of [`BOARD_BYTES`] for every PE of the world.
    pub fn new(board: Segment) -> Self {
        Self {
            board,
            turns: Mutex::default(),
        }
    }

    /// Takes the next turn with `members`, and returns whether they all hold a roll call at this
    /// turn. With `wants`, it asks for one, which is held at this turn or a later one.
    pub fn take_turn(&self, members: &[u8], wants: bool) -> Result<bool> {
        let (mut sorted, mut hasher) = (members.to_vec(), DefaultHasher::new());
        sorted.sort_unstable();
        sorted.hash(&mut hasher);
        let (key, mut turns) = (hasher.finish() | 1, self.turns.lock());
        let turn = *turns.entry(key).and_modify(|turn| *turn += 1).or_insert(1);
        let Some(word) = self.word_of(key)? else {
            return Ok(true);
        };
        let pack = |turn: u64, is_called: bool| turn << 1 | u64::from(is_called);
        let advance = |word: u64| match (word >> 1, word & 1 == 1) {
            (latest, _) if turn > latest => pack(turn, wants),
            (latest, false) if wants => pack(latest + 1, true),
            _ => word,
        };
        let (Ok(before) | Err(before)) = word.fetch_update(SeqCst, SeqCst, |it| Some(advance(it)));
        Ok(advance(before) == pack(turn, true))
    }

    fn word_of(&self, key: u64) -> Result<Option<&AtomicU64>> {
        for probe in 0..NUM_ENTRIES {
            let offset = 16 * (((key >> 32) as usize + probe) % NUM_ENTRIES);
            let found = self
                .board
                .word(offset)?
                .compare_exchange(0, key, SeqCst, SeqCst);
            if found.is_ok() || found == Err(key) {
                return self.board.word(offset + 8).map(Some);
            }
        }
        Ok(None)
    }
}
