//! Raises a fault on every device of a mesh that spans hosts.
//!
//! The kernels agree on a fault only within a host, and a host that raised it alone would strand
//! the others in their next collective. So the program holds a *muster*: each GPU writes a report,
//! XLA gathers the reports over the mesh, and every GPU raises what they say.
//!
//! | target | operands | result |
//! | --- | --- | --- |
//! | `report` | `place` | The GPU's report on earlier launches. |
//! | `verdict` | `place`, the reports | Zero. Only the first in a launch waits on the host. |
//! | `route_report` | `place`, a route's status | The GPU's report on the calls up to that route. |
//! | `route_verdict` | `place`, the reports | Zero. |
//! | `check` | `place`, the fault that XLA's operations have agreed on | Zero. |
//!
//! A report is [`REPORT_WORDS`] int32. With no fault, each is `host << 16 | PE number`. Otherwise
//! the first is -1, and the rest hold the error's text.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicI32, AtomicU32};

use bytemuck::Zeroable;
use parking_lot::Mutex;

use super::handlers::stream_of;
use super::progress;
use super::world::{self, Local};
use crate::core::config::{Config, Place};
use crate::core::fault;
use crate::core::tensor::{DType, Shape};
use crate::core::verb::Verb;
use crate::cpu::settle;
use crate::ffi::{Buffer, Buffers, Call, Launch, Memory, Target};
use crate::gpu::driver::{OwnedStream, Pinned, Stream};
use crate::{Error, Result, ensure, settings, target};

/// The length of a report. python/moeway/_backends/gpu/muster.py has the same number.
const REPORT_WORDS: usize = 128;
/// How many launches are remembered. One device never has more than this in progress.
const NUM_REMEMBERED: usize = 32;
/// The most faults that one error lists.
const NUM_LISTED: usize = 4;
const OPERATION: &str = "moeway on several hosts";

static HOST: AtomicI32 = AtomicI32::new(0);
/// By HIP's number for the GPU.
static GPUS: Mutex<BTreeMap<usize, Arc<Mutex<Memo>>>> = Mutex::new(BTreeMap::new());

/// What one GPU keeps between calls.
struct Memo {
    launches: VecDeque<Opening>,
    reached: Pinned<Flag>,
    num_waits: u32,
}

/// The stream writes a count here, so that the host can wait for it with a deadline.
#[repr(transparent)]
struct Flag(AtomicU32);

// SAFETY: an atomic integer may be zero.
unsafe impl Zeroable for Flag {}

/// The muster at the start of a launch. Loop bodies repeat that muster, so its report is kept, and
/// every repeat gives the same one.
struct Opening {
    launch: Launch,
    fault: Option<Error>,
    has_passed: bool,
}

/// Sets the number of this process's host among those of the job.
pub fn set_host(host: usize) {
    HOST.store(host as i32, Relaxed);
}

/// Whether `launch` spans hosts, so that only a muster may raise its faults.
pub fn covers(local: &Local, launch: Launch) -> bool {
    let memo = GPUS.lock().get(&local.pe.device().ordinal()).cloned();
    memo.is_some_and(|memo| memo.lock().opening(launch).is_some())
}

/// The targets for the ROCm platform, and those that stand for them on the emulator.
pub fn targets() -> Vec<Target> {
    macro_rules! both {
        ($($name:ident),*) => {
            vec![$(
                target!(concat!("moeway_rocm_", stringify!($name)), Memory::Device, OPERATION,
                    |call| on_gpu(&call, |it| it.$name())),
                target!(concat!("moeway_emulated_", stringify!($name)), Memory::Host, OPERATION,
                    |call| on_emulator(call, |it| it.$name())),
            )*]
        };
    }
    both!(report, verdict, route_report, route_verdict, check)
}

