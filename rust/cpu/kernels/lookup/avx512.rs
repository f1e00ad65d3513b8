//! Rounds rows in AVX-512, whose lookups reach 128 bytes and so need fewer steps than AVX2's.

use std::arch::x86_64::*;
use std::array;
use std::sync::OnceLock;

use bytemuck::cast;
use half::bf16;

use super::stairs::{BINADE, NORMAL_DEPTH, USUAL, ZERO_DEPTH, depth_below_twice, restored};
use crate::core::codec::Wire;
use crate::cpu::kernels::cache;

/// How far ahead of its reader a row is fetched.
const PREFETCH_BYTES: usize = 1024;

/// Four vectors of 32 values: one block of fp8, or four blocks of another format.
///
/// A function that rounds them gives `None` if the tables do not cover one of the blocks.
type Four = [__m512i; 4];

/// What becomes of the values of a block whose largest magnitude has a certain mantissa.
///
/// For fp8 it holds a byte for each mantissa, which is what the bits of a normal value gain.
///
/// For a format of 4 bits, the depths below the largest magnitude are cut into stretches of 32, none of which
/// holds more than one edge between two results. The first vector says what to add to a depth so
/// that those past the edge fall in the next stretch. The second holds the result at the start of
/// each stretch, as a depth below twice the largest magnitude.
type Table = [__m512i; 2];
type Tables = [Table; BINADE as usize];

/// Writes each block of `row` as it is after travelling, or calls `exact` to do so.
#[target_feature(enable = "avx512bw,avx512vbmi")]
pub fn round(wire: Wire, row: &[bf16], out: &mut [bf16], exact: &dyn Fn(&[bf16], &mut [bf16])) {
    let (runs, rest) = row.as_chunks::<128>();
    let (outs, out_rest) = out.as_chunks_mut::<128>();
    macro_rules! round_with {
        ($round:expr) => {
            for (run, out) in runs.iter().zip(outs) {
                cache::prefetch_from(run, PREFETCH_BYTES);
                match $round(cast(*run)) {
                    Some(rounded) => *out = cast(rounded),
                    None => exact(run, out),
                }
            }
        };
    }
    match wire {
        Wire::Fp8 => {
            let tables = tables(wire);
            round_with!(|values| round_fp8(tables, values))
        }
        Wire::Mxfp8 => round_with!(round_mxfp8),
        Wire::Fp4 | Wire::Mxfp4 => {
            let tables = tables(wire);
            round_with!(|values| round_4_bits(tables, values))
        }
    }
    if !rest.is_empty() {
        exact(rest, out_rest);
    }
}

/// Adds to each value what the table says of its mantissa.
#[inline]
#[target_feature(enable = "avx512bw,avx512vbmi")]
fn round_fp8(tables: &Tables, values: Four) -> Option<Four> {
    let [a, b, c, d] = magnitudes(values);
    let most = _mm512_max_epu16(_mm512_max_epu16(a, b), _mm512_max_epu16(c, d));
    let [low, high]: [__m256i; 2] = cast(most);
    let [low, high]: [__m128i; 2] = cast(_mm256_max_epu16(low, high));
    let inverted = _mm_xor_si128(_mm_max_epu16(low, high), _mm_set1_epi16(-1));
    let largest = !_mm_cvtsi128_si32(_mm_minpos_epu16(inverted)) as u16;
    let [first, last] = tables[usize::from(largest % BINADE)];
    // One lookup serves two vectors, whose low bytes share its words.
    let rounded = |x, y| {
        let low_bytes = _mm512_mask_blend_epi8(0xaaaa_aaaa_aaaa_aaaa, x, _mm512_slli_epi16::<8>(y));
        let gains = _mm512_permutex2var_epi8(first, low_bytes, last);
        let plus = |x, byte| _mm512_add_epi16(x, _mm512_maddubs_epi16(words(byte), gains));
        [plus(x, 0x0001), plus(y, 0x0100)]
    };
    let mut out: Four = cast([rounded(values[0], values[1]), rounded(values[2], values[3])]);
    let floor = words(largest.wrapping_sub(NORMAL_DEPTH));
    let least = _mm512_min_epu16(_mm512_min_epu16(a, b), _mm512_min_epu16(c, d));
    let is_normal = _mm512_cmplt_epu16_mask(least, floor) == 0;
    let is_right =
        USUAL.contains(&largest) && (is_normal || keep_zeros(values, [floor; 4], &mut out));
    is_right.then_some(out)
}

/// With a scale that is a power of two, a normal value only loses four bits of its mantissa.
#[inline]
#[target_feature(enable = "avx512bw")]
fn round_mxfp8(values: Four) -> Option<Four> {
    let magnitudes = magnitudes(values);
    let largest = largest_of_each(magnitudes)?;
    let floors = spread(_mm512_sub_epi16(largest, words(NORMAL_DEPTH)));
    // 448 is 1.75 times a power of two.
    let caps = spread(_mm512_or_si512(
        _mm512_and_si512(largest, words(0x7f80)),
        words(0x60),
    ));
    let (mut out, mut normal) = (values, u32::MAX);
    for (idx, magnitude) in magnitudes.into_iter().enumerate() {
        normal = _mm512_mask_cmpge_epu16_mask(normal, magnitude, floors[idx]);
        let is_odd = _mm512_and_si512(_mm512_srli_epi16::<4>(magnitude), words(1));
        let raised = _mm512_add_epi16(_mm512_add_epi16(magnitude, words(7)), is_odd);
        let capped = _mm512_min_epu16(raised, caps[idx]);
        out[idx] = with_signs(_mm512_and_si512(capped, words(0xfff0)), values[idx]);
    }
    (normal == u32::MAX || keep_zeros(values, floors, &mut out)).then_some(out)
}

