"""`moeway.grouped_matmul` on operands that are `Quantized`, or plain arrays of 8 bits."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import moeway
from moeway._formats import FORMATS
from moeway._grouped import ways
from moeway._grouped.operands import NARROW
from support import harness, inputs
from support.grouped import (
    groups,
    needs_kernels,
    reference,
    through,
    through_kernels,
    through_ragged_dot,
)

through_native = functools.partial(through, ways.natively)
SIZES = np.int32([2, 0, 3])


def drawn(rng, shape, format, axis):
    """A `Quantized` of random values and scales, and the numbers that it stands for."""
    blocks, counts = FORMATS[format], list(shape)
    counts[axis] = blocks.count(shape[axis])
    values = (rng.uniform(-1, 1, shape) ** 3 * blocks.limit).astype(blocks.values)
    scales = (2 ** rng.uniform(-3, 3, counts) / blocks.limit).astype(blocks.scales)
    each = np.arange(shape[axis]) // (blocks.length or shape[axis])
    exact = values.astype(np.float64) * scales.astype(np.float64).take(each, axis)
    return moeway.Quantized(values, scales, format, axis), exact


def assert_close(results, wanted, tolerance=1e-5):
    for got, want in zip(jax.tree.leaves(results), jax.tree.leaves(wanted), strict=True):
        got, want = np.float64(got), np.float64(want)
        assert np.abs(want).max() > 0
        np.testing.assert_allclose(got, want, atol=tolerance * np.abs(want).max())


def check_blocks(program, format, axis, sizes, num_inputs, num_outputs):
    rng, num_rows = np.random.default_rng(0), sum(sizes) + 2
    rows, exact_rows = drawn(rng, (num_rows, num_inputs), format, axis % 2)
    weights, exact_weights = drawn(rng, (len(sizes), num_inputs, num_outputs), format, axis)
    rows.values[-2:] = np.nan if format == "fp8" else 1
    cotangent = inputs.normal(rng, (num_rows, num_outputs), "float32")
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        results = jax.jit(program)(rows, weights, cotangent, np.int32(sizes))
    assert_close(results, reference(exact_rows, exact_weights, cotangent, sizes))


@pytest.mark.cpu
@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("format", FORMATS)
def test_the_cpus_kernel_takes_every_format_along_every_axis(format, axis):
    # The groups have few rows and many, and no block or byte divides a row.
    check_blocks(through_native, format, axis, [1, 0, 2, 5, 130], 275, 301)


@pytest.mark.cpu
def test_the_cpus_kernel_follows_blocks_that_span_more_than_one_run_of_experts():
    check_blocks(through_native, "mxfp8", 0, [1] * 70, 3, 130)


@pytest.mark.parametrize(("format", "axis"), [("fp8", 1), ("mxfp4", 2)])
def test_ragged_dot_takes_quantised_operands(format, axis):
    check_blocks(through_ragged_dot, format, axis, [1, 0, 4], 140, 35)


@needs_kernels
@pytest.mark.long
@pytest.mark.parametrize(
    ("format", "axis", "num_outputs"),
    [("fp8", 1, 40), ("mxfp8", 2, 70), ("mxfp4", 1, 34), ("fp4", 2, 35), ("int8", 0, 9)],
)
def test_the_gpus_kernels_take_every_format(format, axis, num_outputs):
    check_blocks(through_kernels, format, axis, [1, 0, 40], 140, num_outputs)


@pytest.mark.parametrize(
    "way",
    [
        pytest.param(ways.natively, marks=pytest.mark.cpu),
        pytest.param(
            functools.partial(ways.by_kernels, interpret=True),
            marks=[needs_kernels, pytest.mark.long],
        ),
    ],
    ids=["cpu", "gpu"],
)
@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_every_byte_of_a_plain_operand_has_its_value(way, dtype):
    weights = np.tile(np.arange(256, dtype=np.uint8).view(dtype), (2, 1, 1))
    product = jax.jit(functools.partial(way, gives="out", dtype=np.dtype("float32")))
    got = product(np.int32([1, 40]), np.ones((41, 1), np.float32), weights)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(got, np.tile(weights[0].astype(np.float32), (41, 1)))


@pytest.mark.cpu
@pytest.mark.parametrize("axis", [1, 2])
def test_every_power_of_two_scales_its_block(axis):
    scales = np.arange(256, dtype=np.uint8).view(jnp.float8_e8m0fnu).reshape(256, 1, 1)
    shape = (256, 32, 1) if axis == 1 else (256, 1, 32)
    values = np.zeros(shape, jnp.float8_e4m3fn)
    values[:, 0, 0] = 1
    weights = moeway.Quantized(values, scales, "mxfp8", axis)
    rows = np.ones((256, shape[1]), np.float32)
    got = moeway.grouped_matmul(rows, weights, np.ones(256, np.int32))
    np.testing.assert_array_equal(np.asarray(got)[:, 0], scales.ravel().astype(np.float32))


@pytest.mark.parametrize(
    ("rows", "weights", "want"),
    [
        ("bfloat16", "int8", "bfloat16"),
        ("float8_e5m2", "float16", "float16"),
        ("float8_e4m3fn", "int8", "float32"),
        ("int8", "quantised bfloat16", "bfloat16"),
        ("float32", "quantised bfloat16", "float32"),
        ("quantised bfloat16", "quantised bfloat16", "bfloat16"),
    ],
)
def test_the_result_has_the_dtype_of_the_wide_operands(rows, weights, want):
    def make(kind, shape):
        x = jnp.ones(shape, kind.split()[-1])
        return moeway.quantize(x, "fp8") if " " in kind else x

    def product():
        return moeway.grouped_matmul(make(rows, (5, 2)), make(weights, (3, 2, 4)), SIZES)

    assert jax.eval_shape(product).dtype == want


def wide_operands(dtype="float32", lead=()):
    rng = np.random.default_rng(0)
    return tuple(inputs.normal(rng, (*lead, *shape), dtype) for shape in [(6, 40), (3, 40, 5)])


def quantised(rows, weights):
    return moeway.quantize(rows, "mxfp8"), moeway.quantize(weights, "int8", axis=1)


def narrow_product(rows, weights):
    return moeway.grouped_matmul(*quantised(rows, weights), SIZES)


def dense_product(rows, weights):
    """What `narrow_product` computes, written with JAX's own operations."""
    pairs = zip((rows, weights), quantised(*jax.lax.stop_gradient((rows, weights))), strict=True)
    r, w = (x + jax.lax.stop_gradient(narrow.dequantize() - x) for x, narrow in pairs)
    return jnp.einsum("rg,ri,gio->ro", groups(SIZES, 6).astype(r.dtype), r, w)


