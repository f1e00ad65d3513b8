//! mori's packed config.
//!
//! It has two layouts, which both say version 1. The old one lacks `max_total_recv_tokens`, so
//! only the length tells them apart.

use crate::core::codec::Quant;
use crate::core::config::{self, Layout, MAX_DEVICES, MAX_EXPERTS, MAX_ROWS, MAX_TOP_K, Overflow};
use crate::core::config::{choice, count, within};
use crate::core::verb::{Terms, Verb};
use crate::{Error, Result};

const VERSION: i32 = 1;
const PACKED_LEN: usize = 20;
/// The position of the value that the old layout lacks.
const MAX_TOTAL_RECV_TOKENS: usize = 10;

/// The fields of `EpDispatchCombineConfig` that a back end acts on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Config {
    /// This rank.
    pub rank: usize,
    /// The number of ranks.
    pub world_size: usize,
    /// The elements of a row.
    pub hidden_dim: usize,
    /// The scales of a row.
    pub scale_dim: usize,
    /// The most tokens that a rank dispatches.
    pub max_tokens: usize,
    /// The experts of each rank.
    pub experts_per_rank: usize,
    /// The ids of each token.
    pub top_k: usize,
    /// The most rows that a rank receives, or 0 for the worst case.
    pub max_total_recv_tokens: usize,
    /// The waves of a GPU block, if it is positive.
    pub warp_num_per_block: i32,
    /// The blocks of a GPU grid, if it is positive.
    pub block_num: i32,
    /// What combine sends.
    pub quant: Quant,
    /// All values, in the new layout.
    pub packed: [i32; PACKED_LEN],
}

impl Config {
    /// Reads either layout. mori lets a config be incomplete, so see [`Self::validated`] too.
    pub fn unpack(packed: &[i32]) -> Result<Self> {
        let bad = |field, problem| Error::Config { field, problem };
        if let Some(version) = packed.first().filter(|&&version| version != VERSION) {
            return Err(bad("version", format!("is {version}, not {VERSION}")));
        }
        let (mut values, len) = (packed.to_vec(), packed.len());
        if len == PACKED_LEN - 1 {
            values.insert(MAX_TOTAL_RECV_TOKENS, 0);
        }
        let Ok(values) = <[i32; PACKED_LEN]>::try_from(values) else {
            return Err(bad("length", format!("is {len}, not 19 or {PACKED_LEN}")));
        };
        count("scale_type_size", values[5])?;
        count("max_token_type_size", values[6])?;
        choice("use_external_inp_buf", values[13], &[(); 2])?;
        choice("kernel_type", values[14], &[(); 6])?;
        choice("enable_sdma", values[19], &[(); 2])?;
        Ok(Self {
            rank: count("rank", values[1])?,
            world_size: count("world_size", values[2])?,
            hidden_dim: count("hidden_dim", values[3])?,
            scale_dim: count("scale_dim", values[4])?,
            max_tokens: count("max_num_inp_token_per_rank", values[7])?,
            experts_per_rank: count("num_experts_per_rank", values[8])?,
            top_k: count("num_experts_per_token", values[9])?,
            max_total_recv_tokens: count("max_total_recv_tokens", values[MAX_TOTAL_RECV_TOKENS])?,
            warp_num_per_block: values[11],
            block_num: values[12],
            quant: choice("quant_type", values[18], &Quant::ALL)?,
            packed: values,
        })
    }

    /// Fails unless an op can run with it.
    pub fn validated(self) -> Result<Self> {
        let num_ranks = self.world_size;
        within("world_size", num_ranks, 1..=MAX_DEVICES)?;
        within("rank", self.rank, 0..=num_ranks - 1)?;
        within("hidden_dim", self.hidden_dim, 1..=MAX_ROWS)?;
        let experts = 1..=MAX_EXPERTS / num_ranks;
        within("num_experts_per_rank", self.experts_per_rank, experts)?;
        within("num_experts_per_token", self.top_k, 1..=MAX_TOP_K)?;
        // Source positions and slots are both counted in int32.
        let tokens = 1..=MAX_ROWS / num_ranks / num_ranks.max(self.top_k);
        within("max_num_inp_token_per_rank", self.max_tokens, tokens)?;
        Ok(self)
    }

    /// The rows of a receive buffer: `max_num_tokens_to_recv()`.
    pub fn capacity(&self) -> usize {
        let per_rank = match self.max_total_recv_tokens {
            0 => self.max_tokens,
            total => total.div_ceil(self.world_size).min(self.max_tokens),
        };
        self.world_size * per_rank
    }

    /// The [`Terms`] for one of the verbs that a call of mori's is made of. `call` describes
    /// anything else that the ranks must agree on.
    pub fn terms(&self, verb: Verb, call: &str) -> Terms {
        let config = config::Config {
            num_ranks: self.world_size,
            num_groups: 1,
            num_experts: self.world_size * self.experts_per_rank,
            capacity: self.capacity(),
            alignment: 1,
            layout: Layout::Rank,
            on_overflow: Overflow::Error,
            weighted: false,
            wire: None,
            rounds_twice: false,
            with_products: false,
            planning: config::Planning::PLAIN,
        };
        let Self {
            max_tokens,
            experts_per_rank,
            top_k,
            quant,
            ..
        } = *self;
        Terms {
            verb,
            config,
            max_tokens: Some(max_tokens),
            skips_bad_ids: true,
            // The second array is the ids, and -1 pads those.
            padding: &[0, 0xff],
            quant: if verb == Verb::Combine {
                quant
            } else {
                Quant::None
            },
            label: format!(
                "calls {call}, with max_num_inp_token_per_rank={max_tokens}, \
                 num_experts_per_rank={experts_per_rank}, num_experts_per_token={top_k}, \
                 max_total_recv_tokens={}, quant_type={quant:?}",
                self.max_total_recv_tokens
            ),
        }
    }

    /// Puts an overflow in mori's terms, and leaves any other error as it is.
    pub fn reword(&self, error: Error) -> Error {
        let Error::Overflow { place, demand, .. } = error else {
            return error;
        };
        let (capacity, limit) = (self.capacity(), self.max_total_recv_tokens);
        Error::Reported(format!(
            "{place} would receive {demand} tokens, but max_total_recv_tokens={limit} gives it \
             room for {capacity}; raise it, or set it to 0"
        ))
    }
}
