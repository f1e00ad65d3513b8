//! A fault fills the results with NaN, and every rank then raises the same error.

use std::time::{Duration, Instant};

use fastrand::Rng;
use moeway::core::config::Config;
use moeway::core::tensor::{DType, Float};
use moeway::core::verb::Verb;
use moeway::gpu::{GpuHeap, GpuPe, GridChoice, Members};
use moeway::settings;

use crate::cluster::*;

const HEAP: usize = 1 << 20;

/// The operands of a route: on each rank, two tokens with two ids each.
fn ids<const N: usize>(per_rank: [[i32; 4]; N]) -> PerRank {
    per_rank
        .map(|ids| vec![Array::of(DType::I32, &[2, 2], &ids)])
        .to_vec()
}

/// `routing`, and on each rank an array of zeros whose rows have `width(rank)` values.
fn zeros(routing: &PerRank, num_rows: usize, width: impl Fn(usize) -> usize) -> PerRank {
    routed(routing, |rank| {
        vec![Array::of(
            F32,
            &[num_rows, width(rank)],
            &vec![0_f32; num_rows * width(rank)],
        )]
    })
}

pub fn assert_all_nan(results: &PerRank) {
    let values = Vec::from_iter(results.iter().flatten().flat_map(Array::values::<f32>));
    assert!(!values.is_empty() && values.iter().all(|value| value.is_nan()));
}

/// Checks that every PE raises `message` once, and that all verbs work after that.
pub fn assert_recovers(cluster: &Cluster, message: &str) {
    let size = cluster.gpus.len();
    assert_eq!(cluster.settle(), vec![message; size]);
    cluster.check_all(
        &mut Rng::with_seed(0),
        config(size, size, 3 * size),
        (3, 2),
        Float::F32,
        9,
    );
}

#[test]
fn a_bad_id_poisons_the_calls_after_it() {
    let (cluster, config) = (Cluster::new(2, HEAP), config(2, 4, 8));
    let routing = cluster.run(Verb::Route, config, &ids([[0, 1, 2, 3], [0, 1, 4, 9]]));
    assert!(
        routing
            .iter()
            .all(|tables| tables[SLOTS_IDX].values::<i32>() == [-1; 8])
    );
    assert_all_nan(&cluster.run(Verb::Dispatch, config, &zeros(&routing, 2, |_| 5)));
    assert_all_nan(&cluster.run(Verb::Combine, config, &zeros(&routing, 8, |_| 5)));
    let both = routed(&routing, |_| {
        [2, 8]
            .map(|rows| Array::of(F32, &[rows, 1], &vec![0_f32; rows]))
            .to_vec()
    });
    assert_all_nan(&cluster.run(Verb::Dot, config, &both));
    assert_recovers(
        &cluster,
        "moeway.route: rank 1: expert_ids[1, 0] is 4, but num_experts is 4",
    );
}

#[test]
fn a_failed_route_gives_the_demand_if_it_is_known() {
    let (mut cluster, config) = (Cluster::new(2, HEAP), config(2, 4, 3));
    let demands = |routing: PerRank| {
        Vec::from_iter(routing.iter().map(|it| it[DEMAND_IDX].values::<i32>()[0]))
    };
    for num_blocks in [None, Some(2)] {
        cluster.grid.num_blocks = num_blocks;
        for (last_id, expected) in [(2, [7, 1]), (4, [-1, -1])] {
            let ids = ids([[0, 1, 0, 1], [0, 1, 0, last_id]]);
            assert_eq!(demands(cluster.run(Verb::Route, config, &ids)), expected);
            assert!(cluster.settle().iter().all(|error| !error.is_empty()));
        }
    }
}

#[test]
fn a_table_of_members_that_cannot_be_right_is_an_error() {
    let (config, ids) = (config(2, 2, 4), ids([[0, 1, 1, 0]; 2]));
    let routing = on_cpu(Verb::Route, config, &ids);
    for table in [[0, 2], [0, 256], [0, -1], [i32::MAX, 0], [0, 0]] {
        for (verb, operands) in [
            (Verb::Route, &ids),
            (Verb::Dispatch, &zeros(&routing, 2, |_| 4)),
            (Verb::Combine, &zeros(&routing, 4, |_| 4)),
        ] {
            let cluster = Cluster::new(2, HEAP);
            let gpu = &cluster.gpus[0];
            let call = gpu.stage(verb, config, Some(&table), &operands[0]);
            gpu.enqueue(&call, &cluster).unwrap();
            let error = gpu.pe.settle().unwrap_err().to_string();
            assert!(error.contains("the table of members on GPU 0"), "{error}");
            if verb != Verb::Route {
                assert_all_nan(&vec![gpu.download(&call)]);
            }
        }
    }
}

