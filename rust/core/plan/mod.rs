//! The routing plan: which row of which rank each slot of each token goes to.
//!
//! A *queue* is the tokens that ask for one expert, or in the rank layout for one rank, in the
//! order of their ranks and then their own. A *bucket* is a run of rows in a receive buffer, and
//! holds a stretch of one queue. The plan is made in three steps:
//!
//! 1. Each rank sorts its own tokens into the queues: [`Tally::count`].
//! 2. From the lengths in all tallies, every rank finds the same buckets: [`Agreement::reach`].
//! 3. Each rank writes its own tables: [`Tables::fill`].
//!
//! The GPU's kernel (native/kernels/verbs/route) and the XLA back end make the same plan.

mod agreement;
mod buckets;
mod checksum;
mod tables;
mod tally;
mod trim;

pub use agreement::Agreement;
pub use checksum::{check_maker, checksum};
pub use tables::Tables;
pub use tally::{Choices, NAN_PRIORITY, Tally};

/// The destination rank of a slot, and its row there.
pub type Slot = [i32; 2];
/// A slot that has no expert, or was dropped.
pub const NOWHERE: Slot = [-1, -1];
