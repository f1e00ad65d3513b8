//! The allocator, segments, and waits of the symmetric heap.

use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;
use std::{fs, thread};

use moeway::peers::{
    Allocator, Atomic, BASE_ALIGNMENT, Health, Heap, LocalDirectory, Process, Segment, Window,
};
use moeway::{Error, settings};

fn heaps(num_peers: usize, size: usize) -> Vec<Heap> {
    let directory = Arc::new(LocalDirectory::default());
    let new = |idx| Heap::new("rank", idx, num_peers, size, directory.clone()).unwrap();
    let heaps: Vec<_> = (0..num_peers).map(new).collect();
    for heap in &heaps {
        heap.connect(0..num_peers).unwrap();
    }
    heaps
}

/// The files of the segments that this process has open.
fn segment_files() -> Vec<fs::Metadata> {
    let paths = fs::read_dir("/proc/self/fd")
        .unwrap()
        .flatten()
        .map(|entry| entry.path());
    let is_segment = |target: std::path::PathBuf| target.to_string_lossy().contains("memfd:moeway");
    let paths = paths.filter(|path| fs::read_link(path).is_ok_and(is_segment));
    paths.map(|path| fs::metadata(path).unwrap()).collect()
}

#[test]
fn blocks_are_aligned_never_overlap_and_all_come_back() {
    const SIZE: usize = 1 << 20;
    for seed in 0..50 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (mut allocator, mut twin) = (Allocator::new(SIZE), Allocator::new(SIZE));
        let mut live: Vec<(usize, usize)> = Vec::new();
        for _ in 0..400 {
            if !live.is_empty() && rng.bool() {
                let (offset, len) = live.swap_remove(rng.usize(..live.len()));
                assert_eq!(
                    (allocator.free(offset), twin.free(offset)),
                    (Ok(len), Ok(len))
                );
                continue;
            }
            let (len, alignment) = (rng.usize(..SIZE / 8), 1 << rng.u32(..14));
            let got = allocator.allocate(len, alignment);
            assert_eq!(got, twin.allocate(len, alignment));
            let Ok(offset) = got else { continue };
            assert!(offset % alignment == 0 && offset + len <= SIZE);
            assert!(
                live.iter()
                    .all(|&(at, n)| at + n <= offset || offset + len <= at)
            );
            live.push((offset, len));
        }
        for (offset, _) in live {
            allocator.free(offset).unwrap();
        }
        assert_eq!(allocator.allocate(SIZE, 1), Ok(0));
    }
}

#[test]
fn exhaustion_gives_a_size_that_is_enough() {
    let fill = |size| {
        let mut allocator = Allocator::new(size);
        allocator.allocate(1000, 1)?;
        allocator.allocate(5000, 4096)
    };
    let Err(error @ Error::Exhausted { needed, .. }) = fill(8192) else {
        panic!("the heap should be too small");
    };
    assert!(error.to_string().contains("MOEWAY_HEAP_SIZE"));
    assert_eq!(fill(needed), Ok(4096));
    assert!(fill(needed - 1).is_err());
    assert!(Allocator::new(8192).allocate(usize::MAX, 1).is_err());
}

#[test]
fn a_wrong_free_is_refused() {
    let mut allocator = Allocator::new(4096);
    let offset = allocator.allocate(256, 1).unwrap();
    assert!(allocator.free(offset + 128).is_err());
    assert_eq!(allocator.free(offset), Ok(256));
    assert!(allocator.free(offset).is_err());
}

#[test]
fn eight_heaps_of_16g_are_private_and_take_only_what_is_touched() {
    let size = 16 << 30;
    let heaps = heaps(8, size);
    for (idx, heap) in heaps.iter().enumerate() {
        heap.window((idx + 1) % 8)
            .unwrap()
            .put(size - 1, &[idx as u8])
            .unwrap();
    }
    for (idx, heap) in heaps.iter().enumerate() {
        let mut last = [0xff; 2];
        heap.own().get(size - 2, &mut last).unwrap();
        assert_eq!(last, [0, (idx as u8 + 7) % 8]);
        assert_eq!(heap.own().address(0, 0).unwrap().addr() % BASE_ALIGNMENT, 0);
    }
    let files = segment_files();
    assert_eq!(files.len(), 8 * 8);
    for file in files {
        assert_eq!(file.permissions().mode() & 0o777, 0o600);
        assert!(file.blocks() * 512 <= 4 << 20);
    }
    drop(heaps);
    assert!(segment_files().is_empty());
}

