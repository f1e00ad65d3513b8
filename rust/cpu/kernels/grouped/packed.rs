//! The product for many rows, where arithmetic is all the work.
//!
//! Blocks of both operands are widened into the order in which a tile of sums, held in registers,
//! reads them. So no more than a block of an operand is ever wide.

use super::matrix::Matrix;
use super::numbers::RUN;
use super::piece::{Piece, Product, even_share, with_scratch};
use crate::Result;
use crate::cpu::kernels::cache;
use crate::cpu::kernels::element::{Isa, Sum};

/// The most rows and columns of a piece.
pub const HEIGHT: usize = 528;
pub const WIDTH: usize = 256;
/// The terms of each sum that a block holds. A block of the right operand fits in the L2 cache.
const DEPTH: usize = 352;
/// The rows of a tile. Its sums take 12 of AVX2's 16 registers, or 24 of AVX-512's 32.
const TILE_ROWS: usize = 6;
/// The rows of a block of a transposed left operand.
const BLOCK_ROWS: usize = 16 * TILE_ROWS;
/// How many rows ahead of their reader an operand's rows are fetched.
const AHEAD: usize = 6;

/// Computes a piece in tiles of `COLUMNS` columns, which should be two vectors, or four of AVX-512.
pub fn multiply<S: Sum, const COLUMNS: usize>(
    isa: Isa,
    product: &Product<'_>,
    piece: &mut Piece<'_>,
) -> Result<()> {
    let (height, width) = (piece.rows.len(), piece.width.next_multiple_of(COLUMNS));
    // A product of one block needs each row of tiles only until it has been written.
    let num_kept = if product.depth > DEPTH { height } else { 1 };
    let num_sums = num_kept.next_multiple_of(TILE_ROWS) * width;
    let lens = [
        BLOCK_ROWS * DEPTH,
        DEPTH * width,
        num_sums,
        COLUMNS * DEPTH.max(WIDTH),
    ];
    with_scratch::<S, _, _>(lens, |[left, right, sums, lines]| {
        let step = even_share(product.depth, DEPTH).next_multiple_of(RUN);
        for start in (0..product.depth).step_by(step) {
            let depth = step.min(product.depth - start);
            let is_last = start + depth == product.depth;
            let right = &mut right.as_chunks_mut::<COLUMNS>().0[..width / COLUMNS * depth];
            let (column, len) = (piece.first_column, piece.width);
            match product.is_right_transposed {
                true => pack_rows(
                    isa,
                    product.right,
                    [column, start],
                    [len, depth],
                    lines,
                    right,
                ),
                false => pack_columns(
                    isa,
                    product.right,
                    [start, column],
                    [depth, len],
                    lines,
                    right,
                ),
            }

            for row in (0..height).step_by(TILE_ROWS) {
                let (first, num_rows) = (piece.first_row + row, TILE_ROWS.min(height - row));
                let sums = &mut sums[row * width % num_sums..][..TILE_ROWS * width];
                let tiles = Tiles {
                    right,
                    depth,
                    num_rows,
                    is_first: start == 0,
                };
                if is_last {
                    for to in &piece.rows[row..][..num_rows] {
                        cache::prefetch_from(to, 0);
                    }
                }
                if product.is_left_transposed {
                    let strips = left.as_chunks_mut::<TILE_ROWS>().0;
                    if row % BLOCK_ROWS == 0 {
                        let shape = [depth, BLOCK_ROWS.min(height - row)];
                        pack_columns(isa, product.left, [start, first], shape, lines, strips);
                    }
                    let strip = &strips[row % BLOCK_ROWS / TILE_ROWS * depth..]
                        .as_chunks::<DEPTH>()
                        .0[0];
                    tiles.add(
                        isa,
                        sums,
                        #[inline(always)]
                        move |row, term| strip[term][row],
                    );
                } else {
                    let rows = &mut left
                        .as_chunks_mut::<DEPTH>()
                        .0
                        .as_chunks_mut::<TILE_ROWS>()
                        .0[0];
                    for (idx, to) in rows[..num_rows].iter_mut().enumerate() {
                        product.left.read(isa, first + idx, start, &mut to[..depth]);
                        product.left.prefetch(first + idx + TILE_ROWS, start, depth);
                    }
                    tiles.add(
                        isa,
                        sums,
                        #[inline(always)]
                        move |row, term| rows[row][term],
                    );
                }
                if is_last {
                    for (idx, sums) in sums.chunks_exact(width).take(num_rows).enumerate() {
                        piece.write(isa, row + idx, sums)?;
                    }
                }
            }
        }
        Ok(())
    })
}