def loss_of(product):
    return lambda *xs: jnp.sin(product(*xs) / 4).sum()


def gradient_of(product):
    return jax.grad(loss_of(product), (0, 1))


def second_gradient_of(product):
    def size(*xs):
        return sum((gradient**2).sum() for gradient in gradient_of(product)(*xs))

    return jax.grad(size, (0, 1))


def over_batch(product):
    def run(rows, weights):
        return jax.vmap(gradient_of(product), (0, None))(jnp.stack([rows, -2 * rows]), weights)

    return run


TRANSFORMATIONS = {
    "grad of grad": second_gradient_of,
    "jvp of grad": lambda product: lambda *xs: jax.jvp(gradient_of(product), xs, xs)[1],
    "vmap": over_batch,
    "checkpoint": lambda product: gradient_of(jax.checkpoint(product)),
}


@pytest.mark.parametrize(
    "name",
    [
        "grad of grad",
        "vmap",
        *(pytest.param(name, marks=pytest.mark.long) for name in ("jvp of grad", "checkpoint")),
    ],
)
def test_derivatives_pass_straight_through(name):
    transform = TRANSFORMATIONS[name]
    both = jax.jit(lambda *xs: (transform(narrow_product)(*xs), transform(dense_product)(*xs)))
    assert_close(*both(*wide_operands()), 1e-4)


def test_a_gradient_too_small_for_fp8_keeps_its_value_and_dtype():
    def gradients(product):
        return jax.grad(lambda *xs: 1e-12 * product(*xs).astype(jnp.float32).sum(), (0, 1))

    operands = wide_operands("bfloat16")
    got = gradients(narrow_product)(*operands)
    assert [x.dtype for x in got] == [jnp.bfloat16] * 2
    assert_close(got, jax.jit(gradients(dense_product))(*operands), 0.02)


def test_rows_have_a_gradient_beside_weights_of_int8():
    rows, weights = wide_operands()
    weights = np.int8(10 * weights)
    got = jax.jit(jax.grad(lambda *xs: moeway.grouped_matmul(*xs, SIZES).sum()))(rows, weights)
    assert_close(got, reference(rows, weights, np.ones((6, 5)), SIZES)[1])


def test_an_exported_program_takes_a_quantised_operand():
    rows, weights = wide_operands()
    arguments = rows, moeway.quantize(weights, "fp8", axis=1), SIZES
    export = jax.export.export(
        jax.jit(moeway.grouped_matmul), disabled_checks=moeway.export_checks()
    )
    loaded = jax.export.deserialize(export(*arguments).serialize())
    np.testing.assert_array_equal(loaded.call(*arguments), moeway.grouped_matmul(*arguments))


