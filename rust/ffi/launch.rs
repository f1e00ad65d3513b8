//! The identity of one launch of a compiled program, on one device.
//!
//! XLA's run id is not enough. JAX counts it in 32 bits, starting from a hash of the program, so
//! two launches can get the same id. That can even happen in one process and not in its peers.
//!
//! [Sites](super::site) tell such launches apart, because their numbers only grow: with each
//! compilation, and on a GPU with each launch. So a launch also notes how many sites existed when
//! it began. A call with the same run id but a newer site, as after a recompilation, belongs to
//! another launch.

use std::collections::VecDeque;

/// How many launches are remembered. One device never has more than this in progress.
const NUM_REMEMBERED: usize = 32;

/// The launch that a call belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Launch {
    run_id: i64,
    site: u64,
    /// Every site of the launch's program is below this.
    site_bound: u64,
}

impl Launch {
    /// The launch of a call at `site`, while all sites are below `site_bound`.
    pub fn new(run_id: i64, site: u64, site_bound: u64) -> Self {
        Self {
            run_id,
            site,
            site_bound,
        }
    }

    /// The site of the call.
    pub fn site(self) -> u64 {
        self.site
    }

    /// Whether a later call, whose launch is `other`, belongs to this launch.
    pub fn includes(self, other: Self) -> bool {
        self.run_id == other.run_id && other.site < self.site_bound
    }
}

/// The recent launches of one device.
#[derive(Default)]
pub struct Launches(VecDeque<Launch>);

impl Launches {
    /// Notes a call, and returns whether it is the first of its launch.
    pub fn begins(&mut self, launch: Launch) -> bool {
        let is_first = !self.0.iter().any(|known| known.includes(launch));
        if is_first {
            self.0.truncate(NUM_REMEMBERED - 1);
            self.0.push_front(launch);
        }
        is_first
    }
}
