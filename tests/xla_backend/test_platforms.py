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

import moeway
from moeway._backends import lowering, xla
from moeway._backends.xla import faults
from support import harness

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
