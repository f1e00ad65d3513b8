"""`meanwhile=` on the verbs, and `chunks=` on `moe`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import moeway
from support import WHOLE, harness, model, moe


def layer(x, ids, weights, experts, *, overlapped, work):
    """Each verb has other work beside it. No value gets more than two terms of a gradient, so
    their order cannot matter."""

    def call(verb, *operands, meanwhile):
        return (
            verb(*operands, meanwhile=meanwhile) if overlapped else (verb(*operands), meanwhile())
        )

    routing = harness.route(ids, num_experts=len(experts) * jax.lax.axis_size("ep"), spares=1)
    experts, gates = call(moeway.fetch_experts, experts, routing, meanwhile=lambda: -weights)
    rows, shared = call(moeway.dispatch, x, routing, meanwhile=lambda: {"y": work(x), "z": None})
    rows = moeway.grouped_matmul(rows, experts, routing.group_sizes)
    out, shared = call(moeway.combine, rows, routing, gates, meanwhile=lambda: work(shared["y"]))
    return jnp.concatenate([out[:, :3], shared[:, 3:]], axis=1)


def scanned(fn):
    def run(x, *others):
        step = jax.checkpoint(lambda x, _: (fn(x, *others), None))
        return jax.lax.scan(step, x, length=2)[0]

    return model.with_gradients(run)


def forward_mode(fn):
    return lambda x, ids, *reals: jax.jvp(lambda x, *r: fn(x, ids, *r), (x, *reals), (x, *reals))


def second_order(fn):
    return model.with_gradients(lambda *operands: model.with_gradients(fn)(*operands)[1])


def batched(fn):
    def run(x, ids, *others):
        over_x = jax.vmap(lambda x: fn(x, ids, *others), out_axes=1)(jnp.stack([x, -x]))
        return over_x, jax.vmap(lambda ids: fn(x, ids, *others), out_axes=1)(jnp.stack([ids, ~ids]))

    return run


def exact(x):
    """Work that rounds nothing, so that its bits do not depend on what XLA fuses it with."""
    return -2 * jnp.abs(x)


def pulled_back(fn):
    """As `model.with_gradients`, with a cotangent that needs no arithmetic."""

    def run(x, ids, *reals):
        out, pull_back = jax.vjp(lambda x, *reals: fn(x, ids, *reals), x, *reals)
        return out, *pull_back(x[::-1])

    return run


def both(transform, work=jnp.sin):
    layers = [functools.partial(layer, overlapped=it, work=work) for it in (True, False)]
    return lambda *operands: [transform(one)(*operands) for one in layers]


@pytest.mark.quick
@pytest.mark.parametrize("check_vma", [True, False][: 1 + WHOLE])
def test_meanwhile_changes_no_bit_of_the_results_or_gradients(check_vma):
    got, want = harness.run(both(pulled_back, exact), *model.operands(0), check_vma=check_vma)
    assert all(x.any() for x in want)
    jax.tree.map(harness.assert_same_bits, got, want)


@pytest.mark.parametrize(
    "transform", [scanned, forward_mode, second_order, batched][: 4 if WHOLE else 1]
)
def test_meanwhile_changes_no_result_under_a_transformation(transform):
    model.assert_close(*harness.run(both(transform), *model.operands(1)))


@pytest.mark.devices(4)
@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto][: 1 + WHOLE])
def test_meanwhile_works_in_an_exported_program_whose_mesh_is_partly_manual(axis_type):
    def send(x, ids):
        routing = harness.route(ids, num_experts=4)
        return moeway.dispatch(x, routing, meanwhile=lambda: 2 * x), moeway.dispatch(x, routing)

    mesh, (x, ids, _, _) = harness.mesh((axis_type,) * 2, ep=2, tp=2), model.operands(2, 2)
    program = harness.Program(send, mesh, in_specs=P("ep"), out_specs=P("ep"), axis_names={"ep"})
    operands = program.put(x, ids)
    exported = jax.export.export(program.jitted, disabled_checks=moeway.export_checks())(*operands)
    with jax.set_mesh(mesh):
        (rows, doubled), want = harness.fetch(jax.jit(exported.call)(*operands))
    harness.assert_same_bits(rows, want)
    harness.assert_same_bits(doubled, 2 * x)


def test_meanwhile_without_jit_may_hold_a_collective():
    def send(x, ids):
        routing = harness.route(ids, num_experts=2 * harness.num_ranks())
        rows, top = moeway.dispatch(x, routing, meanwhile=lambda: jax.lax.pmax(x, "ep"))
        return moeway.combine(rows, routing), top

    program = harness.Program(send, out_specs=(P("ep"), P()))
    x, ids, _, _ = model.operands(3, top_k=1)
    out, top = harness.fetch(program.mapped(*program.put(x, ids)))
    np.testing.assert_array_equal(out, x * (ids >= 0))
    np.testing.assert_array_equal(top, x.reshape(-1, *top.shape).max(axis=0))


CHUNKED = {
    "spares": {"spares": 2},
    "plain": {},
    "repeat": {"on_overflow": "repeat", "capacity": 3, "spares": 1},
}


@pytest.mark.parametrize("name", list(CHUNKED)[: 3 if WHOLE else 1])
def test_chunks_that_do_not_divide_the_tokens_give_the_whole_layer(name):
    def chunked(x, ids, weights, w):
        options = {"axis_name": "ep", "mesh": mesh, "backend": harness.BACKEND, **CHUNKED[name]}
        return moeway.moe(moe.experts, w, x, ids, weights, chunks=3, **options)

    mesh, (x, ids, weights, w) = harness.mesh(), model.operands(4)
    # The first rank is asked for most rows, so it must lend, or take further rounds.
    operands = x, np.where(ids % 4 == 3, ids, ids % 2), weights, w
    got = harness.fetch(jax.jit(model.with_gradients(chunked))(*harness.put(operands, mesh)))
    model.assert_close(got, jax.jit(model.with_gradients(model.dense))(*operands))
