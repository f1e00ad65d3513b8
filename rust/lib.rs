//! Mixture-of-Experts token exchange and symmetric memory for JAX.
//!
//! Each module uses only those that come before it in this order: [`core`], [`ffi`], [`peers`],
//! [`cpu`], [`shmem`], [`gpu`], [`mori`], and the bindings for Python. docs/architecture.md says
//! what each does, and has a glossary.

pub mod core;
pub mod cpu;
pub mod ffi;
pub mod gpu;
pub mod mori;
pub mod peers;
#[cfg(feature = "python")]
mod python;
pub mod shmem;

pub use crate::core::error::{Error, Result};
pub use crate::core::{settings, threads};