#[test]
fn a_roll_call_gives_every_member_the_fault_of_any() {
    let cluster = Cluster::new(3, HEAP);
    cluster.run(Verb::Route, config(2, 2, 1), &ids([[0; 4]; 2]));
    let pending = || Vec::from_iter(cluster.gpus.iter().map(|it| it.pe.pending_fault().unwrap()));
    let fault = pending().remove(0);
    assert!(fault.is_some() && pending() == [fault.clone(), fault.clone(), None]);
    for gpu in &cluster.gpus {
        let stream = gpu.stream.get();
        // SAFETY: members that are in order have no table.
        unsafe { (gpu.pe).roll_call(stream, Members::InOrder, (3, 1), Verb::Combine) }.unwrap();
    }
    assert_eq!(pending(), vec![fault; 3]);
    assert_recovers(
        &cluster,
        "moeway.route: rank 0 needs 4 rows, but the capacity is 1; raise it, or pass \
         on_overflow=\"drop\" or \"trim\", or more spares",
    );
}

/// Queues a route on one GPU, between the PEs of `table`.
fn route_among(cluster: &Cluster, pe: usize, table: &[i32], last_id: i32) -> Staged {
    let (gpu, config) = (&cluster.gpus[pe], config(table.len(), 6, 20));
    let ids = &ids([[0, 1, 2, last_id]])[0];
    let call = gpu.stage(Verb::Route, config, Some(table), ids);
    gpu.enqueue(&call, cluster).unwrap();
    call
}

#[test]
fn a_call_that_follows_two_faults_loses_neither() {
    let cluster = Cluster::new(2, HEAP);
    let _alone = [0, 1].map(|pe| route_among(&cluster, pe as usize, &[pe], 10 + pe));
    let _together = [0, 1].map(|pe| route_among(&cluster, pe, &[0, 1], 0));
    let errors = cluster.settle();
    assert!(errors[0].contains("is 10,") && errors[1].contains("is 11,"));
}

#[test]
fn ranks_that_disagreed_about_their_mesh_are_found_out_of_step() {
    let cluster = Cluster::new(3, HEAP);
    let tables: [&[i32]; 3] = [&[0, 1, 2], &[0, 1], &[0, 2]];
    let _unlike = [0, 1, 2].map(|pe| route_among(&cluster, pe, tables[pe], 0));
    assert!(cluster.settle().iter().all(|it| it.contains("disagree")));
    let _alike = [0, 1, 2].map(|pe| route_among(&cluster, pe, tables[0], 0));
    assert!(cluster.settle().iter().all(|it| it.contains("out of step")));
}

#[test]
fn an_overflow_in_one_group_reaches_the_other() {
    let cluster = Cluster::new(4, HEAP);
    let config = Config {
        num_groups: 2,
        ..config(2, 2, 3)
    };
    let ids = ids([[0, -1, 1, -1], [0, -1, 1, -1], [1; 4], [1; 4]]);
    cluster.run_among(Verb::Route, config, Some(&[0, 1, 2, 3]), &ids);
    assert_recovers(
        &cluster,
        "moeway.route: rank 1 of expert group 1 needs 4 rows, but the capacity is 3; raise it, or \
         pass on_overflow=\"drop\" or \"trim\", or more spares",
    );
}

#[test]
fn ranks_that_disagree_get_one_error_even_if_their_rounds_differ() {
    let (cluster, config) = (Cluster::new(3, HEAP), config(3, 3, 6));
    let routing = cluster.check(Verb::Route, config, &ids([[0, 1, 2, 0]; 3]));
    let width = |rank| if rank == 2 { 60_000 } else { 4 };
    for (verb, num_rows) in [(Verb::Dispatch, 2), (Verb::Combine, 6)] {
        assert_all_nan(&cluster.run(verb, config, &zeros(&routing, num_rows, width)));
        let cause =
            "ranks disagree: rank 0 has rows of 16 bytes, but rank 2 has rows of 240000 bytes";
        assert_recovers(&cluster, &format!("{}: {cause}", verb.name()));
    }
}

