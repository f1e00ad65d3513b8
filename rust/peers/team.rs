//! The peers of one heap as they work together: their waits, and what happens when one fails.
//!
//! An error that only one peer has leaves the others waiting for something that will never come.
//! So that peer *gives up*: it raises an alarm in every segment, which ends every wait and fails
//! every later call. [Meetings](super::meeting) are how peers share an error and go on.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::mail::{CallId, LANE_BYTES, Mail};
use super::{Allocator, Atomic, Directory, Health, Heap, Window};
use crate::{Error, Result};

/// Whatever peers write at the same time starts on a cache line of its own.
pub const LINE: usize = 128;
/// The room for the reason why a peer gave up. Zeros follow the text.
const REASON_BYTES: usize = 512;
/// After the peers have been seen running, they are not checked again for this long.
const TRUST: Duration = Duration::from_millis(20);

/// The part of a segment from which a peer makes [loans](super::Loan).
pub(super) struct Store {
    pub start: usize,
    pub allocator: Allocator,
    /// The blocks and the readers of each loan whose call has ended here.
    pub lent: Vec<(Vec<usize>, Vec<usize>)>,
}

/// One peer's connection to the others.
pub struct Team {
    heap: Arc<Heap>,
    remedy: &'static str,
    /// The offset of the alarm word. It is zero until a peer gives up, and then holds that peer's
    /// number plus one. After it there is room for each peer's reason.
    alarm: usize,
    pub(super) mail: Mail,
    pub(super) store: Mutex<Store>,
    /// How error messages name each peer's first rank, as of its latest meeting.
    pub(super) rank: Mutex<Vec<String>>,
    /// Held while a message is sent to several peers, so that all receive such messages in the same
    /// order.
    pub(super) broadcast: Mutex<()>,
    num_calls: Mutex<u64>,
    last_seen_running: Mutex<Option<Instant>>,
    /// Why this peer is out of step with the others for good.
    failure: OnceLock<Error>,
}

impl Team {
    /// Makes the segment of peer `own`, without waiting for the others.
    ///
    /// The segment starts with `num_free` bytes for the caller's own use, which must be the same
    /// number on every peer. It also has `store_bytes` for loans. Error messages call a peer
    /// `noun`. Once the peers are out of step, they add `remedy`, which says what to do.
    pub fn new(
        (noun, remedy): (&'static str, &'static str),
        (own, num_peers): (usize, usize),
        (num_free, store_bytes): (usize, usize),
        directory: Arc<dyn Directory>,
    ) -> Result<Arc<Self>> {
        // A size that overflows is refused as the segment is made.
        let alarm = num_free.min(usize::MAX / 2).next_multiple_of(LINE);
        let lanes = alarm + LINE + num_peers * REASON_BYTES;
        let store = lanes + num_peers * LANE_BYTES;
        let size = store.saturating_add(store_bytes);
        let heap = Arc::new(Heap::new(noun, own, num_peers, size, directory)?);
        heap.own().reserve(alarm, store - alarm)?;
        Ok(Arc::new(Self {
            mail: Mail::new(heap.clone(), lanes),
            heap,
            remedy,
            alarm,
            store: Mutex::new(Store {
                start: store,
                allocator: Allocator::new(store_bytes),
                lent: Vec::new(),
            }),
            rank: Mutex::new(vec![String::new(); num_peers]),
            broadcast: Mutex::new(()),
            num_calls: Mutex::new(0),
            last_seen_running: Mutex::new(None),
            failure: OnceLock::new(),
        }))
    }

    /// Its heap.
    pub fn heap(&self) -> &Arc<Heap> {
        &self.heap
    }

    /// Runs `call` with the next id in sequence. It is for calls that all peers make in the same
    /// order.
    pub fn in_turn<T>(&self, call: impl FnOnce(CallId) -> Result<T>) -> Result<T> {
        let mut num_calls = self.num_calls.lock();
        self.ensure_in_step()?;
        *num_calls += 1;
        call(CallId {
            launch: *num_calls,
            ..CallId::default()
        })
    }

    /// Sends a number to a peer, which takes it with [`Self::hear`].
    pub fn tell(&self, peer: usize, id: CallId, number: usize) -> Result<()> {
        self.mail.send(peer, id, &number.to_ne_bytes())?;
        self.wait(|| self.mail.flush(peer), || vec![peer])
    }

    /// Waits for the number that `peer` tells this one under `id`.
    pub fn hear(&self, peer: usize, id: CallId) -> Result<usize> {
        let mut bytes = Vec::new();
        let take = || {
            self.mail.look(peer, |arrived| {
                arrived.remove(&id).map(|found| bytes = found).is_some()
            })
        };
        self.wait(take, || vec![peer])?;
        bytemuck::try_pod_read_unaligned(&bytes).map_err(|_| damaged())
    }

