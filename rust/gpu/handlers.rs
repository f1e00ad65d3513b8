//! The custom calls that XLA makes on the ROCm platform.
//!
//! | target | how it knows which GPU holds which rank |
//! | --- | --- |
//! | `listed_VERB` | Its `members` attribute has the JAX id of each. With `beside`, it only begins the call, and `finish` ends it. |
//! | `recorded_VERB` | The same. XLA may record it in a command buffer, so it never waits and is never `beside`. |
//! | `VERB` | A table follows `place`: `pe` gives each device its PE number, and the program gathers those. Each launch then starts with a wait. It serves meshes that span hosts, and programs that release 0.1.0 exported. |

use super::world::{self, Local};
use super::{DeviceArray, Exchange, GpuPe, GridChoice, Members, kernels};
use crate::core::config::Config;
use crate::core::tensor::{DType, Shape};
use crate::core::verb::{Terms, Verb};
use crate::ffi::{Buffer, Buffers, Call, Launch, Memory, Target};
use crate::gpu::driver::Stream;
use crate::{Error, Result, ensure, target, verb_targets};

/// How errors name the custom call that gives a device its PE number.
pub const IDENTIFY: &str = "moeway on ROCm";
/// How errors name the custom call that finishes a call which was only begun.
pub const FINISH: &str = "moeway's meanwhile=";

