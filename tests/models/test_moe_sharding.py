"""How `moeway.moe` meets the shardings of a model around it."""

import functools
import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import moeway
from moeway import _specs
from support import harness, model
from support.moe import EVERYTHING, assert_close, dense, experts, long, operands

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
REDUCED = P("ep", reduced={"dp"})


@pytest.mark.parametrize(
    ("options", "num_experts"),
    [
        ({}, 4),
        long({"param_specs": REDUCED}, 4),
        long({"check_vma": False}, 4),
        long(EVERYTHING, 4),
        long({"spares": 2}, 3),
    ],
    ids=str,
)
def test_gradients_of_reduced_parameters_are_summed_once_after_a_scan(options, num_experts):
    mesh = harness.mesh((EXPLICIT,) * 2, dp=2, ep=2)
    w, *batches = operands(3, 8, num_experts=num_experts)
    w_spec = P("ep" if num_experts % 2 == 0 else None, None, None)

    def loss(w, *tokens):
        where = {"axis_name": "ep", "token_spec": P(("dp", "ep"))}
        return (moeway.moe(experts, w, *tokens, **where, **options) ** 2).sum()

    @jax.jit
    def accumulate(w, batches):
        w = jax.sharding.reshard(w, w_spec.update(reduced={"dp"}))

        def add(total, tokens):
            return total + jax.grad(loss)(w, *tokens), None

        total = jax.grad(loss)(w, *(x[0] for x in batches))
        total, _ = jax.lax.scan(add, total, [x[1:] for x in batches])
        assert jax.typeof(total).sharding.spec == P(*w_spec, unreduced={"dp"})
        return jax.sharding.reshard(total, w_spec)

    with jax.set_mesh(mesh):
        placed = harness.put((w, batches), mesh, (w_spec, P(None, ("dp", "ep"))))
        compiled = accumulate.lower(*placed).compile()
        got = compiled(*placed)
    if num_experts % 2 == 0:
        assert len(re.findall(r"f32\[2,6,4\]\S* all-reduce\(", compiled.as_text())) == 1
    want = jax.jit(jax.grad(lambda w: (dense(w, *batches) ** 2).sum()))(w)
    model.assert_close(jax.device_get(got), want)


@pytest.mark.parametrize("token_spec", [P("dp"), P(("dp", "ep")), P("ep", "dp"), P("ep")], ids=str)
@pytest.mark.parametrize(
    ("shape", "spec"),
    [
        ((8, 2), P("dp")),
        ((6, 2), P("dp")),
        ((1, 3), P()),
        ((4, 2), P(("ep", "dp"))),
        ((3, 2), P(None, "dp", "ep")),
        ((6, 2), P("dp", reduced={"ep"})),
    ],
    ids=str,
)
def test_the_result_has_the_type_of_x_whatever_the_size_of_the_batch(shape, spec, token_spec):
    mesh, (w, x, ids, weights) = (
        harness.mesh((EXPLICIT,) * 2, dp=2, ep=2),
        operands(*shape, outputs=6),
    )

    def layer(x):
        out = moeway.moe(experts, w, x, ids, weights, axis_name="ep", token_spec=token_spec)
        assert jax.typeof(out) == jax.typeof(x)
        return x + out

    with jax.set_mesh(mesh):
        typed = jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, spec))
        assert jax.eval_shape(layer, typed).shape == x.shape


@pytest.mark.parametrize("num_tokens", [8, long(6)])
def test_the_result_can_be_added_to_tokens_that_only_the_data_axis_splits(num_tokens):
    mesh = harness.mesh((EXPLICIT,) * 2, dp=2, ep=2)
    given = operands(num_tokens, outputs=6)

    @jax.jit
    def block(w, x, ids, weights):
        options = {"axis_name": "ep", "token_spec": P("dp"), "return_stats": True}
        out, stats = moeway.moe(experts, w, x, ids, weights, **options)
        return x + out, jnp.where(stats.kept, ids, -1)

    with jax.set_mesh(mesh):
        out, ids = block(*harness.put(given, mesh, (P("ep"), P("dp"), P("dp"), P("dp"))))
    assert_close(out, given[1] + dense(*given))
    np.testing.assert_array_equal(ids, given[2])


