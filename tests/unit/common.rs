//! What several modules of tests start from.

use moeway::core::config::{Config, Layout, Overflow, Planning};
use proptest::test_runner::{self, RngSeed};

/// Property tests draw the same cases on every run.
pub fn seeded(cases: u32) -> test_runner::Config {
    test_runner::Config {
        cases,
        rng_seed: RngSeed::Fixed(0),
        failure_persistence: None,
        ..Default::default()
    }
}

/// One group in the expert layout, which drops what does not fit.
pub fn config(num_ranks: usize, num_experts: usize, capacity: usize) -> Config {
    Config {
        num_ranks,
        num_groups: 1,
        num_experts,
        capacity,
        alignment: 1,
        layout: Layout::Expert,
        on_overflow: Overflow::Drop,
        weighted: false,
        wire: None,
        rounds_twice: false,
        with_products: false,
        planning: Planning::PLAIN,
    }
}
