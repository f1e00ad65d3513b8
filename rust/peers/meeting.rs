//! How the peers of a call agree that it goes ahead.
//!
//! Each peer sends all the others a [`Record`], which says in words what the call is, or why the
//! peer cannot make it. Every peer then holds the same records, so all go ahead, or all get the
//! same error and stay in step.
//!
//! XLA skips the rest of a launch after an error, so a peer may never come to some of its calls.
//! It therefore [closes](Meeting::close) the launch. A call goes ahead if every peer sent its record
//! before it closed, and all can tell, since each peer's messages arrive in order.

use std::cell::RefCell;
use std::sync::Arc;

use super::mail::{Arrived, CallId};
use super::team::{Team, damaged};
use crate::core::config::Place;
use crate::{Error, Result};

const WORD: usize = size_of::<usize>();

/// What one peer says in a meeting.
#[derive(Clone, Debug)]
pub struct Record {
    /// How error messages name the peer's first rank.
    pub rank: String,
    /// What the call is, such as "calls barrier_all", or else why the peer cannot make it.
    pub terms: Result<String, String>,
    /// What else the others need to know.
    pub words: Vec<usize>,
}

impl Record {
    /// The form of a message: three counts, the words, the rank and the terms.
    fn pack(&self) -> Vec<u8> {
        let (Ok(text) | Err(text)) = &self.terms;
        let (rank, is_error) = (self.rank.as_bytes(), self.terms.is_err().into());
        let numbers = [&[is_error, self.words.len(), rank.len()], &self.words[..]].concat();
        [bytemuck::cast_slice(&numbers), rank, text.as_bytes()].concat()
    }

    fn unpack(bytes: &[u8]) -> Option<Self> {
        let (counts, rest) = bytes.split_at_checked(3 * WORD)?;
        let [is_error, num_words, rank_len]: [usize; 3] = bytemuck::pod_read_unaligned(counts);
        let (words, rest) = rest.split_at_checked(num_words.checked_mul(WORD)?)?;
        let (rank, text) = rest.split_at_checked(rank_len)?;
        let text = String::from_utf8_lossy(text).into_owned();
        Some(Self {
            rank: String::from_utf8_lossy(rank).into_owned(),
            terms: if is_error == 0 { Ok(text) } else { Err(text) },
            words: words
                .chunks_exact(WORD)
                .map(bytemuck::pod_read_unaligned)
                .collect(),
        })
    }
}

/// One peer's part in one call.
#[derive(Clone)]
pub struct Meeting {
    /// The team that the peers belong to.
    pub team: Arc<Team>,
    /// The peers that take part, this one included, in ascending order.
    pub peers: Arc<[usize]>,
    /// The call.
    pub id: CallId,
}

impl Meeting {
    /// The meeting of a whole team.
    pub fn of_all(team: &Arc<Team>, id: CallId) -> Self {
        Self {
            team: team.clone(),
            peers: (0..team.heap().num_peers()).collect(),
            id,
        }
    }

    /// Whether [`Self::prepare`] has no peer left to connect to.
    pub fn is_connected(&self) -> bool {
        self.peers
            .iter()
            .all(|&peer| self.team.heap().is_connected(peer))
    }

    /// Whether any peer that is connected is reached over the network.
    pub fn spans_hosts(&self) -> bool {
        let heap = self.team.heap();
        let is_remote = |&peer: &usize| heap.window(peer).is_ok_and(|it| it.mapped().is_none());
        self.peers.iter().any(is_remote)
    }

    /// Connects to the peers, and checks that they are running.
    pub fn prepare(&self) -> Result<()> {
        self.team.check_in_step()?;
        self.team
            .or_give_up(self.team.heap().connect(self.peers.iter().copied()))?;
        self.team.check_running(&self.peers)
    }

    /// Sends this peer's record to all, unless it has closed the launch. It waits for nobody.
    pub fn join(&self, record: &Record) -> Result<()> {
        let (team, _in_order) = (&self.team, self.team.broadcast.lock());
        let is_closed = |arrived: &mut Arrived| arrived.contains_key(&self.closing());
        match team.mail.look(team.heap().own_idx(), is_closed)? {
            true => Ok(()),
            false => self.send_to_all(self.id, &record.pack()),
        }
    }

    /// Whether every peer has joined.
    pub fn is_complete(&self) -> bool {
        let has_joined = |&peer: &usize| {
            self.team
                .mail
                .look(peer, |arrived| arrived.contains_key(&self.id))
        };
        self.peers.iter().all(|peer| has_joined(peer) == Ok(true))
    }

