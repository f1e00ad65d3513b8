//! The kernels that are built into this crate, and the sizes of their launches.

use std::sync::Arc;

use hip_sys::hiprt::hipError_t;

use super::abi::{LANES, MAX_WAVES};
use crate::gpu::driver::{Device, Function, Grid, Module, api};
use crate::{Error, Result, ensure};

/// HIP reads the bundle's code objects in place.
#[repr(C, align(4096))]
struct Aligned<T: ?Sized>(T);

static BUNDLE: &Aligned<[u8]> =
    &Aligned(*include_bytes!(concat!(env!("OUT_DIR"), "/kernels.hipfb")));

/// Half a block's limit, which leaves room on every compute unit for the kernels of RCCL.
const DEFAULT_WAVES: usize = 8;
const MAX_BLOCKS: usize = 1 << 16;

/// The offload bundle, with one code object for each of the [`architectures`].
pub fn bundle() -> &'static [u8] {
    &BUNDLE.0
}

/// The architectures that the kernels were compiled for: none in a CPU-only build.
pub fn architectures() -> Vec<&'static str> {
    env!("MOEWAY_BUILT_ARCHS").split_terminator(',').collect()
}

/// The name and version of the compiler that made the kernels.
pub fn compiler() -> &'static str {
    env!("MOEWAY_GPU_COMPILER")
}

/// Fails in a CPU-only build, and says how to get the other kind.
pub fn ensure_built() -> Result<()> {
    match bundle() {
        [] => Err(Error::Rocm(
            "this build of moeway has no GPU kernels; set ROCM_PATH to a ROCm installation, or \
             install clang-22, clang-tools-22 and lld-22, then install moeway again with \
             pip's --force-reinstall --no-cache-dir"
                .into(),
        )),
        _ => Ok(()),
    }
}

/// A caller's choice of launch size. What is left out follows from the GPU and the work.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct GridChoice {
    /// The blocks. Results do not depend on it.
    pub num_blocks: Option<usize>,
    /// The waves of each block, at most 16.
    pub num_waves: Option<usize>,
}

impl GridChoice {
    /// The nearest to these sizes that a GPU can launch. One that is not positive is left out.
    pub fn at_most(num_blocks: i32, num_waves: i32) -> Self {
        let within = |size: i32, limit| (size > 0).then(|| usize::min(size as usize, limit));
        Self {
            num_blocks: within(num_blocks, MAX_BLOCKS),
            num_waves: within(num_waves, MAX_WAVES),
        }
    }

    /// Checks that a GPU can launch it.
    pub fn validate(self) -> Result<()> {
        let (blocks, waves) = (self.num_blocks.unwrap_or(1), self.num_waves.unwrap_or(1));
        ensure!(
            (1..=MAX_BLOCKS).contains(&blocks) && (1..=MAX_WAVES).contains(&waves),
            "a grid has 1 to {MAX_BLOCKS} blocks of 1 to {MAX_WAVES} waves, not {blocks} of {waves}"
        );
        Ok(())
    }
}

/// The kernels of native/kernels/module.hip, loaded on one GPU.
#[allow(missing_docs)]
pub struct Kernels {
    pub module: Arc<Module>,
    pub barrier: Function,
    pub roll_call: Function,
    pub route: Function,
    /// A dispatch that only copies.
    pub dispatch: Function,
    /// One that scales or quantises, for each code of a wire format.
    pub dispatch_numbers: [Function; 5],
    /// The same with products.
    pub dispatch_products: [Function; 5],
    /// For each of the kernels' `Wire`.
    pub combine: [Function; 8],
    /// The same for a combine that rounds twice, which the drop-in does not.
    pub twice: [Function; 5],
    pub positions: Function,
    pub dot: Function,
    pub shmem: Function,
    pub copy: Function,
    pub atomic: Function,
    num_compute_units: usize,
}

impl Kernels {
    /// Loads the code object for `device`.
    pub fn load(device: Device) -> Result<Self> {
        ensure_built()?;
        // SAFETY: the bundle is the compiler's output.
        let module = match unsafe { Module::load(device, bundle()) } {
            Err(error)
                if api::is(&error, hipError_t::hipErrorNoBinaryForGpu)
                    || api::is(&error, hipError_t::hipErrorInvalidImage) =>
            {
                return Err(Error::Rocm(format!(
                    "{error}: this build has kernels for {}, and none fits GPU {} ({}); install \
                     moeway again with its architecture in MOEWAY_ROCM_ARCHS",
                    architectures().join(", "),
                    device.ordinal(),
                    device.name()?
                )));
            }
            module => module?,
        };
        let num_lanes = device.num_lanes()?;
        ensure!(
            num_lanes == LANES,
            "the kernels need waves of {LANES} lanes, not {num_lanes}"
        );
        Ok(Self {
            barrier: module.function(c"moeway_barrier")?,
            roll_call: module.function(c"moeway_roll_call")?,
            route: module.function(c"moeway_route")?,
            dispatch: module.function(c"moeway_dispatch")?,
            dispatch_numbers: [
                module.function(c"moeway_dispatch_numbers")?,
                module.function(c"moeway_dispatch_fp8")?,
                module.function(c"moeway_dispatch_fp4")?,
                module.function(c"moeway_dispatch_mxfp8")?,
                module.function(c"moeway_dispatch_mxfp4")?,
            ],
            dispatch_products: [
                module.function(c"moeway_dispatch_products")?,
                module.function(c"moeway_products_fp8")?,
                module.function(c"moeway_products_fp4")?,
                module.function(c"moeway_products_mxfp8")?,
                module.function(c"moeway_products_mxfp4")?,
            ],
            combine: [
                module.function(c"moeway_combine")?,
                module.function(c"moeway_combine_fp8")?,
                module.function(c"moeway_combine_fp4")?,
                module.function(c"moeway_combine_mxfp8")?,
                module.function(c"moeway_combine_mxfp4")?,
                module.function(c"moeway_combine_blocks8")?,
                module.function(c"moeway_combine_blocks8")?,
                module.function(c"moeway_combine_blocks4")?,
            ],
            twice: [
                module.function(c"moeway_twice")?,
                module.function(c"moeway_twice_fp8")?,
                module.function(c"moeway_twice_fp4")?,
                module.function(c"moeway_twice_mxfp8")?,
                module.function(c"moeway_twice_mxfp4")?,
            ],
            positions: module.function(c"moeway_positions")?,
            dot: module.function(c"moeway_dot")?,
            shmem: module.function(c"moeway_shmem")?,
            copy: module.function(c"moeway_copy")?,
            atomic: module.function(c"moeway_atomic")?,
            num_compute_units: device.num_compute_units()?,
            module,
        })
    }

    /// The grid for `num_items` pieces of work of a wave each. Its blocks may spin, so unless the
    /// caller asks for more there is at most one for each compute unit.
    pub fn grid(&self, choice: GridChoice, num_items: usize) -> Grid {
        let num_waves = choice
            .num_waves
            .unwrap_or(num_items.clamp(1, DEFAULT_WAVES));
        let enough = num_items
            .div_ceil(num_waves)
            .clamp(1, self.num_compute_units);
        Grid {
            num_blocks: choice.num_blocks.unwrap_or(enough) as u32,
            num_threads: (num_waves * LANES) as u32,
        }
    }
}
