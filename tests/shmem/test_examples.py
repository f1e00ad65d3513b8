"""The programs of examples/shmem."""

import runpy
import subprocess
import sys

import numpy as np

from moeway import shmem
from support import ROOT, hosts, launch

EXAMPLES = ROOT / "examples/shmem"


def run_all(by_unique_id=False):
    if by_unique_id:
        # Any channel can carry the id; here, another group of PEs does.
        shmem.init()
        pe, n_pes, box = shmem.my_pe(), shmem.n_pes(), shmem.malloc(128)
        if pe == 0:
            shmem.put(box, np.frombuffer(shmem.get_unique_id(), np.uint8), 0)
        unique_id = shmem.get(shmem.barrier_all(box), 0)[1].tobytes()
        shmem.finalize()
        shmem.init(unique_id, pe=pe, n_pes=n_pes)
    else:
        shmem.init()
    ring, halo, bandwidth = (
        runpy.run_path(EXAMPLES / f"{name}.py")[name] for name in ("ring", "halo", "bandwidth")
    )
    reports = ring(), halo(), bandwidth(1 << 20)
    probe = shmem.malloc(1)
    mapped = [pe for pe in range(shmem.n_pes()) if shmem.ptr(probe, pe)]
    shmem.finalize()
    return reports, mapped


def check(reports, n_pes):
    ring, halo, bandwidth = reports
    assert f"Each of {n_pes} PEs received" in ring and f"on {n_pes} PEs matches" in halo
    speeds = np.loadtxt(bandwidth.splitlines()[1:])
    assert speeds.shape == (n_pes, n_pes) and speeds.any()


def test_the_examples_run_on_one_host_where_every_peer_is_mapped():
    for reports, mapped in launch.run(run_all, processes=3):
        check(reports, 3)
        assert mapped == [0, 1, 2]


def test_the_examples_run_on_two_hosts_where_only_a_hosts_own_peers_are_mapped():
    results = hosts.run(run_all, True)
    check(results[0][0], 4)
    assert [mapped for _, mapped in results] == [[0, 1], [0, 1], [2, 3], [2, 3]]


def test_an_example_starts_its_own_pes_from_the_command_line():
    command = [sys.executable, EXAMPLES / "ring.py", "--pes", "2"]
    output = subprocess.run(command, check=True, timeout=200, capture_output=True, text=True)
    assert output.stdout == "Each of 2 PEs received the number of the one before it.\n"
