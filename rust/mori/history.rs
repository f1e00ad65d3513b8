//! Which dispatch a combine undoes.
//!
//! A combine undoes the latest dispatch of its op. That is well defined in new programs, whose
//! calls run in the order written.
//!
//! In a program that release 0.1.0 exported, XLA keeps the order only within one function, so a
//! dispatch from another function can come between a dispatch and its combine. To detect that, each
//! dispatch has a number, its *mark*, which is passed along the calls of its function. A combine
//! fails if its mark is not that of the latest dispatch. If its own function has made no dispatch,
//! it fails if the launch has made two that it could be meant to undo.

use std::collections::VecDeque;

use super::Config;
use crate::{Error, Result, ensure};

/// The most dispatches that are remembered, in case a program makes a new op for each step.
const MAX_ENTRIES: usize = 1024;

/// What a program must do to keep two calls in order.
pub(super) const REMEDY: &str =
    "calls in different inner functions or loops need a data dependence between them";

/// Where a call stands in its program.
#[derive(Clone, Copy)]
pub(super) struct Position {
    /// Identifies the launch of the program.
    pub run_id: i64,
    /// The mark that the call was passed. It is `None` if a token orders the call, or if the host
    /// cannot read the mark.
    pub mark: Option<i32>,
}

/// The latest dispatch of an op.
pub(super) struct Latest<Tables> {
    /// Its mark, which is its number among the rank's dispatches.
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
    /// For each dispatch: its own mark, the mark that it was passed, and its op.
    marks: VecDeque<[i32; 3]>,
}

impl<Tables> History<Tables> {
    /// Records a dispatch of `op`. It counts as failed until the caller clears `has_failed`.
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

    /// Finds the dispatch that a call of `op` refers to. As in mori, an op that has made none uses
    /// the latest one of any op with the same config.
    pub fn recall(
        &mut self,
        op: i32,
        config: &Config,
        at: Position,
    ) -> Result<&mut Latest<Tables>> {
        let named = at.mark.map(|mark| self.named_by(mark, op));
        let alike = self.latest.iter_mut().filter(|it| it.config == *config);
        // Prefer this op's own. Otherwise all tie, and `max_by_key` takes the last, which is the
        // latest.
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

    /// Follows the marks back from `mark`, through the dispatches of one function, to that
    /// function's last dispatch of `op`.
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
