"""The native back end on AMD GPUs, and on the emulator that stands for them on the CPU."""

import jax
import jax.numpy as jnp

from moeway._backends.device import Arrays, Device, Types, per_device
from moeway._config import Verb

_NUMBER = jax.ShapeDtypeStruct((1,), jnp.int32)


@per_device
def exchange(verb: Verb, device: Device, operands: Arrays, results: Types) -> Arrays:
    return device.call(f"moeway_rocm_{verb}", [_members("rocm", device), *operands], results)


@per_device
def emulated_exchange(verb: Verb, device: Device, operands: Arrays, results: Types) -> Arrays:
    # The ticket takes all that the call takes, so that XLA merges tickets only if it merges calls.
    draw = jax.ffi.ffi_call("moeway_emulated_ticket", _NUMBER)
    ticket = draw(*operands, config=device.packed_config, verb=verb)
    operands = [_members("emulated", device), *operands, _gather(ticket, device)]
    return device.call(f"moeway_emulated_{verb}", operands, results)


def _members(platform: str, device: Device) -> jax.Array:
    """The PE number of each device of the mesh."""
    # With an operand, XLA shares the call and its gather between the verbs of a computation.
    return _gather(jax.ffi.ffi_call(f"moeway_{platform}_pe", _NUMBER)(device.place), device)


def _gather(number: jax.Array, device: Device) -> jax.Array:
    return jax.lax.all_gather(number, device.mesh_axes, tiled=True)
