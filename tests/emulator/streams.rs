//! Calls that are recorded and run again, and calls that run beside their caller's stream.

use std::ffi::c_void;
use std::thread::sleep;
use std::time::Duration;

use fastrand::Rng;
use libloading::Library;
use moeway::core::fault::roll_call_signature;
use moeway::core::tensor::DType;
use moeway::core::verb::Verb;
use moeway::gpu::Members;
use moeway::gpu::driver::{OwnedStream, Stream};

use crate::cluster::*;

const HEAP: usize = 1 << 20;

/// What the emulator has in place of a HIP graph.
struct Recording(Library, *const c_void);

impl Recording {
    fn of(stream: Stream<'_>, work: impl FnOnce()) -> Self {
        type End = unsafe extern "C" fn(*mut c_void) -> *const c_void;
        // SAFETY: the library is the emulator, which is loaded and has these signatures.
        unsafe {
            let library = Library::new(&stream.device().library().name).unwrap();
            let begin = library.get::<unsafe extern "C" fn(*mut c_void)>("moeway_emulator_record");
            begin.unwrap()(stream.raw().cast());
            work();
            let end = library.get::<End>("moeway_emulator_end_recording").unwrap();
            let handle = end(stream.raw().cast());
            Self(library, handle)
        }
    }

    fn replay(&self, stream: Stream<'_>) {
        type Replay = unsafe extern "C" fn(*const c_void, *mut c_void);
        // SAFETY: as above, and the tests keep the arrays of a recording.
        unsafe {
            self.0.get::<Replay>("moeway_emulator_replay").unwrap()(self.1, stream.raw().cast())
        }
    }
}

#[test]
fn a_recording_gives_the_results_of_its_latest_operands_with_no_wait() {
    let (cluster, mut rng, config) = (Cluster::new(2, HEAP), Rng::with_seed(1), config(2, 4, 20));
    let first = layer(&mut rng, config, 5, 1100);
    let recorded = Vec::from_iter(cluster.gpus.iter().enumerate().map(|(rank, gpu)| {
        let calls =
            (first.each_ref()).map(|(verb, all)| gpu.stage(*verb, config, None, &all[rank]));
        gpu.pe.finish(gpu.stream.get()).unwrap();
        let num_waits = gpu.pe.num_waits();
        let record = || {
            calls
                .iter()
                .for_each(|call| gpu.enqueue(call, &cluster).unwrap())
        };
        let recording = Recording::of(gpu.stream.get(), record);
        assert_eq!(gpu.pe.num_waits(), num_waits);
        (gpu, calls, recording)
    }));
    for _ in 0..3 {
        let fresh = layer(&mut rng, config, 5, 1100);
        for (rank, (gpu, calls, recording)) in recorded.iter().enumerate() {
            (calls.iter().zip(&fresh)).for_each(|(call, (_, all))| gpu.refill(call, &all[rank]));
            recording.replay(gpu.stream.get());
        }
        for (idx, (verb, operands)) in fresh.iter().enumerate() {
            let results = recorded
                .iter()
                .map(|(gpu, calls, _)| gpu.download(&calls[idx]));
            assert_same(
                &results.collect(),
                &on_cpu(*verb, config, operands),
                "replayed",
            );
        }
        // Calls that are not recorded may come in between.
        cluster.check(Verb::Route, config, &first[0].1);
    }
}

#[test]
fn a_fault_in_a_recording_is_raised() {
    let (cluster, config) = (Cluster::new(1, HEAP), config(1, 1, 1));
    let (gpu, ids) = (&cluster.gpus[0], [Array::of(DType::I32, &[1, 1], &[7])]);
    let call = gpu.stage(Verb::Route, config, None, &ids);
    let recording = Recording::of(gpu.stream.get(), || gpu.enqueue(&call, &cluster).unwrap());
    assert!(!gpu.pe.shows_fault());
    recording.replay(gpu.stream.get());
    gpu.stream.get().synchronize().unwrap();
    assert!(gpu.pe.shows_fault());
    assert!(cluster.settle()[0].contains("expert_ids[0, 0] is 7"));
}

