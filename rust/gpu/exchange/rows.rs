//! Cuts a verb that moves rows into rounds of one launch each, and each round into tiles.
//!
//! Rows pass through a staging area of the heap. A call that outgrows it takes its tokens in
//! several rounds, so no sum is split. If not even one token fits, as with an expert's weights, its
//! rows are cut too. The cuts depend only on what the ranks agree on.

use bytemuck::Zeroable;

use super::rounds::{Args, Planner, Step, aligned, reserve};
use crate::Result;
use crate::core::codec::{Quant, Wire};
use crate::core::config::MAX_ROWS;
use crate::core::tensor::Float;
use crate::core::verb::Verb;
use crate::gpu::DeviceArray;
use crate::gpu::abi::{
    self, LANES, MAX_PAYLOADS, ORDER_BYTES, PER_LANE, PIECE_BYTES, Real, Window,
};
use crate::gpu::driver::Function;

/// The most pieces of rows in a tile: one for each wave of a usual block. A larger tile would leave
/// more to do once the links are idle, and a smaller one would take more signals.
const TILE_PIECES: usize = 8;

/// The arrays of one kernel.
struct Cargo<'a, Describe> {
    kernel: &'a Function,
    /// Gives the payloads for a round that takes this many bytes of each row.
    describe: Describe,
    /// The rows of each payload that a staging area has room for, for each token.
    rows_per_token: usize,
    /// Whether a round may take a part of each row, and whether a tile may.
    cuts: Cuts,
    /// The arguments that are the same in every round.
    args: abi::RowsArgs,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Cuts {
    /// A wave needs the whole row.
    None,
    /// A wave needs the whole of the round's part.
    Rounds,
    RoundsAndTiles,
}

