//! The inner loops of the streamed product: a few rows of a matrix, added to rows of sums.

use std::array;

use half::f16;

use super::numbers::{Fp8, Plain, RUN};
use crate::cpu::kernels::cache;
use crate::cpu::kernels::element::Isa;

/// The most rows of the matrix that are read side by side.
pub const DEPTH: usize = 32;
/// The most that the loops for other instruction sets than AVX-512 read side by side.
const SHALLOW_DEPTH: usize = 16;
/// A *block* is the columns that share a scale. This many blocks have their factors side by side.
pub const SET: usize = 8;

/// The rows of a whole band.
///
/// AVX-512 takes a whole cache line of each row at once. The other loops come back to a line, so the
/// lines of their rows must not push each other out of the L1 cache.
#[inline(always)]
pub fn whole_depth<T>(isa: Isa) -> usize {
    match size_of::<T>() {
        _ if isa.is_avx512() => DEPTH,
        1 => SHALLOW_DEPTH,
        _ => SHALLOW_DEPTH / 2,
    }
}

/// Some columns of up to [`DEPTH`] rows of a matrix, and what they are multiplied by.
#[derive(Clone, Copy)]
pub struct Band<'a, T> {
    /// From its first value on.
    pub values: &'a [T],
    pub row_len: usize,
    pub depth: usize,
    pub width: usize,
    /// The rows of sums.
    pub height: usize,
    /// `[DEPTH, sets of blocks, height, SET]`. So the factors for the rows of sums lie a constant way
    /// apart, and yet a whole set of them is made with one multiplication.
    pub factors: &'a [f32],
    /// For each run of columns, where its factor for the first term and row is.
    pub factor_offsets: &'a [usize],
}

/// `[runs of columns, rows]`: the sums of one run of columns lie together.
pub type Sums = [[f32; RUN]];

impl<T: Plain> Band<'_, T> {
    /// Adds its terms to `sums`.
    pub fn add(&self, isa: Isa, sums: &mut Sums) {
        isa.run(
            #[inline(always)]
            |isa| {
                let mut cursor = [0; 2];
                for run_idx in 0..self.width / RUN {
                    self.fetch_next_band(isa, &mut cursor);
                    let runs = Strided::<_, RUN>::new(
                        &self.values[run_idx * RUN..],
                        self.row_len,
                        self.depth,
                    );
                    self.add_run(isa, run_idx, runs, sums, |_| {});
                }
                self.add_rest(sums, T::widen);
            },
        );
    }
}

impl<T: Fp8> Band<'_, T> {
    /// The same for floats of 8 bits. Their terms lack a factor of [`Fp8::UNIT`].
    ///
    /// They go through float16 in the L1 cache, from where Zen 3 widens them twice as fast as from
    /// registers. Each run is put there while the one before it is added, so no load waits for it.
    pub fn add_fp8(&self, isa: Isa, sums: &mut Sums) {
        isa.run(
            #[inline(always)]
            |isa| match (self.depth, self.height) {
                // With so few rows a run's bookkeeping counts, and constants remove most of it.
                (SHALLOW_DEPTH, 1) => Self {
                    depth: SHALLOW_DEPTH,
                    height: 1,
                    ..*self
                }
                .add_staged(isa, sums),
                (SHALLOW_DEPTH, 2) => Self {
                    depth: SHALLOW_DEPTH,
                    height: 2,
                    ..*self
                }
                .add_staged(isa, sums),
                _ => self.add_staged(isa, sums),
            },
        );
    }

    #[inline(always)]
    fn add_staged(&self, isa: Isa, sums: &mut Sums) {
        #[derive(Clone, Copy)]
        #[repr(align(64))]
        struct Halves([[f16; RUN]; SHALLOW_DEPTH]);

        let [mut current, mut next] = [Halves([[f16::ZERO; RUN]; SHALLOW_DEPTH]); 2];
        let (mut current, mut next) = (&mut current.0, &mut next.0);
        let (num_runs, mut cursor) = (self.width / RUN, [0; 2]);
        for run_idx in 0..num_runs {
            if run_idx == 0 {
                let first = Strided::<_, RUN>::new(self.values, self.row_len, self.depth);
                for (term, to) in current[..self.depth].iter_mut().enumerate() {
                    *to = T::run_to_f16(first.get(term));
                }
            }
            self.fetch_next_band(isa, &mut cursor);
            let start = (run_idx + 1).min(num_runs - 1) * RUN;
            let coming = Strided::<_, RUN>::new(&self.values[start..], self.row_len, self.depth);
            let runs = Strided::<_, RUN>::new(current.as_flattened(), RUN, self.depth);
            self.add_run(
                isa,
                run_idx,
                runs,
                sums,
                #[inline(always)]
                |term| {
                    next[term] = T::run_to_f16(coming.get(term));
                },
            );
            (current, next) = (next, current);
        }
        self.add_rest(sums, |value| value.to_f16().to_f32_const());
    }
}

