//! XLA's side of the FFI, enough to call a handler on buffers that have guard bytes.

use std::cell::Cell;
use std::ffi::{CStr, c_void};
use std::ptr::{from_mut, from_ref, null_mut};
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use moeway::ffi::sys::*;
use moeway::ffi::{API_VERSION, Target};

const GUARD_LEN: usize = 64;
const GUARD_BYTE: u8 = 0xa5;

thread_local! {
    /// The run id of the calls that this thread makes.
    pub static RUN_ID: Cell<Option<i64>> = const { Cell::new(None) };
}

/// A buffer between two runs of guard bytes.
pub struct Array {
    dtype: XLA_FFI_DataType,
    dims: Vec<i64>,
    num_bytes: usize,
    words: Vec<u64>,
}

impl Array {
    /// Zeros, which take no memory until they are written.
    pub fn zeros<T>(dtype: XLA_FFI_DataType, dims: &[usize]) -> Self {
        let num_bytes = dims.iter().product::<usize>() * size_of::<T>();
        let mut words = vec![0; (num_bytes + 2 * GUARD_LEN).div_ceil(8)];
        let bytes: &mut [u8] = cast_slice_mut(&mut words);
        bytes[..GUARD_LEN].fill(GUARD_BYTE);
        bytes[GUARD_LEN + num_bytes..].fill(GUARD_BYTE);
        let dims = dims.iter().map(|&dim| dim as i64).collect();
        Self {
            dtype,
            dims,
            num_bytes,
            words,
        }
    }

    /// A result before it is written: all ones, which is a NaN of any width.
    pub fn garbage<T>(dtype: XLA_FFI_DataType, dims: &[usize]) -> Self {
        let mut array = Self::zeros::<T>(dtype, dims);
        array.values_mut::<u8>().fill(0xff);
        array
    }

    pub fn of<T: Pod>(dtype: XLA_FFI_DataType, dims: &[usize], values: &[T]) -> Self {
        let mut array = Self::zeros::<T>(dtype, dims);
        array.values_mut().copy_from_slice(values);
        array
    }

    /// The contents, after a check of the guards.
    pub fn values<T: Pod>(&self) -> &[T] {
        let (before, rest) = cast_slice::<_, u8>(&self.words).split_at(GUARD_LEN);
        let (contents, after) = rest.split_at(self.num_bytes);
        let intact = before.iter().chain(after).all(|&byte| byte == GUARD_BYTE);
        assert!(intact, "a guard byte was overwritten");
        cast_slice(contents)
    }

    pub fn values_mut<T: Pod>(&mut self) -> &mut [T] {
        cast_slice_mut(&mut cast_slice_mut::<_, u8>(&mut self.words)[GUARD_LEN..][..self.num_bytes])
    }

    fn raw(&self, words: *mut u64) -> XLA_FFI_Buffer {
        XLA_FFI_Buffer {
            dtype: self.dtype,
            data: match self.num_bytes {
                0 => null_mut(),
                _ => words.wrapping_byte_add(GUARD_LEN).cast(),
            },
            rank: self.dims.len() as i64,
            dims: self.dims.as_ptr().cast_mut(),
            ..Default::default()
        }
    }

    /// As an operand.
    pub fn input(&self) -> XLA_FFI_Buffer {
        self.raw(self.words.as_ptr().cast_mut())
    }

    /// As a result.
    pub fn output(&mut self) -> XLA_FFI_Buffer {
        let words = self.words.as_mut_ptr();
        self.raw(words)
    }
}

/// How a call ended: with nothing, or with an error's code and message.
pub type Outcome = Result<(), (XLA_FFI_Error_Code, String)>;

