"""The native back end on the AMD GPUs of one host, and on the emulator that stands for them.

`platform` is "rocm" or "emulated", as in the names of the targets.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from moeway._backends.device import (
    Arrays,
    Device,
    Types,
    all_axes_are_manual,
    has_whole_bytes,
    per_device,
)
from moeway._backends.gpu import members
from moeway._config import Config, Verb
from moeway._jax.custom_call import custom_call

_NUMBER = jax.ShapeDtypeStruct((1,), jnp.int32)


def exchange(
    verb: Verb, config: Config, operands: Arrays, results: Types, *, platform: str
) -> Arrays:
    """Computes any of the primitives."""
    return per_device(functools.partial(_call, platform, False))(verb, config, operands, results)


def begin(
    verb: Verb, config: Config, operands: Arrays, results: Types, *, platform: str
) -> tuple[list[jax.Array], Callable[[list[jax.Array]], Arrays]]:
    """Starts a verb on a stream of its own.

    It gives the arrays that the verb is writing, and the function that waits for them. If XLA would
    have to gather or repack those arrays before they are complete, or this JAX does not let moeway
    list the call's GPUs, the whole verb runs here and that function does nothing.
    """
    stay_untouched = all_axes_are_manual() and all(map(has_whole_bytes, operands))
    if not (members.CAN_BE_LISTED and stay_untouched):
        return [*exchange(verb, config, operands, results, platform=platform)], lambda done: done

    def finish(in_flight: list[jax.Array]) -> Arrays:
        # Passing the operands keeps them alive while the kernels read them. The side effect keeps
        # XLA from dropping or merging the finish without its begin.
        aliases = {idx: idx for idx in range(len(in_flight))}
        target, arrays = f"moeway_{platform}_finish", [*in_flight, *operands]
        return custom_call(target, arrays, results, aliases=aliases, has_side_effect=True)

    start = per_device(functools.partial(_call, platform, True))
    return [*start(verb, config, operands, results)], finish


def _call(
    platform: str, is_beside: bool, verb: Verb, device: Device, operands: Arrays, results: Types
) -> Arrays:
    """One device's custom call. With `is_beside` it only begins the verb, beside XLA's stream."""
    if platform == "emulated":
        # The emulator orders its calls by tickets. Drawing one takes the call's own operands, so
        # that XLA merges two draws only if it also merges their calls.
        draw = jax.ffi.ffi_call("moeway_emulated_ticket", _NUMBER, has_side_effect=is_beside)
        ticket = draw(*operands, config=device.packed_config, verb=verb)
        operands = [*operands, _gather(ticket, device)]
    if not members.CAN_BE_LISTED:
        # The GPUs are then found by gathering each one's PE number. That call takes `place` only so
        # that XLA shares it, and its gather, between the verbs of a computation.
        table = _gather(jax.ffi.ffi_call(f"moeway_{platform}_pe", _NUMBER)(device.place), device)
        return device.call(f"moeway_{platform}_{verb}", [table, *operands], results)
    attributes = {"positions": members.positions(device.mesh_axes), "beside": [is_beside]}
    target = f"moeway_{platform}_listed_{verb}"
    return device.call(target, operands, results, attributes=attributes, has_side_effect=is_beside)


def _gather(number: jax.Array, device: Device) -> jax.Array:
    return jax.lax.all_gather(number, device.mesh_axes, tiled=True)
