//! The drop-in's custom calls on the CPU.
//!
//! Each has the attributes `config` and `options`. Its first operand and last result are XLA
//! tokens, which order it; a program of release 0.1.0 has int32 tickets there. Weights or scales
//! that the caller left out have rows of no elements.
//!
//! | call | operands | results |
//! | --- | --- | --- |
//! | dispatch | rows, ids, weights, scales | the same four, and the count |
//! | combine | rows, weights, and ids that only order it | the first two |
//! | source | the count | the source positions |

use std::sync::atomic::Ordering::SeqCst;

use super::Config;
use super::channel::Channel;
use super::combine::combine;
use super::dispatch::dispatch;
use super::history::{Position, REMEDY};
use crate::core::error::catch_panic;
use crate::core::tensor::{DType, Shape, Tensor, TensorMut, cast, cast_mut};
use crate::ffi::{Buffers, Call, Memory, Target};
use crate::shmem::Pe;
use crate::{Error, Result, ensure, target, threads};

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
                .is_some_and(|ticket| ticket.shape().dtype == DType::TOKEN),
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

/// The shapes of the `count` matrices that follow the ticket.
fn arrays(buffers: &Buffers, count: usize) -> Result<Vec<&Shape>> {
    let shapes = Vec::from_iter(buffers.operands().iter().skip(1).map(|it| it.shape()));
    ensure!(
        shapes.len() == count && shapes.iter().all(|shape| shape.dims.len() == 2),
        "the call takes a ticket and {count} matrices"
    );
    shapes.iter().try_for_each(|it| it.row_bytes().map(drop))?;
    Ok(shapes)
}

fn check_results(buffers: &Buffers, expected: impl Iterator<Item = Shape>) -> Result<()> {
    let ticket = buffers.operands().first().map(|it| it.shape().clone());
    let expected = expected.chain(ticket);
    let found = buffers.results().iter().map(|it| it.shape().clone());
    ensure!(found.eq(expected), "the results do not fit the config");
    Ok(())
}

/// The targets for the CPU platform.
pub fn targets() -> Vec<Target> {
    vec![
        target!("moeway_mori_dispatch", Memory::Host, DISPATCH, |call| {
            let options = Options::read(&call)?;
            options.check_dispatch(call.buffers())?;
            exchange(call, options, DISPATCH, serve_dispatch)
        }),
        target!("moeway_mori_combine", Memory::Host, COMBINE, |call| {
            let options = Options::read(&call)?;
            options.check_combine(call.buffers())?;
            exchange(call, options, COMBINE, serve_combine)
        }),
        target!("moeway_mori_source", Memory::Host, SOURCE, source),
    ]
}

/// Takes the operands and the results but for the tickets, and gives the next ticket.
type Serve =
    fn(&Pe, &Channel, Options, &[Tensor<'_>], &mut [TensorMut<'_>], Position) -> Result<i32>;

/// Runs `serve` on a thread of its own.
fn exchange(call: Call<'_>, options: Options, name: &'static str, serve: Serve) -> Result<()> {
    let (pe, channel) = Channel::of(&options.config)?;
    let run_id = call.run_id()?;
    if channel.is_busy.swap(true, SeqCst) {
        // Another rank may start the two in the other order, and be given the wrong rows.
        let problem = format!("two calls of one rank ran at the same time; {REMEDY}");
        let outcome = pe.team().or_give_up(Err(Error::Invalid(problem)));
        return outcome.map_err(|error| pe.explain(name, error));
    }
    let mut call = call.defer()?;
    threads::spawn(move || {
        let outcome =
            catch_panic(|| with_tickets(serve, &pe, &channel, options, run_id, call.tensors()?));
        let outcome = outcome.map_err(|error| pe.explain(name, error));
        channel.is_busy.store(false, SeqCst);
        // The rest of the program runs on this thread, and must not keep the heap alive.
        drop(pe);
        call.complete_here(outcome);
    });
    Ok(())
}

fn with_tickets(
    serve: Serve,
    pe: &Pe,
    channel: &Channel,
    options: Options,
    run_id: i64,
    (operands, mut results): (Vec<Tensor<'_>>, Vec<TensorMut<'_>>),
) -> Result<()> {
    let ([taken, operands @ ..], [results @ .., given]) = (&operands[..], &mut results[..]) else {
        return Err(unchecked());
    };
    let ticket = cast::<i32>(taken.bytes)?.first().copied();
    let ticket = serve(
        pe,
        channel,
        options,
        operands,
        results,
        Position { run_id, ticket },
    )?;
    cast_mut(given.bytes)?.fill(ticket);
    Ok(())
}

fn serve_dispatch(
    pe: &Pe,
    channel: &Channel,
    Options { config, op, .. }: Options,
    operands: &[Tensor<'_>],
    results: &mut [TensorMut<'_>],
    at: Position,
) -> Result<i32> {
    let (Ok(inputs), [rows, ids, weights, scales, count]) = (operands.try_into(), results) else {
        return Err(unchecked());
    };
    let outputs = [rows, ids, weights, scales].map(|output| &mut *output.bytes);
    let record = |route| channel.history.lock().record(op, config, at, route);
    let route = dispatch(pe, channel, &config, inputs, outputs).inspect_err(|_| {
        record(None);
    })?;
    cast_mut(count.bytes)?.fill(route.sources.len() as i32);
    Ok(record(Some(route)))
}

fn serve_combine(
    pe: &Pe,
    channel: &Channel,
    Options { config, op, .. }: Options,
    operands: &[Tensor<'_>],
    results: &mut [TensorMut<'_>],
    at: Position,
) -> Result<i32> {
    let (Some(&inputs), [rows, weights]) = (operands.first_chunk(), results) else {
        return Err(unchecked());
    };
    let route = channel.history.lock().recall(op, &config, at, true);
    let route = route.as_deref().map_err(Error::clone);
    let outputs = [rows, weights].map(|output| &mut *output.bytes);
    combine(pe, channel, &config, route, inputs, outputs).map(|()| at.ticket.unwrap_or(0))
}

fn serve_source(
    _: &Pe,
    channel: &Channel,
    Options { config, op, .. }: Options,
    operands: &[Tensor<'_>],
    results: &mut [TensorMut<'_>],
    at: Position,
) -> Result<i32> {
    let route = channel.history.lock().recall(op, &config, at, false)?;
    let (given, count) = (
        operands.first().ok_or_else(unchecked)?,
        route.sources.len() as i32,
    );
    let given = cast::<i32>(given.bytes)?;
    ensure!(
        given == [count],
        "it was given the count {given:?}, but the op's latest dispatch received {count} rows"
    );
    let positions = cast_mut::<i32>(results[0].bytes)?;
    positions.fill(-1);
    for (position, [rank, token]) in positions.iter_mut().zip(&route.sources) {
        *position = (rank * config.world_size * config.max_tokens + token) as i32;
    }
    Ok(at.ticket.unwrap_or(0))
}

/// It waits for nobody, so it runs on XLA's thread.
fn source(mut call: Call<'_>) -> Result<()> {
    let options = Options::read(&call)?;
    options.check_source(call.buffers())?;
    let (pe, channel) = Channel::of(&options.config)?;
    let run_id = call.run_id()?;
    with_tickets(
        serve_source,
        &pe,
        &channel,
        options,
        run_id,
        call.tensors()?,
    )
    .map_err(|error| pe.explain(SOURCE, error))
}

fn unchecked() -> Error {
    Error::Internal("the buffers were not checked".into())
}
