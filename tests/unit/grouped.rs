//! The grouped product: the same bits from every instruction set, and errors for calls that misfit.

use bytemuck::{Pod, cast_slice, cast_slice_mut, pod_read_unaligned};
use half::f16;
use moeway::Result;
use moeway::core::codec::E4M3;
use moeway::core::tensor::{DType, Float, Shape, Tensor, TensorMut};
use moeway::cpu::kernels::element::Isa;
use moeway::cpu::kernels::grouped::{Form, Gives, grouped_matmul};

const F32: DType = DType::Float(Float::F32);
/// Every height of a tile, the most rows that are streamed, and more.
const SIZES: [i32; 10] = [1, 0, 2, 3, 4, 5, 6, 7, 24, 31];
const ROWS: usize = 85;
/// Neither is a whole number of bands, tiles or runs.
const INPUTS: usize = 73;
const OUTPUTS: usize = 171;

/// Calls the product on operands of random bytes that are finite in every type.
fn multiply(isa: Isa, form: &Form, shapes: &[Shape], result: &Shape) -> Result<Vec<u32>> {
    let mut rng = fastrand::Rng::with_seed(0);
    let mut draw = |shape: &Shape| {
        let words = (0..shape.num_bytes().unwrap().div_ceil(4)).map(|_| rng.u32(..));
        words.map(|word| word & 0x8787_8787 | 0x3838_3838).collect()
    };
    let contents: Vec<Vec<u32>> = shapes.iter().map(&mut draw).collect();
    call(isa, form, &SIZES, shapes, &contents, result)
}

fn call(
    isa: Isa,
    form: &Form,
    sizes: &[i32],
    shapes: &[Shape],
    contents: &[Vec<u32>],
    result: &Shape,
) -> Result<Vec<u32>> {
    let shape = Shape::new(DType::I32, &[sizes.len()]);
    let mut operands = vec![Tensor {
        shape: &shape,
        bytes: cast_slice(sizes),
    }];
    operands.extend(shapes.iter().zip(contents).map(|(shape, words)| Tensor {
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

/// The contents of a matrix, from the element at each row and column.
fn words<T: Pod>(height: usize, width: usize, element: impl Fn(usize, usize) -> T) -> Vec<u32> {
    let elements = Vec::from_iter((0..height * width).map(|idx| element(idx / width, idx % width)));
    cast_slice(&elements)
        .chunks(4)
        .map(pod_read_unaligned)
        .collect()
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
        let whole = Shape::new(F32, &weights.dims);
        let blocks = [[16, 1], [32, 1], [48, 1], [1, 32], [1, 128]];
        let scales = blocks.map(|[height, width]| {
            Shape::new(
                F32,
                &[
                    SIZES.len(),
                    INPUTS.div_ceil(height),
                    OUTPUTS.div_ceil(width),
                ],
            )
        });
        let with_scales = blocks
            .iter()
            .zip(&scales)
            .map(|(&[height, width], scales)| {
                let form = scaled(Gives::Out, &[1, height as i32, width as i32]);
                (form, vec![&rows, &weights, scales], &out)
            });
        for (form, shapes, result) in with_scales.chain([
            (Form::default(), vec![&rows, &weights], &out),
            (scaled(Gives::Rows, &[]), vec![&out, &weights], &rows),
            (scaled(Gives::Weights, &[]), vec![&rows, &out], &whole),
        ]) {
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
fn each_weight_of_a_wide_matrix_meets_its_own_scale() {
    const WIDTH: usize = 1500;
    const DEPTH: usize = 99;
    let code = |term: usize, column: usize| ((term * 7 + column) % 11) as i8 - 5;
    let scale = |down: usize, across: usize| (1 + (down + 3 * across) % 13) as f32;
    let value = |row: usize, term: usize| ((row + term) % 5) as f32;
    // With 24 rows a piece has fewer than half of the columns, however many threads there are.
    // With 13, the last tile has fewer rows than the others.
    for (height, [block_height, block_width]) in [
        (24, [1, 32]),
        (24, [1, 96]),
        (24, [32, 1]),
        (13, [1, 32]),
        (13, [16, 1]),
        (13, [80, 1]),
    ] {
        let (down, across) = (DEPTH.div_ceil(block_height), WIDTH.div_ceil(block_width));
        let shapes = [
            Shape::new(F32, &[height, DEPTH]),
            Shape::new(DType::Opaque("int8", 8), &[1, DEPTH, WIDTH]),
            Shape::new(F32, &[1, down, across]),
        ];
        let contents = [
            words(height, DEPTH, value),
            words(DEPTH, WIDTH, code),
            words(down, across, scale),
        ];
        // These are small whole numbers, so every sum is exact.
        let wanted = words(height, WIDTH, |row, column| {
            let product = |term| {
                let scale = scale(term / block_height, column / block_width);
                value(row, term) * scale * f32::from(code(term, column))
            };
            (0..DEPTH).map(product).fold(0.0, |sum, it| sum + it)
        });
        let form = scaled(Gives::Out, &[1, block_height as i32, block_width as i32]);
        let out = Shape::new(F32, &[height, WIDTH]);
        for isa in Isa::all() {
            let found = call(isa, &form, &[height as i32], &shapes, &contents, &out).unwrap();
            assert!(found == wanted, "{height} rows, {form:?}, {isa:?}");
        }
    }
}

#[test]
fn every_weight_of_8_bits_has_its_value_in_every_instruction_set() {
    type Decode = fn(u8) -> f32;
    let values: [(_, Decode); 3] = [
        ("int8", |code| f32::from(code as i8)),
        ("float8_e4m3fn", |code| E4M3.decode(code)),
        ("float8_e5m2", |code| {
            f16::from_bits(u16::from(code) << 8).to_f32()
        }),
    ];
    let contents = [
        words(1, 1, |_, _| 1_f32),
        words(1, 256, |_, code| code as u8),
    ];
    for ((name, value), isa) in values
        .into_iter()
        .flat_map(|it| Isa::all().map(move |isa| (it, isa)))
    {
        let shapes = [
            Shape::new(F32, &[1, 1]),
            Shape::new(DType::Opaque(name, 8), &[1, 1, 256]),
        ];
        let out = Shape::new(F32, &[1, 256]);
        let found = call(isa, &Form::default(), &[1], &shapes, &contents, &out).unwrap();
        for (code, found) in (0..=u8::MAX).zip(found.into_iter().map(f32::from_bits)) {
            let is_right = found == value(code) || found.is_nan() && value(code).is_nan();
            assert!(is_right, "{name} {code:#x} is {found} in {isa:?}");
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
