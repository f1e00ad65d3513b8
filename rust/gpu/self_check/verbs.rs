//! The trials of the verbs' kernels, and of the drop-in's variants of them.

use std::ops::Range;

use fastrand::Rng;

use super::Depth;
use super::trial::{Bench, SMALL_GRID};
use crate::Result;
use crate::core::codec::{Quant, Wire};
use crate::core::config::{Config, Layout, Overflow, Planning};
use crate::core::tensor::{DType, Float};
use crate::core::verb::{Terms, Verb};
use crate::cpu::reference::{self, Array, PerRank, random_ids, routed};
use crate::gpu::{DeviceArray, Exchange, GpuPe, GridChoice, Members, abi};

/// The tokens and top-k of the calls that move rows.
const NUM_TOKENS: usize = 3;
const TOP_K: usize = 5;

/// The PEs that make the calls with `pe`: a pair, or the last three of an odd number.
fn partners(pe: &GpuPe) -> Range<usize> {
    let first = pe.pe_idx().min(pe.num_pes().saturating_sub(2)) / 2 * 2;
    match pe.num_pes() - first {
        ..=3 => first..pe.num_pes(),
        _ => first..first + 2,
    }
}

/// Every partner draws the same operands for all ranks, and so knows its own results.
pub(super) fn check(bench: &Bench<'_>, depth: Depth) -> Result<()> {
    let (num_ranks, mut rng) = (partners(bench.pe).len(), Rng::with_seed(0));
    let config = Config {
        num_ranks,
        num_groups: 1,
        num_experts: 3 * num_ranks,
        capacity: 9,
        alignment: 1,
        layout: Layout::Expert,
        on_overflow: Overflow::Drop,
        weighted: false,
        wire: None,
        rounds_twice: false,
        with_products: false,
        planning: Planning {
            reports: true,
            ..Planning::PLAIN
        },
    };
    let roll_call = bench.trial();
    let everyone = (bench.pe.num_pes(), 1);
    // SAFETY: members that are in order have no table.
    roll_call.run("the roll call", |stream| unsafe {
        (bench.pe).roll_call(stream, Members::InOrder, everyone, Verb::Route)
    })?;
    check_routes(bench, config, &mut rng)?;

    let ids = random_ids(&mut rng, &config, NUM_TOKENS, TOP_K);
    let routing = reference::call(Terms::new(Verb::Route, config), &ids)?;
    for (idx, (float, terms)) in calls_that_move_rows(config).into_iter().enumerate() {
        let call = Call(&terms, SMALL_GRID);
        for width in depth.widths(idx) {
            let operands = routed(&routing, |_| call.random_operands(&mut rng, float, width));
            call.check(bench, &operands)?;
        }
    }
    Ok(())
}

/// Routes in one block and on a grid, in both layouts and with both ways to balance, and finds the drop-in's source positions.
fn check_routes(bench: &Bench<'_>, small: Config, rng: &mut Rng) -> Result<()> {
    const MANY_TOKENS: usize = 131;
    let by_expert = Config {
        num_experts: 67 * small.num_ranks,
        capacity: 999,
        alignment: 3,
        ..small
    };
    let by_rank = Config {
        capacity: 201,
        layout: Layout::Rank,
        ..small
    };
    let trimmed = |capacity, num_spares, num_placed| Config {
        capacity,
        on_overflow: Overflow::Trim,
        planning: Planning {
            num_spares,
            num_placed,
            prioritised: true,
            ..small.planning
        },
        ..by_expert
    };
    for config in [by_expert, by_rank, trimmed(690, 5, 0), trimmed(600, 0, 71)] {
        let ids = random_ids(rng, &config, MANY_TOKENS, TOP_K);
        let terms = Terms::new(Verb::Route, config);
        Call(&terms, GridChoice::default()).check(bench, &ids)?;
        let routing = Call(&terms, SMALL_GRID).check(bench, &ids)?;
        check_positions(bench, &routing[3], config.num_ranks, MANY_TOKENS)?;
    }
    Ok(())
}

