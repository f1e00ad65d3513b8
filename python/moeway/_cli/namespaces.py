"""Several hosts on one machine, for the benchmark and the tests.

Each host is a network namespace, so its processes share no memory with the others' and reach them
only through its `eth0`. The namespaces have no names. A child process holds each one open, and
exits with the process that made it, even if that is killed. So nothing is left behind.
"""

import contextlib
import os
import shutil
import socket
import subprocess
from collections.abc import Iterator

_PATH = f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin"
_NETWORK = "198.18.0."
_TOOLS = {"ip": "iproute2", "unshare": "util-linux", "nsenter": "util-linux"}


class Namespace:
    """A network namespace, with a host name and a view of /sys of its own."""

    def __init__(self, stack: contextlib.ExitStack, name: str) -> None:
        # UCX finds interfaces in /sys, and Gloo listens on the address of the host name.
        script = f"mount -t sysfs sysfs /sys && hostname {name} && ip link set lo up && echo && cat"
        holder = subprocess.Popen(
            ["unshare", "--net", "--mount", "--uts", "sh", "-c", script],
            env={"PATH": _PATH},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        stack.enter_context(holder)
        assert holder.stdout
        if (said := holder.stdout.readline()) != "\n":
            raise OSError(f"a network namespace cannot be made: {said.strip()}")
        self.pid = holder.pid
        #: The start of a command that runs in it.
        self.prefix = ["nsenter", f"-t{self.pid}", "--net", "--mount", "--uts", "--wd=."]

    def run(self, command: str) -> str:
        """Runs a shell command in it, and returns what that printed."""
        arguments = [*self.prefix, "sh", "-ec", command]
        done = subprocess.run(arguments, env={"PATH": _PATH}, capture_output=True, text=True)
        if done.returncode:
            raise OSError(f"{command}: {done.stderr.strip()}")
        return done.stdout

    def wait_until_up(self, interface: str) -> None:
        """Waits for the kernel to report the link as up, which can take a second."""
        state = f"/sys/class/net/{interface}/operstate"
        self.run(f"timeout 10 sh -c 'until grep -q up {state}; do sleep 0.02; done'")


class Hosts:
    """Hosts on one switch. The `eth0` of host `i` is plugged into the switch's `port{i}`."""

    def __init__(self, stack: contextlib.ExitStack, count: int) -> None:
        self.switch = Namespace(stack, "switch")
        self.hosts = [Namespace(stack, self.address(idx)) for idx in range(count)]
        self.switch.run("ip link add name bridge0 up type bridge")

    @staticmethod
    def address(idx: int) -> str:
        """The address of a host, from the range that is set aside for benchmarks."""
        return f"{_NETWORK}{idx + 1}"

    def plug(self, idx: int) -> None:
        """Gives a host its `eth0`."""
        self.switch.run(
            f"ip link add name port{idx} type veth peer name eth0 netns {self.hosts[idx].pid}\n"
            f"ip link set port{idx} master bridge0 up"
        )
        self.bring_up(idx)

    def bring_up(self, idx: int) -> None:
        """Gives a host's `eth0` its address, and waits until it is ready."""
        self.hosts[idx].run(f"ip address add {self.address(idx)}/24 dev eth0; ip link set eth0 up")
        self.hosts[idx].wait_until_up("eth0")


def obstacle() -> str | None:
    """Why no hosts can be made here, with the remedy; or None if they can."""
    for tool, package in _TOOLS.items():
        if not shutil.which(tool, path=_PATH):
            return f"`{tool}` is missing; install {package}"
    try:
        with hosts(1):
            return None
    except OSError as error:
        return f"{error}; run as root, or under `unshare --user --map-root-user`"


def _slowing(bits_per_second: float) -> str:
    # The bucket holds about one of the link's packets, and the queue is too long to drop any.
    shape = f"rate {bits_per_second:.0f}bit burst 72kb limit 64mb"
    return f"tc qdisc replace dev eth0 root tbf {shape}"


def slow_own_link(bits_per_second: float) -> None:
    """Limits what the host that this process is on may send. It must be one that `hosts` made."""
    if not socket.gethostname().startswith(_NETWORK):
        raise RuntimeError("only the link of a host that the benchmark has made may be slowed")
    subprocess.run(_slowing(bits_per_second).split(), env={"PATH": _PATH}, check=True)


def obstacle_to_slowing() -> str | None:
    """Why the link of a host cannot be slowed, if so."""
    try:
        with hosts(1) as made:
            made.hosts[0].run(_slowing(1e9))
            return None
    except OSError as error:
        return f"{error}; a slow link needs iproute2's `tc` and the kernel's sch_tbf"


@contextlib.contextmanager
def hosts(count: int = 2, *, plugged: bool = True) -> Iterator[Hosts]:
    """Makes hosts, which last until the end of the block."""
    with contextlib.ExitStack() as stack:
        made = Hosts(stack, count)
        for idx in range(count if plugged else 0):
            made.plug(idx)
        yield made
