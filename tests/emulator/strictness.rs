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

/// A stream of one GPU, and 64 bytes on the next. Peer access lasts, so each test has its own GPUs.
fn stream_and_peers_memory(ordinal: usize) -> (OwnedStream, DeviceMemory) {
    let memory = DeviceMemory::new(device(ordinal + 1), 64, Caching::Cached).unwrap();
    (OwnedStream::new(device(ordinal)).unwrap(), memory)
}

#[test]
fn a_peers_memory_needs_peer_access() {
    let (stream, memory) = stream_and_peers_memory(100);
    // SAFETY: the memory is ours, and of this size.
    let clear = || unsafe { stream.get().zero(memory.address(), 64) };
    assert_eq!(refusal(clear()), "hipErrorInvalidValue");
    // HIP refuses the second call, and the driver must take that for success.
    for _ in 0..2 {
        device(100).enable_peer_access(device(101)).unwrap();
    }
    clear().unwrap();
    stream.get().synchronize().unwrap();
}

#[test]
fn a_copy_from_the_host_to_another_gpu_is_refused() {
    let (stream, memory) = stream_and_peers_memory(102);
    device(102).enable_peer_access(device(103)).unwrap();
    // SAFETY: the memory is ours, and has room for the byte.
    let uploaded = unsafe { stream.get().upload(memory.address(), &[0]) };
    assert_eq!(refusal(uploaded), "hipErrorInvalidValue");
}

#[test]
fn a_range_past_the_end_of_an_allocation_is_refused() {
    let (stream, memory) = stream_and_peers_memory(104);
    device(104).enable_peer_access(device(105)).unwrap();
    // SAFETY: the emulator checks the range.
    let cleared = unsafe { stream.get().zero(memory.address(), 65) };
    assert_eq!(refusal(cleared), "hipErrorInvalidValue");
}

#[test]
fn a_launch_with_short_arguments_or_too_large_a_block_is_refused() {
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
fn an_image_that_is_no_bundle_is_refused() {
    // SAFETY: the emulator reads no further than the first wrong byte.
    let module = unsafe { Module::load(device(0), b"rubbish\0") };
    assert_eq!(refusal(module), "hipErrorInvalidImage");
}

#[test]
fn a_kernel_that_the_module_lacks_is_not_found() {
    // SAFETY: the bundle is a compiler's output.
    let module = unsafe { Module::load(device(0), kernels::bundle()) }.unwrap();
    assert_eq!(
        refusal(module.function(c"moeway_missing")),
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
