//! The host threads that drive the GPUs of a mesh hold every roll call at the same turn.

use std::sync::Barrier;
use std::thread::scope;

use fastrand::Rng;
use moeway::gpu::summons::{BOARD_BYTES, Summons};
use moeway::peers::Segment;

/// The views of one board that `N` threads have.
fn views<const N: usize>(board: &Segment) -> [Summons; N] {
    [(); N].map(|()| Summons::new(Segment::open(board.card()).unwrap().unwrap()))
}

#[test]
fn a_thread_that_is_behind_gets_its_roll_call_at_the_first_turn_that_nobody_has_passed() {
    let board = Segment::create(BOARD_BYTES).unwrap();
    let [ahead, behind] = views(&board);
    let turns = |view: &Summons, members: &[u8], wants| {
        [(); 3].map(|()| view.take_turn(members, wants).unwrap())
    };
    assert!(!ahead.take_turn(&[0, 1], false).unwrap());
    assert!(!ahead.take_turn(&[0, 1], false).unwrap());
    assert_eq!(turns(&behind, &[1, 0], true), [false, false, true]);
    assert_eq!(turns(&ahead, &[0, 2], false), [false; 3], "another mesh");
    assert!(ahead.take_turn(&[0, 1], false).unwrap());
    assert_eq!(turns(&ahead, &[0, 1], false), [false; 3]);
}

#[test]
fn racing_threads_hold_their_roll_calls_at_the_same_turns() {
    let (board, roll_call) = (Segment::create(BOARD_BYTES).unwrap(), &Barrier::new(3));
    let held = scope(|threads| {
        let mut seed = 0;
        let threads = views::<3>(&board).map(|view| {
            seed += 1;
            threads.spawn(move || {
                let mut rng = Rng::with_seed(seed);
                let is_held = |_: &u32| {
                    let is_held = view.take_turn(&[0, 1, 2], rng.u8(0..40) == 0).unwrap();
                    is_held && (roll_call.wait(), true).1
                };
                Vec::from_iter((0..20_000).filter(is_held))
            })
        });
        threads.map(|thread| thread.join().unwrap())
    });
    assert!((100..10_000).contains(&held[0].len()) && held[0] == held[1] && held[1] == held[2]);
}
