"""Whether the native CPU back end can serve a mesh that may span hosts."""

import functools
import ipaddress
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from moeway import _native
from moeway._jax import private
from moeway._settings import Settings

#: What a process publishes in place of its host's id if its coordinator is on the loopback
#: interface, which means that the whole job is on one host.
_ALL_HERE = b"all here"
_telling = threading.Lock()


def processes_of(module: Any) -> list[int]:
    """The processes of the mesh that a lowering is for; none if JAX does not say which they are."""
    if jax.process_count() == 1:
        return []
    mesh = getattr(module.axis_context, "mesh", None)
    if isinstance(mesh, jax.sharding.Mesh):
        return sorted({device.process_index for device in mesh.devices.flat})
    is_everyone = jax.sharding.get_abstract_mesh().size == jax.device_count("cpu")
    return list(range(jax.process_count())) if is_everyone else []


def obstacle(processes: Sequence[int]) -> str | None:
    """Why the back end cannot serve a mesh of `processes`, or `None` if it can. All those processes
    get the same answer.

    It waits until they have all asked, unless the coordinator is on the loopback interface.
    """
    if len(processes) < 2 or jax.process_index() not in processes:
        return None
    if _tell("host") == _ALL_HERE:
        return None
    hosts = {_hear("host", process) for process in processes}
    if len(hosts) == 1 or _ALL_HERE in hosts:
        return None
    _tell("ucx")
    for process in processes:
        if problem := _hear("ucx", process):
            return f"the mesh spans hosts, but in process {process} {problem.decode()}"
    return None


def _tell(topic: str) -> bytes:
    """Publishes this process's answer on a topic, and returns it. The store refuses a key that it
    already has, so a lock keeps threads that lower at the same time from both publishing."""
    with _telling:
        return _tell_once(topic)


@functools.cache
def _tell_once(topic: str) -> bytes:
    if topic == "host":
        value = _ALL_HERE if _is_loopback(private.coordinator_address()) else _native.host_id()
    else:
        value = _ucx_problem().encode()
    private.KeyValueStore("hosts").publish(f"{topic}/{jax.process_index()}", b"=" + value)
    return value


@functools.cache
def _hear(topic: str, process: int) -> bytes:
    """Waits for what a process has published on a topic."""
    store, start = private.KeyValueStore("hosts"), time.monotonic()
    while (value := store.lookup(f"{topic}/{process}")) is None:
        waited = time.monotonic() - start
        if waited > Settings(*_native.get_settings()).timeout:
            raise TimeoutError(
                f"timed out after {waited:.0f} s waiting for process {process} to lower a call "
                'with backend="auto", which all choose together; name a back end, or wait longer '
                "with MOEWAY_TIMEOUT"
            )
        time.sleep(min(0.001 + waited / 8, 0.2))
    return value[1:]


def _is_loopback(address: str | None) -> bool:
    """Judges by the spelling alone. Resolving a host name could give loopback on one host and not
    on the others, and the processes would then disagree."""
    host = (address or "localhost:").rpartition(":")[0].strip("[]")
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _ucx_problem() -> str:
    try:
        _native.ucx_library()
    except RuntimeError as error:
        return str(error)
    return ""


def doctor() -> Iterator[tuple[str, str]]:
    """What a job on several hosts would use. It opens no connection."""
    if problem := _ucx_problem():
        yield "UCX", f'{problem}. Until then, backend="auto" uses XLA\'s collectives between hosts'
    else:
        name, version = _native.ucx_library()
        yield "UCX", f"{'.'.join(map(str, version))} ({name})"
    yield "interfaces", ", ".join(_native.network_interfaces()) or "none but loopback is up"
    if Settings(*_native.get_settings()).interface:
        yield "listens on", f"{_native.choose_interface(None)}, in a job on several hosts"
    else:
        yield "listens on", "the one that reaches the coordinator, in a job on several hosts"
