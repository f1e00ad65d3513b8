//! The custom calls that XLA makes on the CPU.
//!
//! A handler never waits on XLA's thread for a peer to come. That would deadlock if the peer were
//! first waiting in an independent collective. So each device leaves its call in the lobby and
//! returns, and the last device to arrive does the work of all.
//!
//! It does so on XLA's thread if the other processes are all on this host, and come almost at once.
//! Otherwise it hands the call to a thread of moeway's, which leaves XLA's thread free for other
//! work.

use std::sync::Once;
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::exchange::matcher::{self, Failure, Matcher, Site};
use super::exchange::{Exchange, Part};
use super::kernels::element::Isa;
use super::kernels::grouped::{Form, grouped_matmul};
use super::kernels::wire;
use super::lobby::{Arrival, Lobby, Party};
use super::settle;
use crate::core::config::Config;
use crate::core::error::{catch_panic, list};
use crate::core::fault;
use crate::core::tensor::{cast, cast_mut};
use crate::core::verb::{Terms, Verb};
use crate::ffi::{Call, Deferred, Launch, Memory, Target};
use crate::peers::Meeting;
use crate::{Error, Result, ensure, settings, target, threads, verb_targets};

/// The grouped product, as messages name it.
pub(super) const PRODUCT: &str = "moeway.grouped_matmul";
/// How long XLA's thread looks out for the other processes. It is about what two hand-overs to
/// another thread would cost.
const PATIENCE: Duration = Duration::from_micros(200);
const WATCH_INTERVAL: Duration = Duration::from_millis(100);
/// A launch that stalls this soon after another has timed out is taken to have been queued behind
/// that one. It does not get a whole timeout of its own.
const AFTER_A_TIMEOUT: Duration = Duration::from_secs(2);

static LOBBY: Mutex<Lobby<Guest>> = Mutex::new(Lobby::new());
static MATCHER: Mutex<Matcher> = Mutex::new(Matcher::new());

/// The targets for the CPU platform.
pub fn targets() -> Vec<Target> {
    let verbs = verb_targets!("moeway_", Memory::Host, serve);
    let check = target!("moeway_check", Memory::Host, Verb::Route.name(), check);
    let product = target!("moeway_grouped_product", Memory::Host, PRODUCT, multiply);
    let after = target!("moeway_after", Memory::Host, "moeway.meanwhile", after);
    let quantize = target!("moeway_quantize", Memory::Host, "moeway.dispatch", quantize);
    [&verbs[..], &[check, product, after, quantize]].concat()
}

fn serve(verb: Verb, call: Call<'_>) -> Result<()> {
    arrive(verb, call, Ok(1))
}

/// The product or one of its gradients, as the attributes say.
fn multiply(mut call: Call<'_>) -> Result<()> {
    let form = Form::new(|name| call.int32s(name))?;
    let (operands, mut results) = call.tensors()?;
    grouped_matmul(Isa::detect(), &form, &operands, &mut results)
}

fn quantize(mut call: Call<'_>) -> Result<()> {
    let code = call.int32s("wire")?.first().copied().unwrap_or_default();
    let (operands, mut results) = call.tensors()?;
    wire::quantize(code, &operands, &mut results)
}

/// Gives zeros, whatever its operands hold. Work that reads the zeros cannot start until those
/// operands are ready, which is how `meanwhile=` orders work.
fn after(mut call: Call<'_>) -> Result<()> {
    for result in call.tensors()?.1 {
        result.bytes.fill(0);
    }
    Ok(())
}

/// The config of a call, and the position in the mesh that its first operand gives.
fn identify(call: &mut Call<'_>) -> Result<(Config, usize)> {
    let config = Config::unpack(call.int32s("config")?)?;
    let operands = call.tensors()?.0;
    ensure!(!operands.is_empty(), "the call has no operands");
    Ok((config, config.device_idx(cast(operands[0].bytes)?)?))
}