fn check_positions(
    bench: &Bench<'_>,
    source: &Array,
    num_ranks: usize,
    max_tokens: usize,
) -> Result<()> {
    let (ranks, tokens, mut trial) = (num_ranks as i32, max_tokens as i32, bench.trial());
    let positions = Vec::from_iter(source.values::<i32>().iter().map(|&from| match from {
        ..0 => -1,
        _ => from / tokens * ranks * tokens + from % tokens,
    }));
    let args = abi::PositionArgs {
        source: trial.operand(source.bytes()),
        positions: trial.result(bytemuck::cast_slice(&positions)),
        capacity: positions.len() as u64,
        num_ranks: num_ranks as u32,
        max_tokens: max_tokens as u32,
    };
    let kernels = bench.pe.kernels();
    // SAFETY: the kernel uses the two arrays of the trial, which outlives it.
    trial.run("the drop-in's source positions", |stream| unsafe {
        (kernels.positions).launch(stream, kernels.grid(SMALL_GRID, 1), &args)
    })
}

/// The compiler makes separate code for each of these.
fn calls_that_move_rows(plain: Config) -> Vec<(Float, Terms)> {
    let mut calls = vec![Terms::new(Verb::Dot, plain)];
    for wire in Wire::BY_CODE {
        let unweighted = Config { wire, ..plain };
        let weighted = Config {
            weighted: true,
            ..unweighted
        };
        let twice = Config {
            rounds_twice: true,
            ..weighted
        };
        let with_products = Config {
            with_products: true,
            ..weighted
        };
        calls
            .extend([unweighted, weighted, with_products].map(|it| Terms::new(Verb::Dispatch, it)));
        calls.extend([unweighted, weighted, twice].map(|it| Terms::new(Verb::Combine, it)));
    }
    calls.extend(Quant::ALL[1..].iter().map(|&quant| Terms {
        quant,
        ..Terms::new(Verb::Combine, plain)
    }));
    let floats = [Float::F16, Float::Bf16, Float::F32, Float::F64].into_iter();
    floats
        .flat_map(|float| calls.iter().map(move |terms| (float, terms.clone())))
        .collect()
}

/// A call to check, and the grid to make it on.
struct Call<'a>(&'a Terms, GridChoice);

impl Call<'_> {
    /// One rank's operands after the routing.
    fn random_operands(&self, rng: &mut Rng, float: Float, width: usize) -> Vec<Array> {
        let arrays = [
            (
                self.0.config.weighted,
                float.accumulator(),
                NUM_TOKENS,
                TOP_K,
            ),
            (self.0.verb != Verb::Combine, float, NUM_TOKENS, width),
            (
                self.0.verb != Verb::Dispatch || self.0.config.with_products,
                float,
                self.0.config.capacity,
                width,
            ),
        ];
        let taken = arrays.into_iter().filter(|(is_taken, ..)| *is_taken);
        taken
            .map(|(_, float, rows, len)| Array::random(rng, DType::Float(float), &[rows, len]))
            .collect()
    }

    /// Makes this PE's part of the call, and gives the results that it must have.
    fn check(&self, bench: &Bench<'_>, operands: &PerRank) -> Result<Vec<Array>> {
        let (partners, mut trial) = (partners(bench.pe), bench.trial());
        let rank = bench.pe.pe_idx() - partners.start;
        let inputs = &operands[rank];
        let outputs = reference::call(self.0.clone(), operands)?.swap_remove(rank);
        let table = Vec::from_iter(partners.map(|pe| pe as i32));
        let members = Members::OnDevice {
            place: trial.operand(bytemuck::bytes_of(&[rank as i32, 0])),
            table: trial.operand(bytemuck::cast_slice(&table)),
        };
        let exchange = Exchange {
            terms: self.0,
            members,
            grid: self.1,
            num_rows: None,
            follows: false,
            operands: &placed(inputs, |bytes| trial.operand(bytes)),
            results: &placed(&outputs, |bytes| trial.result(bytes)),
        };
        // SAFETY: the arrays and the table are distinct parts of the trial, which outlives the call.
        trial.run(&self.describe(inputs), |stream| unsafe {
            exchange.run(bench.pe, stream)
        })?;
        Ok(outputs)
    }

    fn describe(&self, operands: &[Array]) -> String {
        let (name, last) = (self.0.verb.name(), &operands[operands.len() - 1].shape);
        match (self.0.config.wire, self.0.quant) {
            (Some(wire), _) => format!("{name} of {last} as {wire:?}"),
            (_, Quant::None) => format!("{name} of {last}"),
            (_, quant) => format!("{name} of {last} as {quant:?}"),
        }
    }
}

fn placed(arrays: &[Array], mut place: impl FnMut(&[u8]) -> u64) -> Vec<DeviceArray<'_>> {
    let arrays = arrays.iter().map(|array| DeviceArray {
        shape: &array.shape,
        address: place(array.bytes()),
    });
    arrays.collect()
}
