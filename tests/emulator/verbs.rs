//! The kernels give the bits of the CPU back end.

use fastrand::Rng;
use moeway::core::codec::Wire;
use moeway::core::config::{Config, Layout, Overflow};
use moeway::core::tensor::{DType, Float};
use moeway::core::verb::Verb;
use moeway::gpu::GridChoice;

use crate::cluster::*;

const FLOATS: [Float; 4] = [Float::F16, Float::Bf16, Float::F32, Float::F64];
const WIRES: [Option<Wire>; 5] = Wire::BY_CODE;
const HEAP: usize = 16 << 20;

#[test]
fn every_dtype_and_wire_has_the_cpus_bits_at_awkward_widths() {
    let (cluster, mut rng) = (Cluster::new(2, HEAP), Rng::with_seed(1));
    for (float, wire) in FLOATS
        .into_iter()
        .flat_map(|float| WIRES.map(|wire| (float, wire)))
    {
        for width in [7, 2048 + 141] {
            cluster.check_all(
                &mut rng,
                Config {
                    wire,
                    ..config(2, 4, 14)
                },
                (3, 3),
                float,
                width,
            );
        }
    }
}

#[test]
fn random_shapes_and_options_give_the_cpus_bits() {
    let (cluster, mut rng) = (Cluster::new(5, HEAP), Rng::with_seed(2));
    for _ in 0..24 {
        let (num_ranks, by_rank) = (rng.usize(1..=5), rng.u8(0..3) == 0);
        let alignment = if by_rank { 1 } else { rng.usize(1..=4) };
        let config = Config {
            alignment,
            layout: if by_rank {
                Layout::Rank
            } else {
                Layout::Expert
            },
            on_overflow: Overflow::Drop,
            wire: WIRES[rng.usize(0..WIRES.len())],
            ..config(
                num_ranks,
                num_ranks * rng.usize(1..=5),
                alignment * rng.usize(0..30),
            )
        };
        let sizes = (rng.usize(0..12), rng.usize(0..5));
        let (float, width) = (FLOATS[rng.usize(0..4)], [0, 1, 8, 33, 515][rng.usize(0..5)]);
        cluster.check_all(&mut rng, config, sizes, float, width);
    }
}

#[test]
fn grids_of_any_size_lose_no_tokens() {
    let (mut cluster, mut rng) = (Cluster::new(3, HEAP), Rng::with_seed(3));
    for (num_blocks, num_waves) in [(1, 1), (3, 16), (21, 2)] {
        cluster.grid = GridChoice {
            num_blocks: Some(num_blocks),
            num_waves: Some(num_waves),
        };
        cluster.check_all(&mut rng, config(3, 6, 160), (70, 2), Float::F32, 1100);
    }
}

#[test]
fn a_small_capacity_writes_nothing_past_the_end() {
    // tests/emulator/plant runs this test with faults that stop one rank, and the other then waits
    // until the timeout.
    moeway::settings::update(|settings| settings.timeout = std::time::Duration::from_secs(30));
    // Each array ends at a guard page or, under AddressSanitizer, at poisoned bytes.
    let (cluster, mut rng) = (Cluster::new(2, HEAP), Rng::with_seed(11));
    let ids = vec![vec![Array::of(DType::I32, &[40, 1], &[1; 40])]; 2];
    for capacity in [1, 63, 64, 65] {
        let config = Config {
            on_overflow: Overflow::Drop,
            ..config(2, 2, capacity)
        };
        let routing = cluster.check(Verb::Route, config, &ids);
        for (verb, num_rows) in [(Verb::Dispatch, 40), (Verb::Combine, capacity)] {
            let operands = with_random_rows(&mut rng, &routing, F32, [num_rows, 1024]);
            cluster.check(verb, config, &operands);
        }
    }
}

#[test]
fn top_k_is_not_limited_to_one_wave() {
    let (cluster, mut rng) = (Cluster::new(2, HEAP), Rng::with_seed(4));
    cluster.check_all(&mut rng, config(2, 200, 400), (3, 130), Float::Bf16, 24);
}

#[test]
fn ranks_are_not_limited_to_one_wave() {
    let (mut cluster, mut rng) = (Cluster::new(67, 1 << 20), Rng::with_seed(5));
    cluster.grid = GridChoice {
        num_blocks: None,
        num_waves: Some(1),
    };
    let config = Config {
        on_overflow: Overflow::Drop,
        ..config(67, 67, 8)
    };
    let routing = cluster.check(Verb::Route, config, &random_ids(&mut rng, &config, 1, 6));
    for (verb, num_rows) in [(Verb::Dispatch, 1), (Verb::Combine, 8)] {
        let operands = with_random_rows(&mut rng, &routing, F32, [num_rows, 5]);
        cluster.check(verb, config, &operands);
    }
}

