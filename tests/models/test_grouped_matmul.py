"""`moeway.grouped_matmul`: its two ways on the CPU, its kernels for GPUs, and `ragged_dot`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import moeway
from moeway import _grouped, _grouped_kernels
from support import harness, inputs


def groups(sizes, num_rows):
    """`[rows, groups]`: whether each row is in each group."""
    ends = np.cumsum(np.maximum(sizes, 0))
    rows = np.arange(num_rows)[:, None]
    return (ends - np.maximum(sizes, 0) <= rows) & (rows < ends)


def operands(num_rows, num_inputs, num_outputs, dtypes=("float32", "float32")):
    rng = np.random.default_rng(0)
    rows = inputs.normal(rng, (num_rows, num_inputs), dtypes[0])
    return rows, inputs.normal(rng, (3, num_inputs, num_outputs), dtypes[1])


def with_gradients(rows, weights, cotangent, sizes):
    out, pull_back = jax.vjp(lambda *xs: moeway.grouped_matmul(*xs, sizes), rows, weights)
    return out, *pull_back(cotangent)


def through(way, rows, weights, cotangent, sizes):
    product = functools.partial(way, sizes)
    return (
        product(rows, weights, "out", cotangent.dtype),
        product(cotangent, weights, "rows", rows.dtype),
        product(rows, cotangent, "weights", weights.dtype),
    )


through_ragged_dot = functools.partial(through, _grouped._by_ragged_dot)
through_kernels = functools.partial(
    through, functools.partial(_grouped._by_kernels, interpret=True)
)
HAS_KERNELS = jax.__version_info__ < _grouped._GROUPS_ON_GPUS
needs_kernels = pytest.mark.skipif(not HAS_KERNELS, reason="this JAX has a grouped product")


@pytest.mark.parametrize(
    ("program", "shape", "dtypes"),
    [
        (with_gradients, (300, 5, 7), ("float32", "float32")),
        (with_gradients, (150, 3, 2), ("bfloat16", "bfloat16")),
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
        r, w, c = (x.astype(np.float64) for x in (rows, weights, cotangent))
        wanted = (
            np.einsum("rg,ri,gio->ro", member, r, w).astype(cotangent.dtype),
            np.einsum("rg,ro,gio->ri", member, c, w).astype(rows.dtype),
            np.einsum("rg,ri,ro->gio", member, r, c).astype(weights.dtype),
        )
        for got, want in zip(results, wanted, strict=True):
            assert got.dtype == want.dtype
            got, want, eps = np.float64(got), np.float64(want), float(jnp.finfo(got.dtype).eps)
            np.testing.assert_allclose(got, want, atol=max(eps, 1e-5) * np.abs(want).max())


@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_few_rows_in_the_other_dtypes_without_jit(dtype):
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
    # The loop's own form of the result is as large as the rows.
    assert program.memory_analysis().temp_size_in_bytes < rows.nbytes + weights.nbytes / 2


def test_empty_operands_give_zeros():
    shapes = [(0, 2, 2), (4, 0, 2), (4, 2, 0), (200, 0, 2)]
    cases = [(*operands(*shape), np.ones(shape[::2], np.float32)) for shape in shapes]
    got = jax.jit(lambda cases: [with_gradients(*c, np.ones(3, np.int32)) for c in cases])(cases)
    for results, (rows, weights, cotangent) in zip(got, cases, strict=True):
        for result, like in zip(results, (cotangent, rows, weights), strict=True):
            np.testing.assert_array_equal(result, np.zeros_like(like), strict=True)


@needs_kernels
def test_the_kernels_do_little_more_than_the_useful_work(monkeypatch):
    """The groups are the reference job's on 8 ranks, in the default capacity. Blocks divide its
    widths, so narrow matrices waste the same share."""

    def counted(left, right, dot=_grouped_kernels._dot):
        jax.debug.callback(lambda: work.append(left.size * right.shape[1]))
        return dot(left, right)

    monkeypatch.setattr(_grouped_kernels, "_dot", counted)
    rows, weights = np.ones((8192, 16), jnp.bfloat16), np.ones((32, 16, 16), jnp.bfloat16)
    rng, work = np.random.default_rng(0), []
    programs = [
        jax.jit(
            functools.partial(_grouped._by_kernels, gives=gives, dtype=rows.dtype, interpret=True)
        )
        for gives in ("out", "weights")
    ]
    # Training has groups of 1,024 rows, of which six stand for all. Decoding has groups of 32.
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
