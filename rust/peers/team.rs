//! The calls that all PEs make together, and the waits of one PE for the others.
//!
//! Every collective is one [`Team::gather`]: each PE writes a record into its own slot on every
//! PE, and stamps the slot with the number of the call. The record says in words what the call is,
//! so PEs that disagree all find the same two that differ. A PE is never more than one call ahead
//! of another, so two slots that take turns are enough.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use crate::core::config::{MAX_DEVICES, Place};
use crate::peers::{Atomic, Directory, Health, Heap, Window};
use crate::{Error, Result, ensure};

/// The word that holds one more than the number of a PE that has given up, or zero.
const ALARM: usize = 0;
const SLOTS: usize = 128;
/// Each PE has two slots for its records, and this one for the reason why it gave up.
const REASON: usize = 2;
const MAX_TEXT_BYTES: usize = 488;

/// What one PE says in a collective call.
struct Record {
    /// What the call is, or why this PE cannot make it.
    terms: Result<String, String>,
    payload: Vec<u8>,
}

/// One PE's connection to all the others.
pub struct Team {
    heap: Arc<Heap>,
    num_calls: Mutex<u64>,
    /// Why the PE is out of step with the others for good.
    failure: OnceLock<Error>,
}

impl Team {
    /// Makes a heap of `size` bytes for PE `own`, and waits until all `num_pes` are connected.
    pub fn join(
        own: usize,
        num_pes: usize,
        size: usize,
        directory: Arc<dyn Directory>,
    ) -> Result<Self> {
        ensure!(
            (1..=MAX_DEVICES).contains(&num_pes),
            "n_pes must be from 1 to {MAX_DEVICES}, not {num_pes}"
        );
        ensure!(own < num_pes, "there is no PE {own} among {num_pes}");
        let key = |pe| format!("terms/{pe}");
        ensure!(
            directory.lookup(&key(own))?.is_none(),
            "another process or thread has joined as PE {own} already"
        );
        let terms = format!("calls init with n_pes={num_pes} and a heap of {size} bytes");
        directory.publish(&key(own), terms.as_bytes())?;
        // Its card comes before any wait, so that the others can tell if it dies in one.
        let heap = Arc::new(Heap::new("rank", own, num_pes, size, directory.clone())?);
        let terms_of = |pe| {
            let terms = directory.wait_for(&key(pe), &|| Place::rank(pe).to_string())?;
            Ok(String::from_utf8_lossy(&terms).into_owned())
        };
        ensure_same((0..num_pes).map(terms_of))?;

        let needed = reserved_bytes(num_pes);
        if size < needed {
            return Err(Error::Exhausted {
                requested: needed,
                needed,
                size,
            });
        }
        heap.own().reserve(0, needed)?;
        heap.connect(0..num_pes)?;
        let team = Self {
            heap,
            num_calls: Mutex::new(0),
            failure: OnceLock::new(),
        };
        team.agree("init")?;
        Ok(team)
    }

    /// The heap that the records travel through.
    pub fn heap(&self) -> &Arc<Heap> {
        &self.heap
    }

    /// The bytes at the start of the heap that the records take.
    pub fn reserved_bytes(&self) -> usize {
        reserved_bytes(self.heap.num_peers())
    }

    /// A barrier, which fails on all PEs unless all of them name the same `call`.
    pub fn agree(&self, call: &str) -> Result<()> {
        self.gather(Ok(call), &[]).map(drop)
    }

    /// Waits for all PEs, and gives the `payload` of each: at most 128 bytes, and 8 more for each
    /// PE.
    ///
    /// Unless all name the same `call`, all get the same error, and can then go on. A PE that
    /// cannot make the call passes its error, which all then get.
    pub fn gather(&self, call: Result<&str>, payload: &[u8]) -> Result<Vec<Vec<u8>>> {
        let record = Record {
            terms: (call.map(|call| format!("calls {call}"))).map_err(|error| error.to_string()),
            payload: payload.to_vec(),
        };
        let records = {
            let mut num_calls = self.num_calls.lock();
            self.ensure_in_step()?;
            *num_calls += 1;
            self.or_give_up(self.trade(*num_calls, &record))?
        };
        for (pe, record) in records.iter().enumerate() {
            if let Err(cause) = &record.terms {
                return Err(Error::Reported(format!("{}: {cause}", Place::rank(pe))));
            }
        }
        let terms = records.iter().flat_map(|record| record.terms.clone());
        ensure_same(terms.map(Ok))?;
        Ok(records.into_iter().map(|record| record.payload).collect())
    }

    fn trade(&self, stamp: u64, record: &Record) -> Result<Vec<Record>> {
        let (heap, turn) = (&self.heap, stamp as usize % 2);
        let (bytes, slot) = (self.encode(record)?, self.slot(heap.own_idx(), turn));
        for (_, peer) in heap.connected() {
            peer.put(slot + 8, &bytes)?;
            peer.signal(slot, Atomic::Set(stamp))?;
        }
        let everyone = Vec::from_iter(0..heap.num_peers());
        self.await_stamps(&everyone, stamp, |pe| self.slot(pe, turn))?;
        everyone.iter().map(|&pe| self.read(pe, turn)).collect()
    }

    /// Waits until each of `pes` has written `stamp` to the word at its `offset` of this heap.
    pub fn await_stamps(
        &self,
        pes: &[usize],
        stamp: u64,
        offset: impl Fn(usize) -> usize,
    ) -> Result<()> {
        let words = pes.iter().map(|&pe| self.heap.own().word(offset(pe)));
        let words = words.collect::<Result<Vec<_>>>()?;
        let missing = || {
            let late = (pes.iter().zip(&words)).filter(|(_, word)| word.load(SeqCst) != stamp);
            late.map(|(&pe, _)| pe)
        };
        self.wait(|| Ok(missing().next().is_none()), || missing().collect())
    }

