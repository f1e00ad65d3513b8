//! The verbs when one process holds the whole mesh.
//!
//! Each device leaves its call in the lobby and returns to XLA. The last to arrive does the work
//! of all, on all cores, reading operands where they lie. The meeting spans every expert group,
//! so an error reaches the whole mesh.

use std::sync::Once;
use std::time::Duration;

use parking_lot::Mutex;

use super::meeting::{Arrival, Key, Lobby, Meeting};
use super::{identify, settle};
use crate::core::config::{Config, Place};
use crate::core::error::catch_panic;
use crate::core::verb::Verb;
use crate::cpu::kernels::workers::Tasks;
use crate::cpu::kernels::{Participant, check_mesh};
use crate::ffi::{Call, Deferred, next_site};
use crate::{Error, Result, settings, threads};

const WATCH_INTERVAL: Duration = Duration::from_millis(100);

struct Guest {
    call: Deferred,
    verb: Verb,
    config: Config,
}

static LOBBY: Mutex<Lobby<Guest>> = Mutex::new(Lobby::new());

pub(super) fn execute(verb: Verb, mut call: Call<'_>) -> Result<()> {
    static WATCHDOG: Once = Once::new();
    WATCHDOG.call_once(|| threads::spawn(watch));

    let (config, device_idx) = identify(&mut call)?;
    let key = Key {
        site: call.site()?,
        run_id: call.run_id()?,
    };
    let call = call.defer()?;
    let guest = Guest { call, verb, config };
    let num_devices = config.num_devices();
    let arrival = LOBBY.lock().join(key, device_idx, num_devices, guest);
    match arrival {
        Arrival::Waiting => {}
        Arrival::Refused(guest, error) => guest.call.complete_here(Err(error)),
        Arrival::Complete(mut guests) => {
            match catch_panic(|| exchange(verb, config, &mut guests)) {
                Ok(()) => {
                    // XLA has not seen this device's future yet, so setting it runs nothing.
                    guests.swap_remove(device_idx).call.complete_here(Ok(()));
                    guests.into_iter().for_each(|g| g.call.complete(Ok(())));
                }
                Err(error) => threads::spawn(move || {
                    settle::wait_until_idle(&[std::process::id()]);
                    fail(key.run_id, error.during(verb.name()), guests);
                }),
            }
        }
    }
    Ok(())
}

fn exchange(verb: Verb, config: Config, guests: &mut [Guest]) -> Result<()> {
    let (mut participants, mut results) = (Vec::new(), Vec::new());
    for (device_idx, guest) in guests.iter_mut().enumerate() {
        let place = config.place(device_idx);
        let (operands, device_results) = guest.call.tensors()?;
        let participant = Participant::new(verb, config, place, &operands[1..]);
        participants.push(participant.map_err(|error| error.on(place))?);
        results.push(device_results);
    }
    let offers = participants.iter().map(Participant::offer);
    let offers = offers.collect::<Result<Vec<_>>>()?;
    check_mesh(verb, &config, &offers)?;

    let mut tasks = Tasks::default();
    for (device_idx, results) in results.into_iter().enumerate() {
        let first = device_idx - device_idx % config.num_ranks;
        let group = &offers[first..first + config.num_ranks];
        participants[device_idx].pull(group, results, &mut tasks)?;
    }
    tasks.run()
}

/// Fails `guests`, and every other call of their launch.
fn fail(run_id: i64, error: Error, guests: Vec<Guest>) {
    let others = LOBBY.lock().fail(run_id, next_site(), &error);
    for guest in guests.into_iter().chain(others) {
        guest.call.complete(Err(error.clone()));
    }
}

/// Fails each launch whose meeting stays open past the timeout.
fn watch() {
    loop {
        std::thread::sleep(WATCH_INTERVAL);
        let overdue = LOBBY.lock().oldest().and_then(overdue);
        if let Some((run_id, error)) = overdue {
            fail(run_id, error, Vec::new());
        }
    }
}

fn overdue(meeting: &Meeting<Guest>) -> Option<(i64, Error)> {
    let timeout = settings::timeout();
    let guest = meeting.seats.iter().flatten().next()?;
    let absent = (0..meeting.seats.len()).filter(|&idx| meeting.seats[idx].is_none());
    (meeting.opened.elapsed() > timeout).then(|| {
        let awaited = Place::list(absent.map(|idx| guest.config.place(idx)));
        let error = Error::Timeout { awaited, timeout };
        (meeting.key.run_id, error.during(guest.verb.name()))
    })
}
