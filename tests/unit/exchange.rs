//! The CPU handlers, on results that start as NaN and lie between guard bytes.

use half::bf16;
use moeway::core::config::{Config, Overflow};
use moeway::cpu::handlers;
use moeway::ffi::sys::{
    XLA_FFI_DataType_BF16 as BF16, XLA_FFI_DataType_F32 as F32, XLA_FFI_DataType_S32 as S32,
};
use proptest::collection::vec;
use proptest::prelude::*;

use crate::common::{config, seeded};
use crate::fake_xla::{Array, Pending, Site};

/// Calls a verb on every rank, and gives each rank's results or the error that all got.
fn call<'a>(
    verb: &str,
    config: Config,
    operands: impl Fn(usize) -> Vec<&'a Array>,
    results: impl Fn() -> Vec<Array>,
) -> Result<Vec<Vec<Array>>, String> {
    let name = format!("moeway_{verb}");
    let site = Site::new(
        handlers::targets()
            .into_iter()
            .find(|t| t.name == name)
            .unwrap(),
    );
    let ranks = 0..config.num_ranks;
    let places: Vec<_> = ranks
        .clone()
        .map(|r| Array::of(S32, &[2], &[r as i32, 0]))
        .collect();
    let mut results: Vec<_> = ranks.clone().map(|_| results()).collect();

    let mut calls = Vec::new();
    for rank in ranks.rev() {
        assert!(!calls.iter().any(Pending::is_done));
        let inputs = [&places[rank]].into_iter().chain(operands(rank));
        let inputs: Vec<_> = inputs.map(Array::input).collect();
        let outputs: Vec<_> = results[rank].iter_mut().map(Array::output).collect();
        calls.push(site.execute(&config.pack().unwrap(), &inputs, &outputs));
    }
    let outcomes: Vec<_> = calls.into_iter().map(|call| call.wait()).collect();
    assert!(outcomes.iter().all(|outcome| *outcome == outcomes[0]));
    // Reading an array checks its guard bytes.
    for result in results.iter().flatten() {
        result.values::<u8>();
    }
    outcomes[0]
        .clone()
        .map(|()| results)
        .map_err(|(_, message)| message)
}

/// Routes top-2 ids, and gives each rank's `source` and `slots`.
fn route(config: Config, ids: &[Vec<i32>]) -> Result<Vec<[Array; 2]>, String> {
    let (num_tokens, capacity) = (ids[0].len() / 2, config.capacity);
    let ids: Vec<_> = ids
        .iter()
        .map(|ids| Array::of(S32, &[num_tokens, 2], ids))
        .collect();
    let shapes: [&[usize]; 6] = [
        &[config.num_local_buckets()],
        &[1],
        &[1],
        &[capacity],
        &[capacity],
        &[num_tokens, 2, 2],
    ];
    let garbage = || shapes.map(|dims| Array::garbage::<i32>(S32, dims)).into();
    let tables = call("route", config, |rank| vec![&ids[rank]], garbage)?.into_iter();
    Ok(tables
        .map(|mut all| [all.remove(3), all.remove(4)])
        .collect())
}

/// Sends each token's number there and back, and checks every value of every result.
fn check_round_trip(config: Config, ids: &[Vec<i32>], width: usize) {
    let (num_tokens, capacity) = (ids[0].len() / 2, config.capacity);
    let tables = route(config, ids).unwrap();
    let number = |rank, token| (1 + rank * num_tokens + token) as f32;
    let tokens = |rank| {
        let values: Vec<_> = (0..num_tokens * width)
            .map(|at| number(rank, at / width))
            .collect();
        Array::of(F32, &[num_tokens, width], &values)
    };
    let xs: Vec<_> = (0..ids.len()).map(tokens).collect();
    let garbage = |dims: [usize; 2]| move || vec![Array::garbage::<f32>(F32, &dims)];
    let with = |rank: usize, rest: Vec<_>| tables[rank].iter().chain(rest).collect();

    let rows = call(
        "dispatch",
        config,
        |r| with(r, vec![&xs[r]]),
        garbage([capacity, width]),
    )
    .unwrap();
    let rows_of = |rank: usize| &rows[rank][0];
    let sums = call(
        "combine",
        config,
        |r| with(r, vec![rows_of(r)]),
        garbage([num_tokens, width]),
    );
    let dots = call(
        "dot",
        config,
        |r| with(r, vec![&xs[r], rows_of(r)]),
        garbage([num_tokens, 2]),
    );
    let (sums, dots) = (sums.unwrap(), dots.unwrap());
    let by_rank = call(
        "combine",
        Config {
            rounds_twice: true,
            ..config
        },
        |r| with(r, vec![rows_of(r)]),
        garbage([num_tokens, width]),
    );
    let weights = Array::of(F32, &[num_tokens, 2], &vec![3.0_f32; 2 * num_tokens]);
    let multiplied = call(
        "dispatch",
        Config {
            weighted: true,
            with_products: true,
            ..config
        },
        |r| with(r, vec![&weights, &xs[r], rows_of(r)]),
        || {
            [&[capacity, width][..], &[capacity]]
                .map(|dims| Array::garbage::<f32>(F32, dims))
                .into()
        },
    );
    let (by_rank, multiplied) = (by_rank.unwrap(), multiplied.unwrap());

    for (rank, [source, slots]) in tables.iter().enumerate() {
        let received = rows_of(rank).values::<f32>().chunks(width);
        for (row, source) in received.zip(source.values::<i32>()) {
            assert!(row.iter().all(|&value| value == (source + 1) as f32));
        }
        let product = |source: &i32| (source + 1).pow(2) as f32 * width as f32;
        let products = Vec::from_iter(source.values::<i32>().iter().map(product));
        assert_eq!(multiplied[rank][1].values::<f32>(), products);
        // Small whole numbers have the same sum in any order.
        assert_eq!(
            by_rank[rank][0].values::<f32>(),
            sums[rank][0].values::<f32>()
        );
        for (token, &[first, second]) in slots.values::<[[i32; 2]; 2]>().iter().enumerate() {
            let (value, kept) = (
                number(rank, token),
                [first, second].map(|slot| slot[1] >= 0),
            );
            let num_rows = u8::from(kept[0]) + u8::from(kept[1] && second != first);
            let sum = &sums[rank][0].values::<f32>()[token * width..][..width];
            assert!(sum.iter().all(|&sum| sum == value * f32::from(num_rows)));
            let products = kept.map(|kept| f32::from(kept) * value * value * width as f32);
            assert_eq!(dots[rank][0].values::<[f32; 2]>()[token], products);
        }
    }
}

