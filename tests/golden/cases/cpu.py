"""The native back end on the CPU, in one process."""

import jax.numpy as jnp

import moeway
from cases import layer


def cases():
    def options(x, ids):
        routing = moeway.route(
            ids, num_experts=8, axis_name="ep", capacity=5, layout="rank", on_overflow="drop"
        )
        return moeway.dispatch((x, ids), routing, wire="fp4")

    def lending(w, ids, priority):
        options = {"capacity": 5, "on_overflow": "trim", "priority": priority, "on_error": "flag"}
        routing = moeway.route(ids, num_experts=8, axis_name="ep", spares=1, **options)
        return moeway.fetch_experts(w, routing)

    slots = ((12, 2), jnp.int32), ((12, 2), jnp.float32)
    yield "spares", layer.lower(lending, "cpu", ((8, 3), jnp.float16), *slots)
    yield from layer.forward_and_backward("cpu", alignment=2)
    yield "options", layer.lower(options, "cpu", ((12, 2, 8), jnp.float16), ((12, 2), jnp.int32))
