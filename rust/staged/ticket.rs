//! What each device tells the whole mesh about its part in a call.

use std::hash::{DefaultHasher, Hash, Hasher};

use bytemuck::{Pod, Zeroable};

use crate::core::config::Config;
use crate::core::tensor::Shape;
use crate::core::verb::Verb;
use crate::{Error, Result};

/// The int32 values of a ticket. Exported programs store this, so it never changes.
pub const TICKET_LEN: usize = 128;
const _: () = assert!(size_of::<Ticket>() == 4 * TICKET_LEN);

/// A message of bounded length.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub struct Text([u8; 384]);

impl Text {
    /// The start of `text`.
    pub fn new(text: &str) -> Self {
        let mut bytes = Self::zeroed().0;
        bytes
            .iter_mut()
            .zip(text.bytes())
            .for_each(|(to, from)| *to = from);
        Self(bytes)
    }

    /// The message.
    pub fn read(&self) -> String {
        let text = String::from_utf8_lossy(&self.0);
        text.trim_end_matches('\0').to_owned()
    }
}

/// Where a parcel lies in its process's heap.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Locator {
    /// Its first byte.
    pub offset: u64,
    /// Its bytes.
    pub len: u64,
    /// What its first word holds until it is freed. It is never zero, and never repeats.
    pub stamp: u64,
    /// The word of the board that counts the readers who are done with it.
    pub receipt: u64,
}

/// One device's part in a call.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Ticket {
    /// The device's position among all devices of the job.
    pub device: u64,
    /// How many posts the device made before this one.
    pub seq: u64,
    /// The lowest of its posts that it has yet to collect.
    pub floor: u64,
    /// The site of the post in the device's own process.
    pub site: u64,
    /// Its parcel; all zeros if the post failed.
    pub parcel: Locator,
    /// A hash of the whole signature, of which `text` may hold only the start.
    pub signature: u64,
    /// Its mailbox; all zeros once every process is known to be on this host.
    pub mailbox: Locator,
    /// The device's position in the mesh.
    pub mesh_idx: u64,
    /// XLA's id of the launch in the device's own process.
    pub run_id: i64,
    /// Room for more.
    pub spare: u64,
    /// The signature of the call, or the error of a post that failed.
    pub text: Text,
}

impl Ticket {
    /// Records what the call is, which must be the same on every device.
    pub fn sign(&mut self, verb: Verb, config: &Config, operands: &[&Shape]) {
        // The tables' shapes follow from the rest.
        let shown = operands.get(usize::from(verb != Verb::Route)..);
        let shapes = shown.into_iter().flatten().map(ToString::to_string);
        let shapes = shapes.collect::<Vec<_>>().join(", ");
        let signature = format!("{} of ({shapes}) with {config:?}", verb.name());
        let mut hasher = DefaultHasher::new();
        signature.hash(&mut hasher);
        (self.signature, self.text) = (hasher.finish(), Text::new(&signature));
    }

    /// Whether the post made its parcel.
    pub fn has_parcel(&self) -> bool {
        self.parcel.stamp != 0
    }

    /// Whether the post made a mailbox.
    pub fn has_mailbox(&self) -> bool {
        self.mailbox.stamp != 0
    }
}

/// The first fault that the tickets of a mesh show. Every device finds the same one.
pub fn check(config: &Config, mesh: &[Ticket]) -> Result<()> {
    if let Some(failed) = mesh.iter().find(|ticket| !ticket.has_parcel()) {
        return Err(Error::Reported(failed.text.read()));
    }
    let differs = |ticket: &Ticket| ticket.signature != mesh[0].signature;
    match mesh.iter().position(differs) {
        None => Ok(()),
        Some(idx) => Err(Error::Disagreement {
            first: config.place(0),
            first_has: mesh[0].text.read(),
            second: config.place(idx),
            second_has: mesh[idx].text.read(),
        }),
    }
}
