//! Combine: each relay sums the rows of its batches, and each rank adds up the sums of all hosts.
//!
//! A token's rows on its own host come first, in the order of its slots, and then the sum of each
//! other host, in order. Such a sum is rounded to the rows' dtype, and is not quantised again.

use super::Config;
use super::channel::{Channel, Flag, Plan, Region, Stage};
use super::route::{Hosts, Route};
use crate::core::codec::Quant;
use crate::core::tensor::{Float, Tensor, cast, cast_mut};
use crate::cpu::kernels::element::{Element, Isa, Sum};
use crate::cpu::kernels::workers::Tasks;
use crate::cpu::kernels::{arithmetic, pages};
use crate::shmem::Pe;
use crate::{Error, Result, ensure, with_element};

/// One of the two arrays that are summed: the rows, or the weights, whose rows may be empty.
#[derive(Clone, Copy)]
struct Part<'a> {
    input: &'a [u8],
    float: Float,
    quant: Quant,
    row_bytes: usize,
    /// The bytes of a row in the staging area.
    stride: usize,
}

/// A row to add, and how it is encoded.
type Term<'a> = (&'a [u8], Quant);

/// Makes one rank's call, which undoes `route`.
pub(super) fn combine(
    pe: &Pe,
    channel: &Channel,
    config: &Config,
    route: Result<&Route>,
    inputs: [Tensor<'_>; 2],
    outputs: [&mut [u8]; 2],
) -> Result<()> {
    let [rows, weights] = inputs.map(|input| input.shape.with_rows(1));
    let prepared = route.and_then(|route| {
        let num_rows = route.sources.len();
        let parts = [
            Part::new(inputs[0], config.quant, num_rows)?,
            Part::new(inputs[1], Quant::None, num_rows)?,
        ];
        let (stamp, terms) = (route.stamp, config.terms());
        let call = format!("combine of rows {rows} and weights {weights}, to undo call {stamp}");
        Ok((route, parts, format!("{call}, with {terms}")))
    });
    let call = prepared.as_ref().map(|(.., call)| call.as_str());
    pe.team().gather(call.map_err(Error::clone), &[])?;
    let ((route, parts, _), hosts) = (prepared?, &channel.hosts);

    let mut plan = Plan::new(config.world_size);
    let (mut offers, mut sums) = (Vec::new(), Vec::new());
    for (rank, lens) in route.census.batch_lens.iter().enumerate() {
        let num_rows = route.census.num_rows[rank];
        offers.push(plan.take(rank, num_rows, parts.map(|part| part.stride)));
        sums.push(Vec::from_iter(lens.iter().enumerate().map(
            |(host, &len)| {
                let len = if host == hosts.host_of(rank) { 0 } else { len };
                plan.take(rank, len, parts.map(|part| part.row_bytes))
            },
        )));
    }
    let exchange = Exchange {
        stage: channel.stage(pe, &plan)?,
        own: config.rank,
        hosts,
        route,
        parts,
        offers,
        sums,
    };
    let outcome = exchange.offer().and_then(|()| exchange.collect(outputs));
    pe.team().or_give_up(outcome)
}

struct Exchange<'a> {
    stage: Stage<'a>,
    own: usize,
    hosts: &'a Hosts,
    route: &'a Route,
    parts: [Part<'a>; 2],
    /// Where each rank leaves its rows for its host.
    offers: Vec<Region<2>>,
    /// Where each rank gets the sums of each other host.
    sums: Vec<Vec<Region<2>>>,
}

impl<'a> Exchange<'a> {
    /// Stages this rank's rows, but for those that it will itself read from the operand.
    fn offer(&self) -> Result<()> {
        let (host, isa) = (self.hosts.host_of(self.own), Isa::detect());
        self.stage.write(self.offers[self.own], |arrays| {
            let mut tasks = Tasks::default();
            for (out, part) in arrays.into_iter().zip(self.parts) {
                tasks.push_rows(out, part.stride, part.row_bytes, move |first, run| {
                    for (idx, out) in (first..).zip(run.chunks_exact_mut(part.stride)) {
                        let [sender, _] = self.route.sources[idx];
                        if part.quant != Quant::None || self.hosts.relay(sender, host) != self.own {
                            let row = nth(part.input, idx, part.row_bytes);
                            with_element!(part.float, E => part.quant.encode::<E>(isa, cast(row)?, out));
                        }
                    }
                    Ok(())
                });
            }
            tasks.run()
        })?;
        (self.stage).raise(Flag::Readable, self.hosts.neighbours(self.own))
    }

    fn collect(&self, outputs: [&mut [u8]; 2]) -> Result<()> {
        let (own, stage, route) = (self.own, &self.stage, self.route);
        let (host, neighbours) = (self.hosts.host_of(own), self.hosts.neighbours(own));
        stage.wait(Flag::Readable, neighbours)?;
        let mut offers = vec![[&[][..]; 2]; self.offers.len()];
        for &rank in neighbours {
            offers[rank] = stage.read(self.offers[rank])?;
        }
        let term = |idx: usize, [rank, row]: [usize; 2]| {
            let part = self.parts[idx];
            let in_place = rank == own && part.quant == Quant::None;
            let rows = if in_place {
                part.input
            } else {
                offers[rank][idx]
            };
            (nth(rows, row, part.stride), part.quant)
        };

        let (local, relayed): (Vec<_>, Vec<_>) =
            route.spreads.iter().partition(|s| s.sender == own);
        for spread in relayed {
            if route.census.batch_lens[spread.sender][host] > 0 {
                stage.write(self.sums[spread.sender][host], |arrays| {
                    self.sum(arrays, |idx, position, terms| {
                        terms.extend(spread.rows(position).map(|slot| term(idx, slot)));
                    })
                })?;
                stage.raise(Flag::Delivered, &[spread.sender])?;
            }
        }

        let is_owed = |&other: &usize| other != host && !route.batches[other].is_empty();
        let others = Vec::from_iter((0..route.batches.len()).filter(is_owed));
        let relays = Vec::from_iter(others.iter().map(|&other| self.hosts.relay(own, other)));
        stage.wait(Flag::Delivered, &relays)?;
        let sums = others
            .iter()
            .map(|&other| stage.read(self.sums[own][other]));
        let sums = sums.collect::<Result<Vec<_>>>()?;
        self.sum(outputs, |idx, token, terms| {
            let position = |host: usize| route.batches[host].binary_search(&(token as i32)).ok();
            if let Some(position) = position(host) {
                terms.extend(local[0].rows(position).map(|slot| term(idx, slot)));
            }
            for (&other, sums) in others.iter().zip(&sums) {
                let row = position(other).map(|at| nth(sums[idx], at, self.parts[idx].row_bytes));
                terms.extend(row.map(|row| (row, Quant::None)));
            }
        })
    }

    /// Writes each row of each part as the sum of what `list(part, row, terms)` lists.
    fn sum<'t>(
        &self,
        outputs: [&mut [u8]; 2],
        list: impl Fn(usize, usize, &mut Vec<Term<'t>>) + Sync,
    ) -> Result<()> {
        let (mut tasks, list) = (Tasks::default(), &list);
        let num_terms = self.hosts.neighbours(self.own).len();
        for (idx, (out, part)) in outputs.into_iter().zip(self.parts).enumerate() {
            pages::prefer_huge(out);
            let work = (1 + num_terms) * part.row_bytes;
            tasks.push_rows(out, part.row_bytes, work, move |first, run| {
                let rows = (first..).zip(run.chunks_exact_mut(part.row_bytes));
                let list = |row, terms: &mut _| list(idx, row, terms);
                with_element!(part.float, E => sum_rows::<E>(rows, list))
            });
        }
        tasks.run()
    }
}

fn sum_rows<'a, 't, E: Element>(
    rows: impl Iterator<Item = (usize, &'a mut [u8])>,
    list: impl Fn(usize, &mut Vec<Term<'t>>),
) -> Result<()> {
    let (isa, mut terms, mut landings) = (Isa::detect(), Vec::new(), Vec::<Vec<E>>::new());
    for (row, out) in rows {
        let out = cast_mut::<E>(out)?;
        terms.clear();
        list(row, &mut terms);
        landings.resize(landings.len().max(terms.len()), Vec::new());
        let mut restored = Vec::with_capacity(terms.len());
        for (&(bytes, quant), landing) in terms.iter().zip(&mut landings) {
            let row = if quant == Quant::None {
                cast(bytes)?
            } else {
                landing.resize(out.len(), bytemuck::Zeroable::zeroed());
                quant.decode(isa, bytes, landing);
                &landing[..]
            };
            restored.push((E::Sum::ONE, row));
        }
        arithmetic::weighted_sum(isa, &restored, out);
    }
    Ok(())
}

impl<'a> Part<'a> {
    fn new(input: Tensor<'a>, quant: Quant, num_rows: usize) -> Result<Self> {
        let (shape, row_bytes) = (input.shape, input.shape.row_bytes()?);
        let Some(float) = shape.dtype.float() else {
            return Err(Error::Invalid(format!("{shape} cannot be summed")));
        };
        ensure!(
            input.bytes.len() >= num_rows * row_bytes,
            "the dispatch gave it {num_rows} rows, but it passes only {shape}"
        );
        Ok(Self {
            input: input.bytes,
            float,
            quant,
            row_bytes,
            stride: with_element!(float, E => quant.encoded_bytes::<E>(shape.row_len())),
        })
    }
}

fn nth(rows: &[u8], idx: usize, stride: usize) -> &[u8] {
    &rows[idx * stride..][..stride]
}
