//! `moeway.mori` on a GPU: the verbs in the rank layout, with each op's routing kept on the device.
//!
//! The operands and results are those of the CPU's calls. XLA's token only orders the calls, so
//! nothing is written to it.

use std::any::Any;
use std::sync::Arc;

use super::history::{History, Latest, Position, REMEDY};
use super::{COMBINE, Config, DISPATCH, Options, SOURCE};
use crate::core::codec::Quant;
use crate::core::config::Place;
use crate::core::tensor::{DType, Shape};
use crate::core::verb::{Terms, Verb};
use crate::ffi::{Buffers, Launch, Launches, Target};
use crate::gpu::driver::{Caching, DeviceMemory, Stream};
use crate::gpu::handlers::arrays;
use crate::gpu::shmem::{Tenant, Work};
use crate::gpu::{DeviceArray, Exchange, GpuPe, GridChoice, Members, Session, abi, world};
use crate::{Error, Result, ensure, session_targets};

/// Once the routing tables take this many bytes, a new op reuses those of the oldest op of the same
/// size.
const MAX_TABLE_BYTES: usize = 256 << 20;

/// The device memory of one op's routing: `slots` for all tokens that a rank may have, `source`,
/// `expert`, `group_sizes` and `demand`.
type Tables = Option<Arc<DeviceMemory>>;

/// What the calls of one rank share.
#[derive(Default)]
struct Routes {
    history: History<Tables>,
    /// Every table that was ever made, since freeing one would wait for the GPUs.
    pool: Vec<Arc<DeviceMemory>>,
    /// The marks of the dispatches whose kernels have not yet been checked for a fault.
    unsettled: Vec<i32>,
    launches: Launches,
    num_launches: i64,
}

/// The shape of each table, in order.
fn shapes(config: &Config) -> [Shape; 5] {
    let (slots, rows) = ([config.max_tokens, config.top_k, 2], [config.capacity()]);
    [&slots[..], &rows, &rows, &[1], &[1]].map(|dims| Shape::new(DType::I32, dims))
}

/// The tables of a dispatch, which lie one after another in its memory.
fn tables<'a>(route: &Latest<Tables>, shapes: &'a [Shape; 5]) -> [DeviceArray<'a>; 5] {
    let mut end = route.tables.as_ref().map_or(0, |memory| memory.address());
    shapes.each_ref().map(|shape| {
        let address = end;
        end += shape.num_bytes().unwrap_or_default() as u64;
        DeviceArray { shape, address }
    })
}

impl Tenant for Routes {
    fn settle(&mut self, pe: &GpuPe) -> Result<()> {
        let unsettled = std::mem::take(&mut self.unsettled);
        let (is_combine, mut cause) = match pe.settle() {
            Err(Error::During(verb, cause)) => (verb == Verb::Combine.name(), *cause),
            outcome => return outcome,
        };
        for route in self
            .history
            .latest
            .iter_mut()
            .filter(|it| unsettled.contains(&it.mark))
        {
            (route.has_failed, cause) = (true, route.config.reword(cause));
        }
        Err(cause.during(if is_combine { COMBINE } else { DISPATCH }))
    }
}

impl Routes {
    /// The position of the current call. It counts launches itself, because XLA's run ids may
    /// repeat. It has no mark, because marks are in device memory, which the host cannot read.
    fn position(&self) -> Position {
        Position {
            run_id: self.num_launches,
            mark: None,
        }
    }

