//! The back end for CPUs.

pub mod kernels;
pub mod settle;
