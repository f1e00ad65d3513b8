"""The back end for a mesh of GPUs that spans hosts: the kernels within each, and XLA between."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from moeway._backends.device import Arrays, Device, Types, per_device
from moeway._backends.gpu.muster import Muster
from moeway._backends.gpu.neighbours import Neighbours
from moeway._backends.gpu.relay import Relay
from moeway._backends.gpu.topology import Topology
from moeway._backends.xla import plan
from moeway._config import Config, Verb
from moeway._jax.compat import usual_promotion


@usual_promotion()
def exchange(
    verb: Verb,
    config: Config,
    operands: Arrays,
    results: Types,
    *,
    platform: str,
    topology: Topology,
    collectives: functools.partial[Arrays],
) -> Arrays:
    """Computes any of the primitives. `platform` is "rocm" or "emulated", and `collectives` is the
    XLA back end there."""
    crosses_hosts = topology.num_hosts > 1

    def on_device(verb: Verb, device: Device, operands: Arrays, results: Types) -> Arrays:
        muster = Muster(platform, topology, device)
        zero, pes = muster.open()
        neighbours = Neighbours(platform, topology, config.axis_names, device, pes)
        if not crosses_hosts:
            got = neighbours.call(verb, config, operands, results)
            return _join_groups(config, muster, got) if verb == "route" else got

        # Adding the muster's zero makes these collectives wait for it, so a launch that raises an
        # earlier fault starts none of them.
        if verb == "route":
            ids = operands[0] + zero.astype(operands[0].dtype)
            return plan.route(config, device, [ids, *operands[1:]], muster.check)
        if verb == "verify":
            raising = dataclasses.replace(config, on_error="raise")
            return plan.verify(raising, device, [x + zero for x in operands], muster.check)
        tables, arrays = [x + zero for x in operands[:2]], operands[2:]
        if not _takes_relays(verb, config, tables, arrays):
            return collectives(verb, config, [*tables, *arrays], results)
        relay = Relay(config, neighbours, collectives.keywords["ragged"], tables)
        compute = {"dispatch": relay.dispatch, "combine": relay.combine, "dot": relay.dot}[verb]
        return compute(arrays, results)

    return per_device(on_device, verifies=crosses_hosts)(verb, config, operands, results)


def _takes_relays(verb: Verb, config: Config, tables: Arrays, arrays: Arrays) -> bool:
    """Whether a verb's rows go through relays, and not through XLA's collectives alone.

    A combine that rounds once cannot, because a relay would round its host's sum. Neither do the
    parameters of experts: each is lent to few ranks, but a relay would need room for all the
    experts of its rail.
    """
    if config.carries_experts or (verb == "combine" and config.rounding == "once"):
        return False
    payloads = arrays[verb != "dot" and config.weighted :]
    return all(table.size for table in tables) and any(x.size for x in payloads)


def _join_groups(config: Config, muster: Muster, own_plan: Arrays) -> Arrays:
    """Completes a route that the kernels have made within each expert group. It raises the fault of
    any group, or with `on_error="flag"` puts it into the status, which covers the whole mesh."""
    *tables, status = own_plan
    if config.on_error == "flag":
        statuses = jax.lax.all_gather(status, muster.device.mesh_axes)
    else:
        zero, statuses = muster.after_route(status)
        tables, statuses = [x + zero for x in tables], statuses + zero
    return [*tables, jnp.stack([statuses[:, 0].min(), statuses[:, 1].max()])]