    /// Records a dispatch, and gives it routing tables that no other op is using.
    fn record(&mut self, pe: &GpuPe, op: i32, config: Config) -> Result<&mut Latest<Tables>> {
        let num_bytes = shapes(&config).iter().flat_map(Shape::num_bytes).sum();
        let fits = |memory: &Arc<DeviceMemory>| memory.num_bytes() == num_bytes;
        let is_free = |memory: &&Arc<_>| fits(memory) && Arc::strong_count(memory) == 1;
        let (at, latest) = (self.position(), &mut self.history.latest);
        let is_own = |route: &Latest<_>| (route.op, route.config) == (op, config);
        if self.pool.iter().map(|it| it.num_bytes()).sum::<usize>() >= MAX_TABLE_BYTES
            && !latest.iter().any(is_own)
            && let Some(oldest) = latest.iter().position(|it| it.tables.iter().any(fits))
        {
            latest.remove(oldest);
        }
        let route = self.history.record(op, config, at, None);
        route.tables = self.pool.iter().find(is_free).cloned();
        if route.tables.is_none() {
            let memory = Arc::new(DeviceMemory::new(pe.device(), num_bytes, Caching::Cached)?);
            self.pool.push(route.tables.insert(memory).clone());
        }
        self.unsettled.push(route.mark);
        Ok(route)
    }

    fn recall(&mut self, op: i32, config: &Config) -> Result<&mut Latest<Tables>> {
        let (at, place) = (self.position(), Place::rank(config.rank));
        (self.history.recall(op, config, at)).map_err(|error| error.on(place))
    }
}

/// The targets for the ROCm platform and for the emulator.
pub fn targets() -> Vec<Target> {
    [
        session_targets!("mori_dispatch", DISPATCH, |call| Request::read(
            call, dispatch
        )),
        session_targets!("mori_combine", COMBINE, |call| Request::read(call, combine)),
        session_targets!("mori_source", SOURCE, |call| Request::read(call, source)),
    ]
    .concat()
}

/// One of the drop-in's calls. It checks the shapes itself, and its caller must ensure what the
/// caller of [`Work::queue`] must.
type Step = unsafe fn(&Call<'_>, &mut Routes) -> Result<()>;

struct Request(Step, Options);

impl Request {
    fn read(call: &crate::ffi::Call<'_>, step: Step) -> Result<Self> {
        Ok(Self(step, Options::read(call)?))
    }
}

impl Work for Request {
    unsafe fn queue(
        &self,
        session: &Session,
        launch: Launch,
        stream: Stream<'_>,
        buffers: &Buffers,
    ) -> Result<()> {
        let (&Self(step, options), mut tenant) = (self, session.tenant.lock());
        let (pe, config) = (session.pe(), options.config);
        let tenant: &mut dyn Any = &mut **tenant.get_or_insert_with(|| Box::<Routes>::default());
        let routes = tenant.downcast_mut::<Routes>();
        let routes = routes.ok_or_else(|| Error::Internal("the GPU has another tenant".into()))?;
        ensure!(
            (config.rank, config.world_size) == (pe.pe_idx(), pe.num_pes()),
            "the config says rank {} of {}, but this GPU is rank {} of {}",
            config.rank,
            config.world_size,
            pe.pe_idx(),
            pe.num_pes()
        );
        if routes.launches.begins(launch) {
            routes.num_launches += 1;
            routes.settle(pe)?;
        }
        let call = Call {
            pe,
            stream,
            options,
            buffers,
        };
        // SAFETY: the caller's promise.
        unsafe { step(&call, routes) }?;
        match world::is_blocking() {
            true => routes.settle(pe),
            false => Ok(()),
        }
    }
}

struct Call<'a> {
    pe: &'a GpuPe,
    stream: Stream<'a>,
    options: Options,
    buffers: &'a Buffers,
}

