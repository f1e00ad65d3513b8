"""Into how many slices a ragged exchange cuts the rows for one peer.

Among the GPUs of one process, XLA copies with one block of 128 threads for each slice, so it takes
many slices to fill a GPU. Between processes each slice is a send and a receive of the collective
library, so a slice must be large enough to pay for those.
"""

import dataclasses

import jax
import jax.numpy as jnp

#: The most GPUs that XLA's own kernel serves.
_MAX_KERNEL_RANKS = 8
#: The most slices for all peers together: several blocks for each compute unit of a large GPU.
_MAX_SLICES = 1024


@dataclasses.dataclass(frozen=True)
class Slicing:
    """A rule for the number of slices. It reads only shapes, so all ranks find the same."""

    #: The least that a slice should hold when the buffers are full and the peers share them evenly.
    min_bytes: int
    max_per_peer: int

    def count(self, num_ranks: int, num_rows: int, row_bytes: int) -> int:
        """The slices for each peer, where at most `num_rows` go to all of them together."""
        per_peer = num_rows // num_ranks
        worthwhile = min(per_peer, per_peer * row_bytes // self.min_bytes)
        return max(1, min(worthwhile, self.max_per_peer, _MAX_SLICES // num_ranks))


WHOLE = Slicing(min_bytes=1, max_per_peer=1)
WITHIN_A_PROCESS = Slicing(min_bytes=16 << 10, max_per_peer=256)
BETWEEN_PROCESSES = Slicing(min_bytes=4 << 20, max_per_peer=8)


def for_gpus(num_ranks: int) -> Slicing:
    """The rule for an expert group of GPUs. One that fits in a process is taken to lie in one."""
    # Every process must choose alike, so this does not ask for its own number of devices.
    num_processes = jax.process_count()
    fits = num_processes == 1 or num_ranks <= jax.device_count() // num_processes
    return WITHIN_A_PROCESS if fits and num_ranks <= _MAX_KERNEL_RANKS else BETWEEN_PROCESSES


def cut(sizes: jax.Array, num_slices: int) -> tuple[jax.Array, jax.Array]:
    """The offsets and the sizes, each `[runs, num_slices]`, that cut each run most evenly."""
    share, extra = jnp.divmod(sizes[:, None], num_slices)
    nth = jnp.arange(num_slices, dtype=jnp.int32)
    return nth * share + jnp.minimum(nth, extra), share + (nth < extra)
