"""The static side of an exchange."""

import dataclasses
from typing import Literal, get_args

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from moeway import _native

Verb = Literal["route", "dispatch", "combine", "dot"]
# The order of these options is that of their codes in a packed config.
Layout = Literal["expert", "rank"]
OnOverflow = Literal["error", "drop"]
Backend = Literal["auto", "native", "xla"]
Wire = Literal["fp8", "fp4"]

#: The dtypes that rows can be scaled and summed in.
FLOATS = tuple(map(np.dtype, (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64)))


@dataclasses.dataclass(frozen=True)
class Config:
    """The parameter of every primitive. `route` fixes all but the last two fields."""

    axis_names: tuple[str, ...]
    num_ranks: int
    num_experts: int
    capacity: int
    alignment: int
    layout: Layout
    on_overflow: OnOverflow
    backend: Backend
    weighted: bool = False
    wire: Wire | None = None

    @property
    def num_local_buckets(self) -> int:
        """The runs of rows in a rank's buffer: one per local expert, or one in the rank layout."""
        return self.num_experts // self.num_ranks if self.layout == "expert" else 1

    def pack(self, num_groups: int) -> list[int]:
        """The attribute of a custom call in a mesh of `num_groups` expert groups."""
        sizes = self.num_ranks, num_groups, self.num_experts, self.capacity, self.alignment
        layout = get_args(Layout).index(self.layout)
        on_overflow = get_args(OnOverflow).index(self.on_overflow)
        wire = (None, *get_args(Wire)).index(self.wire)
        return _native.pack_config([*sizes, layout, on_overflow, int(self.weighted), wire])


def accumulator(dtype: DTypeLike) -> np.dtype:
    """The dtype of weights and partial sums for rows of `dtype`."""
    return np.dtype(np.float64 if dtype == np.float64 else np.float32)
