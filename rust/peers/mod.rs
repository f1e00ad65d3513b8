//! How processes find and reach each other.
//!
//! Each peer has one block of shared memory, its [`Segment`]. Peers of one host map it, and all
//! reach it by offset through a [`Window`]. A [`Heap`] is one peer's windows on the others. They
//! find each other through a [`Directory`], so on one host a heap opens no socket and names no
//! file. Peers of other hosts are reached through [`ucx`]. A [`Team`] adds messages and meetings.

mod allocator;
pub mod deadline;
mod directory;
pub mod doorbell;
mod heap;
mod loan;
pub mod mail;
pub mod meeting;
mod process;
mod segment;
mod team;
pub mod topology;
pub mod ucx;
mod window;

pub use allocator::Allocator;
pub use deadline::Deadline;
pub use directory::{Directory, LocalDirectory};
pub use heap::{DEFAULT_BYTES, Heap};
pub use loan::Loan;
pub use mail::CallId;
pub use meeting::{Meeting, Record};
pub use process::{HostId, Process};
pub use segment::{BASE_ALIGNMENT, Card, Segment};
pub use team::{LINE, Team};
pub use window::{Atomic, Health, Window};
