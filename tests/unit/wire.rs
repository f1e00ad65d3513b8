//! The small floating-point formats. tests/contract compares them with ml_dtypes.

use moeway::core::codec::{E2M1, E4M3, Minifloat, Wire};
use proptest::prelude::*;

use crate::common::seeded;

fn finite_codes(format: Minifloat) -> impl Iterator<Item = u8> {
    let codes = 0..=u8::MAX >> (8 - format.bits);
    codes.filter(move |&code| !format.decode(code).is_nan())
}

#[test]
fn the_codes_have_their_published_values() {
    let values: Vec<_> = (0..8).map(|code| E2M1.decode(code)).collect();
    assert_eq!(values, [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]);
    let values = [0x01, 0x08, 0x38, 0x7e, 0xfe].map(|code| E4M3.decode(code));
    assert_eq!(values, [1.0 / 512.0, 1.0 / 64.0, 1.0, 448.0, -448.0]);
    assert_eq!(finite_codes(E4M3).count(), 254);
}

#[test]
fn every_code_survives_a_round_trip() {
    for format in [E4M3, E2M1] {
        for code in finite_codes(format) {
            assert_eq!(format.encode(format.decode(code)), code);
        }
    }
}

#[test]
fn a_tie_goes_to_the_even_code() {
    for format in [E4M3, E2M1] {
        for code in finite_codes(format) {
            let value = format.decode(code);
            if value.abs() < format.max {
                let tie = value.midpoint(format.decode(code + 1));
                assert_eq!(format.encode(tie), code + code % 2, "{tie}");
            }
        }
    }
}

proptest! {
    #![proptest_config(seeded(3000))]

    #[test]
    fn a_value_gets_the_nearest_code(value in prop_oneof![-500_f32..500.0, -7_f32..7.0, -0.05_f32..0.05]) {
        for format in [E4M3, E2M1] {
            let distance = |code| (f64::from(format.decode(code)) - f64::from(value)).abs();
            let least = finite_codes(format).map(distance).fold(f64::MAX, f64::min);
            prop_assert_eq!(distance(format.encode(value)), least);
        }
    }
}

#[test]
fn a_scale_is_never_zero_and_is_nan_for_a_block_that_is_not_finite() {
    assert_eq!(E4M3.scale(&[1.0, -896.0]), 2.0);
    assert_eq!(E4M3.scale(&[0.0, -0.0]), f32::MIN_POSITIVE);
    for odd in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
        assert!(E2M1.scale(&[1.0, odd]).is_nan());
    }
    assert!(E2M1.restore(7, E2M1.scale(&[f32::MAX])).is_finite());
}

#[test]
fn a_short_last_block_has_a_scale_of_its_own() {
    assert_eq!(
        [0, 1, 128, 129].map(|len| Wire::Fp8.encoded_bytes(len)),
        [0, 5, 132, 137]
    );
    assert_eq!(
        [0, 1, 32, 35].map(|len| Wire::Fp4.encoded_bytes(len)),
        [0, 5, 20, 26]
    );
    assert_eq!(
        [0, 1, 32, 35].map(|len| Wire::Mxfp4.encoded_bytes(len)),
        [0, 2, 17, 20]
    );
}

#[test]
fn an_mx_scale_is_a_power_of_two_that_survives_its_one_byte() {
    let largest = [0.0, 256.0, 511.9, 512.0, f32::MAX, f32::INFINITY, f32::NAN];
    for (largest, code) in largest.into_iter().zip([0, 127, 127, 128, 246, 255, 255]) {
        let (scale, mut byte) = (Wire::Mxfp8.scale(largest), [0]);
        Wire::Mxfp8.write_scale(scale, &mut byte);
        assert_eq!(byte, [code]);
        assert_eq!(Wire::Mxfp8.read_scale(&byte).to_bits(), scale.to_bits());
        assert!(code == 255 || f64::from(scale) == 2_f64.powi(i32::from(code) - 127));
    }
}