#[test]
fn the_host_can_wait_for_a_recording_that_has_yet_to_begin() {
    let (cluster, config) = (Cluster::new(1, HEAP), config(1, 1, 1));
    let gpu = &cluster.gpus[0];
    let [good, bad] = [0, 7].map(|id| {
        let ids = [Array::of(DType::I32, &[1, 1], &[id])];
        let call = gpu.stage(Verb::Route, config, None, &ids);
        let recording = Recording::of(gpu.stream.get(), || gpu.enqueue(&call, &cluster).unwrap());
        (call, recording)
    });
    (0..200).for_each(|_| good.1.replay(gpu.stream.get()));
    bad.1.replay(gpu.stream.get());
    gpu.pe.await_recordings().unwrap();
    assert!(gpu.pe.shows_fault());
}

#[test]
fn a_call_beside_the_stream_does_not_read_its_place_operand() {
    // The caller may reuse that memory as soon as the call is queued.
    let cluster = Cluster::new(1, HEAP);
    let (gpu, pes, place) = (&cluster.gpus[0], &[0], 4096);
    let (stream, signature) = (gpu.stream.get(), roll_call_signature(Verb::Route));
    for is_beside in [false, true] {
        let members = Members::Listed { pes, place };
        let rounds = gpu.pe.call((stream, is_beside), members, (1, 1), signature);
        assert_eq!(rounds.unwrap().arguments(false).place == 0, is_beside);
    }
}

#[test]
fn two_calls_that_run_at_once_are_an_error() {
    let (cluster, mut rng, config) = (Cluster::new(2, HEAP), Rng::with_seed(2), config(2, 4, 20));
    let (gpu, ids) = (&cluster.gpus[0], random_ids(&mut rng, &config, 5, 2));
    let other = OwnedStream::new(gpu.pe.device()).unwrap();
    gpu.pe.finish(gpu.stream.get()).unwrap();
    // The other rank never comes, so the first call is still running when the second begins.
    let calls = [gpu.stream.get(), other.get()].map(|stream| {
        let call = gpu.stage(Verb::Route, config, None, &ids[0]);
        let recording = Recording::of(gpu.stream.get(), || gpu.enqueue(&call, &cluster).unwrap());
        (call, recording, stream)
    });
    for (_, recording, stream) in &calls {
        recording.replay(*stream);
    }
    calls
        .iter()
        .for_each(|(.., stream)| stream.synchronize().unwrap());
    assert!(cluster.settle()[0].contains("two calls ran at once"));
}

#[test]
fn the_callers_stream_waits_for_calls_beside_it_only_at_its_next_call() {
    let (mut cluster, mut rng) = (Cluster::new(2, HEAP), Rng::with_seed(3));
    let config = config(2, 4, 20);
    let calls = layer(&mut rng, config, 5, 1100);
    let staged = Vec::from_iter(cluster.gpus.iter().enumerate().map(|(rank, gpu)| {
        (calls.each_ref()).map(|(verb, all)| gpu.stage(*verb, config, None, &all[rank]))
    }));
    for (rank, own) in staged.iter().enumerate() {
        cluster.is_beside = true;
        let gpu = &cluster.gpus[rank];
        own[..2]
            .iter()
            .for_each(|call| gpu.enqueue(call, &cluster).unwrap());
        // On the first rank, this would never end if it waited for those calls.
        gpu.stream.get().synchronize().unwrap();
        assert!(rank == 1 || !gpu.pe.is_idle());
        // A call on the caller's stream follows them.
        cluster.is_beside = false;
        cluster.gpus[rank].enqueue(&own[2], &cluster).unwrap();
        sleep(Duration::from_millis(20));
    }
    for (idx, (verb, operands)) in calls.iter().enumerate() {
        let results = (cluster.gpus.iter().zip(&staged)).map(|(gpu, own)| gpu.download(&own[idx]));
        assert_same(
            &results.collect(),
            &on_cpu(*verb, config, operands),
            "beside",
        );
    }
}