@pytest.mark.cpu
def test_the_backward_pass_keeps_only_the_narrow_rows():
    rows = jax.ShapeDtypeStruct((4096, 128), np.float32)
    weights = jax.ShapeDtypeStruct((64, 3, 128, 128), np.float32)

    def temporaries(prepare):
        def loss(rows, weights):
            def layer(rows, weights):
                return moeway.grouped_matmul(prepare(rows), weights, SIZES), None

            return jax.lax.scan(layer, rows, weights)[0].sum()

        program = jax.jit(jax.grad(loss, (0, 1))).lower(rows, weights).compile()
        return program.memory_analysis().temp_size_in_bytes

    # On the CPU, XLA would itself widen an fp8 array that a loop fills.
    assert temporaries(lambda x: moeway.quantize(x, "int8")) < 0.4 * temporaries(lambda x: x)


@pytest.mark.parametrize(
    "platform",
    [
        pytest.param("cpu", marks=pytest.mark.cpu),
        pytest.param("rocm", marks=needs_kernels),
        pytest.param("cuda", marks=[needs_kernels, pytest.mark.long]),
    ],
)
@pytest.mark.parametrize("format", ["fp8", "mxfp4"])
def test_a_kernel_gets_the_weights_as_they_are_stored(platform, format):
    weights = jax.ShapeDtypeStruct((3, 256, 512), jnp.bfloat16)
    weights = jax.eval_shape(lambda w: moeway.quantize(w, format, 1).without_gradient(), weights)
    rows = jax.ShapeDtypeStruct((1024, 256), jnp.bfloat16)
    loss = jax.value_and_grad(lambda *xs: moeway.grouped_matmul(*xs, SIZES).sum())
    text = jax.jit(loss).trace(rows, weights).lower(lowering_platforms=(platform,)).as_text()
    assert text.count("custom_call @") == 2
    assert not any(f"3x256x512x{wide}>" in text for wide in ("bf16", "f32"))


@pytest.mark.parametrize("format", [None, pytest.param("fp8", marks=pytest.mark.long)])
def test_vmap_keeps_a_batch_split_over_an_explicit_mesh_axis(format):
    mesh = harness.mesh((jax.sharding.AxisType.Explicit,), stage=2)
    operands = wide_operands(lead=(4,))

    def product(rows, weights):
        weights = moeway.quantize(weights, format, axis=1) if format else weights
        return moeway.grouped_matmul(rows, weights, SIZES)

    step = jax.jit(jax.vmap(jax.value_and_grad(loss_of(product), (0, 1))))
    want = step(*operands)
    with jax.set_mesh(mesh):
        got = step(*harness.put(operands, mesh))
    assert all(x.sharding.spec[0] == "stage" for x in jax.tree.leaves(got))
    assert_close(got, want)


@pytest.mark.parametrize("is_reduced", [pytest.param(False, marks=pytest.mark.long), True])
@pytest.mark.parametrize("format", [None, "fp8"])
def test_weights_that_devices_share_get_the_sum_of_their_gradients(format, is_reduced):
    mesh = harness.mesh((jax.sharding.AxisType.Explicit,), dp=2)
    rows, weights = wide_operands(lead=(2,))[0], wide_operands()[1]
    spec = P(reduced={"dp"}) if is_reduced else P()

    def product(rows, weights):
        return moeway.grouped_matmul(rows, weights, SIZES)

    def gradient(product, rows, weights):
        got = jax.jit(jax.grad(loss_of(product), 1))(rows, weights)
        return got.carrier if format else got

    if format:
        weights = jax.jit(lambda w: moeway.quantize(w, format, axis=1))(weights)
    whole = gradient(jax.vmap(product, (0, None)), rows, weights)
    mapped = jax.shard_map(product, in_specs=(P("dp"), spec), out_specs=P("dp"))
    with jax.set_mesh(mesh):
        got = gradient(mapped, *jax.device_put((rows.reshape(12, 40), weights), (P("dp"), spec)))
        assert got.sharding.spec.unreduced == spec.reduced
        got = jax.jit(lambda x: jax.sharding.reshard(x, P()))(got)
    assert_close(got, whole)


def test_a_quantised_operand_that_does_not_fit_together_is_named():
    rows, weights = wide_operands()
    good = moeway.quantize(weights, "mxfp8", axis=1)
    turned = moeway.Quantized(good.values, good.scales, "mxfp8", axis=2)
    with pytest.raises(ValueError, match=r"weights has scales of shape \(3, 2, 5\)"):
        moeway.grouped_matmul(rows, turned, SIZES)
    carried = moeway.Quantized(good.values, good.scales, "mxfp8", axis=1, carrier=rows)
    with pytest.raises(ValueError, match=r"its carrier is float32\[6, 40\]"):
        moeway.grouped_matmul(rows, carried, SIZES)