    /// Waits until `ready()`, which depends on the PEs in `awaited()`. It fails as
    /// [`Heap::wait`] does, and once any PE has given up.
    pub fn wait(
        &self,
        mut ready: impl FnMut() -> Result<bool>,
        awaited: impl Fn() -> Vec<usize>,
    ) -> Result<()> {
        let named = |pe| (pe, self.heap.name(pe));
        self.heap.wait(
            || {
                // What a PE wrote before it gave up still counts, so look at the alarm first.
                let in_step = self.ensure_in_step().and_then(|()| self.check_alarm());
                Ok(ready()? || in_step.map(|()| false)?)
            },
            || awaited().into_iter().map(named).collect(),
        )
    }

    /// Passes on the outcome of a step that the other PEs depend on. After an error this PE makes
    /// no more collective calls, and it tells the others, so that none waits for it in vain.
    pub fn or_give_up<T>(&self, outcome: Result<T>) -> Result<T> {
        let (Err(error), own) = (&outcome, self.heap.own_idx()) else {
            return outcome;
        };
        if self.failure.set(error.clone()).is_ok() && self.check_alarm().is_ok() {
            let reason = self.encode(&Record {
                terms: Err(error.to_string()),
                payload: Vec::new(),
            })?;
            let tell = |peer: &dyn Window| {
                peer.put(self.slot(own, REASON) + 8, &reason)?;
                peer.signal(ALARM, Atomic::Max(own as u64 + 1))
            };
            for (pe, peer) in self.heap.connected() {
                // A PE that cannot be told ends its own wait, at the timeout at the latest.
                if pe != own && (peer.mapped().is_some() || peer.health() == Health::Alive) {
                    let _ = tell(peer);
                }
            }
        }
        outcome
    }

    /// Calls `quiet` and waits for all PEs unless any has given up, and ends this one's use.
    pub fn leave(&self, quiet: impl FnOnce() -> Result<()>) -> Result<()> {
        if self.failure.get().is_some() || self.check_alarm().is_err() {
            return Ok(());
        }
        let outcome = quiet().and_then(|()| self.agree("finalize"));
        // The others need this PE's last record. Those that have it may be gone already.
        if outcome.is_ok() {
            self.heap.connected().for_each(|(_, to)| drop(to.quiet()));
            let own = self.heap.name(self.heap.own_idx());
            let _ = self.failure.set(Error::Left(own));
        }
        self.or_give_up(outcome)
    }

    fn ensure_in_step(&self) -> Result<()> {
        self.failure.get().map_or(Ok(()), |failure| {
            Err(Error::Reported(format!(
                "the PEs are out of step until they finalize and init again, because: {failure}"
            )))
        })
    }

    fn check_alarm(&self) -> Result<()> {
        let alarm = self.heap.own().word(ALARM)?.load(SeqCst) as usize;
        let Some(pe) = alarm.checked_sub(1) else {
            return Ok(());
        };
        let (Ok(reason) | Err(reason)) = self.read(pe, REASON)?.terms;
        let name = self.heap.name(pe);
        Err(Error::Reported(format!("{name} gave up: {reason}")))
    }

    fn slot(&self, pe: usize, turn: usize) -> usize {
        SLOTS + (3 * pe + turn) * slot_bytes(self.heap.num_peers())
    }

    /// What follows the stamp in a slot: four int32, the text, and the payload.
    fn encode(&self, record: &Record) -> Result<Vec<u8>> {
        let (Ok(text) | Err(text)) = &record.terms;
        let text = &text.as_bytes()[..text.len().min(MAX_TEXT_BYTES)];
        let is_error = record.terms.is_err().into();
        let header = [is_error, text.len() as u32, record.payload.len() as u32, 0];
        let bytes = [bytemuck::cast_slice(&header), text, &record.payload].concat();
        ensure!(
            8 + bytes.len() <= slot_bytes(self.heap.num_peers()),
            "a payload of {} bytes is too long to gather",
            record.payload.len()
        );
        Ok(bytes)
    }

    fn read(&self, pe: usize, turn: usize) -> Result<Record> {
        let (own, start) = (self.heap.own(), self.slot(pe, turn) + 8);
        let mut header = [0_u32; 4];
        own.get(start, bytemuck::cast_slice_mut(&mut header))?;
        let [is_error, text_len, payload_len, _] = header.map(|word| word as usize);
        ensure!(
            text_len + payload_len <= slot_bytes(self.heap.num_peers()),
            "the record of PE {pe} is damaged; was the heap written through a stray pointer?"
        );
        let mut text = vec![0; text_len + payload_len];
        own.get(start + size_of_val(&header), &mut text)?;
        let payload = text.split_off(text_len);
        let text = String::from_utf8_lossy(&text).into_owned();
        let terms = if is_error == 0 { Ok(text) } else { Err(text) };
        Ok(Record { terms, payload })
    }
}

fn slot_bytes(num_pes: usize) -> usize {
    (24 + MAX_TEXT_BYTES + 128 + 8 * num_pes).next_multiple_of(128)
}

fn reserved_bytes(num_pes: usize) -> usize {
    SLOTS + 3 * num_pes * slot_bytes(num_pes)
}

/// Takes what each PE does, and names the first that differs from PE 0.
fn ensure_same(terms: impl Iterator<Item = Result<String>>) -> Result<()> {
    let mut first = None;
    for (pe, terms) in terms.enumerate() {
        let terms = terms?;
        let first = first.get_or_insert_with(|| terms.clone());
        if terms != *first {
            return Err(Error::Reported(format!(
                "ranks disagree: rank 0 {first}, but rank {pe} {terms}"
            )));
        }
    }
    Ok(())
}
