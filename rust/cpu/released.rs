//! The targets of programs that release 0.1.0 exported, to which the API no longer lowers.
//!
//! Across processes, that release made each verb three operations: a *post* that gave a ticket, an
//! `all_gather` of the tickets, and a *collect* that took those and the operands. Now the post
//! gives zeros, and the collect is the whole verb.
//!
//! Its grouped product had no attributes, and computed only `rows @ weights`.

use super::handlers::{PRODUCT, arrive};
use super::kernels::element::Isa;
use super::kernels::grouped::{Form, grouped_matmul};
use crate::core::verb::Verb;
use crate::ffi::{Call, Memory, Target};
use crate::{Result, target, verb_targets};

/// The posts, the collects and the plain product. Their names never change.
pub fn targets() -> Vec<Target> {
    let posts = verb_targets!("moeway_post_", Memory::Host, |_, call| post(call));
    let collects = verb_targets!("moeway_collect_", Memory::Host, collect);
    let product = target!("moeway_grouped_matmul", Memory::Host, PRODUCT, multiply);
    [&posts[..], &collects, &[product]].concat()
}

fn multiply(mut call: Call<'_>) -> Result<()> {
    let (operands, mut results) = call.tensors()?;
    grouped_matmul(Isa::detect(), &Form::default(), &operands, &mut results)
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
