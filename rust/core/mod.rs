//! What every back end computes, and how it fails. Nothing here knows of XLA, Python or transports.

pub mod codec;
pub mod config;
pub mod error;
pub mod fault;
pub mod plan;
pub mod settings;
pub mod tensor;
pub mod threads;
pub mod verb;
