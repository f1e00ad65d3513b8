"""What the programs of this process are doing.

Before a CPU handler raises an error, it waits until no device has anything else left to run. It
calls these functions, on a thread of moeway's, to find out whether that is so.
"""

import sys
import threading
import traceback

import jax


def _own_threads() -> list[threading.Thread]:
    # Python makes a dummy for a foreign thread that asks who it is.
    return [thread for thread in threading.enumerate() if type(thread).__name__ != "_DummyThread"]


def python_threads() -> list[int]:
    """The system's ids of the threads that Python has started."""
    return [thread.native_id for thread in _own_threads() if thread.native_id]


def is_in_callback() -> bool:
    """Whether one of XLA's threads is in a host callback."""
    own = {thread.ident for thread in _own_threads()}
    foreign = (frame for ident, frame in sys._current_frames().items() if ident not in own)
    roots = ([*traceback.walk_stack(frame)][-1][0] for frame in foreign)
    return any(root.f_globals.get("__name__", "").startswith("jax.") for root in roots)


def has_other_launches() -> bool:
    """Whether results are pending on more than one set of CPU devices."""
    pending = [x for x in jax.live_arrays("cpu") if not x.is_deleted() and not x.is_ready()]
    spread = [x for x in pending if len(x.sharding.device_set) > 1]
    # Reading a result on the host makes one-device views of its shards. Those are no other launch.
    shards = {
        (frozenset([device]), x.sharding.shard_shape(x.shape), x.dtype)
        for x in spread
        for device in x.sharding.device_set
    }
    kinds = {(frozenset(x.sharding.device_set), x.shape, x.dtype) for x in pending}
    return len({devices for devices, _, _ in kinds - shards}) > 1
