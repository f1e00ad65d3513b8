//! `moeway.shmem`: one-sided operations on arrays that every processing element (PE) allocates.
//!
//! A [`Pe`] is a process or a thread. Its [`Team`](crate::peers::Team) makes the collective calls,
//! and its [`Memory`] holds the arrays. A call from the host and one from a compiled program are
//! the same [`Request`], so they have the same checks and the same meaning.

mod handlers;
mod memory;
mod pe;
mod request;

pub use handlers::targets;
pub use memory::Memory;
pub use pe::{Handle, Pe, join};
pub use request::{Comparison, Numbers, Operation, Request};
pub(crate) use request::{locate, locate_word, store};
