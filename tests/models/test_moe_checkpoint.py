"""The values that `moeway.moe` names, so that a policy of `jax.checkpoint` can keep them."""

import re

import jax
import pytest

from support import model
from support.moe import EVERYTHING, crowded, experts, layer, long, operands

NAMES = ["moeway_routing", "moeway_rows", "moeway_expert_rows", "moeway_expert_params"]


def policy_of(kind, names):
    if kind == "save":
        return jax.checkpoint_policies.save_only_these_names(*names)
    return jax.checkpoint_policies.save_and_offload_only_these_names(
        names_which_can_be_saved=[],
        names_which_can_be_offloaded=names,
        offload_src="device",
        offload_dst="pinned_host",
    )


def training_step(options, policy=None):
    """The loss and the gradients of a layer, under a checkpoint if there is a policy."""
    w, x, ids, weights = crowded(8)

    def one(w, x, weights):
        return layer(experts, w, x, ids, weights, **options)

    fn = one if policy is None else jax.checkpoint(one, policy=policy)
    step = jax.jit(jax.value_and_grad(lambda *args: (fn(*args) ** 2).sum(), (0, 1, 2)))
    return step.trace(w, x, weights), (w, x, weights)


def exchanges(traced):
    """The calls of each verb in a program. A function counts as often as it is called."""
    bodies = dict(re.findall(r"func.func \w+ @(\w+)(.*?)\n  }\n", traced.lower().as_text(), re.S))

    def calls(body):
        inner = [calls(bodies[name]) for name in re.findall(r"\bcall @(\w+)", body)]
        return sum(inner, re.findall(r"custom_call @moeway_(\w+)", body))

    found = calls(bodies["main"])
    return {verb: found.count(verb) for verb in ("route", "dispatch", "combine")}


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({"spares": 2}, "save"),
        long({}, "offload"),
        long(EVERYTHING, "save"),
        long(EVERYTHING, "offload"),
    ],
    ids=str,
)
def test_a_checkpoint_that_keeps_the_named_values_repeats_no_exchange(options, kind):
    plain = exchanges(training_step(options)[0])
    assert min(plain.values()) > 0
    assert exchanges(training_step(options, policy_of(kind, NAMES))[0]) == plain


@pytest.mark.long
@pytest.mark.parametrize(
    ("left_out", "verb"), [("moeway_routing", "route"), ("moeway_rows", "dispatch")]
)
def test_a_checkpoint_repeats_the_verb_whose_name_it_does_not_keep(left_out, verb):
    plain = exchanges(training_step({})[0])
    policy = policy_of("save", [name for name in NAMES if name != left_out])
    assert exchanges(training_step({}, policy)[0]) == {**plain, verb: plain[verb] + 1}


@pytest.mark.long
def test_a_checkpoint_that_keeps_the_experts_rows_does_not_multiply_them_again():
    def products(names):
        def loss(weights, w, x, ids):
            return layer(experts, w, x, ids, weights).sum()

        w, x, ids, weights = operands(4)
        step = jax.value_and_grad(jax.checkpoint(loss, policy=policy_of("save", names)))
        return str(jax.make_jaxpr(step)(weights, w, x, ids)).count("moeway_grouped_matmul")

    assert (products(["moeway_expert_rows"]), products([])) == (1, 2)


@pytest.mark.long
def test_a_checkpoint_by_names_changes_no_gradient():
    def run(policy):
        traced, arguments = training_step(EVERYTHING, policy)
        return traced.lower().compile()(*arguments)

    model.assert_close(run(policy_of("offload", NAMES)), run(None))
