//! The shmem device library, through the kernels of library.hip and examples/device.

use std::ffi::CStr;
use std::sync::Arc;
use std::time::Duration;

use moeway::gpu::driver::{Grid, Module};
use moeway::gpu::{kernels, library};
use moeway::settings;

use crate::cluster::*;

// Two mistakes of `blunder` in library.hip, whose waits no other PE ends.
const WAIT_FOR_A_SIGNAL: u32 = 6;
const LONE_BARRIER: u32 = 7;

/// A GPU, with the module that `make emulator` compiles from guests.hip.
struct Guest<'a> {
    gpu: &'a Gpu,
    module: Arc<Module>,
    /// The first byte of symmetric memory.
    base: u64,
}

impl<'a> Guest<'a> {
    fn uninitialised(gpu: &'a Gpu) -> Self {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/build/emulator/guests.hipfb");
        // SAFETY: the file is a compiler's output.
        let module = unsafe { Module::load(gpu.pe.device(), std::fs::read(path).unwrap().leak()) };
        let world = gpu.pe.shmem_world();
        Self {
            gpu,
            module: module.unwrap(),
            base: world.heap + world.begin,
        }
    }

    fn new(gpu: &'a Gpu) -> Self {
        let this = Self::uninitialised(gpu);
        // SAFETY: the module is loaded, and idle.
        unsafe { library::module_init(&gpu.pe, this.module.raw()) }.unwrap();
        this
    }

    /// `args` are the kernel's parameters, packed into words.
    fn launch<const N: usize>(&self, name: &CStr, args: [u32; N]) {
        let grid = Grid {
            num_blocks: 1,
            num_threads: 192,
        };
        // SAFETY: the emulator checks the size of `args`, and each test waits for its kernels.
        unsafe {
            self.module
                .function(name)
                .unwrap()
                .launch(self.gpu.stream.get(), grid, &args)
        }
        .unwrap();
    }

    /// The two halves of the address at `offset`.
    fn at(&self, offset: usize) -> [u32; 2] {
        bytemuck::cast(self.base + offset as u64)
    }

    fn read<const N: usize>(&self, offset: u64) -> [u32; N] {
        let mut words = [0; N];
        // SAFETY: the emulator checks the range.
        unsafe {
            self.gpu
                .stream
                .get()
                .download(self.base + offset, bytemuck::cast_slice_mut(&mut words))
        }
        .unwrap();
        words
    }

    /// Queues a mistake of library.hip.
    fn blunder(&self, mistake: u32) {
        let ([a, b], [c, d]) = (self.at(0), self.at(WITH_SYMMETRIC.symmetric));
        self.launch(c"blunder", [a, b, c, d, mistake]);
    }

    /// Checks that the call of `blunder` returned 1 and wrote nothing, and takes its error.
    fn error(&self) -> String {
        assert_eq!(
            (
                self.read(0),
                self.read(WITH_SYMMETRIC.symmetric as u64 - 16)
            ),
            ([0, 1, 0, 0], [0; 4])
        );
        self.gpu.pe.take_shmem_fault().unwrap_err().to_string()
    }
}

#[test]
fn a_ring_put_reaches_the_next_pe() {
    let cluster = Cluster::with_size(3, WITH_SYMMETRIC);
    let guests = Vec::from_iter(cluster.gpus.iter().map(Guest::new));
    guests
        .iter()
        .for_each(|guest| guest.launch(c"ring_put", guest.at(0)));
    assert_eq!(
        Vec::from_iter(guests.iter().map(|guest| guest.read(0))),
        [[2], [0], [1]]
    );
}

