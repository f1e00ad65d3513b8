//! Cuts a call of a verb into rounds of kernel launches.
//!
//! Rows pass through the staging area of the heap. A call that outgrows it is cut into rounds:
//! dispatch by tokens, combine by columns, and the weight gradient by rows, so that no sum is
//! split. A dispatch of which not even one token fits, as of an expert's weights, is cut by bytes too.
//! The cut depends only on what the ranks agree on.

use bytemuck::Zeroable;

use crate::core::codec::Quant;
use crate::core::codec::Wire;
use crate::core::config::MAX_ROWS;
use crate::core::tensor::Float;
use crate::core::verb::Verb;
use crate::gpu::abi::{self, LANES, MAX_PAYLOADS, PER_LANE, PIECE_BYTES, Real, STEP, Window};
use crate::gpu::driver::{Function, Grid, Stream};
use crate::gpu::heap::STAGING_OFFSET;
use crate::gpu::{DeviceArray, Exchange, GpuPe, Rounds};
use crate::{Error, Result};

/// One launch of a kernel, and whether it starts a round.
pub(super) struct Step<'a>(pub &'a Function, pub Grid, pub Args, pub bool);

#[derive(Clone)]
pub(super) enum Args {
    Route(Box<abi::RouteArgs>),
    Dispatch(Box<abi::DispatchArgs>),
    Fetch(Box<abi::FetchArgs>),
}

impl Step<'_> {
    /// # Safety
    ///
    /// As for [`Exchange::begin`].
    pub unsafe fn enqueue(self, rounds: &mut Rounds<'_>, stream: Stream<'_>) -> Result<()> {
        let Self(kernel, grid, args, starts_round) = self;
        let call = rounds.arguments(starts_round);
        // SAFETY: the caller's promise; the planner pairs each kernel with its kind of arguments.
        unsafe {
            match args {
                Args::Route(args) => kernel.launch(stream, grid, &abi::RouteArgs { call, ..*args }),
                Args::Dispatch(args) => {
                    kernel.launch(stream, grid, &abi::DispatchArgs { call, ..*args })
                }
                Args::Fetch(args) => kernel.launch(stream, grid, &abi::FetchArgs { call, ..*args }),
            }
        }
    }
}

pub(super) struct Planner<'a> {
    pub call: Exchange<'a>,
    pub pe: &'a GpuPe,
    pub payloads: &'a [DeviceArray<'a>],
    pub routing: abi::Routing,
}