    /// Waits until `ready()`, which depends on the peers in `awaited()`. It fails as
    /// [`Heap::wait`] does, and once any peer has given up.
    pub fn wait(
        &self,
        mut ready: impl FnMut() -> Result<bool>,
        awaited: impl Fn() -> Vec<usize>,
    ) -> Result<()> {
        self.heap.wait(
            || {
                // Read the alarm before calling `ready()`. A peer may have done its part and then
                // given up, and in that case the wait must still succeed.
                let in_step = self.ensure_in_step().and_then(|()| self.check_alarm());
                Ok(ready()? || in_step.map(|()| false)?)
            },
            || {
                // The wait has become long, which can have two indirect causes. A peer may be stuck
                // because its ring here is full, so read all mail. Or the awaited peers may
                // themselves be waiting for a suspended one, so name that too.
                let mut awaited = awaited();
                for (peer, window) in self.heap.connected() {
                    let _ = self.mail.look(peer, |_| ());
                    if window.health() == Health::Stalled && !awaited.contains(&peer) {
                        awaited.insert(0, peer);
                    }
                }
                Vec::from_iter(awaited.into_iter().map(|peer| (peer, self.name(peer))))
            },
        )
    }

    /// Fails if any peer has given up.
    pub(super) fn check_in_step(&self) -> Result<()> {
        let _ = self.or_give_up(self.check_alarm());
        self.ensure_in_step()
    }

    /// Fails if one of `peers` has gone, and waits while one is suspended.
    ///
    /// A call could finish without a peer that wrote its rows before it died. But XLA's next
    /// collective would then fail, with an error that does not name the peer.
    pub(super) fn check_running(&self, peers: &[usize]) -> Result<()> {
        if self
            .last_seen_running
            .lock()
            .is_some_and(|seen| seen.elapsed() < TRUST)
        {
            return Ok(());
        }
        let is_down = |&peer: &usize| {
            self.heap
                .window(peer)
                .is_ok_and(|it| it.health() != Health::Alive)
        };
        let down = || Vec::from_iter(peers.iter().copied().filter(is_down));
        self.or_give_up(self.wait(|| Ok(down().is_empty()), down))?;
        *self.last_seen_running.lock() = Some(Instant::now());
        Ok(())
    }

    /// Passes on the outcome of a step that the other peers depend on. After an error this peer
    /// makes no more calls, and it tells the others, so that none waits for it in vain.
    pub fn or_give_up<T>(&self, outcome: Result<T>) -> Result<T> {
        let (Err(error), own) = (&outcome, self.heap.own_idx()) else {
            return outcome;
        };
        if self.failure.set(error.clone()).is_ok() && self.check_alarm().is_ok() {
            let mut reason = error.to_string().into_bytes();
            reason.truncate(REASON_BYTES);
            for (idx, peer) in self.heap.connected() {
                // A peer that cannot be told ends its own wait, at the timeout at the latest.
                if idx != own && (peer.mapped().is_some() || peer.health() == Health::Alive) {
                    let put = peer.put(self.reason(own), &reason);
                    let _ = put.and_then(|()| peer.signal(self.alarm, Atomic::Max(own as u64 + 1)));
                }
            }
        }
        outcome
    }

    /// Whether no peer is known to have given up.
    pub fn is_in_step(&self) -> bool {
        self.failure.get().is_none() && self.check_alarm().is_ok()
    }

    /// Leaves the team, after a last meeting through `meet`. That is skipped if a peer has given
    /// up.
    pub fn leave(&self, meet: impl FnOnce() -> Result<()>) -> Result<()> {
        if !self.is_in_step() {
            return Ok(());
        }
        let outcome = meet();
        // Make sure that this peer's last record reaches the others. Any that has received it may
        // have exited already.
        if outcome.is_ok() {
            self.heap.connected().for_each(|(_, to)| drop(to.quiet()));
            let _ = self
                .failure
                .set(Error::Left(self.name(self.heap.own_idx())));
        }
        self.or_give_up(outcome)
    }

    /// How error messages name a peer's first rank, as of its latest meeting.
    pub fn rank_of(&self, peer: usize) -> String {
        self.rank.lock()[peer].clone()
    }

    /// What messages call a peer.
    pub fn name(&self, peer: usize) -> String {
        match (self.rank_of(peer), self.heap.name(peer)) {
            (rank, name) if rank.is_empty() || rank == name => name,
            (rank, name) => format!("{rank} ({name})"),
        }
    }

    fn ensure_in_step(&self) -> Result<()> {
        let out_of_step = |failure| Error::Reported(format!("{}, because: {failure}", self.remedy));
        self.failure.get().map(out_of_step).map_or(Ok(()), Err)
    }

    fn check_alarm(&self) -> Result<()> {
        let alarm = self.heap.own().word(self.alarm)?.load(SeqCst) as usize;
        let Some(peer) = alarm.checked_sub(1) else {
            return Ok(());
        };
        let mut reason = [0; REASON_BYTES];
        self.heap.own().get(self.reason(peer), &mut reason)?;
        let (name, reason) = (self.heap.name(peer), String::from_utf8_lossy(&reason));
        Err(Error::Reported(format!(
            "{name} gave up: {}",
            reason.trim_end_matches('\0')
        )))
    }

    fn reason(&self, peer: usize) -> usize {
        self.alarm + LINE + peer * REASON_BYTES
    }
}

/// The error of a message that no peer can have written.
pub(super) fn damaged() -> Error {
    Error::Invalid(
        "a peer's message is damaged; was the heap written through a stray pointer?".into(),
    )
}
