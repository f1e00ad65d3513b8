//! One rank's call of a verb on a GPU: its checks, and its place on a stream.

mod rounds;

use rounds::Planner;

use super::{GpuPe, GridChoice, Members, abi, fault};
use crate::core::codec::Quant;
use crate::core::config::{Config, MAX_ROWS};
use crate::core::tensor::Shape;
use crate::core::verb::{Sizes, Verb};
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

/// The drop-in's route skips an id past the last expert, and its dispatch pads the ids, which are
/// the second array, with -1.
#[derive(Clone, Debug)]
pub struct DropIn {
    /// What else the ranks must agree on.
    pub terms: String,
    /// How combine's rows travel.
    pub quant: Quant,
    /// The rows that combine's operand really has, whatever its shape says.
    pub num_rows: usize,
    /// Whether the verb belongs to the same call of the drop-in as the one before it.
    pub continues: bool,
}

impl Default for DropIn {
    fn default() -> Self {
        Self {
            terms: String::new(),
            quant: Quant::None,
            num_rows: 0,
            continues: false,
        }
    }
}

/// One rank's call of a verb.
#[derive(Clone, Copy)]
pub struct Exchange<'a> {
    /// The verb.
    pub verb: Verb,
    /// Its options.
    pub config: Config,
    /// Who takes part.
    pub members: Members,
    /// Where the ranks differ in their token counts, a bound that they share. It replaces the
    /// count in `source`, which is then `rank * max_tokens + token`.
    pub max_tokens: Option<usize>,
    /// The size of the launches.
    pub grid: GridChoice,
    /// What the drop-in does otherwise than the verbs.
    pub drop_in: Option<&'a DropIn>,
    /// The operands that [`Verb`] lists, after `place`.
    pub operands: &'a [DeviceArray<'a>],
    /// The results that it lists.
    pub results: &'a [DeviceArray<'a>],
}

impl Exchange<'_> {
    /// Queues the call on `stream`, and does not wait. [`GpuPe::settle`] raises its faults.
    ///
    /// # Safety
    ///
    /// Each array, and each table of `members`, is memory of the PE's GPU that stays valid until
    /// the stream has run the call. No result overlaps another array.
    pub unsafe fn enqueue(&self, pe: &GpuPe, stream: Stream<'_>) -> Result<()> {
        let (verb, config) = (self.verb, &self.config);
        config.validate()?;
        self.grid.validate()?;
        let operands: Vec<_> = self.operands.iter().map(|array| array.shape).collect();
        let results: Vec<_> = self.results.iter().map(|array| array.shape).collect();
        let Sizes { num_tokens, top_k } = verb.check(config, &operands, &results)?;
        let max_tokens = self.max_tokens.unwrap_or(num_tokens);
        ensure!(
            num_tokens <= max_tokens,
            "{num_tokens} tokens are over the bound of {max_tokens}"
        );
        ensure!(
            max_tokens.saturating_mul(config.num_ranks * top_k.max(1)) <= MAX_ROWS,
            "a bound of {max_tokens} tokens is over the limit of {MAX_ROWS} slots"
        );

        let (tables, first_payload) = match verb {
            Verb::Route => ([self.results[3], self.results[5]], 1),
            Verb::Dot => ([self.operands[0], self.operands[1]], 3),
            _ => (
                [self.operands[0], self.operands[1]],
                2 + usize::from(config.weighted),
            ),
        };
        let planner = Planner {
            call: self,
            pe,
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
        let plan = match verb {
            Verb::Route => planner.route()?,
            Verb::Dispatch => planner.dispatch()?,
            Verb::Combine | Verb::Dot => planner.fetch()?,
        };
        let signature = fault::signature(
            verb,
            config,
            max_tokens,
            top_k,
            &operands[first_payload..],
            self.drop_in.map_or("", |drop_in| &drop_in.terms),
        );
        let mesh = (config.num_ranks, config.num_groups);
        pe.call(stream, self.members, mesh, signature, |rounds| {
            if self.drop_in.is_some_and(|drop_in| drop_in.continues) {
                rounds.resume();
            }
            // SAFETY: the caller's promise; the shapes and the staging area's size are checked.
            plan.iter()
                .try_for_each(|round| unsafe { round.enqueue(rounds, stream) })
        })
    }
}
