//! The targets that only programs exported by release 0.1.0 use.
//!
//! Across processes, that release made each verb three operations: a *post* that gave a ticket, an
//! `all_gather` of the tickets, and a *collect* that took those and the operands. Now the post
//! gives zeros, and the collect is the whole verb.

use super::handlers::execute;
use crate::ffi::{Call, Memory, Target};
use crate::{Result, verb_targets};

/// Their names never change.
pub fn targets() -> Vec<Target> {
    [
        verb_targets!("moeway_post_", Memory::Host, |_, call| post(call)),
        verb_targets!("moeway_collect_", Memory::Host, |verb, call| execute(
            verb, call, 2
        )),
    ]
    .concat()
}

fn post(mut call: Call<'_>) -> Result<()> {
    call.tensors()?
        .1
        .into_iter()
        .for_each(|ticket| ticket.bytes.fill(0));
    Ok(())
}