#[test]
fn ranks_in_different_verbs_get_one_error() {
    let (cluster, config) = (Cluster::new(2, HEAP), config(2, 2, 4));
    let routing = cluster.check(Verb::Route, config, &ids([[0, 1, 1, 0]; 2]));
    let [first, second] = &cluster.gpus[..] else {
        unreachable!()
    };
    let call = first.stage(Verb::Dispatch, config, None, &zeros(&routing, 2, |_| 4)[0]);
    first.enqueue(&call, &cluster).unwrap();
    let other = second.stage(Verb::Combine, config, None, &zeros(&routing, 4, |_| 4)[1]);
    second.enqueue(&other, &cluster).unwrap();
    assert_recovers(
        &cluster,
        "moeway.dispatch: ranks disagree: rank 0 has a call of moeway.dispatch, but rank 1 has a \
         call of moeway.combine",
    );
}

#[test]
fn a_forged_routing_in_one_group_reaches_the_other() {
    let (cluster, alone) = (Cluster::new(2, HEAP), config(1, 1, 2));
    let good = on_cpu(Verb::Route, alone, &ids([[0; 4]]));
    let mut operands = vec![zeros(&good, 2, |_| 4).remove(0); 2];
    operands[1][0].bytes_mut()[0] = 99;
    for verb in [Verb::Dispatch, Verb::Combine] {
        let config = Config {
            num_groups: 2,
            ..alone
        };
        cluster.run_among(verb, config, Some(&[0, 1]), &operands);
        let cause = "rank 0 of expert group 1: the routing holds an index that route did not write";
        assert_recovers(&cluster, &format!("{}: {cause}", verb.name()));
    }
}

#[test]
fn a_dead_peer_is_named_even_if_the_stream_is_stuck_in_other_work() {
    let (cluster, other) = (Cluster::new(2, HEAP), Cluster::new(2, HEAP));
    let (gpu, ids) = (&cluster.gpus[0], ids([[0; 4]]));
    let call = gpu.stage(Verb::Route, config(2, 2, 4), None, &ids[0]);
    // This stands for a collective of RCCL's, which does not hear of the death.
    other.gpus[0].pe.barrier(gpu.stream.get()).unwrap();
    gpu.enqueue(&call, &cluster).unwrap();
    gpu.pe.mark_dead(1);
    let outcome = gpu.pe.settle();
    other.gpus[0].pe.stop();
    assert_eq!(
        outcome.unwrap_err().to_string(),
        "the process of GPU 1 has died or exited"
    );
}

#[test]
fn a_forged_routing_is_refused() {
    let (cluster, config) = (Cluster::new(2, HEAP), config(2, 2, 4));
    let good = cluster.check(Verb::Route, config, &ids([[0, 1, 1, 0]; 2]));
    // A source and a slot that name a rank past the last, and two slots whose row is out of range.
    for (table, word, value) in [
        (SOURCE_IDX, 0, 4),
        (SLOTS_IDX, 0, 2),
        (SLOTS_IDX, 1, i32::MAX),
        (SLOTS_IDX, 1, -7),
    ] {
        let mut routing = good.clone();
        routing[1][table].bytes_mut()[4 * word..][..4].copy_from_slice(&value.to_ne_bytes());
        for (verb, num_rows) in [(Verb::Dispatch, 2), (Verb::Combine, 4)] {
            assert_all_nan(&cluster.run(verb, config, &zeros(&routing, num_rows, |_| 4)));
            let cause = "rank 1: the routing holds an index that route did not write";
            assert_eq!(
                cluster.settle(),
                vec![format!("{}: {cause}", verb.name()); 2]
            );
        }
    }
}

#[test]
fn a_routing_that_another_rank_made_is_an_error() {
    let (cluster, mut rng, config) = (Cluster::new(2, HEAP), Rng::with_seed(6), config(2, 2, 4));
    let mut routing = on_cpu(Verb::Route, config, &random_ids(&mut rng, &config, 2, 1));
    // Rank 0's slots are marked as made by rank 1; see `kForeignRank` in the kernels.
    routing[0][SLOTS_IDX] = Array::of(DType::I32, &[2, 1, 2], &[-3, !1, -3, !1]);
    for (verb, num_rows) in [(Verb::Dispatch, 2), (Verb::Combine, 4)] {
        let operands = with_random_rows(&mut rng, &routing, F32, [num_rows, 3]);
        assert_all_nan(&cluster.run(verb, config, &operands));
        let message = format!(
            "{}: rank 0: the routing was made by rank 1; pass a Routing into shard_map \
             with the mesh and the spec that it came out with. From moe, that is \
             P((*data_axes, *expert_axes)) whatever the order in token_spec, such as \
             P((\"dp\", \"ep\"))",
            verb.name()
        );
        assert_recovers(&cluster, &message);
    }
}

