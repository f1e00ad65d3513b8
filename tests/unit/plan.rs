//! The routing plan, against one that is written for clarity alone.

use moeway::Error;
use moeway::core::config::{Config, Layout, Overflow, Place, Planning};
use moeway::core::plan::{Agreement, Choices, NOWHERE, Slot, Tables, Tally};
use moeway::core::verb::Sizes;
use proptest::collection::vec;
use proptest::prelude::*;

use crate::common::{config, seeded};

#[derive(Clone, Debug, Default, PartialEq)]
struct Plan {
    group_sizes: Vec<i32>,
    num_rows: i32,
    demand: i32,
    source: Vec<i32>,
    expert: Vec<i32>,
    slots: Vec<Slot>,
}

/// Lists every rank's rows in the order of the contract, then cuts each list at the capacity.
fn naive(config: &Config, sizes: Sizes, ids: &[Vec<i32>]) -> Vec<Plan> {
    let (num_local, top_k) = (config.num_local_buckets(), sizes.top_k);
    let per_bucket = (config.num_experts / config.num_ranks / num_local) as i32;
    let mut plans = vec![Plan::default(); ids.len()];
    let mut slots = vec![vec![NOWHERE; sizes.num_tokens * top_k]; ids.len()];
    for (rank, plan) in plans.iter_mut().enumerate() {
        for local in 0..num_local {
            let (bucket, start) = ((rank * num_local + local) as i32, plan.source.len());
            for source in 0..ids.len() * sizes.num_tokens {
                let (sender, token) = (source / sizes.num_tokens, source % sizes.num_tokens);
                let row = plan.source.len();
                for idx in token * top_k..(token + 1) * top_k {
                    if ids[sender][idx].div_euclid(per_bucket) == bucket {
                        plan.source.resize(row + 1, source as i32);
                        plan.expert.resize(row + 1, local as i32);
                        if row < config.capacity {
                            slots[sender][idx] = [rank as i32, row as i32];
                        }
                    }
                }
            }
            let end = plan.source.len().next_multiple_of(config.alignment);
            plan.source.resize(end, -1);
            plan.expert.resize(end, -1);
            let size = end.min(config.capacity) - start.min(config.capacity);
            plan.group_sizes.push(size as i32);
        }
        plan.num_rows = plan.group_sizes.iter().sum();
        plan.demand = plan.source.len() as i32;
        plan.source.resize(config.capacity, -1);
        plan.expert.resize(config.capacity, -1);
    }
    let both = plans.into_iter().zip(slots);
    both.map(|(plan, slots)| Plan { slots, ..plan }).collect()
}

fn count<Id: Copy + Into<i128>>(
    config: &Config,
    rank: usize,
    ids: &[Id],
    top_k: usize,
) -> Result<Vec<i32>, Error> {
    let choices = Choices {
        ids,
        top_k,
        placement: &[],
        priority: &[],
    };
    Tally::count(config, Place::rank(rank), choices)
}

fn planned(config: &Config, sizes: Sizes, ids: &[Vec<i32>]) -> Result<Vec<Plan>, Error> {
    const GARBAGE: i32 = 0x5a5a_5a5a;
    let count = |rank: usize| count(config, rank, &ids[rank], sizes.top_k);
    let words = (0..ids.len()).map(count).collect::<Result<Vec<_>, _>>()?;
    let views = words.iter().map(|words| Tally::view(config, words));
    let tallies = views.collect::<Result<Vec<_>, _>>()?;
    let agreement = Agreement::reach(config, tallies)?;
    let fill = |rank| {
        let mut plan = Plan {
            group_sizes: vec![GARBAGE; config.num_local_buckets()],
            num_rows: GARBAGE,
            demand: GARBAGE,
            source: vec![GARBAGE; config.capacity],
            expert: vec![GARBAGE; config.capacity],
            slots: vec![[GARBAGE; 2]; ids[0].len()],
        };
        let tables = Tables {
            group_sizes: &mut plan.group_sizes,
            num_rows: &mut plan.num_rows,
            demand: &mut plan.demand,
            source: &mut plan.source,
            expert: &mut plan.expert,
            slots: &mut plan.slots,
            layout: &mut [],
            totals: &mut [],
            status: &mut [],
        };
        tables.fill(&agreement, rank, sizes.num_tokens);
        plan
    };
    Ok((0..ids.len()).map(fill).collect())
}

prop_compose! {
    fn any_routing()
        (num_ranks in 1..6_usize, num_local in 1..5_usize, num_tokens in 0..9_usize, top_k in 0..6_usize)
        (
            ids in vec(vec(-2..(num_ranks * num_local) as i32, num_tokens * top_k), num_ranks),
            (alignment, num_blocks, by_rank) in (1..5_usize, 0..16_usize, any::<bool>()),
            num_local in Just(num_local),
            sizes in Just(Sizes { num_tokens, top_k }),
        )
    -> (Config, Sizes, Vec<Vec<i32>>) {
        let (layout, alignment) = if by_rank { (Layout::Rank, 1) } else { (Layout::Expert, alignment) };
        let base = config(ids.len(), ids.len() * num_local, num_blocks * alignment);
        (Config { layout, alignment, ..base }, sizes, ids)
    }
}

