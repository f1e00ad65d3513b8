//! The launches of a route, and its tables in the staging area.

use bytemuck::Zeroable;

use super::rounds::{Args, Planner, Step, reserve};
use crate::Result;
use crate::core::tensor::DType;
use crate::gpu::GridChoice;
use crate::gpu::abi::{self, IdType, LANES};

/// Up to this many slots, one block routes them in one launch.
const SMALL_ROUTE: usize = 2048;

impl<'a> Planner<'a> {
    pub fn route(&self) -> Result<Vec<Step<'a>>> {
        let (config, grid) = (self.call.terms.config, self.call.grid);
        let (queues, slots) = (config.num_queues(), self.num_slots());
        let words = queues * (self.routing.max_tokens as usize).div_ceil(64);
        let (args, kernels) = (self.route_arguments(words)?, self.pe.kernels());
        let one_block = |num_waves: usize| {
            let choice = GridChoice {
                num_blocks: Some(1),
                num_waves: grid.num_waves.or(Some(num_waves.clamp(1, abi::MAX_WAVES))),
            };
            kernels.grid(choice, 1)
        };

        let is_small = slots <= SMALL_ROUTE && words.max(config.capacity) <= 8 * SMALL_ROUTE;
        if is_small && grid.num_blocks.is_none() {
            let grid = one_block(slots.max(config.capacity / 8).div_ceil(LANES));
            return Ok(vec![Step(
                &kernels.route,
                grid,
                Args::Route(args.into()),
                true,
            )]);
        }
        // The last block of the second step makes the plan, with a thread for each queue.
        let (buckets, num_words) = (
            config.num_ranks * config.num_local_buckets(),
            words / queues,
        );
        let threads = [
            queues.max(buckets),
            (num_words * LANES * (self.routing.top_k as usize).max(1)).max(queues),
            slots.max(config.capacity).max(num_words * buckets),
        ];
        let steps = (args.first_step..abi::ROUTE_STEPS).map(|step| {
            let grid = self.grid(threads[step as usize].div_ceil(LANES));
            let one = abi::RouteArgs {
                first_step: step,
                last_step: step,
                ..args
            };
            Step(
                &kernels.route,
                grid,
                Args::Route(one.into()),
                step == args.first_step,
            )
        });
        Ok(steps.collect())
    }

    /// The arguments of all steps at once. The queues' marks take `words` words.
    fn route_arguments(&self, words: usize) -> Result<abi::RouteArgs> {
        let (operands, terms) = (self.call.operands, self.call.terms);
        let (config, planning) = (terms.config, terms.config.planning);
        let (queues, local) = (config.num_queues(), config.num_local_buckets());
        let (buckets, is_placed) = (local * config.num_ranks, planning.num_placed > 0);
        let max_slots = self.routing.max_tokens as usize * self.routing.top_k as usize;
        // In the order of native/kernels/verbs/route/tables.h.
        let sizes = [
            4 * queues,
            4 * buckets * usize::from(is_placed),
            8 * max_slots * usize::from(planning.prioritised),
            8 * words,
            4 * words,
            4 * queues * (config.num_ranks + 1),
            4 * queues * usize::from(is_placed),
            16 * buckets,
            16 * buckets,
            16 * buckets,
            4 * local,
            4 * local,
            4 * config.num_ranks,
            8 * max_slots * (config.num_ranks + 1) * usize::from(planning.prioritised),
            4,
        ];
        let mut end = 0;
        let tables = sizes.map(|size| reserve(&mut end, size));
        self.num_fitting(0, end)?;
        let operand_if = |is_given, idx: usize| if is_given { operands[idx].address } else { 0 };
        let result = |idx: usize| self.call.results.get(idx).map_or(0, |array| array.address);
        Ok(abi::RouteArgs {
            call: Zeroable::zeroed(),
            routing: self.routing,
            ids: operands[0].address,
            placement: operand_if(is_placed, 1),
            priority: operand_if(planning.prioritised, operands.len() - 1),
            group_sizes: result(0),
            num_rows: result(1),
            demand: result(2),
            expert: result(4),
            layout: result(6),
            totals: result(7),
            status: result(8),
            tables,
            id_type: match operands[0].shape.dtype {
                DType::U32 => IdType::U32,
                DType::I64 => IdType::I64,
                DType::U64 => IdType::U64,
                _ if terms.skips_bad_ids => IdType::I32InRange,
                _ => IdType::I32,
            } as u32,
            num_experts: config.num_experts as u32,
            num_queues: queues as u32,
            experts_per_queue: (config.num_experts / queues) as u32,
            queues_per_rank: config.num_owned() as u32,
            buckets_per_rank: local as u32,
            alignment: config.alignment as u32,
            lending_limit: config.lending_limit() as u32,
            on_overflow: config.on_overflow as u32,
            flags_faults: planning.flags_faults.into(),
            first_step: (!is_placed).into(),
            last_step: abi::ROUTE_STEPS - 1,
        })
    }
}
