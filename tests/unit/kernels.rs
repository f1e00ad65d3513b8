//! The arithmetic on rows: the same bits from every instruction set, and the right ones.

use bytemuck::{Pod, cast_slice, pod_read_unaligned};
use half::{bf16, f16};
use moeway::core::codec::Wire;
use moeway::cpu::kernels::element::{Element, Isa, Sum};
use moeway::cpu::kernels::{arithmetic, wire};
use proptest::collection::vec;
use proptest::prelude::*;

use crate::common::seeded;

/// The bytes that every kernel makes of three rows.
fn results<E: Element>(isa: Isa, rows: &[E], weights: [f32; 3]) -> Vec<Vec<u8>> {
    fn bytes<T: Pod>(values: &[T]) -> Vec<u8> {
        cast_slice(values).to_vec()
    }
    let len = rows.len() / 3;
    let terms = [0, 1, 2].map(|idx| (E::Sum::from_f32(weights[idx]), &rows[idx * len..][..len]));
    let (first, mut out) = (terms[0].1, vec![E::zeroed(); len]);
    let mut results = vec![bytes(&[arithmetic::dot(isa, first, terms[1].1)])];
    arithmetic::weighted_sum(isa, &terms, &mut out);
    results.push(bytes(&out));
    arithmetic::scale(isa, terms[0].0, first, &mut out);
    results.push(bytes(&out));
    for format in Wire::BY_CODE.into_iter().flatten() {
        let mut encoded = vec![0xff; format.encoded_bytes(len)];
        wire::encode(isa, format, first, &mut encoded);
        wire::decode(isa, format, &encoded, &mut out);
        let restored = bytes(&out);
        wire::round(isa, format, first, &mut out);
        assert_eq!(bytes(&out), restored, "the short cut for {format:?}");
        results.extend([encoded, restored]);
    }
    results
}

fn compare_instruction_sets<E: Element>(values: &[f32], weights: [f32; 3]) {
    let narrowed = values.iter().map(|&v| E::narrow(E::Sum::from_f32(v)));
    // Ordinary numbers, and then any bits: NaNs with payloads, infinities and subnormals.
    let raw = cast_slice(values)
        .chunks_exact(size_of::<E>())
        .map(pod_read_unaligned);
    for rows in [narrowed.collect::<Vec<E>>(), raw.collect()] {
        let portable = results(Isa::PORTABLE, &rows, weights);
        for isa in Isa::all() {
            let name = std::any::type_name::<E>();
            assert_eq!(results(isa, &rows, weights), portable, "{name}, {isa:?}");
        }
    }
}

fn rows() -> impl Strategy<Value = Vec<f32>> {
    let any_bits = any::<u32>().prop_map(f32::from_bits);
    prop_oneof![vec(-8_f32..8.0, 0..1800), vec(any_bits, 0..400)]
}

proptest! {
    #![proptest_config(seeded(40))]

    #[test]
    fn every_instruction_set_gives_the_same_bits(values in rows(), weights in [-2_f32..2.0, -2_f32..2.0, -2_f32..2.0]) {
        compare_instruction_sets::<f16>(&values, weights);
        compare_instruction_sets::<bf16>(&values, weights);
        compare_instruction_sets::<f32>(&values, weights);
        compare_instruction_sets::<f64>(&values, weights);
    }

    #[test]
    fn a_sum_is_one_fused_step_a_term_and_one_rounding(
        values in vec(-8_f32..8.0, 0..600),
        weights in [-2_f32..2.0, -2_f32..2.0, -2_f32..2.0],
    ) {
        let rows: Vec<_> = values.into_iter().map(bf16::from_f32).collect();
        let len = rows.len() / 3;
        let sum = |at: usize| (0..3).fold(0.0, |sum, k| weights[k].mul_add(rows[k * len + at].to_f32(), sum));
        let wanted: Vec<_> = (0..len).map(|at| bf16::from_f32(sum(at))).collect();
        prop_assert_eq!(&results(Isa::detect(), &rows, weights)[1], cast_slice::<_, u8>(&wanted));
    }
}

#[test]
fn the_tables_quantise_every_bfloat16_as_the_arithmetic_does() {
    for format in Wire::BY_CODE.into_iter().flatten() {
        // Every mantissa of a block's largest value, and the edges of the range that tables serve.
        for largest in (0x3f80..0x4000).chain([0x0fff, 0x1000, 0x77ff, 0x7800, 0x7f7f]) {
            let below = Vec::from_iter([0, 0x8000].into_iter().chain(largest - 2600..=largest));
            let mut row = Vec::new();
            for values in below.chunks(format.block_len() - 1) {
                row.push(bf16::from_bits(largest));
                row.extend(
                    values
                        .iter()
                        .map(|bits| bf16::from_bits(bits ^ (bits / 3) << 15)),
                );
            }
            let quantized = |isa| {
                let mut out = vec![bf16::NAN; row.len()];
                wire::round(isa, format, &row, &mut out);
                let mut encoded = vec![0xff; format.encoded_bytes(row.len())];
                wire::encode(isa, format, &row, &mut encoded);
                (cast_slice::<_, u16>(&out).to_vec(), encoded)
            };
            let wanted = quantized(Isa::PORTABLE);
            for isa in Isa::all().skip(1) {
                assert!(
                    quantized(isa) == wanted,
                    "{format:?} below {largest:#x}, {isa:?}"
                );
            }
        }
    }
}

#[test]
fn narrowing_agrees_with_the_half_crate_around_every_tie() {
    for high in 0..=u32::from(u16::MAX) {
        for low in [
            0, 0x0fff, 0x1000, 0x1001, 0x3000, 0x7fff, 0x8000, 0x8001, 0xffff,
        ] {
            let value = f32::from_bits(high << 16 | low);
            let wanted = match value.is_nan() {
                true => [0x7fc0, 0x7e00],
                false => [
                    bf16::from_f32(value).to_bits(),
                    f16::from_f32(value).to_bits(),
                ],
            };
            let found = [bf16::narrow(value).to_bits(), f16::narrow(value).to_bits()];
            assert_eq!(found, wanted, "{:#x}", value.to_bits());
        }
    }
}

#[test]
fn a_streamed_copy_writes_its_range_at_any_alignment_and_nothing_else() {
    let from: Vec<u8> = (1..=255).collect();
    for (start, len) in (0..64).flat_map(|start| (0..200).map(move |len| (start, len))) {
        let (mut got, mut wanted) = ([0; 300], [0; 300]);
        // SAFETY: the fence comes next.
        unsafe { moeway::cpu::kernels::cache::stream(&from[3..][..len], &mut got[start..][..len]) };
        moeway::cpu::kernels::cache::fence();
        wanted[start..][..len].copy_from_slice(&from[3..][..len]);
        assert_eq!(got, wanted);
    }
}
