//! Windows over UCX, between peers of this process on the loopback interface.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use moeway::Error;
use moeway::peers::ucx::{Interface, Network};
use moeway::peers::{Atomic, Card, Deadline, Health, Segment, Window};

const SIZE: usize = 80 << 20;

struct Peer {
    idx: usize,
    own: Arc<Segment>,
    network: Arc<Network>,
}

impl Peer {
    fn new(idx: usize) -> Self {
        let loopback = Interface {
            name: "lo".into(),
            address: Some(Ipv4Addr::LOCALHOST.into()),
        };
        let own = Arc::new(Segment::create(SIZE).unwrap());
        let network = Network::start(idx, 2, own.clone(), loopback).unwrap();
        Self { idx, own, network }
    }

    fn open_as(&self, other: &Self, card: Card) -> moeway::Result<Arc<dyn Window>> {
        let (name, address) = (format!("PE {}", other.idx), other.network.address());
        // SAFETY: the address is the one that `Network::address` gave for a live network.
        unsafe { self.network.open(other.idx, name, card, address.to_vec()) }
    }

    fn open(&self, other: &Self) -> Arc<dyn Window> {
        self.open_as(other, other.own.card()).unwrap()
    }
}

fn random_bytes(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(len as u64).fill(&mut bytes);
    bytes
}

fn read(window: &dyn Window, offset: usize, len: usize) -> Vec<u8> {
    let mut bytes = vec![0xee; len];
    window.get(offset, &mut bytes).unwrap();
    bytes
}

fn eventually(what: &str, holds: impl Fn() -> bool) {
    let deadline = Deadline::after(Duration::from_secs(60));
    while !holds() {
        deadline.check(|| what.into()).unwrap();
        thread::sleep(deadline.pause());
    }
}

#[test]
fn bytes_arrive_whole_at_every_size_where_the_protocol_changes() {
    let (a, b) = (Peer::new(0), Peer::new(1));
    let window = a.open(&b);
    let edges = [1, 16 << 10, 256 << 10, 3 << 20].map(|len| [len - 1, len, len + 1]);
    for len in edges.into_iter().flatten().chain([(64 << 20) + 5]) {
        let bytes = random_bytes(len);
        window.put(3, &bytes).unwrap();
        window.quiet().unwrap();
        let with_margins = [&[0; 3][..], &bytes, &[0]].concat();
        assert!(read(&*b.own, 0, len + 4) == with_margins, "put of {len}");
        assert!(read(&*window, 3, len) == bytes, "get of {len}");
    }
}

#[test]
fn atomics_do_what_they_do_on_one_host() {
    let (a, b) = (Peer::new(0), Peer::new(1));
    let window = a.open(&b);
    let swap = |expected, value| Atomic::CompareSwap { expected, value };
    for operation in [
        Atomic::Set(u64::MAX),
        Atomic::Add(14),
        Atomic::And(0b111),
        Atomic::Or(0b1001),
        Atomic::Xor(0b110),
        Atomic::Max(3),
        Atomic::Max(40),
        swap(41, 1),
        swap(40, 2),
        Atomic::Fetch,
    ] {
        assert_eq!(window.atomic(8, operation), a.own.atomic(8, operation));
    }
    assert_eq!(b.own.atomic(8, Atomic::Fetch), Ok(2));
}

#[test]
fn a_signal_never_overtakes_the_puts_of_its_thread() {
    let (a, b) = (Peer::new(0), Peer::new(1));
    let pairs = [(a.open(&b), &b), (b.open(&a), &a)];
    let stream = |window: &dyn Window, target: &Segment, base: usize| {
        for round in 1..=40 {
            let bytes = vec![round as u8; [100, 100_000, 1_000_000][round % 3]];
            window.put(base + 8, &bytes).unwrap();
            window.signal(base, Atomic::Add(1)).unwrap();
            eventually("the signal", || {
                target.atomic(base, Atomic::Fetch) == Ok(round as u64)
            });
            assert!(read(target, base + 8, bytes.len()) == bytes);
        }
    };
    thread::scope(|scope| {
        for (window, target) in &pairs {
            for base in [0, 2 << 20] {
                scope.spawn(move || stream(&**window, &target.own, base));
            }
        }
    });
}

