//! The four collective calls, and the operands and results that each takes on every back end.
//!
//! | verb | operands after `place` | results |
//! | --- | --- | --- |
//! | route | `ids`, `placement` if placed, `priority` if prioritised | `group_sizes`, `num_rows`, `demand`, `source`, `expert`, `slots`; and if it reports, `layout`, `totals`, `status` |
//! | dispatch | `source`, `slots`, `weights` if weighted, each `x` | the rows of each `x` |
//! | dispatch with products | `source`, `slots`, `weights`, `x`, `rows` | the rows of `x`; and for each row the product of its token, unweighted, with that row of `rows`, or zero for padding |
//! | combine | `source`, `slots`, `weights` if weighted, `rows` | the sums |
//! | dot | `source`, `slots`, `x`, `rows` | one product per slot: the gradient of the weights |
//!
//! [`Tables`](crate::core::plan::Tables) says what a route's results hold.

use crate::core::codec::{Codec, Quant};
use crate::core::config::{Config, MAX_BUFFER_BYTES, MAX_ROWS, MAX_TOP_K};
use crate::core::tensor::{DType, Float, Shape};
use crate::{Error, Result, ensure};

/// The positions among a route's results of those that its callers on the host pick out.
pub mod route_result {
    /// The position of `num_rows`.
    pub const NUM_ROWS: usize = 1;
    /// The position of `source`.
    pub const SOURCE: usize = 3;
    /// The position of `slots`.
    pub const SLOTS: usize = 5;
}

/// A collective call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verb {
    /// Agrees where every row goes.
    Route,
    /// Sends tokens to their rows.
    Dispatch,
    /// Sums each token's rows.
    Combine,
    /// Multiplies each token with each of its rows.
    Dot,
}

/// The sizes that the config leaves to the operands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sizes {
    /// The tokens of each rank.
    pub num_tokens: usize,
    /// The slots of each token.
    pub top_k: usize,
}

/// All that the ranks of one call must agree on, besides the shapes of their rows.
#[derive(Clone, Debug)]
pub struct Terms {
    /// The verb.
    pub verb: Verb,
    /// The options that a compiled program stores.
    pub config: Config,
    /// Where the ranks differ in their token counts, a bound that they share. It replaces the
    /// count in `source`, which is then `rank * max_tokens + token`.
    pub max_tokens: Option<usize>,
    /// Whether route reads an int32 id past the last expert as "no expert", in place of failing.
    pub skips_bad_ids: bool,
    /// The byte that fills the padding rows of each array of a dispatch. It is zero if not listed.
    pub padding: &'static [u8],
    /// The format in which combine's rows travel, in place of the config's.
    pub quant: Quant,
    /// The caller's own description of the call, or an empty string. If there is one, the ranks
    /// compare it too, and on the CPU a disagreement quotes it.
    pub label: String,
}

impl Terms {
    /// The terms of a call that has only the options of its config.
    pub fn new(verb: Verb, config: Config) -> Self {
        Self {
            verb,
            config,
            max_tokens: None,
            skips_bad_ids: false,
            padding: &[],
            quant: Quant::None,
            label: String::new(),
        }
    }

    /// How floating-point rows are encoded while they travel.
    pub fn codec(&self) -> Option<Codec> {
        match (self.verb, self.quant) {
            (Verb::Route | Verb::Dot, _) => None,
            (_, Quant::None) => self.config.wire.map(Codec::Wire),
            (_, quant) => Some(Codec::Quant(quant)),
        }
    }

    /// The byte that fills the padding rows of the array at position `part` of a dispatch.
    pub fn padding_of(&self, part: usize) -> u8 {
        self.padding.get(part).copied().unwrap_or(0)
    }
}

