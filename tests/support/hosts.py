"""Test hosts: network namespaces on one switch, for jobs of `support.launch`.

    assert hosts.run(count_devices) == [4, 4, 4, 4]  # Two hosts of two processes.

    with hosts.make() as network, launch.start(fn, **network.options()) as job:
        network.cut(1)

`MOEWAY_UCX_LIBRARY` chooses the UCX that they use.
"""

import contextlib
import functools
import os
import subprocess
import sys
from pathlib import Path

import pytest

from moeway import _native
from moeway._cli import namespaces
from support import launch

TWO_BY_TWO = (0, 0, 1, 1)


class Network:
    """Running hosts."""

    def __init__(self, made):
        #: The `moeway._cli.namespaces.Hosts`.
        self.made = made
        #: The process that plays the wire, if that is slow and lossy.
        self.wire = None
        self._port = 7000

    def options(self, placement=TWO_BY_TWO):
        """The options of `launch.start` that put process `i` on host `placement[i]`."""
        self._port += 1
        return {
            "processes": len(placement),
            "host": lambda idx: self.made.hosts[placement[idx]],
            "coordinator": f"{self.made.address(placement[0])}:{self._port}",
        }

    def cut(self, host):
        """Makes the switch drop all traffic of a host, without a word to anybody."""
        self.made.switch.run(f"ip link set port{host} nomaster")

    def mend(self, host):
        """Undoes `cut`."""
        self.made.switch.run(f"ip link set port{host} master bridge0")

    def add_dead_end(self, host):
        """Gives a host an `eth1`, which reaches no other, and returns its address."""
        namespace, address = self.made.hosts[host], f"198.19.{host}.1"
        self.made.switch.run(
            f"ip link add name spare{host} up type veth peer name eth1 netns {namespace.pid}"
        )
        namespace.run(f"ip address add {address}/24 dev eth1; ip link set eth1 up")
        namespace.wait_until_up("eth1")
        return address

    def losses(self):
        """Ends a lossy wire, and returns the packets that it has carried and dropped."""
        return tuple(map(int, self.wire.communicate()[0].split()))


@functools.cache
def _obstacle():
    try:
        _native.ucx_library()
    except RuntimeError as error:
        return str(error)
    return namespaces.obstacle()


@contextlib.contextmanager
def make(count=2, *, delay=0.0, loss=0.0):
    """Yields a `Network`. With `delay` seconds each way or a share of `loss`, it has two hosts."""
    if _obstacle():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(_obstacle())
    is_lossy = bool(delay or loss)
    with contextlib.ExitStack() as stack:
        made = stack.enter_context(namespaces.hosts(count, plugged=not is_lossy))
        network = Network(made)
        if is_lossy:
            script = Path(__file__).with_name("wire.py")
            command = [*made.switch.prefix, sys.executable, script, str(delay), str(loss)]
            wire = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            network.wire = stack.enter_context(wire)
            assert wire.stdout.readline(), "the wire did not start"
            for idx, host in enumerate(made.hosts):
                made.switch.run(f"ip link set tap{idx} netns {host.pid} name eth0")
                made.bring_up(idx)
        yield network


def run(fn, *args, placement=TWO_BY_TWO, **options):
    """As `launch.run`, with process `i` on host `placement[i]`."""
    with make(max(placement) + 1) as network:
        return launch.run(fn, *args, **network.options(placement), **options)
