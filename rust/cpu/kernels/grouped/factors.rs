//! What the terms of each band are multiplied by: the left operand, and scales that lie along rows.

use std::ops::Range;

use bytemuck::{Zeroable, cast};

use super::band::{COLUMNS, DEPTH, Factors, Strided};
use super::matrix::Matrix;
use super::numbers::RUN;
use super::piece::{Piece, Product};
use super::vector::{LANES, Vector};
use crate::cpu::kernels::element::Isa;

/// How the scales of the right operand cut each of its rows. Without such scales a row is one block.
pub struct Blocks {
    has_scales: bool,
    len: usize,
    num_in_row: usize,
    /// Those that the piece meets.
    own: Range<usize>,
}

impl Blocks {
    pub fn of(matrix: Matrix<'_>, piece: &Piece<'_>) -> Self {
        let (_, _, row_len) = matrix.stored();
        let width = matrix.block().map(|[_, width]| width).filter(|&it| it > 1);
        let len = width.unwrap_or(row_len);
        Self {
            has_scales: width.is_some(),
            len,
            num_in_row: row_len.div_ceil(len),
            own: piece.first_column / len..(piece.first_column + piece.width).div_ceil(len),
        }
    }

    /// For each run of the piece's tiles, where the factors of its block begin.
    pub fn factor_offsets(&self, piece: &Piece<'_>) -> Vec<usize> {
        let starts = (0..piece.width.next_multiple_of(COLUMNS)).step_by(RUN);
        let columns = starts.map(|start| piece.first_column + start.min(piece.width - 1));
        Vec::from_iter(columns.map(|it| (it / self.len - self.own.start) * piece.rows.len()))
    }

    /// The lengths of the arrays that [`Maker::new`] needs.
    pub fn scratch_lens(&self, height: usize, depth: usize) -> [usize; 4] {
        [
            height * depth,
            height * DEPTH,
            self.own.len().next_multiple_of(LANES) * height * DEPTH,
            DEPTH * self.num_in_row + LANES,
        ]
    }
}

/// Makes the factors of one band after another.
pub struct Maker<'a> {
    product: &'a Product<'a>,
    blocks: Blocks,
    /// The piece's rows of the left operand.
    rows: &'a [f32],
    /// `[rows]`, without scales.
    plain: &'a mut [Factors],
    /// `[own blocks, rows]`, with them.
    scaled: &'a mut [Factors],
    /// `[terms, blocks in a row]`.
    scales: &'a mut [f32],
}

impl<'a> Maker<'a> {
    pub fn new(
        isa: Isa,
        product: &'a Product<'a>,
        first_row: usize,
        blocks: Blocks,
        [rows, plain, scaled, scales]: [&'a mut [f32]; 4],
    ) -> Self {
        for (idx, row) in rows.chunks_exact_mut(product.depth).enumerate() {
            product.left.read(isa, first_row + idx, 0, row);
        }
        // Nobody reads what is made of the spare places, but a subnormal there would be slow.
        plain.fill(0.0);
        scales.fill(0.0);
        Self {
            product,
            blocks,
            rows,
            plain: plain.as_chunks_mut().0,
            scaled: scaled.as_chunks_mut().0,
            scales,
        }
    }

    /// `[own blocks, rows]` of factors, for the band with these terms.
    pub fn make(&mut self, isa: Isa, terms: Range<usize>) -> &[Factors] {
        let rows = self.rows.chunks_exact(self.product.depth);
        for (to, row) in self.plain.iter_mut().zip(rows) {
            to[..terms.len()].copy_from_slice(&row[terms.clone()]);
        }
        if !self.blocks.has_scales {
            return self.plain;
        }
        let (matrix, num_blocks) = (self.product.right, self.blocks.num_in_row);
        let scales = &mut self.scales[..terms.len() * num_blocks];
        matrix.prefetch_scales(terms.start + 2 * DEPTH, 0, scales.len());
        matrix.read_scales(isa, terms.start, 0, scales);
        isa.run(
            #[inline(always)]
            |isa| self.scale(isa, terms.len().min(DEPTH)),
        );
        self.scaled
    }

    /// Fills `scaled`, from squares of the scales of a vector of terms in a vector of blocks.
    #[inline(always)]
    fn scale(&mut self, isa: Isa, num_terms: usize) {
        let height = self.plain.len();
        for (idx, scaled) in self.scaled.chunks_exact_mut(LANES * height).enumerate() {
            let scales = &self.scales[self.blocks.own.start + idx * LANES..];
            let scales = Strided::<_, LANES>::new(scales, self.blocks.num_in_row, DEPTH);
            for part in 0..num_terms.div_ceil(LANES) {
                let mut by_term = [Vector::zeroed(); LANES];
                for (lane, to) in by_term.iter_mut().enumerate() {
                    *to = cast(*scales.get(part * LANES + lane));
                }
                let by_block = Vector::transpose(isa, by_term);
                for (row, plain) in self.plain.iter().enumerate() {
                    let plain = cast(plain.as_chunks::<LANES>().0[part]);
                    for (block, &scales) in by_block.iter().enumerate() {
                        // Adding a negative zero changes no product, not even a zero.
                        let product = scales.fma(isa, plain, Vector::splat(isa, -0.0));
                        let to = scaled[block * height + row].as_chunks_mut::<LANES>().0;
                        to[part] = cast(product);
                    }
                }
            }
        }
    }
}
