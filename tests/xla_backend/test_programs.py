"""What the programs of the XLA back end are made of: sums, temporaries and ragged exchanges."""

import functools
import re

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from xla_backend import stand_in

import moeway
from moeway._backends import xla
from moeway._backends.xla import faults, slices
from support import WHOLE, harness, inputs, model, reference


def test_a_sum_of_many_slots_runs_as_a_loop():
    rng = np.random.default_rng(0)
    ids, weights = rng.integers(-1, 2, (6, 19), np.int32), inputs.normal(rng, (6, 19))
    plan = reference.route(ids, 2, num_experts=2)
    rows = inputs.normal(rng, (len(plan.source), 3))

    def combine(rows, ids, weights):
        routing = moeway.route(ids, num_experts=2, axis_name="ep", backend="xla")
        return moeway.combine(rows, routing, weights)

    program = harness.Program(combine, harness.mesh(ep=2))
    assert "stablehlo.while" in program.jitted.lower(*program.put(rows, ids, weights)).as_text()
    got = program(rows, ids, weights)
    np.testing.assert_allclose(got, reference.combine(rows, plan, weights), atol=1e-5)


def test_the_gradient_of_a_combine_keeps_no_gathered_rows_in_float32():
    capacity, width = 4096, 256

    def pull_back(rows, ids, weights, cotangent):
        routing = moeway.route(ids, num_experts=8, axis_name="ep", backend="xla", capacity=capacity)
        return jax.vjp(lambda r, w: moeway.combine(r, routing, w), rows, weights)[1](cotangent)

    shapes = (2 * capacity, width), (64, 4), (64, 4), (64, width)
    operands = map(jax.ShapeDtypeStruct, shapes, ("bfloat16", "int32", "float32", "bfloat16"))
    mapped = jax.shard_map(pull_back, mesh=harness.mesh(ep=2), in_specs=P("ep"), out_specs=P("ep"))
    temporaries = jax.jit(mapped).lower(*operands).compile().memory_analysis().temp_size_in_bytes
    # The gathered rows take 2 bytes an element, and the terms of the weights' gradient 4.
    assert temporaries < 7 * capacity * width


def test_wide_experts_are_fetched_in_strips_on_the_ragged_path(monkeypatch):
    stand_in.install_primitive()
    ragged = functools.partial(xla.exchange, ragged=True, report=faults.by_nan_alone)
    monkeypatch.setattr(xla, "for_platform", lambda *_: ragged)
    # Strips of 5 columns, which do not divide an expert's 36.
    monkeypatch.setattr(xla.rows, "_STRIP_BYTES", 5 * 7 * 4)
    x, ids, weights, experts = model.operands(0, top_k=2)
    ids[:] = 2, 3
    program = harness.Program(functools.partial(model.layer, spares=2, backend="xla"))
    got = jax.jit(model.with_gradients(program.mapped))(x, ids, weights, experts)
    model.assert_close(got, model.with_gradients(model.dense)(x, ids, weights, experts))


def ragged_exchanges(**options):
    """The width in words and the number of slices of each, in a layer's two passes."""
    layer = model.with_gradients(functools.partial(model.layer, backend="xla", **options))
    mapped = jax.shard_map(
        layer, mesh=harness.mesh(ep=4).abstract_mesh, in_specs=P("ep"), out_specs=P("ep")
    )
    shapes = (4096, 512), (4096, 4), (4096, 4), (8, 512, 512)
    operands = map(jax.ShapeDtypeStruct, shapes, ("float32", "int32", "float32", "float32"))
    text = jax.jit(mapped).trace(*operands).lower(lowering_platforms=("cuda",)).as_text()
    call = r"@ragged_all_to_all.* : \(tensor<\d+x(?:(\d+)x)?\w+>, tensor<\w+>, tensor<(\d+)x"
    return [(int(width or 1), int(count)) for width, count in re.findall(call, text)]


@pytest.mark.parametrize(
    ("options", "num_narrow"),
    [({}, 1), *[({"rounding": "twice"}, 2), ({"gate_first": True}, 2)] * WHOLE],
)
def test_both_passes_of_a_layer_hold_four_ragged_exchanges_at_full_width(options, num_narrow):
    exchanges = ragged_exchanges(**options)
    # Each has a slice for every 16 KiB that a peer may get, up to 256.
    assert [count >= 4 * 128 for width, count in exchanges if width >= 512] == [True] * 4
    assert len(exchanges) == 4 + num_narrow


def test_slices_are_few_where_each_is_a_send(monkeypatch):
    def count(num_ranks, num_rows):
        return slices.for_gpus(num_ranks).count(num_ranks, num_rows, row_bytes=14336)

    assert (count(8, 32768), count(8, 256), count(8, 0), count(64, 32768)) == (128, 28, 1, 1)
    monkeypatch.setattr(jax, "process_count", jax.device_count)
    assert (count(8, 32768), count(8, 256)) == (8, 1)
