//! The emulator refuses what HIP refuses, so a pass on it says something about the host code.

use std::ptr::null_mut;

use bytemuck::Zeroable;
use hip_sys::hiprt::hipIpcMemHandle_t;
use moeway::gpu::abi;
use moeway::gpu::driver::{Caching, DeviceMemory, Grid, ImportedMemory, Module, OwnedStream};
use moeway::gpu::kernels::{self, Kernels};
use moeway::{Error, Result, hip};

use crate::cluster::device;

const ONE_WAVE: Grid = Grid {
    num_blocks: 1,
    num_threads: 64,
};

fn refusal<T>(outcome: Result<T>) -> String {
    match outcome {
        Err(Error::Hip { name, .. }) => name,
        _ => panic!("HIP did not refuse"),
    }
}

#[test]
fn an_ipc_handle_does_not_open_in_its_own_process() {
    let memory = DeviceMemory::new(device(0), 4096, Caching::Uncached).unwrap();
    let opened = ImportedMemory::open(device(1), memory.export().unwrap());
    assert_eq!(refusal(opened), "hipErrorInvalidContext");
}

#[test]
fn wrong_flags_are_refused() {
    let (library, mut start) = (device(0).library(), null_mut());
    let memory = DeviceMemory::new(device(0), 4096, Caching::Uncached).unwrap();
    let handle = hipIpcMemHandle_t {
        reserved: bytemuck::cast(memory.export().unwrap()),
    };
    // SAFETY: each call writes at most one pointer.
    let outcomes = unsafe {
        [
            hip!(library, hipIpcOpenMemHandle(&mut start, handle, 0)),
            hip!(library, hipExtMallocWithFlags(&mut start, 64, 7)),
            hip!(library, hipHostMalloc(&mut start, 64, 0xc000_0000)),
            hip!(library, hipDeviceEnablePeerAccess(1, 1)),
        ]
    };
    assert_eq!(outcomes.map(refusal), ["hipErrorInvalidValue"; 4]);
}

#[test]
fn work_needs_the_right_current_device() {
    let (library, stream) = (device(1).library(), OwnedStream::new(device(1)).unwrap());
    let memory = DeviceMemory::new(device(1), 64, Caching::Cached).unwrap();
    device(0).enable_peer_access(device(1)).unwrap();
    // SAFETY: the memory is ours, and of this size.
    let clear = || unsafe {
        hip!(
            library,
            hipMemsetAsync(memory.address() as _, 0, 64, stream.get().raw())
        )
    };
    assert_eq!(refusal(clear()), "hipErrorInvalidDevice");
    device(1).with(clear).unwrap();
    assert_eq!(
        refusal(clear()),
        "hipErrorInvalidDevice",
        "`with` puts the old device back"
    );

    let barrier = Kernels::load(device(0)).unwrap().barrier;
    // SAFETY: the launch is refused.
    let launched = unsafe { barrier.launch(stream.get(), ONE_WAVE, &abi::World::zeroed()) };
    assert_eq!(refusal(launched), "hipErrorInvalidDevice");
}

#[test]
fn a_peers_memory_needs_peer_access_and_stays_in_bounds() {
    let memory = DeviceMemory::new(device(101), 64, Caching::Cached).unwrap();
    let stream = OwnedStream::new(device(100)).unwrap();
    // SAFETY: the emulator checks the range.
    let clear = |num_bytes| unsafe { stream.get().zero(memory.address(), num_bytes) };
    assert_eq!(refusal(clear(64)), "hipErrorInvalidValue");
    for _ in 0..2 {
        device(100).enable_peer_access(device(101)).unwrap();
    }
    clear(64).unwrap();
    // SAFETY: the emulator refuses a copy from the host to another GPU.
    let uploaded = unsafe { stream.get().upload(memory.address(), &[0]) };
    assert_eq!(refusal(uploaded), "hipErrorInvalidValue");
    assert_eq!(refusal(clear(65)), "hipErrorInvalidValue");
    stream.get().synchronize().unwrap();
}

#[test]
fn launches_are_checked() {
    let (stream, barrier) = (
        OwnedStream::new(device(0)).unwrap(),
        Kernels::load(device(0)).unwrap().barrier,
    );
    // SAFETY: both launches are refused.
    let (short, large) = unsafe {
        let grid = Grid {
            num_threads: 2048,
            ..ONE_WAVE
        };
        (
            barrier.launch(stream.get(), ONE_WAVE, &0_u64),
            barrier.launch(stream.get(), grid, &abi::World::zeroed()),
        )
    };
    assert_eq!(refusal(short), "hipErrorInvalidValue");
    assert_eq!(refusal(large), "hipErrorInvalidConfiguration");
}

#[test]
fn modules_are_checked() {
    // SAFETY: the emulator reads no further than the first wrong byte.
    let (rubbish, real) = unsafe {
        (
            Module::load(device(0), b"rubbish\0"),
            Module::load(device(0), kernels::bundle()),
        )
    };
    assert_eq!(refusal(rubbish), "hipErrorInvalidImage");
    assert_eq!(
        refusal(real.unwrap().function(c"moeway_missing")),
        "hipErrorNotFound"
    );
}

#[test]
fn a_flag_in_cached_memory_fails_the_kernel() {
    let (stream, barrier) = (
        OwnedStream::new(device(0)).unwrap(),
        Kernels::load(device(0)).unwrap().barrier,
    );
    let heap = DeviceMemory::new(device(0), 4096, Caching::Cached).unwrap();
    let world = abi::World {
        heap: heap.address(),
        num_pes: 1,
        ..Zeroable::zeroed()
    };
    // SAFETY: the kernel fails at its first flag, before it needs the rest.
    unsafe { barrier.launch(stream.get(), ONE_WAVE, &world) }.unwrap();
    assert_eq!(
        refusal(stream.get().synchronize()),
        "hipErrorIllegalAddress"
    );
}
