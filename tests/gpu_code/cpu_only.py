"""What a build without GPU kernels does. `make test-cpu-only` makes one, and runs this file."""

import jax
import numpy as np
import pytest
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

import moeway
from moeway import rocm, shmem
from moeway._cli import doctor

REMEDY = "no GPU kernels; set ROCM_PATH"


def lowered_for_rocm(backend):
    def send(ids):
        routing = moeway.route(ids, num_experts=2, axis_name="ep", backend=backend)
        return moeway.dispatch(ids, routing)

    mapped = jax.shard_map(
        send, mesh=AbstractMesh((2,), ("ep",)), in_specs=P("ep"), out_specs=P("ep")
    )
    traced = jax.jit(mapped).trace(np.zeros((4, 1), np.int32))
    return traced.lower(lowering_platforms=("rocm",)).as_text()


def test_auto_takes_the_xla_back_end_and_says_so_once(caplog):
    text = lowered_for_rocm("auto")
    assert "ragged_all_to_all" in text and "moeway_rocm" not in text
    assert caplog.text.count(REMEDY) == 1


def test_whatever_needs_the_kernels_says_how_to_get_them():
    for call in (
        lambda: lowered_for_rocm("native"),
        rocm.connect,
        lambda: rocm.device_library("gfx942"),
        lambda: shmem.init(pe=0, n_pes=1, device=0),
    ):
        with pytest.raises((RuntimeError, ValueError), match=REMEDY):
            call()


def test_doctor_says_so_and_the_cpu_works(capsys, monkeypatch):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", str(jax.device_count()))
    doctor.main([])
    output = capsys.readouterr().out
    assert REMEDY in output and "matches a dense computation" in output
