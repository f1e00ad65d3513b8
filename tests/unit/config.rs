//! The packed config.

use moeway::Error;
use moeway::core::codec::Wire;
use moeway::core::config::{Config, Layout, MAX_ROWS, Overflow, PACKED_LEN, Place, Planning};
use moeway::core::error::list;
use proptest::prelude::*;
use proptest::sample::select;

use crate::common::seeded;

/// Exported programs hold words like these, so their meaning never changes.
const VERSION_1: [i32; 10] = [1, 4, 2, 16, 96, 8, 0, 1, 1, 2];
const VERSION_2: [i32; 16] = [2, 4, 2, 18, 96, 8, 0, 2, 0, 1, 5, 0, 3, 1, 0, 1];
const VERSION_3: [i32; 18] = [3, 4, 2, 16, 96, 8, 0, 1, 1, 0, 0, 0, 1, 0, 0, 0, 1, 0];

prop_compose! {
    fn any_config()(
        (num_ranks, num_groups, num_local) in (1..=64_usize, 1..=64_usize, 1..=1024_usize),
        (alignment, room) in (1..=512_usize, 0..=MAX_ROWS),
        layout in select(&[Layout::Expert, Layout::Rank]),
        on_overflow in select(&[Overflow::Error, Overflow::Drop, Overflow::Trim]),
        (num_spares, num_placed) in prop_oneof![(0..9_usize, Just(0)), (Just(0), 0..9_usize)],
        (num_rounds, [prioritised, flags_faults, reports]) in (1..9_usize, any::<[bool; 3]>()),
        [weighted, rounds_twice, with_products] in any::<[bool; 3]>(),
        wire in select(&Wire::BY_CODE),
    ) -> Config {
        let (alignment, num_spares, num_placed) = match layout {
            Layout::Expert => (alignment, num_spares, num_placed),
            Layout::Rank => (1, 0, 0),
        };
        let planning = Planning { num_spares, num_placed, num_rounds, prioritised, flags_faults, reports };
        let (num_experts, capacity) = (num_ranks * num_local, room - room % (alignment * num_rounds));
        Config {
            num_ranks, num_groups, num_experts, capacity, alignment, layout, on_overflow, weighted, wire,
            planning, rounds_twice, with_products: with_products && weighted
        }
    }
}

proptest! {
    #![proptest_config(seeded(2000))]

    #[test]
    fn a_config_survives_a_round_trip(config in any_config()) {
        prop_assert_eq!(Config::unpack(&config.pack()?)?, config);
    }

    #[test]
    fn damaged_words_are_refused_or_read_as_they_stand(
        config in any_config(),
        idx in 0..PACKED_LEN,
        value in prop_oneof![-2..4, any::<i32>()],
    ) {
        let mut packed = config.pack()?;
        packed[idx] = value;
        match Config::unpack(&packed) {
            Ok(read) => prop_assert_eq!(read.pack()?, packed),
            Err(Error::Config { .. }) => {}
            Err(other) => panic!("{other}"),
        }
    }
}

#[test]
fn version_1_keeps_its_layout() {
    let config = Config {
        num_ranks: 4,
        num_groups: 2,
        num_experts: 16,
        capacity: 96,
        alignment: 8,
        layout: Layout::Expert,
        on_overflow: Overflow::Drop,
        weighted: true,
        wire: Some(Wire::Fp4),
        planning: Planning::PLAIN,
        rounds_twice: false,
        with_products: false,
    };
    assert_eq!(Config::unpack(&VERSION_1), Ok(config));
}

#[test]
fn version_2_keeps_its_layout() {
    let config = Config {
        num_experts: 18,
        on_overflow: Overflow::Trim,
        weighted: false,
        wire: Some(Wire::Fp8),
        planning: Planning {
            num_spares: 5,
            num_placed: 0,
            num_rounds: 3,
            prioritised: true,
            flags_faults: false,
            reports: true,
        },
        ..Config::unpack(&VERSION_1).unwrap()
    };
    assert_eq!(Config::unpack(&VERSION_2), Ok(config));
}