impl<'a> Planner<'a> {
    pub fn dispatch(&self) -> Result<Vec<Step<'a>>> {
        let (terms, results) = (self.call.terms, self.call.results);
        let config = terms.config;
        let kernels = self.pe.kernels();
        let max_tokens = self.routing.max_tokens as usize;
        let scales = usize::from(config.weighted) * aligned(8 * config.capacity);
        let is_converted = config.weighted || config.wire.is_some();
        let (mut steps, mut paddings) = (Vec::new(), (0..).map(|part| terms.padding_of(part)));
        for (inputs, outputs) in self
            .payloads
            .chunks(MAX_PAYLOADS)
            .zip(results.chunks(MAX_PAYLOADS))
        {
            let mut args = abi::DispatchArgs {
                routing: self.routing,
                weights: self.weights(),
                num_payloads: inputs.len() as u64,
                ..Zeroable::zeroed()
            };
            let mut num_pieces = 0;
            for ((payload, input), output) in args.payloads.iter_mut().zip(inputs).zip(outputs) {
                let float = input.shape.dtype.float().filter(|_| is_converted);
                *payload = describe(input, output, float, config.wire, input.shape.row_len())?;
                payload.padding = paddings.next().unwrap_or(0).into();
                payload.poison |= payload.padding;
                num_pieces = num_pieces.max(match float {
                    Some(_) => input.shape.row_len().div_ceil(STEP),
                    None => input.shape.row_bytes()?.div_ceil(PIECE_BYTES),
                });
            }
            let token_bytes = |payloads: &[abi::Payload]| {
                let staged = payloads.iter().map(|it| it.staged_row_bytes as usize);
                config.num_ranks * staged.sum::<usize>()
            };
            let widest = args
                .payloads
                .iter()
                .map(|it| it.row_bytes)
                .max()
                .unwrap_or(0) as usize;
            let mut num_bytes = widest;
            if !is_converted && self.num_fitting(0, token_bytes(&args.payloads)).is_err() {
                num_bytes = aligned(1)
                    * self.num_fitting(0, aligned(1) * config.num_ranks * inputs.len())?;
                for payload in &mut args.payloads {
                    payload.staged_row_bytes = payload.staged_row_bytes.min(num_bytes as u64);
                }
            }
            for tokens in windows(
                max_tokens,
                self.num_fitting(scales, token_bytes(&args.payloads))?,
            ) {
                let (num_tokens, mut end) = ((tokens.end - tokens.begin) as usize, scales);
                for payload in &mut args.payloads {
                    let size = config.num_ranks * num_tokens * payload.staged_row_bytes as usize;
                    payload.staged_offset = reserve(&mut end, size);
                }
                for bytes in windows(widest, num_bytes) {
                    let args = Args::Dispatch(Box::new(abi::DispatchArgs {
                        tokens,
                        bytes,
                        ..args
                    }));
                    let sending = self.checking_grid(num_tokens * num_pieces);
                    steps.push(Step(&kernels.dispatch_send, sending, args.clone(), true));
                    let receiving = self.grid(config.capacity * num_pieces);
                    steps.push(Step(&kernels.dispatch_receive, receiving, args, false));
                }
            }
        }
        Ok(steps)
    }

    pub fn fetch(&self) -> Result<Vec<Step<'a>>> {
        let (operands, results) = (self.call.operands, self.call.results);
        let terms = self.call.terms;
        let (verb, config, quant) = (terms.verb, terms.config, terms.quant);
        let (kernels, rows) = (self.pe.kernels(), &self.payloads[0]);
        let (width, float) = (rows.shape.row_len(), rows.shape.dtype.float());
        let wire = config.wire.filter(|_| verb == Verb::Combine);
        let payload = |num_columns: usize| -> Result<_> {
            let mut payload = describe(rows, &results[0], float, wire, num_columns)?;
            payload.num_rows = self.call.num_rows.unwrap_or(MAX_ROWS).min(config.capacity) as u32;
            if quant != Quant::None {
                // The direct cast is staged as blocks whose scales are one.
                let layout = if quant == Quant::Fp8DirectCast {
                    Quant::Fp8BlockwiseQuant
                } else {
                    quant
                };
                let num_bytes = layout.encoded_bytes::<u8>(num_columns.next_multiple_of(PER_LANE));
                payload.staged_row_bytes = aligned(num_bytes) as u64;
                payload.wire = Wire::Fp4 as u32 + quant as u32;
            }
            Ok(payload)
        };
        let row_bytes = payload(width)?.staged_row_bytes as usize;

        let (mut num_rows, mut num_columns) = (config.capacity, width);
        if verb == Verb::Dot {
            num_rows = self.num_fitting(0, row_bytes)?;
        } else if self.num_fitting(0, config.capacity * row_bytes).is_err() {
            let step_bytes = payload(width.min(STEP))?.staged_row_bytes as usize;
            num_columns = STEP * self.num_fitting(0, config.capacity * step_bytes)?;
        }
        let mut steps = Vec::new();
        for rows in windows(config.capacity, num_rows) {
            for columns in windows(width, num_columns) {
                let num_columns = (columns.end - columns.begin) as usize;
                let num_steps = num_columns.div_ceil(STEP);
                let (kernel, num_items, factors) = match verb {
                    Verb::Dot => (&kernels.dot, self.num_slots(), operands[2].address),
                    _ => (
                        &kernels.combine[payload(0)?.wire as usize],
                        self.routing.num_tokens as usize * num_steps,
                        self.weights(),
                    ),
                };
                let args = Args::Fetch(Box::new(abi::FetchArgs {
                    call: Zeroable::zeroed(),
                    routing: self.routing,
                    factors,
                    rows,
                    columns,
                    payload: payload(num_columns)?,
                }));
                let (offer, num_pieces) = match quant {
                    Quant::None => (&kernels.offer, num_steps),
                    _ => (&kernels.offer_blockwise, 1),
                };
                let num_offers = (rows.end - rows.begin) as usize * num_pieces;
                steps.push(Step(
                    offer,
                    self.checking_grid(num_offers),
                    args.clone(),
                    true,
                ));
                steps.push(Step(kernel, self.grid(num_items), args, false));
            }
        }
        Ok(steps)
    }

    pub fn num_slots(&self) -> usize {
        self.routing.num_tokens as usize * self.routing.top_k as usize
    }

    fn weights(&self) -> u64 {
        match self.call.terms.config.weighted {
            true => self.call.operands[2].address,
            false => 0,
        }
    }

    pub fn grid(&self, num_items: usize) -> Grid {
        self.pe.kernels().grid(self.call.grid, num_items)
    }

    /// The grid of a kernel that also checks the routing.
    fn checking_grid(&self, num_items: usize) -> Grid {
        self.grid(num_items.max(self.num_slots().max(self.call.terms.config.capacity) / LANES))
    }

    /// How many things of `each` bytes fit in the staging area after `fixed` bytes: at least one.
    pub fn num_fitting(&self, fixed: usize, each: usize) -> Result<usize> {
        let room = self.pe.heap().staging().len();
        if fixed + each <= room {
            return Ok((room - fixed).checked_div(each).unwrap_or(MAX_ROWS));
        }
        let needed = (STAGING_OFFSET + fixed + each).div_ceil(1 << 20);
        Err(Error::Rocm(format!(
            "the call needs a heap of {needed}M on each GPU; raise \
             moeway.configure(heap_size=...) or MOEWAY_HEAP_SIZE before the first call"
        )))
    }
}

/// Describes `input`, of which `num_columns` are staged. Without a `float` it is only copied.
fn describe(
    input: &DeviceArray<'_>,
    output: &DeviceArray<'_>,
    float: Option<Float>,
    wire: Option<Wire>,
    num_columns: usize,
) -> Result<abi::Payload> {
    let wire = wire.filter(|_| float.is_some());
    let staged_row_bytes = match wire {
        None => num_columns * input.shape.dtype.bits() / 8,
        Some(wire) => wire.encoded_bytes(num_columns.next_multiple_of(PER_LANE)),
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

/// Everything in the staging area starts where a lane's widest access can.
fn aligned(num_bytes: usize) -> usize {
    num_bytes.next_multiple_of(16)
}

/// Takes `num_bytes` at `end` of the staging area, and returns their offset.
pub(super) fn reserve(end: &mut usize, num_bytes: usize) -> u64 {
    std::mem::replace(end, *end + aligned(num_bytes)) as u64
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
