//! The grouped matrix product and its two gradients, on operands as they are stored.
//!
//! Every sum runs over its terms in order, with one rounding for each. So the bits depend neither
//! on the instruction set nor on the threads, and without scales not on a group's size either.

mod ahead;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod band;
mod factors;
mod matrix;
mod narrow;
mod numbers;
mod packed;
mod piece;
mod stage;
mod streamed;
mod strip;
mod vector;

use self::matrix::Operand;
use self::piece::{Kernel, Piece, Product, even_share};
use super::element::Isa;
use super::pages;
use super::workers::{self, Tasks};
use crate::core::tensor::{DType, Float, Shape, Tensor, TensorMut, cast};
use crate::core::verb::float;
use crate::{Error, Result, ensure};

/// Which of the three arrays of `rows @ weights = out` a call makes from the other two.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Gives {
    /// `[rows, outputs]`, from `[rows, inputs]` and `[groups, inputs, outputs]`.
    #[default]
    Out,
    /// `[rows, inputs]`, from `[rows, outputs]` and `[groups, inputs, outputs]`.
    Rows,
    /// `[groups, inputs, outputs]`, from `[rows, inputs]` and `[rows, outputs]`.
    Weights,
}

/// What a call says beside its arrays. The default is the plain product.
#[derive(Clone, Debug, Default)]
pub struct Form {
    /// What it computes.
    pub gives: Gives,
    /// For each operand, how many values share a scale along each axis; empty if it has no scales.
    pub blocks: [Vec<i32>; 2],
}

impl Form {
    /// Reads it from a call's attributes.
    pub fn new<'a>(attribute: impl Fn(&str) -> Result<&'a [i32]>) -> Result<Self> {
        let gives = match attribute("gives")? {
            [0] => Gives::Out,
            [1] => Gives::Rows,
            [2] => Gives::Weights,
            other => return Err(Error::Invalid(format!("there is no product {other:?}"))),
        };
        let blocks = [
            attribute("left_block")?.to_vec(),
            attribute("right_block")?.to_vec(),
        ];
        Ok(Self { gives, blocks })
    }
}

