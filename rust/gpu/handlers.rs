//! The custom calls that XLA makes on the ROCm platform.
//!
//! The host cannot know which GPU holds which rank. So `moeway_rocm_pe` gives each device its PE
//! number, the program gathers those over the mesh, and each verb takes the table after `place`.

use super::world::{self, Local};
use super::{DeviceArray, Exchange, GpuPe, GridChoice, Members, kernels};
use crate::core::config::Config;
use crate::core::tensor::{DType, Shape};
use crate::core::verb::{Terms, Verb};
use crate::ffi::{Buffer, Call, Launch, Memory, Target};
use crate::gpu::driver::Stream;
use crate::{Error, Result, ensure, target, verb_targets};

/// The operation that errors of the PE number's call name.
pub const IDENTIFY: &str = "moeway on ROCm";

/// The targets for the ROCm platform.
pub fn targets() -> Vec<Target> {
    let number = target!("moeway_rocm_pe", Memory::Device, IDENTIFY, |call| {
        let (local, stream) = locate(&call)?;
        // SAFETY: the results of a call on this platform are valid on its stream.
        unsafe { identify(&local.pe, stream, call.buffers().results()) }
    });
    let verbs = verb_targets!("moeway_rocm_", Memory::Device, |verb, call| execute(
        verb, &call
    ));
    [&verbs[..], &[number]].concat()
}

/// The stream of a call on the ROCm platform.
pub(super) fn stream_of<'a>(call: &'a Call<'_>) -> Result<Stream<'a>> {
    kernels::ensure_built()?;
    // SAFETY: XLA's stream outlives the call.
    unsafe { Stream::from_raw(call.stream()?) }
}

fn locate<'a>(call: &'a Call<'_>) -> Result<(std::sync::Arc<Local>, Stream<'a>)> {
    let stream = stream_of(call)?;
    Ok((world::on_gpu(stream.device().ordinal())?, stream))
}

fn execute(verb: Verb, call: &Call<'_>) -> Result<()> {
    let (request, (local, stream)) = (Request::read(verb, call)?, locate(call)?);
    // SAFETY: the buffers of a call on this platform are valid on its stream.
    unsafe {
        request.serve(
            &local,
            stream,
            call.buffers().operands(),
            call.buffers().results(),
        )
    }
}

/// Queues the writing of the PE's number to the one result.
///
/// # Safety
///
/// The result is memory of the PE's GPU, and stays valid until `stream` has run the work.
pub unsafe fn identify(pe: &GpuPe, stream: Stream<'_>, results: &[Buffer]) -> Result<()> {
    ensure!(
        matches!(results, [number] if *number.shape() == Shape::new(DType::I32, &[1])),
        "the result is not one int32"
    );
    // SAFETY: the caller's promise, and the check above.
    unsafe { stream.fill(results[0].address() as u64, pe.pe_idx() as i32, 1) }
}

/// What a verb's custom call holds besides its buffers.
pub struct Request(Terms, Launch);

impl Request {
    /// Reads it from `call`.
    pub fn read(verb: Verb, call: &Call<'_>) -> Result<Self> {
        let config = Config::unpack(call.int32s("config")?)?;
        Ok(Self(Terms::new(verb, config), call.launch()?))
    }

    /// Raises the fault of an earlier launch, or else queues the call.
    ///
    /// # Safety
    ///
    /// The buffers are memory of the PE's GPU, and stay valid until `stream` has run the call.
    pub unsafe fn serve(
        self,
        local: &Local,
        stream: Stream<'_>,
        operands: &[Buffer],
        results: &[Buffer],
    ) -> Result<()> {
        let (Self(terms, launch), config) = (&self, self.0.config);
        let [place, table, operands @ ..] = operands else {
            return Err(Error::Invalid(
                "the call lacks its place or its members".into(),
            ));
        };
        ensure!(
            *place.shape() == Shape::new(DType::I32, &[2])
                && *table.shape() == Shape::new(DType::I32, &[config.num_devices()]),
            "the place is {} and the members are {}, for a mesh of {} devices",
            place.shape(),
            table.shape(),
            config.num_devices()
        );
        let members = Members::OnDevice {
            place: place.address() as u64,
            table: table.address() as u64,
        };
        if local.begins(*launch) {
            // Earlier launches may have had other members, so only some of these may hold a fault.
            // One that raised it alone would strand the others in their next collective.
            let mesh = (config.num_ranks, config.num_groups);
            local.take_stock()?;
            // SAFETY: the caller's promise.
            unsafe { local.pe.roll_call(stream, members, mesh, terms.verb) }?;
            local.settle()?;
        }
        let exchange = Exchange {
            terms,
            members,
            grid: GridChoice::default(),
            num_rows: None,
            follows: false,
            operands: &arrays(operands),
            results: &arrays(results),
        };
        // SAFETY: the caller's promise, and XLA gives each result a buffer of its own.
        unsafe { exchange.begin(&local.pe, stream) }?.finish()?;
        match world::is_blocking() && !super::muster::covers(local, *launch) {
            true => local.settle(),
            false => Ok(()),
        }
    }
}

/// XLA's buffers, as an [`Exchange`] takes them.
pub fn arrays(buffers: &[Buffer]) -> Vec<DeviceArray<'_>> {
    let arrays = buffers.iter().map(|buffer| DeviceArray {
        shape: buffer.shape(),
        address: buffer.address() as u64,
    });
    arrays.collect()
}
