//! Where the devices of one call leave word for each other during its collect.
//!
//! A post clears a mailbox in its own heap, and names it in its ticket. It holds one word for each
//! topic and device of the mesh, which is zero until that is told.

use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;

use crate::cpu::settle;
use crate::peers::{Atomic, Window};
use crate::staged::ticket::{Locator, Ticket};
use crate::staged::world::Device;
use crate::staged::{Request, gate};
use crate::{Error, Result};

/// How often the devices compare their progress before they raise an error, at most.
const NUM_SETTLING_ROUNDS: usize = 4;
const NUM_TOPICS: usize = 3 + NUM_SETTLING_ROUNDS;

/// What a word says about its device.
#[derive(Clone, Copy)]
pub(super) enum Topic {
    /// The offset in its heap at which it has room for a bundle.
    Room,
    /// The offset of its bundle in the heap of its relay on this host.
    Bundle,
    /// That its reply has arrived.
    Reply,
    /// The posts that it had made when it was idle for the nth time.
    Idle(usize),
}

/// Makes the empty mailbox of post `seq`. The device releases it once nobody will write to it.
pub(in crate::staged) fn create(
    device: &Device<'_>,
    request: &Request,
    seq: u64,
) -> Result<Locator> {
    let (world, len) = (device.world, 8 * NUM_TOPICS * request.config.num_devices());
    let mailbox = world.store.lock().allocate(len)?;
    world.board().clear_receipt(mailbox.receipt)?;
    device.ledger.lock().lend(seq, mailbox, 1);
    let (own, offset) = (world.heap.own(), mailbox.offset as usize);
    own.reserve(offset, len)?;
    // SAFETY: the block was just allocated, and no ticket names it yet.
    unsafe { own.bytes_mut(offset, len) }?.fill(0);
    Ok(mailbox)
}

/// The mailboxes of a range of the mesh's devices, which are numbered from the start of that.
pub(super) struct Mail<'a> {
    device: &'a Device<'a>,
    request: &'a Request,
    mesh: &'a [Ticket],
    peers: Range<usize>,
}

impl<'a> Mail<'a> {
    pub fn new(
        device: &'a Device<'a>,
        request: &'a Request,
        mesh: &'a [Ticket],
        peers: Range<usize>,
    ) -> Self {
        Self {
            device,
            request,
            mesh,
            peers,
        }
    }

    pub fn ticket(&self, peer: usize) -> &'a Ticket {
        &self.mesh[self.peers.start + peer]
    }

    /// The heap of a peer's process.
    pub fn window(&self, peer: usize) -> Result<&'a dyn Window> {
        self.device.world.heap.window(self.process(peer)?)
    }

    /// Tells `peer` something about `subject`, after all that this thread has put to it.
    pub fn tell(&self, peer: usize, topic: Topic, subject: usize, value: usize) -> Result<()> {
        let word = offset(self.ticket(peer), topic, subject)?;
        let window = self.window(peer)?;
        window.signal(word, Atomic::Set(value as u64 + 1))
    }

    /// Waits until `teller` has told this device something about `subject`.
    pub fn wait(&self, topic: Topic, subject: usize, teller: usize) -> Result<usize> {
        let (world, process) = (self.device.world, self.process(teller)?);
        let word = offset(&self.mesh[self.request.mesh_idx], topic, subject)?;
        let word = world.heap.own().word(word)?;
        let ready = || {
            if word.load(SeqCst) != 0 {
                return Ok(true);
            }
            world.board().check()?;
            // The teller may never make this call.
            match gate::has_failed(self.device, self.request.launch) {
                true => Err(Error::Reported("an earlier call has failed".into())),
                false => Ok(false),
            }
        };
        let name = || match subject == teller {
            true => self.name(teller),
            false => format!("{} through {}", self.name(subject), self.name(teller)),
        };
        world.heap.wait(ready, || vec![(process, name())])?;
        Ok(word.load(SeqCst) as usize - 1)
    }

    fn process(&self, peer: usize) -> Result<usize> {
        let device = self.ticket(peer).device as usize;
        self.device.world.process_of(device)
    }

    fn name(&self, peer: usize) -> String {
        let place = self.request.config.place(self.peers.start + peer);
        let device = self.ticket(peer).device as usize;
        gate::name(self.device.world, device, Some(place))
    }
}

fn offset(owner: &Ticket, topic: Topic, subject: usize) -> Result<usize> {
    let topic = match topic {
        Topic::Room => 0,
        Topic::Bundle => 1,
        Topic::Reply => 2,
        Topic::Idle(round) => 3 + round,
    };
    let at = 8 * (subject * NUM_TOPICS + topic);
    match at < owner.mailbox.len as usize {
        true => Ok(owner.mailbox.offset as usize + at),
        false => Err(Error::Internal("a peer has no mailbox".into())),
    }
}

/// Does for a mesh that spans hosts what [`settle`] does for one host: it returns once all of its
/// devices have met the same error, and have been idle twice in a row with no post in between,
/// or after [`NUM_SETTLING_ROUNDS`].
pub(in crate::staged) fn settle(
    device: &Device<'_>,
    request: &Request,
    mesh: &[Ticket],
) -> Result<()> {
    let mail = Mail::new(device, request, mesh, 0..mesh.len());
    let mut last_total = None;
    for round in 0..NUM_SETTLING_ROUNDS {
        settle::wait_until_idle(&device.world.pids());
        let (topic, num_posts) = (
            Topic::Idle(round),
            device.world.board().posts_of(device.idx).0,
        );
        for peer in 0..mesh.len() {
            mail.tell(peer, topic, request.mesh_idx, num_posts as usize)?;
        }
        let counts = (0..mesh.len()).map(|peer| mail.wait(topic, peer, peer));
        let total = Some(counts.sum::<Result<usize>>()?);
        if total == last_total {
            break;
        }
        last_total = total;
    }
    Ok(())
}
