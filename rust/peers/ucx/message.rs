//! What peers say to each other, and its form as the header of an active message.

use crate::peers::window::Atomic;

/// The most that a message carries eagerly, through a buffer of the receiver's that stays in its
/// cache.
pub const EAGER_BYTES: usize = 256 << 10;

/// A header as it travels.
pub type Words = [u64; 8];

/// One step of the conversation between two peers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Message {
    /// The first. It carries the sender's address, and gives the nonce of its segment.
    Hello { nonce: u64 },
    /// Shows that the sender is there, and makes the system report a connection that is broken.
    Heartbeat,
    /// The last: the sender has given up its heap, or its process is exiting.
    Goodbye { exits: bool },
    /// It carries bytes to write.
    Put { offset: u64 },
    /// Asks for bytes. A get of zero bytes serves as a flush: its answer shows that all earlier
    /// messages have been applied.
    Get { call: u64, offset: u64, len: u64 },
    /// Changes a word. Unless `call` is 0, the answer is what the word held.
    Atomic {
        call: u64,
        offset: u64,
        operation: Atomic,
    },
    /// It carries the next bytes that a call asked for.
    Answer { call: u64 },
}

/// A message with its envelope.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    /// The nonce of the receiver's segment, so that no other job's message is taken for ours.
    pub nonce: u64,
    /// The peer that sent it.
    pub sender: u32,
    /// How many it has sent to this receiver before. UCX does not promise to keep their order.
    pub sequence: u64,
    pub message: Message,
}

impl Header {
    pub fn pack(self) -> Words {
        let (kind, [a, b, c, d, e]): (u64, _) = match self.message {
            Message::Hello { nonce } => (1, [nonce, 0, 0, 0, 0]),
            Message::Heartbeat => (2, [0; 5]),
            Message::Goodbye { exits } => (3, [exits.into(), 0, 0, 0, 0]),
            Message::Put { offset } => (4, [0, offset, 0, 0, 0]),
            Message::Get { call, offset, len } => (5, [call, offset, len, 0, 0]),
            Message::Atomic {
                call,
                offset,
                operation,
            } => {
                let [code, value, expected] = operation.pack();
                (6, [call, offset, code, value, expected])
            }
            Message::Answer { call } => (7, [call, 0, 0, 0, 0]),
        };
        let origin = kind << 32 | u64::from(self.sender);
        [self.nonce, origin, self.sequence, a, b, c, d, e]
    }

    /// `None` means that no release of this protocol wrote `bytes`.
    pub fn unpack(bytes: &[u8]) -> Option<Self> {
        let words: Words = bytemuck::try_pod_read_unaligned(bytes).ok()?;
        let [nonce, origin, sequence, a, offset, c, value, expected] = words;
        let message = match origin >> 32 {
            1 => Message::Hello { nonce: a },
            2 => Message::Heartbeat,
            3 => Message::Goodbye { exits: a != 0 },
            4 => Message::Put { offset },
            5 => Message::Get {
                call: a,
                offset,
                len: c,
            },
            6 => Message::Atomic {
                call: a,
                offset,
                operation: *Atomic::all(value, expected).get(c as usize)?,
            },
            7 => Message::Answer { call: a },
            _ => return None,
        };
        Some(Self {
            nonce,
            sender: origin as u32,
            sequence,
            message,
        })
    }
}
