//! Cuts a call of a verb into rounds of kernel launches.
//!
//! Rows pass through the staging area of the heap. A call that outgrows it is cut into rounds:
//! dispatch by tokens, combine by columns, and the weight gradient by rows, so that no sum is
//! split. The cut depends only on what the ranks agree on.

use bytemuck::Zeroable;

use crate::core::codec::Quant;
use crate::core::codec::Wire;
use crate::core::config::{MAX_ROWS, Overflow};
use crate::core::tensor::{DType, Float};
use crate::core::verb::Verb;
use crate::gpu::abi::{
    self, IdType, LANES, MAX_PAYLOADS, PER_LANE, PIECE_BYTES, Real, STEP, Window,
};
use crate::gpu::driver::{Function, Grid, Stream};
use crate::gpu::heap::STAGING_OFFSET;
use crate::gpu::{DeviceArray, Exchange, GpuPe, GridChoice, Rounds};
use crate::{Error, Result};

/// Up to this many slots, one block routes them in one launch.
const SMALL_ROUTE: usize = 2048;

/// One launch of a kernel, and whether it starts a round.
pub(super) struct Step<'a>(&'a Function, Grid, Args, bool);

#[derive(Clone)]
enum Args {
    Route(abi::RouteArgs),
    Dispatch(Box<abi::DispatchArgs>),
    Fetch(abi::FetchArgs),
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
                Args::Route(args) => kernel.launch(stream, grid, &abi::RouteArgs { call, ..args }),
                Args::Dispatch(args) => {
                    kernel.launch(stream, grid, &abi::DispatchArgs { call, ..*args })
                }
                Args::Fetch(args) => kernel.launch(stream, grid, &abi::FetchArgs { call, ..args }),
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
    pub fn route(&self) -> Result<Vec<Step<'a>>> {
        let (operands, results, terms) = (self.call.operands, self.call.results, self.call.terms);
        let (config, grid) = (terms.config, self.call.grid);
        let local = config.num_local_buckets();
        let buckets = local * config.num_ranks;
        let words = buckets * (self.routing.max_tokens as usize).div_ceil(64);
        let sizes = [
            4 * buckets,
            4 * config.capacity,
            8 * words,
            4 * words,
            4 * buckets,
            4 * local,
            4 * local,
        ];
        let mut end = 0;
        let tables = sizes.map(|size| reserve(&mut end, size));
        self.num_fitting(0, end)?;
        let args = abi::RouteArgs {
            call: Zeroable::zeroed(),
            routing: self.routing,
            ids: operands[0].address,
            group_sizes: results[0].address,
            num_rows: results[1].address,
            demand: results[2].address,
            expert: results[4].address,
            tables,
            id_type: match operands[0].shape.dtype {
                DType::U32 => IdType::U32,
                DType::I64 => IdType::I64,
                DType::U64 => IdType::U64,
                _ if terms.skips_bad_ids => IdType::I32InRange,
                _ => IdType::I32,
            } as u32,
            num_experts: config.num_experts as u32,
            experts_per_bucket: (config.num_experts / buckets) as u32,
            buckets_per_rank: local as u32,
            alignment: config.alignment as u32,
            may_drop: (config.on_overflow == Overflow::Drop).into(),
            first_step: 0,
            last_step: abi::ROUTE_STEPS - 1,
        };

        let (kernel, slots) = (&self.pe.kernels().route, self.num_slots());
        let is_small = slots <= SMALL_ROUTE && words.max(config.capacity) <= 8 * SMALL_ROUTE;
        if is_small && grid.num_blocks.is_none() {
            let num_waves = slots
                .max(config.capacity / 8)
                .div_ceil(LANES)
                .clamp(1, abi::MAX_WAVES);
            let one_block = GridChoice {
                num_blocks: Some(1),
                num_waves: grid.num_waves.or(Some(num_waves)),
            };
            let grid = self.pe.kernels().grid(one_block, 1);
            return Ok(vec![Step(kernel, grid, Args::Route(args), true)]);
        }
        let threads = [
            words,
            slots,
            buckets,
            config.num_ranks * LANES,
            slots,
            config.capacity,
        ];
        let steps = (0..).zip(threads).map(|(step, num_threads)| {
            let args = abi::RouteArgs {
                first_step: step,
                last_step: step,
                ..args
            };
            Step(
                kernel,
                self.grid(num_threads.div_ceil(LANES)),
                Args::Route(args),
                step == 0,
            )
        });
        Ok(steps.collect())
    }

    pub fn dispatch(&self) -> Result<Vec<Step<'a>>> {
        let (terms, results) = (self.call.terms, self.call.results);
        let config = terms.config;
        let kernels = self.pe.kernels();
        let max_tokens = self.routing.max_tokens as usize;
        let scales = usize::from(config.weighted) * aligned(8 * config.capacity);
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
            let (mut token_bytes, mut num_pieces) = (0, 0);
            for ((payload, input), output) in args.payloads.iter_mut().zip(inputs).zip(outputs) {
                let is_converted = config.weighted || config.wire.is_some();
                let float = input.shape.dtype.float().filter(|_| is_converted);
                *payload = describe(input, output, float, config.wire, input.shape.row_len())?;
                payload.padding = paddings.next().unwrap_or(0).into();
                payload.poison |= payload.padding;
                token_bytes += config.num_ranks * payload.staged_row_bytes as usize;
                num_pieces = num_pieces.max(match float {
                    Some(_) => input.shape.row_len().div_ceil(STEP),
                    None => input.shape.row_bytes()?.div_ceil(PIECE_BYTES),
                });
            }
            for tokens in windows(max_tokens, self.num_fitting(scales, token_bytes)?) {
                let (num_tokens, mut end) = ((tokens.end - tokens.begin) as usize, scales);
                for payload in &mut args.payloads {
                    let size = config.num_ranks * num_tokens * payload.staged_row_bytes as usize;
                    payload.staged_offset = reserve(&mut end, size);
                }
                let args = Args::Dispatch(Box::new(abi::DispatchArgs { tokens, ..args }));
                let sending = self.checking_grid(num_tokens * num_pieces);
                steps.push(Step(&kernels.dispatch_send, sending, args.clone(), true));
                let receiving = self.grid(config.capacity * num_pieces);
                steps.push(Step(&kernels.dispatch_receive, receiving, args, false));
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
                let args = Args::Fetch(abi::FetchArgs {
                    call: Zeroable::zeroed(),
                    routing: self.routing,
                    factors,
                    rows,
                    columns,
                    payload: payload(num_columns)?,
                });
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

    fn num_slots(&self) -> usize {
        self.routing.num_tokens as usize * self.routing.top_k as usize
    }

    fn weights(&self) -> u64 {
        match self.call.terms.config.weighted {
            true => self.call.operands[2].address,
            false => 0,
        }
    }

    fn grid(&self, num_items: usize) -> Grid {
        self.pe.kernels().grid(self.call.grid, num_items)
    }

    /// The grid of a kernel that also checks the routing.
    fn checking_grid(&self, num_items: usize) -> Grid {
        self.grid(num_items.max(self.num_slots().max(self.call.terms.config.capacity) / LANES))
    }

    /// How many things of `each` bytes fit in the staging area after `fixed` bytes: at least one.
    fn num_fitting(&self, fixed: usize, each: usize) -> Result<usize> {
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
fn reserve(end: &mut usize, num_bytes: usize) -> u64 {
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
