"""`moeway.grouped_matmul`: its ways on the CPU, its kernels for GPUs, and `ragged_dot`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import moeway
from moeway._grouped import kernels, ways
from support import harness, inputs
from support.grouped import (
    HAS_KERNELS,
    groups,
    needs_kernels,
    reference,
    through_kernels,
    through_ragged_dot,
    through_tiles,
)


def operands(num_rows, num_inputs, num_outputs, dtypes=("float32", "float32")):
    rng = np.random.default_rng(0)
    rows = inputs.normal(rng, (num_rows, num_inputs), dtypes[0])
    return rows, inputs.normal(rng, (3, num_inputs, num_outputs), dtypes[1])


def with_gradients(rows, weights, cotangent, sizes):
    out, pull_back = jax.vjp(lambda *xs: moeway.grouped_matmul(*xs, sizes), rows, weights)
    return out, *pull_back(cotangent)


@pytest.mark.parametrize(
    ("program", "shape", "dtypes"),
    [
        (with_gradients, (300, 5, 7), ("float32", "float32")),
        (with_gradients, (150, 3, 2), ("bfloat16", "bfloat16")),
        (through_tiles, (300, 5, 7), ("bfloat16", "bfloat16")),
        (with_gradients, (12, 19, 530), ("float32", "bfloat16")),
        (through_ragged_dot, (40, 5, 7), ("float16", "float32")),
        pytest.param(through_kernels, (300, 40, 130), ("float32", "bfloat16"), marks=needs_kernels),
    ],
)
def test_the_product_and_its_gradients_ignore_the_rows_after_the_groups(program, shape, dtypes):
    (rows, weights), num_rows = operands(*shape, dtypes), shape[0]
    rng = np.random.default_rng(1)
    cotangent = inputs.normal(rng, (num_rows, shape[2]), jnp.promote_types(*dtypes))
    edges = [[0, 0, 0], [num_rows, 0, 0], [0, 1, num_rows - 1], [5, -3, 2**31 - 1], [129, 16, 17]]
    run = jax.jit(program)
    for sizes in np.array([*edges, *rng.integers(num_rows // 2, size=(20, 3))], np.int32):
        member = groups(sizes.astype(np.int64), num_rows)
        spoiled = (
            np.where(member.any(1)[:, None], x, np.nan).astype(x.dtype) for x in (rows, cotangent)
        )
        with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
            results = run(next(spoiled), weights, next(spoiled), sizes)
        wanted = reference(rows, weights, cotangent, sizes)
        for got, want, like in zip(results, wanted, (cotangent, rows, weights), strict=True):
            assert got.dtype == like.dtype
            got, want, eps = np.float64(got), np.float64(want), float(jnp.finfo(got.dtype).eps)
            np.testing.assert_allclose(got, want, atol=max(eps, 1e-5) * np.abs(want).max())


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_group_may_span_several_of_the_cpus_blocks_along_every_axis(dtype):
    (rows, weights), sizes = operands(600, 531, 290, (dtype, dtype)), np.int32([547, 1, 50])
    cotangent = inputs.normal(np.random.default_rng(1), (600, 290), dtype)
    with jax.enable_x64(), jax.default_matmul_precision("highest"):
        results = jax.jit(with_gradients)(rows, weights, cotangent, sizes)
    for got, want in zip(results, reference(rows, weights, cotangent, sizes), strict=True):
        np.testing.assert_allclose(got, want, atol=4000 * np.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_few_rows_of_float16_or_float64_are_multiplied_without_jit(dtype):
    (rows, weights), sizes = operands(6, 9, 11, (dtype, dtype)), np.array([1, 0, 4], np.uint8)
    with jax.enable_x64():
        got = np.asarray(moeway.grouped_matmul(rows, weights, sizes))
    want = np.einsum("rg,ri,gio->ro", groups(sizes, 6), np.float64(rows), np.float64(weights))
    assert got.dtype == dtype
    np.testing.assert_allclose(got, want, atol=20 * np.finfo(dtype).eps)


def test_second_derivatives_and_vmap_match_a_dense_product():
    (rows, weights), sizes = operands(5, 2, 2), np.array([[2, 0, 2], [1, 3, 1]], np.int32)

    def dense(rows, weights, member):
        return jnp.einsum("rg,ri,gio->ro", member, rows, weights)

    def curvature(product, groups):
        gradient = jax.grad(lambda both: jnp.sin(product(*both, groups)).sum())
        return jax.jvp(gradient, [(rows, weights)], [(rows, weights)])[1]

    run = jax.jit(jax.vmap(curvature, (None, 0)), static_argnums=0)
    members = np.float32([groups(one, 5) for one in sizes])
    for got, want in zip(run(moeway.grouped_matmul, sizes), run(dense, members), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-5)


def test_mesh_axes_may_be_left_to_xla():
    cases = [operands(num_rows, 4, 4) for num_rows in (8, 200)]
    sizes, mesh = np.array([1, 2, 4], np.int32), harness.mesh(ep=1, tp=2)

    def products(cases):
        return [moeway.grouped_matmul(*case, sizes) for case in cases]

    mapped = jax.shard_map(products, mesh=mesh, in_specs=P(), out_specs=P(), axis_names={"ep"})
    got = jax.jit(mapped)(harness.put(cases, mesh, P(None, "tp")))
    for out, (rows, weights) in zip(got, cases, strict=True):
        want = np.einsum("rg,ri,gio->ro", groups(sizes, len(rows)), rows, weights)
        np.testing.assert_allclose(out, want, atol=1e-5)


@pytest.mark.cpu
def test_the_weights_are_not_copied():
    rows, weights = np.ones((4096, 128), jnp.bfloat16), np.ones((64, 128, 128), jnp.bfloat16)
    program = jax.jit(moeway.grouped_matmul).lower(rows, weights, np.ones(64, np.int32)).compile()
    assert program.memory_analysis().temp_size_in_bytes < weights.nbytes / 64


@pytest.mark.cpu
def test_a_rows_bits_do_not_depend_on_the_size_of_its_group():
    rows, weights = operands(40, 300, 70, ("float32", "bfloat16"))
    product = jax.jit(moeway.grouped_matmul)
    among_many = product(rows, weights, np.int32([40, 0, 0]))
    for size in 1, 2, 5, 13:
        among_few = product(rows, weights, np.int32([size, 0, 0]))
        np.testing.assert_array_equal(np.asarray(among_few)[:size], np.asarray(among_many)[:size])


@pytest.mark.cpu
def test_a_product_of_many_rows_is_exported_without_a_custom_call():
    arguments = *operands(200, 3, 2), np.ones((200, 2), np.float32), np.int32([90, 0, 100])
    exported = jax.export.export(jax.jit(with_gradients))(*arguments)
    for got, want in zip(exported.call(*arguments), reference(*arguments), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-4)


@pytest.mark.cpu
def test_the_target_that_older_programs_call_still_multiplies():
    (rows, weights), sizes = operands(20, 9, 40, ("float32", "bfloat16")), np.int32([3, 0, 15])
    call = jax.ffi.ffi_call("moeway_grouped_matmul", jax.ShapeDtypeStruct((20, 40), "float32"))
    want = reference(rows, weights, np.zeros((20, 40)), sizes)[0]
    np.testing.assert_allclose(call(sizes, rows, weights), want, atol=1e-5)


@pytest.mark.parametrize("way", ["natively", "by_ragged_dot", "by_tiles"])
def test_a_wider_result_is_not_rounded_to_the_operands_dtype(way):
    (rows, weights), sizes = operands(6, 40, 5, ("bfloat16", "bfloat16")), np.int32([1, 2, 3])
    product = functools.partial(getattr(ways, way), gives="out", dtype=np.dtype("float32"))
    want = reference(rows, weights, np.zeros((6, 5)), sizes)[0]
    np.testing.assert_allclose(jax.jit(product)(sizes, rows, weights), want, atol=1e-5)


def test_the_gradients_keep_their_dtypes_under_a_preferred_element_type():
    (rows, weights), sizes = operands(6, 4, 5, ("bfloat16", "float16")), np.int32([1, 2, 3])

    def dtypes(preferred):
        def both(*xs):
            out, pull_back = jax.vjp(
                lambda *xs: moeway.grouped_matmul(*xs, sizes, preferred_element_type=preferred), *xs
            )
            return out, *pull_back(out)

        return [x.dtype.name for x in jax.eval_shape(both, rows, weights)]

    assert dtypes(None) == ["float32", "bfloat16", "float16"]
    assert dtypes(jnp.float16) == ["float16", "bfloat16", "float16"]


@pytest.mark.parametrize("platform", ["tpu", pytest.param("rocm", marks=needs_kernels)])
def test_a_precision_reaches_the_product_and_both_gradients(platform, monkeypatch):
    (rows, weights), sizes, seen = operands(16, 16, 16), np.int32([1, 2, 3]), []
    way = "by_kernels" if platform == "rocm" else "by_ragged_dot"
    product = getattr(ways, way)

    def watched(*operands, **options):
        seen.append(str(jax.make_jaxpr(functools.partial(product, **options))(*operands)))
        return product(*operands, **options)

    def num_highest(precision):
        def loss(*xs):
            return moeway.grouped_matmul(*xs, sizes, precision=precision).sum()

        seen.clear()
        traced = jax.jit(jax.value_and_grad(loss, (0, 1))).trace(rows, weights)
        traced.lower(lowering_platforms=(platform,))
        return sum("HIGHEST" in program for program in seen)

    monkeypatch.setattr(ways, way, watched)
    assert (num_highest(None), num_highest("highest")) == (0, 3)


def test_empty_operands_give_zeros():
    shapes = [(0, 2, 2), (4, 0, 2), (4, 2, 0), (200, 0, 2)]
    cases = [(*operands(*shape), np.ones(shape[::2], np.float32)) for shape in shapes]
    got = jax.jit(lambda cases: [with_gradients(*c, np.ones(3, np.int32)) for c in cases])(cases)
    for results, (rows, weights, cotangent) in zip(got, cases, strict=True):
        for result, like in zip(results, (cotangent, rows, weights), strict=True):
            np.testing.assert_array_equal(result, np.zeros_like(like), strict=True)


@needs_kernels
def test_the_kernels_do_little_more_than_the_useful_work(monkeypatch):
    """A rank has 32 experts, as in a model of 256 on 8 ranks. The kernels' blocks divide the widths
    of such a model, so only rows are wasted, and narrow matrices waste the same share."""

    def counted(left, right, *options, dot=kernels._dot):
        jax.debug.callback(lambda: work.append(left.size * right.shape[1]))
        return dot(left, right, *options)

    monkeypatch.setattr(kernels, "_dot", counted)
    rows, weights = np.ones((8192, 16), jnp.bfloat16), np.ones((32, 16, 16), jnp.bfloat16)
    rng, work = np.random.default_rng(0), []
    programs = [
        jax.jit(functools.partial(ways.by_kernels, gives=gives, dtype=rows.dtype, interpret=True))
        for gives in ("out", "weights")
    ]
    # Groups have about 1,024 rows in training, where six are enough to test, and 32 in decoding.
    for sizes in np.pad(rng.poisson(1024, 6), (0, 26)), rng.poisson(32, 32):
        for program, other in zip(programs, (weights, rows), strict=True):
            work.clear()
            program(np.int32(sizes), rows, other).block_until_ready()
            jax.effects_barrier()
            assert 1 <= sum(work) / (sizes.sum() * 16 * 16) <= 1.3


@pytest.mark.parametrize("platform", ["cuda", "rocm", "tpu"])
def test_accelerators_get_no_loop_and_a_kernel_only_where_xla_has_none(platform):
    shapes = (4 * 1024, 7168), (4 * 32, 7168, 2048), (4 * 1024, 2048)
    arguments = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes]
    arguments.append(jax.ShapeDtypeStruct((4 * 32,), np.int32))
    traced = harness.Program(with_gradients, harness.mesh(ep=4)).jitted.trace(*arguments)
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    has_kernels = HAS_KERNELS and platform != "tpu"
    assert text.count("custom_call @") == text.count("xla.gpu.triton") == 3 * has_kernels
    assert has_kernels or "dot" in text
    assert "stablehlo.while" not in text


def test_a_gpu_gets_no_kernel_where_it_would_be_exported_or_gather_the_experts():
    arguments = *operands(8, 2, 2), np.ones(3, np.int32)
    program = jax.jit(moeway.grouped_matmul)
    exported = jax.export.export(program, platforms=["rocm"])(*arguments)
    split = harness.put(arguments, harness.mesh(tp=2), (P("tp"), P(), P()))
    lowered = program.trace(*split).lower(lowering_platforms=("rocm",))
    for text in exported.mlir_module(), lowered.as_text():
        assert "dot" in text
        assert "triton" not in text


def test_mistakes_are_named():
    (rows, weights), sizes = operands(4, 2, 2), np.ones(3, np.int32)
    with pytest.raises(ValueError, match=r"not \(4, 2\), \(3, 2, 2\) and \(2,\)"):
        moeway.grouped_matmul(rows, weights, sizes[:2])
    with pytest.raises(TypeError, match="group_sizes must be integers"):
        moeway.grouped_matmul(rows, weights, np.float32(sizes))
    with pytest.raises(TypeError, match="weights must be float16"):
        moeway.grouped_matmul(rows, np.int32(weights), sizes)
    with pytest.raises(TypeError, match=r"preferred_element_type must be float16.*not int32"):
        moeway.grouped_matmul(rows, weights, sizes, preferred_element_type=np.int32)
    with pytest.raises(ValueError, match=r"(?i)precision"):
        moeway.grouped_matmul(rows, weights, sizes, precision="best")
    wrong_result = jax.ffi.ffi_call(
        "moeway_grouped_matmul", jax.ShapeDtypeStruct((5, 2), "float32")
    )
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="do not give"):
        jax.block_until_ready(wrong_result(sizes, rows, weights))


def test_sizes_whose_sum_passes_int32_are_cut_off_at_the_last_row():
    num_groups, num_rows = 2**15 + 1, 2**16
    sizes = np.full(num_groups, num_rows, np.int32)
    rows, weights = np.ones((num_rows, 1), np.float32), np.ones((num_groups, 1, 1), np.float32)
    out, to_rows, to_weights = jax.jit(with_gradients)(rows, weights, rows, sizes)
    assert (out == 1).all() and (to_rows == 1).all()
    assert to_weights[0, 0, 0] == num_rows and not to_weights[1:].any()


@pytest.mark.parametrize("size", [np.int64(2**32), np.uint64(2**63), np.uint32(2**31)])
def test_a_size_that_does_not_fit_in_int32_takes_all_the_rows_that_are_left(size):
    rows, weights = operands(6, 2, 2)
    sizes = np.array([1, size, 1], size.dtype)
    want = moeway.grouped_matmul(rows, weights, np.int32([1, 5, 0]))
    np.testing.assert_array_equal(moeway.grouped_matmul(rows, weights, sizes), want)
    with jax.enable_x64():
        np.testing.assert_array_equal(moeway.grouped_matmul(rows, weights, jnp.array(sizes)), want)
