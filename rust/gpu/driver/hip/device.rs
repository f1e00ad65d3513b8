//! One GPU.

use std::ffi::CStr;

use hip_sys::hiprt::{hipDeviceAttribute_t as Attribute, hipError_t};

use super::api::{self, Api, Library, library};
use crate::{Error, Result, ensure, hip};

/// One GPU, by HIP's ordinal.
#[derive(Clone, Copy)]
pub struct Device {
    pub(super) library: &'static Library,
    pub(super) ordinal: i32,
}

impl Device {
    /// The number of GPUs that this process can see.
    pub fn count() -> Result<usize> {
        let (library, mut count) = (library()?, 0);
        // SAFETY: the call writes one integer.
        match unsafe { hip!(library, hipGetDeviceCount(&mut count)) } {
            Err(error) if api::is(&error, hipError_t::hipErrorNoDevice) => Ok(0),
            outcome => outcome.map(|()| count as usize),
        }
    }

    /// The GPU with this ordinal.
    pub fn new(ordinal: usize) -> Result<Self> {
        let count = Self::count()?;
        ensure!(
            ordinal < count,
            "there is no GPU {ordinal}: HIP sees {count}"
        );
        Ok(Self {
            library: library()?,
            ordinal: ordinal as i32,
        })
    }

    /// The calling thread's current GPU.
    pub fn current() -> Result<Self> {
        let (library, mut ordinal) = (library()?, 0);
        // SAFETY: the call writes one integer.
        unsafe { hip!(library, hipGetDevice(&mut ordinal)) }?;
        Ok(Self { library, ordinal })
    }

    /// HIP's ordinal.
    pub fn ordinal(self) -> usize {
        self.ordinal as usize
    }

    /// The library that it belongs to.
    pub fn library(self) -> &'static Library {
        self.library
    }

    /// Runs `work` with this as the thread's current device.
    pub fn with<T>(self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let mut before = 0;
        // SAFETY: the call writes one integer.
        unsafe { hip!(self.library, hipGetDevice(&mut before)) }?;
        if before == self.ordinal {
            return work();
        }
        // SAFETY: the call takes no pointer.
        let set = |ordinal| unsafe { hip!(self.library, hipSetDevice(ordinal)) };
        set(self.ordinal)?;
        let (outcome, restored) = (work(), set(before));
        outcome.and_then(|value| restored.map(|()| value))
    }

    /// [`Library::call`], with this as the thread's current device.
    pub fn call(self, call: &'static str, work: impl FnOnce(&Api) -> u32) -> Result<()> {
        self.with(|| self.library.call(call, work))
    }

    /// Waits, with no bound, for the work that any stream of this process has queued on it.
    pub fn synchronize(self) -> Result<()> {
        // SAFETY: the call takes no pointer.
        unsafe { hip!(self, hipDeviceSynchronize()) }
    }

    /// Its product name.
    pub fn name(self) -> Result<String> {
        let mut name = [0_u8; 256];
        // SAFETY: the call writes at most 255 bytes.
        unsafe {
            hip!(
                self.library,
                hipDeviceGetName(name.as_mut_ptr().cast(), 255, self.ordinal)
            )
        }?;
        let name = CStr::from_bytes_until_nul(&name).unwrap_or_default();
        Ok(name.to_string_lossy().into_owned())
    }

    /// Its place on the bus, as text padded with zeros. All processes see the same.
    pub fn bus_id(self) -> Result<[u8; 32]> {
        let mut id = [0; 32];
        // SAFETY: the call writes at most 31 bytes.
        unsafe {
            hip!(
                self.library,
                hipDeviceGetPCIBusId(id.as_mut_ptr().cast(), 31, self.ordinal)
            )
        }?;
        Ok(id)
    }

    /// Its compute units.
    pub fn num_compute_units(self) -> Result<usize> {
        self.positive(Attribute::hipDeviceAttributeMultiprocessorCount)
    }

    /// The lanes of a wave.
    pub fn num_lanes(self) -> Result<usize> {
        self.positive(Attribute::hipDeviceAttributeWarpSize)
    }

    /// The rate of the constant clock that kernels read.
    pub fn clock_kilohertz(self) -> Result<usize> {
        self.positive(Attribute::hipDeviceAttributeWallClockRate)
    }

    /// Lets this GPU's kernels address the memory that this process has on `peer`.
    pub fn enable_peer_access(self, peer: Self) -> Result<()> {
        let (own, other, mut possible) = (self.ordinal, peer.ordinal, 0);
        if own == other {
            return Ok(());
        }
        // SAFETY: the call writes one integer.
        unsafe {
            hip!(
                self.library,
                hipDeviceCanAccessPeer(&mut possible, own, other)
            )
        }?;
        if possible == 0 {
            return Err(Error::Rocm(format!(
                "GPU {own} cannot address the memory of GPU {other}"
            )));
        }
        // SAFETY: the call takes no pointer.
        match unsafe { hip!(self, hipDeviceEnablePeerAccess(other, 0)) } {
            // XLA enables it too.
            Err(error) if api::is(&error, hipError_t::hipErrorPeerAccessAlreadyEnabled) => Ok(()),
            outcome => outcome,
        }
    }

    fn positive(self, attribute: Attribute) -> Result<usize> {
        let mut value = 0;
        // SAFETY: the call writes one integer.
        unsafe {
            hip!(
                self.library,
                hipDeviceGetAttribute(&mut value, attribute, self.ordinal)
            )
        }?;
        match value {
            1.. => Ok(value as usize),
            _ => Err(Error::Rocm(format!(
                "GPU {} reports {value} for {attribute:?}",
                self.ordinal
            ))),
        }
    }
}
