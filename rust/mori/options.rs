//! The attributes and the buffers of the drop-in's custom calls, on every platform.
//!
//! Each call has the attributes `config` and `options`. Its first operand and last result are XLA
//! tokens, which order it; a program that release 0.1.0 exported has int32 arrays in their place.
//! Weights or scales that the caller left out have rows of no elements.
//!
//! | call | operands | results |
//! | --- | --- | --- |
//! | dispatch | rows, ids, weights, scales | the same four, and the count |
//! | combine | rows, weights, and ids that only order it | the first two |
//! | source | the count | the source positions |

use super::Config;
use crate::core::tensor::{DType, Shape};
use crate::ffi::{Buffers, Call};
use crate::{Error, Result, ensure};

pub(crate) const DISPATCH: &str = "mori.dispatch";
pub(crate) const COMBINE: &str = "mori.combine";
pub(crate) const SOURCE: &str = "mori.get_dispatch_src_token_pos";

/// The attributes of a call.
#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// The op's config.
    pub config: Config,
    /// Tells the op from the others of its process.
    pub op: i32,
    /// The blocks of a GPU grid, if it is positive: the call's value, or else the config's.
    pub block_num: i32,
    /// The waves of a GPU block, likewise.
    pub warp_per_block: i32,
    /// Whether its program runs every call in the order written. One that release 0.1.0 exported
    /// keeps that order only within each of its functions.
    pub is_in_order: bool,
}

impl Options {
    /// Reads and checks them.
    pub fn read(call: &Call<'_>) -> Result<Self> {
        let config = Config::unpack(call.int32s("config")?)?.validated()?;
        let &[op, block_num, warp_per_block] = call.int32s("options")? else {
            return Err(Error::Invalid("the options must be three values".into()));
        };
        let or = |value: i32, default| if value > 0 { value } else { default };
        Ok(Self {
            config,
            op,
            block_num: or(block_num, config.block_num),
            warp_per_block: or(warp_per_block, config.warp_num_per_block),
            is_in_order: (call.buffers().operands().first())
                .is_some_and(|token| token.shape().dtype == DType::TOKEN),
        })
    }

    /// Checks the buffers of a dispatch, and gives its number of tokens.
    pub fn check_dispatch(&self, buffers: &Buffers) -> Result<usize> {
        let (config, operands) = (self.config, arrays(buffers, 4)?);
        let num_tokens = operands[0].dims[0];
        let ids = Shape::new(DType::I32, &[num_tokens, config.top_k]);
        ensure!(
            num_tokens <= config.max_tokens
                && *operands[1] == ids
                && operands.iter().all(|shape| shape.dims[0] == num_tokens),
            "the operands do not fit the config"
        );
        let results = operands.iter().map(|it| it.with_rows(config.capacity()));
        check_results(buffers, results.chain([Shape::new(DType::I32, &[])]))?;
        Ok(num_tokens)
    }

    /// Checks the buffers of a combine.
    pub fn check_combine(&self, buffers: &Buffers) -> Result<()> {
        let results = arrays(buffers, 3)?.into_iter().take(2);
        check_results(
            buffers,
            results.map(|it| it.with_rows(self.config.max_tokens)),
        )
    }

    /// Checks the buffers of a call for the source positions.
    pub fn check_source(&self, buffers: &Buffers) -> Result<()> {
        let positions = Shape::new(DType::I32, &[self.config.capacity()]);
        check_results(buffers, [positions].into_iter())
    }
}

/// The shapes of the `num_arrays` matrices that follow the token.
fn arrays(buffers: &Buffers, num_arrays: usize) -> Result<Vec<&Shape>> {
    let shapes = Vec::from_iter(buffers.operands().iter().skip(1).map(|it| it.shape()));
    ensure!(
        shapes.len() == num_arrays && shapes.iter().all(|shape| shape.dims.len() == 2),
        "the call takes a token and {num_arrays} matrices"
    );
    shapes.iter().try_for_each(|it| it.row_bytes().map(drop))?;
    Ok(shapes)
}

fn check_results(buffers: &Buffers, expected: impl Iterator<Item = Shape>) -> Result<()> {
    let token = buffers.operands().first().map(|it| it.shape().clone());
    let expected = expected.chain(token);
    let found = buffers.results().iter().map(|it| it.shape().clone());
    ensure!(found.eq(expected), "the results do not fit the config");
    Ok(())
}
