//! Dispatch: each rank writes a batch for each host, and takes its rows from those of its own.

use super::Config;
use super::channel::{Channel, Flag, Plan, Region, Stage};
use super::route::{self, Census, Hosts, Route};
use crate::Result;
use crate::core::tensor::{Tensor, cast, cast_mut};
use crate::cpu::kernels::pages;
use crate::cpu::kernels::workers::Tasks;
use crate::shmem::Pe;

/// The position of the ids among the arrays of a dispatch: rows, ids, weights and scales.
const IDS: usize = 1;
/// A batch is those four arrays, and then the number of each of its tokens.
const TOKENS: usize = 4;
type Batch = Region<5>;

/// Makes one rank's call. Arrays that the caller left out have empty rows.
pub(super) fn dispatch(
    pe: &Pe,
    channel: &Channel,
    config: &Config,
    inputs: [Tensor<'_>; 4],
    outputs: [&mut [u8]; 4],
) -> Result<Route> {
    let hosts = &channel.hosts;
    let (tokens, counts) = route::sort(config, hosts, cast(inputs[IDS].bytes)?);
    let [rows, _, weights, scales] = inputs.map(|input| input.shape.with_rows(1));
    let terms = config.terms();
    let call =
        format!("dispatch of rows {rows}, weights {weights} and scales {scales}, with {terms}");
    let payloads = pe.team().gather(Ok(&call), bytemuck::cast_slice(&counts))?;
    let census = Census::new(config, &payloads)?;

    let mut strides = [size_of::<i32>(); 5];
    for (stride, input) in strides.iter_mut().zip(inputs) {
        *stride = input.shape.row_bytes()?;
    }
    let mut plan = Plan::new(config.world_size);
    let batches = Vec::from_iter(census.batch_lens.iter().enumerate().map(|(sender, lens)| {
        let take = |(host, &len)| plan.take(hosts.relay(sender, host), len, strides);
        Vec::from_iter(lens.iter().enumerate().map(take))
    }));
    let exchange = Exchange {
        stage: channel.stage(pe, &plan)?,
        config,
        hosts,
        strides,
        batches,
    };
    let sent = exchange.send(inputs.map(|input| input.bytes), &tokens);
    let received = sent.and_then(|()| exchange.receive(census, tokens, outputs));
    pe.team().or_give_up(received)
}

struct Exchange<'a> {
    stage: Stage<'a>,
    config: &'a Config,
    hosts: &'a Hosts,
    strides: [usize; 5],
    /// Where the batch of each sender for each host goes.
    batches: Vec<Vec<Batch>>,
}

impl Exchange<'_> {
    fn send(&self, inputs: [&[u8]; 4], tokens: &[Vec<i32>]) -> Result<()> {
        let (own, num_hosts) = (self.config.rank, self.hosts.ranks.len());
        // Its own host comes last, so that the network is busy meanwhile.
        for host in (1..=num_hosts).map(|step| (self.hosts.host_of(own) + step) % num_hosts) {
            let (batch, tokens) = (self.batches[own][host], &tokens[host]);
            if tokens.is_empty() {
                continue;
            }
            self.stage.write(batch, |[arrays @ .., numbers]| {
                cast_mut(numbers)?.copy_from_slice(tokens);
                let mut tasks = Tasks::default();
                for ((out, input), stride) in arrays.into_iter().zip(inputs).zip(self.strides) {
                    let row = move |idx| &input[tokens[idx] as usize * stride..][..stride];
                    copy_rows(out, stride, row, &mut tasks);
                }
                tasks.run()
            })?;
            self.stage.raise(Flag::Delivered, &[batch.rank])?;
        }
        Ok(())
    }

    fn receive(
        &self,
        census: Census,
        tokens: Vec<Vec<i32>>,
        outputs: [&mut [u8]; 4],
    ) -> Result<Route> {
        let (own, stage) = (self.config.rank, &self.stage);
        let (host, neighbours) = (self.hosts.host_of(own), self.hosts.neighbours(own));
        let is_expected = |&sender: &usize| {
            self.batches[sender][host].rank == own && census.batch_lens[sender][host] > 0
        };
        let senders = Vec::from_iter((0..self.batches.len()).filter(is_expected));
        stage.wait(Flag::Delivered, &senders)?;
        stage.raise(Flag::Readable, neighbours)?;
        stage.wait(Flag::Readable, neighbours)?;

        let batches = self.batches.iter().map(|sender| stage.read(sender[host]));
        let batches = batches.collect::<Result<Vec<_>>>()?;
        let column = |part: usize| batches.iter().map(move |batch| cast::<i32>(batch[part]));
        let ids = column(IDS).collect::<Result<Vec<_>>>()?;
        let numbers = column(TOKENS).collect::<Result<Vec<_>>>()?;
        let (origins, spreads) = route::spread(self.config, self.hosts, &ids)?;

        let mut tasks = Tasks::default();
        for (part, (out, stride)) in outputs.into_iter().zip(self.strides).enumerate() {
            pages::prefer_huge(out);
            let (used, padding) = out.split_at_mut(origins.len() * stride);
            match part {
                IDS => cast_mut(padding)?.fill(-1_i32),
                _ => pages::zero(padding),
            }
            let (origins, batches) = (&origins, &batches);
            let row = move |idx: usize| {
                let [sender, position] = origins[idx];
                &batches[sender][part][position * stride..][..stride]
            };
            copy_rows(used, stride, row, &mut tasks);
        }
        tasks.run()?;
        let source = |&[sender, at]: &[usize; 2]| [sender, numbers[sender][at] as usize];
        Ok(Route {
            stamp: stage.stamp,
            census,
            batches: tokens,
            sources: origins.iter().map(source).collect(),
            spreads,
        })
    }
}

/// Fills `out` with `row(0)`, `row(1)` and so on.
fn copy_rows<'a>(
    out: &'a mut [u8],
    stride: usize,
    row: impl Fn(usize) -> &'a [u8] + Copy + Send + 'a,
    tasks: &mut Tasks<'a>,
) {
    tasks.push_rows(out, stride, stride, move |first, run| {
        for (idx, out) in (first..).zip(run.chunks_exact_mut(stride)) {
            out.copy_from_slice(row(idx));
        }
        Ok(())
    });
}
