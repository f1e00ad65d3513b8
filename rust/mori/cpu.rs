//! `moeway.mori` on the CPU. Each verb is a collective call of the rank's [`Pe`].

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::history::{History, Position, REMEDY};
use super::{COMBINE, Config, DISPATCH, Options, SOURCE};
use crate::core::codec::Quant;
use crate::core::error::catch_panic;
use crate::core::plan::{NOWHERE, Slot};
use crate::core::tensor::{DType, Tensor, TensorMut, cast, cast_mut};
use crate::core::verb::route_result::{NUM_ROWS, SLOTS, SOURCE as SOURCE_TABLE};
use crate::core::verb::{Terms, Verb};
use crate::cpu::exchange::{Exchange, Part};
use crate::cpu::reference::Array;
use crate::ffi::{Call, Memory, Target};
use crate::peers::Meeting;
use crate::peers::topology::Topology;
use crate::shmem::Pe;
use crate::{Error, Result, ensure, target};

/// The targets for the CPU platform.
pub fn targets() -> Vec<Target> {
    vec![
        target!("moeway_mori_dispatch", Memory::Host, DISPATCH, |call| {
            let rank = Rank::of(&call)?;
            rank.options.check_dispatch(call.buffers())?;
            rank.defer(call, DISPATCH, Rank::dispatch)
        }),
        target!("moeway_mori_combine", Memory::Host, COMBINE, |call| {
            let rank = Rank::of(&call)?;
            rank.options.check_combine(call.buffers())?;
            rank.defer(call, COMBINE, Rank::combine)
        }),
        // It waits for nobody, so it runs on XLA's thread.
        target!("moeway_mori_source", Memory::Host, SOURCE, |mut call| {
            let rank = Rank::of(&call)?;
            rank.options.check_source(call.buffers())?;
            rank.serve(call.tensors()?, SOURCE, Rank::source)
        }),
    ]
}

/// What is kept of a dispatch: its number among the PE's collective calls, which is the same on all
/// ranks, and the results of its route. The `slots` among those are in the form that combine takes.
type Route = (u64, Vec<Array>);

/// What the calls of one PE share.
#[derive(Default)]
struct State {
    /// Whether a dispatch or a combine is under way.
    is_busy: AtomicBool,
    history: Mutex<History<Arc<Route>>>,
}

/// One rank in one call.
struct Rank {
    pe: Arc<Pe>,
    state: Arc<State>,
    options: Options,
    run_id: i64,
}

