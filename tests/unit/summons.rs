//! The hosts of a mesh hold every roll call at the same turn.

use std::sync::Barrier;
use std::thread::scope;

use fastrand::Rng;
use moeway::gpu::summons::{BOARD_BYTES, Summons};
use moeway::peers::Segment;

fn hosts<const N: usize>(board: &Segment) -> [Summons; N] {
    [(); N].map(|()| Summons::new(Segment::open(board.card()).unwrap().unwrap()))
}

#[test]
fn a_host_that_is_behind_calls_it_for_the_first_turn_that_nobody_has_passed() {
    let board = Segment::create(BOARD_BYTES).unwrap();
    let [ahead, behind] = hosts(&board);
    let turns = |host: &Summons, members: &[u8], wants| {
        [(); 3].map(|()| host.take_turn(members, wants).unwrap())
    };
    assert!(!ahead.take_turn(&[0, 1], false).unwrap());
    assert!(!ahead.take_turn(&[0, 1], false).unwrap());
    assert_eq!(turns(&behind, &[1, 0], true), [false, false, true]);
    assert_eq!(turns(&ahead, &[0, 2], false), [false; 3], "another mesh");
    assert!(ahead.take_turn(&[0, 1], false).unwrap());
    assert_eq!(turns(&ahead, &[0, 1], false), [false; 3]);
}

#[test]
fn racing_hosts_agree() {
    let (board, roll_call) = (Segment::create(BOARD_BYTES).unwrap(), &Barrier::new(3));
    let held = scope(|threads| {
        let mut seed = 0;
        let threads = hosts::<3>(&board).map(|host| {
            seed += 1;
            threads.spawn(move || {
                let mut rng = Rng::with_seed(seed);
                let is_held = |_: &u32| {
                    let is_held = host.take_turn(&[0, 1, 2], rng.u8(0..40) == 0).unwrap();
                    is_held && (roll_call.wait(), true).1
                };
                Vec::from_iter((0..20_000).filter(is_held))
            })
        });
        threads.map(|thread| thread.join().unwrap())
    });
    assert!((100..10_000).contains(&held[0].len()) && held[0] == held[1] && held[1] == held[2]);
}