    /// Waits for the record of each peer, and fails on all of them unless those agree. If the wait
    /// itself fails, this peer gives up.
    pub fn conclude(&self) -> Result<Vec<Record>> {
        let (team, heard) = (&self.team, RefCell::new(vec![None; self.peers.len()]));
        let late = || {
            let mut heard = heard.borrow_mut();
            let mut late = Vec::new();
            for (&peer, heard) in self.peers.iter().zip(&mut *heard) {
                if heard.is_none() {
                    *heard = team.mail.look(peer, |arrived| self.take(peer, arrived))?;
                }
                if !team.mail.flush(peer)? || heard.is_none() {
                    late.push(peer);
                }
            }
            Ok(late)
        };
        team.or_give_up(team.wait(|| Ok(late()?.is_empty()), || late().unwrap_or_default()))?;

        let records = heard
            .into_inner()
            .into_iter()
            .flatten()
            .collect::<Result<Vec<_>>>()?;
        for (&peer, record) in self.peers.iter().zip(&records) {
            team.rank.lock()[peer].clone_from(&record.rank);
        }
        agree(&records).map(|()| records)
    }

    /// Tells all peers that this one will join no more calls of the launch. It also drops any
    /// unread messages of earlier launches on the same mesh.
    pub fn close(&self) -> Result<()> {
        let (first, _in_order) = (self.id.of_launch(), self.team.broadcast.lock());
        for &peer in self.peers.iter() {
            let is_current = |id: &CallId| id.mesh != first.mesh || *id >= first;
            self.team
                .mail
                .look(peer, |arrived| arrived.retain(|id, _| is_current(id)))?;
        }
        self.send_to_all(self.closing(), &[])
    }

    /// The record of `peer`, or the reason why it will never come. `None` means that it still may.
    fn take(&self, peer: usize, arrived: &mut Arrived) -> Option<Result<Record>> {
        if let Some(bytes) = arrived.remove(&self.id) {
            return Some(
                self.team
                    .or_give_up(Record::unpack(&bytes).ok_or_else(damaged)),
            );
        }
        let first = self.id.of_launch();
        let mut launch = arrived
            .range(first..)
            .take_while(|(id, _)| id.of_launch() == first);
        let is_unlike = |other: u32| other != self.id.program && other.min(self.id.program) != 0;
        let problem = if launch.any(|(id, _)| is_unlike(id.program)) {
            let [own, other] = [self.team.heap().own_idx(), peer].map(|idx| self.team.name(idx));
            format!(
                "ranks disagree: the programs of {own} and {other} make different calls of the verbs"
            )
        } else if arrived.contains_key(&self.closing()) {
            "another call of the launch has failed".into()
        } else {
            return None;
        };
        Some(Err(Error::Reported(problem)))
    }

    fn closing(&self) -> CallId {
        CallId {
            step: u32::MAX,
            ..self.id.of_launch()
        }
    }

    fn send_to_all(&self, id: CallId, bytes: &[u8]) -> Result<()> {
        let send = |&peer| self.team.mail.send(peer, id, bytes);
        self.team.or_give_up(self.peers.iter().try_for_each(send))
    }
}

impl Team {
    /// A barrier, which fails on all peers unless all of them name the same `call`.
    pub fn agree(self: &Arc<Self>, call: &str) -> Result<()> {
        self.agree_or_fail(Ok(call))
    }

    /// The same, but a peer that cannot make the call passes its error, which all then get.
    pub fn agree_or_fail(self: &Arc<Self>, call: Result<&str>) -> Result<()> {
        let place = Place::rank(self.heap().own_idx());
        let record = Record {
            rank: place.to_string(),
            terms: (call.map(|call| format!("calls {call}")))
                .map_err(|error| error.on(place).to_string()),
            words: Vec::new(),
        };
        self.in_turn(|id| {
            let meeting = Meeting::of_all(self, id);
            meeting
                .join(&record)
                .and_then(|()| meeting.conclude().map(drop))
        })
    }
}

/// Fails with the first error among `records`, or names the first that differs from the first.
pub fn agree(records: &[Record]) -> Result<()> {
    let terms = records.iter().map(|record| record.terms.as_ref());
    let terms = terms
        .collect::<Result<Vec<_>, _>>()
        .map_err(|cause| Error::Reported(cause.clone()))?;
    match terms.iter().position(|other| *other != terms[0]) {
        None => Ok(()),
        Some(idx) => Err(Error::Reported(format!(
            "ranks disagree: {} {}, but {} {}",
            records[0].rank, terms[0], records[idx].rank, terms[idx]
        ))),
    }
}
