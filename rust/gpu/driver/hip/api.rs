//! The HIP library and the calls that moeway makes to it.
//!
//! hip-sys supplies the types, and each signature is checked against it at compile time. It
//! describes HIP 5.4, so statuses are plain numbers, and the flags here are those of HIP 7.

use std::env;
use std::ffi::{CStr, OsString, c_char, c_int, c_uint, c_void};
use std::path::PathBuf;
use std::sync::OnceLock;

use hip_sys::hiprt::{
    self, hipDeviceAttribute_t, hipError_t, hipEvent_t, hipFunction_t, hipIpcMemHandle_t,
    hipMemcpyKind, hipModule_t, hipStream_t, hipStreamCaptureStatus,
};
use libloading::os::unix::{self, RTLD_LOCAL, RTLD_NOW};
use parking_lot::Mutex;

use crate::{Error, Result};

/// `hipDeviceMallocDefault`.
pub const MALLOC_DEFAULT: c_uint = 0;
/// `hipDeviceMallocUncached`.
pub const MALLOC_UNCACHED: c_uint = 3;
/// `hipHostMallocPortable | hipHostMallocMapped | hipHostMallocCoherent`.
pub const HOST_MALLOC_COHERENT: c_uint = 0x1 | 0x2 | 0x4000_0000;
/// `hipIpcMemLazyEnablePeerAccess`.
pub const IPC_LAZY_PEER_ACCESS: c_uint = 1;
/// `hipStreamNonBlocking`.
pub const STREAM_NON_BLOCKING: c_uint = 1;
/// `hipEventDisableTiming`.
pub const EVENT_WITHOUT_TIMING: c_uint = 2;

/// The first release with uncached device memory, as `hipRuntimeGetVersion` counts. It serves
/// symmetric memory without JAX, whose plugin needs ROCm 7.
const MIN_VERSION: c_int = 60_000_000;
const NAMES: [&str; 3] = ["libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so"];

static FOLDERS: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

/// Names the folders of ROCm's libraries, which [`library`] tries before the loader's own path.
pub fn set_folders(folders: Vec<PathBuf>) {
    *FOLDERS.lock() = folders;
}

macro_rules! api {
    ($($name:ident($($arg:ty),*);)*) => {
        /// HIP's functions. Call those that return a status through [`hip!`](crate::hip).
        #[allow(missing_docs, non_snake_case)]
        pub struct Api {
            $(pub $name: unsafe extern "C" fn($($arg),*) -> u32,)*
            pub hipGetStreamDeviceId: unsafe extern "C" fn(hipStream_t) -> c_int,
            hipGetErrorName: unsafe extern "C" fn(u32) -> *const c_char,
        }

        $(const _: unsafe extern "C" fn($($arg),*) -> hipError_t = hiprt::$name;)*
        const _: unsafe extern "C" fn(hipStream_t) -> c_int = hiprt::hipGetStreamDeviceId;
        const _: unsafe extern "C" fn(hipError_t) -> *const c_char = hiprt::hipGetErrorName;

        impl Api {
            /// # Safety
            ///
            /// `library` is HIP, and is never unloaded.
            unsafe fn find_in(library: &unix::Library) -> Result<Self, libloading::Error> {
                // SAFETY: each field has its function's signature, as checked above.
                unsafe {
                    Ok(Self {
                        $($name: *library.get(stringify!($name))?,)*
                        hipGetStreamDeviceId: *library.get("hipGetStreamDeviceId")?,
                        hipGetErrorName: *library.get("hipGetErrorName")?,
                    })
                }
            }
        }
    };
}

api! {
    hipRuntimeGetVersion(*mut c_int);
    hipGetLastError();
    hipGetDeviceCount(*mut c_int);
    hipGetDevice(*mut c_int);
    hipSetDevice(c_int);
    hipDeviceSynchronize();
    hipDeviceGetName(*mut c_char, c_int, c_int);
    hipDeviceGetPCIBusId(*mut c_char, c_int, c_int);
    hipDeviceGetAttribute(*mut c_int, hipDeviceAttribute_t, c_int);
    hipDeviceCanAccessPeer(*mut c_int, c_int, c_int);
    hipDeviceEnablePeerAccess(c_int, c_uint);
    hipExtMallocWithFlags(*mut *mut c_void, usize, c_uint);
    hipFree(*mut c_void);
    hipHostMalloc(*mut *mut c_void, usize, c_uint);
    hipHostGetDevicePointer(*mut *mut c_void, *mut c_void, c_uint);
    hipHostFree(*mut c_void);
    hipIpcGetMemHandle(*mut hipIpcMemHandle_t, *mut c_void);
    hipIpcOpenMemHandle(*mut *mut c_void, hipIpcMemHandle_t, c_uint);
    hipIpcCloseMemHandle(*mut c_void);
    hipMemsetAsync(*mut c_void, c_int, usize, hipStream_t);
    hipMemsetD32Async(*mut c_void, c_int, usize, hipStream_t);
    hipMemcpyAsync(*mut c_void, *const c_void, usize, hipMemcpyKind, hipStream_t);
    hipStreamCreateWithFlags(*mut hipStream_t, c_uint);
    hipDeviceGetStreamPriorityRange(*mut c_int, *mut c_int);
    hipStreamCreateWithPriority(*mut hipStream_t, c_uint, c_int);
    hipStreamDestroy(hipStream_t);
    hipStreamIsCapturing(hipStream_t, *mut hipStreamCaptureStatus);
    hipStreamWaitEvent(hipStream_t, hipEvent_t, c_uint);
    hipEventCreateWithFlags(*mut hipEvent_t, c_uint);
    hipEventRecord(hipEvent_t, hipStream_t);
    hipEventDestroy(hipEvent_t);
    hipStreamSynchronize(hipStream_t);
    hipModuleLoadData(*mut hipModule_t, *const c_void);
    hipModuleUnload(hipModule_t);
    hipModuleGetFunction(*mut hipFunction_t, hipModule_t, *const c_char);
    hipModuleGetGlobal(*mut *mut c_void, *mut usize, hipModule_t, *const c_char);
    hipModuleLaunchKernel(
        hipFunction_t, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, hipStream_t,
        *mut *mut c_void, *mut *mut c_void
    );
}