/// Raises a fault that the XLA back end has found, or gives a zero if there is none. The operands
/// are `place` and the fault's record.
fn check(mut call: Call<'_>) -> Result<()> {
    let (config, _) = identify(&mut call)?;
    let (operands, mut results) = call.tensors()?;
    ensure!(
        operands.len() == 2 && results.len() == 1,
        "the check takes two operands and gives one result"
    );
    cast_mut::<i32>(results[0].bytes)?.fill(0);
    match fault::raise_packed(&config, cast(operands[1].bytes)?) {
        Ok(()) => Ok(()),
        // The program has native verbs too, whose peers must learn that the launch has ended.
        Err(error) if call.int32s("site").is_ok() => arrive(Verb::Route, call, Err(error)),
        Err(error) => call.run_later(|_| {
            settle::wait_until_idle();
            Err(error)
        }),
    }
}

/// One device's call, while it waits in the lobby and until it is completed.
struct Guest {
    call: Deferred,
    terms: Terms,
    device_idx: usize,
    /// The position of the first operand that the verb itself takes, or an error that every device
    /// of the mesh has found.
    first_operand: Result<usize>,
    /// Its site, if the mesh spans processes.
    site: Option<Site>,
}

/// Leaves a call in the lobby. See [`Guest::first_operand`].
pub(super) fn arrive(verb: Verb, mut call: Call<'_>, first_operand: Result<usize>) -> Result<()> {
    static WATCHDOG: Once = Once::new();
    WATCHDOG.call_once(|| threads::spawn(watch));

    let ((config, device_idx), launch) = (identify(&mut call)?, call.launch()?);
    let site = match call.int32s("site") {
        Ok(words) => Some(Site::read(words, matcher::team()?)?),
        Err(_) => None,
    };
    let (terms, num_devices) = (Terms::new(verb, config), config.num_devices());
    let num_here = site.as_ref().map_or(num_devices, |site| site.num_here);
    let guest = Guest {
        call: call.defer()?,
        terms,
        device_idx,
        first_operand,
        site,
    };
    let arrival = (LOBBY.lock()).join(launch, device_idx, (num_devices, num_here), guest);
    match arrival {
        Arrival::Waiting => {}
        Arrival::Refused(guest, error) => guest.call.complete_here(Err(error)),
        Arrival::Complete(guests) => start(launch, guests, device_idx),
    }
    Ok(())
}

/// Starts a call that all devices of this process have come to, on the thread of `last`.
fn start(launch: Launch, mut guests: Vec<Guest>, last: usize) {
    let own = guests.partition_point(|guest| guest.device_idx < last);
    let next = |site| MATCHER.lock().next(site, launch);
    let work = match guests[0].site.take().map(next).transpose() {
        Ok(peers) => Work {
            guests,
            own,
            launch,
            peers,
        },
        Err(error) => return fail(launch, error, guests),
    };
    match &work.peers {
        // Connecting waits for the first call of each other process, and rows on the network take
        // long. Neither may hold XLA's thread.
        Some((meeting, _)) if !meeting.is_connected() || meeting.spans_hosts() => {
            threads::spawn(|| work.begin());
        }
        _ => work.begin(),
    }
}

/// A call that all devices of this process have come to.
struct Work {
    guests: Vec<Guest>,
    /// The position in `guests` of the device that arrived last, on whose thread the work began.
    own: usize,
    launch: Launch,
    /// If the mesh spans processes, the call's meeting and the first error of its launch.
    peers: Option<(Meeting, Failure)>,
}

impl Work {
    fn begin(mut self) {
        let meeting = self.peers.as_ref().map(|(meeting, _)| meeting.clone());
        let terms = self.guests[0].terms.clone();
        let found = self.guests[0].first_operand.clone();
        let begun = self.step(|parts| {
            meeting.as_ref().map_or(Ok(()), Meeting::prepare)?;
            found.and_then(|_| Exchange::begin(terms, &parts, meeting))
        });
        let (exchange, start) = match begun {
            Ok(exchange) => (exchange, Instant::now()),
            Err(error) => return self.fail(error),
        };
        while !exchange.is_ready() {
            if start.elapsed() > PATIENCE {
                return threads::spawn(|| self.finish(exchange));
            }
            thread::yield_now();
        }
        self.finish(exchange);
    }

    fn finish(mut self, exchange: Exchange) {
        if let Err(error) = self.step(|parts| exchange.finish(parts)) {
            return self.fail(error);
        }
        // Completing a call runs the rest of its device's program, so each needs a thread. This
        // thread takes its own device's. If its handler has not yet returned, XLA goes on from there.
        let own = self.guests.swap_remove(self.own);
        self.guests
            .into_iter()
            .for_each(|guest| guest.call.complete(Ok(())));
        own.call.complete_here(Ok(()));
    }

