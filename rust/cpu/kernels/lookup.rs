//! Rounds bfloat16 rows to a wire format by table, in a quarter of the time that arithmetic takes.
//!
//! Doubling a whole block doubles its result. So what becomes of a value depends only on the seven
//! mantissa bits of the block's largest magnitude, and on how far below that the value lies. For
//! each such mantissa the result is a staircase with few steps, which byte shuffles can look up
//! for 32 values at once. The tables are made by running the arithmetic, so the bits are the same.

use std::arch::x86_64::*;
use std::array;
use std::sync::OnceLock;

use bytemuck::cast;
use half::bf16;

use super::cache;
use crate::core::codec::Wire;

/// What the bits of a bfloat16 gain when it doubles.
const BINADE: u16 = 128;
/// The largest magnitudes for which nothing underflows or overflows.
const USUAL: std::ops::Range<u16> = 32 * BINADE..240 * BINADE;
/// In 8 bits, a value within this of the largest is normal, so it rounds alike in every binade.
const NORMAL_DEPTH: u16 = 14 * BINADE;
/// In 4 bits, a value this far below the largest rounds to zero.
const ZERO_DEPTH: u16 = 680;
/// A depth times this has its bucket in the high byte.
const STRETCH: u16 = 6;
/// The values whose blocks' largest magnitudes are found together.
const RUN_LEN: usize = 1024;

/// The arithmetic on one block, or on the short end of a row.
pub type Exact<'a> = &'a dyn Fn(&[bf16], &mut [bf16]);

/// A staircase over 16 buckets, none of which holds more than one edge.
#[derive(Clone, Copy, Default)]
#[repr(align(64))]
struct Stairs {
    /// For each bucket, its step and the place of its edge, in the form that the kernel takes.
    buckets: [[u8; 16]; 2],
    /// The low and the high byte of each step's result.
    results: [[u8; 16]; 2],
}

type Tables = [Stairs; BINADE as usize];

/// Writes what `exact` would make of each block of `row`.
#[target_feature(enable = "avx2")]
pub fn round(wire: Wire, row: &[bf16], out: &mut [bf16], exact: Exact<'_>) {
    static TABLES: [OnceLock<Box<Tables>>; 5] = [const { OnceLock::new() }; 5];
    let tables = TABLES[wire as usize].get_or_init(|| Box::new(tables(wire, exact)));
    match wire {
        Wire::Fp8 => each_block(row, out, exact, |x, top, to| {
            to_8_bits::<8, false>(tables, x, top, to)
        }),
        Wire::Mxfp8 => each_block(row, out, exact, |x, top, to| {
            to_8_bits::<2, true>(tables, x, top, to)
        }),
        _ => each_block(row, out, exact, |x, top, to| to_4_bits(tables, x, top, to)),
    }
}

/// `N` vectors of 16 values.
type Block<const N: usize> = [[bf16; 16]; N];

/// Calls `quick` with each whole block and its largest magnitude. It calls `exact` for the rest,
/// and wherever `quick` gives false.
#[inline]
#[target_feature(enable = "avx2")]
fn each_block<const N: usize>(
    row: &[bf16],
    out: &mut [bf16],
    exact: Exact<'_>,
    quick: impl Fn(&Block<N>, &u16, &mut Block<N>) -> bool,
) {
    let whole = row.len() - row.len() % (16 * N);
    exact(&row[whole..], &mut out[whole..]);
    let blocks: &[Block<N>] = row.as_chunks().0.as_chunks().0;
    let outs = out
        .as_chunks_mut()
        .0
        .as_chunks_mut()
        .0
        .chunks_mut(RUN_LEN / (16 * N));
    for (run, outs) in blocks.chunks(RUN_LEN / (16 * N)).zip(outs) {
        // These come first, so that no lookup waits for its table.
        let mut tops = [[0; 8]; RUN_LEN / 32 / 8];
        for (blocks, tops) in run.chunks(8).zip(&mut tops) {
            *tops = largest(blocks);
        }
        for ((block, top), out) in run.iter().zip(tops.as_flattened()).zip(outs) {
            cache::prefetch_from(block, 2 * RUN_LEN * size_of::<bf16>());
            if !(USUAL.contains(top) && quick(block, top, out)) {
                exact(block.as_flattened(), out.as_flattened_mut());
            }
        }
    }
}

