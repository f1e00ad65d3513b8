//! A call of a verb as a list of kernel launches, and what every verb's planner needs.

use crate::core::config::MAX_ROWS;
use crate::gpu::driver::{Function, Grid};
use crate::gpu::{DeviceArray, Exchange, GpuPe, HeapSize, Rounds, abi};
use crate::{Error, Result};

/// A call that runs beside other work takes one in this many compute units. mori fills the links
/// of an MI300X with about as many blocks.
const BESIDE_SHARE: usize = 4;

/// One launch of a kernel, and whether it starts a round.
pub(super) struct Step<'a>(pub &'a Function, pub Grid, pub Args, pub bool);

pub(super) enum Args {
    Route(Box<abi::RouteArgs>),
    Rows(Box<abi::RowsArgs>),
}

impl Step<'_> {
    /// # Safety
    ///
    /// As for [`Exchange::run`].
    pub unsafe fn enqueue(self, rounds: &mut Rounds<'_>) -> Result<()> {
        let Self(kernel, grid, args, starts_round) = self;
        let (call, stream) = (rounds.arguments(starts_round), rounds.stream());
        // SAFETY: the caller's promise; the planner pairs each kernel with its kind of arguments.
        unsafe {
            match args {
                Args::Route(args) => kernel.launch(stream, grid, &abi::RouteArgs { call, ..*args }),
                Args::Rows(args) => kernel.launch(stream, grid, &abi::RowsArgs { call, ..*args }),
            }
        }
    }
}

pub(super) struct Planner<'a> {
    pub call: Exchange<'a>,
    pub pe: &'a GpuPe,
    pub is_beside: bool,
    pub payloads: &'a [DeviceArray<'a>],
    pub routing: abi::Routing,
}

impl Planner<'_> {
    pub fn num_slots(&self) -> usize {
        self.routing.num_tokens as usize * self.routing.top_k as usize
    }

    /// The grid for `num_items` pieces of work of a wave each.
    pub fn grid(&self, num_items: usize) -> Grid {
        let mut grid = self.pe.kernels().grid(self.call.grid, num_items);
        if self.is_beside {
            let share = self.pe.num_compute_units.div_ceil(BESIDE_SHARE);
            grid.num_blocks = grid.num_blocks.min(share as u32);
        }
        grid
    }

    /// How many things of `each` bytes fit in a staging area after `fixed` bytes: at least one.
    pub fn num_fitting(&self, fixed: usize, each: usize) -> Result<usize> {
        let room = self.pe.heap().size().room();
        if fixed + each <= room {
            return Ok((room - fixed).checked_div(each).unwrap_or(MAX_ROWS));
        }
        let needed = HeapSize::exchange_with_room(fixed + each).div_ceil(1 << 20);
        Err(Error::Rocm(format!(
            "the call needs a heap of {needed}M on each GPU; raise \
             moeway.configure(heap_size=...) or MOEWAY_HEAP_SIZE before the first call"
        )))
    }
}

/// Everything in a staging area starts where a lane's widest access can.
pub(super) fn aligned(num_bytes: usize) -> usize {
    num_bytes.next_multiple_of(16)
}

/// Takes `num_bytes` at `end` of the staging area, and returns their offset.
pub(super) fn reserve(end: &mut usize, num_bytes: usize) -> u64 {
    std::mem::replace(end, *end + aligned(num_bytes)) as u64
}
