//! One rank's call of a verb on a GPU: its checks, and its place on a stream.

mod rounds;
mod route;
mod rows;

use rounds::Planner;

use super::{GpuPe, GridChoice, Members, abi};
use crate::core::config::MAX_ROWS;
use crate::core::fault;
use crate::core::tensor::Shape;
use crate::core::verb::{Sizes, Terms, Verb};
use crate::gpu::driver::Stream;
use crate::{Result, ensure};

/// An array in device memory.
#[derive(Clone, Copy)]
pub struct DeviceArray<'a> {
    /// Its shape.
    pub shape: &'a Shape,
    /// Its first byte.
    pub address: u64,
}

/// One rank's call of a verb.
#[derive(Clone, Copy)]
pub struct Exchange<'a> {
    /// What the ranks agree on.
    pub terms: &'a Terms,
    /// Who takes part.
    pub members: Members<'a>,
    /// The size of the launches.
    pub grid: GridChoice,
    /// The rows that combine's operand really has, if they are fewer than its shape says.
    pub num_rows: Option<usize>,
    /// Whether it is skipped if the call before it has failed. Ranks that disagreed in that call
    /// then stay in step, even if only some of them make this one.
    pub follows: bool,
    /// The operands that [`Verb`] lists, after `place`.
    pub operands: &'a [DeviceArray<'a>],
    /// The results that it lists.
    pub results: &'a [DeviceArray<'a>],
}

impl<'a> Exchange<'a> {
    /// Checks the call, and queues its kernels on `stream`. It does not wait, and
    /// [`GpuPe::settle`] raises the call's faults.
    ///
    /// # Safety
    ///
    /// Each array, and each table of `members`, is memory of the PE's GPU that stays valid until
    /// the stream has run the whole call. No result overlaps another array.
    pub unsafe fn run(self, pe: &'a GpuPe, stream: Stream<'a>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.queue(pe, stream, false) }
    }

    /// Starts the call after the work that `stream` has now, on a stream of the PE's own and on a
    /// share of the compute units. Later work of `stream` runs beside it until [`GpuPe::finish`].
    ///
    /// # Safety
    ///
    /// As for [`Self::run`], and until then nothing else writes the arrays or reads the results.
    pub unsafe fn begin(self, pe: &'a GpuPe, stream: Stream<'a>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.queue(pe, stream, true) }
    }

    unsafe fn queue(self, pe: &'a GpuPe, stream: Stream<'a>, is_beside: bool) -> Result<()> {
        let (verb, config) = (self.terms.verb, &self.terms.config);
        config.validate()?;
        self.grid.validate()?;
        let operands: Vec<_> = self.operands.iter().map(|array| array.shape).collect();
        let results: Vec<_> = self.results.iter().map(|array| array.shape).collect();
        let Sizes { num_tokens, top_k } = verb.check(config, &operands, &results)?;
        let max_tokens = self.terms.max_tokens.unwrap_or(num_tokens);
        ensure!(
            num_tokens <= max_tokens,
            "{num_tokens} tokens are over the bound of {max_tokens}"
        );
        ensure!(
            max_tokens.saturating_mul(config.num_ranks * top_k.max(1)) <= MAX_ROWS,
            "a bound of {max_tokens} tokens is over the limit of {MAX_ROWS} slots"
        );

        let (tables, first_payload) = match verb {
            Verb::Route => ([self.results[3], self.results[5]], self.operands.len()),
            Verb::Dot => ([self.operands[0], self.operands[1]], 3),
            _ => (
                [self.operands[0], self.operands[1]],
                2 + usize::from(config.weighted),
            ),
        };
        let planner = Planner {
            call: self,
            pe,
            is_beside,
            payloads: &self.operands[first_payload..],
            routing: abi::Routing {
                source: tables[0].address,
                slots: tables[1].address,
                num_tokens: num_tokens as u32,
                max_tokens: max_tokens as u32,
                top_k: top_k as u32,
                capacity: config.capacity as u32,
            },
        };
        let steps = match verb {
            Verb::Route => planner.route()?,
            Verb::Dispatch => planner.dispatch()?,
            Verb::Combine | Verb::Dot => planner.replies()?,
        };
        let signature = fault::signature(self.terms, max_tokens, top_k, &operands[first_payload..]);
        let mesh = (config.num_ranks, config.num_groups);
        let mut rounds = pe.call((stream, is_beside), self.members, mesh, signature)?;
        if self.follows {
            rounds.resume();
        }
        // SAFETY: the caller's promise; the shapes and the staging area's size have been checked.
        let outcome = (steps.into_iter()).try_for_each(|step| unsafe { step.enqueue(&mut rounds) });
        rounds.or_fail(outcome)
    }
}
