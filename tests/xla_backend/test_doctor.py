"""What `python -m moeway doctor` says about the XLA back end."""

import jax
import pytest

from moeway._cli import doctor_xla as doctor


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


def test_the_doctor_runs_a_layer_on_the_xla_back_end(monkeypatch):
    monkeypatch.setattr(jax, "local_devices", lambda: jax.devices()[:2])
    facts = dict(doctor.section())
    assert "dense" in facts["exchange"]
    assert "2 devices" in facts["self-test"]