/// Calls a function of HIP, and turns its status into a `Result`. It is unsafe. The first argument
/// is the [`Library`], or a [`Device`](super::Device) that is to be current during the call.
#[macro_export]
macro_rules! hip {
    ($target:expr, $name:ident($($arg:expr),* $(,)?)) => {
        $target.call(stringify!($name), |api| (api.$name)($($arg),*))
    };
}

/// The HIP runtime of this process.
pub struct Library {
    /// Its functions.
    pub api: Api,
    /// The name that it was loaded by.
    pub name: String,
    /// Its major and minor version.
    pub version: (i32, i32),
    /// Whether it is the stand-in of native/emulator, whose memory the host can address.
    pub is_emulator: bool,
}

/// Loads HIP on first use: `MOEWAY_HIP_LIBRARY` if it is set, or else the copy that JAX has
/// loaded, so that XLA's streams are valid in it, or else the one that is installed.
pub fn library() -> Result<&'static Library> {
    static LIBRARY: OnceLock<Library> = OnceLock::new();
    match LIBRARY.get() {
        Some(library) => Ok(library),
        None => Library::find().map(|library| LIBRARY.get_or_init(|| library)),
    }
}

impl Library {
    fn find() -> Result<Self> {
        if let Some(path) = env::var_os("MOEWAY_HIP_LIBRARY").filter(|path| !path.is_empty()) {
            let library = open(&path, 0).map_err(|error| {
                Error::Rocm(format!(
                    "MOEWAY_HIP_LIBRARY cannot be loaded: {}",
                    detail(&error)
                ))
            })?;
            return Self::new(library, &path);
        }
        let folders = FOLDERS.lock().clone();
        let in_rocm = (folders.iter()).flat_map(|folder| NAMES.map(|name| folder.join(name)));
        let loaded = NAMES.map(|name| (name.into(), libc::RTLD_NOLOAD));
        let installed = in_rocm.map(OsString::from).chain(NAMES.map(OsString::from));
        for (name, flags) in loaded.into_iter().chain(installed.map(|name| (name, 0))) {
            if let Ok(library) = open(&name, flags) {
                return Self::new(library, &name);
            }
        }
        Err(Error::Rocm(
            "libamdhip64.so was not found; install ROCm 7, and set ROCM_PATH if it is neither in \
             /opt/rocm nor among this Python's packages"
                .into(),
        ))
    }

    fn new(library: unix::Library, name: &OsString) -> Result<Self> {
        let name = name.to_string_lossy().into_owned();
        // HIP starts threads and registers exit handlers, so it stays loaded.
        let library = &*Box::leak(Box::new(library));
        // SAFETY: the library has HIP's name, or the user has said that it is HIP. It is never
        // unloaded.
        let api = unsafe { Api::find_in(library) }.map_err(|error| {
            Error::Rocm(format!(
                "{name} is not a usable HIP library: {}",
                detail(&error)
            ))
        })?;
        // SAFETY: the symbol is not used.
        let is_emulator = unsafe { library.get::<*const c_void>("moeway_is_emulator") }.is_ok();
        let mut this = Self {
            api,
            name,
            version: (0, 0),
            is_emulator,
        };
        let mut version = 0;
        // SAFETY: the call writes one integer.
        unsafe { hip!(this, hipRuntimeGetVersion(&mut version)) }?;
        this.version = (version / 10_000_000, version / 100_000 % 100);
        if version < MIN_VERSION {
            let (name, (major, minor)) = (this.name, this.version);
            return Err(Error::Rocm(format!(
                "{name} is HIP {major}.{minor}; install ROCm 7"
            )));
        }
        Ok(this)
    }

    /// Runs `work`, which makes the call named `call`, and turns its status into a `Result`.
    pub fn call(&self, call: &'static str, work: impl FnOnce(&Api) -> u32) -> Result<()> {
        let code = work(&self.api);
        if code == 0 {
            return Ok(());
        }
        // SAFETY: neither call takes a pointer, and the name is a static string.
        let name = unsafe {
            // The thread's last error would otherwise fail the next check that XLA makes.
            (self.api.hipGetLastError)();
            let name = (self.api.hipGetErrorName)(code);
            (!name.is_null()).then(|| CStr::from_ptr(name).to_string_lossy().into_owned())
        };
        let name = name.unwrap_or_default();
        Err(Error::Hip { call, code, name })
    }
}

/// Whether `error` is HIP's status `code`.
pub fn is(error: &Error, code: hipError_t) -> bool {
    matches!(*error, Error::Hip { code: found, .. } if found == code as u32)
}

fn open(name: &OsString, flags: c_int) -> Result<unix::Library, libloading::Error> {
    // SAFETY: loading runs the library's initialisers, which is what the user asked for.
    unsafe { unix::Library::open(Some(name), RTLD_NOW | RTLD_LOCAL | flags) }
}

/// What the dynamic loader said.
fn detail(error: &libloading::Error) -> String {
    std::error::Error::source(error).map_or_else(|| error.to_string(), ToString::to_string)
}
