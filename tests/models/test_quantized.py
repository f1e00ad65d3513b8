"""`quantize` and `Quantized`, away from any exchange."""

import dataclasses
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import moeway
from support import harness, inputs, reference


def normal(*shape, dtype=np.float32):
    return inputs.normal(np.random.default_rng(0), shape, dtype)


@pytest.mark.parametrize("format", reference.WIRES)
def test_values_and_scales_are_the_references_along_an_inner_axis(format):
    rows = normal(6, 150) * np.float32([[0], [1e-30], [1e-3], [1], [300], [1e37]])
    rows[3, 140] = np.inf
    rows = rows.astype(jnp.bfloat16)
    values, scales = reference.encode(rows, format)

    def as_columns(matrix):
        return matrix.reshape(2, 3, -1).swapaxes(1, 2)

    got = moeway.quantize(as_columns(rows), format, axis=1)
    assert (got.shape, got.dtype, got.axis) == ((2, 150, 3), jnp.bfloat16, -2)
    harness.assert_same_bits(np.asarray(got.values), as_columns(values))
    harness.assert_same_bits(np.asarray(got.scales), as_columns(scales))
    restored = np.asarray(jax.jit(moeway.Quantized.dequantize)(got), np.float32)
    np.testing.assert_array_equal(
        restored, as_columns(reference.quantise(rows, format)).astype("f")
    )


@pytest.mark.parametrize(
    ("format", "block", "scale_bits", "values"),
    [
        # The scale is 2^floor(log2(largest)) over the element's largest power of two: 256, or 4.
        ("mxfp8", [1, -0.5, 2.0**-17], 127 - 8, [256, -128, 2.0**-9]),
        ("mxfp4", [8, 1, -3], 127 + 1, [4, 0.5, -1.5]),
        # What passes the largest element is clamped, and ties go to the even one.
        ("mxfp8", [511, -500, 17, 19], 127, [448, -448, 16, 20]),
        ("mxfp4", [-7.9, 2.5, 3.5, 0.25], 127, [-6, 2, 4, 0]),
        # E8M0 has no zero. Its least value is 2^-127, and its one NaN spoils the whole block.
        ("mxfp8", [2.0**-120], 0, [128]),
        ("mxfp4", [0], 0, [0]),
        ("mxfp8", [1, np.nan], 255, [0, 0]),
    ],
)
def test_mx_blocks_follow_the_specification(format, block, scale_bits, values):
    got = moeway.quantize(np.pad(np.float32(block), (0, 32 - len(block))), format)
    assert np.asarray(got.scales).view(np.uint8).tolist() == [scale_bits]
    assert np.asarray(got.values, np.float32)[: len(block)].tolist() == values
    scale = np.nan if scale_bits == 255 else 2.0 ** (scale_bits - 127)
    np.testing.assert_array_equal(got.dequantize()[: len(block)], np.multiply(values, scale))


def test_int8_has_one_scale_for_the_whole_axis():
    x = normal(2, 300, 5)
    got, scales = moeway.quantize(x, "int8", 1), np.abs(x).max(1, keepdims=True) / np.float32(127)
    harness.assert_same_bits(np.asarray(got.scales), scales)
    harness.assert_same_bits(np.asarray(got.values), np.rint(x / scales).astype(np.int8))
    np.testing.assert_array_equal(got.dequantize(), np.rint(x / scales) * scales)


@pytest.mark.parametrize("format", ["mxfp8", "int8"])
def test_derivatives_pass_straight_through_in_the_original_dtype(format):
    x = normal(3, 40, dtype=jnp.bfloat16)

    def loss(x):
        # This cotangent would be zero in fp8.
        return (
            2.0**-30
            * (jax.jit(moeway.quantize, static_argnums=1)(x, format).dequantize() ** 2).sum()
        )

    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        first, second = jax.jit(lambda x: jax.jvp(jax.vmap(jax.grad(loss)), [x], [x]))(x)
        restored = moeway.quantize(x, format).dequantize()
    harness.assert_same_bits(np.asarray(first), np.asarray(2.0**-29 * restored))
    harness.assert_same_bits(np.asarray(second), np.asarray(2.0**-29 * jnp.asarray(x)))


def test_weights_that_are_stored_hold_only_values_and_scales():
    w = normal(2, 128, 8, dtype=jnp.bfloat16)
    jitted = jax.jit(lambda w: moeway.quantize(w, "fp8", 1).without_gradient())
    for stored in (moeway.quantize(w, "fp8", 1), jitted(w)):
        assert [leaf.nbytes for leaf in jax.tree.leaves(stored)] == [w.size, 4 * 2 * 8]


def test_float64_stands_for_float32_while_jax_has_no_64_bits():
    w = moeway.quantize(normal(1, 8, 4), "int8", 1)
    claimed = moeway.Quantized(w.values, w.scales, "int8", axis=1, dtype=np.float64)
    with jax.enable_x64(False):
        got = moeway.grouped_matmul(np.eye(8, dtype=np.float32), claimed, np.int32([8]))
        np.testing.assert_allclose(got, claimed.dequantize()[0], rtol=1e-6, strict=True)


def test_differentiating_a_constant_warns_unless_it_is_frozen():
    stored = moeway.quantize(normal(2, 8), "fp8")
    with pytest.warns(UserWarning, match="call moeway.quantize inside the function"):
        jax.make_jaxpr(jax.grad(lambda q: q.dequantize().sum()))(stored)
    with warnings.catch_warnings(action="error"):
        jax.make_jaxpr(jax.grad(lambda q: q.without_gradient().dequantize().sum()))(stored)
        jax.make_jaxpr(jax.grad(lambda x: (x * stored.dequantize()).sum()))(1.0)


def test_an_explicit_sharding_is_kept():
    with jax.set_mesh(harness.mesh((AxisType.Explicit,) * 2, ep=2, tp=2)):
        w = jax.device_put(normal(2, 64, 4), P("ep", "tp"))
        for format in ("mxfp4", "int8"):
            restored = jax.jit(lambda w, f=format: moeway.quantize(w, f, 1).dequantize())(w)
            assert jax.typeof(restored) == jax.typeof(w)


def test_an_exported_program_may_take_and_return_a_quantized():
    stored = moeway.quantize(normal(2, 8, dtype=jnp.bfloat16), "int8")
    exported = jax.export.export(jax.jit(lambda q: (q, q.dequantize())))(stored)
    again, restored = jax.export.deserialize(exported.serialize()).call(stored)
    assert jax.tree.structure(again) == jax.tree.structure(stored)
    np.testing.assert_array_equal(restored, stored.dequantize())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: moeway.quantize(x, "e4m3"), "format must be one of"),
        (lambda x: moeway.quantize(x, "fp8", 2), r"axis is 2, but the array has shape \(4, 64\)"),
        (lambda x: moeway.quantize(x, "fp8", 1.0), "axis must be a static integer"),
        (lambda x: moeway.quantize(x[0, :1].reshape(()), "fp8"), "a scalar has no axis"),
        (lambda x: moeway.quantize(x.astype(int), "fp8"), "x must be float16"),
        (lambda x: moeway.Quantized(x, x, "fp8").dequantize(), "has float32 values and"),
        (
            lambda x: dataclasses.replace(moeway.quantize(x, "fp4"), axis=0).dequantize(),
            r"scales of shape \(4, 2\), but .* need \(1, 64\)",
        ),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(normal(4, 64))
