//! One rank's part in a call: what it offers, and how it makes its results from the offers.

use super::combine::Collector;
use super::dispatch::{Receiver, num_used};
use super::rows::{Encoding, Offer, Rows, part_of};
use super::workers::Tasks;
use crate::core::config::{Config, Place};
use crate::core::plan::{self, Tables, Tally};
use crate::core::tensor::{DType, Shape, Tensor, TensorMut, cast, cast_mut};
use crate::core::verb::{Sizes, Verb, float};
use crate::{Error, Result, ensure, with_element};

/// One rank's part in a call.
pub struct Participant<'a> {
    verb: Verb,
    config: Config,
    place: Place,
    sizes: Sizes,
    operands: Vec<Tensor<'a>>,
    result_shapes: Vec<Shape>,
    /// Empty unless the verb is route.
    tally: Vec<i32>,
}

impl<'a> Participant<'a> {
    /// Checks a rank's operands, which are those after `place`.
    pub fn new(verb: Verb, config: Config, place: Place, operands: &[Tensor<'a>]) -> Result<Self> {
        let shapes: Vec<_> = operands.iter().map(|operand| operand.shape).collect();
        let (sizes, result_shapes) = verb.result_shapes(&config, &shapes)?;
        let (ids, top_k) = (operands[0].bytes, sizes.top_k);
        let tally = match shapes[0].dtype {
            _ if verb != Verb::Route => Vec::new(),
            DType::I64 => Tally::count::<i64>(&config, place, cast(ids)?, top_k)?,
            DType::U64 => Tally::count::<u64>(&config, place, cast(ids)?, top_k)?,
            DType::U32 => Tally::count::<u32>(&config, place, cast(ids)?, top_k)?,
            _ => Tally::count::<i32>(&config, place, cast(ids)?, top_k)?,
        };
        Ok(Self {
            verb,
            config,
            place,
            sizes,
            operands: operands.to_vec(),
            result_shapes,
            tally,
        })
    }

    /// The arrays that the group reads from this rank.
    pub fn offer(&self) -> Result<Offer<'_>> {
        let wire = self.config.wire.filter(|_| self.verb != Verb::Dot);
        match self.verb {
            Verb::Route => {
                let bytes = bytemuck::cast_slice(&self.tally);
                Ok(vec![Rows {
                    bytes,
                    row_bytes: bytes.len(),
                    encoding: Encoding::Plain,
                }])
            }
            Verb::Dispatch if self.config.weighted => Ok(vec![
                Rows::of(self.operands[1], None)?,
                Rows::of(self.operands[2], None)?,
                Rows::of(self.operands[3], wire)?,
            ]),
            Verb::Dispatch => {
                let payloads = self.operands[2..].iter();
                payloads.map(|&x| Rows::of(x, wire)).collect()
            }
            Verb::Combine | Verb::Dot => {
                let mut rows = Rows::of(self.payload(), wire)?;
                let num_rows = num_used(cast(self.operands[0].bytes)?);
                rows.bytes = &rows.bytes[..num_rows * rows.row_bytes];
                Ok(vec![rows])
            }
        }
    }

    /// For each row of the offer, whether another rank reads it.
    pub fn wanted_by_others(&self) -> Result<Vec<bool>> {
        let Sizes { num_tokens, top_k } = self.sizes;
        let rank = self.place.rank;
        Ok(match self.verb {
            Verb::Route => vec![true],
            Verb::Dispatch => {
                let slots = cast::<plan::Slot>(self.operands[1].bytes)?;
                let leaves = |&[to, row]: &plan::Slot| row >= 0 && to as usize != rank;
                let slots_of = |token: usize| slots[token * top_k..][..top_k].iter();
                (0..num_tokens)
                    .map(|token| slots_of(token).any(leaves))
                    .collect()
            }
            Verb::Combine | Verb::Dot => {
                let source = cast::<i32>(self.operands[0].bytes)?;
                let own = rank * num_tokens..(rank + 1) * num_tokens;
                let leaves = |&from: &i32| from >= 0 && !own.contains(&(from as usize));
                source[..num_used(source)].iter().map(leaves).collect()
            }
        })
    }

    /// Adds the tasks that write this rank's results from the offers of its group.
    pub fn pull<'b>(
        &'b self,
        group: &'b [Offer<'b>],
        results: Vec<TensorMut<'b>>,
        tasks: &mut Tasks<'b>,
    ) -> Result<()> {
        let shapes = results.iter().map(|result| result.shape);
        ensure!(
            shapes.eq(&self.result_shapes),
            "the results do not have the shapes that the operands imply"
        );
        let mut results = results.into_iter().map(|result| result.bytes);
        let mut next = || results.next().unwrap_or_default();
        let operand = |idx: usize| self.operands[idx].bytes;
        match self.verb {
            Verb::Route => {
                let tallies = tallies(&self.config, group)?;
                let tables = Tables {
                    group_sizes: cast_mut(next())?,
                    num_rows: &mut cast_mut(next())?[0],
                    demand: &mut cast_mut(next())?[0],
                    source: cast_mut(next())?,
                    expert: cast_mut(next())?,
                    slots: cast_mut(next())?,
                };
                tasks.push(
                    8 * (size_of_val(&*self.tally) + self.config.capacity),
                    move || {
                        plan::fill(&self.config, self.sizes, self.place.rank, &tallies, tables);
                        Ok(())
                    },
                );
            }
            Verb::Dispatch => {
                let receiver = Receiver {
                    place: self.place,
                    num_tokens: self.sizes.num_tokens,
                    source: cast(operand(0))?,
                    group,
                };
                if self.config.weighted {
                    let dtype = float(self.payload().shape)?;
                    with_element!(dtype, E => receiver.scale::<E>(next(), tasks));
                } else {
                    for part in 0..self.result_shapes.len() {
                        receiver.copy(part, next(), tasks);
                    }
                }
            }
            Verb::Combine | Verb::Dot => {
                let collector = Collector {
                    place: self.place,
                    top_k: self.sizes.top_k,
                    row_len: self.payload().shape.row_len(),
                    slots: cast(operand(1))?,
                    group,
                };
                with_element!(float(self.payload().shape)?, E => if self.verb == Verb::Dot {
                    collector.dot::<E>(cast(operand(2))?, cast_mut(next())?, tasks);
                } else {
                    let weights = self.config.weighted.then(|| cast(operand(2))).transpose()?;
                    collector.sum::<E>(weights, cast_mut(next())?, tasks);
                });
            }
        }
        Ok(())
    }

    fn payload(&self) -> Tensor<'a> {
        self.operands[self.operands.len() - 1]
    }
}

/// Finds a fault that only the offers of the whole mesh show, so that every device can raise it.
pub fn check_mesh(verb: Verb, config: &Config, mesh: &[Offer<'_>]) -> Result<(), Error> {
    match verb {
        Verb::Route => plan::check_capacity(config, &tallies(config, mesh)?),
        _ => Ok(()),
    }
}

fn tallies<'a>(config: &Config, offers: &'a [Offer<'a>]) -> Result<Vec<Tally<'a>>> {
    (0..offers.len())
        .map(|rank| Tally::view(config, cast(part_of(offers, rank, 0)?.bytes)?))
        .collect()
}
