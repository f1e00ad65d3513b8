//! The grouped product: the same bits from every instruction set, and errors for calls that misfit.

use bytemuck::{cast_slice, cast_slice_mut};
use moeway::Result;
use moeway::core::tensor::{DType, Float, Shape, Tensor, TensorMut};
use moeway::cpu::kernels::element::Isa;
use moeway::cpu::kernels::grouped::{Form, Gives, grouped_matmul};

const F32: DType = DType::Float(Float::F32);
const SIZES: [i32; 4] = [1, 0, 4, 31];
const ROWS: usize = 37;
const INPUTS: usize = 41;
const OUTPUTS: usize = 75;

/// Calls the product on operands of random bytes that are finite in every type.
fn multiply(isa: Isa, form: &Form, shapes: &[Shape], result: &Shape) -> Result<Vec<u32>> {
    let mut rng = fastrand::Rng::with_seed(0);
    let mut draw = |shape: &Shape| {
        let words = (0..shape.num_bytes().unwrap().div_ceil(4)).map(|_| rng.u32(..));
        words.map(|word| word & 0x8787_8787 | 0x3838_3838).collect()
    };
    let contents: Vec<Vec<u32>> = shapes.iter().map(&mut draw).collect();
    let sizes = Shape::new(DType::I32, &[SIZES.len()]);
    let mut operands = vec![Tensor {
        shape: &sizes,
        bytes: cast_slice(&SIZES),
    }];
    operands.extend(shapes.iter().zip(&contents).map(|(shape, words)| Tensor {
        shape,
        bytes: &cast_slice(words)[..shape.num_bytes().unwrap()],
    }));
    let mut out = vec![u32::MAX; result.num_bytes().unwrap() / 4];
    let bytes = cast_slice_mut(&mut out);
    grouped_matmul(
        isa,
        form,
        &operands,
        &mut [TensorMut {
            shape: result,
            bytes,
        }],
    )?;
    Ok(out)
}

fn scaled(gives: Gives, block: &[i32]) -> Form {
    let blocks = [Vec::new(), block.to_vec()];
    Form { gives, blocks }
}

#[test]
fn every_instruction_set_gives_the_same_bits() {
    let names = ["int8", "float8_e4m3fn", "float8_e5m2"].map(|name| DType::Opaque(name, 8));
    let dtypes = [Float::F16, Float::Bf16, Float::F32].map(DType::Float);
    let [rows, out] = [INPUTS, OUTPUTS].map(|len| Shape::new(F32, &[ROWS, len]));
    for dtype in names.into_iter().chain(dtypes) {
        let weights = Shape::new(dtype, &[SIZES.len(), INPUTS, OUTPUTS]);
        let scales = |dims: [usize; 2]| Shape::new(F32, &[SIZES.len(), dims[0], dims[1]]);
        let (down, along) = (scales([2, OUTPUTS]), scales([INPUTS, 3]));
        let whole = Shape::new(F32, &weights.dims);
        for (form, shapes, result) in [
            (Form::default(), vec![&rows, &weights], &out),
            (
                scaled(Gives::Out, &[1, 32, 1]),
                vec![&rows, &weights, &down],
                &out,
            ),
            (
                scaled(Gives::Out, &[1, 1, 32]),
                vec![&rows, &weights, &along],
                &out,
            ),
            (scaled(Gives::Rows, &[]), vec![&out, &weights], &rows),
            (scaled(Gives::Weights, &[]), vec![&rows, &out], &whole),
        ] {
            let shapes: Vec<_> = shapes.into_iter().cloned().collect();
            let portable = multiply(Isa::PORTABLE, &form, &shapes, result).unwrap();
            assert!(portable[0] != 0 && portable.iter().all(|&it| f32::from_bits(it).is_finite()));
            for isa in Isa::all() {
                let got = multiply(isa, &form, &shapes, result).unwrap();
                assert!(got == portable, "{dtype:?}, {form:?}, {isa:?}");
            }
        }
    }
}

#[test]
fn a_call_whose_arrays_do_not_fit_is_an_error() {
    let [rows, out] = [INPUTS, OUTPUTS].map(|len| Shape::new(F32, &[ROWS, len]));
    let dims = [SIZES.len(), INPUTS, OUTPUTS];
    let [weights, integers] = [F32, DType::I32].map(|dtype| Shape::new(dtype, &dims));
    for (form, shapes, complaint) in [
        (
            scaled(Gives::Rows, &[]),
            vec![&rows, &weights],
            "do not give",
        ),
        (
            Form::default(),
            vec![&rows, &integers],
            "neither floats nor int8",
        ),
        (
            scaled(Gives::Out, &[1, 32, 1]),
            vec![&rows, &weights],
            "and their scales",
        ),
        (
            scaled(Gives::Out, &[1, 32, 1]),
            vec![&rows, &weights, &rows],
            "are not the scales",
        ),
    ] {
        let shapes: Vec<_> = shapes.into_iter().cloned().collect();
        let error = multiply(Isa::detect(), &form, &shapes, &out).unwrap_err();
        assert!(error.to_string().contains(complaint), "{error}");
    }
}
