//! How the calls of one process's devices are matched.

use moeway::Error;
use moeway::cpu::lobby::{Arrival, Lobby};
use moeway::ffi::Launch;
use proptest::prelude::*;

use crate::common::seeded;

const NUM_DEVICES: usize = 3;

/// The launch of a call at `site`. Sites below 10 belong to one program, and any other to a program
/// that was compiled later.
fn key(site: u64, run_id: i64) -> Launch {
    Launch::new(run_id, site, 10.max(site + 1))
}

/// Every device's call at three sites of two launches, in any order.
fn arrivals() -> impl Strategy<Value = Vec<(Launch, usize)>> {
    let keys = (0..6).map(|idx| key(idx % 3, idx as i64 / 3));
    let calls = keys.flat_map(|key| (0..NUM_DEVICES).map(move |device| (key, device)));
    Just(calls.collect::<Vec<_>>()).prop_shuffle()
}

proptest! {
    #![proptest_config(seeded(500))]

    #[test]
    fn calls_meet_by_key_in_any_order_of_arrival(arrivals in arrivals()) {
        let (mut lobby, mut num_complete) = (Lobby::new(), 0);
        for (key, device) in arrivals {
            if let Arrival::Complete(guests) = lobby.join(key, device, (NUM_DEVICES, NUM_DEVICES), (key, device)) {
                prop_assert_eq!(guests, [(key, 0), (key, 1), (key, 2)]);
                num_complete += 1;
            }
        }
        prop_assert_eq!(num_complete, 6);
        prop_assert!(lobby.oldest().is_none());
    }
}

#[test]
fn a_repeated_key_fills_the_oldest_party_first() {
    let mut lobby = Lobby::new();
    for guest in ["first", "second"] {
        assert!(matches!(
            lobby.join(key(1, 1), 0, (2, 2), guest),
            Arrival::Waiting
        ));
    }
    for guest in ["first", "second"] {
        let arrival = lobby.join(key(1, 1), 1, (2, 2), "peer");
        assert!(matches!(arrival, Arrival::Complete(guests) if guests == [guest, "peer"]));
    }
}

#[test]
fn a_failure_ends_its_own_launch_and_no_other() {
    let (mut lobby, error) = (Lobby::new(), Error::Invalid("the cause".into()));
    for (key, guest) in [(key(1, 7), 'a'), (key(2, 7), 'b'), (key(1, 8), 'c')] {
        lobby.join(key, 0, (2, 2), guest);
    }
    assert_eq!(lobby.fail(key(1, 7), &error), ['a', 'b']);
    assert_eq!(lobby.oldest().map(|party| party.launch), Some(key(1, 8)));

    let latecomer = lobby.join(key(3, 7), 1, (2, 2), 'd');
    assert!(matches!(latecomer, Arrival::Refused('d', cause) if cause == error));
    assert!(matches!(
        lobby.join(key(1, 8), 1, (2, 2), 'e'),
        Arrival::Complete(_)
    ));
    let recompiled = lobby.join(key(10, 7), 0, (2, 2), 'f');
    assert!(matches!(recompiled, Arrival::Waiting));
}