type Results<'a> = Vec<TensorMut<'a>>;
/// The work of one call. It takes the operands and results without XLA's tokens, and returns the
/// [`Position::mark`] for the next call.
type Step = fn(&Rank, &[Tensor<'_>], Results<'_>, Position) -> Result<i32>;

impl Rank {
    /// Finds the PE of this process that the call's config names.
    fn of(call: &Call<'_>) -> Result<Self> {
        static STATES: Mutex<Vec<(Weak<Pe>, Arc<State>)>> = Mutex::new(Vec::new());
        let (options, mut pes) = (Options::read(call)?, Pe::live());
        let Config {
            rank, world_size, ..
        } = options.config;
        pes.retain(|pe| (pe.my_pe(), pe.n_pes()) == (rank, world_size));
        ensure!(
            pes.len() == 1,
            "the config says rank {rank} of {world_size}, but this process has {} such ranks; \
             call mori.jax.shmem_init_attr({rank}, {world_size}) once",
            pes.len()
        );
        let (pe, mut states) = (pes.remove(0), STATES.lock());
        states.retain(|(owner, _)| owner.strong_count() > 0);
        let found = states
            .iter()
            .position(|(owner, _)| owner.as_ptr() == Arc::as_ptr(&pe));
        let idx = found.unwrap_or_else(|| {
            states.push((Arc::downgrade(&pe), Arc::default()));
            states.len() - 1
        });
        Ok(Self {
            pe,
            state: states[idx].1.clone(),
            options,
            run_id: call.run_id()?,
        })
    }

    /// Runs `step` on a thread of its own.
    fn defer(self, call: Call<'_>, name: &'static str, step: Step) -> Result<()> {
        if self.state.is_busy.swap(true, SeqCst) {
            // Another rank may start the two calls in the other order, and be given the wrong rows.
            let problem = format!("two calls of one rank ran at the same time; {REMEDY}");
            let outcome = self.pe.team().or_give_up(Err(Error::Invalid(problem)));
            return outcome.map_err(|error| self.pe.explain(name, error));
        }
        call.run_later(move |call| {
            // A panic must free the rank too, or the next call would be blamed for overlapping.
            let outcome = catch_panic(|| self.serve(call.tensors()?, name, step));
            self.state.is_busy.store(false, SeqCst);
            outcome
        })
    }

    /// Runs `step` on buffers whose shapes have been checked.
    fn serve(
        &self,
        (operands, mut results): (Vec<Tensor<'_>>, Results<'_>),
        name: &'static str,
        step: Step,
    ) -> Result<()> {
        ensure!(operands.len() > 1, "the call has no operand but its token");
        let mark = cast::<i32>(operands[0].bytes)?.first().copied();
        let given = results.remove(results.len() - 1);
        let run_id = self.run_id;
        let outcome = step(self, &operands[1..], results, Position { run_id, mark });
        cast_mut(given.bytes)?.fill(outcome.map_err(|error| self.pe.explain(name, error))?);
        Ok(())
    }

    /// Makes one call of a verb, and gives its number.
    fn run(&self, terms: Terms, operands: Vec<Tensor<'_>>, results: Results<'_>) -> Result<u64> {
        let (team, device_idx) = (self.pe.team(), self.pe.my_pe());
        let parts = vec![Part {
            device_idx,
            operands,
            results,
        }];
        team.in_turn(|id| {
            Exchange::run(terms, parts, Some(Meeting::of_all(team, id))).map(|()| id.launch)
        })
    }

    fn dispatch(&self, inputs: &[Tensor<'_>], outputs: Results<'_>, at: Position) -> Result<i32> {
        let (outcome, Options { config, op, .. }) = (self.send(inputs, outputs), self.options);
        let mut history = self.state.history.lock();
        let latest = history.record(op, config, at, Arc::default());
        (latest.tables, latest.has_failed) = (Arc::new(outcome?), false);
        Ok(latest.mark)
    }

    /// Routes and dispatches.
    fn send(&self, inputs: &[Tensor<'_>], mut outputs: Results<'_>) -> Result<Route> {
        let (config, ids, count) = (self.options.config, inputs[1], outputs.remove(4));
        let [rows, weights, scales] = [0, 2, 3].map(|idx| inputs[idx].shape.with_rows(1));
        let call = format!("dispatch of rows {rows}, weights {weights} and scales {scales}");
        let terms = config.terms(Verb::Route, &call);
        let shapes = Verb::Route.result_shapes(&terms.config, &[ids.shape])?.1;
        let mut tables = Vec::from_iter(shapes.into_iter().map(Array::zeros));
        let results = tables.iter_mut().map(Array::tensor_mut).collect();
        (self.run(terms, vec![ids], results)).map_err(|error| config.reword(error))?;
        let routing = [SOURCE_TABLE, SLOTS].map(|idx| tables[idx].tensor());
        let operands = [&routing, inputs].concat();
        let number = self.run(config.terms(Verb::Dispatch, &call), operands, outputs)?;
        count.bytes.copy_from_slice(tables[NUM_ROWS].bytes());
        tables[SLOTS] = self.for_combine(cast(tables[SLOTS].bytes())?)?;
        Ok((number, tables))
    }

    /// The dispatch that a call refers to.
    fn recall(&self, at: Position, is_combine: bool) -> Result<Arc<Route>> {
        let mut history = self.state.history.lock();
        let latest = history.recall(self.options.op, &self.options.config, at)?;
        latest.num_combines += usize::from(is_combine);
        Ok(latest.tables.clone())
    }

    /// Rearranges a route's `slots` for combine. They are padded to the most tokens that a rank may
    /// have, since combine returns that many sums. Each token's slots are sorted so that its own
    /// host's rows are added first, and then each other host's sum in turn.
    fn for_combine(&self, slots: &[Slot]) -> Result<Array> {
        let (config, heap) = (self.options.config, self.pe.team().heap());
        let (max_tokens, top_k) = (config.max_tokens, config.top_k);
        let hosts = (0..config.world_size).map(|peer| Ok(heap.card(peer)?.host));
        let topology = Topology::new(hosts.collect::<Result<Vec<_>>>()?);
        let (mut slots, own_host) = (slots.to_vec(), topology.host_of(config.rank));
        let other_host = |&slot: &Slot| topology.host_of_slot(slot).filter(|&it| it != own_host);
        for slots in slots.chunks_mut(top_k) {
            slots.sort_by_key(other_host);
        }
        slots.resize(max_tokens * top_k, NOWHERE);
        Ok(Array::of(DType::I32, &[max_tokens, top_k, 2], &slots))
    }

    fn combine(&self, inputs: &[Tensor<'_>], outputs: Results<'_>, at: Position) -> Result<i32> {
        // The other ranks are waiting in the call, and get the error too.
        let team = self.pe.team();
        let share = |error: Error| team.agree_or_fail(Err(error.clone())).and(Err(error));
        let (number, tables) = &*self.recall(at, true).or_else(share)?;
        let [rows, weights] = [0, 1].map(|idx| inputs[idx].shape.with_rows(1));
        let call = format!("combine of rows {rows} and weights {weights}, to undo call {number}");
        let mut terms = self.options.config.terms(Verb::Combine, &call);
        for (&input, output) in inputs.iter().zip(outputs) {
            // The verb reads only the rows in use, and checks that the operand has those.
            let shape = &input.shape.with_rows(terms.config.capacity);
            let (source, slots) = (tables[SOURCE_TABLE].tensor(), tables[SLOTS].tensor());
            if shape.row_len() > 0 {
                let operands = vec![source, slots, Tensor { shape, ..input }];
                self.run(terms.clone(), operands, vec![output])?;
            }
            // The weights travel as they are.
            terms.quant = Quant::None;
        }
        Ok(at.mark.unwrap_or(0))
    }

    fn source(&self, inputs: &[Tensor<'_>], mut outputs: Results<'_>, at: Position) -> Result<i32> {
        let (config, tables) = (self.options.config, &self.recall(at, false)?.1);
        let given = cast::<i32>(inputs[0].bytes)?;
        let count = tables[NUM_ROWS].values::<i32>()[0];
        ensure!(
            given == [count],
            "it was given the count {given:?}, but the op's latest dispatch received {count} rows"
        );
        let (max_tokens, world_size) = (config.max_tokens as i32, config.world_size as i32);
        let sources = tables[SOURCE_TABLE].values::<i32>();
        for (position, &source) in cast_mut(outputs[0].bytes)?.iter_mut().zip(sources) {
            // `source` is `rank * max_tokens + token`, and mori's position is `rank * world_size *
            // max_tokens + token`. Padding stays -1.
            *position = (source.max(0) / max_tokens) * (world_size - 1) * max_tokens + source;
        }
        Ok(at.mark.unwrap_or(0))
    }
}
