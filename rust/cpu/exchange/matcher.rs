//! Tells which calls of different processes belong together, without any message between them.
//!
//! XLA starts independent calls in a different order in each process, and its own ids differ
//! between processes. But Python numbers the custom calls of a program just before it is compiled,
//! and JAX runs the launches on one set of devices in the order in which they were made. So each
//! process can count its way to the same [`CallId`]. Launches on different sets may overlap, even
//! on one device, which is why each set has a count of its own.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use crate::ffi::Launch;
use crate::peers::{CallId, DEFAULT_BYTES, Directory, Meeting, Team};
use crate::{Error, Result, ensure, settings};

/// This process's number, the number of processes, and where they find each other.
pub type Job = (usize, usize, Arc<dyn Directory>);

static DESCRIBE: OnceLock<Box<dyn Fn() -> Result<Job> + Send + Sync>> = OnceLock::new();

/// Says how to learn about the `jax.distributed` job, which may not have started yet.
pub fn set_describer(describe: impl Fn() -> Result<Job> + Send + Sync + 'static) {
    DESCRIBE.get_or_init(|| Box::new(describe));
}

/// The team of all processes of the job. The first call makes it, and waits for nobody.
pub fn team() -> Result<Arc<Team>> {
    static TEAM: Mutex<Option<Arc<Team>>> = Mutex::new(None);
    let mut team = TEAM.lock();
    if let Some(team) = &*team {
        return Ok(team.clone());
    }
    let describe = DESCRIBE
        .get()
        .ok_or_else(|| Error::Internal("the job is unknown".into()))?;
    let (own, num_processes, directory) = describe()?;
    let remedy = "the processes are out of step until you restart the job";
    let (wording, place) = (("process", remedy), (own, num_processes));
    let size = settings::get().heap_size.unwrap_or(DEFAULT_BYTES);
    let made = Team::new(wording, place, (0, size), directory)?;
    Ok(team.insert(made).clone())
}

/// The `site` attribute of a custom call whose mesh spans processes.
pub struct Site {
    /// Its mesh, program and number.
    id: CallId,
    /// The team of the job.
    pub team: Arc<Team>,
    /// The processes that have a device in the mesh.
    peers: Arc<[usize]>,
    /// The devices of the mesh that are in this process.
    pub num_here: usize,
}

impl Site {
    /// Reads the program's hash, the call's number, the two halves of the mesh's hash, and then the
    /// process of each device.
    pub fn read(words: &[i32], team: Arc<Team>) -> Result<Self> {
        let (hashes, processes) = words.split_first_chunk().unwrap_or((&[0; 4], &[]));
        let [program, site, low, high] = hashes.map(|word| word as u32);
        let mut peers = Vec::from_iter(processes.iter().map(|&process| process as usize));
        let num_here = peers
            .iter()
            .filter(|&&peer| peer == team.heap().own_idx())
            .count();
        ensure!(
            num_here > 0 && peers.iter().all(|&peer| peer < team.heap().num_peers()),
            "the program was compiled for the devices of other processes; compile it again"
        );
        peers.sort_unstable();
        peers.dedup();
        let mesh = u64::from(high) << 32 | u64::from(low);
        let id = CallId {
            mesh,
            program,
            site,
            ..CallId::default()
        };
        Ok(Self {
            id,
            team,
            peers: peers.into(),
            num_here,
        })
    }
}

/// The first error of a launch, once it is safe to raise.
pub type Failure = Arc<OnceLock<Error>>;

/// The latest launch on one set of devices.
struct Current {
    launch: Launch,
    program: u32,
    /// How many launches on these devices came before it.
    number: u64,
    /// By the number that Python gave a site: the number that XLA's instantiate stage gave it, and
    /// how often this launch has passed through it. A second number from XLA means that it has
    /// copied the call.
    passes: HashMap<u32, (u64, u32)>,
    failure: Failure,
}

/// One process's counts of launches and calls, by the hash of their mesh.
#[derive(Default)]
pub struct Matcher(BTreeMap<u64, Current>);

impl Matcher {
    /// A matcher that has seen no launch.
    pub const fn new() -> Self {
        Self(BTreeMap::new())
    }

    /// Counts a call that all devices of this process have come to. It gives the meeting in which
    /// the processes make that call, and the place for the first error of its launch.
    pub fn next(&mut self, site: Site, launch: Launch) -> Result<(Meeting, Failure)> {
        let Site {
            mut id,
            team,
            peers,
            ..
        } = site;
        let start = |number| Current {
            launch,
            program: id.program,
            number,
            passes: HashMap::new(),
            failure: Arc::default(),
        };
        let current = self.0.entry(id.mesh).or_insert_with(|| start(0));
        if !current.launch.includes(launch) || current.program != id.program {
            *current = start(current.number + 1);
        }
        let (copy, num_passes) = current.passes.entry(id.site).or_insert((launch.site(), 0));
        if *copy != launch.site() {
            let problem = "the compiler has copied a call of a verb, so its peers cannot tell which \
                           copy they meet; report it, and pass backend=\"xla\" meanwhile";
            return team.or_give_up(Err(Error::Xla(problem.into())));
        }
        (id.launch, id.iteration) = (current.number, *num_passes);
        *num_passes = num_passes.wrapping_add(1);
        Ok((Meeting { team, peers, id }, current.failure.clone()))
    }
}