impl<'a> Planner<'a> {
    pub fn dispatch(&self) -> Result<Vec<Step<'a>>> {
        let (terms, results, kernels) = (self.call.terms, self.call.results, self.pe.kernels());
        let config = terms.config;
        let is_converted = config.weighted || config.wire.is_some();
        let (mut args, mut inputs) = (self.arguments(), self.payloads);
        let format = config.wire.map_or(0, |wire| wire as usize);
        let (kernel, cuts) = match (config.with_products, is_converted) {
            (true, _) => (&kernels.dispatch_products[format], Cuts::None),
            (_, true) => (&kernels.dispatch_numbers[format], Cuts::RoundsAndTiles),
            _ => (&kernels.dispatch, Cuts::RoundsAndTiles),
        };
        if config.with_products {
            (args.others, args.products) = (inputs[1].address, results[1].address);
            inputs = &inputs[..1];
        }
        let mut steps = Vec::new();
        for first in (0..inputs.len()).step_by(MAX_PAYLOADS) {
            let describe_one = |part: usize, num_bytes| {
                let (input, padding) = (&inputs[part], terms.padding_of(part).into());
                let float = input.shape.dtype.float().filter(|_| is_converted);
                let payload = describe(input, &results[part], float, config.wire, num_bytes)?;
                Ok(abi::Payload {
                    num_rows: config.capacity as u32,
                    padding,
                    poison: payload.poison | padding,
                    ..payload
                })
            };
            let parts = first..inputs.len().min(first + MAX_PAYLOADS);
            steps.extend(self.rounds(Cargo {
                kernel,
                describe: |num_bytes| {
                    parts
                        .clone()
                        .map(|it| describe_one(it, num_bytes))
                        .collect()
                },
                rows_per_token: config.num_ranks,
                cuts,
                args,
            })?);
        }
        Ok(steps)
    }

    /// A combine or a weight gradient.
    pub fn replies(&self) -> Result<Vec<Step<'a>>> {
        let (terms, kernels, rows) = (self.call.terms, self.pe.kernels(), &self.payloads[0]);
        let (verb, config, quant) = (terms.verb, terms.config, terms.quant);
        let wire = config.wire.filter(|_| verb == Verb::Combine);
        let describe = |num_bytes: usize| -> Result<_> {
            let float = rows.shape.dtype.float();
            let mut payload = describe(rows, &self.call.results[0], float, wire, num_bytes)?;
            payload.num_rows = self.call.num_rows.unwrap_or(MAX_ROWS).min(config.capacity) as u32;
            if quant != Quant::None {
                // The direct cast is staged as blocks whose scales are one.
                let layout = match quant {
                    Quant::Fp8DirectCast => Quant::Fp8BlockwiseQuant,
                    _ => quant,
                };
                let num_columns = num_columns(rows, num_bytes).next_multiple_of(PER_LANE);
                payload.staged_row_bytes = aligned(layout.encoded_bytes::<u8>(num_columns)) as u64;
                payload.wire = Wire::Mxfp4 as u32 + quant as u32;
            }
            Ok(vec![payload])
        };
        let (mut args, format) = (self.arguments(), describe(0)?[0].wire as usize);
        let (kernel, cuts) = match (verb, quant) {
            (Verb::Dot, _) => {
                args.others = self.call.operands[2].address;
                (&kernels.dot, Cuts::None)
            }
            (_, Quant::None) if config.rounds_twice => {
                (&kernels.twice[format], Cuts::RoundsAndTiles)
            }
            (_, Quant::None) => (&kernels.combine[format], Cuts::RoundsAndTiles),
            _ => (&kernels.combine[format], Cuts::Rounds),
        };
        self.rounds(Cargo {
            kernel,
            describe,
            rows_per_token: self.routing.top_k as usize,
            cuts,
            args,
        })
    }

    fn arguments(&self) -> abi::RowsArgs {
        let weights = self
            .call
            .terms
            .config
            .weighted
            .then(|| self.call.operands[2]);
        abi::RowsArgs {
            routing: self.routing,
            weights: weights.map_or(0, |array| array.address),
            ..Zeroable::zeroed()
        }
    }

    fn rounds(
        &self,
        cargo: Cargo<'a, impl Fn(usize) -> Result<Vec<abi::Payload>>>,
    ) -> Result<Vec<Step<'a>>> {
        let (num_ranks, top_k) = (
            self.call.terms.config.num_ranks,
            self.routing.top_k as usize,
        );
        let token_bytes = |payloads: &[abi::Payload]| {
            let staged: u64 = payloads.iter().map(|it| it.staged_row_bytes).sum();
            num_ranks * (4 + top_k * ORDER_BYTES) + cargo.rows_per_token * staged as usize
        };
        // The counts of orders may end up to this far before an aligned offset.
        let num_fitting = |payloads: &[_]| self.num_fitting(aligned(1), token_bytes(payloads));
        let mut payloads = (cargo.describe)(usize::MAX)?;
        let widest = payloads.iter().map(|it| it.row_bytes).max().unwrap_or(0) as usize;
        let mut num_bytes = widest;
        // A piece is whole steps of any dtype. Bytes that are only copied can be cut anywhere.
        let is_copied = payloads.iter().all(|it| it.real == Real::Bytes as u32);
        let least = if is_copied { aligned(1) } else { PIECE_BYTES };
        while cargo.cuts != Cuts::None && num_bytes > least && num_fitting(&payloads).is_err() {
            num_bytes = (num_bytes / 2).next_multiple_of(least);
            payloads = (cargo.describe)(num_bytes)?;
        }

        let (mut steps, mut args) = (Vec::new(), cargo.args);
        args.num_payloads = payloads.len() as u32;
        for tokens in windows(self.routing.max_tokens as usize, num_fitting(&payloads)?) {
            let (num_tokens, mut end) = ((tokens.end - tokens.begin) as usize, 0);
            args.counts_offset = reserve(&mut end, num_ranks * num_tokens * 4);
            args.orders_offset = reserve(&mut end, num_ranks * num_tokens * top_k * ORDER_BYTES);
            for (to, payload) in args.payloads.iter_mut().zip(&payloads) {
                let size = cargo.rows_per_token * num_tokens * payload.staged_row_bytes as usize;
                *to = *payload;
                to.staged_offset = reserve(&mut end, size);
            }
            for bytes in windows(widest, num_bytes) {
                (args.tokens, args.bytes) = (tokens, bytes);
                let num_items = self.cut_into_tiles(&mut args, cargo.cuts);
                let grid = self.grid(num_items);
                steps.push(Step(cargo.kernel, grid, Args::Rows(args.into()), true));
            }
        }
        Ok(steps)
    }

    /// Sets the size of a round's tiles, and gives the waves that it has work for.
    fn cut_into_tiles(&self, args: &mut abi::RowsArgs, cuts: Cuts) -> usize {
        let config = self.call.terms.config;
        let [num_tokens, num_bytes] =
            [args.tokens, args.bytes].map(|it| (it.end - it.begin) as usize);
        let (num_tokens, row_pieces) = (num_tokens.max(1), num_bytes.div_ceil(PIECE_BYTES).max(1));
        let num_pieces = num_tokens * row_pieces;
        let most_tiles = self.pe.heap().size().signal_bytes() / 8 / config.num_ranks;
        // A small call has small tiles, so that it still reaches every compute unit.
        let mut tile_pieces = (num_pieces / self.pe.num_compute_units).clamp(1, TILE_PIECES);
        let (strip_pieces, tile_tokens, num_strips, num_tiles) = loop {
            let strip_pieces = match cuts {
                Cuts::RoundsAndTiles => tile_pieces.min(row_pieces),
                _ => row_pieces,
            };
            let tile_tokens = (tile_pieces / strip_pieces).clamp(1, num_tokens);
            let num_strips = row_pieces.div_ceil(strip_pieces);
            let num_tiles = num_strips * num_tokens.div_ceil(tile_tokens);
            if num_tiles <= most_tiles.max(1) {
                break (strip_pieces, tile_tokens, num_strips, num_tiles);
            }
            tile_pieces *= 2;
        };
        args.strip_bytes = (strip_pieces * PIECE_BYTES) as u64;
        [args.tile_tokens, args.num_strips, args.num_tiles] =
            [tile_tokens, num_strips, num_tiles].map(|count| count as u32);
        let num_checked = self.num_slots().max(config.capacity) / LANES;
        num_checked.max(num_pieces * config.num_ranks.min(TILE_PIECES))
    }
}

