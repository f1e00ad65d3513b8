//! The operations of `moeway.shmem` inside a compiled program, on a GPU.
//!
//! The operands and results are those of the CPU's call. They are in device memory, so one kernel
//! makes the checks, against a copy of the PE's list of arrays, and reports through pinned memory.

use std::sync::atomic::Ordering::{Acquire, Relaxed};

use parking_lot::Mutex;

use super::Work;
use crate::ffi::{Buffers, Call, Launch, Launches};
use crate::gpu::abi::{self, PIECE_BYTES, refusal};
use crate::gpu::driver::{Caching, Device, DeviceMemory, Pinned, Stream};
use crate::gpu::{GpuPe, GridChoice, Session, progress, world};
use crate::shmem::{self, Handle, Numbers, Operation};
use crate::{Error, Result, ensure, settings};

/// What the kernels of one PE's requests share.
pub(in crate::gpu) struct Requests {
    // Freeing this waits for the kernels. It is declared before the other memory that they use, so
    // that it is dropped first.
    state: DeviceMemory,
    report: Pinned<abi::ShmemReport>,
    books: Mutex<Books>,
}

struct Books {
    /// The number of faults that have been raised, plus one.
    epoch: u32,
    last_serial: u64,
    launches: Launches,
    arrays: Vec<Handle>,
    /// Copies of the list of arrays in device memory. The last is the current one. The older ones
    /// are kept because freeing them would wait for the GPUs.
    lists: Vec<DeviceMemory>,
}

impl Requests {
    pub fn new(device: Device) -> Result<Self> {
        Ok(Self {
            state: DeviceMemory::holding(device, &[0; abi::SHMEM_STATE_BYTES])?,
            report: Pinned::new(device)?,
            books: Mutex::new(Books {
                epoch: 1,
                last_serial: 0,
                launches: Launches::default(),
                arrays: Vec::new(),
                lists: Vec::new(),
            }),
        })
    }

    /// Whether every request that was queued has ended.
    pub fn is_idle(&self) -> bool {
        let books = self.books.try_lock();
        books.is_some_and(|books| self.report.completed.load(Acquire) >= books.last_serial)
    }

    /// Waits for the requests that were queued.
    fn drain(&self, pe: &GpuPe) -> Result<()> {
        let last = self.books.lock().last_serial;
        progress::wait(pe, last, settings::timeout(), || {
            Ok(self.report.completed.load(Acquire))
        })
    }

    /// Raises the fault of a request that has run, once.
    pub fn take_fault(&self, pe: &GpuPe) -> Result<()> {
        let mut books = self.books.lock();
        let Some(code) = self.report.operation.load(Acquire).checked_sub(1) else {
            return Ok(());
        };
        let words = self
            .report
            .details
            .each_ref()
            .map(|word| word.load(Relaxed));
        self.report.operation.store(0, Relaxed);
        books.epoch += 1;

        let abi::Refused {
            cause,
            number,
            num_bytes,
            handle,
            ..
        } = bytemuck::cast(words);
        let (handle, num_bytes): (Handle, _) = (bytemuck::cast(handle), num_bytes as usize);
        let outcome = match cause {
            refusal::HANDLE => Err(Error::Invalid(
                "the array has been freed, or belongs to another PE".into(),
            )),
            refusal::PE => Err(Error::Invalid(format!(
                "there is no PE {number} among {}",
                pe.num_pes()
            ))),
            refusal::RANGE => shmem::locate(&handle, number, num_bytes).map(drop),
            refusal::WORD => shmem::locate_word(&handle, number).map(drop),
            refusal::NARROW => shmem::store(&handle, number as u64, &mut [0; 4]),
            _ => pe.take_shmem_fault(),
        };
        let error = outcome
            .err()
            .unwrap_or_else(|| Error::Invalid("an earlier wait failed".into()));
        let operation = Operation::unpack(&[1, code as i32, 0])?;
        Err(error
            .on(crate::core::config::Place::rank(pe.pe_idx()))
            .during(operation.name()))
    }
}

/// An [`Operation`], and its packed form: its version, its code, and its update or comparison.
pub(super) struct Request(Operation, [i32; 3]);

impl Request {
    pub fn read(call: &Call<'_>) -> Result<Self> {
        let packed = call.int32s("request")?;
        let operation = Operation::unpack(packed)?;
        Ok(Self(operation, [packed[0], packed[1], packed[2]]))
    }
}

impl Work for Request {
    /// The first request of a launch waits for those of the launches before it.
    unsafe fn queue(
        &self,
        session: &Session,
        launch: Launch,
        stream: Stream<'_>,
        buffers: &Buffers,
    ) -> Result<()> {
        let (&Self(operation, packed), pe) = (self, session.pe());
        let ([_, numbers, handles, input], [next, output, _]) =
            (buffers.operands(), buffers.results())
        else {
            return Err(Error::Invalid(
                "the call takes four operands, and gives three results".into(),
            ));
        };
        let num_handles = handles.num_bytes() / size_of::<Handle>();
        let data = match operation {
            Operation::Put | Operation::PutSignal(_) => input,
            _ => output,
        };
        ensure!(
            numbers.num_bytes() == size_of::<Numbers>()
                && num_handles > usize::from(matches!(operation, Operation::PutSignal(_)))
                && next.shape() == handles.shape()
                && (!matches!(operation, Operation::Atomic(_))
                    || [0, 4, 8].contains(&data.num_bytes())),
            "an operand or a result has the wrong shape"
        );
        let (requests, owner) = (&session.requests, session.owner());
        if requests.books.lock().launches.begins(launch) {
            requests.drain(pe)?;
            session.take_fault()?;
        }

        let mut books = requests.books.lock();
        let arrays = owner.map(|owner| owner.arrays()).unwrap_or_default();
        if arrays != books.arrays {
            let bytes: &[u8] = bytemuck::cast_slice(&arrays);
            if books
                .lists
                .last()
                .is_none_or(|list| list.num_bytes() < bytes.len())
            {
                let num_bytes = (2 * bytes.len()).max(4096);
                books
                    .lists
                    .push(DeviceMemory::new(pe.device(), num_bytes, Caching::Cached)?);
            }
            // SAFETY: the list has room, and the copy follows the kernels that read it.
            unsafe { stream.upload(books.lists[books.lists.len() - 1].address(), bytes) }?;
            books.arrays = arrays;
        }
        let args = abi::ShmemArgs {
            world: pe.shmem_world(),
            state: requests.state.address(),
            report: requests.report.device_address(),
            live: books.lists.last().map_or(0, DeviceMemory::address),
            numbers: numbers.address() as u64,
            handles: handles.address() as u64,
            next_handles: next.address() as u64,
            data: data.address() as u64,
            num_bytes: data.num_bytes() as u64,
            serial: books.last_serial + 1,
            num_live: books.arrays.len() as u32,
            num_handles: num_handles as u32,
            operation: packed[1] as u32,
            modifier: packed[2] as u32,
            epoch: books.epoch,
            poison: data.shape().dtype.nan_byte().unwrap_or(0).into(),
        };
        let grid = pe.kernels().grid(
            GridChoice::default(),
            data.num_bytes().div_ceil(PIECE_BYTES),
        );
        // SAFETY: the caller's promise, and the sizes are checked. The session waits for it.
        unsafe { pe.kernels().shmem.launch(stream, grid, &args) }?;
        books.last_serial += 1;
        drop(books);
        if world::is_blocking() {
            requests.drain(pe)?;
            session.take_fault()?;
        }
        Ok(())
    }
}
