//! `moeway.mori`: the dispatch and combine of mori's JAX binding, on the CPU.
//!
//! Its ranks compile different programs, so their calls are matched by order: each is a collective
//! of a [`shmem::Pe`](crate::shmem::Pe). The rows follow the rank layout of [`plan`](crate::core::plan).
//!
//! The tokens that one rank has for one host travel together, as a *batch*, to one rank there: its
//! *relay*. The ranks of that host take their rows from the relay's memory, and the relay sums what
//! they send back. So a token crosses the network once per host, each way. On its own host, a rank
//! is its own relay.

mod channel;
mod combine;
mod config;
mod dispatch;
pub mod gpu;
mod handlers;
mod history;
mod route;

pub use config::Config;
pub(crate) use handlers::{COMBINE, DISPATCH, SOURCE};
pub use handlers::{Options, targets};
