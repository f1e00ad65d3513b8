//! The grouped matrix product for experts with few rows, as in decoding.
//!
//! Reading the matrices is then all the work, so each is read once, in place and in its own
//! dtype. XLA would first copy it.

use super::element::{Element, Isa, Sum};
use super::workers::Tasks;
use crate::core::tensor::{DType, Shape, Tensor, TensorMut, cast, cast_mut};
use crate::core::verb::float;
use crate::{Error, Result, ensure, with_element};

/// The rows and columns of the piece of a matrix that is widened at a time, and stays in cache.
const DEPTH: usize = 8;
const WIDTH: usize = 512;

/// Takes int32 `[groups]` sizes, `[rows, inputs]` and `[groups, inputs, outputs]` weights, and
/// writes `[rows, outputs]`. Both arrays of rows have the dtype that the weights are summed in.
pub fn grouped_matmul(operands: &[Tensor<'_>], results: &mut [TensorMut<'_>]) -> Result<()> {
    let misfit = || Error::Invalid("it takes sizes, rows and weights, and gives rows".into());
    let ([sizes, rows, weights], [out]) = (operands, results) else {
        return Err(misfit());
    };
    let (&[num_rows, _], &[num_groups, num_inputs, num_outputs]) =
        (&rows.shape.dims[..], &weights.shape.dims[..])
    else {
        return Err(misfit());
    };
    let dtype = float(weights.shape)?;
    let rows_of = |len| Shape::new(DType::Float(dtype.accumulator()), &[num_rows, len]);
    ensure!(
        *sizes.shape == Shape::new(DType::I32, &[num_groups])
            && *rows.shape == rows_of(num_inputs)
            && *out.shape == rows_of(num_outputs),
        "{}, {} and {} do not give {}",
        sizes.shape,
        rows.shape,
        weights.shape,
        out.shape
    );
    out.bytes.fill(0);
    if weights.bytes.is_empty() {
        return Ok(());
    }

    with_element!(dtype, E => {
        let (mut rows, mut out) = (cast(rows.bytes)?, cast_mut(out.bytes)?);
        let matrices = cast::<E>(weights.bytes)?.chunks_exact(num_inputs * num_outputs);
        let mut tasks = Tasks::default();
        for (&size, matrix) in cast::<i32>(sizes.bytes)?.iter().zip(matrices) {
            let size = (size.max(0) as usize).min(rows.len() / num_inputs);
            let (group, group_out);
            (group, rows) = rows.split_at(size * num_inputs);
            (group_out, out) = out.split_at_mut(size * num_outputs);
            if size > 0 {
                tasks.push(size_of_val(matrix), move || {
                    add_product(Isa::detect(), group, matrix, num_outputs, group_out);
                    Ok(())
                });
            }
        }
        tasks.run()
    })
}

/// Adds `rows` times `matrix` to `out`. Each sum runs over the inputs in order.
fn add_product<E: Element>(
    isa: Isa,
    rows: &[E::Sum],
    matrix: &[E],
    num_outputs: usize,
    out: &mut [E::Sum],
) {
    let num_inputs = matrix.len() / num_outputs;
    isa.run(
        #[inline(always)]
        |isa| {
            let mut piece = [[E::Sum::ZERO; WIDTH]; DEPTH];
            for (band_idx, band) in matrix.chunks(DEPTH * num_outputs).enumerate() {
                let depth = band.len() / num_outputs;
                piece[depth..].fill([E::Sum::ZERO; WIDTH]);
                for start in (0..num_outputs).step_by(WIDTH) {
                    let width = WIDTH.min(num_outputs - start);
                    for (from, to) in band.chunks_exact(num_outputs).zip(&mut piece) {
                        E::widen_all(isa, &from[start..][..width], &mut to[..width]);
                    }
                    let outs = out.chunks_exact_mut(num_outputs);
                    for (row, out) in rows.chunks_exact(num_inputs).zip(outs) {
                        let mut factors = [E::Sum::ZERO; DEPTH];
                        factors[..depth].copy_from_slice(&row[band_idx * DEPTH..][..depth]);
                        let out = &mut out[start..][..width];
                        for column in 0..width {
                            let mut sum = out[column];
                            for idx in 0..DEPTH {
                                sum = factors[idx].fma(piece[idx][column], sum);
                            }
                            out[column] = sum;
                        }
                    }
                }
            }
        },
    );
}
