"""`moeway.moe`, against a dense layer."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import moeway
from support import harness, inputs, model, reference
from support.moe import HIDDEN, NUM_EXPERTS, assert_close, dense, experts, operands

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit


@pytest.mark.parametrize(
    ("axis_types", "token_shape", "spec"),
    [
        ((AUTO, AUTO), (8,), P(("dp", "ep"))),
        ((EXPLICIT, EXPLICIT), (2, 4), P("dp", "ep")),
        ((EXPLICIT, AUTO), (4,), None),
    ],
    ids=["automatic", "explicit", "mixed"],
)
def test_values_and_gradients_are_the_dense_layers_and_need_no_all_gather(
    axis_types, token_shape, spec
):
    mesh, (w, x, ids, weights) = harness.mesh(axis_types, dp=2, ep=2), operands(*token_shape)

    def loss(w, x, ids, weights):
        out = moeway.moe(experts, w, x, ids, weights, axis_name="ep", token_spec=spec)
        return (out * out).sum(), out

    def dense_loss(w, x, weights):
        return (dense(w, x, ids, weights) ** 2).sum()

    placed = harness.put((w, x, ids, weights), mesh, (P("ep"), *[spec or P("ep")] * 3))
    with jax.set_mesh(mesh):
        step = jax.jit(jax.grad(loss, (0, 1, 3), has_aux=True)).lower(*placed).compile()
        gradients, out = step(*placed)
    assert not re.search("all-gather|all-to-all|collective-permute", step.as_text())
    assert out.sharding.is_equivalent_to(placed[1].sharding, out.ndim)
    assert_close(out, dense(w, x, ids, weights))
    wanted = jax.jit(jax.grad(dense_loss, (0, 1, 2)))(w, x, weights)
    for got, want in zip(gradients, wanted, strict=True):
        assert_close(got, want)


@pytest.mark.parametrize("axis_type", [AUTO, EXPLICIT])
def test_tokens_that_the_ranks_do_not_divide_are_padded(axis_type):
    mesh = harness.mesh((axis_type,) * 2, dp=2, ep=2)
    # The tokens' shape, how they are placed, and the `token_spec`.
    cases = [
        ((1,), P(), None),
        ((6,), P("dp"), P("dp")),
        ((2, 3), P("dp"), P("dp", "ep")),
        ((0,), P(), None),
    ]

    @jax.jit
    def run(batches):
        return [
            moeway.moe(experts, *batch, axis_name="ep", mesh=mesh, token_spec=spec)
            for batch, (_, _, spec) in zip(batches, cases, strict=True)
        ]

    batches = [harness.put(operands(*shape), mesh, (P(), at, at, at)) for shape, at, _ in cases]
    for got, batch in zip(run(batches), harness.fetch(batches), strict=True):
        assert_close(got, dense(*batch))


def test_padding_takes_no_capacity_even_with_unsigned_ids():
    ids, x = np.zeros((1, 1), np.uint8), np.ones((1, 2), np.float32)
    layer = jax.jit(
        lambda x, ids: moeway.moe(
            lambda _, rows, sizes: rows,
            *((), x, ids, None),
            axis_name="ep",
            mesh=harness.mesh(),
            num_experts=4,
            capacity=1,
        )
    )
    assert_close(layer(x, ids), x)


def test_experts_may_be_split_over_a_tensor_axis_and_share_parameters():
    mesh, (w, x, ids, weights) = harness.mesh(ep=2, tp=2), operands(4)

    def split_experts(params, rows, group_sizes):
        partial = moeway.grouped_matmul(rows["x"] * rows["scale"], params["w"], group_sizes)
        return (
            jnp.tanh(jax.lax.psum_scatter(partial, "tp", scatter_dimension=1, tiled=True))
            * params["gain"]
        )

    @jax.jit
    def layer(w, x):
        return moeway.moe(
            split_experts,
            *({"w": w, "gain": np.float32(3)}, {"x": x / 2, "scale": 2 + 0 * x}, ids, weights),
            axis_name="ep",
            mesh=mesh,
            token_spec=P("ep", "tp"),
            param_specs={"w": P("ep", "tp"), "gain": P()},
        )

    assert_close(layer(w, x), 3 * dense(w, x, ids, weights))


def test_the_wire_format_and_the_route_options_are_passed_on():
    mesh, (_, x, ids, weights) = harness.mesh(a=2, b=2), operands(8)
    options = {"capacity": 2, "alignment": 2, "on_overflow": "drop", "num_experts": NUM_EXPERTS}

    @jax.jit
    def layer(x):
        return moeway.moe(
            lambda _, rows, sizes: rows * rows,
            *((), x, ids, weights),
            axis_name=("b", "a"),
            mesh=mesh,
            wire="fp4",
            return_routing=True,
            **options,
        )

    out, routing = harness.fetch(layer(x))
    plan = reference.route(ids, 4, **options)
    assert (plan.demand > 2).any()
    harness.assert_routing(routing, plan)
    rows = reference.dispatch(x, plan, wire="fp4")
    harness.assert_sums(out, reference.combine(rows * rows, plan, weights, wire="fp4"))


def test_moe_works_inside_a_shard_map_over_another_axis():
    mesh, (w, *tokens) = harness.mesh(dp=2, ep=2), operands(6)

    @jax.shard_map(mesh=mesh, in_specs=(P(), P("dp")), out_specs=P("dp"), axis_names={"dp"})
    def layer(w, tokens):
        return moeway.moe(experts, w, *tokens, axis_name="ep")

    w_placed = jax.device_put(w, NamedSharding(mesh, P("ep")))
    assert_close(jax.jit(layer)(w_placed, tokens), dense(w, *tokens))


@pytest.mark.parametrize("axis_type", [AUTO, EXPLICIT])
def test_stats_cover_the_whole_batch_and_priorities_choose_what_is_kept(axis_type):
    mesh, (w, x, ids, weights) = harness.mesh((axis_type,) * 2, dp=2, ep=2), operands(2, 5)

    @jax.jit
    def layer(ids):
        options = {"capacity": 4, "on_overflow": "trim", "priority": weights, "on_error": "flag"}
        where = {"axis_name": "ep", "mesh": mesh, "token_spec": P("dp", "ep")}
        return moeway.moe(experts, w, x, ids, weights, return_stats=True, **where, **options)

    out, stats = layer(ids)
    assert stats.expert_demand.tolist() == [(ids == e).any(-1).sum() for e in range(NUM_EXPERTS)]
    for group in range(2):
        padded = [np.pad(a[group], [(0, 1), (0, 0)], constant_values=-1) for a in (ids, weights)]
        options = {"capacity": 4, "on_overflow": "trim", "priority": padded[1]}
        plan = reference.route(padded[0], 2, num_experts=NUM_EXPERTS, **options)
        np.testing.assert_array_equal(np.asarray(stats.kept)[group], plan.kept[:5], strict=True)
    assert (np.asarray(stats.kept) != (ids >= 0)).any()
    assert_close(out, dense(w, x, np.where(stats.kept, ids, -1), weights))
    ids[1, 4, 0] = NUM_EXPERTS
    assert (stats.ok.shape, bool(stats.ok), bool(layer(ids)[1].ok)) == ((), True, False)


@pytest.mark.parametrize("means", ["spares", "placement"])
@pytest.mark.parametrize(("num_experts", "num_ranks"), [(60, 8), (4, 12)])
def test_ranks_that_do_not_divide_the_experts_are_all_kept_busy(means, num_experts, num_ranks):
    rng, mesh, (_, x, _, weights) = (
        np.random.default_rng(0),
        harness.mesh(ep=num_ranks),
        operands(96),
    )
    w = inputs.normal(rng, (num_experts, HIDDEN, 4))
    ids = rng.random((96, num_experts)).argsort()[:, :3].astype(np.int32)

    def run(w, **options):
        options |= {"axis_name": "ep", "mesh": mesh, "return_routing": True}
        out, routing = jax.jit(lambda w: moeway.moe(experts, w, x, ids, weights, **options))(w)
        return out, moeway.expert_load(routing)

    num_local = -(-num_experts // num_ranks)
    out, load = run(w, spares=num_local)
    if means == "placement":
        table = load.suggested_placement(num_local)
        out, load = run(w[table.ravel()], placement=table, num_experts=num_experts)
    assert_close(out, dense(w, x, ids, weights))
    assert load.imbalance <= (1 if means == "spares" else 1.15) < load.imbalance_before


@pytest.mark.parametrize("axis_type", [AUTO, EXPLICIT])
@pytest.mark.parametrize(
    "options", [{"spares": 2}, {"on_overflow": "repeat", "capacity": 2}], ids=str
)
def test_no_token_is_lost_beside_data_and_tensor_axes(options, axis_type):
    mesh, (w, x, ids, weights) = harness.mesh((axis_type,) * 3, dp=2, ep=2, tp=2), operands(8)
    # Only the first expert group is crowded.
    ids[:4], ids[5:], gain = [0, 1, 1], -1, np.float32(2)

    def split_experts(params, rows, group_sizes):
        up = moeway.grouped_matmul(rows, params["w"].swapaxes(0, 1), group_sizes)
        return jax.lax.psum(jnp.tanh(up).sum(1, keepdims=True), "tp") * params["gain"]

    def loss(w, x, gain):
        params, specs = (
            {"w": w.swapaxes(0, 1), "gain": gain},
            {"w": P(None, "ep", "tp"), "gain": P()},
        )
        where = {"axis_name": "ep", "mesh": mesh, "token_spec": P("dp"), "param_specs": specs}
        out = moeway.moe(split_experts, params, x, ids, weights, num_experts=4, **where, **options)
        return (out**2).sum()

    def dense_loss(w, x, gain):
        outputs = jnp.tanh(jnp.einsum("th,tkho->tko", x, w[ids])).sum(2) * gain
        return ((outputs * weights * (ids >= 0)).sum(1) ** 2).sum()

    with jax.set_mesh(mesh):
        got = jax.jit(jax.grad(loss, (0, 1, 2)))(w, x, gain)
    model.assert_close(jax.device_get(got), jax.grad(dense_loss, (0, 1, 2))(w, x, gain))


@pytest.mark.parametrize("around", ["jit", "checkpoint in scan", "vmap", "jvp", "a batch"])
def test_rounds_have_the_gradients_of_what_the_experts_close_over(around):
    mesh, (w, x, ids, weights) = harness.mesh(ep=2), operands(6)

    def loss(options, gain, x):
        power, key = (gain > 0).astype(int), jax.random.key((gain > 0).astype(int))

        def scaled(w, rows, group_sizes):
            return experts(w, rows, group_sizes) * gain * power * jax.random.uniform(key)

        return (
            moeway.moe(scaled, w, x, ids, weights, axis_name="ep", mesh=mesh, **options) ** 2
        ).sum()

    def gradients(**options):
        fn = one = functools.partial(loss, options)
        if around == "checkpoint in scan":
            step = jax.checkpoint(lambda gain, x: (gain + one(gain, x) / 100, None))
            fn = jax.jit(lambda gain, x: jax.lax.scan(step, gain, jnp.stack([x, x / 2]))[0])
        if around == "a batch":
            fn = jax.jit(lambda gain, x: jax.vmap(one, (None, 0))(gain, jnp.stack([x, -x])).sum())
        gradient = jax.jit(jax.grad(jax.jit(fn), (0, 1)))
        if around == "vmap":
            return jax.vmap(gradient, (0, None))(jnp.array([1.0, 2.0]), x)
        if around == "jvp":
            return jax.jvp(gradient, (2.0, x), (1.0, x))[1]
        return gradient(jnp.float32(2), x)

    model.assert_close(gradients(on_overflow="repeat", capacity=3), gradients())


def test_rounds_work_without_jit_and_leave_frozen_parameters_alone():
    mesh, (w, x, ids, weights) = harness.mesh(ep=2), operands(6)

    @jax.custom_jvp
    def frozen(w):
        return w

    frozen.defjvp(lambda *_: pytest.fail("a frozen parameter was differentiated"))

    def loss(x, **options):
        def on_frozen(w, rows, group_sizes):
            return experts(frozen(w), rows, group_sizes)

        return moeway.moe(on_frozen, w, x, ids, weights, axis_name="ep", mesh=mesh, **options).sum()

    got = jax.grad(loss)(x, on_overflow="repeat", capacity=3)
    model.assert_close(got, jax.jit(jax.grad(loss))(x))


def test_a_call_that_fits_runs_the_experts_once_and_one_that_does_not_as_often_as_it_needs():
    calls, x = [], operands(4)[1]

    def counted(_, rows, group_sizes):
        jax.debug.callback(calls.append, group_sizes.sum())
        return rows

    options = {"num_experts": 2, "on_overflow": "repeat", "capacity": 1, "axis_name": "ep"}
    mesh = harness.mesh(ep=2)
    layer = jax.jit(lambda ids: moeway.moe(counted, (), x, ids, None, mesh=mesh, **options))
    for ids, rows in ([0, 1, -1, -1], [1, 1]), ([0, 1, 1, 1], [0, 0, 1, 1, 1, 1]):
        calls.clear()
        ids = np.int32(ids)[:, None]
        assert_close(layer(ids), x * (ids >= 0))
        jax.effects_barrier()
        assert sorted(map(int, calls)) == rows


W, X, IDS, WEIGHTS = operands(4)
PLACED = {"placement": [[0, 1, 2], [3, 0, 1]], "num_experts": 4}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"mesh": None}, "needs a mesh"),
        ({"mesh": "ep"}, "mesh must be a jax.sharding.Mesh"),
        ({"axis_name": "tp"}, r"among the axes \('dp', 'ep'\)"),
        ({"layout": "rank"}, 'only layout="expert"'),
        ({"x": X[:3]}, r"x has shape \(3, 6\), but expert_ids has \(4, 3\)"),
        ({"weights": WEIGHTS[:, :2]}, r"weights has shape \(4, 2\)"),
        ({"expert_ids": IDS[0]}, r"\[\*tokens, top_k\]"),
        ({"token_spec": "ep"}, "must be a PartitionSpec"),
        ({"token_spec": P("tp")}, "not among"),
        ({"token_spec": P("dp", "ep")}, "splits a token's values over an expert axis"),
        ({"param_specs": "ep"}, "must hold PartitionSpecs"),
        ({"param_specs": P()}, "pass num_experts"),
        ({"expert_params": (W, W[:2])}, r"pass num_experts.*\[2, 4\]"),
        ({"expert_params": (W, np.float32(1))}, r"expert_params\[1\] has no axis of experts"),
        ({"expert_params": W[:3]}, "2 ranks do not divide.*pad it to 4"),
        ({"axis_name": ("dp", "ep"), "param_specs": P(("ep", "dp"))}, "is split over"),
        ({"priority": WEIGHTS[0], "on_overflow": "trim"}, r"priority has shape \(3,\)"),
        ({"priority": WEIGHTS, "on_overflow": "repeat"}, 'pass on_overflow="trim"'),
        ({"capacity": 0, "on_overflow": "repeat"}, "needs a capacity above 0"),
        ({"placement": [[0, 1], [2, 3]]}, "pass num_experts: with a placement"),
        (PLACED, "6 groups, but the first axis of expert_params is 4; pass the parameters placed"),
        ({**PLACED, "expert_params": (np.ones(6), W)}, r"first axis of expert_params\[1\] is 4"),
        ({**PLACED, "placement": [[0, 1], [2, 4]]}, r"placement\[1, 1\] is 4"),
        ({"spares": 1, "num_experts": 4, "param_specs": P(("dp", "ep"))}, "to lend experts"),
    ],
)
def test_mistakes_are_named(changes, message):
    good = {"expert_params": W, "x": X, "expert_ids": IDS, "weights": WEIGHTS, "axis_name": "ep"}
    arguments = {**good, "mesh": harness.mesh(dp=2, ep=2), **changes}
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(lambda: moeway.moe(experts, **arguments))
