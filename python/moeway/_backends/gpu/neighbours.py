"""The kernels' calls among the ranks of an expert group that share a host."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from moeway._backends.device import Arrays, Device, Types
from moeway._backends.gpu.topology import Topology
from moeway._backends.xla.indices import take
from moeway._config import Config, Verb

_TICKET = jax.ShapeDtypeStruct((1,), jnp.int32)


@dataclasses.dataclass(frozen=True)
class Neighbours:
    """One device's view of the ranks of its expert group on its host. To the kernels, those are the
    whole mesh, and each one's seat is its rank."""

    #: "rocm" or "emulated", as in the names of the targets.
    platform: str
    topology: Topology
    axis_names: tuple[str, ...]
    device: Device
    #: The PE number of each device of the mesh.
    pes: jax.Array

    @property
    def host(self) -> jax.Array:
        return take(jnp.asarray(self.topology.hosts), self.device.place[0])

    @property
    def seat(self) -> jax.Array:
        return take(jnp.asarray(self.topology.seats), self.device.place[0])

    def gather(self, x: jax.Array) -> jax.Array:
        """The `x` of each seat, one after another."""
        groups = self.topology.ranks.tolist()
        return jax.lax.all_gather(x, self.axis_names, axis_index_groups=groups, tiled=True)

    def call(self, verb: Verb, config: Config, operands: Arrays, results: Types) -> Arrays:
        """Runs a verb's kernels among these ranks. The tables among `operands` must name seats in
        place of ranks."""
        ranks = self.topology.ranks
        config = dataclasses.replace(config, num_ranks=self.topology.num_seats)
        packed = np.array(config.pack(1), np.int32)
        seated = Device(jnp.stack([self.seat, jnp.int32(0)]), self.device.mesh_axes, packed)
        first = self.device.place[1] * ranks.size
        operands = [take(self.pes, first + take(jnp.asarray(ranks), self.host)), *operands]
        if self.platform == "emulated":
            draw = jax.ffi.ffi_call("moeway_emulated_ticket", _TICKET)
            operands.append(self.gather(draw(*operands, config=packed, verb=verb)))
        return seated.call(f"moeway_{self.platform}_{verb}", operands, results)