/// Widens the block of `shape` at `[row, column]` into strips of `N` of its columns. The last strip
/// is filled with zeros.
fn pack_columns<S: Sum, const N: usize>(
    isa: Isa,
    matrix: Matrix<'_>,
    [row, column]: [usize; 2],
    [height, width]: [usize; 2],
    lines: &mut [S],
    strips: &mut [[S; N]],
) {
    let (line, scales) = lines.split_at_mut(width.next_multiple_of(N));
    let (scales, rows_share_scales) = (
        &mut scales[..width],
        matches!(matrix.block(), Some([height, 1]) if height > 1),
    );
    line[width..].fill(S::ZERO);
    isa.run(
        #[inline(always)]
        |isa| {
            for idx in 0..height {
                matrix.prefetch(row + idx + AHEAD, column, width);
                if rows_share_scales {
                    if idx == 0 || matrix.starts_block(row + idx) {
                        matrix.read_scales(isa, row + idx, column, scales);
                    }
                    matrix.read_values(isa, row + idx, column, &mut line[..width]);
                    for (value, &scale) in line.iter_mut().zip(&*scales) {
                        *value = *value * scale;
                    }
                } else {
                    matrix.read(isa, row + idx, column, &mut line[..width]);
                }
                for (strip_idx, part) in line.as_chunks::<N>().0.iter().enumerate() {
                    strips[strip_idx * height + idx] = *part;
                }
            }
        },
    );
}

/// The same for the block's transpose, so each strip holds `N` of its rows.
fn pack_rows<S: Sum, const N: usize>(
    isa: Isa,
    matrix: Matrix<'_>,
    [row, column]: [usize; 2],
    [height, width]: [usize; 2],
    lines: &mut [S],
    strips: &mut [[S; N]],
) {
    let lines = &mut lines.as_chunks_mut::<DEPTH>().0[..N];
    for (first, strip) in (0..height).step_by(N).zip(strips.chunks_exact_mut(width)) {
        for (idx, line) in (first..).zip(&mut *lines) {
            if idx < height {
                matrix.prefetch(row + idx + N, column, width);
                matrix.read(isa, row + idx, column, &mut line[..width]);
            } else {
                line.fill(S::ZERO);
            }
        }
        isa.run(
            #[inline(always)]
            |_| {
                for (term, to) in (0..DEPTH).zip(strip) {
                    for idx in 0..N {
                        to[idx] = lines[idx][term];
                    }
                }
            },
        );
    }
}

/// A row of tiles, and the block of the right operand that they are multiplied by.
struct Tiles<'a, S, const COLUMNS: usize> {
    right: &'a [[S; COLUMNS]],
    depth: usize,
    num_rows: usize,
    /// Whether the sums start here, and hold garbage.
    is_first: bool,
}

impl<S: Sum, const COLUMNS: usize> Tiles<'_, S, COLUMNS> {
    /// Adds the block's terms to `sums`. `left` gives the factor of a row and a term.
    #[inline(never)]
    fn add(&self, isa: Isa, sums: &mut [S], left: impl Fn(usize, usize) -> S) {
        isa.run(
            #[inline(always)]
            |_| match self.num_rows {
                ..=2 => self.add_rows::<2>(sums, left),
                3 | 4 => self.add_rows::<4>(sums, left),
                _ => self.add_rows::<TILE_ROWS>(sums, left),
            },
        );
    }

    #[inline(always)]
    fn add_rows<const ROWS: usize>(&self, sums: &mut [S], left: impl Fn(usize, usize) -> S) {
        let sums = sums.as_chunks_mut::<COLUMNS>().0;
        let num_tiles = sums.len() / TILE_ROWS;
        for (tile_idx, strip) in self.right.chunks_exact(self.depth).enumerate() {
            let mut tile = [[S::ZERO; COLUMNS]; ROWS];
            if !self.is_first {
                for row in 0..ROWS {
                    tile[row] = sums[row * num_tiles + tile_idx];
                }
            }
            // With arrays of a fixed length on both sides, this loop checks no index.
            for (term, &right) in (0..DEPTH).zip(strip) {
                for (row, sums) in tile.iter_mut().enumerate() {
                    let factor = left(row, term);
                    for column in 0..COLUMNS {
                        sums[column] = factor.fma(right[column], sums[column]);
                    }
                }
            }
            for row in 0..ROWS {
                sums[row * num_tiles + tile_idx] = tile[row];
            }
        }
    }
}
