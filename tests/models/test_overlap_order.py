"""What `meanwhile=` and `chunks=` put in a program, and in which order."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.ad_checkpoint import checkpoint_name

import moeway
from moeway import _chunks, _primitives
from moeway._backends import lowering
from support import harness, model


@pytest.fixture
def two_phases(monkeypatch):
    """Gives dispatch and combine two phases, as a GPU's have. The first does all the work, and the
    second only flips the results twice, which changes nothing."""

    def in_two_phases(platform, primitive, config, module):
        def begin(operands, result_types):
            in_flight = primitive.bind(*operands, config=config)
            assert [x.shape for x in in_flight] == [x.shape for x in result_types]
            return in_flight, lambda arrays: [jnp.flip(jnp.flip(x)) for x in arrays]

        return begin if primitive in (_primitives.dispatch_p, _primitives.combine_p) else None

    monkeypatch.setattr(lowering, "in_two_phases", in_two_phases)


def steps(lowered):
    """A program's steps in order: each verb that moves rows by its name, each barrier as "|", and
    a sine or its derivative as the word "work"."""
    names = r"@moeway_(dispatch|combine)\(|stablehlo\.(optimization_barrier|sine|multiply) .*f32>"
    short = {"optimization_barrier": "|", "sine": "work", "multiply": "work"}
    found = [verb or short[other] for verb, other in re.findall(names, lowered.as_text())]
    return re.sub(r"(work )+", "work ", " ".join(found))


def sine_layer(x, ids, **options):
    options |= {
        "axis_name": "ep",
        "mesh": harness.mesh(ep=4),
        "num_experts": 8,
        "backend": "native",
    }
    return moeway.moe(lambda _, rows, sizes: jnp.sin(rows), (), x, ids, None, **options)


def test_the_work_lies_between_the_phases_of_a_verb_forward_and_backward(two_phases):
    def send(x, ids, shared):
        routing = harness.route(ids, num_experts=8)
        # One value beside the rows is the same on all ranks, and must stay so.
        rows, (y, z) = moeway.dispatch(x, routing, meanwhile=lambda: (jnp.sin(x), -shared))
        return rows, y, z

    specs = jax.P("ep"), jax.P("ep"), jax.P()
    program = harness.Program(send, in_specs=specs, out_specs=specs)

    def both_ways(x, ids, shared):
        results, pull_back = jax.vjp(lambda x: program.mapped(x, ids, shared), x)
        return results[1:], pull_back(results)

    x, ids, _, _ = model.operands(0, top_k=1)
    lowered = jax.jit(both_ways).lower(x, ids, x[0])
    assert steps(lowered) == "dispatch | work | combine | work |"
    want = (np.sin(x), -x[0]), (x * (ids >= 0) + np.sin(x) * np.cos(x),)
    model.assert_close(lowered.compile()(x, ids, x[0]), want)


def test_a_callback_waits_for_the_end_of_the_verb_since_it_may_raise(two_phases):
    def send(x, ids):
        def meanwhile():
            return jnp.sin(x), jax.pure_callback(np.copy, jax.ShapeDtypeStruct(x.shape, x.dtype), x)

        return moeway.dispatch(x, harness.route(ids, num_experts=8), meanwhile=meanwhile)

    text = harness.Program(send, check_vma=False).jitted.lower(*model.operands(0)[:2]).as_text()
    assert (
        text.index("stablehlo.sine") < text.rindex("_barrier") < text.index("python_cpu_callback")
    )


def test_each_part_is_computed_while_its_neighbours_travel(two_phases):
    def both_ways(x, ids):
        out, pull_back = jax.vjp(lambda x: sine_layer(x, ids, chunks=3), x)
        return out, pull_back(out)

    found = steps(jax.jit(both_ways).lower(*model.operands(0)[:2]))
    one_way = "dispatch dispatch | work | dispatch combine | work | combine | work | combine"
    assert found == f"{one_way} {one_way}"


def test_between_processes_the_work_waits_for_the_verbs_to_start(monkeypatch):
    x, ids, _, _ = model.operands(0)
    want = jax.jit(sine_layer)(x, ids)
    with monkeypatch.context() as patch:
        patch.setattr(jax, "process_count", lambda *_: 2)
        lowered = jax.jit(functools.partial(sine_layer, chunks=2)).lower(x, ids)
    compiled = lowered.compile()
    schedule = compiled.as_text().partition("ENTRY")[2]
    found = re.findall(r'target="moeway_(dispatch|combine)"| (conditional)\(', schedule)
    assert (
        " ".join(map("".join, found)) == "dispatch dispatch conditional combine conditional combine"
    )
    harness.assert_same_bits(np.asarray(compiled(x, ids)), np.asarray(want))


def test_checkpoint_follows_its_policy_inside_meanwhile():
    def send(x, ids):
        routing = harness.route(ids, num_experts=8)
        _, y = moeway.dispatch(x, routing, meanwhile=lambda: checkpoint_name(jnp.sin(x), "y"))
        return y * y

    def count(*names):
        policy = jax.checkpoint_policies.save_only_these_names(*names)
        mapped = harness.Program(jax.checkpoint(send, policy=policy)).mapped
        loss = jax.value_and_grad(lambda x, ids: mapped(x, ids).sum())
        return str(jax.make_jaxpr(loss)(*model.operands(0)[:2])).count(" sin ")

    assert (count("y"), count()) == (1, 2)


@pytest.mark.parametrize(("most_slots", "groups"), [(256, [5, 5, 5]), (8, [4, 4, 3])])
def test_parts_borrow_together_as_far_as_a_token_has_slots(monkeypatch, most_slots, groups):
    def experts(w, rows, group_sizes):
        seen.append(len(group_sizes))
        return jnp.tanh(jax.lax.ragged_dot(rows, w, group_sizes))

    monkeypatch.setattr(_chunks._native, "MAX_TOP_K", most_slots)
    seen, (x, ids, weights, w) = [], model.operands(0, top_k=1, tokens=6)
    options = {"axis_name": "ep", "mesh": harness.mesh(), "spares": 1, "capacity": 2, "chunks": 3}
    layer = jax.jit(functools.partial(moeway.moe, experts, **options))
    # Each part asks for one expert, which all other ranks must borrow.
    ids = np.tile(np.int32([0, 0, 1, 1, 5, 5]), 4)[:, None]
    lowered = layer.lower(w, x, ids, weights)
    assert seen == groups
    assert lowered.as_text().count("@moeway_dispatch(") == 3 + len(set(groups))
    model.assert_close(lowered.compile()(w, x, ids, weights), model.dense(x, ids, weights, w))


def test_each_part_has_its_own_capacity_and_the_stats_cover_all():
    ids, x = np.zeros((20, 1), np.uint8), np.ones((20, 2), np.float32)
    priority = np.tile(np.float32([0, 2, 1, 3, 4]), 4)[:, None]
    options = {"chunks": 2, "capacity": 4, "on_overflow": "trim", "priority": priority}
    layer = functools.partial(sine_layer, return_routing=True, return_stats=True, **options)
    out, routings, stats = jax.jit(layer)(x, ids)
    kept = np.tile([False, True, False, False, True], 4)[:, None]
    np.testing.assert_array_equal(stats.kept, kept)
    np.testing.assert_allclose(out, np.sin(x) * kept, rtol=1e-6)
    assert (stats.expert_demand[0], stats.ok) == (20, True)
    assert moeway.expert_load(routings).demand[:, 0].tolist() == [12, 8]


@pytest.mark.parametrize(("num_tokens", "num_parts"), [(0, 1), (1, 1), (12, 3)])
def test_there_are_no_more_parts_than_tokens(num_tokens, num_parts):
    x, ids = np.ones((num_tokens, 2), np.float32), np.ones((num_tokens, 1), np.int32)
    layer = functools.partial(sine_layer, chunks=4, return_routing=True)
    out, routings = jax.eval_shape(layer, x, ids)
    assert (out.shape, len(routings)) == (x.shape, num_parts)


def test_mistakes_are_named():
    x, ids, _, _ = model.operands(0)

    def send(make):
        def on_device(x, ids):
            routing = harness.route(ids, num_experts=8)
            return moeway.dispatch(x, routing, meanwhile=make(x, routing))

        jax.eval_shape(harness.Program(on_device).mapped, x, ids)

    with pytest.raises(ValueError, match=r"meanwhile= calls moeway\.dispatch, but it may call no"):
        send(lambda x, routing: lambda: jax.jit(moeway.dispatch)(x, routing))
    with pytest.raises(TypeError, match="meanwhile must be a function of no arguments"):
        send(lambda x, routing: jnp.sin(x))
    with pytest.raises(ValueError, match="chunks must be at least 1, not 0"):
        sine_layer(x, ids, chunks=0)
    with pytest.raises(TypeError, match="chunks must be a static integer"):
        sine_layer(x, ids, chunks=2.0)
