"""`doctor` and `bench` on the GPUs."""

import contextlib
import io
import json
import re

import pytest

import multi_gpu
from moeway._cli import bench, doctor
from support import launch


def printed(main, *argv):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert main(list(argv)) == 0
    return output.getvalue()


def run_both():
    return printed(doctor.main), printed(bench.main, "gpu", "--shapes=tiny", "--rounds=1", "--json")


# A simulator takes minutes over the sweep.
@pytest.mark.timeout(1000)
def test_both_say_what_they_ran_on():
    doctor, bench = launch.run(run_both, timeout=900, **multi_gpu.options(devices=2))[0]
    section, table = doctor.partition("ROCm back end")[2], json.loads(bench)["tables"]["gpu"]
    assert "gfx942" in section and "matches a dense computation" in section
    assert int(re.search(r"(\d+) calls on each device have the CPU's bits", section)[1]) > 2000
    is_emulated = not multi_gpu.real_gpus()
    assert ("the emulator, not a GPU" in section) == ("EMULATED" in table["title"]) == is_emulated
    verbs = [row["verb"].split()[0] for row in table["rows"]]
    assert verbs == ["route", "dispatch", "dispatch", "combine", "combine"]
    assert all({"µs", "GB/s"} <= row.keys() for row in table["rows"][1:])
