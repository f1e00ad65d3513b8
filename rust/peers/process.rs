//! Which processes share a host, and whether one of them still runs.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};

use bytemuck::{Pod, Zeroable};

use super::Health;
use crate::{Error, Result};

/// Processes with the same id can map each other's memory: they have one kernel, one user, and
/// the same process and network namespaces. So two containers count as two hosts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable)]
#[repr(C)]
pub struct HostId([u64; 5]);

impl HostId {
    /// This process's.
    pub fn own() -> Result<Self> {
        let unreadable = |error| Error::system("reading /proc", error);
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").map_err(unreadable)?;
        let digits = boot.chars().filter_map(|digit| digit.to_digit(16));
        let boot = digits.fold(0, |id: u128, digit| id << 4 | u128::from(digit));
        let namespace = |kind| fs::metadata(format!("/proc/self/ns/{kind}")).map_err(unreadable);
        // SAFETY: the call takes no argument and cannot fail.
        let user = unsafe { libc::geteuid() };
        Ok(Self([
            (boot >> 64) as u64,
            boot as u64,
            namespace("pid")?.ino(),
            namespace("net")?.ino(),
            user.into(),
        ]))
    }
}

/// A process of this host. It is never mistaken for a later one with the same id.
#[derive(Debug)]
pub struct Process {
    pid: u32,
    stat: File,
}

impl Process {
    /// Starts to watch the process that has `pid` now.
    pub fn watch(pid: u32) -> std::io::Result<Self> {
        // The main thread's file is much cheaper to read than the whole process's.
        let stat = File::open(format!("/proc/{pid}/task/{pid}/stat"))?;
        Ok(Self { pid, stat })
    }

    /// Its id.
    pub fn pid(&self) -> u32 {
        self.pid
    }

    /// Whether it runs, is suspended, or has ended. It takes a few microseconds.
    pub fn health(&self) -> Health {
        // The line reads "pid (name) state ...", and only the name can hold a parenthesis.
        let mut line = [0; 128];
        let line = match self.stat.read_at(&mut line, 0) {
            Ok(len) => &line[..len],
            Err(error) if error.raw_os_error() == Some(libc::ESRCH) => return Health::Dead,
            Err(_) => return Health::Alive,
        };
        let name_end = line.iter().rposition(|&byte| byte == b')');
        match name_end.and_then(|at| line.get(at + 2)) {
            Some(b'Z' | b'X') => Health::Dead,
            Some(b'T') => Health::Stalled,
            _ => Health::Alive,
        }
    }
}