/// The values in the first `num_bytes` of a row of numbers.
fn num_columns(array: &DeviceArray<'_>, num_bytes: usize) -> usize {
    (array.shape.row_len()).min(num_bytes.saturating_mul(8) / array.shape.dtype.bits())
}

/// Describes `input`, of which up to `num_bytes` of each row are staged. Without a `float` it is only copied.
fn describe(
    input: &DeviceArray<'_>,
    output: &DeviceArray<'_>,
    float: Option<Float>,
    wire: Option<Wire>,
    num_bytes: usize,
) -> Result<abi::Payload> {
    let wire = wire.filter(|_| float.is_some());
    let staged_row_bytes = match wire {
        None => input.shape.row_bytes()?.min(num_bytes),
        Some(wire) => wire.encoded_bytes(num_columns(input, num_bytes).next_multiple_of(PER_LANE)),
    };
    Ok(abi::Payload {
        input: input.address,
        output: output.address,
        row_bytes: input.shape.row_bytes()? as u64,
        staged_offset: 0,
        staged_row_bytes: aligned(staged_row_bytes) as u64,
        real: match float {
            Some(Float::F16) => Real::F16,
            Some(Float::Bf16) => Real::Bf16,
            Some(Float::F32) => Real::F32,
            Some(Float::F64) => Real::F64,
            None => Real::Bytes,
        } as u32,
        wire: wire.map_or(0, |wire| wire as u32),
        num_rows: 0,
        padding: 0,
        poison: input.shape.dtype.nan_byte().unwrap_or(0).into(),
    })
}

/// Cuts `0..len` into windows of at most `size`. An empty range still takes a round.
fn windows(len: usize, size: usize) -> impl Iterator<Item = Window> {
    (0..len.max(1))
        .step_by(size.max(1))
        .map(move |begin| Window {
            begin: begin as u64,
            end: (begin + size).min(len) as u64,
        })
}
