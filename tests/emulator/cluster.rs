//! A world of emulated GPUs that one thread drives, and the CPU back end to compare it with.

use std::sync::{Arc, Once};

use fastrand::Rng;
use moeway::Result;
use moeway::core::codec::Quant;
use moeway::core::config::{Config, Layout, Overflow, Planning};
use moeway::core::tensor::{DType, Float, Shape};
use moeway::core::verb::{Terms, Verb};
use moeway::cpu::reference;
pub use moeway::cpu::reference::{Array, PerRank, random_ids, routed};
use moeway::gpu::driver::{Device, DeviceMemory, OwnedStream};
use moeway::gpu::{DeviceArray, Exchange, GpuPe, GridChoice, HeapSize, Members, Seat, join};
use moeway::peers::LocalDirectory;

pub const F32: DType = DType::Float(Float::F32);
pub const BF16: DType = DType::Float(Float::Bf16);

// The positions of some of a route's results.
pub const DEMAND_IDX: usize = 2;
pub const SOURCE_IDX: usize = 3;
pub const SLOTS_IDX: usize = 5;
pub const STATUS_IDX: usize = 8;

/// A heap that has symmetric memory too.
pub const WITH_SYMMETRIC: HeapSize = HeapSize {
    exchange: 1 << 20,
    symmetric: 1 << 16,
};

/// An emulated GPU.
pub fn device(ordinal: usize) -> Device {
    static CHOOSE: Once = Once::new();
    CHOOSE.call_once(|| {
        if std::env::var_os("MOEWAY_HIP_LIBRARY").is_none() {
            let path = concat!(
                env!("CARGO_MANIFEST_DIR"),
                "/build/emulator/plain/libmoeway_emulator.so"
            );
            // SAFETY: no test reads the environment through C before it has a device.
            unsafe { std::env::set_var("MOEWAY_HIP_LIBRARY", path) };
        }
    });
    Device::new(ordinal).unwrap()
}

/// The plainest options, with one expert group. A route gives all its results.
pub fn config(num_ranks: usize, num_experts: usize, capacity: usize) -> Config {
    Config {
        num_ranks,
        num_groups: 1,
        num_experts,
        capacity,
        alignment: 1,
        layout: Layout::Expert,
        on_overflow: Overflow::Error,
        weighted: false,
        wire: None,
        rounds_twice: false,
        with_products: false,
        planning: Planning {
            reports: true,
            ..Planning::PLAIN
        },
    }
}

/// What the CPU back end computes.
pub fn on_cpu(verb: Verb, config: Config, operands: &PerRank) -> PerRank {
    reference::call(Terms::new(verb, config), operands).unwrap()
}

/// The operands of a dispatch or a combine: `routing`, and on each rank one random array.
pub fn with_random_rows(
    rng: &mut Rng,
    routing: &PerRank,
    dtype: DType,
    dims: [usize; 2],
) -> PerRank {
    routed(routing, |_| vec![Array::random(rng, dtype, &dims)])
}

/// Random operands for a route of top-2, and for a dispatch and a combine that follow it.
pub fn layer(
    rng: &mut Rng,
    config: Config,
    num_tokens: usize,
    width: usize,
) -> [(Verb, PerRank); 3] {
    let ids = random_ids(rng, &config, num_tokens, 2);
    let routing = on_cpu(Verb::Route, config, &ids);
    let [x, rows] = [num_tokens, config.capacity]
        .map(|num_rows| with_random_rows(rng, &routing, F32, [num_rows, width]));
    [
        (Verb::Route, ids),
        (Verb::Dispatch, x),
        (Verb::Combine, rows),
    ]
}

pub fn assert_same(found: &PerRank, expected: &PerRank, what: &str) {
    assert_eq!(found.len(), expected.len());
    for (rank, (found, expected)) in found.iter().zip(expected).enumerate() {
        for (idx, (found, expected)) in found.iter().zip(expected).enumerate() {
            assert_eq!(found.shape, expected.shape);
            let differs = found
                .bytes()
                .iter()
                .zip(expected.bytes())
                .position(|(a, b)| a != b);
            assert_eq!(
                differs, None,
                "a byte of result {idx} on rank {rank} differs: {what}"
            );
        }
    }
}

