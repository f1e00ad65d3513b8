//! Spares, placements, trims and flagged faults give the plan of the CPU back end.

use fastrand::Rng;
use moeway::core::config::{Config, Overflow, Planning};
use moeway::core::plan::NAN_PRIORITY;
use moeway::core::tensor::{DType, Float};
use moeway::core::verb::{Terms, Verb};
use moeway::cpu::reference;

use crate::cluster::*;
use crate::faults::assert_recovers;

const HEAP: usize = 4 << 20;

/// Any options, with a capacity near the mean load of `num_slots` a rank.
fn random_config(rng: &mut Rng, num_ranks: usize, num_slots: usize, max_groups: usize) -> Config {
    let (alignment, num_rounds, groups_per_rank) = (
        rng.usize(1..=3),
        rng.usize(1..=2),
        rng.usize(1..=max_groups),
    );
    let [num_spares, num_placed] = [
        [0, 0],
        [groups_per_rank, 0],
        [groups_per_rank, 0],
        [0, groups_per_rank],
    ][rng.usize(0..4)];
    let num_experts = match num_spares + num_placed {
        0 => num_ranks * groups_per_rank,
        _ => rng.usize(1..=num_ranks * max_groups),
    };
    let on_overflow = [Overflow::Error, Overflow::Drop, Overflow::Trim][rng.usize(0..3)];
    let capacity = rng.usize(0..=num_slots / alignment + 1) * alignment * num_rounds;
    Config {
        alignment,
        on_overflow,
        planning: Planning {
            num_spares,
            num_placed,
            num_rounds,
            prioritised: on_overflow != Overflow::Drop && rng.bool(),
            flags_faults: on_overflow == Overflow::Error || rng.bool(),
            reports: true,
        },
        ..config(num_ranks, num_experts, capacity)
    }
}

#[test]
fn random_options_give_the_cpus_plan_in_one_block_and_on_a_grid() {
    let (mut cluster, mut rng) = (Cluster::new(5, HEAP), Rng::with_seed(1));
    for idx in 0..80 {
        cluster.grid.num_blocks = (idx % 4 == 0).then_some(2);
        let (num_ranks, num_tokens, top_k) = (rng.usize(1..=5), rng.usize(0..40), rng.usize(0..5));
        let config = random_config(&mut rng, num_ranks, num_tokens * top_k, 4);
        cluster.check(
            Verb::Route,
            config,
            &random_ids(&mut rng, &config, num_tokens, top_k),
        );
    }
}

#[test]
fn groups_and_shares_are_not_limited_to_one_wave() {
    let (cluster, mut rng) = (Cluster::new(3, HEAP), Rng::with_seed(2));
    for max_groups in [1, 2, 150, 150].repeat(2) {
        let config = random_config(&mut rng, 3, 700, max_groups);
        cluster.check(Verb::Route, config, &random_ids(&mut rng, &config, 300, 3));
    }
}

#[test]
fn lenders_and_senders_are_not_limited_to_one_wave() {
    let (mut cluster, mut rng) = (Cluster::new(67, 1 << 20), Rng::with_seed(3));
    cluster.grid.num_waves = Some(1);
    let mut config = Config {
        on_overflow: Overflow::Trim,
        ..config(67, 70, 6)
    };
    config.planning.num_spares = 1;
    cluster.check(Verb::Route, config, &random_ids(&mut rng, &config, 2, 4));
}

#[test]
fn every_verb_follows_a_plan_with_spares() {
    let (cluster, mut rng) = (Cluster::new(3, HEAP), Rng::with_seed(4));
    let mut config = config(3, 7, 15);
    config.planning.num_spares = 3;
    cluster.check_all(&mut rng, config, (5, 3), Float::Bf16, 70);
}

/// The ids, placement and priorities of two ranks, with entry `idx` of one operand set to `value`.
fn spoilt(rank: usize, operand: usize, idx: usize, value: i32) -> PerRank {
    let mut words = [[[0, 1, 1, 2], [0, 1, 2, 0], [5, 6, 7, 8]]; 2];
    words[rank][operand][idx] = value;
    let arrays = |own: [[i32; 4]; 3]| own.map(|it| Array::of(DType::I32, &[2, 2], &it)).to_vec();
    words.map(arrays).to_vec()
}

#[test]
fn a_bad_operand_is_raised_or_flagged_as_on_the_cpu() {
    let (cluster, mut config) = (Cluster::new(2, HEAP), config(2, 4, 8));
    (config.planning.num_placed, config.planning.prioritised) = (2, true);
    for (operands, cause) in [
        (
            spoilt(1, 0, 2, 4),
            "expert_ids[1, 0] is 4, but num_experts is 4",
        ),
        (
            spoilt(1, 0, 1, 3),
            "expert_ids[0, 1] is 3, but the placement",
        ),
        (spoilt(0, 1, 3, -2), "placement[1, 1] is -2"),
        (spoilt(1, 1, 3, 3), "placement[1, 1] = 3"),
        (spoilt(1, 2, 2, NAN_PRIORITY), "priority[1, 0] is NaN"),
    ] {
        config.planning.flags_faults = false;
        let error = reference::call(Terms::new(Verb::Route, config), &operands)
            .err()
            .unwrap();
        assert!(error.to_string().contains(cause), "{error}");
        cluster.run(Verb::Route, config, &operands);
        assert_recovers(&cluster, &format!("moeway.route: {error}"));

        config.planning.flags_faults = true;
        let routing = cluster.check(Verb::Route, config, &operands);
        assert!(
            routing
                .iter()
                .all(|tables| tables[STATUS_IDX].values::<i32>()[0] == 0)
        );
    }
}
