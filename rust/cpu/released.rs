//! The targets that only programs exported by release 0.1.0 use.
//!
//! Across processes, that release made each verb three operations: a *post* that gave a ticket, an
//! `all_gather` of the tickets, and a *collect* that took those and the operands. Now the post
//! gives zeros, and the collect is the whole verb.

use super::handlers::arrive;
use crate::core::verb::Verb;
use crate::ffi::{Call, Memory, Target};
use crate::{Result, verb_targets};

/// The posts and the collects. Their names never change.
pub fn targets() -> Vec<Target> {
    let posts = verb_targets!("moeway_post_", Memory::Host, |_, call| post(call));
    let collects = verb_targets!("moeway_collect_", Memory::Host, collect);
    [posts, collects].concat()
}

fn collect(verb: Verb, call: Call<'_>) -> Result<()> {
    // The verb's own operands come after `place` and the gathered tickets.
    arrive(verb, call, Ok(2))
}

fn post(mut call: Call<'_>) -> Result<()> {
    let (_, tickets) = call.tensors()?;
    tickets.into_iter().for_each(|it| it.bytes.fill(0));
    Ok(())
}