#[test]
fn a_put_with_a_signal_goes_round_the_ring() {
    const WORDS: usize = 3000;
    let cluster = Cluster::with_size(3, WITH_SYMMETRIC);
    let guests = Vec::from_iter(cluster.gpus.iter().map(Guest::new));
    let message = |pe: usize| std::array::from_fn::<u32, WORDS, _>(|idx| (pe << 20 | idx) as u32);
    for (pe, guest) in guests.iter().enumerate() {
        // SAFETY: the range is within the heap.
        unsafe {
            guest
                .gpu
                .stream
                .get()
                .upload(guest.base, bytemuck::bytes_of(&message(pe)))
        }
        .unwrap();
    }
    for (round, guest) in (0..20).flat_map(|round| guests.iter().map(move |guest| (round, guest))) {
        let [[a, b], [c, d], [e, f]] = [4 * WORDS, 0, 8 * WORDS].map(|offset| guest.at(offset));
        guest.launch(
            c"ring_put_signal",
            [a, b, c, d, 4 * WORDS as u32, 0, e, f, round],
        );
    }
    for (pe, guest) in guests.iter().enumerate() {
        assert_eq!(
            guest.read(0),
            message((pe + 1) % 3),
            "after 20 steps round a ring of 3"
        );
        guest.gpu.pe.take_shmem_fault().unwrap();
    }
}

#[test]
fn the_c_names_copy_signal_and_synchronise_between_pes() {
    for num_pes in [1, 4] {
        let cluster = Cluster::with_size(num_pes, WITH_SYMMETRIC);
        let guests = Vec::from_iter(cluster.gpus.iter().map(Guest::new));
        guests
            .iter()
            .for_each(|guest| guest.launch(c"exercise", guest.at(0)));
        for guest in &guests {
            assert_eq!(guest.read(0), [0, 1], "the line of library.hip that failed");
            guest.gpu.pe.take_shmem_fault().unwrap();
        }
    }
}

#[test]
fn a_mistake_writes_nothing_and_is_reported() {
    settings::update(|settings| settings.timeout = Duration::from_millis(200));
    let cluster = Cluster::with_size(2, WITH_SYMMETRIC);
    let guest = Guest::new(&cluster.gpus[0]);
    let outside = "is not within symmetric memory";
    let causes = [
        "there is no PE -1 among 2",
        outside,
        outside,
        outside,
        "is not aligned",
        "operation code 21",
        "waiting for a signal",
        "waiting for PE 1",
    ];
    for (mistake, cause) in (0..).zip(causes) {
        guest.blunder(mistake);
        let error = guest.error();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn ctrl_c_ends_a_wait() {
    let cluster = Cluster::with_size(2, WITH_SYMMETRIC);
    let guest = Guest::new(&cluster.gpus[0]);
    guest.blunder(WAIT_FOR_A_SIGNAL);
    std::thread::scope(|threads| {
        // Only a wait that has begun is interrupted.
        let error = threads.spawn(|| guest.error());
        while !error.is_finished() {
            guest.gpu.pe.interrupt();
            std::thread::sleep(Duration::from_millis(5));
        }
        assert!(error.join().unwrap().starts_with("Ctrl-C"));
    });
}

#[test]
fn a_peers_death_ends_a_wait() {
    let cluster = Cluster::with_size(2, WITH_SYMMETRIC);
    let guest = Guest::new(&cluster.gpus[0]);
    guest.blunder(WAIT_FOR_A_SIGNAL);
    guest.gpu.pe.mark_dead(1);
    assert_eq!(guest.error(), "PE 1 has died or exited");
}

#[test]
fn calls_fail_until_the_module_is_initialised() {
    let cluster = Cluster::with_size(1, WITH_SYMMETRIC);
    let guest = Guest::uninitialised(&cluster.gpus[0]);
    for mistake in [WAIT_FOR_A_SIGNAL, LONE_BARRIER] {
        guest.blunder(mistake);
        assert_eq!(guest.read(0), [0, 1]);
    }
}

#[test]
fn a_module_that_does_not_use_the_library_cannot_be_initialised() {
    let cluster = Cluster::with_size(1, WITH_SYMMETRIC);
    // SAFETY: the bundle is a compiler's output, and its module is idle.
    let outcome = unsafe {
        let other = Module::load(device(0), kernels::bundle()).unwrap();
        library::module_init(&cluster.gpus[0].pe, other.raw())
    };
    assert!(
        outcome
            .unwrap_err()
            .to_string()
            .contains("none of its kernels uses")
    );
}
