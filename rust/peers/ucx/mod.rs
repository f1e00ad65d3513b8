//! The heap's transport between hosts: UCX, loaded at run time.
//!
//! `sys` is generated, `library` loads UCX and checks its statuses, and `worker` owns its
//! objects. On top of those, a [`Network`] gives a [`Window`](crate::peers::Window) on each peer of
//! another host. Every operation is an active message, which the target checks and applies to its
//! own segment: UCX's own puts check no bounds, and its atomics fail when it watches for failures.

mod environment;
mod inbox;
mod interface;
mod library;
mod link;
mod message;
mod network;
mod remote;
mod service;
#[allow(dead_code, missing_docs, non_camel_case_types, non_upper_case_globals)]
#[allow(unsafe_op_in_unsafe_fn, clippy::all, clippy::undocumented_unsafe_blocks)]
#[rustfmt::skip]
mod sys;
mod worker;

pub use environment::GUARD as ENVIRONMENT_GUARD;
pub use interface::Interface;
pub use library::{Library, library};
pub use network::Network;
