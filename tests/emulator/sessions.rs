//! The kernels of `moeway.shmem` and of the drop-in. tests/multi_gpu runs them under JAX; here the
//! sanitizers can watch.

use bytemuck::Zeroable;
use fastrand::Rng;
use moeway::core::codec::Quant;
use moeway::core::config::{Config, Layout};
use moeway::core::tensor::{DType, Float};
use moeway::core::verb::{Terms, Verb};
use moeway::cpu::reference;
use moeway::gpu::driver::{DeviceMemory, Grid, Pinned};
use moeway::gpu::{HeapSize, abi};
use moeway::shmem::{Handle, Numbers};

use crate::cluster::*;

#[test]
fn the_drop_ins_quantisation_has_the_bits_of_the_cpu() {
    let (mut cluster, mut rng) = (Cluster::new(2, 1 << 20), Rng::with_seed(1));
    // At the last width, a call takes several rounds.
    for (float, width, capacity) in [
        (Float::F64, 3, 4),
        (Float::F16, 113, 4),
        (Float::F32, 896, 4),
        (Float::Bf16, 4099, 500),
    ] {
        let config = Config {
            layout: Layout::Rank,
            ..config(2, 2, capacity)
        };
        let routing = on_cpu(Verb::Route, config, &random_ids(&mut rng, &config, 2, 4));
        let rows = [(); 2].map(|()| {
            let used = Array::random(&mut rng, DType::Float(float), &[4, width]);
            let mut rows = Array::zeros(used.shape.with_rows(capacity));
            rows.bytes_mut()[..used.bytes().len()].copy_from_slice(used.bytes());
            // Any bits: values that saturate, subnormals, infinities and NaNs.
            rng.fill(&mut rows.bytes_mut()[..width]);
            rows
        });
        for quant in &Quant::ALL[1..] {
            cluster.quant = *quant;
            let operands = routed(&routing, |rank| vec![rows[rank].clone()]);
            let terms = Terms {
                quant: *quant,
                ..Terms::new(Verb::Combine, config)
            };
            assert_same(
                &cluster.run(Verb::Combine, config, &operands),
                &reference::call(terms, &operands).unwrap(),
                &format!("{quant:?} of {width}"),
            );
        }
    }
}

#[test]
fn a_signal_announces_what_every_block_has_put() {
    const NUM_BYTES: usize = 40_001;
    const OPERATIONS: [(u32, u32); 3] = [(2, 1), (4, 0), (1, 0)];
    let cluster = Cluster::with_size(
        2,
        HeapSize {
            exchange: 1 << 20,
            symmetric: 1 << 16,
        },
    );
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
