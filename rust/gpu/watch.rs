//! Tells the PEs' kernels what only the host can see: a peer's death, Ctrl-C, and the exit.

use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::{GpuPe, Session, world};
use crate::peers::{Deadline, Health, Process};
use crate::{Error, Result};

const INTERVAL: Duration = Duration::from_millis(50);
/// A call that is cut short leaves the PEs out of step, so after Ctrl-C it gets this long to end.
const PATIENCE: Duration = Duration::from_secs(1);
/// How long an exiting process lets its calls finish, since its peers may need them.
const EXIT_GRACE: Duration = Duration::from_secs(3);

/// The PEs that are watched. It is `Some` while the watching thread runs.
static WATCHED: Mutex<Option<Vec<Watched>>> = Mutex::new(None);

struct Watched {
    pe: Weak<GpuPe>,
    peers: Vec<(usize, Process)>,
    /// A deadline that never expires by itself, so it fails only after Ctrl-C.
    calm: Deadline,
    /// After Ctrl-C: the last time that the PE was seen to make progress, and its count of finished
    /// rounds then.
    interrupted: Option<(Instant, u64)>,
}

/// Watches over `pe` for as long as it lives.
pub(super) fn start(pe: &Arc<GpuPe>) -> Result<()> {
    let others = pe
        .process_ids()
        .iter()
        .enumerate()
        .filter(|(_, pid)| **pid != std::process::id());
    let peers = others.map(|(idx, &pid)| match Process::watch(pid) {
        Ok(process) => Ok((idx, process)),
        Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESRCH)) => {
            Err(Error::Died(format!("PE {idx}")))
        }
        Err(error) => Err(Error::system("watching a peer", error)),
    });
    let peers = peers.collect::<Result<_>>()?;
    let mut all = WATCHED.lock();
    if all.is_none() {
        let thread = thread::Builder::new().name("moeway-watch".into());
        thread
            .spawn(serve)
            .map_err(|error| Error::system("starting a thread", error))?;
    }
    all.get_or_insert_default().push(Watched {
        pe: Arc::downgrade(pe),
        peers,
        calm: Deadline::after(Duration::MAX),
        interrupted: None,
    });
    Ok(())
}

/// Lets the calls in flight finish, ends those that take too long, and leaves HIP alone after that.
/// Returns the faults that no call has raised.
pub fn wind_down() -> Vec<Error> {
    let watched = WATCHED
        .lock()
        .as_mut()
        .map(std::mem::take)
        .unwrap_or_default();
    let pes = Vec::from_iter(watched.iter().filter_map(|one| one.pe.upgrade()));
    let (start, sessions) = (Instant::now(), Session::all());
    let watchers = Vec::from_iter(pes.iter().filter_map(|pe| pe.watch_recordings().ok()?));
    let is_idle = || {
        watchers.iter().all(|watcher| watcher.is_finished())
            && pes.iter().all(|pe| pe.is_idle())
            && sessions.iter().all(|it| it.requests.is_idle())
    };
    while start.elapsed() < EXIT_GRACE && !is_idle() {
        thread::sleep(Duration::from_millis(1));
    }

    // Nobody has seen the results of calls that are still running, so those are not waited for.
    let (mut faults, local) = (Vec::new(), world::local());
    // A lost peer fails every PE. If one PE has raised such an error, do not repeat it for the
    // others.
    if !local.iter().any(|local| local.pe.has_failed()) {
        for local in local.iter().filter(|local| local.pe.is_idle()) {
            while !local.pe.has_failed()
                && let Err(error) = local.check()
            {
                faults.push(error);
            }
        }
    }
    for session in sessions {
        faults.extend(session.take_fault().err());
        if session.pe().is_idle() && !session.pe().has_failed() {
            faults.extend(session.settle().err());
        }
    }
    pes.iter().for_each(|pe| pe.stop());
    while start.elapsed() < EXIT_GRACE + PATIENCE && !watchers.iter().all(|it| it.is_finished()) {
        thread::sleep(Duration::from_millis(1));
    }
    faults.retain(|error| !matches!(error.cause(), Error::Interrupted { .. }));
    faults
}

fn serve() {
    loop {
        thread::sleep(INTERVAL);
        let mut all = WATCHED.lock();
        all.iter_mut().for_each(|all| all.retain_mut(Watched::look));
        if all.take_if(|all| all.is_empty()).is_some() {
            return;
        }
    }
}

impl Watched {
    /// Passes on any death or Ctrl-C to the PE. Returns false once the PE has been dropped.
    fn look(&mut self) -> bool {
        let Some(pe) = self.pe.upgrade() else {
            return false;
        };
        for (idx, _) in self
            .peers
            .extract_if(.., |(_, process)| process.health() == Health::Dead)
        {
            pe.mark_dead(idx);
        }
        if self.calm.check(String::new).is_err() {
            self.calm = Deadline::after(Duration::MAX);
            self.interrupted
                .get_or_insert((Instant::now(), pe.num_rounds()));
        }
        if let Some((_, before)) = self
            .interrupted
            .take_if(|(since, _)| since.elapsed() > PATIENCE)
        {
            match pe.num_rounds() {
                now if now == before => pe.interrupt(),
                now => self.interrupted = (!pe.is_idle()).then_some((Instant::now(), now)),
            }
        }
        true
    }
}
