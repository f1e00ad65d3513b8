//! Whole calls on arrays that the host owns, and random operands for them. The GPU's kernels are
//! compared with these.

use bytemuck::Pod;
use fastrand::Rng;
use half::{bf16, f16};

use super::exchange::{Exchange, Part};
use crate::Result;
use crate::core::config::Config;
use crate::core::tensor::{DType, Float, Shape, Tensor, TensorMut};
use crate::core::verb::{Terms, Verb, route_result};

/// An array on the host, aligned for any dtype.
#[derive(Clone)]
pub struct Array {
    /// Its dtype and dimensions.
    pub shape: Shape,
    words: Vec<u64>,
}

/// The arrays of each rank.
pub type PerRank = Vec<Vec<Array>>;

impl Array {
    /// An array of zeros.
    pub fn zeros(shape: Shape) -> Self {
        let words = vec![0; shape.num_bytes().unwrap_or_default().div_ceil(8)];
        Self { shape, words }
    }

    /// An array that holds `values`, which must be of its size.
    pub fn of<T: Pod>(dtype: DType, dims: &[usize], values: &[T]) -> Self {
        let mut array = Self::zeros(Shape::new(dtype, dims));
        array
            .bytes_mut()
            .copy_from_slice(bytemuck::cast_slice(values));
        array
    }

    /// Numbers of many magnitudes, or any bytes for a dtype that is only copied.
    pub fn random(rng: &mut Rng, dtype: DType, dims: &[usize]) -> Self {
        let mut number = || (rng.f64() - 0.5) * f64::from(1 << rng.u32(0..10));
        let numbers = (0..dims.iter().product()).map(|_| number());
        match dtype.float() {
            Some(Float::F16) => Self::of(dtype, dims, &Vec::from_iter(numbers.map(f16::from_f64))),
            Some(Float::Bf16) => {
                Self::of(dtype, dims, &Vec::from_iter(numbers.map(bf16::from_f64)))
            }
            Some(Float::F32) => Self::of(dtype, dims, &Vec::from_iter(numbers.map(|x| x as f32))),
            Some(Float::F64) => Self::of(dtype, dims, &Vec::from_iter(numbers)),
            None => {
                let mut array = Self::zeros(Shape::new(dtype, dims));
                rng.fill(array.bytes_mut());
                array
            }
        }
    }

    /// Its contents.
    pub fn bytes(&self) -> &[u8] {
        &bytemuck::cast_slice(&self.words)[..self.shape.num_bytes().unwrap_or_default()]
    }

    /// Its contents, to write.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        self.tensor_mut().bytes
    }

    /// The array as an operand.
    pub fn tensor(&self) -> Tensor<'_> {
        Tensor {
            shape: &self.shape,
            bytes: self.bytes(),
        }
    }

    /// The array as a result.
    pub fn tensor_mut(&mut self) -> TensorMut<'_> {
        let len = self.bytes().len();
        TensorMut {
            shape: &self.shape,
            bytes: &mut bytemuck::cast_slice_mut(&mut self.words)[..len],
        }
    }

    /// Its elements, which must be of type `T`.
    pub fn values<T: Pod>(&self) -> &[T] {
        bytemuck::cast_slice(self.bytes())
    }
}

/// The operands of a route: ids with repeats and with some that name no expert, and the placement
/// and priorities that the config asks for. If the config has spares or a placement, low ids are
/// more common, so that there is a load to balance.
pub fn random_ids(rng: &mut Rng, config: &Config, num_tokens: usize, top_k: usize) -> PerRank {
    let (planning, mut num_experts) = (config.planning, config.num_experts as i32);
    let table_len = (config.num_ranks * planning.num_placed) as i32;
    let entry = |idx| {
        if idx < num_experts {
            idx
        } else {
            rng.i32(-1..num_experts)
        }
    };
    let mut table = Vec::from_iter((0..table_len).map(entry));
    rng.shuffle(&mut table);
    if table_len > 0 {
        num_experts = num_experts.min(table_len);
    }
    let is_skewed = planning.num_spares + planning.num_placed > 0;
    let mut operands = || {
        let mut per_slot = |draw: &dyn Fn(&mut Rng) -> i32| {
            let values = Vec::from_iter((0..num_tokens * top_k).map(|_| draw(rng)));
            Array::of(DType::I32, &[num_tokens, top_k], &values)
        };
        let mut own = vec![per_slot(&|rng| {
            let end = if is_skewed {
                rng.i32(1..=num_experts)
            } else {
                num_experts
            };
            rng.i32(-1..end)
        })];
        let dims = [config.num_ranks, planning.num_placed];
        own.extend((table_len > 0).then(|| Array::of(DType::I32, &dims, &table)));
        own.extend(
            planning
                .prioritised
                .then(|| per_slot(&|rng| rng.i32(-3..4) << rng.u32(0..30))),
        );
        own
    };
    (0..config.num_ranks).map(|_| operands()).collect()
}

/// Each rank's `source` and `slots` from the results of a route, and then what `rest` gives for it.
pub fn routed(routing: &PerRank, mut rest: impl FnMut(usize) -> Vec<Array>) -> PerRank {
    let operands = |(rank, tables): (usize, &Vec<Array>)| {
        let own = [route_result::SOURCE, route_result::SLOTS].map(|idx| tables[idx].clone());
        own.into_iter().chain(rest(rank)).collect()
    };
    routing.iter().enumerate().map(operands).collect()
}

/// One rank's results, as zeros.
pub fn empty_results(verb: Verb, config: &Config, operands: &[Array]) -> Result<Vec<Array>> {
    let shapes = Vec::from_iter(operands.iter().map(|array| &array.shape));
    let (_, shapes) = verb.result_shapes(config, &shapes)?;
    Ok(shapes.into_iter().map(Array::zeros).collect())
}

/// Makes a call for every rank of one group.
pub fn call(terms: Terms, operands: &PerRank) -> Result<PerRank> {
    let results = operands
        .iter()
        .map(|own| empty_results(terms.verb, &terms.config, own));
    let mut results = results.collect::<Result<PerRank>>()?;
    let parts =
        operands
            .iter()
            .zip(&mut results)
            .enumerate()
            .map(|(device_idx, (operands, results))| Part {
                device_idx,
                operands: operands.iter().map(Array::tensor).collect(),
                results: results.iter_mut().map(Array::tensor_mut).collect(),
            });
    Exchange::run(terms, parts.collect(), None)?;
    Ok(results)
}