/// One GPU and its stream.
pub struct Gpu {
    pub stream: OwnedStream,
    pub pe: Arc<GpuPe>,
}

/// A call whose arrays are on the GPU.
pub struct Staged {
    verb: Verb,
    config: Config,
    members: Option<[DeviceMemory; 2]>,
    operands: Vec<(Shape, DeviceMemory)>,
    results: Vec<(Shape, DeviceMemory)>,
}

impl Gpu {
    fn upload(&self, bytes: &[u8]) -> DeviceMemory {
        DeviceMemory::holding(self.pe.device(), bytes).unwrap()
    }

    /// Uploads a call. `members` lists the PE of each rank of each group, unless they are in order.
    pub fn stage(
        &self,
        verb: Verb,
        config: Config,
        members: Option<&[i32]>,
        operands: &[Array],
    ) -> Staged {
        let members = members.map(|table| {
            let at = table
                .iter()
                .position(|&pe| pe as usize == self.pe.pe_idx())
                .unwrap();
            let place = [at % config.num_ranks, at / config.num_ranks].map(|idx| idx as i32);
            [&place[..], table].map(|words| self.upload(bytemuck::cast_slice(words)))
        });
        let mut results = reference::empty_results(verb, &config, operands).unwrap();
        results
            .iter_mut()
            .for_each(|array| array.bytes_mut().fill(0x7b));
        let [operands, results] = [operands, &results].map(|arrays| {
            arrays
                .iter()
                .map(|array| (array.shape.clone(), self.upload(array.bytes())))
                .collect()
        });
        Staged {
            verb,
            config,
            members,
            operands,
            results,
        }
    }

    /// Queues a call with the options of `cluster`.
    pub fn enqueue(&self, call: &Staged, cluster: &Cluster) -> Result<()> {
        let [operands, results] = [&call.operands, &call.results].map(|arrays| {
            Vec::from_iter(arrays.iter().map(|(shape, memory)| DeviceArray {
                shape,
                address: memory.address(),
            }))
        });
        let members = call
            .members
            .as_ref()
            .map_or(Members::InOrder, |[place, table]| Members::OnDevice {
                place: place.address(),
                table: table.address(),
            });
        let exchange = Exchange {
            terms: &Terms {
                max_tokens: cluster.max_tokens,
                quant: cluster.quant,
                ..Terms::new(call.verb, call.config)
            },
            members,
            grid: cluster.grid,
            num_rows: None,
            follows: false,
            operands: &operands,
            results: &results,
        };
        // SAFETY: `stage` made the arrays and the table, and freeing them waits for the GPU.
        unsafe {
            match cluster.is_beside {
                true => exchange.begin(&self.pe, self.stream.get()),
                false => exchange.run(&self.pe, self.stream.get()),
            }
        }
    }

    /// Gives a call other operands of the same shapes.
    pub fn refill(&self, call: &Staged, operands: &[Array]) {
        for ((shape, memory), array) in call.operands.iter().zip(operands) {
            assert_eq!(*shape, array.shape);
            // SAFETY: the memory has the array's size.
            unsafe { self.stream.get().upload(memory.address(), array.bytes()) }.unwrap();
        }
    }

    pub fn download(&self, call: &Staged) -> Vec<Array> {
        let download = |(shape, memory): &(Shape, DeviceMemory)| {
            let mut array = Array::zeros(shape.clone());
            // SAFETY: the memory has the array's size.
            unsafe {
                self.stream
                    .get()
                    .download(memory.address(), array.bytes_mut())
            }
            .unwrap();
            array
        };
        call.results.iter().map(download).collect()
    }
}

pub fn for_verbs(exchange: usize) -> HeapSize {
    HeapSize {
        exchange,
        symmetric: 0,
    }
}

/// Connected GPUs, and the options that all their calls are made with.
pub struct Cluster {
    pub gpus: Vec<Gpu>,
    pub grid: GridChoice,
    pub max_tokens: Option<usize>,
    pub quant: Quant,
    /// Whether calls run beside the caller's stream, which then does not wait for them.
    pub is_beside: bool,
}

impl Cluster {
    pub fn new(num_pes: usize, heap_bytes: usize) -> Self {
        Self::with_size(num_pes, for_verbs(heap_bytes))
    }

