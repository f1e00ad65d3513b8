//! The custom calls that XLA makes, and how the calls of different ranks find each other.

pub mod fault;
mod in_process;
pub mod meeting;

use crate::core::config::Config;
use crate::core::tensor::{Tensor, cast};
use crate::core::verb::Verb;
use crate::cpu::kernels::grouped::grouped_matmul;
use crate::cpu::settle;
use crate::ffi::{Call, Memory, Target};
use crate::{Result, ensure, target};

/// Every target that Python registers on import.
pub fn targets() -> Vec<Target> {
    macro_rules! verb {
        ($name:literal, $verb:expr, $execute:path) => {
            target!($name, Memory::Host, $verb.name(), |call| $execute(
                $verb, call
            ))
        };
    }
    vec![
        verb!("moeway_route", Verb::Route, in_process::execute),
        verb!("moeway_dispatch", Verb::Dispatch, in_process::execute),
        verb!("moeway_combine", Verb::Combine, in_process::execute),
        verb!("moeway_dot", Verb::Dot, in_process::execute),
        target!(
            "moeway_check",
            Memory::Host,
            Verb::Route.name(),
            fault::execute
        ),
        target!(
            "moeway_grouped_matmul",
            Memory::Host,
            "moeway.grouped_matmul",
            |mut call| {
                let (operands, mut results) = call.tensors()?;
                grouped_matmul(&operands, &mut results)
            }
        ),
    ]
}

/// The config of a call, and the position in the mesh that its first operand gives.
pub(crate) fn identify(call: &mut Call<'_>) -> Result<(Config, usize)> {
    let config = Config::unpack(call.int32s("config")?)?;
    let operands = call.tensors()?.0;
    ensure!(!operands.is_empty(), "the call has no operands");
    let Tensor { bytes, .. } = operands[0];
    Ok((config, config.device_idx(cast(bytes)?)?))
}
