"""Which back end each platform gets, and how the XLA one fails where it has no handler."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.dispatch import runtime_tokens
from jax._src.interpreters.mlir import ModuleContext
from jax.sharding import PartitionSpec as P
from xla_backend import stand_in

import moeway
from moeway._backends import lowering, xla
from moeway._backends.xla import faults, slices
from moeway._cli import doctor_xla as doctor
from support import WHOLE, harness, inputs, model, reference

X, GOOD = np.ones((4, 3), np.float32), np.array([[0], [1], [0], [1]], np.int32)
BAD_ID, TOO_MANY = (
    np.array([[0], [1], [0], [7]], np.int32),
    np.array([[0], [1], [1], [1]], np.int32),
)


def layer(x, ids, backend="xla", **options):
    routing = moeway.route(ids, num_experts=2, axis_name="ep", backend=backend, **options)
    rows = moeway.dispatch(x, routing)
    return moeway.combine(jnp.nan_to_num(rows), routing), rows, routing.demand


def jitted(backend, **options):
    fn, mesh = (
        functools.partial(layer, backend=backend, **options),
        harness.mesh(ep=2).abstract_mesh,
    )
    return jax.jit(jax.shard_map(fn, mesh=mesh, in_specs=P("ep"), out_specs=P("ep")))


def custom_calls(backend, platform, **options):
    text = jitted(backend, **options).trace(X, GOOD).lower(lowering_platforms=(platform,)).as_text()
    return set(re.findall(r"custom_call @(\w+)", text))


def reporting(monkeypatch, report):
    """A layer of two groups of two ranks, which reports faults as an accelerator would."""
    implementation = functools.partial(xla.exchange, ragged=False, report=report)
    monkeypatch.setattr(xla, "for_platform", lambda *_: implementation)
    return harness.Program(functools.partial(layer, capacity=1), harness.mesh(dp=2, ep=2))


def test_auto_falls_back_and_logs_once(caplog):
    lowering._log_fallback.cache_clear()
    assert custom_calls("xla", "tpu") == {"ragged_all_to_all"}
    assert "moeway_dispatch" in custom_calls("auto", "cpu")
    assert not caplog.messages
    assert custom_calls("auto", "tpu") == custom_calls("auto", "tpu") == {"ragged_all_to_all"}
    [message] = caplog.messages
    assert "no native kernels for tpu" in message


def test_native_says_why_it_cannot_serve():
    with pytest.raises(ValueError, match="cannot serve: there are no native kernels for cuda"):
        custom_calls("native", "cuda")


def test_a_gpu_at_hand_gets_a_callback_and_a_flagging_or_exported_program_none(monkeypatch):
    cpu = jax.devices()[0].client
    monkeypatch.setattr(ModuleContext, "get_backend", lambda *_, **__: cpu)
    assert custom_calls("xla", "cuda") == {"ragged_all_to_all", "xla_ffi_python_gpu_callback"}
    assert custom_calls("xla", "cuda", on_error="flag") == {"ragged_all_to_all"}
    export = jax.export.export(
        jitted("xla"), platforms=["cuda", "tpu"], disabled_checks=moeway.export_checks()
    )
    text = jax.export.deserialize(export(X, GOOD).serialize()).mlir_module()
    assert "ragged_all_to_all" in text
    assert "python_gpu_callback" not in text


def test_the_callback_raises_in_the_words_of_the_native_back_ends(monkeypatch):
    program = reporting(monkeypatch, faults.by_callback)
    for ids, message in [
        (BAD_ID, r"moeway.route: rank 1 of expert group 1: expert_ids\[0, 0\] is 7, but num_exp"),
        (TOO_MANY, "moeway.route: rank 1 of expert group 1 needs 2 rows, but the capacity is 1"),
    ]:
        harness.assert_fails(message, functools.partial(program, X, ids), None)
        np.testing.assert_array_equal(program(X, GOOD)[0], X)
    # JAX would print a callback's error again at exit.
    runtime_tokens.clear()


def test_where_nothing_can_raise_every_device_gives_nan(monkeypatch):
    program = reporting(monkeypatch, faults.by_nan_alone)
    for ids in BAD_ID, TOO_MANY:
        out, rows, demand = program(X, ids)
        assert np.isnan(out).all()
        assert np.isnan(rows).all()
        assert (demand == -1).all()
    np.testing.assert_array_equal(program(X, GOOD)[0], X)


def test_a_sum_of_many_slots_runs_as_a_loop():
    rng = np.random.default_rng(0)
    ids, weights = rng.integers(-1, 2, (6, 19), np.int32), inputs.normal(rng, (6, 19))
    plan = reference.route(ids, 2, num_experts=2)
    rows = inputs.normal(rng, (len(plan.source), 3))

    def combine(rows, ids, weights):
        routing = moeway.route(ids, num_experts=2, axis_name="ep", backend="xla")
        return moeway.combine(rows, routing, weights)

    got = harness.run(combine, rows, ids, weights, on=harness.mesh(ep=2))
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


@pytest.mark.parametrize(
    ("version", "value", "start"),
    [((0, 9, 1), "", "none needed"), ((0, 11, 1), "false", "missing"), ((0, 12, 1), "true", "--")],
)
def test_the_doctor_names_the_flag_that_newer_jax_needs(monkeypatch, version, value, start):
    flag = "--xla_gpu_allow_ragged_all_to_all_nccl_send_recv_fallback"
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(jax, "__version_info__", version)
    monkeypatch.setenv("XLA_FLAGS", f"{flag}={value}")
    advice = next(fact for label, fact in doctor.section() if label == "flags")
    assert advice.startswith(start)
    assert flag in advice


def test_the_doctor_runs_a_layer_on_it(monkeypatch):
    monkeypatch.setattr(jax, "local_devices", lambda: jax.devices()[:2])
    facts = dict(doctor.section())
    assert "dense" in facts["exchange"]
    assert "2 devices" in facts["self-test"]
