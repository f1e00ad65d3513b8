//! Which dispatch a combine undoes.
//!
//! It is the op's latest. But in a program that release 0.1.0 exported, XLA keeps the order of the
//! calls only within one function, and may interleave two that do not depend on each other. There
//! each call passes on a mark that names the last dispatch of its function, and a combine fails
//! if another function's has come between. A combine whose own function has made no dispatch fails
//! if the launch has made two dispatches of the op, either of which it might be meant to undo.

use std::collections::VecDeque;

use super::Config;
use crate::{Error, Result, ensure};

/// A program that makes a new op for each step must not make the routings pile up.
const MAX_ENTRIES: usize = 1024;

/// What a program must do to keep two calls in order.
pub(super) const REMEDY: &str =
    "calls in different inner functions or loops need a data dependence between them";

/// Where a call stands in its program.
#[derive(Clone, Copy)]
pub(super) struct Position {
    /// Identifies the launch of the program.
    pub run_id: i64,
    /// The mark that the call took, unless a token orders it or the host cannot read it.
    pub mark: Option<i32>,
}

/// The latest dispatch of an op.
pub(super) struct Latest<Tables> {
    /// The mark that it gave. It counts the rank's dispatches.
    pub mark: i32,
    pub op: i32,
    pub config: Config,
    /// Its routing, in the memory of its platform.
    pub tables: Tables,
    pub has_failed: bool,
    pub num_combines: usize,
    /// Whether it replaced a dispatch of the same launch that no combine had undone.
    pub overtook: bool,
    /// Whether its launch has made any other dispatch of the op that may still await its combine.
    has_rival: bool,
    run_id: i64,
}

/// The recent dispatches of one rank, oldest first.
#[derive(Default)]
pub(super) struct History<Tables> {
    pub latest: VecDeque<Latest<Tables>>,
    /// For each dispatch, the mark that it gave, the mark that it took, and its op.
    marks: VecDeque<[i32; 3]>,
}

impl<Tables> History<Tables> {
    /// Records a dispatch of `op`, which has failed until its caller says otherwise.
    pub fn record(
        &mut self,
        op: i32,
        config: Config,
        at: Position,
        tables: Tables,
    ) -> &mut Latest<Tables> {
        let mark = self.marks.back().map_or(0, |last| last[0]) % i32::MAX + 1;
        let replaced = self
            .latest
            .iter()
            .position(|it| (it.op, it.config) == (op, config));
        let replaced = replaced.and_then(|idx| self.latest.remove(idx));
        let replaced = replaced.filter(|it| it.run_id == at.run_id);
        let overtook = replaced.as_ref().is_some_and(|it| it.num_combines == 0);
        let has_rival = overtook || replaced.is_some_and(|it| it.has_rival);
        let (has_failed, num_combines, run_id) = (true, 0, at.run_id);
        push(&mut self.marks, [mark, at.mark.unwrap_or(0), op]);
        push(
            &mut self.latest,
            Latest {
                mark,
                op,
                config,
                tables,
                has_failed,
                num_combines,
                overtook,
                has_rival,
                run_id,
            },
        )
    }

    /// The dispatch for a call of `op`. As in mori, an op that has made none takes the latest of
    /// its config.
    pub fn recall(
        &mut self,
        op: i32,
        config: &Config,
        at: Position,
    ) -> Result<&mut Latest<Tables>> {
        let named = at.mark.map(|mark| self.named_by(mark, op));
        let alike = self.latest.iter_mut().filter(|it| it.config == *config);
        // Of equals, this takes the last.
        let Some(latest) = alike
            .max_by_key(|it| it.op == op)
            .filter(|it| !it.has_failed)
        else {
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
        Ok(latest)
    }

    /// The mark of the last dispatch of `op` in the function whose call took `mark`.
    fn named_by(&self, mut mark: i32, op: i32) -> Option<i32> {
        for &[given, taken, its_op] in self.marks.iter().rev() {
            if given == mark && its_op == op {
                return Some(mark);
            } else if given == mark {
                mark = taken;
            }
        }
        None
    }
}

fn push<T>(entries: &mut VecDeque<T>, entry: T) -> &mut T {
    entries.drain(..entries.len().saturating_sub(MAX_ENTRIES - 1));
    let idx = entries.len();
    entries.push_back(entry);
    &mut entries[idx]
}
