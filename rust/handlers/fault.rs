//! Raises the faults that the XLA back end finds, in the words of the native ones.
//!
//! That back end's collectives give every device of the mesh the same record of six words: the
//! cause, the position of the device at fault, a token, a slot, and the two halves of a value.

use super::{identify, settle};
use crate::core::config::Config;
use crate::core::tensor::{cast, cast_mut};
use crate::core::verb::Verb;
use crate::ffi::Call;
use crate::{Error, Result, ensure, threads};

/// The error that a record stands for, if any.
pub fn read(config: &Config, record: &[i32]) -> Result<()> {
    let &[cause @ 0..=2, device_idx @ (0..), token, slot, low, high] = record else {
        return Err(Error::Invalid(format!("{record:?} is not a fault record")));
    };
    let place = config.place(device_idx as usize);
    let value = u64::from(high as u32) << 32 | u64::from(low as u32);
    let error = match cause {
        0 => return Ok(()),
        1 => Error::Overflow {
            place,
            demand: (value as usize).saturating_mul(config.alignment),
            capacity: config.capacity,
        },
        _ => Error::ExpertId {
            place,
            token: token as usize,
            slot: slot as usize,
            id: value.into(),
            num_experts: config.num_experts,
        },
    };
    Err(error.during(Verb::Route.name()))
}

/// Takes `place` and a record. It gives a zero, or raises.
pub(super) fn execute(mut call: Call<'_>) -> Result<()> {
    let (config, _) = identify(&mut call)?;
    let (operands, mut results) = call.tensors()?;
    ensure!(
        operands.len() == 2 && results.len() == 1,
        "the check takes two operands and gives one result"
    );
    cast_mut::<i32>(results[0].bytes)?.fill(0);
    if let Err(error) = read(&config, cast(operands[1].bytes)?) {
        let call = call.defer()?;
        threads::spawn(move || {
            settle::wait_until_idle(&[std::process::id()]);
            call.complete(Err(error));
        });
    }
    Ok(())
}
