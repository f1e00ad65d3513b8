//! The host side of `moeway.shmem` and `moeway.mori`. A call that may wait releases the
//! interpreter's lock.

use std::slice;
use std::sync::Arc;

use pyo3::buffer::PyBuffer;
use pyo3::prelude::*;

use super::peers::PyDirectory;
use crate::core::error::catch_panic;
use crate::gpu::{Gpu, Session, library};
use crate::peers;
use crate::shmem::{Handle, Operation, Pe, Request, join};
use crate::{Result, core::config::Place, ensure, mori, settings};

/// A handle as Python holds it.
type Words = [u32; 8];

/// Runs `work` without the interpreter's lock. If Ctrl-C ended it, Python gets a
/// `KeyboardInterrupt` in place of its error.
pub(super) fn waiting<T: Send>(
    py: Python<'_>,
    work: impl FnOnce() -> Result<T> + Send,
) -> PyResult<T> {
    py.detach(|| catch_panic(work)).or_else(|error| {
        py.check_signals()?;
        Err(error.into())
    })
}

/// A PE. Its memory stays mapped as long as this object, even after `finalize`.
#[pyclass(name = "ShmemPe", frozen)]
pub(super) struct PyPe(pub(super) Arc<Pe>);

impl PyPe {
    fn collective<T: Send>(
        &self,
        py: Python<'_>,
        operation: &'static str,
        work: impl FnOnce(&Pe) -> Result<T> + Send,
    ) -> PyResult<T> {
        waiting(py, || {
            work(&self.0).map_err(|error| self.0.explain(operation, error))
        })
    }
}

#[pymethods]
impl PyPe {
    #[new]
    fn new(
        py: Python<'_>,
        pe: usize,
        n_pes: usize,
        heap_size: Option<usize>,
        directory: Py<PyAny>,
        gpu: Option<(usize, Option<i32>)>,
    ) -> PyResult<Self> {
        let size = heap_size.or(settings::get().heap_size);
        let directory = Arc::new(PyDirectory(directory));
        waiting(py, || {
            match gpu {
                Some((ordinal, device_id)) => {
                    Session::init(pe, n_pes, size, directory, Gpu { ordinal, device_id })
                }
                None => {
                    let size = size.unwrap_or(peers::DEFAULT_BYTES);
                    join(pe, n_pes, (size, "the CPU"), directory)
                        .and_then(|team| Pe::init(team, size))
                }
            }
            .map_err(|error| error.on(Place::rank(pe)).during("shmem.init"))
        })
        .map(Self)
    }

    #[staticmethod]
    fn owner_of(handle: Words) -> Result<Self> {
        Pe::owner_of(&bytemuck::cast(handle)).map(Self)
    }

    #[getter]
    fn my_pe(&self) -> usize {
        self.0.my_pe()
    }

    #[getter]
    fn n_pes(&self) -> usize {
        self.0.n_pes()
    }

    fn finalize(&self, py: Python<'_>) -> PyResult<()> {
        self.collective(py, "shmem.finalize", Pe::finalize)
    }

    fn module_init(&self, py: Python<'_>, module: usize) -> PyResult<()> {
        self.collective(py, "shmem.module_init", |pe| {
            // SAFETY: moeway cannot check a `hipModule_t`. As in any binding of HIP, the user
            // answers for it: the docstring of `shmem.module_init` says what it must be.
            unsafe { library::module_init(Session::of(pe)?.pe(), module as _) }
        })
    }

    fn barrier_on_stream(&self, py: Python<'_>, stream: usize) -> PyResult<()> {
        self.collective(py, "shmem.barrier_on_stream", |pe| match Session::of(pe) {
            // SAFETY: as in `module_init`, the user answers for the `hipStream_t`.
            Ok(session) => unsafe { session.barrier_on(stream as _) },
            Err(_) => pe.barrier_all(),
        })
    }

    fn malloc(
        &self,
        py: Python<'_>,
        num_bytes: u64,
        element: (u32, bool),
        alignment: usize,
        label: &str,
    ) -> PyResult<Words> {
        let (item_bytes, is_signed) = element;
        let like = Handle {
            num_bytes,
            item_bytes,
            is_signed: is_signed.into(),
            ..bytemuck::Zeroable::zeroed()
        };
        self.collective(py, "shmem.malloc", |pe| pe.malloc(like, alignment, label))
            .map(bytemuck::cast)
    }

    fn free(&self, py: Python<'_>, handle: Words) -> PyResult<()> {
        self.collective(py, "shmem.free", |pe| pe.free(&bytemuck::cast(handle)))
    }

    /// The address at which this PE sees the array of PE `pe`, or 0 if it has none, and whether
    /// that is in host memory.
    fn address(&self, handle: Words, pe: i64) -> Result<(usize, bool)> {
        let (handle, memory): (Handle, _) = (bytemuck::cast(handle), self.0.memory());
        self.0.check(&handle)?;
        let pe = self.0.peer(pe)?;
        let address = memory.address(pe).map(|base| base + handle.range().start);
        Ok((address.unwrap_or(0), memory.window(pe)?.mapped().is_some()))
    }

    /// The array that holds an address of this PE's, and the address's distance from its start.
    fn array_at(&self, address: usize) -> Option<(Words, u64)> {
        let offset = address.checked_sub(self.0.memory().address(self.0.my_pe())?)? as u64;
        let handle = self.0.array_at(offset)?;
        Some((bytemuck::cast(handle), offset - handle.offset))
    }

    fn run(
        &self,
        py: Python<'_>,
        request: Vec<i32>,
        numbers: [u64; 5],
        handles: Vec<Words>,
        input: PyBuffer<u8>,
        output: PyBuffer<u8>,
    ) -> PyResult<()> {
        let request = Request {
            operation: Operation::unpack(&request)?,
            numbers: bytemuck::cast(numbers),
            handles: handles.into_iter().map(bytemuck::cast).collect(),
        };
        waiting(py, || {
            ensure!(
                input.is_c_contiguous() && output.is_c_contiguous() && !output.readonly(),
                "the buffers must be contiguous, and the output writable"
            );
            // SAFETY: each buffer is held until the call ends, and is contiguous, as was just
            // checked. The output is an array that the caller has just made, so nothing else refers
            // to it.
            let (input, output) = unsafe {
                let (from, to) = (input.buf_ptr().cast(), output.buf_ptr().cast());
                (
                    slice::from_raw_parts(from, input.len_bytes()),
                    slice::from_raw_parts_mut(to, output.len_bytes()),
                )
            };
            request.run(&self.0, input, output)
        })
    }
}

/// Reads mori's packed config in either layout, and gives it in the new one.
#[pyfunction]
fn mori_unpack_config(packed: Vec<i32>, must_be_usable: bool) -> Result<Vec<i32>> {
    let config = mori::Config::unpack(&packed)?;
    if must_be_usable {
        config.validated()?;
    }
    Ok(config.packed.into())
}

pub(super) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    add_functions!(module, mori_unpack_config);
    module.add_class::<PyPe>()
}