#[test]
fn a_large_route_takes_a_grid_for_each_step() {
    let (cluster, mut rng) = (Cluster::new(3, HEAP), Rng::with_seed(6));
    for capacity in [4096, 9000] {
        let config = Config {
            alignment: 8,
            on_overflow: Overflow::Drop,
            ..config(3, 3 * 150, capacity)
        };
        cluster.check(Verb::Route, config, &random_ids(&mut rng, &config, 900, 7));
    }
}

#[test]
fn ids_of_every_integer_type_are_routed() {
    let (cluster, config) = (Cluster::new(1, HEAP), config(1, 3, 4));
    for ids in [
        Array::of(DType::I64, &[2, 2], &[2, i64::MIN, 0, -(1 << 32)]),
        Array::of(DType::U64, &[2, 2], &[2_u64, 1, 0, 0]),
        Array::of(DType::U32, &[2, 2], &[2_u32, 1, 0, 0]),
    ] {
        cluster.check(Verb::Route, config, &vec![vec![ids]]);
    }
}

#[test]
fn a_call_that_outgrows_the_heap_takes_rounds() {
    // A staging area has 287 KiB, and each verb needs more than that.
    let (cluster, mut rng) = (Cluster::new(2, 1 << 20), Rng::with_seed(7));
    cluster.check_all(&mut rng, config(2, 2, 16), (7, 2), Float::F64, 7001);
}

#[test]
fn a_row_that_travels_in_parts_is_quantised_and_rounded_as_a_whole_one() {
    let (cluster, mut rng) = (Cluster::new(2, 1 << 20), Rng::with_seed(7));
    let config = Config {
        wire: Some(Wire::Fp8),
        ..config(2, 2, 4)
    };
    let ids = vec![vec![Array::of(DType::I32, &[1, 2], &[1, 0])]; 2];
    let routing = cluster.check(Verb::Route, config, &ids);
    for (wire, rounds_twice) in [(None, false), (config.wire, true)] {
        let config = Config {
            wire,
            rounds_twice,
            ..config
        };
        for (verb, num_rows) in [(Verb::Dispatch, 1), (Verb::Combine, config.capacity)] {
            let operands = with_random_rows(&mut rng, &routing, BF16, [num_rows, 160_001]);
            cluster.check(verb, config, &operands);
        }
    }
}

#[test]
fn a_row_that_outgrows_the_heap_travels_in_parts() {
    // One row of either verb is larger than the staging area, as an expert's parameters can be.
    let (cluster, mut rng, config) = (Cluster::new(2, 1 << 20), Rng::with_seed(5), config(2, 2, 4));
    let routing = cluster.check(
        Verb::Route,
        config,
        &vec![vec![Array::of(DType::I32, &[2, 2], &[0, 1, 1, -1])]; 2],
    );
    for (verb, num_rows) in [(Verb::Dispatch, 2), (Verb::Combine, 4)] {
        let operands = with_random_rows(&mut rng, &routing, F32, [num_rows, 300_001]);
        cluster.check(verb, config, &operands);
    }
}

#[test]
fn more_payloads_than_one_launch_carries_all_arrive() {
    let (cluster, mut rng, config) = (Cluster::new(2, HEAP), Rng::with_seed(8), config(2, 2, 10));
    let routing = cluster.check(Verb::Route, config, &random_ids(&mut rng, &config, 5, 2));
    let payloads = |_| {
        (0..19)
            .map(|width| Array::random(&mut rng, BF16, &[5, width]))
            .collect()
    };
    cluster.check(Verb::Dispatch, config, &routed(&routing, payloads));
}

