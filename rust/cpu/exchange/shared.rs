//! What the processes of a call share.
//!
//! Each process copies the rows that other processes read into a [parcel](super::parcel) for each
//! of its ranks. It then sends the others a *record* that says where those are; that trade of
//! records is the call's *meeting*. The processes of its host read the parcels in place, and then
//! release them.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use super::local::{self, Part};
use super::parcel::{self, Parcel};
use crate::core::error::catch_panic;
use crate::core::verb::{Terms, Verb};
use crate::cpu::kernels::workers::Tasks;
use crate::cpu::kernels::{Offer, Participant, pages};
use crate::peers::{Atomic, Heap, Loan, Meeting, Record, Segment};
use crate::{Error, Result, ensure};

/// Where the offer of one device of the mesh is.
#[derive(Clone, Copy)]
pub struct Address {
    /// The peer whose heap holds its parcel.
    pub peer: usize,
    /// The start of that parcel.
    pub offset: usize,
    /// The bytes that a parcel of all its rows takes.
    pub max_bytes: usize,
}

/// One process's part in a call that spans several.
pub struct Shared {
    pub meeting: Meeting,
    /// The room that the call takes in this process's heap.
    pub loan: Loan,
    /// One for each device of the mesh, once the processes have met.
    pub addresses: Vec<Address>,
    /// Whether every rank has passed a placeholder of zeros for its routing. The results are then
    /// zeros too.
    pub has_only_placeholders: bool,
    /// Whether each rank sums its rows for the others, as a relay does for other hosts.
    pub sums_for_neighbours: bool,
    /// Each other peer of this host, and the offset of the counter of its loan.
    lenders: Vec<(usize, usize)>,
}

