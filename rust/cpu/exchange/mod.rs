//! The exchange on the CPU: one call of a verb, for all the ranks that this process holds.
//!
//! Every rank *offers* some arrays, and *pulls* its results from the offers of its group. Rows for
//! another process are copied into shared memory, as a *parcel*. Those for another host go to one
//! rank there, the sender's *relay*. One process, several, and several hosts differ only in where a
//! peer's offer is found:
//!
//! | the peer is | its offer is | see |
//! | --- | --- | --- |
//! | in this process | its operands | `local` |
//! | on this host | a parcel in its process's heap | `shared` |
//! | on another host | a parcel that it has put in the heap of its relay here | `relay` |
//!
//! The [`matcher`] tells which calls of different processes belong together.

mod local;
pub mod matcher;
mod parcel;
mod relay;
mod shared;

pub use local::Part;
use parking_lot::RwLock;
use shared::Shared;

use crate::Result;
use crate::core::verb::Terms;
use crate::peers::Meeting;

/// Each call holds a read lock on this while it moves rows between processes. Its thread may then
/// sleep on the network, and must not be taken for idle.
static UNDER_WAY: RwLock<()> = RwLock::new(());

/// Whether a call that all its processes have agreed to has yet to finish in this one.
pub fn is_under_way() -> bool {
    UNDER_WAY.is_locked()
}

/// A call that has begun. It borrows nothing, so another thread may finish it.
pub struct Exchange {
    terms: Terms,
    shared: Option<Shared>,
}

impl Exchange {
    /// Offers the rows of `parts`, which are in the order of the mesh, to the other processes of
    /// `meeting`. Those must be connected, and it does not wait for them to come. A fault in the
    /// operands is raised by [`Self::finish`], so that all processes get it.
    pub fn begin(terms: Terms, parts: &[Part<'_>], meeting: Option<Meeting>) -> Result<Self> {
        let shared = meeting
            .map(|meeting| Shared::offer(&terms, parts, meeting))
            .transpose()?;
        Ok(Self { terms, shared })
    }

    /// Whether every process has begun the call.
    pub fn is_ready(&self) -> bool {
        self.shared
            .as_ref()
            .is_none_or(|shared| shared.meeting.is_complete())
    }

    /// Waits for the other processes, and writes the results of the same `parts`. After an error,
    /// either all processes have it, or this one has given up.
    pub fn finish(self, parts: Vec<Part<'_>>) -> Result<()> {
        let Some(mut shared) = self.shared else {
            let participants = local::participants(&self.terms, &parts)?;
            let offers = local::offers(&self.terms, &participants)?;
            return local::pull(participants.iter().zip(parts), &offers);
        };
        shared.meet(&self.terms)?;
        if shared.has_only_placeholders {
            let results = parts.into_iter().flat_map(|part| part.results);
            results.for_each(|result| result.bytes.fill(0));
            return shared.release(Ok(()));
        }
        let _under_way = UNDER_WAY.read();
        let outcome = local::participants(&self.terms, &parts).and_then(|participants| {
            let mut offers = local::offers(&self.terms, &participants)?;
            shared.open_parcels(&participants, &mut offers)?;
            let ranks = participants.iter().zip(parts).collect();
            local::pull(relay::cross(&shared, ranks, &mut offers)?, &offers)
        });
        shared.release(outcome)
    }

    /// Begins a call and finishes it.
    pub fn run(terms: Terms, parts: Vec<Part<'_>>, meeting: Option<Meeting>) -> Result<()> {
        Self::begin(terms, &parts, meeting)?.finish(parts)
    }
}
