//! The UCX library: loading it, and its statuses.

use std::env;
use std::ffi::{CStr, OsString};
use std::sync::OnceLock;

use super::environment::with_environment;
use super::sys::{self, ucs_status_t};
use crate::{Error, Result};

const NAME: &str = "libucp.so.0";
const OLDEST: (u32, u32) = (sys::UCP_API_MAJOR, sys::UCP_API_MINOR);
const REMEDY: &str = "install UCX on every host (apt-get install libucx0, or conda install \
                      -c conda-forge ucx), or set MOEWAY_UCX_LIBRARY to its libucp.so.0";

/// The UCX of this process.
pub struct Library {
    pub(super) api: sys::Api,
    /// The name that it was loaded by.
    pub name: String,
    /// Its major, minor and patch version.
    pub version: (u32, u32, u32),
}

/// Loads UCX on first use: `MOEWAY_UCX_LIBRARY` if it is set, or else the one that is installed.
pub fn library() -> Result<&'static Library> {
    // UCX starts a thread of its own, so it is never unloaded.
    static LIBRARY: OnceLock<Result<Library>> = OnceLock::new();
    let library = LIBRARY.get_or_init(|| with_environment(Library::load));
    library.as_ref().map_err(Error::clone)
}

impl Library {
    fn load() -> Result<Self> {
        let given = env::var_os("MOEWAY_UCX_LIBRARY").filter(|path| !path.is_empty());
        let path: OsString = given.unwrap_or_else(|| NAME.into());
        // SAFETY: the library has UCX's name, or the user has said that it is UCX.
        let api = unsafe { sys::Api::new(&path) }.map_err(|error| {
            let detail = std::error::Error::source(&error).unwrap_or(&error);
            Error::Network(format!("UCX cannot be loaded ({detail}); {REMEDY}"))
        })?;
        let (mut major, mut minor, mut patch) = (0, 0, 0);
        // SAFETY: the call writes three integers.
        unsafe { api.ucp_get_version(&mut major, &mut minor, &mut patch) };
        if (major, minor) < OLDEST {
            std::mem::forget(api);
            return Err(Error::Network(format!(
                "UCX {major}.{minor} is older than {}.{}; {REMEDY}",
                OLDEST.0, OLDEST.1
            )));
        }
        Ok(Self {
            api,
            name: path.to_string_lossy().into_owned(),
            version: (major, minor, patch),
        })
    }

    /// Turns the status that `call` returned into a `Result`.
    pub(super) fn check(&self, call: &'static str, status: ucs_status_t) -> Result<()> {
        if status == sys::UCS_OK {
            return Ok(());
        }
        // SAFETY: the call gives a static string for any status.
        let cause = unsafe { CStr::from_ptr(self.api.ucs_status_string(status)) };
        let cause = cause.to_string_lossy().into_owned();
        Err(Error::System { call, cause })
    }
}

/// Calls a function of a [`Library`], and turns its status into a `Result`. It is unsafe.
macro_rules! ucx {
    ($library:expr, $name:ident($($arg:expr),* $(,)?)) => {
        $library.check(stringify!($name), $library.api.$name($($arg),*))
    };
}
pub(super) use ucx;