/// The targets for the ROCm platform.
pub fn targets() -> Vec<Target> {
    let number = target!("moeway_rocm_pe", Memory::Device, IDENTIFY, |call| {
        let (local, stream) = locate(&call)?;
        // SAFETY: the results of a call on this platform are valid on its stream.
        unsafe { identify(&local.pe, stream, call.buffers().results()) }
    });
    let finish = target!("moeway_rocm_finish", Memory::Device, FINISH, |call| {
        let (local, stream) = locate(&call)?;
        finish(&local, stream, call.buffers())
    });
    [
        &verb_targets!("moeway_rocm_", Memory::Device, |verb, call| {
            execute(Request::gathered(verb, &call)?, &call)
        })[..],
        &verb_targets!("moeway_rocm_listed_", Memory::Device, listed, attend, false),
        &verb_targets!(
            "moeway_rocm_recorded_",
            Memory::Device,
            listed,
            attend,
            true
        ),
        &[number, finish],
    ]
    .concat()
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

/// Raises the fault of an earlier launch. Nothing of this one has been queued, so nothing is left
/// running when XLA frees its buffers.
fn attend(verb: Verb, call: Call<'_>) -> Result<()> {
    let (local, stream) = locate(&call)?;
    local.attend(stream, verb, &world::numbers_of(call.int32s("members")?)?)
}

fn listed(verb: Verb, call: Call<'_>) -> Result<()> {
    execute(Request::listed(verb, &call)?, &call)
}

fn execute(request: Request, call: &Call<'_>) -> Result<()> {
    let ((local, stream), buffers) = (locate(call)?, call.buffers());
    // SAFETY: the buffers of a call on this platform are valid on its stream. Those of a call that
    // is only begun are operands of its `finish`, which makes the stream wait for it.
    unsafe { request.serve(&local, stream, buffers.operands(), buffers.results()) }
}

/// Makes `stream` wait for the calls that were begun. The operands are the results of one of them,
/// and then its operands after `place`.
pub fn finish(local: &Local, stream: Stream<'_>, buffers: &Buffers) -> Result<()> {
    local.pe.finish(stream)?;
    let arrays = addresses(buffers.operands());
    ensure!(
        local.forget_begun(&arrays) && arrays.starts_with(&addresses(buffers.results())),
        "XLA has moved an array while its rows were in flight; please report it, and leave out \
         meanwhile= and chunks= for now"
    );
    match world::is_blocking() {
        true => local.settle(),
        false => Ok(()),
    }
}

fn addresses<'a>(buffers: impl IntoIterator<Item = &'a Buffer>) -> Vec<usize> {
    let is_empty = |buffer: &Buffer| buffer.shape().dims.contains(&0);
    let buffers = buffers.into_iter().filter(|buffer| !is_empty(buffer));
    buffers.map(|buffer| buffer.address().addr()).collect()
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
pub struct Request {
    terms: Terms,
    seating: Seating,
}

enum Seating {
    Gathered(Launch),
    Listed { pes: Vec<u8>, is_beside: bool },
}

impl Request {
    /// Reads it from a call that takes a table of members.
    pub fn gathered(verb: Verb, call: &Call<'_>) -> Result<Self> {
        Self::read(verb, call, Seating::Gathered(call.launch()?))
    }

    /// Reads it from a call that lists its members.
    pub fn listed(verb: Verb, call: &Call<'_>) -> Result<Self> {
        let pes = world::numbers_of(call.int32s("members")?)?;
        let is_beside = call.int32s("beside")? != [0];
        Self::read(verb, call, Seating::Listed { pes, is_beside })
    }

    fn read(verb: Verb, call: &Call<'_>, seating: Seating) -> Result<Self> {
        let terms = Terms::new(verb, Config::unpack(call.int32s("config")?)?);
        Ok(Self { terms, seating })
    }

    /// Its verb.
    pub fn verb(&self) -> Verb {
        self.terms.verb
    }

    /// The PE of each rank of each group, if the call lists them.
    pub fn pes(&self) -> Option<&[u8]> {
        match &self.seating {
            Seating::Gathered(_) => None,
            Seating::Listed { pes, .. } => Some(pes),
        }
    }

    /// Queues the call. One that takes a table may raise the fault of an earlier launch instead.
    ///
    /// # Safety
    ///
    /// The buffers are memory of the PE's GPU, and stay valid until `stream` has run the call, or
    /// its [`finish`] if it is only begun.
    pub unsafe fn serve(
        self,
        local: &Local,
        stream: Stream<'_>,
        operands: &[Buffer],
        results: &[Buffer],
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        let outcome = unsafe { self.queue(local, stream, operands, results) };
        if outcome.is_err() && matches!(stream.is_recording(), Ok(false)) {
            // The launch ends here, and XLA reuses the arrays of the calls that it has begun.
            let _ = local.pe.finish(stream);
        }
        outcome
    }

    unsafe fn queue(
        self,
        local: &Local,
        stream: Stream<'_>,
        operands: &[Buffer],
        results: &[Buffer],
    ) -> Result<()> {
        let (terms, config, mut operands) = (&self.terms, self.terms.config, operands);
        let mut take = |name: &str, len: usize| {
            let (found, wanted) = (operands.split_off_first(), Shape::new(DType::I32, &[len]));
            let found = found.filter(|buffer| *buffer.shape() == wanted);
            let problem = || Error::Invalid(format!("the call lacks its {name}, of {wanted}"));
            found
                .map(|buffer| buffer.address() as u64)
                .ok_or_else(problem)
        };
        let place = take("place", 2)?;
        let (members, may_wait) = match self.seating {
            Seating::Listed { ref pes, .. } => (Members::Listed { pes, place }, true),
            Seating::Gathered(launch) => {
                let table = take("members", config.num_devices())?;
                let members = Members::OnDevice { place, table };
                if local.begins(launch) {
                    // Earlier launches may have used other sets of GPUs, so perhaps only some of
                    // these hold a fault. If those raised it alone, the others would wait for them
                    // in vain.
                    let mesh = (config.num_ranks, config.num_groups);
                    local.catch_up(stream, terms.verb)?;
                    // SAFETY: the caller's promise.
                    unsafe { local.pe.roll_call(stream, members, mesh, terms.verb) }?;
                    local.settle()?;
                }
                (members, !super::muster::covers(local, launch))
            }
        };
        let exchange = Exchange {
            terms,
            members,
            grid: GridChoice::default(),
            num_rows: None,
            follows: false,
            operands: &arrays(operands),
            results: &arrays(results),
        };
        if let Seating::Listed {
            is_beside: true, ..
        } = self.seating
        {
            local.note_begun(addresses(results.iter().chain(operands)));
            // SAFETY: as below, and `finish` is all that takes the results.
            return unsafe { exchange.begin(&local.pe, stream) };
        }
        // SAFETY: the caller's promise, and XLA gives each result a buffer of its own.
        unsafe { exchange.run(&local.pe, stream) }?;
        match may_wait && world::is_blocking() && !stream.is_recording()? {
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
