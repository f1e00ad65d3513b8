"""The directory behind a unique id.

It is a log of keys and values in a `memfd`. The process that made the id holds that file, and the
others open it through `/proc`. So it needs no name and no socket, and only the same user on this
host can open it. Each id has its own, which is gone with the last process that holds it.
"""

import contextlib
import json
import os
import struct
import weakref

from moeway import _native

#: The maker's host and process, its descriptor, and the random part of the file's name.
CARD = struct.Struct("40sII16s")
_SPENT = "spent"


class Notices:
    """Keys and values that the holders of one unique id share."""

    def __init__(self, card: bytes, path: str) -> None:
        #: What others need to open it.
        self.card = card
        self._fd = os.open(path, os.O_RDWR | os.O_APPEND | os.O_NONBLOCK)
        # A thread may still be in `init` as the process exits.
        weakref.finalize(self, os.close, self._fd).atexit = False
        self._entries: dict[str, str] = {}
        self._num_read = 0

    @classmethod
    def create(cls) -> "Notices":
        """Makes an empty directory. Others can open it as long as the result lives."""
        nonce = os.urandom(16)
        with open(os.memfd_create(_name(nonce)), "rb") as file:
            os.fchmod(file.fileno(), 0o600)
            notices = cls(b"", f"/proc/self/fd/{file.fileno()}")
        notices.card = CARD.pack(_native.host_id(), os.getpid(), notices._fd, nonce)
        return notices

    @classmethod
    def open(cls, card: bytes) -> "Notices | None":
        """Opens the directory of `card`. `None` means that it is on another host."""
        host, pid, fd, nonce = CARD.unpack(card)
        if host != _native.host_id():
            return None
        # The maker may have reused the descriptor, so the name is checked before and after opening.
        with contextlib.suppress(OSError):
            if _name(nonce) in os.readlink(path := f"/proc/{pid}/fd/{fd}"):
                notices = cls(card, path)
                is_same = _name(nonce) in os.readlink(f"/proc/self/fd/{notices._fd}")
                if is_same and not notices.is_spent():
                    return notices
        raise ValueError(
            "the unique id has been used already, or the process that made it has exited; "
            "make a new one for each init"
        )

    def publish(self, key: str, value: bytes) -> None:
        os.write(self._fd, json.dumps([key, value.hex()]).encode() + b"\n")

    def lookup(self, key: str) -> bytes | None:
        start = self._num_read
        news = os.pread(self._fd, os.fstat(self._fd).st_size - start, start)
        # The last line may not be whole yet.
        whole = news[: news.rfind(b"\n") + 1]
        self._entries.update(map(json.loads, whole.splitlines()))
        self._num_read = start + len(whole)
        return bytes.fromhex(self._entries[key]) if key in self._entries else None

    def spend(self) -> None:
        """Records that the init it was made for is over."""
        self.publish(_SPENT, b"")

    def is_spent(self) -> bool:
        """Whether `spend` was called, in any process."""
        return self.lookup(_SPENT) is not None


def _name(nonce: bytes) -> str:
    return f"moeway-id-{nonce.hex()}"