type Work = fn(&mut Turn<'_>) -> Result<()>;

fn on_gpu(call: &Call<'_>, work: Work) -> Result<()> {
    let (request, stream) = (Request::read(call)?, stream_of(call)?);
    let local = world::on_gpu(stream.device().ordinal())?;
    // SAFETY: the buffers of a call on this platform are valid on its stream.
    unsafe { request.serve(&local, stream, call.buffers(), work) }
}

fn on_emulator(call: Call<'_>, work: Work) -> Result<()> {
    let request = Request::read(&call)?;
    let local = world::of_device(call.device_ordinal()?)?;
    let device = local.pe.device();
    ensure!(
        device.library().is_emulator,
        "MOEWAY_HIP_LIBRARY is not the emulator"
    );
    call.run_later(move |call| {
        let stream = OwnedStream::new(device)?;
        // SAFETY: the emulator's device memory is the host's, and the buffers outlive the wait.
        let outcome = unsafe { request.serve(&local, stream.get(), call.buffers(), work) };
        outcome.and(stream.get().synchronize()).inspect_err(|_| {
            settle::wait_for(local.pe.process_ids(), settle::deadline());
        })
    })
}

/// What a call holds besides its buffers: its `config` attribute and its launch.
struct Request(Vec<i32>, Launch);

impl Request {
    fn read(call: &Call<'_>) -> Result<Self> {
        Ok(Self(call.int32s("config")?.to_vec(), call.launch()?))
    }

    /// # Safety
    ///
    /// The buffers are memory of the PE's GPU, and stay valid until `stream` has run the call.
    unsafe fn serve(
        &self,
        local: &Local,
        stream: Stream<'_>,
        buffers: &Buffers,
        work: Work,
    ) -> Result<()> {
        let ([place, .., last] | [place @ last], [result]) =
            (buffers.operands(), buffers.results())
        else {
            return Err(Error::Invalid("the call's buffers do not fit".into()));
        };
        let memo = Memo::of(local)?;
        work(&mut Turn {
            config: &self.0,
            launch: self.1,
            local,
            stream,
            place,
            last,
            result,
            memo: &mut memo.lock(),
        })
    }
}

impl Memo {
    fn of(local: &Local) -> Result<Arc<Mutex<Self>>> {
        let (device, mut gpus) = (local.pe.device(), GPUS.lock());
        if let Some(memo) = gpus.get(&device.ordinal()) {
            return Ok(memo.clone());
        }
        let memo = Arc::new(Mutex::new(Self {
            launches: VecDeque::new(),
            reached: Pinned::new(device)?,
            num_waits: 0,
        }));
        gpus.insert(device.ordinal(), memo.clone());
        Ok(memo)
    }

    fn opening(&mut self, launch: Launch) -> Option<&mut Opening> {
        let mut openings = self.launches.iter_mut();
        openings.find(|opening| opening.launch.includes(launch))
    }
}

/// One GPU's call. Its buffers are valid on its stream, as [`Request::serve`] was promised.
struct Turn<'a> {
    /// For `check`, a packed config. For the other targets it starts with the number of ranks. Then
    /// it has one entry for each device of the mesh: the position of the first device whose kernels
    /// make their calls together with this one's.
    config: &'a [i32],
    launch: Launch,
    local: &'a Local,
    stream: Stream<'a>,
    place: &'a Buffer,
    /// The last operand.
    last: &'a Buffer,
    result: &'a Buffer,
    memo: &'a mut Memo,
}