impl<'a, T: Copy> Band<'a, T> {
    /// Starts to fetch as much of the next band as a run of this one holds. It goes along the rows,
    /// which memory serves faster than columns. `cursor` is the row and the column that are next.
    #[inline(always)]
    fn fetch_next_band(&self, isa: Isa, cursor: &mut [usize; 2]) {
        let ([row, column], depth) = (cursor, whole_depth::<T>(isa));
        let start = self
            .values
            .as_ptr()
            .wrapping_add((depth + *row) * self.row_len + *column);
        cache::prefetch(start.cast(), depth * RUN * size_of::<T>());
        *column += depth * RUN;
        while *column >= self.width {
            (*row, *column) = (*row + 1, *column - self.width);
        }
    }

    /// Adds a whole run of columns to every row of sums. `meanwhile` runs once for each term.
    #[inline(always)]
    fn add_run<U: Plain>(
        &self,
        isa: Isa,
        run_idx: usize,
        runs: Strided<'_, U>,
        sums: &mut Sums,
        meanwhile: impl FnMut(usize),
    ) {
        let sums = &mut sums[run_idx * self.height..][..self.height];
        // The sums of two rows, and the values that they share, fill AVX2's registers.
        let (pairs, last) = sums.as_chunks_mut::<2>();
        let num_done = match (last, &mut *pairs) {
            ([last], _) => {
                self.add_tile(
                    isa,
                    self.height - 1,
                    run_idx,
                    runs,
                    array::from_mut(last),
                    meanwhile,
                );
                0
            }
            (_, [first, ..]) => {
                self.add_tile(isa, 0, run_idx, runs, first, meanwhile);
                1
            }
            _ => return,
        };
        for (idx, pair) in pairs.iter_mut().enumerate().skip(num_done) {
            self.add_tile(isa, 2 * idx, run_idx, runs, pair, |_| {});
        }
    }

    #[inline(always)]
    fn add_tile<U: Plain, const ROWS: usize>(
        &self,
        isa: Isa,
        first_row: usize,
        run_idx: usize,
        runs: Strided<'_, U>,
        sums: &mut [[f32; RUN]; ROWS],
        mut meanwhile: impl FnMut(usize),
    ) {
        let (factors, mut tile) = (self.factors_of::<ROWS>(run_idx, first_row), *sums);
        for term in 0..runs.depth.min(DEPTH) {
            meanwhile(term);
            let wide = U::widen_run(isa, runs.get(term));
            for (row, sums) in tile.iter_mut().enumerate() {
                let factor = factors.get(term, row);
                for idx in 0..RUN {
                    sums[idx] = factor.mul_add(wide[idx], sums[idx]);
                }
            }
        }
        *sums = tile;
    }

    /// The factors of a run of columns, for `ROWS` rows of sums.
    #[inline(always)]
    pub fn factors_of<const ROWS: usize>(
        &self,
        run_idx: usize,
        first_row: usize,
    ) -> Factors<'a, ROWS> {
        let stride = self.factors.len() / DEPTH;
        let from_first = &self.factors[self.factor_offsets[run_idx] + first_row * SET..];
        Factors {
            values: &from_first[..=(DEPTH - 1) * stride + (ROWS - 1) * SET],
            stride,
        }
    }

    /// The columns after the last whole run.
    #[inline(always)]
    fn add_rest(&self, sums: &mut Sums, widen: impl Fn(T) -> f32) {
        let (run_idx, len) = (self.width / RUN, self.width % RUN);
        for (row, sums) in sums[run_idx * self.height..].iter_mut().enumerate() {
            for term in 0..self.depth {
                let factor = self.factors_of::<1>(run_idx, row).get(term, 0);
                let values = &self.values[term * self.row_len + run_idx * RUN..][..len];
                for (sum, &value) in sums.iter_mut().zip(values) {
                    *sum = factor.mul_add(widen(value), *sum);
                }
            }
        }
    }
}

/// A factor for each of [`DEPTH`] terms and `ROWS` rows. The bounds are checked once, outside the
/// inner loop.
#[derive(Clone, Copy)]
pub struct Factors<'a, const ROWS: usize> {
    values: &'a [f32],
    stride: usize,
}

impl<const ROWS: usize> Factors<'_, ROWS> {
    #[inline(always)]
    pub fn get(&self, term: usize, row: usize) -> f32 {
        assert!(term < DEPTH && row < ROWS);
        // SAFETY: `factors_of` has seen that `values` reaches the last term of the last row.
        unsafe { *self.values.get_unchecked(term * self.stride + row * SET) }
    }
}

/// The first `LEN` values of each of some rows. The bounds are checked once, outside the inner loop.
#[derive(Clone, Copy)]
pub struct Strided<'a, T, const LEN: usize = RUN> {
    values: &'a [T],
    row_len: usize,
    depth: usize,
}

impl<'a, T, const LEN: usize> Strided<'a, T, LEN> {
    #[inline(always)]
    pub fn new(values: &'a [T], row_len: usize, depth: usize) -> Self {
        let values = &values[..(depth - 1) * row_len + LEN];
        Self {
            values,
            row_len,
            depth,
        }
    }

    #[inline(always)]
    pub fn get(&self, row: usize) -> &'a [T; LEN] {
        assert!(row < self.depth);
        // SAFETY: `new` has seen that `values` holds `LEN` values of each of `depth` rows.
        unsafe { &*self.values.as_ptr().add(row * self.row_len).cast() }
    }
}