#[test]
fn a_bad_range_is_refused_and_the_window_still_works() {
    let (a, b) = (Peer::new(0), Peer::new(1));
    let window = a.open(&b);
    assert_eq!(window.put(SIZE - 1, &[1, 2]), b.own.put(SIZE - 1, &[1, 2]));
    assert!(window.put(usize::MAX, &[1]).is_err());
    assert!(window.get(SIZE, &mut [0]).is_err());
    assert!(window.atomic(4, Atomic::Fetch).is_err());
    assert!(window.signal(SIZE, Atomic::Set(1)).is_err());
    window.put(SIZE - 1, &[7]).unwrap();
    assert_eq!(read(&*window, SIZE - 2, 2), [0, 7]);
}

#[test]
fn the_target_checks_ranges_for_itself() {
    for len in [16, 1 << 20] {
        let (a, b) = (Peer::new(0), Peer::new(1));
        let mut card = b.own.card();
        card.size *= 2;
        let window = a.open_as(&b, card).unwrap();
        window.atomic(0, Atomic::Fetch).unwrap();
        let outcome = window.put(SIZE - 8, &vec![1; len]);
        let outcome = outcome.and_then(|()| window.quiet());
        assert_eq!(outcome, Err(Error::Died("PE 1".into())));
        assert_eq!(read(&*b.own, SIZE - 8, 8), [0; 8]);
    }
}

#[test]
fn another_job_is_not_answered() {
    moeway::settings::update(|settings| settings.timeout = Duration::from_secs(1));
    let (a, b) = (Peer::new(0), Peer::new(1));
    let mut card = b.own.card();
    card.nonce += 1;
    let message = a.open_as(&b, card).err().unwrap().to_string();
    assert!(message.starts_with("PE 1 cannot be reached through lo at 127.0.0.1"));
}

#[test]
fn what_was_sent_before_a_goodbye_arrives() {
    let (a, b) = (Peer::new(0), Peer::new(1));
    let (to_b, to_a) = (a.open(&b), b.open(&a));
    eventually("a heartbeat", || to_a.health() == Health::Alive);
    let bytes = random_bytes(8 << 20);
    for (idx, piece) in bytes.chunks(4096).enumerate() {
        to_b.put(idx * 4096, piece).unwrap();
    }
    drop(a);
    eventually("the goodbye", || to_a.health() == Health::Left);
    assert!(read(&*b.own, 0, bytes.len()) == bytes);
    assert_eq!(to_a.get(0, &mut [0]), Err(Error::Left("PE 0".into())));
    assert_eq!(to_a.put(0, &bytes).and_then(|()| to_a.quiet()), Ok(()));
}

#[test]
fn a_forked_child_is_refused() {
    let (a, b) = (Peer::new(0), Peer::new(1));
    let (window, large, mut status) = (a.open(&b), vec![1; 1 << 20], -1);
    // SAFETY: the child takes no lock but the allocator's, and leaves without running any handler.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::alarm(30);
            let outcomes = [window.put(0, &[1]), window.put(0, &large), window.quiet()];
            let is_refusal = |outcome| matches!(outcome, Err(Error::Network(_)));
            libc::_exit((!outcomes.into_iter().all(is_refusal)).into());
        }
        libc::waitpid(child, &mut status, 0);
    }
    assert_eq!((status, read(&*window, 0, 1)), (0, vec![0]));
}

#[test]
fn the_environment_is_left_as_it_was() {
    let before: Vec<_> = std::env::vars_os().collect();
    let _peer = Peer::new(0);
    assert_eq!(std::env::vars_os().collect::<Vec<_>>(), before);
}
