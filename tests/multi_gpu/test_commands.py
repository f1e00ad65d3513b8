"""`doctor` and `bench` on the GPUs."""

import contextlib
import io
import json
import re

import jax
import numpy as np
import pytest

import multi_gpu
from moeway._cli import bench, doctor
from moeway._cli.bench import workload
from support import launch


def printed(main, *argv):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert main(list(argv)) == 0
    return output.getvalue()


def run_both():
    return printed(doctor.main), printed(bench.main, "gpu", "--shapes=tiny", "--rounds=1", "--json")


@pytest.mark.long
# A simulator takes minutes over the sweep.
@pytest.mark.timeout(1000)
def test_the_doctor_and_the_benchmark_report_in_full_and_say_what_they_ran_on():
    doctor, bench = launch.run(run_both, timeout=900, **multi_gpu.options(devices=2))[0]
    section, table = doctor.partition("ROCm back end")[2], json.loads(bench)["tables"]["gpu"]
    assert "gfx942" in section and "matches a dense computation" in section
    assert int(re.search(r"(\d+) calls on each device have the CPU's bits", section)[1]) > 2000
    is_emulated = not multi_gpu.real_gpus()
    assert ("the emulator, not a GPU" in section) == ("EMULATED" in table["title"]) == is_emulated
    verbs = [row["verb"].split()[0] for row in table["rows"]]
    assert verbs == ["route", "dispatch", "dispatch", "combine", "combine"] * 2 + ["combine"]
    assert all({"µs", "GB/s"} <= row.keys() for row in table["rows"] if row["verb"] != "route")
    (programs,) = json.loads(bench)["tables"]["gpu programs"]["rows"]
    assert programs["twice, both ways µs"] > 0 and programs["xla µs"] > 0


def count():
    ids = np.asarray(workload.make(workload.SHAPES["tiny"], jax.devices()).operands[1])
    return ids, printed(bench.main, "gpu", "--counts", "--shapes=tiny", "--json")


@pytest.mark.skipif(multi_gpu.wants_real_gpus(), reason="only the emulator counts")
def test_a_layer_takes_three_launches_and_meetings_and_no_row_crosses_a_link_twice():
    ids, output = launch.run(count, **multi_gpu.options(devices=4))[0]
    rows = {row["call"]: row for row in json.loads(output)["tables"]["counts"]["rows"]}
    layer = rows["a layer, twice"]
    names = "launches", "meetings", "host waits", "RCCL calls", "recordable"
    assert [layer[name] for name in names] == [3, 3, 0, 0, "3 of 3"]

    # `[tokens, top_k, ranks]`: whether a slot's row is on a rank other than its token's.
    homes = np.arange(len(ids))[:, None, None] // 8
    is_away = (ids[..., None] // 16 == np.arange(4)) & (homes != np.arange(4))
    num_rows, num_pairs = is_away.sum(), is_away.any(axis=1).sum()
    for call, num_sent in (
        ("dispatch", num_pairs),
        ("combine, twice", num_pairs),
        ("combine, once", num_rows),
    ):
        assert 1 < rows[call]["link MB"] / (num_sent / 4 * 2048 * 2 / 1e6) < 1.02, call