    pub fn with_size(num_pes: usize, size: HeapSize) -> Self {
        let seats = (0..num_pes).map(|pe_idx| Seat {
            pe_idx,
            ordinal: device(pe_idx).ordinal(),
        });
        let pes = join(
            &LocalDirectory::default(),
            &Vec::from_iter(seats),
            num_pes,
            size,
        )
        .unwrap();
        let gpus = pes.into_iter().map(|pe| Gpu {
            stream: OwnedStream::new(pe.device()).unwrap(),
            pe,
        });
        Self {
            gpus: gpus.collect(),
            grid: GridChoice::default(),
            max_tokens: None,
            quant: Quant::None,
            is_beside: false,
        }
    }

    /// Runs a call on as many GPUs as have operands, and leaves any fault for `settle`.
    pub fn run(&self, verb: Verb, config: Config, operands: &PerRank) -> PerRank {
        self.run_among(verb, config, None, operands)
    }

    /// The same, with `members` as in [`Gpu::stage`].
    pub fn run_among(
        &self,
        verb: Verb,
        config: Config,
        members: Option<&[i32]>,
        operands: &PerRank,
    ) -> PerRank {
        let ranks = self.gpus.iter().zip(operands);
        let calls: Vec<_> = ranks
            .map(|(gpu, own)| (gpu, gpu.stage(verb, config, members, own)))
            .collect();
        for (gpu, call) in &calls {
            gpu.enqueue(call, self).unwrap();
        }
        calls.iter().map(|(gpu, call)| gpu.download(call)).collect()
    }

    /// Waits for every GPU, and takes its pending error, or an empty string if it has none.
    pub fn settle(&self) -> Vec<String> {
        let errors = self.gpus.iter().map(|gpu| gpu.pe.settle().err());
        errors
            .map(|error| error.map(|error| error.to_string()).unwrap_or_default())
            .collect()
    }

    /// Runs a call, and demands the CPU back end's bits.
    pub fn check(&self, verb: Verb, config: Config, operands: &PerRank) -> PerRank {
        let results = self.run(verb, config, operands);
        assert_eq!(self.settle().concat(), "");
        let shapes: Vec<_> = operands[0]
            .iter()
            .map(|array| array.shape.to_string())
            .collect();
        let what = format!("{verb:?} of {shapes:?} with {config:?} on {:?}", self.grid);
        assert_same(&results, &on_cpu(verb, config, operands), &what);
        results
    }

    /// Checks every verb, with and without weights, on random arrays with rows of `width`.
    pub fn check_all(
        &self,
        rng: &mut Rng,
        config: Config,
        (num_tokens, top_k): (usize, usize),
        float: Float,
        width: usize,
    ) {
        let ids = random_ids(rng, &config, num_tokens, top_k);
        let routing = self.check(Verb::Route, config, &ids);
        let dtype = DType::Float(float);
        let x = (dtype, [num_tokens, width]);
        let rows = (dtype, [config.capacity, width]);
        let weights = (DType::Float(float.accumulator()), [num_tokens, top_k]);
        let bytes = (DType::Opaque("uint8", 8), [num_tokens, width + 2]);
        let [weighted, twice] =
            [(true, false), (false, true)].map(|(weighted, rounds_twice)| Config {
                weighted,
                rounds_twice,
                ..config
            });
        let weighted_twice = Config {
            weighted: true,
            ..twice
        };
        let with_products = Config {
            with_products: true,
            ..weighted
        };
        for (verb, config, arrays) in [
            (Verb::Dispatch, config, &[x, bytes][..]),
            (Verb::Dispatch, weighted, &[weights, x]),
            (Verb::Dispatch, with_products, &[weights, x, rows]),
            (Verb::Combine, config, &[rows]),
            (Verb::Combine, weighted, &[weights, rows]),
            (Verb::Combine, twice, &[rows]),
            (Verb::Combine, weighted_twice, &[weights, rows]),
            (Verb::Dot, config, &[x, rows]),
        ] {
            let random = |_| {
                arrays
                    .iter()
                    .map(|(dtype, dims)| Array::random(rng, *dtype, dims))
                    .collect()
            };
            self.check(verb, config, &routed(&routing, random));
        }
    }
}
