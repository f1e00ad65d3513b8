//! The kernel of `moeway.shmem`. tests/multi_gpu runs it under JAX; here the sanitizers can watch.

use bytemuck::Zeroable;
use fastrand::Rng;
use moeway::core::tensor::DType;
use moeway::gpu::abi;
use moeway::gpu::driver::{DeviceMemory, Grid, Pinned};
use moeway::shmem::{Handle, Numbers};

use crate::cluster::*;

#[test]
fn a_signal_announces_what_every_block_has_put() {
    const NUM_BYTES: usize = 40_001;
    // The codes of `Operation` in native/kernels/common/abi.h, each with its modifier: a put that
    // sets a signal, a wait until that signal is equal to a value, and a get.
    const OPERATIONS: [(u32, u32); 3] = [(2, 1), (4, 0), (1, 0)];
    let cluster = Cluster::with_size(2, WITH_SYMMETRIC);
    let start = cluster.gpus[0].pe.shmem_world().begin;
    let signal = Handle {
        offset: start,
        num_bytes: 8,
        item_bytes: 8,
        ..Zeroable::zeroed()
    };
    let array = Handle {
        offset: start + 8,
        num_bytes: NUM_BYTES as u64,
        item_bytes: 1,
        ..signal
    };
    let message = |pe| {
        Array::random(
            &mut Rng::with_seed(pe),
            DType::Opaque("uint8", 8),
            &[NUM_BYTES],
        )
    };

    // Each PE puts with a signal, waits for the other's, and gets what came, into the same buffer.
    let calls = Vec::from_iter((0..).zip(&cluster.gpus).map(|(pe, gpu)| {
        let hold = |bytes: &[u8]| DeviceMemory::holding(gpu.pe.device(), bytes).unwrap();
        let numbers = [1 - pe, pe].map(|pe| Numbers {
            pe,
            value: 1,
            ..Numbers::default()
        });
        let memory = [
            message(pe as u64).bytes(),
            bytemuck::bytes_of(&[array, signal]),
            bytemuck::bytes_of(&numbers),
            &[0; 128],
        ]
        .map(hold);
        let [data, handles, numbers, rest] = memory.each_ref().map(DeviceMemory::address);
        let report = Pinned::<abi::ShmemReport>::new(gpu.pe.device()).unwrap();
        for (idx, (operation, modifier)) in OPERATIONS.into_iter().enumerate() {
            // The wait and the get skip 40 bytes to the second `Numbers`, which name this PE. The
            // wait skips 32 bytes to the signal's handle.
            let args = abi::ShmemArgs {
                world: gpu.pe.shmem_world(),
                state: rest,
                next_handles: rest + 64,
                report: report.device_address(),
                live: handles,
                num_live: 2,
                numbers: numbers + [0, 40, 40][idx],
                handles: handles + [0, 32, 0][idx],
                num_handles: [2, 1, 1][idx],
                data,
                num_bytes: [NUM_BYTES as u64, 0, NUM_BYTES as u64][idx],
                operation,
                modifier,
                epoch: 1,
                ..Zeroable::zeroed()
            };
            let grid = Grid {
                num_blocks: 3,
                num_threads: 128,
            };
            // SAFETY: all that the kernel uses is kept until the download below.
            unsafe { gpu.pe.kernels().shmem.launch(gpu.stream.get(), grid, &args) }.unwrap();
        }
        (gpu, memory, report)
    }));
    for (pe, (gpu, memory, _)) in (0..).zip(&calls) {
        let mut got = vec![0; NUM_BYTES];
        // SAFETY: the memory is of this size.
        unsafe { gpu.stream.get().download(memory[0].address(), &mut got) }.unwrap();
        assert!(got == message(1 - pe).bytes());
    }
}
