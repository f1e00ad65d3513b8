//! An operand of the product: stored values, and perhaps a scale for each block of them.

use super::numbers::Numbers;
use crate::core::tensor::Tensor;
use crate::cpu::kernels::cache;
use crate::cpu::kernels::element::{Isa, Sum};
use crate::{Result, ensure};

/// How many scales are widened at a time.
const NUM_SCALES: usize = 64;

/// A stack of matrices. An array of rows is a stack of one.
#[derive(Clone, Copy)]
pub struct Operand<'a> {
    values: Grid<'a>,
    scales: Option<Grid<'a>>,
    /// How many values share a scale along each axis.
    block: [usize; 3],
}

impl<'a> Operand<'a> {
    /// `values` has two axes or three. With scales comes the length of a block along each.
    pub fn new(values: Tensor<'a>, scales: Option<(Tensor<'a>, &[i32])>) -> Result<Self> {
        let mut operand = Self {
            values: Grid::new(values)?,
            scales: None,
            block: [1; 3],
        };
        if let Some((scales, block)) = scales {
            let lens: Vec<_> = block.iter().map(|&len| len.max(1) as usize).collect();
            let (dims, found) = (&values.shape.dims, &scales.shape.dims);
            let counts = dims.iter().zip(&lens).map(|(dim, &len)| dim.div_ceil(len));
            ensure!(
                lens.len() == dims.len()
                    && (values.bytes.is_empty() || counts.eq(found.iter().copied())),
                "{} are not the scales of {} in blocks of {block:?}",
                scales.shape,
                values.shape
            );
            (operand.scales, operand.block) = (Some(Grid::new(scales)?), three_axes(&lens));
        }
        Ok(operand)
    }

    /// The matrix at `idx` in the stack, from `first_row` on.
    pub fn matrix(&'a self, idx: usize, first_row: usize) -> Matrix<'a> {
        Matrix {
            operand: self,
            idx,
            first_row,
        }
    }
}

fn three_axes(dims: &[usize]) -> [usize; 3] {
    let mut all = [1; 3];
    for (to, &dim) in all.iter_mut().rev().zip(dims.iter().rev()) {
        *to = dim;
    }
    all
}

/// An array of three axes.
#[derive(Clone, Copy)]
struct Grid<'a> {
    numbers: Numbers<'a>,
    bytes: &'a [u8],
    bits: usize,
    dims: [usize; 3],
}

impl<'a> Grid<'a> {
    fn new(tensor: Tensor<'a>) -> Result<Self> {
        Ok(Self {
            numbers: Numbers::new(tensor)?,
            bytes: tensor.bytes,
            bits: tensor.shape.dtype.bits(),
            dims: three_axes(&tensor.shape.dims),
        })
    }

    fn position(&self, idx: usize, row: usize, column: usize) -> usize {
        (idx * self.dims[1] + row) * self.dims[2] + column
    }

    #[inline(always)]
    fn prefetch(&self, position: usize, len: usize) {
        let start = self.bytes.as_ptr().wrapping_add(position * self.bits / 8);
        cache::prefetch(start, len * self.bits / 8);
    }
}

/// One matrix of an operand, or its rows from some row on.
#[derive(Clone, Copy)]
pub struct Matrix<'a> {
    operand: &'a Operand<'a>,
    idx: usize,
    first_row: usize,
}

impl<'a> Matrix<'a> {
    /// The operand's numbers, its bytes from this matrix on, and the length of a row.
    pub fn stored(&self) -> (Numbers<'a>, &'a [u8], usize) {
        let values = &self.operand.values;
        let start = self.position(0, 0) * values.bits / 8;
        (values.numbers, &values.bytes[start..], values.dims[2])
    }

    /// How many rows and columns share a scale, if there are scales.
    pub fn block(&self) -> Option<[usize; 2]> {
        let [_, height, width] = self.operand.block;
        self.operand.scales.map(|_| [height, width])
    }

    fn position(&self, row: usize, column: usize) -> usize {
        let values = &self.operand.values;
        values.position(self.idx, self.first_row + row, column)
    }

    /// Starts to fetch `len` values of a row, which the operand need not have.
    #[inline(always)]
    pub fn prefetch(&self, row: usize, column: usize, len: usize) {
        self.operand
            .values
            .prefetch(self.position(row, column), len);
    }

    /// The same for scales.
    pub fn prefetch_scales(&self, row: usize, first_block: usize, len: usize) {
        if let Some((scales, start)) = self.find_scale(row, first_block) {
            scales.prefetch(start, len);
        }
    }

    /// Fills `to` with the scales as they are stored, from that of a row's `first_block` on.
    pub fn read_scales<S: Sum>(&self, isa: Isa, row: usize, first_block: usize, to: &mut [S]) {
        match self.find_scale(row, first_block) {
            Some((scales, start)) => scales.numbers.read(isa, start, to),
            None => to.fill(S::ONE),
        }
    }

    fn find_scale(&self, row: usize, block: usize) -> Option<(&Grid<'a>, usize)> {
        let (scales, [depth, height, _]) = (self.operand.scales.as_ref()?, self.operand.block);
        let (idx, row) = (self.idx / depth, (self.first_row + row) / height);
        Some((scales, scales.position(idx, row, block)))
    }

    /// Whether a row has other scales than the one before it.
    pub fn starts_block(&self, row: usize) -> bool {
        (self.first_row + row).is_multiple_of(self.operand.block[1])
    }

    /// Fills `to` with a row's values from `column` on, without their scales.
    pub fn read_values<S: Sum>(&self, isa: Isa, row: usize, column: usize, to: &mut [S]) {
        let numbers = self.operand.values.numbers;
        numbers.read(isa, self.position(row, column), to);
    }

    /// The same with each value times its scale.
    pub fn read<S: Sum>(&self, isa: Isa, row: usize, column: usize, to: &mut [S]) {
        self.read_values(isa, row, column, to);
        if let Some([_, width]) = self.block() {
            isa.run(
                #[inline(always)]
                |isa| self.scale(isa, row, column, width, to),
            );
        }
    }

    #[inline(always)]
    fn scale<S: Sum>(
        &self,
        isa: Isa,
        row: usize,
        mut column: usize,
        width: usize,
        mut to: &mut [S],
    ) {
        let mut scales = [S::ZERO; NUM_SCALES];
        while !to.is_empty() {
            let (first_block, offset) = (column / width, column % width);
            let scales = &mut scales[..(offset + to.len()).div_ceil(width).min(NUM_SCALES)];
            self.read_scales(isa, row, first_block, scales);
            let len = (scales.len() * width - offset).min(to.len());
            let part;
            (part, to) = to.split_at_mut(len);
            column += len;
            if width == 1 {
                for (value, &scale) in part.iter_mut().zip(&*scales) {
                    *value = *value * scale;
                }
                continue;
            }
            let (first, others) = part.split_at_mut((width - offset).min(len));
            let blocks = std::iter::once(first).chain(others.chunks_mut(width));
            for (block, &scale) in blocks.zip(&*scales) {
                for value in block {
                    *value = *value * scale;
                }
            }
        }
    }
}
