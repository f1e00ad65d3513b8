"""The native back end on the CPU."""

import jax
import jax.numpy as jnp

from moeway import _native
from moeway._backends.device import Arrays, Device, Types, per_device
from moeway._config import Verb
from moeway._jax import private


@per_device
def exchange(verb: Verb, device: Device, operands: Arrays, results: Types) -> Arrays:
    if jax.process_count() == 1:
        return device.call(f"moeway_{verb}", operands, results)
    # Each post must be collected once. XLA would merge or hoist one that had no side effect.
    ticket = jax.ShapeDtypeStruct((_native.TICKET_LEN,), jnp.int32)
    [own] = device.call(f"moeway_post_{verb}", operands, [ticket], has_side_effect=True)
    tickets = jax.lax.all_gather(own, device.mesh_axes)
    target = f"moeway_collect_{verb}"
    return device.call(target, [tickets, *operands], results, has_side_effect=True)


class _Alone(dict[str, bytes]):
    """The directory of a single process, which runs a program that was exported from several."""

    publish = dict.__setitem__
    lookup = dict.get


def _describe_job() -> tuple[int, int, list[tuple[int, int]], object]:
    """What the first call across processes needs to know. It runs on one of moeway's threads."""
    devices = sorted((device.id, device.process_index) for device in jax.devices("cpu"))
    count = jax.process_count("cpu")
    directory = private.KeyValueStore("verbs") if count > 1 else _Alone()
    return jax.process_index("cpu"), count, devices, directory


_native.set_job_describer(_describe_job)
