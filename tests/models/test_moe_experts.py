"""What `expert_fn` may take, do and return inside `moeway.moe`."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import moeway
from support import harness, model
from support.moe import (
    EVERYTHING,
    NUM_EXPERTS,
    ROUNDS,
    assert_close,
    crowded,
    dense,
    experts,
    layer,
    long,
    operands,
)


@pytest.mark.parametrize("options", [{"chunks": 3, "spares": 2}, long(EVERYTHING)], ids=str)
def test_the_routing_that_the_experts_get_describes_their_rows_and_parameters(options):
    w, x, ids, weights = crowded(12)

    def by_row(params, rows, routing):
        own, number = (leaf[routing.expert] for leaf in params)
        agrees = number == routing.group_experts[routing.expert]
        sizes = (routing.expert[:, None] == jnp.arange(len(params[0]))).sum(0)
        out = jnp.tanh(jnp.einsum("rh,rho->ro", rows, own)) * agrees[:, None]
        return out * (sizes == routing.group_sizes).all()

    run = functools.partial(layer, by_row, pass_routing=True, **options)
    out = jax.jit(run)((w, np.arange(NUM_EXPERTS)), x, ids, weights)
    assert_close(out, dense(w, x, ids, weights))


@pytest.mark.parametrize("options", [ROUNDS, long({}), long(EVERYTHING)], ids=str)
def test_aux_is_the_sum_over_all_calls_of_the_experts_and_has_a_gradient(options):
    w, x, ids, weights = crowded(8)
    chosen = (ids[..., None] == np.arange(NUM_EXPERTS)).any(1)

    def reporting(w, rows, routing):
        out = experts(w, rows, routing.group_sizes)
        counts = jnp.zeros(NUM_EXPERTS, int).at[routing.group_experts].add(routing.group_sizes)
        # No loss reads the norms, whose slope at a padding row is not finite.
        norms = jnp.sqrt((out**2).sum(1)).sum()
        return out, {"counts": counts, "energy": (out**2).sum(), "norms": norms}

    def loss(w, x):
        out, aux = layer(reporting, w, x, ids, weights, has_aux=True, pass_routing=True, **options)
        return (out**2).sum() + aux["energy"].sum(), aux

    def dense_loss(w, x):
        energy = (jnp.tanh(jnp.einsum("th,eho->teo", x, w)) ** 2 * chosen[..., None]).sum()
        return (dense(w, x, ids, weights) ** 2).sum() + energy

    (value, aux), gradients = jax.jit(jax.value_and_grad(loss, (0, 1), has_aux=True))(w, x)
    assert (aux["counts"].shape, aux["norms"].shape) == ((2, NUM_EXPERTS), (2,))
    assert aux["counts"].sum(0).tolist() == chosen.sum(0).tolist()
    model.assert_close((value, gradients), jax.jit(jax.value_and_grad(dense_loss, (0, 1)))(w, x))


def test_aux_has_an_entry_for_each_device_in_the_order_of_the_mesh_and_precedes_the_routing():
    def placed(w, rows, group_sizes):
        return rows, (jax.lax.axis_index(("ep", "dp")), 7)

    options = {"mesh": harness.mesh(ep=2, dp=2), "token_spec": P(("dp", "ep")), "has_aux": True}
    run = functools.partial(layer, placed, return_routing=True, return_stats=True, **options)
    _, (places, sevens), routing, stats = jax.jit(run)(*operands(4))
    assert (places.tolist(), sevens.tolist()) == ([0, 1, 2, 3], [7] * 4)
    assert (type(routing), type(stats)) == (moeway.Routing, moeway.Stats)


@pytest.mark.long
def test_the_megablox_kernel_of_jax_runs_as_the_experts():
    from jax.experimental.pallas.ops.tpu import megablox

    w, x, ids, weights = operands(8, hidden=128, outputs=128)
    w /= 16

    def kernel(w, rows, group_sizes):
        out = megablox.gmm(rows, w, group_sizes, interpret=True)
        # It leaves the rows after the last group unwritten.
        return jnp.tanh(jnp.where(jnp.arange(len(out))[:, None] < group_sizes.sum(), out, 0))

    def with_gradients(fn):
        return jax.jit(jax.value_and_grad(lambda w, x: (fn(w, x, ids, weights) ** 2).sum(), (0, 1)))

    got = with_gradients(functools.partial(layer, kernel, capacity=128, check_vma=False))(w, x)
    model.assert_close(got, with_gradients(dense)(w, x))


@pytest.mark.parametrize(
    ("ending", "axis_type", "num_tokens", "check_vma"),
    [
        ("psum_scatter", AxisType.Explicit, 3, True),
        long("psum_scatter", AxisType.Auto, 4, False),
        long("unreduced", AxisType.Explicit, 3, True),
        long("unreduced", AxisType.Explicit, 4, False),
    ],
    ids=str,
)
def test_out_spec_describes_experts_that_leave_their_result_split(
    ending, axis_type, num_tokens, check_vma
):
    mesh, (w, x, ids, weights) = harness.mesh((axis_type,) * 2, ep=2, tp=2), operands(num_tokens)
    down = np.float32(w[:, :4] / 2)
    of_values, unreduced = ("tp", set()) if ending == "psum_scatter" else (None, {"tp"})
    spec = P("ep", of_values, unreduced=unreduced)

    def split(params, rows, sizes):
        out = moeway.grouped_matmul(experts(params[0], rows, sizes), params[1], sizes)
        if ending == "unreduced":
            return out
        return jax.lax.psum_scatter(out, "tp", scatter_dimension=1, tiled=True)

    def loss(params, x, weights):
        specs = {"param_specs": (P("ep", None, "tp"), P("ep", "tp")), "out_spec": spec}
        out = layer(split, params, x, ids, weights, mesh=mesh, check_vma=check_vma, **specs)
        if axis_type == AxisType.Explicit:
            wanted = spec.update(partitions=(None if num_tokens % 2 else "ep", of_values))
            assert jax.typeof(out).sharding.spec == wanted
            out = jax.sharding.reshard(out, P())
        return (out**2).sum()

    def dense_loss(params, x, weights):
        hidden = jnp.tanh(jnp.einsum("th,tkho->tko", x, params[0][ids]))
        out = jnp.einsum("tko,tkop,tk->tp", hidden, params[1][ids], weights * (ids >= 0))
        return (out**2).sum()

    want = jax.jit(jax.value_and_grad(dense_loss, (0, 1, 2)))((w, down), x, weights)
    with jax.set_mesh(mesh):
        got = jax.jit(jax.value_and_grad(loss, (0, 1, 2)))((w, down), x, weights)
    model.assert_close(jax.device_get(got), want)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Module:
    """As in Equinox, every field is a leaf."""

    w: jax.Array
    activation: Callable
    is_training: bool = False
    width: int = 4
    name: str = "experts"

    def __call__(self, rows, group_sizes):
        assert (self.is_training, self.name) == (False, "experts")
        return self.activation(moeway.grouped_matmul(rows, self.w, group_sizes))[:, : self.width]


@pytest.mark.parametrize(
    ("options", "specs"),
    [({}, None), long(EVERYTHING, Module(P("ep"), None, None, None, None))],
    ids=["default", "with specs"],
)
def test_parameters_that_are_not_arrays_reach_the_experts_as_they_are(options, specs):
    w, *tokens = crowded(8)

    @jax.jit
    def run(w):
        return layer(Module.__call__, Module(w, jnp.tanh), *tokens, param_specs=specs, **options)

    assert_close(run(w), dense(w, *tokens))


def test_a_number_that_all_experts_share_serves_as_an_array_and_in_python():
    w, *tokens = operands(4)

    def scaled(params, rows, group_sizes):
        w, size, (one, flag) = params
        assert type(size) is int and flag
        return experts(w, rows, group_sizes) * one.astype(rows.dtype)

    specs = P("ep"), P("ep"), P()
    got = jax.jit(lambda w: layer(scaled, (w, 3, (1.0, True)), *tokens, param_specs=specs))(w)
    assert_close(got, dense(w, *tokens))


@pytest.mark.parametrize(
    "wrap", [jax.new_ref, lambda w: jax.vjp(lambda w: w, w)[0]], ids=["ref", "from vjp"]
)
def test_every_kind_of_array_among_the_parameters_is_split(wrap):
    w, *tokens = operands(4)

    def shapes(params, rows, group_sizes):
        assert params[0].shape == (NUM_EXPERTS // 2, *w.shape[1:])
        assert params[1] is np.float32
        return rows

    params = wrap(w), np.float32
    jax.eval_shape(lambda: layer(shapes, params, *tokens, num_experts=NUM_EXPERTS))


def test_keys_among_the_tokens_and_the_parameters_are_padded_like_other_arrays():
    _, _, ids, _ = operands(5, num_experts=3)
    keys = jax.random.split(jax.random.key(0), 8)
    numbers = jax.vmap(jax.random.uniform)

    def drawing(own, rows, routing):
        return numbers(own)[routing.expert] * numbers(rows)

    options = {"spares": 2, "chunks": 2, "pass_routing": True}
    run = jax.jit(
        lambda keys: layer(drawing, keys[:3], keys[3:], ids, np.ones(ids.shape), **options)
    )
    drawn = np.asarray(numbers(keys))
    assert_close(run(keys), drawn[3:] * np.where(ids >= 0, drawn[:3][ids], 0).sum(1))


@pytest.mark.parametrize(
    ("result", "options", "message"),
    [
        (lambda rows: (rows, 1), {}, "pass has_aux=True"),
        (lambda rows: rows, {"has_aux": True}, r"must return \(rows, aux\)"),
        (lambda rows: (rows, {"a": print}), {"has_aux": True}, r"aux\['a'\] must be an array"),
        (lambda rows: (rows, moeway.quantize(rows, "fp8")), {"has_aux": True}, "not Quantized"),
        (lambda rows: None, {}, "the rows that expert_fn returns must be an array"),
        (lambda rows: rows * jax.lax.axis_index("tp"), {}, r"differ along \('tp',\).*psum"),
        (lambda rows: rows, {"out_spec": P(unreduced={"tp"})}, "not the terms of a sum"),
        (lambda rows: rows, {"out_spec": P("tp")}, "must split the tokens as token_spec does"),
        (lambda rows: rows, {"out_spec": "ep"}, "out_spec must be a PartitionSpec"),
        (lambda rows: rows, {"param_specs": (P(), P())}, "the structure of expert_params"),
    ],
)
def test_experts_that_do_not_fit_the_options_are_named(result, options, message):
    mesh = harness.mesh((AxisType.Explicit,) * 2, ep=2, tp=2)
    run = functools.partial(layer, lambda _, rows, sizes: result(rows), mesh=mesh, **options)
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(run, *operands(4))