/// A call that has ended, or will.
pub struct Pending(&'static OnceLock<Outcome>);

impl Pending {
    pub fn is_done(&self) -> bool {
        self.0.get().is_some()
    }

    pub fn wait(self) -> Outcome {
        let start = Instant::now();
        while !self.is_done() {
            assert!(start.elapsed() < Duration::from_secs(60), "the call hangs");
            std::thread::sleep(Duration::from_millis(1));
        }
        self.0.wait().clone()
    }
}

/// One custom call of a program, and the runtime that makes it.
pub struct Site {
    pub api: XLA_FFI_Api,
    target: Target,
    state: Cell<*mut c_void>,
}

impl Site {
    pub fn new(target: Target) -> Self {
        let api = XLA_FFI_Api {
            struct_size: size_of::<XLA_FFI_Api>(),
            api_version: XLA_FFI_Api_Version {
                major_version: API_VERSION.0,
                minor_version: API_VERSION.1,
                ..Default::default()
            },
            XLA_FFI_Error_Create: Some(create_error),
            XLA_FFI_State_Set: Some(set_state),
            XLA_FFI_State_Get: Some(get_state),
            XLA_FFI_RunId_Get: Some(get_run_id),
            XLA_FFI_Future_Create: Some(create_future),
            XLA_FFI_Future_SetAvailable: Some(set_available),
            XLA_FFI_Future_SetError: Some(set_error),
            ..Default::default()
        };
        let state = Cell::new(null_mut());
        let site = Self { api, target, state };
        site.stage(XLA_FFI_ExecutionStage_INSTANTIATE).unwrap();
        site
    }

    /// Runs a stage with no buffers.
    pub fn stage(&self, stage: XLA_FFI_ExecutionStage) -> Outcome {
        self.enter(XLA_FFI_CallFrame {
            stage,
            ..Default::default()
        })
        .wait()
    }

    /// Asks what XLA asks as it registers a handler.
    pub fn metadata(&self) -> XLA_FFI_Metadata {
        let mut metadata = XLA_FFI_Metadata {
            traits: !0,
            ..Default::default()
        };
        let mut extension = XLA_FFI_Metadata_Extension::default();
        extension.extension_base.type_ = XLA_FFI_Extension_Metadata;
        extension.metadata = &mut metadata;
        let extension_start = from_mut(&mut extension).cast();
        let frame = XLA_FFI_CallFrame {
            extension_start,
            ..Default::default()
        };
        self.enter(frame).wait().unwrap();
        metadata
    }

    /// Runs the execute stage. The arrays behind the buffers must outlive the wait.
    pub fn execute(
        &self,
        config: &[i32],
        operands: &[XLA_FFI_Buffer],
        results: &[XLA_FFI_Buffer],
    ) -> Pending {
        let pointers = |buffers: &[XLA_FFI_Buffer]| -> Vec<*mut c_void> {
            buffers
                .iter()
                .map(|b| from_ref(b).cast_mut().cast())
                .collect()
        };
        let (mut args, mut rets) = (pointers(operands), pointers(results));
        let mut kinds = vec![XLA_FFI_ArgType_BUFFER; args.len() + rets.len()];
        let mut name = XLA_FFI_ByteSpan {
            ptr: c"config".as_ptr(),
            len: 6,
        };
        let mut array = XLA_FFI_Array {
            dtype: XLA_FFI_DataType_S32,
            size: config.len(),
            data: config.as_ptr().cast_mut().cast(),
        };
        let (mut kind, mut name) = (XLA_FFI_AttrType_ARRAY, from_mut(&mut name));
        let mut value = from_mut(&mut array).cast();

        let mut frame = XLA_FFI_CallFrame {
            stage: XLA_FFI_ExecutionStage_EXECUTE,
            ..Default::default()
        };
        (frame.args.size, frame.args.args) = (args.len() as i64, args.as_mut_ptr());
        (frame.rets.size, frame.rets.rets) = (rets.len() as i64, rets.as_mut_ptr());
        (frame.args.types, frame.rets.types) = (kinds.as_mut_ptr(), kinds.as_mut_ptr());
        (frame.attrs.size, frame.attrs.types) = (1, &mut kind);
        (frame.attrs.names, frame.attrs.attrs) = (&mut name, &mut value);
        self.enter(frame)
    }

    fn enter(&self, mut frame: XLA_FFI_CallFrame) -> Pending {
        (frame.api, frame.ctx) = (&self.api, self.state.as_ptr().cast());
        // SAFETY: all that the frame points to is alive. A future is what `create_future` made,
        // and an error what `create_error` made.
        unsafe {
            let error = (self.target.handler)(&mut frame);
            match frame.future.cast::<OnceLock<Outcome>>().as_ref() {
                Some(future) => {
                    assert!(error.is_null(), "a call gave both a future and an error");
                    Pending(future)
                }
                None => Pending(Box::leak(Box::new(outcome(error).into()))),
            }
        }
    }
}

/// Takes over an error that a handler has made.
///
/// # Safety
///
/// `error` is null, or came from `create_error` and has not been passed here before.
unsafe fn outcome(error: *mut XLA_FFI_Error) -> Outcome {
    match error.is_null() {
        true => Ok(()),
        // SAFETY: the caller's promise.
        false => Err(*unsafe { Box::from_raw(error.cast()) }),
    }
}

/// Defines functions of the table. A context is the address of its site's state.
macro_rules! functions {
    ($($name:ident($args:ident: $type:ty) $body:block)*) => {$(
        unsafe extern "C" fn $name($args: *mut $type) -> *mut XLA_FFI_Error {
            // SAFETY: a handler passes a live struct, whose pointers came from this module.
            unsafe {
                let $args = &mut *$args;
                $body
            }
        }
    )*};
}

functions! {
    create_error(args: XLA_FFI_Error_Create_Args) {
        let message = CStr::from_ptr(args.message).to_string_lossy().into_owned();
        Box::into_raw(Box::new((args.errc, message))).cast()
    }
    set_state(args: XLA_FFI_State_Set_Args) {
        *args.ctx.cast() = args.state;
        null_mut()
    }
    get_state(args: XLA_FFI_State_Get_Args) {
        args.state = *args.ctx.cast();
        null_mut()
    }
    get_run_id(args: XLA_FFI_RunId_Get_Args) {
        // Each site is a program of its own, unless the test says otherwise.
        args.run_id = RUN_ID.get().unwrap_or(*args.ctx.cast());
        null_mut()
    }
    create_future(args: XLA_FFI_Future_Create_Args) {
        args.future = Box::into_raw(Box::<OnceLock<Outcome>>::default()).cast();
        null_mut()
    }
    set_available(args: XLA_FFI_Future_SetAvailable_Args) {
        (*args.future.cast::<OnceLock<Outcome>>()).set(Ok(())).unwrap();
        null_mut()
    }
    set_error(args: XLA_FFI_Future_SetError_Args) {
        (*args.future.cast::<OnceLock<Outcome>>()).set(outcome(args.error)).unwrap();
        null_mut()
    }
}
