//! Brings together the calls that the devices of one process make.
//!
//! XLA starts independent calls in any order, differently on each device, so calls match by
//! [`Key`] and not by order. A loop repeats a key, but a device cannot start one iteration's call
//! before the last one's has completed.

use std::time::{Duration, Instant};

use crate::Error;

/// How long after a failure its launch may still be making calls.
const FAILURE_LIFETIME: Duration = Duration::from_secs(60);

/// Identifies a call on all devices of the process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Key {
    /// The custom call within its executable.
    pub site: u64,
    /// The launch.
    pub run_id: i64,
}

/// The devices that have reached one call.
pub struct Party<T> {
    /// The call.
    pub key: Key,
    /// When the first device arrived.
    pub opened: Instant,
    /// What each device of the mesh brought, if it has arrived.
    pub seats: Vec<Option<T>>,
    num_absent: usize,
}

/// What a device's arrival leads to.
pub enum Arrival<T> {
    /// Others have yet to come.
    Waiting,
    /// It was the last: here is what every device brought, in the order of the mesh.
    Complete(Vec<T>),
    /// Its launch has failed, so the others may never come.
    Refused(T, Error),
}

struct Failure {
    run_id: i64,
    /// A program compiled after the failure may be given the same run id.
    site_bound: u64,
    error: Error,
    when: Instant,
}

/// All open parties.
pub struct Lobby<T> {
    parties: Vec<Party<T>>,
    failures: Vec<Failure>,
}

impl<T> Default for Lobby<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T> Lobby<T> {
    /// A lobby with nobody in it.
    pub const fn new() -> Self {
        Self {
            parties: Vec::new(),
            failures: Vec::new(),
        }
    }

    /// Seats a device in the oldest party for `key` that lacks it. The mesh has `num_devices`, and
    /// `num_here` of them are in this process.
    pub fn join(
        &mut self,
        key: Key,
        device_idx: usize,
        (num_devices, num_here): (usize, usize),
        guest: T,
    ) -> Arrival<T> {
        self.failures
            .retain(|failure| failure.when.elapsed() < FAILURE_LIFETIME);
        let mut failures = self.failures.iter();
        if let Some(failure) = failures.find(|f| f.run_id == key.run_id && key.site < f.site_bound)
        {
            return Arrival::Refused(guest, failure.error.clone());
        }

        let lacks = |m: &Party<T>| m.key == key && matches!(m.seats.get(device_idx), Some(None));
        let idx = self.parties.iter().position(lacks).unwrap_or_else(|| {
            self.parties.push(Party {
                key,
                opened: Instant::now(),
                seats: (0..num_devices).map(|_| None).collect(),
                num_absent: num_here,
            });
            self.parties.len() - 1
        });
        let party = &mut self.parties[idx];
        party.seats[device_idx] = Some(guest);
        party.num_absent -= 1;
        if party.num_absent > 0 {
            return Arrival::Waiting;
        }
        let seats = self.parties.remove(idx).seats;
        Arrival::Complete(seats.into_iter().flatten().collect())
    }

    /// Ends a launch: returns its waiting devices, and refuses those that come later to a site
    /// below `site_bound`.
    pub fn fail(&mut self, run_id: i64, site_bound: u64, error: &Error) -> Vec<T> {
        self.failures.push(Failure {
            run_id,
            site_bound,
            error: error.clone(),
            when: Instant::now(),
        });
        let parties = self.parties.extract_if(.., |m| m.key.run_id == run_id);
        parties.flat_map(|m| m.seats).flatten().collect()
    }

    /// The party that has been open longest.
    pub fn oldest(&self) -> Option<&Party<T>> {
        self.parties.first()
    }
}
