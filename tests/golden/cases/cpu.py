"""The native back end on the CPU, in one process."""

import jax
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

    def narrow(x, w, ids):
        routing = moeway.route(ids, num_experts=8, axis_name="ep", capacity=5)
        w = moeway.Quantized(w, jnp.ones((2, 1, 4)), "int8", axis=1, dtype=x.dtype)

        def layer(x):
            rows = moeway.dispatch(x, routing, wire="mxfp8", grad_wire="mxfp4", dequantize=False)
            return moeway.grouped_matmul(rows, w, routing.group_sizes)

        out, pull_back = jax.vjp(layer, x)
        return out, *pull_back(out)

    slots = ((12, 2), jnp.int32), ((12, 2), jnp.float32)
    yield "spares", layer.lower(lending, "cpu", ((8, 3), jnp.float16), *slots)
    yield from layer.forward_and_backward("cpu", alignment=2)
    yield "options", layer.lower(options, "cpu", ((12, 2, 8), jnp.float16), ((12, 2), jnp.int32))
    operands = ((12, 32), jnp.bfloat16), ((8, 32, 4), jnp.int8), slots[0]
    yield "narrow", layer.lower(narrow, "cpu", *operands)
