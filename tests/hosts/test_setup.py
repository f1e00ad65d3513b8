"""What a process listens on, and what happens with a wrong interface or without UCX."""

import contextlib
import ctypes
import logging.handlers
import os
import re
import signal
import socket
import threading
import time
from pathlib import Path

import jax
import numpy as np
import pytest

import moeway
from moeway import _native, shmem
from moeway._backends.cpu import hosts as cpu_hosts
from support import harness, hosts, launch, shared_job

_LISTENING = "0A"


def listeners():
    """The address and port of each TCP socket on which this process listens."""
    sockets, found = set(), set()
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            sockets.add(os.readlink(f"/proc/self/fd/{fd}"))
    for table, family in [("tcp", socket.AF_INET), ("tcp6", socket.AF_INET6)]:
        path = Path("/proc/self/net", table)
        for line in path.read_text().splitlines()[1:] if path.exists() else []:
            _, local, _, state, *_, inode = line.split()[:10]
            if state == _LISTENING and f"socket:[{inode}]" in sockets:
                address, port = local.split(":")
                words = np.frombuffer(bytes.fromhex(address), ">u4").astype("=u4")
                found.add((socket.inet_ntop(family, words.tobytes()), int(port, 16)))
    return found


def handles(number):
    """Whether this process has a handler for a signal, be it Python's or not."""
    mask = re.search(r"SigCgt:\s*(\w+)", Path("/proc/self/status").read_text())[1]
    return bool(int(mask, 16) >> (number - 1) & 1)


def round_trip(backend):
    """Checks a round trip, and tells whether the native back end made it."""

    def layer(x, ids):
        routing = harness.route(ids, num_experts=2, backend=backend)
        return moeway.combine(moeway.dispatch(x, routing), routing)

    x, ids = np.arange(8, dtype=np.float32), np.arange(8, dtype=np.int32)[:, None] % 2
    program = harness.Program(layer)
    np.testing.assert_array_equal(program(x, ids), x)
    return "@moeway_dispatch" in program.jitted.lower(*program.put(x, ids)).as_text()


def by_default_it_listens_only_on_the_interface_that_reaches_the_coordinator():
    idx = jax.process_index()
    harness.run(lambda x: jax.lax.psum(x, "ep"), np.ones(2))
    before = listeners()
    assert round_trip("auto")
    assert [address for address, _ in listeners() - before] == [f"198.18.0.{idx + 1}"]


def ucx_takes_no_signal():
    assert "libucp" in Path("/proc/self/maps").read_text()
    assert not handles(signal.SIGHUP)


def an_absent_interface_or_loopback_is_refused_with_the_choices():
    idx = jax.process_index()
    for wrong in ("eth7", "lo"):
        moeway.configure(interface=wrong if idx == 1 else "eth0")
        choices = r"this host has eth0 at 198\.18\.0\.2, eth1 at 198\.19\.1\.1"
        with pytest.raises(RuntimeError, match=f"{wrong} cannot .*{choices}.*MOEWAY_INTERFACE"):
            shmem.init()
        harness.all_gather(None)


def an_interface_that_reaches_no_peer_is_named():
    idx = jax.process_index()
    moeway.configure(interface="eth1", timeout=2)
    pattern = rf"rank {1 - idx} cannot be reached through eth1 at 198.19.{idx}.1.*MOEWAY_INTERFACE"
    with pytest.raises(RuntimeError, match=pattern):
        shmem.init()
    harness.all_gather(None)


def it_listens_only_on_the_chosen_interface_and_only_until_finalize():
    idx = jax.process_index()
    moeway.configure(interface="eth2", timeout=60)
    before = listeners()
    shmem.init()
    assert [address for address, _ in listeners() - before] == [f"198.18.2.{idx + 1}"]
    shmem.finalize()
    assert listeners() == before


CHECKS = [
    by_default_it_listens_only_on_the_interface_that_reaches_the_coordinator,
    ucx_takes_no_signal,
    an_absent_interface_or_loopback_is_refused_with_the_choices,
    an_interface_that_reaches_no_peer_is_named,
    it_listens_only_on_the_chosen_interface_and_only_until_finalize,
]


@pytest.fixture(scope="module")
def job():
    """Two hosts, whose eth0 is on the switch, eth1 leads nowhere and eth2 leads to the other."""
    with hosts.make() as network:
        for host in (0, 1):
            network.add_dead_end(host)
        first, second = network.made.hosts
        first.run(f"ip link add name eth2 type veth peer name eth2 netns {second.pid}")
        for idx, host in enumerate(network.made.hosts):
            host.run(f"ip address add 198.18.2.{idx + 1}/24 dev eth2; ip link set eth2 up")
        for host in network.made.hosts:
            host.wait_until_up("eth2")
        return shared_job.run(CHECKS, **network.options((0, 1)))


@pytest.mark.parametrize("check", CHECKS)
def test_with_three_interfaces(job, check):
    job.assert_passed(check)


def stay_on_one_host():
    harness.run(lambda x: jax.lax.psum(x, "ep"), np.ones(2))
    before = listeners()
    assert round_trip("auto")
    shmem.init()
    assert listeners() == before
    assert "libucp" not in Path("/proc/self/maps").read_text()


def test_a_job_on_one_host_is_native_without_ucx_and_listens_on_nothing():
    hosts.run(stay_on_one_host, placement=(0, 0))


def go_without_ucx():
    log = logging.handlers.BufferingHandler(10)
    logging.getLogger("moeway").addHandler(log)
    remedy = r"UCX cannot be loaded \(/absent/libucp\.so\.0.*apt-get install libucx0"
    assert not round_trip("auto")
    [record] = log.buffer
    assert re.search(f"the mesh spans hosts, but in process 1 {remedy}", record.getMessage())
    with pytest.raises(Exception, match=remedy):
        round_trip("native")
    return dict(cpu_hosts.doctor())["UCX"]


def test_if_one_host_lacks_ucx_auto_takes_xla_everywhere_and_native_says_what_to_install():
    def env(idx):
        return {"MOEWAY_UCX_LIBRARY": "/absent/libucp.so.0"} if idx == 1 else {}

    present, absent = hosts.run(go_without_ucx, placement=(0, 1), env=env)
    assert re.match(r"1\.\d+\.\d+ \(.*libucp", present)
    assert "apt-get install libucx0" in absent


def lower_alone():
    if jax.process_index() == 0:
        moeway.configure(timeout=1)
        program = harness.Program(lambda ids: harness.route(ids, num_experts=2, backend="auto"))
        return program.jitted.lower(*program.put(np.zeros((2, 1), np.int32))).as_text()


def test_with_the_coordinator_on_loopback_a_lowering_waits_for_nobody():
    assert "@moeway_route" in launch.run(lower_alone)[0]


def load_ucx_while_a_thread_sets_variables():
    libc, done, names = ctypes.CDLL(None), threading.Event(), []
    libc.getenv.restype = ctypes.c_char_p

    def set_variables():
        while not done.wait(1e-5):
            names.append(f"MOEWAY_TEST_{len(names)}")
            os.environ[names[-1]] = "set"

    (thread := threading.Thread(target=set_variables)).start()
    while len(names) < 10:
        time.sleep(0.001)
    _native.ucx_library()
    done.set()
    thread.join()
    assert all(libc.getenv(name.encode()) == b"set" for name in names)
    assert libc.getenv(b"UCX_MEM_EVENTS") is None


def test_loading_ucx_loses_no_variable_that_another_thread_sets_and_leaves_none_of_its_own():
    with hosts.make(1):
        launch.alone(load_ucx_while_a_thread_sets_variables)