/// Ranks 0 and 1 of three call `verb`, and `interfere` runs while they wait. Returns their error.
fn without_rank_2(verb: Verb, interfere: impl Fn(&GpuPe)) -> String {
    let (mut cluster, config) = (Cluster::new(3, HEAP), config(3, 3, 6));
    let routing = cluster.check(Verb::Route, config, &ids([[0, 1, 2, 0]; 3]));
    let _absent = cluster.gpus.pop();
    let operands = zeros(&routing, if verb == Verb::Dispatch { 2 } else { 6 }, |_| 4);
    let calls = Vec::from_iter(
        cluster
            .gpus
            .iter()
            .zip(&operands)
            .map(|(gpu, own)| (gpu, gpu.stage(verb, config, None, own))),
    );
    let start = Instant::now();
    for (gpu, call) in &calls {
        gpu.enqueue(call, &cluster).unwrap();
        interfere(&gpu.pe);
    }
    assert_all_nan(&calls.iter().map(|(gpu, call)| gpu.download(call)).collect());
    assert!(start.elapsed() < Duration::from_secs(10));

    let errors = cluster.settle();
    assert_eq!(cluster.settle(), errors, "the error stays");
    let (gpu, call) = &calls[0];
    assert_eq!(
        gpu.enqueue(call, &cluster).unwrap_err().to_string(),
        errors[0]
    );
    errors[1].clone()
}

#[test]
fn a_stalled_rank_is_named_at_the_timeout() {
    settings::update(|settings| settings.timeout = Duration::from_secs(2));
    let error = without_rank_2(Verb::Dispatch, |_| {});
    assert!(
        error.starts_with("moeway.dispatch: timed out after 2 s waiting for rank 2;"),
        "{error}"
    );
}

#[test]
fn a_dead_rank_is_named_at_once() {
    for verb in [Verb::Dispatch, Verb::Combine] {
        let error = without_rank_2(verb, |pe| pe.mark_dead(2));
        assert_eq!(error, format!("{}: rank 2 has died or exited", verb.name()));
    }
}

#[test]
fn a_stop_ends_every_wait() {
    assert!(without_rank_2(Verb::Combine, GpuPe::stop).contains("ended the wait for rank 2"));
}

#[test]
fn a_heap_that_is_too_small_says_what_is_needed() {
    let config = config(1, 6000, 4);
    let attempt = |heap_bytes| {
        let cluster = Cluster::new(1, heap_bytes);
        let call = cluster.gpus[0].stage(Verb::Route, config, None, &ids([[0; 4]])[0]);
        cluster.gpus[0]
            .enqueue(&call, &cluster)
            .and_then(|()| cluster.gpus[0].pe.settle())
    };
    let error = attempt(HEAP).unwrap_err().to_string();
    assert!(
        error.contains("a heap of 2M") && error.contains("MOEWAY_HEAP_SIZE"),
        "{error}"
    );
    attempt(2 << 20).unwrap();
}

fn heap_error(num_bytes: usize) -> String {
    let heap = GpuHeap::new(device(0), for_verbs(num_bytes));
    heap.err().unwrap().to_string()
}

#[test]
fn a_heap_under_the_least_size_is_refused() {
    assert!(heap_error(4096).contains("at least 1M"));
}

#[test]
fn a_heap_that_does_not_fit_names_xlas_memory_setting() {
    assert!(heap_error(1 << 40).contains("XLA_PYTHON_CLIENT_MEM_FRACTION"));
}

#[test]
fn heaps_of_different_sizes_do_not_connect() {
    let [small, large] =
        [1, 2].map(|size| GpuHeap::new(device(size), for_verbs(size << 20)).unwrap());
    let cards = [small.card(), large.card()];
    let unequal = GpuPe::connect(small, 0, &cards).err().unwrap().to_string();
    assert_eq!(
        unequal,
        "ranks disagree: heap_size is 1048576 here, but 2097152 on PE 1"
    );
}

#[test]
fn a_grid_with_no_blocks_or_too_many_waves_is_refused() {
    for (num_blocks, num_waves) in [(Some(0), None), (None, Some(17))] {
        let grid = GridChoice {
            num_blocks,
            num_waves,
        };
        assert!(grid.validate().is_err());
    }
}