@pytest.mark.long
def test_tags_may_name_axes_of_size_one_that_jax_is_set_to_leave_out_of_types(request):
    option = "jax_remove_size_one_mesh_axis_from_type"
    request.addfinalizer(functools.partial(jax.config.update, option, getattr(jax.config, option)))
    jax.config.update(option, True)
    mesh, (w, *tokens) = harness.mesh((EXPLICIT,) * 3, dp=1, ep=2, tp=1), operands(6)

    def loss(w):
        specs = {"token_spec": P("dp"), "out_spec": P("dp", unreduced={"tp"})}
        w = jax.sharding.reshard(w, REDUCED)
        return moeway.moe(experts, w, *tokens, axis_name="ep", **specs).sum()

    with jax.set_mesh(mesh):
        got = jax.device_get(jax.jit(jax.grad(loss))(harness.put(w, mesh, P("ep"))))
    model.assert_close(got, jax.jit(jax.grad(lambda w: dense(w, *tokens).sum()))(w))


def test_a_routing_is_refused_under_a_token_spec_that_is_not_the_spec_it_came_out_with():
    mesh, spec, right = harness.mesh(dp=2, ep=2), P(("ep", "dp")), P(("dp", "ep"))
    w, x, ids, weights = operands(8)
    options = {"axis_name": "ep", "mesh": mesh, "token_spec": spec, "return_routing": True}
    _, routing = jax.jit(lambda: moeway.moe(experts, w, x, ids, weights, **options))()

    def round_trip(x, weights, routing):
        return moeway.combine(moeway.dispatch(x, routing), routing, weights)

    def reuse(routing_spec):
        specs = {"in_specs": (spec, spec, routing_spec), "out_specs": spec}
        return harness.run(round_trip, x, weights, routing, on=mesh, **specs)

    with pytest.raises(Exception, match=r"made by rank \d+; .*P\(\(\*data_axes, \*expert_axes"):
        reuse(spec)
    assert routing.source.sharding.spec == right
    assert_close(reuse(right), x * (weights * (ids >= 0)).sum(1, keepdims=True))


def warnings_of(axis_type, spec, *, num_tokens=8, is_traced=True, sizes=None, **options):
    """What a model of two layers warns of."""
    mesh = harness.mesh((axis_type,) * 2, **(sizes or {"dp": 2, "ep": 2}))
    w, x, ids, weights = operands(num_tokens)
    x = x if spec is None else harness.put(x, mesh, spec)

    def two_layers(traced):
        for _ in range(2):
            tokens = traced if is_traced else x
            moeway.moe(experts, w, tokens, ids, weights, axis_name="ep", mesh=mesh, **options)

    _specs._warn_once.cache_clear()
    with warnings.catch_warnings(record=True) as found:
        warnings.simplefilter("always")
        jax.eval_shape(two_layers, x)
    return found


@pytest.mark.parametrize(
    ("axis_type", "spec", "options", "advice"),
    [
        (EXPLICIT, P(("dp", "ep")), {}, 'P(("dp", "ep"))'),
        (EXPLICIT, P("dp"), {}, 'P(("dp", "ep"))'),
        (EXPLICIT, P(("ep", "dp")), {}, 'P(("ep", "dp"))'),
        (AUTO, P(("dp", "ep")), {}, 'P(("dp", "ep"))'),
        (AUTO, P(("ep", "dp")), {"is_traced": False}, 'P(("ep", "dp"))'),
    ],
    ids=str,
)
def test_a_default_token_spec_that_repeats_work_warns_once_with_the_spec(
    axis_type, spec, options, advice
):
    (warning,) = warnings_of(axis_type, spec, **options)
    assert f"Pass token_spec={advice} " in str(warning.message)
    assert warning.filename == __file__


@pytest.mark.parametrize(
    ("axis_type", "spec", "options"),
    [
        (EXPLICIT, P(), {}),
        (EXPLICIT, P("ep"), {}),
        (EXPLICIT, P(("dp", "ep")), {"token_spec": P("ep")}),
        (AUTO, P("ep"), {"is_traced": False}),
        (AUTO, None, {"is_traced": False}),
        (AUTO, P(), {"num_tokens": 2}),
        (AUTO, P("ep"), {"sizes": {"dp": 1, "ep": 2}}),
        (AUTO, P("ep"), {"param_specs": P("ep", None, "dp"), "out_spec": P("ep", "dp")}),
    ],
    ids=str,
)
def test_a_default_token_spec_that_does_no_harm_is_silent(axis_type, spec, options):
    assert warnings_of(axis_type, spec, **options) == []
