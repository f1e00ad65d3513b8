"""How PEs find each other: through a unique id, through `jax.distributed`, or in one process.

Each way gives a directory, a key-value store where the PEs of one `init` publish their addresses.
"""

import contextlib
import hashlib
import itertools
import threading
from collections.abc import Iterator

import jax

from moeway._jax import private
from moeway.shmem._notices import CARD, Notices

_MAGIC = b"moeway-id-2:"
_ID_BYTES = 128
#: Each id holds a descriptor until it is used, so ids that nobody uses must not pile up.
_MAX_UNUSED_IDS = 64

_lock = threading.Lock()
_made: list[Notices] = []
_in_process: dict[str, bytes] = {}


def get_unique_id() -> bytes:
    """Makes an id of 128 bytes, which all the PEs of one `init` pass so as to find each other.

    Call it in one process, and send the id to the others by any means. That process must live until
    the `init` has returned. On this host, any process of the same user can use the id. On other
    hosts, only the processes of the same `jax.distributed` job can.
    """
    notices = Notices.create()
    unique_id = (_MAGIC + notices.card).ljust(_ID_BYTES, b"\0")
    if private.distributed_place():
        _store_of(unique_id).publish("made", b"1")
    with _lock:
        _made.append(notices)
    _forget_ids()
    return unique_id


@contextlib.contextmanager
def by_unique_id(unique_id: bytes) -> Iterator[private.Directory]:
    """Opens the directory of an id for one `init`. If that succeeds, the id is used up."""
    unique_id = bytes(memoryview(unique_id))
    if len(unique_id) != _ID_BYTES or not unique_id.startswith(_MAGIC):
        raise ValueError("unique_id is not the 128 bytes that shmem.get_unique_id() returned")
    notices = Notices.open(unique_id[len(_MAGIC) :][: CARD.size])
    directories: list[private.Directory] = [notices] if notices else []
    if private.distributed_place() and _store_of(unique_id).lookup("made"):
        directories.append(_store_of(unique_id))
    if not directories:
        raise RuntimeError(
            "the unique id was made on another host, in another container or by another user; "
            "across hosts, call jax.distributed.initialize in every process before making the id"
        )
    yield _All(directories)
    if notices:
        notices.spend()
    _forget_ids()


@contextlib.contextmanager
def by_name(name: str, pe: int, n_pes: int) -> Iterator[private.Directory]:
    """The directory of the next `init` that the PEs of this job make under `name`."""
    is_distributed = private.distributed_place() is not None
    # Without jax.distributed the PEs must be threads of this process, and each needs a device.
    if not is_distributed and n_pes > jax.local_device_count():
        raise RuntimeError(
            f"{n_pes} PEs cannot find each other: call jax.distributed.initialize first, or pass "
            "all of them one unique id"
        )
    # A key can be written only once, so each init has a prefix of its own. This PE may have missed
    # earlier inits, so it looks for the first prefix that it has not tried and that is not over.
    for serial in itertools.count():
        prefix = f"shmem/{name}/{serial}"
        directory = private.KeyValueStore(prefix) if is_distributed else _InProcess(prefix)
        if not (directory.lookup(f"tried/{pe}") or directory.lookup("over")):
            break
    directory.publish(f"tried/{pe}", b"1")
    try:
        yield directory
    except (TimeoutError, KeyboardInterrupt):
        # Sends PEs that come late on to the next prefix. Another PE may have done so already.
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            directory.publish("over", b"1")
        raise
    if pe == 0:
        directory.publish("over", b"1")


def _store_of(unique_id: bytes) -> private.KeyValueStore:
    return private.KeyValueStore(f"shmem-id/{hashlib.sha256(unique_id).hexdigest()}")


def _forget_ids() -> None:
    with _lock:
        _made[:] = [notices for notices in _made if not notices.is_spent()][-_MAX_UNUSED_IDS:]


class _All:
    """Writes to every directory, so that a peer needs only one of them."""

    def __init__(self, directories: list[private.Directory]) -> None:
        self._directories = directories
        self.coordinator = getattr(directories[-1], "coordinator", None)

    def publish(self, key: str, value: bytes) -> None:
        for directory in self._directories:
            directory.publish(key, value)

    def lookup(self, key: str) -> bytes | None:
        values = (directory.lookup(key) for directory in self._directories)
        return next((value for value in values if value is not None), None)


class _InProcess:
    def __init__(self, prefix: str) -> None:
        self._prefix = prefix

    def publish(self, key: str, value: bytes) -> None:
        _in_process[f"{self._prefix}/{key}"] = value

    def lookup(self, key: str) -> bytes | None:
        return _in_process.get(f"{self._prefix}/{key}")
