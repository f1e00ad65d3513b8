"""How a mesh of GPUs lies on the hosts of its job."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from moeway._backends.gpu import world
from moeway._config import Config
from moeway._jax import private
from moeway._jax.modules import bytecode

#: The targets that only a program for one host calls.
_FOR_ONE_HOST = re.compile(rb"moeway_(rocm|emulated)_(pe|listed_|recorded_)")


@dataclasses.dataclass(frozen=True, eq=False)
class Topology:
    """How the ranks of an expert group are divided between hosts. All expert groups of the mesh are
    divided in the same way."""

    #: `[hosts, seats]`: the ranks on each host. A rank's *seat* is its position among those.
    ranks: np.ndarray

    @property
    def num_hosts(self) -> int:
        return self.ranks.shape[0]

    @property
    def num_seats(self) -> int:
        return self.ranks.shape[1]

    @property
    def hosts(self) -> np.ndarray:
        """The host of each rank."""
        return np.argsort(self.ranks.ravel()).astype(np.int32) // self.num_seats

    @property
    def seats(self) -> np.ndarray:
        """The seat of each rank."""
        return np.argsort(self.ranks.ravel()).astype(np.int32) % self.num_seats


def of_lowering(module: Any, config: Config) -> Topology | str | None:
    """The topology of the mesh that is being lowered for, or a string that says why the kernels
    cannot serve that mesh. It is `None` for a mesh within one host."""
    if world.num_hosts() == 1:
        return None
    if not _IS_GUARDED:
        return f"this release cannot serve the GPUs of several hosts on JAX {jax.__version__}"
    mesh, shape = getattr(module.axis_context, "mesh", None), jax.sharding.get_abstract_mesh().shape
    is_known = isinstance(mesh, jax.sharding.Mesh) and [*mesh.shape.items()] == [*shape.items()]
    if mesh is None or not is_known or None in map(world.pe_of, mesh.devices.flat):
        return (
            "the job has several hosts, and JAX does not say which GPUs this mesh holds; "
            "make the call under jax.set_mesh"
        )
    others = [name for name in mesh.axis_names if name not in config.axis_names]
    order = [mesh.axis_names.index(name) for name in (*others, *config.axis_names)]
    hosts = _hosts_of([*mesh.devices.transpose(order).flat])
    return of_hosts(np.reshape(hosts, (-1, config.num_ranks))) if len(set(hosts)) > 1 else None


def of_hosts(hosts: np.ndarray) -> Topology | str:
    """The topology, or why there is none, from the host of each rank as `[expert groups,
    ranks]`."""
    # Each rank is labelled with the first rank of its host.
    firsts = np.stack([(group[:, None] == group).argmax(1) for group in hosts])
    if (firsts != firsts[0]).any():
        return "the expert groups of the mesh are split over hosts in different ways"
    sizes = np.unique(firsts[0], return_counts=True)[1]
    if sizes.min() != sizes.max():
        return f"an expert group has {sizes.min()} GPUs on one host and {sizes.max()} on another"
    return Topology(np.argsort(firsts[0], kind="stable").astype(np.int32).reshape(len(sizes), -1))


def _hosts_of(devices: Sequence[jax.Device]) -> list[int]:
    return [place[0] for place in map(world.pe_of, devices) if place is not None]


def _refuse_if_for_one_host(module: Any, devices: Sequence[jax.Device]) -> Any:
    """Raises if a program that was lowered for one host is compiled for several. Its kernels would
    have to meet GPUs that they cannot reach."""
    spans_hosts = world.num_hosts() > 1 and len(set(_hosts_of(devices))) > 1
    if spans_hosts and _FOR_ONE_HOST.search(bytecode(module)):
        raise ValueError(
            "this program was lowered for the GPUs of one host, and its devices are on several; "
            "pass their mesh to shard_map, call jax.clear_caches(), or export it again in this job"
        )
    return module


_IS_GUARDED = private.before_compiling(_refuse_if_for_one_host)