impl Turn<'_> {
    fn report(&mut self) -> Result<()> {
        if self.memo.opening(self.launch).is_none() {
            let opening = Opening {
                launch: self.launch,
                fault: self.take_fault(),
                has_passed: false,
            };
            self.memo.launches.truncate(NUM_REMEMBERED - 1);
            self.memo.launches.push_front(opening);
        }
        let opening = self.memo.opening(self.launch);
        let fault = opening.and_then(|opening| opening.fault.clone());
        self.write_report(fault)
    }

    fn verdict(&mut self) -> Result<()> {
        let opening = self.memo.opening(self.launch);
        if !opening.is_some_and(|opening| opening.has_passed) {
            let reports = self.read_reports()?;
            // The ranks in the fault's text may refer to another mesh, or count within one host. So
            // add where that GPU is in this mesh.
            raise(&reports, |idx, text| {
                format!("{text} (pending on the GPU that is now {})", self.name(idx))
            })?;
            self.check_hosts(&reports)?;
            if let Some(opening) = self.memo.opening(self.launch) {
                opening.has_passed = true;
            }
        }
        self.write_zero()
    }

    /// Reports the fault of a route. The kernels saw only their own expert group, so this adds the
    /// group's number to the message.
    fn route_report(&mut self) -> Result<()> {
        let Some(fault) = self.take_fault() else {
            return self.write_report(None);
        };
        let group = self.read(self.place, &[2])?[1] as usize;
        let has_groups = self.name(0).group.is_some();
        self.write_report(Some(in_group(fault, has_groups.then_some(group))))
    }

    fn route_verdict(&mut self) -> Result<()> {
        raise(&self.read_reports()?, |_, text| text.into())?;
        self.write_zero()
    }

    fn check(&mut self) -> Result<()> {
        let config = Config::unpack(self.config)?;
        fault::raise_packed(&config, &self.read(self.last, &[6])?)?;
        self.write_zero()
    }

    /// Waits for the calls that were queued, and takes their fault for the muster to raise.
    fn take_fault(&self) -> Option<Error> {
        let noted = self.local.catch_up(self.stream, Verb::Route);
        noted.and_then(|()| self.local.settle()).err()
    }

    /// JAX may reuse a lowering for other devices, whose PE numbers would then name wrong GPUs.
    fn check_hosts(&self, reports: &[i32]) -> Result<()> {
        let host = |idx: usize| {
            reports
                .get(idx.saturating_mul(REPORT_WORDS))
                .map(|w| w >> 16)
        };
        for (idx, &first) in self.firsts().iter().enumerate() {
            ensure!(
                host(idx) == host(first as usize),
                "the program was lowered for a mesh in which {} and {} share a host, and here \
                 they do not; pass this mesh to shard_map, or call jax.clear_caches()",
                self.name(first as usize),
                self.name(idx)
            );
        }
        Ok(())
    }

    fn firsts(&self) -> &[i32] {
        self.config.get(1..).unwrap_or_default()
    }

    fn name(&self, device_idx: usize) -> Place {
        let num_ranks = self.config.first().map_or(1, |&n| n.max(1) as usize);
        Place {
            rank: device_idx % num_ranks,
            group: (self.firsts().len() > num_ranks).then_some(device_idx / num_ranks),
        }
    }

    fn read_reports(&mut self) -> Result<Vec<i32>> {
        self.read(self.last, &[self.firsts().len(), REPORT_WORDS])
    }

    /// Waits for an operand, and copies it to the host.
    fn read(&mut self, operand: &Buffer, dims: &[usize]) -> Result<Vec<i32>> {
        let (address, mut words) = (address(operand, dims)?, vec![0; dims.iter().product()]);
        let (memo, pe) = (&mut *self.memo, &self.local.pe);
        memo.num_waits = memo.num_waits.wrapping_add(1);
        let (flag, count) = (&memo.reached, memo.num_waits);
        // SAFETY: the flag is one word, which is never freed.
        unsafe { self.stream.fill(flag.device_address(), count as i32, 1) }?;
        let is_reached = || Ok((flag.0.load(Acquire) == count).into());
        progress::wait(pe, 1, settings::timeout(), is_reached)?;
        let bytes = bytemuck::cast_slice_mut(&mut words);
        // SAFETY: the operand is valid on the stream, and `address` has checked its size.
        unsafe { self.stream.download(address, bytes) }?;
        Ok(words)
    }

    fn write_report(&self, fault: Option<Error>) -> Result<()> {
        let to = address(self.result, &[REPORT_WORDS])?;
        let Some(fault) = fault else {
            let seat = HOST.load(Relaxed) << 16 | self.local.pe.pe_idx() as i32;
            // SAFETY: the result is valid on the stream, and `address` has checked its size.
            return unsafe { self.stream.fill(to, seat, REPORT_WORDS) };
        };
        let mut bytes = [&[0xff; 4], fault.to_string().as_bytes()].concat();
        bytes.resize(4 * REPORT_WORDS, 0);
        // SAFETY: as above.
        unsafe { self.stream.upload(to, &bytes) }
    }

    fn write_zero(&self) -> Result<()> {
        let to = address(self.result, &[])?;
        // SAFETY: the result is valid on the stream, and is one word.
        unsafe { self.stream.fill(to, 0, 1) }
    }
}

/// The address of a buffer that must be int32 of `dims`.
fn address(buffer: &Buffer, dims: &[usize]) -> Result<u64> {
    let (found, wanted) = (buffer.shape(), Shape::new(DType::I32, dims));
    ensure!(*found == wanted, "a buffer is {found}, not {wanted}");
    Ok(buffer.address() as u64)
}

/// Raises one error that lists the distinct faults in `reports`. `line` writes the message of each
/// from the position of the first device that reported it, and its text.
fn raise(reports: &[i32], line: impl Fn(usize, &str) -> String) -> Result<()> {
    let (mut texts, mut lines) = (Vec::new(), Vec::new());
    for (idx, report) in reports.chunks_exact(REPORT_WORDS).enumerate() {
        if report[0] < 0 && !texts.contains(&report) && texts.len() < NUM_LISTED {
            let text = String::from_utf8_lossy(bytemuck::cast_slice(&report[1..]));
            lines.push(line(idx, text.trim_end_matches('\0')));
            texts.push(report);
        }
    }
    match lines.is_empty() {
        true => Ok(()),
        false => Err(Error::Reported(lines.join("\n"))),
    }
}

/// Puts the ranks that `error` names in an expert group.
fn in_group(mut error: Error, group: Option<usize>) -> Error {
    match &mut error {
        Error::During(_, inner) => **inner = in_group((**inner).clone(), group),
        Error::ExpertId { place, .. } | Error::Overflow { place, .. } | Error::OnRank(place, _) => {
            place.group = group;
        }
        Error::Disagreement { first, second, .. } => (first.group, second.group) = (group, group),
        Error::Timeout { awaited, .. }
        | Error::Interrupted { awaited, .. }
        | Error::Died(awaited) => {
            if let Some(group) = group.filter(|_| awaited.starts_with("rank ")) {
                *awaited = format!("{awaited} of expert group {group}");
            }
        }
        _ => {}
    }
    error
}
