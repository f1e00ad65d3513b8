//! What the lookups do to a pair of vectors, in AVX2.

use std::arch::x86_64::*;

use bytemuck::cast;
use half::bf16;

use super::stairs::{BINADE, NORMAL_DEPTH, STRETCH, Stairs, Tables, USUAL, ZERO_DEPTH};

/// 32 values, in two vectors.
pub type Pair = [[bf16; 16]; 2];

/// The bits of a block's largest and least magnitudes.
#[derive(Clone, Copy)]
pub struct Span {
    pub largest: u16,
    pub least: u16,
}

impl Span {
    /// Whether nothing in the block underflows or overflows.
    pub fn is_usual(self) -> bool {
        USUAL.contains(&self.largest)
    }

    /// Whether it is usual, and all its values are normal in 8 bits.
    pub fn is_normal(self) -> bool {
        self.is_usual() && self.largest - self.least <= NORMAL_DEPTH
    }

    /// The staircase of the block.
    pub fn stairs(self, tables: &Tables) -> &Stairs {
        &tables[usize::from(self.largest % BINADE)]
    }
}

/// The largest and the least magnitude in each of up to eight blocks.
#[inline]
#[target_feature(enable = "avx2")]
pub fn extremes<const N: usize>(blocks: &[[Pair; N]]) -> ([u16; 8], [u16; 8]) {
    let [mut most, mut least] = [[words(0); 8]; 2];
    for (idx, block) in blocks.iter().enumerate().take(8) {
        let first = magnitudes(block[0][0]);
        (most[idx], least[idx]) = (first, first);
        for &x in &block.as_flattened()[1..] {
            most[idx] = _mm256_max_epu16(most[idx], magnitudes(x));
            least[idx] = _mm256_min_epu16(least[idx], magnitudes(x));
        }
    }
    (
        across(most, |a, b| _mm256_max_epu16(a, b)),
        across(least, |a, b| _mm256_min_epu16(a, b)),
    )
}

/// The lane that `pick` prefers in each of eight vectors.
#[inline]
#[target_feature(enable = "avx2")]
fn across(
    [a, b, c, d, e, f, g, h]: [__m256i; 8],
    pick: impl Fn(__m256i, __m256i) -> __m256i,
) -> [u16; 8] {
    // Each level interleaves two vectors, and so halves what is left of each.
    let twos = |a, b| pick(_mm256_unpacklo_epi16(a, b), _mm256_unpackhi_epi16(a, b));
    let fours = |a, b| pick(_mm256_unpacklo_epi32(a, b), _mm256_unpackhi_epi32(a, b));
    let (first, last) = (fours(twos(a, b), twos(c, d)), fours(twos(e, f), twos(g, h)));
    let all = pick(
        _mm256_unpacklo_epi64(first, last),
        _mm256_unpackhi_epi64(first, last),
    );
    cast(_mm256_castsi256_si128(pick(
        all,
        _mm256_permute2x128_si256::<1>(all, all),
    )))
}

/// In 8 bits, the step of each value within its binade, from the value's low byte.
#[inline]
#[target_feature(enable = "avx2")]
fn steps_in_8_bits(stairs: &Stairs, low_bytes: __m256i) -> __m256i {
    let eighths = |x| _mm256_and_si256(_mm256_srli_epi16::<3>(x), words(0x0f0f));
    eighths(_mm256_add_epi8(
        low_bytes,
        look_up(stairs.bins[0], eighths(low_bytes)),
    ))
}

/// Adds to each value what its mantissa calls for, as if all were normal.
#[inline]
#[target_feature(enable = "avx2")]
pub fn round_fp8(stairs: &Stairs, [a, b]: Pair) -> Pair {
    let (a, b) = (cast(a), cast(b));
    let low_bytes = _mm256_blendv_epi8(a, _mm256_slli_epi16::<8>(b), words(0xff00));
    let results = look_up(stairs.results[0], steps_in_8_bits(stairs, low_bytes));
    let changes = _mm256_sub_epi8(results, _mm256_and_si256(low_bytes, words(0x7f7f)));
    let changed = |x, byte| {
        cast(_mm256_add_epi16(
            x,
            _mm256_maddubs_epi16(words(byte), changes),
        ))
    };
    [changed(a, 0x0001), changed(b, 0x0100)]
}

/// With a scale that is a power of two, a normal value only loses four bits of its mantissa.
#[inline]
#[target_feature(enable = "avx2")]
pub fn round_mxfp8([a, b]: Pair, span: Span) -> Pair {
    // 448 is 1.75 times a power of two.
    let cap = words(span.largest & 0x7f80 | 0x60);
    let rounded = |x| {
        let is_odd = _mm256_and_si256(_mm256_srli_epi16::<4>(x), words(1));
        let raised = _mm256_add_epi16(_mm256_add_epi16(x, words(7)), is_odd);
        // The signed minimum caps the positive values, and the unsigned one the negative.
        let capped = _mm256_min_epi16(_mm256_and_si256(raised, words(0xfff0)), cap);
        cast(_mm256_min_epu16(
            capped,
            _mm256_or_si256(cap, words(0x8000)),
        ))
    };
    [rounded(cast(a)), rounded(cast(b))]
}

