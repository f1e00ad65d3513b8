//! The process-wide settings. Python parses `moeway.configure` and the `MOEWAY_*` variables.

use std::time::Duration;

use parking_lot::RwLock;

/// What `moeway.configure` sets.
#[derive(Clone, Debug)]
pub struct Settings {
    /// The longest that one wait for a peer may take.
    pub timeout: Duration,
    /// The bytes of a heap that is made from now on; `None` leaves it to the back end.
    pub heap_size: Option<usize>,
    /// The network interface for traffic between hosts.
    pub interface: Option<String>,
}

static SETTINGS: RwLock<Settings> = RwLock::new(Settings {
    timeout: Duration::from_secs(300),
    heap_size: None,
    interface: None,
});

/// The current settings.
pub fn get() -> Settings {
    SETTINGS.read().clone()
}

/// The current timeout.
pub fn timeout() -> Duration {
    SETTINGS.read().timeout
}

/// Changes the settings.
pub fn update(change: impl FnOnce(&mut Settings)) {
    change(&mut SETTINGS.write());
}
