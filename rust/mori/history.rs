//! Which dispatch a combine undoes.
//!
//! It is the op's latest. But in a program that release 0.1.0 exported, XLA keeps the order of the
//! calls only within one function, and may interleave two that do not depend on each other. There
//! each call passes on a mark that names the last dispatch of its function, and a combine fails
//! if another function's has come between. Where its function made none, it fails if the launch has
//! left it two to choose from.

use std::collections::VecDeque;
use std::sync::Arc;

use super::Config;
use crate::cpu::reference::Array;
use crate::{Error, Result, ensure};

/// A program that makes a new op for each step must not make the routes pile up.
const MAX_ENTRIES: usize = 1024;

/// What a program must do to keep two calls in order.
pub(super) const REMEDY: &str =
    "calls in different inner functions or loops need a data dependence between them";

/// What one rank keeps of a dispatch, to undo it.
pub(super) struct Route {
    /// The number of the call, which is the same on all ranks.
    pub number: u64,
    /// The rows that the rank received.
    pub count: i32,
    pub source: Array,
    /// The slots of all the tokens that the rank might have had.
    pub slots: Array,
}

struct Dispatch {
    /// The mark that it gave, which is never 0.
    mark: i32,
    /// The mark that it took.
    previous: i32,
    op: i32,
}

/// Where a call stands in its program.
#[derive(Clone, Copy)]
pub(super) struct Position {
    /// Identifies the launch of the program.
    pub run_id: i64,
    /// The mark that the call took, unless a token orders it.
    pub mark: Option<i32>,
}

/// The latest dispatch of an op. It has no route if it failed.
struct Latest {
    mark: i32,
    op: i32,
    config: Config,
    route: Option<Arc<Route>>,
    run_id: i64,
    is_combined: bool,
    /// Whether its launch has made another dispatch of the op that may still await its combine.
    has_rival: bool,
}

/// The recent dispatches of one rank, oldest first.
#[derive(Default)]
pub(super) struct History {
    dispatches: VecDeque<Dispatch>,
    latest: VecDeque<Latest>,
}

impl History {
    /// Records a dispatch of `op`, and gives its mark.
    pub fn record(&mut self, op: i32, config: Config, at: Position, route: Option<Route>) -> i32 {
        let mark = self.dispatches.back().map_or(0, |last| last.mark) % i32::MAX + 1;
        let replaced = self.latest.iter().position(|latest| latest.op == op);
        let replaced = replaced.and_then(|idx| self.latest.remove(idx));
        let is_rival = |it: Latest| it.run_id == at.run_id && (it.has_rival || !it.is_combined);
        let latest = Latest {
            mark,
            op,
            config,
            route: route.map(Arc::new),
            run_id: at.run_id,
            is_combined: false,
            has_rival: replaced.is_some_and(is_rival),
        };
        let dispatch = Dispatch {
            mark,
            previous: at.mark.unwrap_or(0),
            op,
        };
        push(&mut self.latest, latest);
        push(&mut self.dispatches, dispatch);
        mark
    }

    /// The route for a call of `op`. As in mori, an op that has made no dispatch takes that of its
    /// config.
    pub fn recall(
        &mut self,
        op: i32,
        config: &Config,
        at: Position,
        is_combine: bool,
    ) -> Result<Arc<Route>> {
        let named = at.mark.map(|mark| self.named_by(mark, op));
        let alike = self.latest.iter_mut().filter(|it| it.config == *config);
        // Of equals, this takes the last.
        let latest = alike.max_by_key(|latest| latest.op == op);
        let Some((route, latest)) = latest.and_then(|it| Some((it.route.clone()?, it))) else {
            let problem = "the op has made no dispatch, or its latest one failed";
            return Err(Error::Invalid(problem.into()));
        };
        let is_certain = match named {
            None => true,
            Some(Some(mark)) => mark == latest.mark,
            Some(None) => !(latest.has_rival && latest.run_id == at.run_id),
        };
        ensure!(
            is_certain,
            "another dispatch of the op may have come between this call and its own; {REMEDY}"
        );
        latest.is_combined |= is_combine;
        Ok(route)
    }

    /// The mark of the last dispatch of `op` in the function whose call took `mark`.
    fn named_by(&self, mut mark: i32, op: i32) -> Option<i32> {
        for dispatch in self.dispatches.iter().rev() {
            if dispatch.mark == mark {
                if dispatch.op == op {
                    return Some(mark);
                }
                mark = dispatch.previous;
            }
        }
        None
    }
}

fn push<T>(entries: &mut VecDeque<T>, entry: T) {
    if entries.len() == MAX_ENTRIES {
        entries.pop_front();
    }
    entries.push_back(entry);
}
