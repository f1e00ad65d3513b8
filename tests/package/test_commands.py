"""The commands of `python -m moeway`."""

import subprocess
import sys

import pytest

from moeway import __main__ as command_line
from moeway._cli import demo, doctor


def test_the_demo_runs_on_eight_devices():
    command = [sys.executable, "-m", "moeway", "demo"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stderr
    assert "on 8 cpu devices" in result.stdout and result.stdout.endswith("OK: they match.\n")


@pytest.fixture
def these_devices(monkeypatch):
    """Lets a command run in this process, whose devices are already chosen."""
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "12")


def test_the_demo_fails_if_the_layer_is_wrong(these_devices, monkeypatch, capsys):
    monkeypatch.setattr(demo, "layer", lambda x, *_: x)
    assert command_line.main(["demo"]) == 1
    assert "FAILED" in capsys.readouterr().out


def test_the_doctor_prints_every_section_even_after_one_fails(these_devices, monkeypatch, capsys):
    monkeypatch.setattr(doctor, "SECTIONS", {"Broken": "os:no_such_name", **doctor.SECTIONS})
    assert command_line.main(["doctor"]) == 1
    report = capsys.readouterr().out
    assert report.count("FAILED") == 1 and "matches a dense computation" in report
    assert [line for line in report.splitlines() if line[0] != " "] == list(doctor.SECTIONS)