/// Adds to each value what its mantissa calls for. An MX format then caps it.
#[inline]
#[target_feature(enable = "avx2")]
fn to_8_bits<const N: usize, const IS_MX: bool>(
    tables: &Tables,
    block: &Block<N>,
    &largest: &u16,
    out: &mut Block<N>,
) -> bool {
    let (everywhere, mut least) = (words(largest), words(u16::MAX));
    let stairs = &tables[usize::from(if IS_MX { 0 } else { largest % BINADE })];
    // 448 is 1.75 times a power of two.
    let cap = _mm256_or_si256(_mm256_and_si256(everywhere, words(0x7f80)), words(0x60));
    let eighths = |x| _mm256_and_si256(_mm256_srli_epi16::<3>(x), words(0x0f0f));
    for (&[a, b], out) in block.as_chunks().0.iter().zip(out.as_chunks_mut::<2>().0) {
        let low_bytes = _mm256_blendv_epi8(cast(a), _mm256_slli_epi16::<8>(cast(b)), words(0xff00));
        let mantissas = _mm256_and_si256(low_bytes, words(0x7f7f));
        let moved = _mm256_add_epi8(mantissas, look_up(stairs.buckets[0], eighths(low_bytes)));
        let changes = _mm256_sub_epi8(look_up(stairs.results[0], eighths(moved)), mantissas);
        for ((x, byte), out) in [(a, 0x0001), (b, 0x0100)].into_iter().zip(out) {
            // Zeros wrap round, and so do not count.
            least = _mm256_min_epu16(least, _mm256_sub_epi16(magnitudes(x), words(1)));
            let mut change = _mm256_maddubs_epi16(words(byte), changes);
            change = match IS_MX {
                true => _mm256_min_epi16(change, _mm256_sub_epi16(cap, magnitudes(x))),
                // This keeps zeros, which a scale that is a power of two leaves alone anyway.
                false => _mm256_sign_epi16(change, magnitudes(x)),
            };
            *out = cast(_mm256_add_epi16(cast(x), change));
        }
    }
    let too_deep = _mm256_subs_epu16(_mm256_sub_epi16(everywhere, words(NORMAL_DEPTH)), least);
    _mm256_testz_si256(too_deep, too_deep) == 1
}

/// Replaces each value by the one of eight that its depth below the largest calls for.
#[inline]
#[target_feature(enable = "avx2")]
fn to_4_bits(tables: &Tables, &[a, b]: &Block<2>, &largest: &u16, out: &mut Block<2>) -> bool {
    let everywhere = words(largest);
    let stairs = &tables[usize::from(largest % BINADE)];
    let stretched = |x| {
        let depth = _mm256_sub_epi16(everywhere, magnitudes(x));
        _mm256_mullo_epi16(_mm256_min_epu16(depth, words(ZERO_DEPTH)), words(STRETCH))
    };
    let (p, q) = (stretched(a), stretched(b));
    let buckets = _mm256_packus_epi16(_mm256_srli_epi16::<8>(p), _mm256_srli_epi16::<8>(q));
    let low_byte = |x| _mm256_and_si256(x, words(0xff));
    let places = _mm256_packus_epi16(low_byte(p), low_byte(q));
    let [steps, edges] = stairs.buckets;
    let is_before = _mm256_cmpeq_epi8(_mm256_subs_epu8(places, look_up(edges, buckets)), words(0));
    let steps = _mm256_add_epi8(look_up(steps, buckets), is_before);
    let (low, high) = (
        look_up(stairs.results[0], steps),
        look_up(stairs.results[1], steps),
    );
    let top = _mm256_add_epi16(everywhere, words(BINADE));
    let signed = |x: [bf16; 16], drop| {
        let signs = _mm256_and_si256(cast(x), words(0x8000));
        cast(_mm256_or_si256(_mm256_subs_epu16(top, drop), signs))
    };
    *out = [
        signed(a, _mm256_unpacklo_epi8(low, high)),
        signed(b, _mm256_unpackhi_epi8(low, high)),
    ];
    true
}

