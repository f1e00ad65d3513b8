//! `moeway.mori` on a GPU: the verbs in the rank layout, with each op's routing kept on the device.
//!
//! The operands and results are those of the CPU's calls. A token only orders them, so none is
//! written.

use std::any::Any;
use std::collections::VecDeque;

use super::{Config, Options};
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

/// Past either bound, a new op takes over the tables of the oldest one of the same size.
const MAX_ROUTES: usize = 1024;
const MAX_ROUTE_BYTES: usize = 256 << 20;

/// One of the drop-in's calls.
#[derive(Clone, Copy)]
enum Step {
    /// `dispatch`.
    Dispatch,
    /// `combine`.
    Combine,
    /// `get_dispatch_src_token_pos`.
    Source,
}

impl Step {
    /// The call, as messages name it.
    const fn name(self) -> &'static str {
        match self {
            Self::Dispatch => super::DISPATCH,
            Self::Combine => super::COMBINE,
            Self::Source => super::SOURCE,
        }
    }
}

/// What the calls of one rank share.
#[derive(Default)]
struct Routes {
    /// Oldest first.
    latest: VecDeque<Route>,
    num_dispatches: u64,
    /// The dispatches up to this one are known to have worked, or have been marked.
    num_settled: u64,
    launches: Launches,
}

/// The latest dispatch of an op.
struct Route {
    op: i32,
    config: Config,
    /// Its number, which is the same on all ranks, unless it failed.
    stamp: Option<u64>,
    num_combines: usize,
    /// Whether it replaced a dispatch of the same launch that no combine had undone.
    overtook: bool,
    /// `slots` for all tokens that a rank may have, `source`, `expert`, and two counts.
    tables: DeviceMemory,
}

impl Route {
    /// The shape of each table, in order.
    fn shapes(config: &Config) -> [Shape; 5] {
        let (slots, rows) = ([config.max_tokens, config.top_k, 2], [config.capacity()]);
        [&slots[..], &rows, &rows, &[1], &[1]].map(|dims| Shape::new(DType::I32, dims))
    }

    fn tables<'a>(&self, shapes: &'a [Shape; 5]) -> [DeviceArray<'a>; 5] {
        let mut end = self.tables.address();
        shapes.each_ref().map(|shape| {
            let address = end;
            end += shape.num_bytes().unwrap_or_default() as u64;
            DeviceArray { shape, address }
        })
    }
}

impl Tenant for Routes {
    fn settle(&mut self, pe: &GpuPe) -> Result<()> {
        let first = std::mem::replace(&mut self.num_settled, self.num_dispatches) + 1;
        let Err(error) = pe.settle() else {
            return Ok(());
        };
        let mut failed = self
            .latest
            .iter_mut()
            .filter(|route| route.stamp >= Some(first))
            .peekable();
        let config = failed.peek().map(|route| route.config);
        failed.for_each(|route| route.stamp = None);
        let Error::During(verb, cause) = error else {
            return Err(error);
        };
        let cause = match (*cause, config) {
            (Error::Overflow { place, demand, .. }, Some(config)) => {
                config.overflow(place.rank, demand)
            }
            (cause, _) => cause,
        };
        let step = if verb == Verb::Combine.name() {
            Step::Combine
        } else {
            Step::Dispatch
        };
        Err(cause.during(step.name()))
    }
}