/// Takes int32 `[groups]` sizes, the values of two operands and then the scales of those that have
/// some, and writes one result of floats. Sums are float32, unless some array is float64.
pub fn grouped_matmul(
    isa: Isa,
    form: &Form,
    operands: &[Tensor<'_>],
    results: &mut [TensorMut<'_>],
) -> Result<()> {
    let misfit = || {
        Error::Invalid("it takes sizes, two operands and their scales, and gives one result".into())
    };
    let ([sizes, left, right, scales @ ..], [out]) = (operands, results) else {
        return Err(misfit());
    };
    let [num_rows, depth, height, width] = measure(
        form.gives,
        [sizes.shape, left.shape, right.shape, out.shape],
    )?;
    let mut scales = scales.iter().copied();
    let mut operand = |values, block: &[i32]| match block {
        [] => Operand::new(values, None),
        _ => Operand::new(values, Some((scales.next().ok_or_else(misfit)?, block))),
    };
    let (left, right) = (
        operand(*left, &form.blocks[0])?,
        operand(*right, &form.blocks[1])?,
    );
    let dtype = float(out.shape)?;
    let is_double = dtype == Float::F64
        || operands
            .iter()
            .any(|it| it.shape.dtype.float() == Some(Float::F64));
    if out.bytes.is_empty() {
        return Ok(());
    }
    pages::prefer_huge(out.bytes);

    let sizes = cast::<i32>(sizes.bytes)?;
    let num_busy = sizes.iter().filter(|&&size| size > 0).count();
    let mut plan = Plan {
        isa,
        dtype,
        is_double,
        width,
        num_busy,
        tasks: Tasks::default(),
    };
    let row_bytes = plan.row_bytes();
    let (mut first_row, mut rest) = (0, &mut *out.bytes);
    for (group, &size) in sizes.iter().enumerate() {
        let size = (size.max(0) as usize).min(num_rows - first_row);
        let (height, depth, right) = match form.gives {
            Gives::Weights => (height, size, right.matrix(0, first_row)),
            _ => (size, depth, right.matrix(group, 0)),
        };
        let product = Product {
            left: left.matrix(0, first_row),
            right,
            is_left_transposed: form.gives == Gives::Weights,
            is_right_transposed: form.gives == Gives::Rows,
            depth,
        };
        let result;
        (result, rest) = rest.split_at_mut(height * row_bytes);
        plan.add(product, result);
        first_row += size;
    }
    pages::zero(rest);
    plan.tasks.run()
}

/// Checks the shapes of the sizes, the operands and the result. It gives the number of rows, the
/// columns of the left operand, and the rows and columns of a matrix of the result.
fn measure(gives: Gives, [sizes, left, right, out]: [&Shape; 4]) -> Result<[usize; 4]> {
    let (rows, weights, outs) = match gives {
        Gives::Out => (left, right, out),
        Gives::Rows => (out, right, left),
        Gives::Weights => (left, out, right),
    };
    let num_rows = rows.dims.first().copied().unwrap_or(0);
    ensure!(
        matches!(weights.dims[..], [num_groups, num_inputs, num_outputs]
            if *sizes == Shape::new(DType::I32, &[num_groups])
                && rows.dims == [num_rows, num_inputs]
                && outs.dims == [num_rows, num_outputs]),
        "{sizes}, {left} and {right} do not give {out}"
    );
    let matrix = &out.dims[out.dims.len() - 2..];
    Ok([num_rows, left.dims[1], matrix[0], matrix[1]])
}

/// The tasks of a call.
struct Plan<'a> {
    isa: Isa,
    dtype: Float,
    is_double: bool,
    /// The columns of the result.
    width: usize,
    /// About how many groups have rows.
    num_busy: usize,
    tasks: Tasks<'a>,
}

impl<'a> Plan<'a> {
    fn row_bytes(&self) -> usize {
        self.width * DType::Float(self.dtype).bits() / 8
    }

    /// Cuts one group's result into pieces, and adds a task for each.
    fn add(&mut self, product: Product<'a>, result: &'a mut [u8]) {
        let Self {
            isa, dtype, width, ..
        } = *self;
        let row_bytes = self.row_bytes();
        let height = result.len() / row_bytes;
        if height == 0 || product.depth == 0 {
            return pages::zero(result);
        }
        let streaming = streamed::kernel(&product).filter(|_| height <= streamed::HEIGHT);
        let (kernel, most_columns): (Kernel, _) = if self.is_double {
            (packed::multiply::<f64, 8>, packed::WIDTH)
        } else if let Some(kernel) = streaming {
            // Whole rows are read fastest, so they are cut only to give every thread some work.
            let share = width.div_ceil((2 * workers::num_threads()).div_ceil(self.num_busy));
            (kernel, share.clamp(packed::WIDTH, streamed::AREA / height))
        } else if isa.is_avx512() {
            (packed::multiply::<f32, 64>, packed::WIDTH)
        } else {
            (packed::multiply::<f32, 16>, packed::WIDTH)
        };
        // Pieces are cut between tiles, of which a band's are the widest.
        let piece_width = even_share(width, most_columns).next_multiple_of(band::COLUMNS);
        let piece_height = even_share(height, packed::HEIGHT);

        for (idx, band) in result.chunks_mut(piece_height * row_bytes).enumerate() {
            let cut = |row: &'a mut [u8]| row.chunks_mut(piece_width * (row_bytes / width));
            let mut rows: Vec<_> = band.chunks_mut(row_bytes).map(cut).collect();
            for first_column in (0..width).step_by(piece_width) {
                let mut piece = Piece {
                    first_row: idx * piece_height,
                    first_column,
                    width: piece_width.min(width - first_column),
                    dtype,
                    rows: rows.iter_mut().filter_map(Iterator::next).collect(),
                };
                // A byte is copied in about the time of four multiplications.
                let cost = product.depth * piece.width * piece.rows.len().div_ceil(4);
                self.tasks.push(cost, move || {
                    // An exchange that overlaps this product waits for a turn on the same helpers.
                    rayon_core::yield_now();
                    kernel(isa, &product, &mut piece)
                });
            }
        }
    }
}
