"""The calls of `rust/gpu/muster.rs`, which raise a fault on all hosts of a mesh together."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from moeway._backends.device import Device
from moeway._backends.gpu.topology import Topology
from moeway._jax.custom_call import custom_call

_REPORT = jax.ShapeDtypeStruct((128,), jnp.int32)
_ZERO = jax.ShapeDtypeStruct((), jnp.int32)


@dataclasses.dataclass(frozen=True)
class Muster:
    """One device's part in the muster. Each method gives a zero once no device has raised. The
    caller adds it to the operands of all that follows, so that XLA runs none of that earlier."""

    #: "rocm" or "emulated", as in the names of the targets.
    platform: str
    topology: Topology
    device: Device

    def open(self) -> tuple[jax.Array, jax.Array]:
        """Raises the faults that earlier launches have left on any GPU of the mesh. It gives the
        zero, and the PE number of each device. XLA shares all this between the verbs of a
        computation."""
        reports = self._gather(self._call("report", _REPORT))
        zero = self._call("verdict", _ZERO, reports)
        return zero, (reports[:, 0] & 0xFFFF) + zero

    def after_route(self, status: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Raises the fault that the kernels' route has found in any expert group. It gives the
        zero, and the route's status on each device."""
        words = self._gather(jnp.append(self._call("route_report", _REPORT, status), status))
        reports, statuses = jnp.split(words, [_REPORT.size], axis=1)
        return self._call("route_verdict", _ZERO, reports), statuses

    def check(self, device: Device, fault: jax.Array) -> jax.Array:
        """The `faults.Report` for these GPUs: it raises a fault that XLA's operations have agreed
        on."""
        return device.call(f"moeway_{self.platform}_check", [fault], [_ZERO])[0]

    def _gather(self, words: jax.Array) -> jax.Array:
        return jax.lax.all_gather(words, self.device.mesh_axes)

    def _call(self, name: str, result: jax.ShapeDtypeStruct, *operands: jax.Array) -> jax.Array:
        ranks, num_devices = self.topology.ranks, jax.sharding.get_abstract_mesh().size
        # For each device of the mesh, the first device of its expert group on its host.
        firsts = np.arange(0, num_devices, ranks.size)[:, None] + ranks[self.topology.hosts, 0]
        config = np.array([ranks.size, *firsts.ravel()], np.int32)
        target = f"moeway_{self.platform}_{name}"
        return custom_call(target, [self.device.place, *operands], [result], config=config)[0]
