//! Route: each rank offers its tally, and writes its tables from the tallies of the whole mesh.

use super::Participant;
use super::rows::{Offer, part_of};
use super::workers::Tasks;
use crate::Result;
use crate::core::config::{Config, Place};
use crate::core::plan::{Agreement, Choices, Tables, Tally};
use crate::core::tensor::{DType, Tensor, TensorMut, cast, cast_mut};
use crate::core::verb::Terms;

/// The words of a rank's tally, from operands whose shapes have been checked.
pub(super) fn tally(
    terms: &Terms,
    place: Place,
    operands: &[Tensor<'_>],
    top_k: usize,
) -> Result<Vec<i32>> {
    fn count<Id: Copy + Into<i128>>(
        (config, place, top_k): (&Config, Place, usize),
        ids: &[Id],
        options: &[Tensor<'_>],
    ) -> Result<Vec<i32>> {
        let (placement, priority) = options.split_at(config.planning.num_placed.min(1));
        let placement = placement.first().map_or(Ok(&[][..]), |it| cast(it.bytes))?;
        let priority = priority.first().map_or(Ok(&[][..]), |it| cast(it.bytes))?;
        Tally::count(
            config,
            place,
            Choices {
                ids,
                top_k,
                placement,
                priority,
            },
        )
    }

    let (call, ids, options) = (
        (&terms.config, place, top_k),
        operands[0].bytes,
        &operands[1..],
    );
    match operands[0].shape.dtype {
        DType::I64 => count::<i64>(call, cast(ids)?, options),
        DType::U64 => count::<u64>(call, cast(ids)?, options),
        DType::U32 => count::<u32>(call, cast(ids)?, options),
        _ if terms.skips_bad_ids => {
            let known = |&id: &i32| {
                if id < terms.config.num_experts as i32 {
                    id
                } else {
                    -1
                }
            };
            count(call, &Vec::from_iter(cast(ids)?.iter().map(known)), options)
        }
        _ => count::<i32>(call, cast(ids)?, options),
    }
}

/// Plans for every device of the mesh, so that each can raise a fault that any has.
pub fn agree<'a>(config: &Config, mesh: &'a [Offer<'a>]) -> Result<Agreement<'a>> {
    let view = |idx| Tally::view(config, cast(part_of(mesh, idx, 0)?.bytes)?);
    Agreement::reach(config, (0..mesh.len()).map(view).collect::<Result<_>>()?)
}

/// Adds the task that writes a rank's tables.
pub fn pull<'a>(
    rank: &Participant<'_>,
    agreement: &'a Agreement<'_>,
    results: Vec<TensorMut<'a>>,
    tasks: &mut Tasks<'a>,
) -> Result<()> {
    let mut results = results.into_iter().map(|result| result.bytes);
    let mut next = || results.next().unwrap_or_default();
    let tables = Tables {
        group_sizes: cast_mut(next())?,
        num_rows: &mut cast_mut(next())?[0],
        demand: &mut cast_mut(next())?[0],
        source: cast_mut(next())?,
        expert: cast_mut(next())?,
        slots: cast_mut(next())?,
        layout: cast_mut(next())?,
        totals: cast_mut(next())?,
        status: cast_mut(next())?,
    };
    let num_bytes = 8 * (size_of_val(tables.slots) + tables.source.len());
    let (device_idx, num_tokens) = (rank.device_idx, rank.largest().num_tokens);
    tasks.push(num_bytes, move || {
        tables.fill(agreement, device_idx, num_tokens);
        Ok(())
    });
    Ok(())
}