proptest! {
    #![proptest_config(seeded(60))]

    #[test]
    fn every_result_is_written_in_full_and_nothing_else_is(
        ids in (0..8_usize, 1..5_usize).prop_flat_map(|(tokens, ranks)| {
            vec(vec(-1..2 * ranks as i32, 2 * tokens), ranks)
        }),
        (alignment, num_blocks, width) in (1..4_usize, 0..12_usize, 1..150_usize),
    ) {
        let base = config(ids.len(), 2 * ids.len(), alignment * num_blocks);
        check_round_trip(Config { alignment, ..base }, &ids, width);
    }
}

#[test]
fn results_large_enough_for_all_threads_and_huge_pages_are_whole() {
    let ids = vec![[0, 3].repeat(4), [1, -1].repeat(4)];
    check_round_trip(config(2, 4, 37), &ids, 65_537);
}

/// Ids with which two ranks send 64 rows to rank 1.
fn ids_for_64_rows() -> Vec<Vec<i32>> {
    vec![[2, -1].repeat(32); 2]
}

#[test]
fn dropped_rows_are_never_written_past_the_capacity() {
    for capacity in [1, 63, 64, 65] {
        check_round_trip(config(2, 4, capacity), &ids_for_64_rows(), 3);
    }
}

#[test]
fn an_overflow_is_raised_only_when_the_rows_exceed_the_capacity() {
    for capacity in [1, 63, 64, 65] {
        let strict = Config {
            on_overflow: Overflow::Error,
            ..config(2, 4, capacity)
        };
        let error = route(strict, &ids_for_64_rows()).err();
        let cause = format!("moeway.route: rank 1 needs 64 rows, but the capacity is {capacity};");
        assert_eq!(
            error.is_some_and(|error| error.starts_with(&cause)),
            capacity < 64
        );
    }
}

#[test]
fn rows_that_start_past_two_to_the_31_elements_are_read() {
    const WIDTH: usize = 1 << 12;
    const LAST: usize = (1 << 31) / WIDTH + 1;
    let wanted: Vec<_> = (0..WIDTH).map(|at| bf16::from_f32(at as f32)).collect();
    let mut tall = Array::zeros::<bf16>(BF16, &[LAST + 1, WIDTH]);
    tall.values_mut()[LAST * WIDTH..].copy_from_slice(&wanted);
    let one_row = || vec![Array::garbage::<bf16>(BF16, &[1, WIDTH])];

    let source = Array::of(S32, &[1], &[LAST as i32]);
    let slots = Array::zeros::<i32>(S32, &[LAST + 1, 1, 2]);
    let rows = call(
        "dispatch",
        config(1, 1, 1),
        |_| vec![&source, &slots, &tall],
        one_row,
    );
    assert_eq!(rows.unwrap()[0][0].values::<bf16>(), wanted);

    let source = Array::zeros::<i32>(S32, &[LAST + 1]);
    let slots = Array::of(S32, &[1, 1, 2], &[0, LAST as i32]);
    let sums = call(
        "combine",
        config(1, 1, LAST + 1),
        |_| vec![&source, &slots, &tall],
        one_row,
    );
    assert_eq!(sums.unwrap()[0][0].values::<bf16>(), wanted);
}

#[test]
fn tables_and_shapes_that_do_not_fit_are_refused() {
    let source = Array::of(S32, &[1], &[0]);
    let [x, tall] = [1, 2].map(|num_rows| Array::zeros::<f32>(F32, &[num_rows, 4]));
    let combine = |slot: [i32; 2], rows: &Array, width| {
        let slots = Array::of(S32, &[1, 1, 2], &slot);
        let result = || vec![Array::garbage::<f32>(F32, &[1, width])];
        call(
            "combine",
            config(1, 1, 1),
            |_| vec![&source, &slots, rows],
            result,
        )
        .err()
    };
    assert_eq!(combine([0, 0], &x, 4), None);
    for (error, cause) in [
        (combine([0, 1], &x, 4), "a row that does not exist"),
        (combine([1, 0], &x, 4), "a row that does not exist"),
        (combine([-1, 0], &x, 4), "a row that does not exist"),
        (
            combine([0, 0], &tall, 4),
            "rows is float32[2, 4], not float32[1, 4]",
        ),
        (combine([0, 0], &source, 4), "int32[1] is not float16"),
        (combine([0, 0], &x, 3), "the results do not have the shapes"),
    ] {
        assert!(
            error.as_ref().is_some_and(|e| e.contains(cause)),
            "{error:?}"
        );
    }
}
