//! `moeway.mori`: the dispatch and combine of mori's JAX binding, as adapters over the verbs.
//!
//! mori's dispatch is a route and a dispatch in the rank layout, and its combine is two combines:
//! one of the rows, and one of the weights. Both are methods of an *op*, an `EpDispatchCombineOp`,
//! and the adapters keep each op's routing in between. mori's ranks compile different programs, so
//! their calls are matched by their order.

mod config;
pub mod cpu;
pub mod gpu;
mod history;
mod options;

pub use config::Config;
use options::{COMBINE, DISPATCH, Options, SOURCE};