#[test]
fn a_segment_refuses_a_range_outside_it_and_a_misaligned_word() {
    let segment = Segment::create(4096).unwrap();
    assert!(segment.put(4096, &[]).is_ok());
    assert!(segment.put(4095, &[1, 2]).is_err());
    assert!(segment.get(usize::MAX, &mut [0; 2]).is_err());
    assert!(segment.atomic(4096, Atomic::Fetch).is_err());
    assert!(segment.atomic(4, Atomic::Add(1)).is_err());
}

#[test]
fn a_stale_card_never_opens_another_segment() {
    let card = Segment::create(4096).unwrap().card();
    // This one takes the descriptor that the first had.
    let other = Segment::create(4096).unwrap();
    assert!(Segment::open(card).unwrap().is_none());
    assert!(Segment::open(other.card()).unwrap().is_some());
}

#[test]
fn a_process_is_seen_to_run_stop_and_die() {
    let mut child = Command::new("sleep").arg("100").spawn().unwrap();
    let process = Process::watch(child.id()).unwrap();
    assert_eq!(process.health(), Health::Alive);
    for (signal, health) in [
        (libc::SIGSTOP, Health::Stalled),
        (libc::SIGKILL, Health::Dead),
    ] {
        // SAFETY: the call takes no pointer, and the child has not been reaped.
        unsafe { libc::kill(child.id() as i32, signal) };
        let is_seen = |_| {
            thread::sleep(Duration::from_millis(1));
            process.health() == health
        };
        assert!((0..10_000).any(is_seen));
    }
    child.wait().unwrap();
    assert_eq!(process.health(), Health::Dead);
}

fn two_heaps() -> [Heap; 2] {
    heaps(2, 4096).try_into().ok().unwrap()
}

/// Waits for rank 1 to write 7 to the first word of `heap`.
fn wait_for_seven(heap: &Heap) -> Result<(), Error> {
    let ready = || Ok(heap.own().atomic(0, Atomic::Fetch)? == 7);
    heap.wait(ready, || vec![(1, heap.name(1))])
}

#[test]
fn a_wait_ends_on_a_signal() {
    let [ours, theirs] = two_heaps();
    thread::scope(|scope| {
        scope.spawn(|| {
            thread::sleep(Duration::from_millis(50));
            theirs.window(0).unwrap().signal(0, Atomic::Set(7)).unwrap();
        });
        assert_eq!(wait_for_seven(&ours), Ok(()));
    });
}

#[test]
fn a_wait_that_times_out_names_its_peer() {
    let [ours, _theirs] = two_heaps();
    let (awaited, timeout) = ("rank 1".into(), Duration::from_millis(100));
    settings::update(|settings| settings.timeout = timeout);
    assert_eq!(
        wait_for_seven(&ours),
        Err(Error::Timeout { awaited, timeout })
    );
}

#[test]
fn a_wait_ends_when_its_peer_has_left() {
    let [ours, theirs] = two_heaps();
    drop(theirs);
    assert_eq!(wait_for_seven(&ours), Err(Error::Left("rank 1".into())));
}

#[test]
fn pages_that_a_peer_discards_read_as_zeros() {
    let owned = Segment::create(8192).unwrap();
    let opened = Segment::open(owned.card()).unwrap().unwrap();
    opened.reserve(0, 8192).unwrap();
    owned.put(4095, &[1, 2]).unwrap();
    opened.discard(4096, 4096).unwrap();
    let mut bytes = [9; 2];
    owned.get(4095, &mut bytes).unwrap();
    assert_eq!(bytes, [1, 0]);
}

#[test]
fn puts_that_race_on_one_offset_leave_only_bytes_that_one_of_them_wrote() {
    const LEN: usize = 70_001;
    let segment = Segment::create(1 << 20).unwrap();
    thread::scope(|scope| {
        for byte in [0x55, 0xaa] {
            let segment = &segment;
            scope.spawn(move || {
                let mut seen = vec![0; LEN];
                for _ in 0..200 {
                    segment.put(3, &[byte; LEN]).unwrap();
                    segment.get(3, &mut seen).unwrap();
                    assert!(seen.iter().all(|seen| [0x55, 0xaa].contains(seen)));
                }
            });
        }
    });
}