prop_compose! {
    /// Ids that crowd onto a random stretch of the experts. The number of experts need not be a
    /// multiple of the number of ranks. Each rank has a spare for each of its experts, and the
    /// default capacity.
    fn any_crowd()
        (num_ranks in 1..9_usize, num_experts in 1..30_i32, num_tokens in 0..12_usize, top_k in 0..6_usize)
        (
            ids in vec(vec(-1..num_experts, num_tokens * top_k), num_ranks),
            (alignment, first, width) in (1..6_usize, 0..num_experts, 1..=num_experts),
            num_experts in Just(num_experts),
            sizes in Just(Sizes { num_tokens, top_k }),
        )
    -> (Config, Sizes, Vec<Vec<i32>>) {
        let crowd = |&id: &i32| if id < 0 { id } else { (first + id % width) % num_experts };
        let (num_spares, num_slots) = ((num_experts as usize).div_ceil(ids.len()), ids[0].len());
        let padded = num_slots + num_slots.min(2 * num_spares) * (alignment - 1);
        let config = Config {
            alignment,
            on_overflow: Overflow::Error,
            planning: Planning { num_spares, ..Planning::PLAIN },
            ..config(ids.len(), num_experts as usize, padded - padded % alignment)
        };
        (config, sizes, ids.iter().map(|own| own.iter().map(crowd).collect()).collect())
    }
}

proptest! {
    #![proptest_config(seeded(5000))]

    #[test]
    fn with_a_spare_for_each_local_expert_no_ids_lose_a_token((config, sizes, ids) in any_crowd()) {
        let plans = planned(&config, sizes, &ids)?;
        for (rank, (plan, own)) in plans.iter().zip(&ids).enumerate() {
            for (idx, (&[to, row], &id)) in plan.slots.iter().zip(own).enumerate() {
                let source = (id >= 0).then(|| plans[to as usize].source[row as usize] as usize);
                let token = rank * sizes.num_tokens + idx / sizes.top_k;
                prop_assert_eq!(source, (row >= 0).then_some(token));
            }
        }
    }

    #[test]
    fn no_row_moves_when_every_rank_fits((config, sizes, ids) in any_crowd()) {
        let largest = |config: Config| planned(&config, sizes, &ids).map(|plans| {
            (plans.iter().map(|plan| plan.demand as usize).max().unwrap(), plans)
        });
        let (capacity, _) = largest(Config { capacity: 600 * config.alignment, ..config })?;
        for plan in largest(Config { capacity, ..config })?.1 {
            prop_assert!(plan.group_sizes[config.num_owned()..].iter().all(|&size| size == 0));
        }
    }
}

proptest! {
    #![proptest_config(seeded(1000))]

    #[test]
    fn the_plan_is_the_naive_one((config, sizes, ids) in any_routing()) {
        prop_assert_eq!(planned(&config, sizes, &ids)?, naive(&config, sizes, &ids));
    }

    #[test]
    fn the_first_rank_to_overflow_is_named((config, sizes, ids) in any_routing()) {
        let (plans, capacity) = (naive(&config, sizes, &ids), config.capacity);
        let wanted = match plans.iter().position(|plan| plan.demand as usize > capacity) {
            Some(rank) => {
                let demand = plans[rank].demand as usize;
                Err(Error::Overflow { place: Place::rank(rank), demand, capacity })
            }
            None => Ok(plans),
        };
        let strict = Config { on_overflow: Overflow::Error, ..config };
        prop_assert_eq!(planned(&strict, sizes, &ids), wanted);
    }
}

#[test]
fn a_bad_id_is_named_with_its_position() {
    let ids = [0, 1, 2, 3, u64::MAX, 0];
    let error = count(&config(2, 4, 8), 1, &ids, 3).unwrap_err();
    let message = "rank 1: expert_ids[1, 1] is 18446744073709551615, but num_experts is 4";
    assert_eq!(error.to_string(), message);
}

#[test]
fn a_demand_past_int32_saturates() {
    let alignment = 1 << 30;
    let config = Config {
        alignment,
        ..config(1, 4, 0)
    };
    let sizes = Sizes {
        num_tokens: 1,
        top_k: 4,
    };
    let plans = planned(&config, sizes, &[vec![0, 1, 2, 3]]).unwrap();
    assert_eq!((plans[0].demand, plans[0].num_rows), (i32::MAX, 0));
}

#[test]
fn a_damaged_tally_is_refused() {
    let config = config(1, 2, 4);
    let good = count(&config, 0, &[0, 1, 1], 1).unwrap();
    assert!(Tally::view(&config, &good).is_ok());
    assert!(Tally::view(&config, &good[..2]).is_err());
    for (idx, value) in [(1, 1), (2, -1), (2, 4), (3, 4)] {
        let mut words = good.clone();
        words[idx] = value;
        assert!(Tally::view(&config, &words).is_err(), "{words:?}");
    }
}