/// The staircase for each mantissa of a largest magnitude.
fn tables(wire: Wire, exact: Exact<'_>) -> Tables {
    array::from_fn(|mantissa| {
        let largest = bf16::ONE.to_bits() + mantissa as u16;
        let rounded = |bits: u16| {
            let mut out = [bf16::ZERO; 2];
            exact(&[largest, bits].map(bf16::from_bits), &mut out);
            out[1].to_bits()
        };
        let mut stairs = Stairs::default();
        let mut step = 0;
        if wire.format().bits == 8 {
            // Any binade will do that lies wholly below the largest.
            let base = bf16::ONE.to_bits() - 2 * BINADE;
            for bucket in 0..16 {
                let results: [u16; 8] =
                    array::from_fn(|idx| rounded(base + (8 * bucket + idx) as u16));
                step = stairs.add(step, results[0].wrapping_sub(base));
                // The offset that carries the first mantissa past the edge into the next step.
                let edge = 8 * bucket + results.partition_point(|&it| it == results[0]);
                stairs.buckets[0][bucket] = (8 * (step + 1)).wrapping_sub(edge) as u8;
                step = stairs.add(step, results[7].wrapping_sub(base));
            }
            return stairs;
        }
        let drop = |depth: u16| match rounded(largest - depth) {
            0 => u16::MAX,
            bits => largest + BINADE - bits,
        };
        for bucket in 0..16 {
            let [first, end] = [bucket, bucket + 1].map(|it| (256 * it as u16).div_ceil(STRETCH));
            let (depths, own) = (Vec::from_iter(first..end), drop(first));
            step = stairs.add(step, own);
            // The step after the edge, and the place of the last depth before it.
            let last = depths[depths.partition_point(|&depth| drop(depth) == own) - 1];
            stairs.buckets[0][bucket] = step as u8 + 1;
            stairs.buckets[1][bucket] = (last * STRETCH) as u8;
            step = stairs.add(step, drop(end - 1));
        }
        stairs
    })
}

impl Stairs {
    /// The step that has `result`: this one, or else a new one after it.
    fn add(&mut self, step: usize, result: u16) -> usize {
        let [low, high] = &mut self.results;
        let step = step + usize::from([low[step], high[step]] != result.to_le_bytes());
        [low[step], high[step]] = result.to_le_bytes();
        step
    }
}

/// The largest magnitude of each of up to eight blocks.
#[inline]
#[target_feature(enable = "avx2")]
fn largest<const N: usize>(blocks: &[Block<N>]) -> [u16; 8] {
    let mut most = [words(0); 8];
    for (most, block) in most.iter_mut().zip(blocks) {
        for &x in block {
            *most = _mm256_max_epu16(*most, magnitudes(x));
        }
    }
    // Each level interleaves two vectors, and so halves what is left of each block.
    let max = |a, b| _mm256_max_epu16(a, b);
    let twos = |a, b| max(_mm256_unpacklo_epi16(a, b), _mm256_unpackhi_epi16(a, b));
    let fours = |a, b| max(_mm256_unpacklo_epi32(a, b), _mm256_unpackhi_epi32(a, b));
    let [a, b, c, d, e, f, g, h] = most;
    let (first, last) = (fours(twos(a, b), twos(c, d)), fours(twos(e, f), twos(g, h)));
    let all = max(
        _mm256_unpacklo_epi64(first, last),
        _mm256_unpackhi_epi64(first, last),
    );
    cast(_mm_max_epu16(
        _mm256_castsi256_si128(all),
        _mm256_extracti128_si256::<1>(all),
    ))
}

#[inline]
#[target_feature(enable = "avx2")]
fn magnitudes(x: [bf16; 16]) -> __m256i {
    _mm256_and_si256(cast(x), words(0x7fff))
}

#[inline]
#[target_feature(enable = "avx2")]
fn look_up(table: [u8; 16], indices: __m256i) -> __m256i {
    _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(cast(table)), indices)
}

#[inline]
#[target_feature(enable = "avx2")]
fn words(word: u16) -> __m256i {
    _mm256_set1_epi16(word as i16)
}
