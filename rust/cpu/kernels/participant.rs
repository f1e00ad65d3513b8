//! One rank's part in a call: what it offers, and how it makes its results from the offers.

use std::ops::Range;

use super::combine::Collector;
use super::dispatch::{Receiver, num_used};
use super::route;
use super::rows::{Encoding, Offer, Rows, foreign_routing};
use super::workers::Tasks;
use crate::core::config::Place;
use crate::core::fault::too_few_rows;
use crate::core::plan::{self, Slot};
use crate::core::tensor::{Tensor, TensorMut, cast, cast_mut};
use crate::core::verb::{Sizes, Terms, Verb, float};
use crate::{Error, Result, ensure, with_element};

/// One rank's part in a call.
pub struct Participant<'a> {
    /// What the ranks agree on.
    pub terms: &'a Terms,
    /// Its position in the mesh.
    pub device_idx: usize,
    /// Its operands, which are those after `place`.
    pub operands: Vec<Tensor<'a>>,
    /// The sizes of its own tables.
    pub sizes: Sizes,
    place: Place,
    /// Empty unless the verb is route.
    tally: Vec<i32>,
}

impl<'a> Participant<'a> {
    /// Checks a rank's operands, and the shapes of its results.
    pub fn new(
        terms: &'a Terms,
        device_idx: usize,
        operands: &[Tensor<'a>],
        results: &[TensorMut<'_>],
    ) -> Result<Self> {
        let (config, place) = (&terms.config, terms.config.place(device_idx));
        let shapes: Vec<_> = operands.iter().map(|operand| operand.shape).collect();
        let (sizes, result_shapes) = terms.verb.result_shapes(config, &shapes)?;
        ensure!(
            results.iter().map(|result| result.shape).eq(&result_shapes),
            "the results do not have the shapes that the operands imply"
        );
        let tally = match terms.verb {
            Verb::Route => route::tally(terms, place, operands, sizes.top_k)?,
            _ => plan::check_maker(cast(operands[1].bytes)?).map(|()| Vec::new())?,
        };
        let operands = operands.to_vec();
        Ok(Self {
            terms,
            device_idx,
            operands,
            sizes,
            place,
            tally,
        })
    }

    /// The positions in the mesh of the ranks whose offers it reads, and who read its own.
    pub fn readers(&self) -> Range<usize> {
        match self.terms.verb {
            // An overflow in one group is an error in all.
            Verb::Route => 0..self.terms.config.num_devices(),
            _ => self.group(),
        }
    }

    /// The positions in the mesh of the ranks of its expert group.
    pub fn group(&self) -> Range<usize> {
        let first = self.device_idx - self.place.rank;
        first..first + self.terms.config.num_ranks
    }

    /// The arrays that other ranks read from this one.
    pub fn offer(&self) -> Result<Offer<'_>> {
        let codec = self.terms.codec();
        match self.terms.verb {
            Verb::Route => {
                let bytes = bytemuck::cast_slice(&self.tally);
                Ok(vec![Rows {
                    bytes,
                    row_bytes: bytes.len(),
                    encoding: Encoding::Plain,
                    numbers: None,
                }])
            }
            Verb::Dispatch if self.terms.config.weighted => Ok(vec![
                Rows::of(self.operands[1], None)?,
                Rows::of(self.operands[2], None)?,
                Rows::of(self.operands[3], codec)?,
            ]),
            Verb::Dispatch => {
                let payloads = self.operands[2..].iter();
                payloads.map(|&x| Rows::of(x, codec)).collect()
            }
            Verb::Combine | Verb::Dot => {
                // With two roundings it is the sums that are quantised.
                let codec = codec.filter(|_| !self.terms.config.rounds_twice);
                let (rows, num_rows) = (Rows::of(self.payload(), codec)?, self.num_offered()?);
                let bytes = rows.bytes.get(..num_rows * rows.row_bytes);
                Ok(vec![Rows {
                    bytes: bytes.ok_or_else(|| too_few_rows(num_rows))?,
                    ..rows
                }])
            }
        }
    }

    /// The number of rows in each array of its offer.
    pub fn num_offered(&self) -> Result<usize> {
        Ok(match self.terms.verb {
            Verb::Route => 1,
            Verb::Dispatch => self.sizes.num_tokens,
            Verb::Combine | Verb::Dot => num_used(cast(self.operands[0].bytes)?),
        })
    }

    /// The rows of its offer that are read by a rank of its group for which `reads(rank)` holds.
    pub fn rows_read_by(&self, reads: impl Fn(usize) -> bool) -> Result<Vec<u32>> {
        let numbers = 0..self.num_offered()? as u32;
        Ok(match self.terms.verb {
            Verb::Route => numbers.collect(),
            Verb::Dispatch => {
                let (slots, top_k) = (cast::<Slot>(self.operands[1].bytes)?, self.sizes.top_k);
                let is_read = |&[rank, row]: &Slot| row >= 0 && reads(rank as usize);
                let slots_of = |token: u32| slots[token as usize * top_k..][..top_k].iter();
                numbers
                    .filter(|&token| slots_of(token).any(is_read))
                    .collect()
            }
            Verb::Combine | Verb::Dot => {
                let source = cast::<i32>(self.operands[0].bytes)?;
                let stride = self.largest().num_tokens.max(1);
                let is_read = |from: i32| from >= 0 && reads(from as usize / stride);
                numbers
                    .filter(|&row| is_read(source[row as usize]))
                    .collect()
            }
        })
    }

    /// Checks its routing as [`plan::checksum`] does. A route has none yet, and gives zero.
    pub fn checksum(&self) -> Result<u64> {
        if self.terms.verb == Verb::Route {
            return Ok(0);
        }
        let (source, slots) = (cast(self.operands[0].bytes)?, cast(self.operands[1].bytes)?);
        let (config, sizes) = (&self.terms.config, self.largest());
        plan::checksum(config, sizes, self.device_idx, source, slots).ok_or_else(foreign_routing)
    }

    /// Whether its routing is a placeholder of zeros, as the first carry of a loop may be. JAX also
    /// passes such a one to the derivative of a branch that was not taken.
    pub fn has_placeholder(&self) -> bool {
        let is_zero = |table: &Tensor<'_>| table.bytes.iter().all(|&byte| byte == 0);
        self.terms.verb != Verb::Route && self.operands[..2].iter().all(is_zero)
    }

    /// Adds the tasks that write this rank's rows or sums from the offers of its group.
    pub fn pull<'b>(
        &'b self,
        group: &'b [Offer<'b>],
        results: Vec<TensorMut<'b>>,
        tasks: &mut Tasks<'b>,
    ) -> Result<()> {
        let (config, num_results) = (&self.terms.config, results.len());
        let mut results = results.into_iter().map(|result| result.bytes);
        let mut next = || results.next().unwrap_or_default();
        let operand = |idx: usize| self.operands[idx].bytes;
        match self.terms.verb {
            Verb::Route => return Err(Error::Internal("a route has no rows to pull".into())),
            Verb::Dispatch => {
                let mut receiver = Receiver {
                    place: self.place,
                    num_tokens: self.largest().num_tokens,
                    padding: 0,
                    source: cast(operand(0))?,
                    group,
                };
                if config.weighted {
                    let dtype = float(self.payload().shape)?;
                    with_element!(dtype, E => {
                        receiver.scale::<E>(next(), tasks);
                        if config.with_products {
                            receiver.multiply::<E>(cast(operand(4))?, cast_mut(next())?, tasks);
                        }
                    });
                } else {
                    for part in 0..num_results {
                        receiver.padding = self.terms.padding_of(part);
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
                with_element!(float(self.payload().shape)?, E => if self.terms.verb == Verb::Dot {
                    collector.dot::<E>(cast(operand(2))?, cast_mut(next())?, tasks);
                } else {
                    let weights = config.weighted.then(|| cast(operand(2))).transpose()?;
                    if config.rounds_twice {
                        let like = Rows::of(self.payload(), self.terms.codec())?;
                        collector.sum_by_rank::<E>(weights, like, cast_mut(next())?, tasks);
                    } else {
                        collector.sum::<E>(weights, cast_mut(next())?, tasks);
                    }
                });
            }
        }
        Ok(())
    }

    /// Its sizes, but with the most tokens that any rank may have. An entry of `source` is a rank
    /// times that number, plus a token.
    pub(super) fn largest(&self) -> Sizes {
        let Sizes { num_tokens, top_k } = self.sizes;
        let num_tokens = self.terms.max_tokens.unwrap_or(num_tokens);
        Sizes { num_tokens, top_k }
    }

    /// Its last operand, which gives the dtype and the length of a row.
    fn payload(&self) -> Tensor<'a> {
        self.operands[self.operands.len() - 1]
    }
}
