"""`moeway.moe` in low precision."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import moeway
from support import harness, model, moe
from support.moe import EVERYTHING, ROUNDS, dense, experts, long


def crowded(*token_shape, **sizes):
    """Crowded operands with rows of 64 values, and weights that are scaled down to match."""
    w, *tokens = moe.crowded(*token_shape, hidden=64, **sizes)
    return w / 8, *tokens


def with_gradients(layer, w, x, ids, weights):
    def loss(w, x, weights):
        return (layer(w, x, ids, weights) ** 2).sum()

    return jax.device_get(jax.jit(jax.value_and_grad(loss, (0, 1, 2)))(w, x, weights))


def dense_of(w, x, *slots):
    w, x = (it.dequantize() if isinstance(it, moeway.Quantized) else it for it in (w, x))
    return dense(w, x, *slots)


def narrow_experts(w, rows, group_sizes):
    assert type(w) is type(rows) is moeway.Quantized
    return experts(w, rows, group_sizes)


@pytest.mark.parametrize(
    ("format", "options", "num_experts", "axis_type"),
    [
        ("mxfp8", {"spares": 2}, 3, AxisType.Auto),
        long("mxfp4", {"spares": 2, "chunks": 2}, 3, AxisType.Explicit),
        long("fp4", ROUNDS, 4, AxisType.Auto),
        long("int8", EVERYTHING, 3, AxisType.Explicit),
    ],
    ids=str,
)
def test_quantized_parameters_and_tokens_reach_the_experts_and_pass_gradients_through(
    format, options, num_experts, axis_type
):
    mesh, given = harness.mesh((axis_type,), ep=2), crowded(3, 3, num_experts=num_experts)

    def quantizing(layer, w, x, *slots):
        return layer(moeway.quantize(w, format, axis=1), moeway.quantize(x, format), *slots)

    layer = functools.partial(moeway.moe, narrow_experts, axis_name="ep", **options)
    with jax.set_mesh(mesh):
        got = with_gradients(functools.partial(quantizing, layer), *given)
    model.assert_close(got, with_gradients(functools.partial(quantizing, dense_of), *given))


@pytest.mark.long
@pytest.mark.parametrize("format", ["int8", "mxfp8"])
def test_constant_weights_may_be_split_along_their_blocks_and_count_experts_on_any_axis(format):
    w, x, ids, weights = crowded(8)
    w = moeway.quantize(w.swapaxes(0, 1), format, axis=0)

    def split(w, rows, group_sizes):
        partial = moeway.grouped_matmul(rows, w.dequantize().swapaxes(0, 1), group_sizes)
        return jnp.tanh(jax.lax.psum(partial, "tp"))

    specs = {"token_spec": P("ep", "tp"), "param_specs": P("tp", "ep"), "out_spec": P("ep")}
    options = {"mesh": harness.mesh(ep=2, tp=2), "num_experts": 4, "spares": 2, **specs}
    out = jax.jit(lambda w: moeway.moe(split, w, x, ids, weights, axis_name="ep", **options))(w)
    model.assert_close(out, dense(np.asarray(w.dequantize()).swapaxes(0, 1), x, ids, weights))


@pytest.mark.long
def test_reduced_parameters_can_be_quantized_and_keep_an_unreduced_gradient():
    w, x, ids, weights = crowded(8)
    spec, mesh = P("ep", None, None), harness.mesh((AxisType.Explicit,) * 2, dp=2, ep=2)

    def gradient(layer, w):
        def loss(w):
            narrow = moeway.quantize(w, "fp8", axis=1), moeway.quantize(x, "fp8")
            return (layer(*narrow, ids, weights) ** 2).sum()

        return jax.grad(loss)(w)

    @jax.jit
    def summed(w):
        layer = functools.partial(
            moeway.moe, narrow_experts, axis_name="ep", token_spec=P("dp"), spares=2
        )
        terms = gradient(layer, jax.sharding.reshard(w, spec.update(reduced={"dp"})))
        assert jax.typeof(terms).sharding.spec.unreduced == {"dp"}
        return jax.sharding.reshard(terms, spec)

    with jax.set_mesh(mesh):
        got = jax.device_get(summed(harness.put(w, mesh, spec)))
    model.assert_close(got, jax.jit(functools.partial(gradient, dense_of))(w))


def by_verbs(expert_fn, to_experts, back):
    def on_rank(w, x, ids, weights):
        routing = moeway.route(ids, num_experts=4, axis_name="ep")
        rows = expert_fn(w, moeway.dispatch(x, routing, **to_experts), routing.group_sizes)
        return moeway.combine(rows, routing, weights, **back)

    return harness.Program(on_rank, harness.mesh(ep=2)).mapped


@pytest.mark.parametrize(
    ("options", "to_experts", "back"),
    [
        long(
            {"wire": ("fp4", None), "grad_wire": ("mxfp8", "mxfp4")},
            {"wire": "fp4", "grad_wire": "mxfp8"},
            {"grad_wire": "mxfp4"},
        ),
        long(
            {"wire": [None, "mxfp4"], "grad_wire": "fp4"},
            {"grad_wire": "fp4"},
            {"wire": "mxfp4", "grad_wire": "fp4"},
        ),
    ],
    ids=["pairs", "one format"],
)
def test_each_direction_travels_in_its_own_format(options, to_experts, back):
    given, mesh = crowded(8), harness.mesh(ep=2)
    layer = functools.partial(moeway.moe, experts, axis_name="ep", mesh=mesh, **options)
    want = with_gradients(by_verbs(experts, to_experts, back), *given)
    model.assert_close(with_gradients(layer, *given), want)


@pytest.mark.parametrize("options", [{}, long(EVERYTHING)], ids=str)
def test_without_dequantize_the_experts_get_the_rows_as_they_travelled(options):
    given, formats = crowded(7), set()

    def noting(w, rows, group_sizes):
        formats.add((rows.format, rows.values.dtype))
        return experts(w, rows, group_sizes)

    options = {"mesh": harness.mesh(ep=2), "wire": ("mxfp8", None), "dequantize": False, **options}
    got = with_gradients(functools.partial(moeway.moe, noting, axis_name="ep", **options), *given)
    want = with_gradients(
        lambda w, x, *rest: dense_of(w, moeway.quantize(x, "mxfp8"), *rest), *given
    )
    assert formats == {("mxfp8", jnp.dtype(jnp.float8_e4m3fn))}
    model.assert_close(got, want)


@pytest.mark.long
def test_a_checkpoint_keeps_quantized_rows_in_their_format_and_sends_them_once():
    w, x, ids, weights = crowded(8)

    def layer(w, x):
        options = {"axis_name": "ep", "mesh": harness.mesh(ep=2), "dequantize": False}
        return moeway.moe(experts, w, x, ids, weights, wire=("fp8", None), **options).sum()

    policy = jax.checkpoint_policies.save_only_these_names("moeway_routing", "moeway_rows")
    kept = jax.checkpoint(layer, policy=policy)
    saved = jax.tree.leaves(jax.eval_shape(lambda *args: jax.vjp(kept, *args)[1], w, x))
    assert [it.dtype for it in saved if it.shape == (2 * 16, 64)] == [jnp.float8_e4m3fn]
    text = jax.jit(jax.value_and_grad(kept, (0, 1))).lower(w, x).as_text()
    assert text.count("@moeway_dispatch") == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"wire": ("fp8",)}, r"wire must be one format or a pair \(to_experts, back\)"),
        ({"grad_wire": ("fp8", "int8")}, "grad_wire must be one of"),
        ({"wire": (None, "fp8"), "dequantize": False}, "keeps rows in their wire format"),
    ],
)
def test_mistakes_in_the_formats_are_named(options, message):
    layer = functools.partial(moeway.moe, experts, axis_name="ep", mesh=harness.mesh(), **options)
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(layer, *crowded(4))


@pytest.mark.parametrize(
    ("w_axis", "x_axis", "options", "message"),
    [
        (1, 0, {}, "x shares scales between tokens"),
        (0, 1, {"spares": 1, "format": "int8"}, "expert_params shares scales between experts"),
        (1, 1, {"param_specs": P("ep", "tp")}, "into 2 parts, inside a block"),
        (1, 1, {"token_spec": P("ep", "tp")}, "x has a scale for each 128 values"),
    ],
)
def test_blocks_that_the_layer_would_cut_are_refused(w_axis, x_axis, options, message):
    options = {"axis_name": "ep", "mesh": harness.mesh(ep=2, tp=2), "token_spec": P(), **options}
    format = options.pop("format", "fp8")

    def layer(w, x, *slots):
        w, x = moeway.quantize(w, format, w_axis), moeway.quantize(x, format, x_axis)
        return moeway.moe(narrow_experts, w, x, *slots, **options)

    with pytest.raises(ValueError, match=message):
        jax.eval_shape(layer, *crowded(4))