#[test]
fn every_16_bit_value_crosses_the_wire_as_on_the_cpu() {
    let (cluster, mut rng, plain) = (Cluster::new(1, HEAP), Rng::with_seed(9), config(1, 1, 2));
    let routing = cluster.check(
        Verb::Route,
        plain,
        &vec![vec![Array::of(DType::I32, &[2, 1], &[0, 0])]],
    );
    // In order, each block has one magnitude; shuffled, it has small values beside large ones.
    let mut bits: Vec<u16> = (0..=u16::MAX).chain(0..=u16::MAX).collect();
    bits[1 << 16..]
        .chunks_mut(1 << 11)
        .for_each(|run| rng.shuffle(run));
    let weights = Array::of(F32, &[2, 1], &[1.5_f32, 1e-3]);
    for (float, wire) in FLOATS[..2]
        .iter()
        .flat_map(|&float| WIRES.map(|wire| (float, wire)))
    {
        let x = Array::of(DType::Float(float), &[2, 1 << 16], &bits);
        let config = Config { wire, ..plain };
        cluster.check(
            Verb::Dispatch,
            config,
            &routed(&routing, |_| vec![x.clone()]),
        );
        let weighted = routed(&routing, |_| vec![weights.clone(), x.clone()]);
        for verb in [Verb::Dispatch, Verb::Combine] {
            cluster.check(
                verb,
                Config {
                    weighted: true,
                    ..config
                },
                &weighted,
            );
        }
    }
}

#[test]
fn extreme_wide_values_cross_the_wire_as_on_the_cpu() {
    let (cluster, plain) = (Cluster::new(1, HEAP), config(1, 1, 8));
    let routing = cluster.check(
        Verb::Route,
        plain,
        &vec![vec![Array::of(DType::I32, &[8, 1], &[0; 8])]],
    );
    let largest = [
        0.0,
        -0.0,
        1e-44,
        3e-37,
        f32::MAX.into(),
        1e300,
        f64::INFINITY,
        f64::NAN,
    ];
    let wide: Vec<f64> = largest
        .iter()
        .flat_map(|x| [1.0, -0.7, 0.01, 0.0].map(|part| x * part))
        .collect();
    let narrow: Vec<f32> = wide.iter().map(|&x| x as f32).collect();
    for x in [
        Array::of(DType::Float(Float::F64), &[8, 4], &wide),
        Array::of(F32, &[8, 4], &narrow),
    ] {
        for (verb, wire) in [Verb::Dispatch, Verb::Combine]
            .into_iter()
            .flat_map(|verb| WIRES.map(|wire| (verb, wire)))
        {
            cluster.check(
                verb,
                Config { wire, ..plain },
                &routed(&routing, |_| vec![x.clone()]),
            );
        }
        cluster.check(
            Verb::Dot,
            plain,
            &routed(&routing, |_| vec![x.clone(), x.clone()]),
        );
    }
}

#[test]
fn ranks_may_have_different_numbers_of_tokens() {
    // The CPU back end gets the same tokens, padded to the bound with some that go nowhere.
    let (mut cluster, mut rng) = (Cluster::new(3, HEAP), Rng::with_seed(10));
    let (token_counts, bound) = ([9, 0, 4], 12);
    cluster.max_tokens = Some(bound);
    let config = Config {
        layout: Layout::Rank,
        ..config(3, 6, 3 * bound)
    };
    // Cuts the arrays at the positions `per_token` down to each rank's own number of tokens.
    let cut = |padded: &PerRank, per_token: &[usize]| -> PerRank {
        let mut arrays = padded.clone();
        for (own, num_tokens) in arrays.iter_mut().zip(token_counts) {
            for &idx in per_token {
                let (shape, bytes) = (own[idx].shape.with_rows(num_tokens), own[idx].bytes());
                own[idx] = Array::of(
                    shape.dtype,
                    &shape.dims,
                    &bytes[..shape.num_bytes().unwrap()],
                );
            }
        }
        arrays
    };
    let check = |verb, padded: &PerRank, operands: &[usize], results: &[usize]| {
        let expected = on_cpu(verb, config, padded);
        assert_same(
            &cluster.run(verb, config, &cut(padded, operands)),
            &cut(&expected, results),
            "",
        );
        expected
    };

    let mut ids = random_ids(&mut rng, &config, bound, 2);
    for (own, num_tokens) in ids.iter_mut().zip(token_counts) {
        own[0].bytes_mut()[num_tokens * 8..].fill(0xff);
    }
    let routing = check(Verb::Route, &ids, &[0], &[SLOTS_IDX]);
    let x = with_random_rows(&mut rng, &routing, BF16, [bound, 40]);
    let rows = check(Verb::Dispatch, &x, &[1, 2], &[]);
    check(
        Verb::Combine,
        &routed(&routing, |rank| rows[rank].clone()),
        &[1],
        &[0],
    );
    assert_eq!(cluster.settle().concat(), "");
}