/// Puts back the zeros among values that were rounded as if all were normal in 8 bits. It gives false
/// if any other value is below its floor, which is the least that is sure to be normal.
#[inline]
#[target_feature(enable = "avx512bw")]
fn keep_zeros(values: Four, floors: Four, out: &mut Four) -> bool {
    let mut too_small = 0;
    for (idx, magnitude) in magnitudes(values).into_iter().enumerate() {
        let not_zero = _mm512_test_epi16_mask(magnitude, magnitude);
        too_small |= _mm512_mask_cmplt_epu16_mask(not_zero, magnitude, floors[idx]);
        out[idx] = _mm512_mask_blend_epi16(not_zero, values[idx], out[idx]);
    }
    too_small == 0
}

/// Looks up each value by its depth below the largest magnitude of its block.
#[inline]
#[target_feature(enable = "avx512bw")]
fn round_4_bits(tables: &Tables, values: Four) -> Option<Four> {
    let magnitudes = magnitudes(values);
    let largest = largest_of_each(magnitudes)?;
    let (mut out, lanes): (_, [[u16; 8]; 4]) = (values, cast(largest));
    for (idx, top) in spread(largest).into_iter().enumerate() {
        let [nudges, drops] = tables[usize::from(lanes[idx][0] % BINADE)];
        let depth = _mm512_min_epu16(_mm512_sub_epi16(top, magnitudes[idx]), words(ZERO_DEPTH));
        let of_stretch =
            |table, depth| _mm512_permutexvar_epi16(_mm512_srli_epi16::<5>(depth), table);
        let drop = of_stretch(drops, _mm512_add_epi16(depth, of_stretch(nudges, depth)));
        let twice = _mm512_add_epi16(top, words(BINADE));
        out[idx] = with_signs(_mm512_subs_epu16(twice, drop), values[idx]);
    }
    Some(out)
}

/// Fills each quarter of a vector with the largest of one vector's magnitudes, if all are [`USUAL`].
#[inline]
#[target_feature(enable = "avx512bw")]
fn largest_of_each([a, b, c, d]: Four) -> Option<__m512i> {
    let halve = |a, b| {
        _mm512_max_epu16(
            _mm512_shuffle_i64x2::<0b10_00_10_00>(a, b),
            _mm512_shuffle_i64x2::<0b11_01_11_01>(a, b),
        )
    };
    let most = halve(halve(a, b), halve(c, d));
    let most = _mm512_max_epu16(most, _mm512_shuffle_epi32::<0b01_00_11_10>(most));
    let most = _mm512_max_epu16(most, _mm512_rol_epi64::<32>(most));
    let most = _mm512_max_epu16(most, _mm512_rol_epi32::<16>(most));
    let above_least = _mm512_sub_epi16(most, words(USUAL.start));
    (_mm512_cmpge_epu16_mask(above_least, words(USUAL.end - USUAL.start)) == 0).then_some(most)
}

/// Broadcasts each quarter of `x` to a whole vector.
#[inline]
#[target_feature(enable = "avx512bw")]
fn spread(x: __m512i) -> Four {
    [
        _mm512_shuffle_i64x2::<0x00>(x, x),
        _mm512_shuffle_i64x2::<0x55>(x, x),
        _mm512_shuffle_i64x2::<0xaa>(x, x),
        _mm512_shuffle_i64x2::<0xff>(x, x),
    ]
}

#[inline]
#[target_feature(enable = "avx512bw")]
fn magnitudes([a, b, c, d]: Four) -> Four {
    let magnitude = |x| _mm512_and_si512(x, words(0x7fff));
    [magnitude(a), magnitude(b), magnitude(c), magnitude(d)]
}

#[inline]
#[target_feature(enable = "avx512bw")]
fn with_signs(magnitudes: __m512i, of: __m512i) -> __m512i {
    _mm512_or_si512(magnitudes, _mm512_and_si512(of, words(0x8000)))
}

#[inline]
#[target_feature(enable = "avx512bw")]
fn words(word: u16) -> __m512i {
    _mm512_set1_epi16(word as i16)
}

/// The table for each mantissa of a largest magnitude. They are made when they are first needed.
fn tables(wire: Wire) -> &'static Tables {
    static TABLES: [OnceLock<Tables>; Wire::BY_CODE.len()] = [const { OnceLock::new() }; _];
    TABLES[wire as usize].get_or_init(|| {
        array::from_fn(|mantissa| {
            let largest = bf16::ONE.to_bits() + mantissa as u16;
            let result = |bits| restored(wire, largest, bits);
            if wire.format().bits == 8 {
                let base = bf16::ONE.to_bits() - 2 * BINADE;
                let gain = |bits| result(bits).wrapping_sub(bits) as u8;
                return cast::<[u8; 128], _>(array::from_fn(|idx| gain(base + idx as u16)));
            }
            let drop = |depth| depth_below_twice(largest, result(largest - depth));
            let starts: [u16; 32] = array::from_fn(|idx| 32 * idx as u16);
            let nudge = |start| {
                (start..start + 32)
                    .filter(|&depth| drop(depth) != drop(start))
                    .count() as u16
            };
            cast([starts.map(nudge), starts.map(drop)])
        })
    })
}
