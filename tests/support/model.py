"""One MoE layer twice: spread over ranks by moeway, and dense on one device."""

import jax
import jax.numpy as jnp
import numpy as np

import moeway
from support import harness, inputs


def operands(seed, num_ranks=None, num_groups=1, *, tokens=5, top_k=3, hidden=6, local_experts=2):
    """Global `x`, `ids`, `weights` and `experts`, where an expert is a square matrix."""
    rng, num_ranks = np.random.default_rng(seed), num_ranks or harness.num_ranks()
    shape, num_experts = (num_groups * num_ranks * tokens, top_k), num_ranks * local_experts
    ids = rng.integers(-1, num_experts, shape, np.int32)
    x, weights = inputs.normal(rng, (len(ids), hidden)), inputs.normal(rng, shape)
    return x, ids, weights, inputs.normal(rng, (num_experts, hidden, hidden)) / 3


def layer(x, ids, weights, experts, *, gate_first=False, axis_name="ep", **options):
    """One rank's part. `gate_first` applies the weights before the experts."""
    num_experts = len(experts) * jax.lax.axis_size(axis_name)
    routing = harness.route(ids, num_experts=num_experts, axis_name=axis_name, **options)
    experts = moeway.fetch_experts(experts, routing)
    rows = moeway.dispatch(x, routing, weights if gate_first else None)
    # On a GPU, the gradient of `experts[routing.expert]` would be summed in any order.
    groups = jax.nn.one_hot(routing.expert, len(experts), dtype=experts.dtype)
    rows = jnp.tanh(jnp.einsum("ri,rg,gio->ro", rows, groups, experts, precision="highest"))
    return moeway.combine(rows, routing, None if gate_first else weights)


def dense(x, ids, weights, experts, *, gate_first=False):
    """The whole layer, in which every expert sees every token."""
    chosen = ids[..., None] == jnp.arange(len(experts))
    gates = jnp.where(chosen, weights[..., None], 0).sum(axis=1)[..., None]
    products = jnp.einsum("ti,eio->teo", x, experts, precision="highest")
    return (jnp.tanh(gates * products) if gate_first else gates * jnp.tanh(products)).sum(axis=1)


def with_gradients(fn):
    """Makes a layer return its output, then the gradients of its three real operands."""

    def both_ways(x, ids, weights, experts):
        out, pull_back = jax.vjp(lambda x, w, e: fn(x, ids, w, e), x, weights, experts)
        return out, *pull_back(jnp.cos(3 * x))

    return both_ways


def late(x, steps):
    """`x`, after a computation of that many steps."""
    if jax.default_backend() == "gpu":
        # There each step is a launch that the host waits for, which is about this much slower.
        steps //= 1000
    spin = jax.lax.fori_loop(0, steps, lambda _, value: jnp.sin(value) + 1, steps * 0.0)
    return jnp.where(spin < -1, jnp.zeros_like(x), x)


def assert_close(got, want):
    """Two pytrees of float32 results agree within rounding, and are not trivial."""

    def compare(got, want):
        largest = np.abs(want).max()
        assert 0 < largest < np.inf
        np.testing.assert_allclose(got, want, rtol=0, atol=2e-5 * largest, strict=True)

    jax.tree.map(compare, got, jax.device_get(want))