impl Routes {
    /// Gives `op` tables for a new dispatch. Freeing memory would wait for the GPUs, so none is.
    fn begin(&mut self, pe: &GpuPe, op: i32, config: Config) -> Result<&mut Route> {
        let num_bytes = Route::shapes(&config)
            .iter()
            .flat_map(Shape::num_bytes)
            .sum();
        let held: usize = self
            .latest
            .iter()
            .map(|route| route.tables.num_bytes())
            .sum();
        let is_full = self.latest.len() >= MAX_ROUTES || held >= MAX_ROUTE_BYTES;
        let fits = |route: &Route| route.tables.num_bytes() == num_bytes;
        let own = self
            .latest
            .iter()
            .position(|route| route.op == op && fits(route));
        let is_open =
            |route: &Route| route.stamp > Some(self.num_settled) && route.num_combines == 0;
        let overtook = own.is_some_and(|idx| is_open(&self.latest[idx]));
        let reused = own.or_else(|| self.latest.iter().position(fits).filter(|_| is_full));
        let tables = match reused.and_then(|idx| self.latest.remove(idx)) {
            Some(route) => route.tables,
            None => DeviceMemory::new(pe.device(), num_bytes, Caching::Cached)?,
        };
        self.num_dispatches += 1;
        self.latest.push_back(Route {
            op,
            config,
            stamp: None,
            num_combines: 0,
            overtook,
            tables,
        });
        let last = self.latest.len() - 1;
        Ok(&mut self.latest[last])
    }

    /// The latest dispatch of `op`. As in mori, an op that has made none takes that of its config.
    fn recall(&mut self, op: i32, config: &Config) -> Result<&mut Route> {
        let is_alike = |route: &Route| route.config == *config;
        let own = self
            .latest
            .iter()
            .rposition(|route| is_alike(route) && route.op == op);
        match own.or_else(|| self.latest.iter().rposition(is_alike)) {
            Some(idx) if self.latest[idx].stamp.is_some() => Ok(&mut self.latest[idx]),
            _ => Err(Error::Invalid(
                "the op has made no dispatch, or its latest one failed".into(),
            )
            .on(Place::rank(config.rank))),
        }
    }
}

/// The targets for the ROCm platform and for the emulator.
pub fn targets() -> Vec<Target> {
    macro_rules! step {
        ($name:literal, $step:expr) => {
            session_targets!($name, $step.name(), |call| Options::read(call)
                .map(|it| ($step, it)))
        };
    }
    [
        step!("mori_dispatch", Step::Dispatch),
        step!("mori_combine", Step::Combine),
        step!("mori_source", Step::Source),
    ]
    .concat()
}

impl Work for (Step, Options) {
    unsafe fn queue(
        &self,
        session: &Session,
        launch: Launch,
        stream: Stream<'_>,
        buffers: &Buffers,
    ) -> Result<()> {
        let ((step, options), mut tenant) = (*self, session.tenant.lock());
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
            routes.settle(pe)?;
        }
        let call = Call {
            pe,
            stream,
            options,
            buffers,
        };
        // SAFETY: the caller's promise.
        unsafe {
            match step {
                Step::Dispatch => call.dispatch(routes),
                Step::Combine => call.combine(routes),
                Step::Source => call.source(routes),
            }
        }?;
        match world::is_blocking() {
            true => routes.settle(pe),
            false => Ok(()),
        }
    }
}

/// Each method needs what [`Work::queue`] does, and checks the shapes itself.
struct Call<'a> {
    pe: &'a GpuPe,
    stream: Stream<'a>,
    options: Options,
    buffers: &'a Buffers,
}

