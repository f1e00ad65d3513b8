//! Tests of the crate that need neither Python nor XLA.

mod common;
mod config;
mod doorbell;
mod exchange;
mod fake_xla;
mod ffi;
mod grouped;
mod heap;
mod kernels;
mod launch;
mod lobby;
mod meeting;
mod plan;
mod summons;
mod threads;
mod ucx;
mod wire;
