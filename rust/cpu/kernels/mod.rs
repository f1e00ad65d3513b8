//! The arithmetic and the copies of the verbs on the CPU.
//!
//! Every rank *offers* some arrays, and *pulls* its results from the offers of its group, so each
//! row is copied once and each result has one writer. This module does not care where an offer
//! is: in a peer's own operands, or in shared memory. It never waits for a peer.

pub mod arithmetic;
pub mod cache;
mod combine;
mod dispatch;
pub mod element;
pub mod grouped;
#[cfg(target_arch = "x86_64")]
mod lookup;
pub mod pages;
mod participant;
pub mod quant;
pub mod route;
mod rows;
pub mod wire;
pub mod workers;

pub use participant::Participant;
pub use rows::{Encoding, Offer, Rows};

/// Evaluates `$body` with `$element` standing for the Rust type of a [`Float`](crate::core::tensor::Float).
#[macro_export]
macro_rules! with_element {
    ($float:expr, $element:ident => $body:expr) => {
        match $float {
            $crate::core::tensor::Float::F16 => {
                type $element = half::f16;
                $body
            }
            $crate::core::tensor::Float::Bf16 => {
                type $element = half::bf16;
                $body
            }
            $crate::core::tensor::Float::F32 => {
                type $element = f32;
                $body
            }
            $crate::core::tensor::Float::F64 => {
                type $element = f64;
                $body
            }
        }
    };
}
