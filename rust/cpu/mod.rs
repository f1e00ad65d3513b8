//! The back end for CPUs.
//!
//! [`handlers`] take XLA's calls, and gather those of this process's devices in the [`lobby`]. The
//! last device to arrive runs the [`exchange`] for all of them, which runs the [`kernels`]. After
//! an error, [`settle`] finds the moment at which it is safe to raise.

pub mod exchange;
pub mod handlers;
pub mod kernels;
pub mod lobby;
pub mod reference;
pub mod released;
pub mod settle;