impl Shared {
    /// Writes the parcels of `parts`, and joins the meeting.
    pub fn offer(terms: &Terms, parts: &[Part<'_>], meeting: Meeting) -> Result<Self> {
        let (team, heap) = (&meeting.team, meeting.team.heap());
        let is_neighbour = |&peer: &usize| peer != heap.own_idx() && segment_of(heap, peer).is_ok();
        let loan = Loan::new(
            team.clone(),
            meeting.peers.iter().copied().filter(is_neighbour).collect(),
        );
        // A combine that rounds twice needs one sum from each rank. A relay replies with one sum
        // for its process, so that serves only if each process has one rank and all are on this
        // host.
        let num_peers = meeting.peers.len();
        let sums_for_neighbours = terms.verb == Verb::Combine
            && terms.config.rounds_twice
            && num_peers == terms.config.num_devices()
            && num_peers == loan.readers.len() + 1;
        // In a combine, other hosts get sums from a relay and read no rows. So rows are copied only
        // if other processes of this host will read them.
        let is_read = matches!(terms.verb, Verb::Route | Verb::Dispatch)
            || !(loan.readers.is_empty() || sums_for_neighbours);
        let words = catch_panic(|| write_parcels(terms, parts, heap.own(), &loan, is_read));
        let record = Record {
            rank: terms.config.place(parts[0].device_idx).to_string(),
            terms: (words.as_ref().map(|_| describe(terms, parts))).map_err(Error::to_string),
            words: words.unwrap_or_default(),
        };
        meeting.join(&record)?;
        Ok(Self {
            meeting,
            loan,
            addresses: Vec::new(),
            has_only_placeholders: false,
            sums_for_neighbours,
            lenders: Vec::new(),
        })
    }

    /// Waits for the records of the other processes. An error that they show is the same in all.
    pub fn meet(&mut self, terms: &Terms) -> Result<()> {
        let outcome = self
            .meeting
            .conclude()
            .and_then(|records| self.read(terms, &records));
        if outcome.is_err() && self.meeting.team.is_in_step() {
            // No process goes on to read a parcel, and the next call may need the room.
            self.loan.readers.clear();
        }
        outcome
    }

    /// Takes the addresses from the records, and checks that the routings belong together.
    /// [`write_parcels`] says what the words of a record are.
    fn read(&mut self, terms: &Terms, records: &[Record]) -> Result<()> {
        let (mut addresses, mut checksum, mut num_real) = (BTreeMap::new(), 0_usize, 0);
        for (&peer, record) in self.meeting.peers.iter().zip(records) {
            let (&[counter, sum, is_real], ranks) =
                record.words.split_first_chunk().unwrap_or((&[0; 3], &[]));
            num_real += usize::from(is_real != 0);
            checksum = checksum.wrapping_add(sum);
            if self.loan.readers.contains(&peer) {
                self.lenders.push((peer, counter));
            }
            for &[device_idx, offset, max_bytes] in ranks.as_chunks().0 {
                let address = Address {
                    peer,
                    offset,
                    max_bytes,
                };
                addresses.insert(device_idx, address);
            }
        }
        ensure!(
            addresses.keys().copied().eq(0..terms.config.num_devices()),
            "ranks disagree: the processes have put the devices of the mesh in different orders"
        );
        self.has_only_placeholders = checksum != 0 && num_real == 0;
        ensure!(
            checksum == 0 || self.has_only_placeholders,
            "the routings of the ranks do not belong together; use a Routing unchanged, under the \
             mesh and the spec that made it"
        );
        self.addresses = addresses.into_values().collect();
        Ok(())
    }

    /// Adds to `offers` those of the other processes of this host that `participants` read.
    pub fn open_parcels<'a>(
        &'a self,
        participants: &[Participant<'_>],
        offers: &mut [Offer<'a>],
    ) -> Result<()> {
        let readers: HashSet<_> = participants.iter().map(Participant::readers).collect();
        let like = offers[participants[0].device_idx].clone();
        for device_idx in readers.into_iter().flatten() {
            let Address { peer, offset, .. } = self.addresses[device_idx];
            if self.loan.readers.contains(&peer) {
                offers[device_idx] = self.open(peer, offset, &like)?.arrays;
            }
        }
        Ok(())
    }

    /// A parcel of this call, which a peer of this host has said is at `offset` of its heap.
    pub fn open(&self, peer: usize, offset: usize, like: &Offer<'_>) -> Result<Parcel<'_>> {
        // SAFETY: a peer tells the offset of a parcel only once it is whole. It keeps the room
        // until this process calls `release`, which consumes `self` and so ends the borrow.
        unsafe { Parcel::open(segment_of(self.meeting.team.heap(), peer)?, offset, like) }
    }

    /// Tells the other processes of this host that this one has finished with their parcels, and
    /// passes `outcome` on. Every process finds an overflow or a disagreement in a route's plan.
    /// Any other error after the meeting may be this one's alone, so it gives up.
    pub fn release(self, outcome: Result<()>) -> Result<()> {
        let team = &self.meeting.team;
        for &(peer, counter) in &self.lenders {
            team.heap().window(peer)?.signal(counter, Atomic::Add(1))?;
        }
        match outcome {
            Err(Error::Overflow { .. } | Error::Disagreement { .. }) => outcome,
            _ => team.or_give_up(outcome),
        }
    }
}

/// The memory of a peer of this host.
fn segment_of(heap: &Heap, peer: usize) -> Result<&Segment> {
    let segment = heap.window(peer)?.mapped();
    segment.ok_or_else(|| Error::Internal("a peer of another host is not mapped".into()))
}

/// Writes a parcel for each of `parts`, and gives the words of this process's record. The first
/// three are the offset of the loan's counter, the checksum of the routings, and whether any
/// routing is more than a placeholder. Three more follow for each parcel: its rank's position in
/// the mesh, its offset and its largest size. Unless `is_read`, the parcels hold no rows.
fn write_parcels(
    terms: &Terms,
    parts: &[Part<'_>],
    own: &Segment,
    loan: &Loan,
    is_read: bool,
) -> Result<Vec<usize>> {
    let participants = local::participants(terms, parts)?;
    let here = BTreeSet::from_iter(parts.iter().map(|part| part.device_idx));
    let (mut words, mut parcels) = (Vec::<usize>::new(), Vec::new());
    for participant in &participants {
        let mut add = || {
            if words.is_empty() {
                words.extend([loan.open()?, 0, 0]);
            }
            words[2] |= usize::from(!participant.has_placeholder());
            words[1] = words[1].wrapping_add(participant.checksum()? as usize);
            let (arrays, first) = (participant.offer()?, participant.group().start);
            let reads = |rank| is_read && !here.contains(&(first + rank));
            let numbers = participant.rows_read_by(reads)?;
            // The room is for every row, so that whether a dispatch fits does not depend on the ids.
            let max_bytes = parcel::num_bytes(&arrays, participant.num_offered()?);
            let offset = loan.take(max_bytes)?;
            words.extend([participant.device_idx, offset, max_bytes]);
            // SAFETY: the block has just been taken, and no record names it yet.
            let room = unsafe { own.bytes_mut(offset, max_bytes) }?;
            parcels.push((arrays, numbers, room));
            Ok(())
        };
        add().map_err(|error: Error| error.on(terms.config.place(participant.device_idx)))?;
    }
    let mut tasks = Tasks::default();
    for (arrays, numbers, room) in &mut parcels {
        let parcel = Parcel {
            arrays: arrays.clone(),
            numbers,
            reply_offset: 0,
        };
        parcel.write(room, &mut tasks);
    }
    tasks.run()?;
    for (arrays, numbers, room) in parcels {
        pages::make_huge(&mut room[..parcel::num_bytes(&arrays, numbers.len())]);
    }
    Ok(words)
}

/// The call in words, which must be the same in every process.
fn describe(terms: &Terms, parts: &[Part<'_>]) -> String {
    if !terms.label.is_empty() {
        return terms.label.clone();
    }
    // The shape of `source` follows from the config.
    let operands = parts[0]
        .operands
        .iter()
        .skip(usize::from(terms.verb != Verb::Route));
    let shapes = Vec::from_iter(operands.map(|operand| operand.shape.to_string()));
    format!(
        "has {} of ({}) with {:?}",
        terms.verb.name(),
        shapes.join(", "),
        terms.config
    )
}