    /// Runs `step` on the buffers of all devices. After a panic this process gives up, since the
    /// others would not know of it.
    fn step<T>(&mut self, step: impl FnOnce(Vec<Part<'_>>) -> Result<T>) -> Result<T> {
        let parts = self.guests.iter_mut().map(|guest| {
            let (operands, results) = guest.call.tensors()?;
            let first = guest.first_operand.clone().unwrap_or_default();
            let operands = operands.into_iter().skip(first).collect();
            Ok(Part {
                device_idx: guest.device_idx,
                operands,
                results,
            })
        });
        let outcome = parts
            .collect::<Result<_>>()
            .and_then(|parts| catch_panic(|| Ok(step(parts))));
        match &self.peers {
            Some((meeting, _)) => meeting.team.or_give_up(outcome)?,
            None => outcome?,
        }
    }

    /// Raises `error` on every device, once that is safe.
    fn fail(self, error: Error) {
        let Guest {
            terms, device_idx, ..
        } = &self.guests[0];
        let (verb, place) = (terms.verb, terms.config.place(*device_idx));
        threads::spawn(move || {
            let error = match &self.peers {
                None => {
                    settle::wait_until_idle();
                    error
                }
                // If several calls of one launch fail, all raise the error of the first.
                Some((meeting, failure)) if meeting.team.is_in_step() => {
                    let settle = || {
                        settle::wait_and_close(meeting);
                        error.during(verb.name())
                    };
                    failure.get_or_init(settle).clone()
                }
                Some(_) => error.on(place),
            };
            fail(self.launch, error.during(verb.name()), self.guests);
        });
    }
}

/// Fails `guests`, and every other call of their launch that is in the lobby or comes to it.
fn fail(launch: Launch, error: Error, guests: Vec<Guest>) {
    let others = LOBBY.lock().fail(launch, &error);
    for guest in guests.into_iter().chain(others) {
        guest.call.complete(Err(error.clone()));
    }
}

/// Fails each launch for which a device of this process has not come by the timeout.
fn watch() {
    let mut last_timeout = None::<Instant>;
    loop {
        // When JAX stalls, each launch that is queued stalls in turn, and the program should wait
        // out the timeout only once. So just after a timeout, the limit is cut short if nothing is
        // running. A thread of Python's that runs may still be handing the launch to the other
        // devices, so it gets a little time.
        let now = Instant::now();
        let limit = match last_timeout.is_some_and(|last| last.elapsed() < AFTER_A_TIMEOUT) {
            true if settle::is_idle(true) => Duration::ZERO,
            true if settle::is_idle(false) => WATCH_INTERVAL,
            true => settings::timeout(),
            false => {
                thread::sleep(WATCH_INTERVAL);
                settings::timeout()
            }
        };
        let overdue = LOBBY
            .lock()
            .oldest()
            .filter(|party| now.saturating_duration_since(party.opened) > limit)
            .and_then(timeout_of);
        if let Some((launch, error)) = overdue {
            last_timeout = Some(Instant::now());
            fail(launch, error, Vec::new());
        }
    }
}

/// The launch of a call that has waited too long, and its error. If the mesh spans processes this
/// one gives up, since the others cannot know of the error.
fn timeout_of(party: &Party<Guest>) -> Option<(Launch, Error)> {
    let guest = party.seats.iter().flatten().next()?;
    let empty = (0..party.seats.len()).filter(|&idx| party.seats[idx].is_none());
    let absent = match guest.site {
        Some(_) => "another device of this process".to_owned(),
        None => list(empty.map(|idx| guest.terms.config.place(idx))),
    };
    let awaited = format!(
        "{absent} (JAX 0.9.1 can stall once 32 launches are queued: wait for a result now and \
         then, or set PJRT_NPROC to over twice the devices)"
    );
    let timeout = settings::timeout();
    let error = Error::Timeout { awaited, timeout }.during(guest.terms.verb.name());
    if let Some(site) = &guest.site {
        let _ = site.team.or_give_up::<()>(Err(error.clone()));
    }
    Some((party.launch, error))
}
