//! The trials of the kernels of `moeway.shmem`. The staging area stands for symmetric memory.

use std::sync::atomic::AtomicU64;

use bytemuck::{Zeroable, bytes_of};
use fastrand::Rng;

use super::Depth;
use super::trial::{Bench, SMALL_GRID};
use crate::Result;
use crate::gpu::{GpuPe, GridChoice, abi};
use crate::peers::Atomic;
use crate::shmem::{Handle, Numbers};

/// The codes of `Operation` in native/kernels/common/abi.h.
const PUT: u32 = 0;
const GET: u32 = 1;
/// The bytes by which a copy starts past an aligned address.
const SKEW: usize = 3;

pub(super) fn check(bench: &Bench<'_>, depth: Depth) -> Result<()> {
    for width in depth.widths(0) {
        // The longer ones take several waves.
        let mut bytes = vec![0; 13 * width];
        Rng::with_seed(0).fill(&mut bytes);
        check_copy(bench, &bytes)?;
        check_request(bench, PUT, &bytes)?;
        check_request(bench, GET, &bytes)?;
    }
    check_atomics(bench)?;
    (bench.trial()).run("shmem's barrier", |stream| bench.pe.barrier(stream))
}

fn world(pe: &GpuPe) -> abi::World {
    let staging = pe.heap().staging();
    abi::World {
        begin: staging.start as u64,
        end: staging.end as u64,
        ..pe.shmem_world()
    }
}

fn skewed(bytes: &[u8]) -> Vec<u8> {
    [&[0; SKEW], bytes].concat()
}

fn check_copy(bench: &Bench<'_>, bytes: &[u8]) -> Result<()> {
    let (kernels, mut trial) = (bench.pe.kernels(), bench.trial());
    let from = trial.operand(&skewed(bytes)) + SKEW as u64;
    let args = [trial.result(bytes), from, bytes.len() as u64];
    // SAFETY: the words are the kernel's `CopyArgs`, and name two arrays of the trial.
    trial.run(
        &format!("a copy of {} bytes", bytes.len()),
        |stream| unsafe { (kernels.copy).launch(stream, kernels.grid(SMALL_GRID, 1), &args) },
    )
}

/// A put or a get of a compiled program, on an array of this PE.
fn check_request(bench: &Bench<'_>, operation: u32, bytes: &[u8]) -> Result<()> {
    let (world, mut trial, filled) = (world(bench.pe), bench.trial_in_heap(), skewed(bytes));
    let (name, array, data) = match operation {
        PUT => {
            let array = trial.changed(&vec![0; filled.len()], &filled);
            ("put", array, trial.operand(bytes))
        }
        _ => ("get", trial.operand(&filled), trial.result(bytes)),
    };
    let handle = Handle {
        offset: array - world.heap,
        num_bytes: filled.len() as u64,
        item_bytes: 1,
        ..Zeroable::zeroed()
    };
    let numbers = Numbers {
        pe: world.pe.into(),
        offset: SKEW as i64,
        ..Numbers::default()
    };
    let handles = trial.operand(bytes_of(&handle));
    let args = abi::ShmemArgs {
        world,
        state: trial.operand(&[0; abi::SHMEM_STATE_BYTES]),
        // With the serial number 0, a request that works leaves its report as it was.
        report: trial.operand(&[0; size_of::<abi::ShmemReport>()]),
        live: handles,
        numbers: trial.operand(bytes_of(&numbers)),
        handles,
        next_handles: trial.result(bytes_of(&handle)),
        data,
        num_bytes: bytes.len() as u64,
        num_live: 1,
        num_handles: 1,
        operation,
        epoch: 1,
        ..Zeroable::zeroed()
    };
    let kernels = bench.pe.kernels();
    let what = format!("shmem.{name} of {} bytes", bytes.len());
    // SAFETY: all that the kernel uses is the PE's or the trial's, which outlives it.
    trial.run(&what, |stream| unsafe {
        (kernels.shmem).launch(stream, kernels.grid(SMALL_GRID, 1), &args)
    })
}

fn check_atomics(bench: &Bench<'_>) -> Result<()> {
    const OLD: u64 = 0x0123_4567_89ab_cdef;
    const VALUE: u64 = 0x8f1e_2d3c_cb5a_6978;
    let (world, kernels) = (world(bench.pe), bench.pe.kernels());
    for (op, atomic) in (0..).zip(Atomic::all(VALUE, OLD)) {
        let new = AtomicU64::new(OLD);
        atomic.apply(&new);
        let mut trial = bench.trial_in_heap();
        let args = abi::AtomicArgs {
            world,
            word: trial.changed(bytes_of(&OLD), bytes_of(&new.into_inner())),
            old: trial.result(bytes_of(&OLD)),
            value: VALUE,
            expected: OLD,
            op,
            pe: world.pe,
        };
        // SAFETY: all that the kernel uses is the PE's or the trial's, which outlives it.
        trial.run(&format!("shmem's atomic operation {op}"), |stream| unsafe {
            (kernels.atomic).launch(stream, kernels.grid(GridChoice::default(), 1), &args)
        })?;
    }
    Ok(())
}