impl Verb {
    /// The operation, as messages name it.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Route => "moeway.route",
            Self::Dispatch => "moeway.dispatch",
            Self::Combine => "moeway.combine",
            Self::Dot => "moeway's weight gradient",
        }
    }

    /// Checks the shapes of a call: its operands after `place`, and its results.
    pub fn check(self, config: &Config, operands: &[&Shape], results: &[&Shape]) -> Result<Sizes> {
        let (sizes, expected) = self.result_shapes(config, operands)?;
        let (found, wanted) = (results.len(), expected.len());
        ensure!(found == wanted, "there are {found} results, not {wanted}");
        for (found, expected) in results.iter().zip(&expected) {
            expect("a result", found, expected)?;
        }
        Ok(sizes)
    }

    /// Checks the operands after `place`, and gives the shapes of the results.
    pub fn result_shapes(
        self,
        config: &Config,
        operands: &[&Shape],
    ) -> Result<(Sizes, Vec<Shape>)> {
        let int32 = |dims: &[usize]| Shape::new(DType::I32, dims);
        let unexpected = || Error::Invalid(format!("{} operands do not fit", operands.len()));
        let table = operands.get(usize::from(self != Self::Route));
        let sizes = sizes(config, table.ok_or_else(unexpected)?)?;
        let Sizes { num_tokens, top_k } = sizes;
        let (source, slots) = (int32(&[config.capacity]), int32(&[num_tokens, top_k, 2]));

        if self == Self::Route {
            let (ids, planning) = (operands[0], config.planning);
            let layout = int32(&[config.num_ranks, config.num_local_buckets()]);
            let mut rest = operands[1..].iter();
            if planning.num_placed > 0 {
                expect("placement", rest.next().ok_or_else(unexpected)?, &layout)?;
            }
            if planning.prioritised {
                let priority = rest.next().ok_or_else(unexpected)?;
                expect("priority", priority, &int32(&[num_tokens, top_k]))?;
            }
            rest.next().map_or(Ok(()), |_| Err(unexpected()))?;
            ensure!(
                ids.dims.len() == 2
                    && matches!(ids.dtype, DType::I32 | DType::U32 | DType::I64 | DType::U64),
                "expert_ids is {ids}, not a matrix of 32-bit or 64-bit integers"
            );
            let (groups, count) = (int32(&[config.num_local_buckets()]), int32(&[1]));
            let expert = source.clone();
            let mut results = vec![groups, count.clone(), count, source, expert, slots];
            if planning.reports {
                results.extend([layout, int32(&[config.num_queues()]), int32(&[2])]);
            }
            return Ok((sizes, results));
        }

        expect("source", operands[0], &source)?;
        expect("slots", operands[1], &slots)?;
        let per_slot = |rows| -> Result<Shape> {
            let dtype = DType::Float(float(rows)?.accumulator());
            Ok(Shape::new(dtype, &[num_tokens, top_k]))
        };
        let payloads = match operands[2..] {
            [weights, payload, ref others @ ..]
                if config.weighted && others.len() == usize::from(config.with_products) =>
            {
                expect("weights", weights, &per_slot(payload)?)?;
                &operands[3..]
            }
            _ if config.weighted => return Err(unexpected()),
            _ => &operands[2..],
        };
        let results = match (self, payloads) {
            (Self::Dispatch, [x, rows]) if config.with_products => {
                expect("rows", rows, &moved("x", x, num_tokens, config.capacity)?)?;
                let products = Shape::new(per_slot(x)?.dtype, &[config.capacity]);
                vec![(*rows).clone(), products]
            }
            _ if config.with_products => return Err(unexpected()),
            (Self::Dispatch, _) => payloads
                .iter()
                .map(|x| moved("x", x, num_tokens, config.capacity))
                .collect::<Result<_>>()?,
            (Self::Combine, [rows]) => {
                float(rows)?;
                vec![moved("rows", rows, config.capacity, num_tokens)?]
            }
            (Self::Dot, [x, rows]) => {
                expect("rows", rows, &moved("x", x, num_tokens, config.capacity)?)?;
                vec![per_slot(rows)?]
            }
            _ => return Err(unexpected()),
        };
        Ok((sizes, results))
    }
}

/// The dtype of an array that arithmetic is done on.
pub fn float(shape: &Shape) -> Result<Float> {
    shape.dtype.float().ok_or_else(|| {
        Error::Invalid(format!(
            "{shape} is not float16, bfloat16, float32 or float64"
        ))
    })
}

/// Reads the sizes from the first two dimensions of `ids` or `slots`, and checks their limits.
fn sizes(config: &Config, table: &Shape) -> Result<Sizes> {
    let [num_tokens, top_k, ..] = table.dims[..] else {
        return Err(Error::Invalid(format!("{table} is not [tokens, top-k]")));
    };
    ensure!(
        top_k <= MAX_TOP_K,
        "top-k is {top_k}, over the limit of {MAX_TOP_K}"
    );
    ensure!(
        num_tokens.saturating_mul(top_k.max(1) * config.num_ranks) <= MAX_ROWS,
        "{} ranks of {num_tokens} tokens with top-{top_k} are over the limit of {MAX_ROWS} slots",
        config.num_ranks
    );
    Ok(Sizes { num_tokens, top_k })
}

/// Checks that `shape` has `from` rows, and gives the same shape with `to` rows. Both must be
/// within the limit on bytes.
fn moved(name: &str, shape: &Shape, from: usize, to: usize) -> Result<Shape> {
    expect(name, shape, &shape.with_rows(from))?;
    ensure!(
        shape.row_bytes()?.saturating_mul(from.max(to)) <= MAX_BUFFER_BYTES,
        "{} is over the limit of {MAX_BUFFER_BYTES} bytes",
        shape.with_rows(from.max(to))
    );
    Ok(shape.with_rows(to))
}

fn expect(name: &str, found: &Shape, expected: &Shape) -> Result<()> {
    ensure!(found == expected, "{name} is {found}, not {expected}");
    Ok(())
}
