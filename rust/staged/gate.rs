//! Holds a post until the peers have posted too, so that the long waits are moeway's and not
//! XLA's: they have a deadline, end on Ctrl-C, and name a rank that has died or stalled.
//!
//! A device cannot tell which call a peer's post is for until they have gathered. So the gate
//! opens on any post that this device has yet to collect. It may open early, but it never waits
//! for anything that the gather would not.

use std::collections::{HashMap, HashSet};
use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use super::Request;
use super::order::Order;
use super::ticket::Ticket;
use super::world::{Device, World};
use crate::core::config::Place;
use crate::ffi::Launch;
use crate::peers::Health;
use crate::{Error, Result, threads};

const WATCH_INTERVAL: Duration = Duration::from_millis(500);

/// What one device's gates remember.
#[derive(Default)]
pub struct GateState {
    /// The devices of each post's mesh, in its order, once a collect has shown them.
    meshes: HashMap<u64, Arc<[usize]>>,
    /// A launch that has failed on every device.
    failed: Option<Launch>,
    pub order: Order,
}

/// The devices that a post waits for, each with its place if that is known.
pub(super) type Members = Vec<(usize, Option<Place>)>;

/// Finds, and connects to, the devices of the post at `site`. The first time that a mesh of only
/// some devices runs, they are not known.
pub(super) fn members(device: &Device<'_>, request: &Request, site: u64) -> Result<Members> {
    let (world, config) = (device.world, &request.config);
    if let Some(mesh) = device.gate.lock().meshes.get(&site) {
        let places = (0..).map(|idx| Some(config.place(idx)));
        return Ok(mesh.iter().copied().zip(places).collect());
    }
    if config.num_devices() != world.num_devices() {
        return Ok(Vec::new());
    }
    world.heap.connect(0..world.heap.num_peers())?;
    Ok((0..world.num_devices()).map(|idx| (idx, None)).collect())
}

/// Notes the mesh of the post at `site`.
pub(super) fn remember(device: &Device<'_>, site: u64, tickets: &[Ticket]) {
    let mesh = || tickets.iter().map(|t| t.device as usize).collect();
    device.gate.lock().meshes.entry(site).or_insert_with(mesh);
}

/// Waits until each of `members` has posted, and is running.
pub(super) fn wait(device: &Device<'_>, request: &Request, members: &Members) -> Result<()> {
    let (world, board) = (device.world, device.world.board());
    let has_posted = |&(peer, _): &(usize, _)| {
        let num_posts = board.posts_of(peer).0;
        device.ledger.lock().has_news(peer, num_posts)
    };
    let processes = members.iter().map(|&(peer, _)| world.process_of(peer));
    let processes = processes.collect::<Result<Vec<_>>>()?;
    let distinct: HashSet<_> = processes.iter().copied().collect();
    let is_running = |&process: &usize| health(world, process) == Health::Alive;
    world.heap.wait(
        || {
            board.check()?;
            Ok(has_failed(device, request.launch)
                || members.iter().all(has_posted) && distinct.iter().all(is_running))
        },
        || {
            let members = members.iter().zip(&processes);
            let late =
                members.filter(|(member, process)| !has_posted(member) || !is_running(process));
            let named = |(&(peer, place), &process)| (process, name(world, peer, place));
            late.map(named).collect()
        },
    )
}

/// Lets the posts of a launch that has failed go on, to be skipped by XLA.
pub(super) fn open_for_launch(device: &Device<'_>, launch: Launch) {
    device.gate.lock().failed = Some(launch);
    device.world.heap.own().doorbell().ring();
}

/// Whether a launch has failed on every device.
pub(super) fn has_failed(device: &Device<'_>, launch: Launch) -> bool {
    let failed = device.gate.lock().failed;
    failed.is_some_and(|failed| failed.includes(launch))
}

/// Keeps looking for the deaths that [`report_deaths`] names.
pub(super) fn start_watchdog(world: &'static World) {
    threads::spawn(move || {
        loop {
            std::thread::sleep(WATCH_INTERVAL);
            report_deaths(world);
        }
    });
}

/// A peer that dies past the gate fails XLA's gather, whose error names no rank. So this does.
pub(super) fn report_deaths(world: &World) {
    static REPORTED: AtomicBool = AtomicBool::new(false);
    let mut devices = world.local_devices();
    if !devices.any(|device| device.ledger.lock().has_open_posts()) {
        return;
    }
    let is_dead = |&peer: &usize| {
        world
            .process_of(peer)
            .is_ok_and(|idx| health(world, idx) == Health::Dead)
    };
    if let Some(peer) = (0..world.num_devices()).find(is_dead)
        && !REPORTED.swap(true, SeqCst)
    {
        let error = Error::Died(name(world, peer, None));
        let _ = writeln!(std::io::stderr(), "moeway: {error}");
    }
}

fn health(world: &World, process: usize) -> Health {
    let window = world.heap.window(process);
    window.map_or(Health::Alive, |window| window.health())
}

/// Names a device by its place, or else by its place in its latest post.
pub(super) fn name(world: &World, device: usize, place: Option<Place>) -> String {
    let process = world
        .heap
        .name(world.process_of(device).unwrap_or_default());
    match place.or_else(|| world.board().posts_of(device).1) {
        Some(place) => format!("{place} ({process})"),
        None => process,
    }
}