/// Puts back the zeros of a block that was rounded as if all its values were normal in 8 bits. It
/// gives false if that does not make the block right.
#[inline(never)]
#[target_feature(enable = "avx2")]
pub fn mend(block: &[Pair], span: Span, out: &mut [Pair]) -> bool {
    let (floor, mut too_small) = (words(span.largest.wrapping_sub(NORMAL_DEPTH)), words(0));
    for (&x, out) in block.as_flattened().iter().zip(out.as_flattened_mut()) {
        let is_zero = _mm256_cmpeq_epi16(magnitudes(x), words(0));
        let is_small = _mm256_cmpgt_epi16(floor, magnitudes(x));
        too_small = _mm256_or_si256(too_small, _mm256_andnot_si256(is_zero, is_small));
        *out = cast(_mm256_blendv_epi8(cast(*out), cast(x), is_zero));
    }
    span.is_usual() && _mm256_testz_si256(too_small, too_small) == 1
}

/// A code grows by one with each step, and by eight with each binade.
#[inline]
#[target_feature(enable = "avx2")]
pub fn encode_8_bits(stairs: &Stairs, [a, b]: Pair, span: Span) -> [u8; 32] {
    let (a, b) = (cast(a), cast(b));
    let steps = steps_in_8_bits(stairs, low_bytes(a, b));
    let binades = low_bytes(_mm256_srli_epi16::<4>(a), _mm256_srli_epi16::<4>(b));
    let codes = _mm256_add_epi8(steps, _mm256_and_si256(binades, words(0xf8f8)));
    let base = (8 * (span.largest / BINADE - 2)) as u8;
    let codes = _mm256_add_epi8(
        codes,
        _mm256_set1_epi8(stairs.code.wrapping_sub(base) as i8),
    );
    // Only an MX format passes the code of 448.
    let codes = _mm256_min_epu8(codes, words(0x7e7e));
    let signs = _mm256_and_si256(_mm256_packs_epi16(a, b), words(0x8080));
    cast(_mm256_permute4x64_epi64::<0b11_01_10_00>(_mm256_or_si256(
        codes, signs,
    )))
}

/// In 4 bits, the step of each value by its depth below the largest, in the order of [`low_bytes`].
#[inline]
#[target_feature(enable = "avx2")]
fn steps_in_4_bits(stairs: &Stairs, [a, b]: Pair, span: Span) -> __m256i {
    let stretched = |x| {
        let depth = _mm256_sub_epi16(words(span.largest), magnitudes(x));
        _mm256_mullo_epi16(_mm256_min_epu16(depth, words(ZERO_DEPTH)), words(STRETCH))
    };
    let (a, b) = (stretched(a), stretched(b));
    let bins = _mm256_packus_epi16(_mm256_srli_epi16::<8>(a), _mm256_srli_epi16::<8>(b));
    let [steps, edges] = stairs.bins;
    let past_the_edge = _mm256_subs_epu8(low_bytes(a, b), look_up(edges, bins));
    _mm256_add_epi8(
        look_up(steps, bins),
        _mm256_cmpeq_epi8(past_the_edge, words(0)),
    )
}

/// Gives each value the result of its step.
#[inline]
#[target_feature(enable = "avx2")]
pub fn round_4_bits(stairs: &Stairs, pair: Pair, span: Span) -> Pair {
    let steps = steps_in_4_bits(stairs, pair, span);
    let (low, high) = (
        look_up(stairs.results[0], steps),
        look_up(stairs.results[1], steps),
    );
    let top = _mm256_add_epi16(words(span.largest), words(BINADE));
    let signed = |x: [bf16; 16], drop| {
        let signs = _mm256_and_si256(cast(x), words(0x8000));
        cast(_mm256_or_si256(_mm256_subs_epu16(top, drop), signs))
    };
    [
        signed(pair[0], _mm256_unpacklo_epi8(low, high)),
        signed(pair[1], _mm256_unpackhi_epi8(low, high)),
    ]
}

/// A code shrinks by one with each step.
#[inline]
#[target_feature(enable = "avx2")]
pub fn encode_4_bits(stairs: &Stairs, pair: Pair, span: Span) -> [u8; 16] {
    let codes = _mm256_sub_epi8(
        _mm256_set1_epi8(stairs.code as i8),
        steps_in_4_bits(stairs, pair, span),
    );
    let signs = _mm256_srli_epi16::<4>(_mm256_packs_epi16(cast(pair[0]), cast(pair[1])));
    let codes = _mm256_or_si256(codes, _mm256_and_si256(signs, words(0x0808)));
    let pairs = _mm256_maddubs_epi16(codes, words(0x1001));
    let bytes = _mm256_packus_epi16(pairs, pairs);
    cast(_mm_unpacklo_epi32(
        _mm256_castsi256_si128(bytes),
        _mm256_extracti128_si256::<1>(bytes),
    ))
}

/// The low bytes of two vectors of words: eight of `a`, eight of `b`, and the rest of each.
#[inline]
#[target_feature(enable = "avx2")]
fn low_bytes(a: __m256i, b: __m256i) -> __m256i {
    _mm256_packus_epi16(
        _mm256_and_si256(a, words(0xff)),
        _mm256_and_si256(b, words(0xff)),
    )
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
