//! The verbs on the CPU when the mesh spans processes.
//!
//! Processes share no identity of a call, so XLA's own `all_gather` does the matching. Each verb
//! is three operations:
//!
//! 1. [`post`] copies the rows that other ranks need into a parcel in this process's heap, and
//!    returns a [`ticket`] that says where the parcel is, or what went wrong.
//! 2. The program gathers the tickets over the whole mesh.
//! 3. [`collect`] reads the parcels of its group in place, and releases them. What is on
//!    other [`hosts`] crosses the network in this step.
//!
//! XLA's gather has no deadline and names no rank, so a post first waits at a [`gate`] until its
//! peers have posted too.

mod board;
mod collect;
mod gate;
pub mod hosts;
pub mod ledger;
pub mod order;
mod parcel;
mod post;
pub mod ticket;
pub mod world;

use crate::core::config::{Config, Place};
use crate::core::error::catch_panic;
use crate::core::verb::Verb;
use crate::ffi::{Call, Deferred, Launch, Memory, Target};
use crate::handlers::identify;
use crate::{Result, target, threads};

/// The two targets of each verb.
pub fn targets() -> Vec<Target> {
    macro_rules! step {
        ($name:literal, $verb:expr, $step:path) => {
            target!($name, Memory::Host, $verb.name(), |call| start(
                $verb, call, $step
            ))
        };
    }
    vec![
        step!("moeway_post_route", Verb::Route, post::serve),
        step!("moeway_post_dispatch", Verb::Dispatch, post::serve),
        step!("moeway_post_combine", Verb::Combine, post::serve),
        step!("moeway_post_dot", Verb::Dot, post::serve),
        step!("moeway_collect_route", Verb::Route, collect::serve),
        step!("moeway_collect_dispatch", Verb::Dispatch, collect::serve),
        step!("moeway_collect_combine", Verb::Combine, collect::serve),
        step!("moeway_collect_dot", Verb::Dot, collect::serve),
    ]
}

/// What a post or a collect holds besides its buffers.
#[derive(Clone, Copy)]
struct Request {
    verb: Verb,
    config: Config,
    /// The device's position in the mesh.
    mesh_idx: usize,
    /// JAX's id of the device.
    device_id: i32,
    launch: Launch,
}

impl Request {
    fn place(&self) -> Place {
        self.config.place(self.mesh_idx)
    }

    /// The positions in the mesh of those who read this device's parcel, and whose it reads.
    fn readers(&self) -> std::ops::Range<usize> {
        let first = self.mesh_idx - self.place().rank;
        match self.verb {
            // An overflow in one group is an error in all.
            Verb::Route => 0..self.config.num_devices(),
            _ => first..first + self.config.num_ranks,
        }
    }
}

/// How a step ended.
enum Outcome {
    Done,
    /// Every device of the mesh has this error, and stays in step.
    Shared(crate::Error),
}

type Step = fn(&world::Device<'_>, &Request, u64, &mut Deferred) -> Result<Outcome>;

/// Takes a step off XLA's thread, where it may not wait.
fn start(verb: Verb, mut call: Call<'_>, step: Step) -> Result<()> {
    let (config, mesh_idx) = identify(&mut call)?;
    let request = Request {
        verb,
        config,
        mesh_idx,
        device_id: call.device_ordinal()?,
        launch: call.launch()?,
    };
    let site = call.site()?;
    let mut call = call.defer()?;
    threads::spawn(move || {
        let named = |error: crate::Error| error.on(request.place());
        let device = match world::join().and_then(|world| world.device(request.device_id)) {
            Ok(device) => device,
            Err(error) => return call.complete_here(Err(named(error))),
        };
        match catch_panic(|| step(&device, &request, site, &mut call)).map_err(named) {
            Ok(Outcome::Done) => call.complete_here(Ok(())),
            Ok(Outcome::Shared(error)) => {
                crate::cpu::settle::wait_until_idle(&device.world.pids());
                device.world.quiet();
                call.complete_here(Err(error));
                // The peers may never make the launch's other calls.
                gate::open_for_launch(&device, request.launch);
            }
            // It was waiting for a peer that may have skipped the rest of the launch.
            Err(error) if gate::has_failed(&device, request.launch) => {
                device.world.quiet();
                call.complete_here(Err(error));
            }
            Err(error) => {
                device.world.board().give_up(&error);
                call.complete_here(Err(error));
            }
        }
    });
    Ok(())
}