impl Call<'_> {
    unsafe fn dispatch(&self, routes: &mut Routes) -> Result<()> {
        let Options { config, op, .. } = self.options;
        let num_tokens = self.options.check_dispatch(self.buffers)?;
        let (inputs, outputs) = (
            arrays(&self.buffers.operands()[1..]),
            arrays(self.buffers.results()),
        );
        let (stamp, shapes) = (routes.num_dispatches + 1, Route::shapes(&config));
        let route = routes.begin(self.pe, op, config)?;
        let [all_slots, source, expert, group_size, demand] = route.tables(&shapes);
        let own_slots = shapes[0].with_rows(num_tokens);
        let slots = DeviceArray {
            shape: &own_slots,
            ..all_slots
        };
        let count = DeviceArray {
            address: outputs[4].address,
            ..demand
        };
        // SAFETY: the caller's promise, and the tables live as long as the session.
        unsafe {
            // Combine gives a result for every token that the rank might have had.
            if num_tokens < config.max_tokens {
                self.stream
                    .fill(slots.address, -1, 2 * config.max_tokens * config.top_k)?;
            }
            let tables = [group_size, count, demand, source, expert, slots];
            let (route, dispatch) = (
                config.terms(Verb::Route, ""),
                config.terms(Verb::Dispatch, ""),
            );
            self.enqueue(self.exchange(&route, &inputs[1..2], &tables))?;
            let operands = [&[source, slots], &inputs[..]].concat();
            self.enqueue(Exchange {
                follows: true,
                ..self.exchange(&dispatch, &operands, &outputs[..4])
            })?;
        }
        route.stamp = Some(stamp);
        Ok(())
    }

    unsafe fn combine(&self, routes: &mut Routes) -> Result<()> {
        let Options { config, op, .. } = self.options;
        self.options.check_combine(self.buffers)?;
        let (inputs, outputs) = (
            arrays(&self.buffers.operands()[1..]),
            arrays(self.buffers.results()),
        );
        let (route, shapes) = (routes.recall(op, &config)?, Route::shapes(&config));
        route.num_combines += 1;
        ensure!(
            self.options.is_in_order || !route.overtook || route.num_combines == 1,
            "two dispatches of the op ran before their two combines; calls in different inner \
             functions or loops need a data dependence between them"
        );
        let [slots, source, ..] = route.tables(&shapes);
        let mut terms = config.terms(
            Verb::Combine,
            &format!("{:?}, {}", route.stamp, outputs[1].shape),
        );
        for ((input, output), follows) in inputs.into_iter().zip(outputs).zip([false, true]) {
            let shape = &input.shape.with_rows(config.capacity());
            let (operands, results) = ([source, slots, DeviceArray { shape, ..input }], [output]);
            if !follows || shape.row_len() > 0 {
                let (num_rows, exchange) = (
                    Some(input.shape.dims[0]),
                    self.exchange(&terms, &operands, &results),
                );
                // SAFETY: as in `dispatch`, and no row is read past `num_rows`.
                unsafe {
                    self.enqueue(Exchange {
                        num_rows,
                        follows,
                        ..exchange
                    })
                }?;
            }
            // The weights travel as they are.
            terms.quant = Quant::None;
        }
        Ok(())
    }

    unsafe fn source(&self, routes: &mut Routes) -> Result<()> {
        let Options { config, op, .. } = self.options;
        self.options.check_source(self.buffers)?;
        let args = abi::PositionArgs {
            source: routes.recall(op, &config)?.tables(&Route::shapes(&config))[1].address,
            positions: self.buffers.results()[0].address() as u64,
            capacity: config.capacity() as u64,
            num_ranks: config.world_size as u32,
            max_tokens: config.max_tokens as u32,
        };
        let kernels = self.pe.kernels();
        let grid = kernels.grid(
            GridChoice::default(),
            config.capacity().div_ceil(abi::LANES),
        );
        // SAFETY: as in `dispatch`.
        unsafe { kernels.positions.launch(self.stream, grid, &args) }
    }

    fn exchange<'b>(
        &self,
        terms: &'b Terms,
        operands: &'b [DeviceArray<'b>],
        results: &'b [DeviceArray<'b>],
    ) -> Exchange<'b> {
        Exchange {
            terms,
            members: Members::InOrder,
            // The overrides size the kernels that move rows.
            grid: match terms.verb {
                Verb::Route => GridChoice::default(),
                _ => GridChoice::at_most(self.options.block_num, self.options.warp_per_block),
            },
            num_rows: None,
            follows: false,
            operands,
            results,
        }
    }

    unsafe fn enqueue(&self, exchange: Exchange<'_>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { exchange.begin(self.pe, self.stream) }?.finish()
    }
}
