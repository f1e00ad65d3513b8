//! Meetings, loans and the matcher, with threads as the processes.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use fastrand::Rng;
use moeway::cpu::exchange::matcher::{Matcher, Site};
use moeway::ffi::Launch;
use moeway::peers::{Atomic, CallId, Loan, LocalDirectory, Meeting, Record, Team, Window};
use moeway::{Error, settings};

fn teams(num_peers: usize, store_bytes: usize) -> Vec<Arc<Team>> {
    settings::update(|settings| settings.timeout = Duration::from_secs(20));
    let (directory, noun, remedy) = (Arc::new(LocalDirectory::default()), "peer", "out of step");
    let new = |own| {
        Team::new(
            (noun, remedy),
            (own, num_peers),
            (0, store_bytes),
            directory.clone(),
        )
    };
    let teams = Vec::from_iter((0..num_peers).map(|own| new(own).unwrap()));
    teams
        .iter()
        .for_each(|team| team.heap().connect(0..num_peers).unwrap());
    teams
}

fn on_threads<T: Send>(num_threads: usize, body: impl Fn(usize) -> T + Sync) -> Vec<T> {
    thread::scope(|scope| {
        let body = &body;
        let threads = Vec::from_iter((0..num_threads).map(|idx| scope.spawn(move || body(idx))));
        threads.into_iter().map(|it| it.join().unwrap()).collect()
    })
}

fn meeting(team: &Arc<Team>, launch: usize, site: usize) -> Meeting {
    let (launch, site) = (launch as u64, site as u32);
    Meeting::of_all(
        team,
        CallId {
            mesh: 1,
            launch,
            program: 1,
            site,
            ..CallId::default()
        },
    )
}

fn record(words: Vec<usize>) -> Record {
    Record {
        rank: "a rank".into(),
        terms: Ok("the call".into()),
        words,
    }
}

#[test]
fn records_that_outgrow_a_ring_arrive_whole_in_any_order_of_calls() {
    let teams = teams(3, 0);
    let words =
        |peer: usize, site: usize| Vec::from_iter((0..997 * site).map(|idx| idx * 3 + peer));
    on_threads(3, |own| {
        let mut sites = Vec::from_iter(0..6);
        Rng::with_seed(own as u64).shuffle(&mut sites);
        for &site in &sites {
            meeting(&teams[own], 0, site)
                .join(&record(words(own, site)))
                .unwrap();
        }
        for site in sites.into_iter().rev() {
            let records = meeting(&teams[own], 0, site).conclude().unwrap();
            assert!((0..3).all(|peer| records[peer].words == words(peer, site)));
        }
    });
}

#[test]
fn a_call_goes_ahead_everywhere_or_nowhere_however_its_launch_is_cut_short() {
    const NUM_CALLS: usize = 3;
    let teams = teams(3, 0);
    let went_ahead = on_threads(3, |own| {
        let (team, mut rng) = (&teams[own], Rng::with_seed(own as u64));
        let launch = |launch| {
            // Each call runs on a thread of its own, and so does the failure that closes the launch.
            let delays = [(); NUM_CALLS + 1].map(|()| Duration::from_micros(rng.u64(..300)));
            on_threads(NUM_CALLS + 1, |site| {
                let meeting = meeting(team, launch, site);
                thread::sleep(delays[site] * if site == NUM_CALLS { 5 } else { 1 });
                if site == NUM_CALLS {
                    return meeting.close().is_err();
                }
                meeting.join(&record(vec![launch, site])).unwrap();
                let is_own = |record: &Record| record.words == [launch, site];
                meeting
                    .conclude()
                    .inspect(|all| assert!(all.iter().all(is_own)))
                    .is_ok()
            })
        };
        let outcomes = Vec::from_iter((0..300).flat_map(launch));
        assert!(team.is_in_step());
        outcomes
    });
    assert!(went_ahead.iter().all(|outcomes| *outcomes == went_ahead[0]));
    let num_ahead = went_ahead[0].iter().filter(|went| **went).count();
    assert!((1..300 * NUM_CALLS).contains(&num_ahead), "{num_ahead}");
}

#[test]
fn a_loan_keeps_its_room_until_its_reader_has_finished_and_then_gives_it_back() {
    let teams = teams(2, 4096);
    let lend = || {
        let loan = Loan::new(teams[0].clone(), vec![1]);
        (loan.open().unwrap(), loan.take(3000).unwrap())
    };
    let (counter, block) = lend();
    teams[0].heap().own().put(block, b"rows").unwrap();
    thread::scope(|scope| {
        let next = scope.spawn(lend);
        thread::sleep(Duration::from_millis(100));
        assert!(!next.is_finished());
        teams[1]
            .heap()
            .window(0)
            .unwrap()
            .signal(counter, Atomic::Add(1))
            .unwrap();
        let (counter, _) = next.join().unwrap();
        teams[1]
            .heap()
            .window(0)
            .unwrap()
            .signal(counter, Atomic::Add(1))
            .unwrap();
    });
    let loan = Loan::new(teams[0].clone(), Vec::new());
    assert!(matches!(loan.take(4097), Err(Error::Exhausted { .. })));
    assert!(loan.take(4096).is_ok());
}

/// The launch and the iteration that a call gets.
fn next(
    matcher: &mut Matcher,
    team: &Arc<Team>,
    (mesh, number): (i32, i32),
    launch: Launch,
) -> Result<(u64, u32), Error> {
    let site = Site::read(&[1, number, mesh, 0, 0], team.clone())?;
    matcher
        .next(site, launch)
        .map(|(meeting, _)| (meeting.id.launch, meeting.id.iteration))
}

#[test]
fn launches_are_counted_for_each_mesh_and_iterations_for_each_site() {
    let (team, matcher) = (&teams(1, 0)[0], &mut Matcher::new());
    for (mesh, number, run_id, site, expected) in [
        (1, 0, 7, 1, (0, 0)),
        // A launch on another mesh overlaps it.
        (2, 0, 8, 3, (0, 0)),
        (1, 1, 7, 2, (0, 0)),
        (1, 0, 7, 1, (0, 1)),
        (1, 1, 9, 2, (1, 0)),
        // This process has compiled the program again, and XLA repeats the run id.
        (1, 1, 9, 12, (2, 0)),
    ] {
        let launch = Launch::new(run_id, site, 10.max(site + 1));
        assert_eq!(next(matcher, team, (mesh, number), launch), Ok(expected));
    }
}

#[test]
fn two_copies_of_one_numbered_call_are_noticed() {
    let (team, matcher) = (&teams(1, 0)[0], &mut Matcher::new());
    assert!(next(matcher, team, (1, 0), Launch::new(7, 1, 10)).is_ok());
    let error = next(matcher, team, (1, 0), Launch::new(7, 2, 10)).unwrap_err();
    assert!(error.to_string().contains("has copied a call") && !team.is_in_step());
}