#[test]
fn version_3_keeps_its_layout() {
    let config = Config {
        wire: None,
        rounds_twice: true,
        ..Config::unpack(&VERSION_1).unwrap()
    };
    assert_eq!(Config::unpack(&VERSION_3), Ok(config));
}

#[test]
fn a_refusal_of_version_2_names_the_field() {
    for (idx, value, message) in [
        (1, 257, "num_spares is 5, outside 0 to 0"),
        (7, 3, "on_overflow is 3, outside 0 to 2"),
        (10, 0, "num_experts is 18, not a multiple of 4"),
        (11, 2, "num_spares is 5, outside 0 to 0"),
        (12, 0, "num_rounds is 0, outside 1 to 2147483647"),
        (12, 5, "capacity is 96, not a multiple of 40"),
        (14, 2, "flags_faults is 2, outside 0 to 1"),
    ] {
        let mut packed = VERSION_2;
        packed[idx] = value;
        let error = Config::unpack(&packed).unwrap_err();
        assert_eq!(error.to_string(), format!("bad config: {message}"));
    }
}

#[test]
fn a_refusal_of_version_1_names_the_field() {
    for (idx, value, message) in [
        (0, 4, "version is 4, but this release reads 1 to 3"),
        (1, 0, "num_ranks is 0, outside 1 to 4096"),
        (1, 4097, "num_ranks is 4097, outside 1 to 4096"),
        (2, 1025, "num_groups is 1025, outside 1 to 1024"),
        (3, 18, "num_experts is 18, not a multiple of 4"),
        (3, 65540, "num_experts is 65540, outside 1 to 65536"),
        (4, -8, "capacity is -8, which is negative"),
        (4, 100, "capacity is 100, not a multiple of 8"),
        (5, 0, "alignment is 0, outside 1 to 2147483647"),
        (6, 1, "alignment is 8, outside 1 to 1"),
        (6, 2, "layout is 2, outside 0 to 1"),
        (7, 2, "on_overflow is 2, outside 0 to 1"),
        (8, -1, "weighted is -1, which is negative"),
        (9, 3, "wire is 3, outside 0 to 2"),
    ] {
        let mut packed = VERSION_1;
        packed[idx] = value;
        let error = Config::unpack(&packed).unwrap_err();
        assert_eq!(error.to_string(), format!("bad config: {message}"));
    }
}

#[test]
fn a_wrong_length_is_refused() {
    for (good, len) in [
        (&VERSION_1[..], 1),
        (&VERSION_1, 9),
        (&VERSION_1, 11),
        (&VERSION_1, 16),
        (&VERSION_2, 10),
        (&VERSION_2, 17),
        (&VERSION_3, 0),
        (&VERSION_3, 16),
    ] {
        let mut packed = good.to_vec();
        packed.resize(len, 0);
        let error = Config::unpack(&packed).unwrap_err();
        assert_eq!(
            error.to_string(),
            format!("bad config: length is {len}, not {}", good.len())
        );
    }
}

#[test]
fn a_count_past_int32_is_refused_and_not_wrapped() {
    let config = crate::common::config(1, 1, (1 << 32) + 5);
    assert!(matches!(
        config.pack(),
        Err(Error::Config {
            field: "capacity",
            ..
        })
    ));
}

#[test]
fn a_device_is_named_by_the_rank_and_group_that_it_passed() {
    let config = Config::unpack(&VERSION_1).unwrap();
    assert_eq!(config.device_idx(&[3, 1]), Ok(7));
    assert_eq!(config.place(7).to_string(), "rank 3 of expert group 1");
}

#[test]
fn a_place_outside_the_mesh_is_refused() {
    let config = Config::unpack(&VERSION_1).unwrap();
    for place in [&[4, 0][..], &[0, 2], &[-1, 0], &[0], &[0, 0, 0]] {
        assert!(config.device_idx(place).is_err(), "{place:?}");
    }
}

#[test]
fn a_long_list_of_names_is_shortened() {
    assert!(list((0..20).map(Place::rank)).ends_with("rank 7 and 12 more"));
}
