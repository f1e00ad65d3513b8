//! Ranks that drift apart in time, and meshes that overlap, never read the rows of another call.

use std::thread::{scope, sleep};
use std::time::Duration;

use fastrand::Rng;
use moeway::core::config::Config;
use moeway::core::tensor::DType;
use moeway::core::verb::Verb;
use moeway::gpu::GridChoice;

use crate::cluster::*;

/// A verb, its options, the PE of each rank, and the operands.
type Call = (Verb, Config, Vec<i32>, PerRank);

/// Queues every call of each GPU without waiting, with random delays, and checks the results.
fn race(cluster: &Cluster, calls: &[Call]) {
    let expected = Vec::from_iter(
        calls
            .iter()
            .map(|(verb, config, _, operands)| on_cpu(*verb, *config, operands)),
    );
    scope(|threads| {
        for (pe, gpu) in cluster.gpus.iter().enumerate() {
            let expected = &expected;
            threads.spawn(move || {
                let own = calls.iter().zip(expected).filter_map(
                    |((verb, config, members, operands), expected)| {
                        let rank = members.iter().position(|&member| member as usize == pe)?;
                        Some((
                            gpu.stage(*verb, *config, Some(members), &operands[rank]),
                            &expected[rank],
                        ))
                    },
                );
                let (own, mut rng) = (Vec::from_iter(own), Rng::with_seed(pe as u64));
                for (call, _) in &own {
                    if rng.u8(0..4) == 0 {
                        sleep(Duration::from_micros(rng.u64(0..3000)));
                    }
                    gpu.enqueue(call, cluster).unwrap();
                }
                gpu.pe.settle().unwrap();
                for (call, expected) in &own {
                    assert_same(
                        &vec![gpu.download(call)],
                        &vec![expected.to_vec()],
                        "in a race",
                    );
                }
            });
        }
    });
}

/// A route, a dispatch and a combine of fresh random rows between `members`.
fn round_trip(rng: &mut Rng, members: &[i32]) -> [Call; 3] {
    let config = config(members.len(), members.len(), 3 * members.len());
    layer(rng, config, 3, 16).map(|(verb, operands)| (verb, config, members.to_vec(), operands))
}

#[test]
fn a_fast_rank_never_overwrites_a_slow_one() {
    let (mut cluster, mut rng) = (Cluster::new(3, 1 << 20), Rng::with_seed(1));
    cluster.grid = GridChoice {
        num_blocks: None,
        num_waves: Some(2),
    };
    let num_rounds = std::env::var("MOEWAY_TEST_ROUNDS").map_or(250, |text| text.parse().unwrap());
    for _ in 0..num_rounds / 10 {
        race(
            &cluster,
            &Vec::from_iter((0..10).flat_map(|_| round_trip(&mut rng, &[0, 1, 2]))),
        );
    }
}

#[test]
fn teams_may_overlap_in_any_order() {
    let (cluster, mut rng) = (Cluster::new(4, 1 << 20), Rng::with_seed(2));
    for _ in 0..4 {
        let calls = (0..10).flat_map(|_| {
            let mut pes = [0, 1, 2, 3];
            rng.shuffle(&mut pes);
            let size = rng.usize(1..=4);
            round_trip(&mut rng, &pes[..size])
        });
        race(&cluster, &Vec::from_iter(calls));
    }
}

#[test]
fn a_rank_with_nothing_to_send_or_receive_still_takes_part() {
    let (cluster, mut rng, config) = (Cluster::new(2, 1 << 20), Rng::with_seed(3), config(2, 2, 4));
    let ids = [0, -1]
        .map(|id| vec![Array::of(DType::I32, &[2, 1], &[id; 2])])
        .to_vec();
    for _ in 0..2 {
        let routing = cluster.check(Verb::Route, config, &ids);
        let rows = with_random_rows(&mut rng, &routing, F32, [4, 3]);
        let sums = cluster.check(Verb::Combine, config, &rows);
        assert_eq!(sums[1][0].values::<f32>(), [0.0; 6]);
    }
}

#[test]
fn a_barrier_waits_for_every_pe() {
    let cluster = Cluster::new(3, 1 << 20);
    let enter = |gpu: &Gpu| gpu.pe.barrier(gpu.stream.get()).unwrap();
    cluster.gpus[..2].iter().for_each(enter);
    scope(|threads| {
        let first = threads.spawn(|| cluster.gpus[0].stream.get().synchronize().unwrap());
        sleep(Duration::from_millis(100));
        assert!(!first.is_finished());
        enter(&cluster.gpus[2]);
    });
    for gpu in &cluster.gpus {
        gpu.stream.get().synchronize().unwrap();
        gpu.pe.take_shmem_fault().unwrap();
    }
}
