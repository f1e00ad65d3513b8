"""The verbs under JAX's transformations. Derivatives are in test_gradients.py."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import moeway
from support import harness, inputs, launch, model, reference


def assert_same_as_dense(transform, operands=None):
    """`transform(layer)` gives inside `shard_map` what it gives on the dense model."""
    operands = operands or model.operands(0)
    got = harness.run(transform(model.layer), *operands)
    model.assert_close(got, jax.jit(transform(model.dense))(*operands))


@pytest.mark.quick
def test_a_checkpointed_scan_has_the_gradients_of_a_dense_model():
    def stack(layer):
        def run(x, ids, weights, experts):
            @jax.checkpoint
            def step(x, shift):
                return x + layer(x, jnp.roll(ids, shift, axis=1), weights, experts), None

            return lax.scan(step, x, jnp.arange(3))[0]

        return model.with_gradients(run)

    assert_same_as_dense(stack)


def test_a_layer_in_a_cond_in_a_while_loop_equals_the_dense_one():
    def looped(layer):
        def run(x, ids, weights, experts):
            def step(state):
                count, x = state
                apply = functools.partial(layer, ids=ids, weights=weights, experts=experts)
                return count + 1, lax.cond(count % 2 == 0, apply, jnp.cos, x)

            return lax.while_loop(lambda state: state[0] < 5, step, (0, x))[1]

        return run

    assert_same_as_dense(looped)


def test_vmap_over_any_operand_equals_vmap_of_the_dense_layer():
    def batched(layer):
        def run(x, ids, weights, experts):
            xs, all_ids = jnp.stack([x, -x, 2 * x], axis=2), jnp.stack([ids, ids[:, ::-1] - 1])
            return [
                jax.vmap(lambda x: layer(x, ids, weights, experts), in_axes=2, out_axes=1)(xs),
                jax.vmap(lambda ids: layer(x, ids, weights, experts), out_axes=1)(all_ids),
                jax.vmap(lambda w: model.with_gradients(layer)(x, ids, w, experts), out_axes=1)(
                    jnp.stack([weights, weights**2])
                ),
            ]

        return run

    assert_same_as_dense(batched)


def test_vmap_around_shard_map_equals_vmap_of_the_dense_layer():
    program, (x, ids, weights, experts) = harness.Program(model.layer), model.operands(1)

    def batched(layer):
        def run(x, ids, weights, experts):
            stacked = jnp.stack([x, 2 * x]), jnp.stack([ids, ids - 1])
            return jax.vmap(lambda x, ids: layer(x, ids, weights, experts))(*stacked)

        return jax.jit(run)

    got = harness.fetch(batched(program.mapped)(*program.put(x, ids, weights, experts)))
    model.assert_close(got, batched(model.dense)(x, ids, weights, experts))


def test_vmap_of_a_pytree_and_of_a_wire_equals_a_loop():
    rng, num_ranks = np.random.default_rng(8), harness.num_ranks()
    ids = rng.integers(0, num_ranks, (num_ranks * 3, 2), np.int32)
    plan = reference.route(ids, num_ranks, num_experts=num_ranks)
    # The two items differ so much in size that a shared scale would show.
    xs = inputs.normal(rng, (len(ids), 2, 5)) * np.float32([[1], [1000]])

    def send(xs, ids):
        routing = harness.route(ids, num_experts=num_ranks)
        over_items = functools.partial(jax.vmap, in_axes=1, out_axes=1)
        mixed = over_items(lambda x: moeway.dispatch((ids, x), routing))(xs)
        return mixed, over_items(lambda x: moeway.dispatch(x, routing, wire="fp4"))(xs)

    (sent_ids, rows), quantised = harness.run(send, xs, ids)
    for item in range(2):
        harness.assert_same_bits(sent_ids[:, item], reference.dispatch(ids, plan))
        harness.assert_same_bits(rows[:, item], reference.dispatch(xs[:, item], plan))
        harness.assert_sums(quantised[:, item], reference.dispatch(xs[:, item], plan, wire="fp4"))


@pytest.mark.once
def test_checkpoint_follows_its_policy():
    def count(policy):
        layer = harness.Program(jax.checkpoint(model.layer, policy=policy)).mapped
        text = str(jax.make_jaxpr(model.with_gradients(layer))(*model.operands(0)))
        return text.count("moeway_route["), text.count("moeway_dispatch[")

    assert count(jax.checkpoint_policies.everything_saveable) == (1, 1)
    assert count(jax.checkpoint_policies.nothing_saveable) == (2, 2)


def test_the_verbs_work_in_a_shard_map_without_jit():
    num_ranks = harness.num_ranks()
    x, ids, weights, _ = model.operands(2)

    def round_trip(x, ids, weights):
        routing = harness.route(ids, num_experts=2 * num_ranks)
        return moeway.combine(moeway.dispatch(x, routing), routing, weights)

    program = harness.Program(round_trip)
    got = harness.fetch(program.mapped(*program.put(x, ids, weights)))
    model.assert_close(got, x * np.where(ids >= 0, weights, 0).sum(axis=1, keepdims=True))


def test_a_layer_compiled_ahead_of_time_may_donate_its_tokens_and_skip_vma_checks():
    program = harness.Program(model.layer, check_vma=False)
    lowered = jax.jit(program.mapped, donate_argnums=0).lower(*program.put(*model.operands(0)))
    compiled, dense = lowered.compile(), jax.jit(model.dense)
    for seed in range(2):
        operands = model.operands(seed)
        model.assert_close(harness.fetch(compiled(*program.put(*operands))), dense(*operands))


def test_routings_leave_and_reenter_programs_and_many_are_in_flight():
    num_ranks = harness.num_ranks()
    options = {"num_experts": 2 * num_ranks, "alignment": 2}
    route = harness.Program(lambda ids: harness.route(ids, **options))
    dispatch, combine = harness.Program(moeway.dispatch), harness.Program(moeway.combine)
    xs, all_ids, weights, _ = zip(*map(model.operands, range(3)), strict=True)
    routings = [route.jitted(*route.put(ids)) for ids in all_ids]
    # A routing also survives a visit to the host.
    routings[1] = harness.fetch(routings[1])

    for idx in (2, 0, 1, 2):
        plan = reference.route(all_ids[idx], num_ranks, **options)
        rows = dispatch(xs[idx], routings[idx])
        harness.assert_same_bits(rows, reference.dispatch(xs[idx], plan))
        out = combine(rows, routings[idx], weights[idx])
        harness.assert_sums(out, reference.combine(rows, plan, weights[idx]))


@pytest.mark.once
@pytest.mark.parametrize("result", range(3))
def test_results_vary_over_the_axis_even_if_no_operand_does(result):
    def verbs(x, ids):
        routing = harness.route(ids, num_experts=2 * harness.num_ranks())
        rows = moeway.dispatch(x, routing)
        return (routing.num_rows, rows, moeway.combine(rows, routing))[result]

    program = harness.Program(verbs, in_specs=P(), out_specs=P())
    with pytest.raises(ValueError, match="require replication"):
        jax.eval_shape(program.mapped, *model.operands(0)[:2])


def run_with_cache(folder):
    hits = []
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.monitoring.register_event_listener(lambda event, **_: hits.append("cache_hits" in event))
    return harness.run(model.with_gradients(model.layer), *model.operands(0)), sum(hits)


@pytest.mark.once
def test_the_persistent_cache_serves_another_process(tmp_path):
    cold, warm = (launch.alone(run_with_cache, str(tmp_path), devices=4) for _ in range(2))
    assert (cold[1], warm[1]) == (0, 1)
    jax.tree.map(harness.assert_same_bits, warm[0], cold[0])
    model.assert_close(warm[0], jax.jit(model.with_gradients(model.dense))(*model.operands(0)))
