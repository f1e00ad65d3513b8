//! Brings together the calls that the devices of one process make.
//!
//! XLA starts independent calls in any order, differently on each device. So calls are not matched
//! by their order, but by their *launch*, which is one run of a program, and their *site*, which is
//! one custom call in that program. A loop repeats both, but a device cannot start one iteration's
//! call before the previous one has completed.

use std::time::{Duration, Instant};

use crate::Error;
use crate::ffi::Launch;

/// How long after a failure its launch may still be making calls.
const FAILURE_LIFETIME: Duration = Duration::from_secs(60);

/// The devices that have reached one call.
pub struct Party<T> {
    /// The call, as the first device made it.
    pub launch: Launch,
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

/// The calls that some devices of this process have reached, and others have not.
pub struct Lobby<T> {
    parties: Vec<Party<T>>,
    /// The launches that have failed, with why and when.
    failures: Vec<(Launch, Error, Instant)>,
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

    /// Adds a device to the oldest party that is for the same call and still lacks it, or else
    /// opens a party. The mesh has `num_devices`, and `num_here` of them are in this process.
    pub fn join(
        &mut self,
        launch: Launch,
        device_idx: usize,
        (num_devices, num_here): (usize, usize),
        guest: T,
    ) -> Arrival<T> {
        self.failures
            .retain(|(.., when)| when.elapsed() < FAILURE_LIFETIME);
        if let Some((_, error, _)) = self.failures.iter().find(|it| it.0.includes(launch)) {
            return Arrival::Refused(guest, error.clone());
        }

        let is_same = |party: &Party<T>| {
            party.launch.includes(launch) && party.launch.site() == launch.site()
        };
        let lacks =
            |party: &Party<T>| is_same(party) && matches!(party.seats.get(device_idx), Some(None));
        let idx = self.parties.iter().position(lacks).unwrap_or_else(|| {
            self.parties.push(Party {
                launch,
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

    /// Ends a launch: returns its waiting devices, and refuses those that come later.
    pub fn fail(&mut self, launch: Launch, error: &Error) -> Vec<T> {
        self.failures.push((launch, error.clone(), Instant::now()));
        let parties = self
            .parties
            .extract_if(.., |party| launch.includes(party.launch));
        parties.flat_map(|m| m.seats).flatten().collect()
    }

    /// The party that has been open longest.
    pub fn oldest(&self) -> Option<&Party<T>> {
        self.parties.first()
    }
}
