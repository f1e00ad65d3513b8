//! The part of a result that one task computes, and the memory that it does so in.

use std::cell::RefCell;

use super::matrix::Matrix;
use crate::core::tensor::{Float, cast_mut};
use crate::cpu::kernels::cache::{LINE, Room};
use crate::cpu::kernels::element::{Element, Isa, Sum};
use crate::{Result, with_element};

/// Computes a piece of a product.
pub type Kernel = fn(Isa, &Product<'_>, &mut Piece<'_>) -> Result<()>;

/// The product of two matrices, of which at most one is stored as its transpose.
#[derive(Clone, Copy)]
pub struct Product<'a> {
    pub left: Matrix<'a>,
    pub right: Matrix<'a>,
    pub is_left_transposed: bool,
    pub is_right_transposed: bool,
    /// The number of terms in each sum. It is not zero.
    pub depth: usize,
}

/// A rectangle of a product's result.
pub struct Piece<'a> {
    pub first_row: usize,
    pub first_column: usize,
    pub width: usize,
    pub dtype: Float,
    /// The bytes of each of its rows.
    pub rows: Vec<&'a mut [u8]>,
}

impl Piece<'_> {
    /// Rounds the first `width` of `sums` into one of its rows.
    pub fn write<S: Sum>(&mut self, isa: Isa, row: usize, sums: &[S]) -> Result<()> {
        let sums = &sums[..self.width];
        with_element!(self.dtype, E => {
            let to = cast_mut::<E>(self.rows[row])?;
            isa.run(
                #[inline(always)]
                |isa| match size_of::<S>() == size_of::<<E as Element>::Sum>() {
                    true => E::narrow_all(isa, bytemuck::cast_slice(sums), to),
                    false => {
                        for (to, sum) in to.iter_mut().zip(sums) {
                            *to = E::narrow(Sum::from_f32(sum.to_f32()));
                        }
                    }
                },
            );
        });
        Ok(())
    }
}

/// Lends `work` arrays of the given lengths, which hold garbage and start on cache lines.
///
/// Each thread keeps the memory, since fresh pages would cost a small task more than its work.
pub fn with_scratch<S: Sum, T, const N: usize>(
    lens: [usize; N],
    work: impl FnOnce([&mut [S]; N]) -> T,
) -> T {
    thread_local!(static SCRATCH: RefCell<Room> = RefCell::default());

    let num_bytes = |len: usize| (len * size_of::<S>()).next_multiple_of(LINE);
    SCRATCH.with_borrow_mut(|room| {
        let mut rest = room.take(lens.into_iter().map(num_bytes).sum());
        work(lens.map(|len| {
            let array;
            (array, rest) = std::mem::take(&mut rest).split_at_mut(num_bytes(len));
            &mut bytemuck::cast_slice_mut(array)[..len]
        }))
    })
}

/// The length of the fewest equal parts of `len` that are no longer than `most`.
pub fn even_share(len: usize, most: usize) -> usize {
    len.div_ceil(len.div_ceil(most))
}