impl Call<'_> {
    /// The operands after the token, and the results.
    fn arrays(&self) -> [Vec<DeviceArray<'_>>; 2] {
        [&self.buffers.operands()[1..], self.buffers.results()].map(arrays)
    }

    /// Queues a verb. The last two arguments are those of [`Exchange`].
    ///
    /// # Safety
    ///
    /// As for [`Exchange::run`].
    unsafe fn run(
        &self,
        terms: &Terms,
        [operands, results]: [&[DeviceArray<'_>]; 2],
        num_rows: Option<usize>,
        follows: bool,
    ) -> Result<()> {
        // The overrides size the kernels that move rows.
        let grid = match terms.verb {
            Verb::Route => GridChoice::default(),
            _ => GridChoice::at_most(self.options.block_num, self.options.warp_per_block),
        };
        let exchange = Exchange {
            terms,
            members: Members::InOrder,
            grid,
            num_rows,
            follows,
            operands,
            results,
        };
        // SAFETY: the caller's promise.
        unsafe { exchange.run(self.pe, self.stream) }
    }
}

/// Queues a route, and then a dispatch of the four arrays.
///
/// # Safety
///
/// As for [`Work::queue`].
unsafe fn dispatch(call: &Call<'_>, routes: &mut Routes) -> Result<()> {
    let num_tokens = call.options.check_dispatch(call.buffers)?;
    let (Options { config, op, .. }, [inputs, outputs]) = (call.options, call.arrays());
    let (route, shapes) = (routes.record(call.pe, op, config)?, shapes(&config));
    let [mut slots, source, expert, group_size, demand] = tables(route, &shapes);
    let (own_slots, mut count) = (shapes[0].with_rows(num_tokens), demand);
    (slots.shape, count.address) = (&own_slots, outputs[4].address);
    let tables = [group_size, count, demand, source, expert, slots];
    let operands = [&[source, slots], &inputs[..]].concat();
    let [routing, sending] = [Verb::Route, Verb::Dispatch].map(|verb| config.terms(verb, ""));
    // SAFETY: the caller's promise, and the tables live as long as the session.
    unsafe {
        // Combine gives a result for every token that the rank might have had.
        if num_tokens < config.max_tokens {
            (call.stream).fill(slots.address, -1, 2 * config.max_tokens * config.top_k)?;
        }
        call.run(&routing, [&inputs[1..2], &tables], None, false)?;
        call.run(&sending, [&operands, &outputs[..4]], None, true)?;
    }
    route.has_failed = false;
    Ok(())
}

/// Queues a combine of the rows, and one of the weights if there are any.
///
/// # Safety
///
/// As for [`Work::queue`].
unsafe fn combine(call: &Call<'_>, routes: &mut Routes) -> Result<()> {
    call.options.check_combine(call.buffers)?;
    let (Options { config, op, .. }, [inputs, outputs]) = (call.options, call.arrays());
    let (route, shapes) = (routes.recall(op, &config)?, shapes(&config));
    route.num_combines += 1;
    ensure!(
        call.options.is_in_order || !route.overtook || route.num_combines == 1,
        "two dispatches of the op ran before their two combines; {REMEDY}"
    );
    let [slots, source, ..] = tables(route, &shapes);
    let label = format!("{}, {}", route.mark, outputs[1].shape);
    let mut terms = config.terms(Verb::Combine, &label);
    for ((input, output), follows) in inputs.into_iter().zip(outputs).zip([false, true]) {
        let shape = &input.shape.with_rows(config.capacity());
        let num_rows = input.shape.dims[0];
        let operands = [source, slots, DeviceArray { shape, ..input }];
        if !follows || shape.row_len() > 0 {
            // SAFETY: as in `dispatch`, and no row is read past `num_rows`.
            unsafe { call.run(&terms, [&operands, &[output]], Some(num_rows), follows) }?;
        }
        // The weights travel as they are.
        terms.quant = Quant::None;
    }
    Ok(())
}

/// Queues the kernel that turns `source` into mori's source positions.
///
/// # Safety
///
/// As for [`Work::queue`].
unsafe fn source(call: &Call<'_>, routes: &mut Routes) -> Result<()> {
    call.options.check_source(call.buffers)?;
    let (Options { config, op, .. }, kernels) = (call.options, call.pe.kernels());
    let args = abi::PositionArgs {
        source: tables(routes.recall(op, &config)?, &shapes(&config))[1].address,
        positions: call.buffers.results()[0].address() as u64,
        capacity: config.capacity() as u64,
        num_ranks: config.world_size as u32,
        max_tokens: config.max_tokens as u32,
    };
    let num_waves = config.capacity().div_ceil(abi::LANES);
    let grid = kernels.grid(GridChoice::default(), num_waves);
    // SAFETY: as in `dispatch`.
    unsafe { kernels.positions.launch(call.stream, grid, &args) }
}
