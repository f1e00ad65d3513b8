"""The static side of an exchange."""

import dataclasses
from typing import Literal, get_args

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from moeway import _native

Verb = Literal["route", "dispatch", "combine", "dot", "verify"]
# The order of these options is that of their codes in a packed config.
Layout = Literal["expert", "rank"]
OnOverflow = Literal["error", "drop", "trim"]
OnError = Literal["raise", "flag"]
Backend = Literal["auto", "native", "xla"]
Rounding = Literal["once", "twice"]
Wire = Literal["fp8", "fp4", "mxfp8", "mxfp4"]

#: The dtypes that rows can be scaled and summed in.
FLOATS = tuple(map(np.dtype, (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64)))
#: Priorities reach a back end as int32 numbers in the same order, with this for a NaN.
NAN_PRIORITY = -(2**31)


@dataclasses.dataclass(frozen=True)
class Config:
    """The parameter of every primitive. `rust/core/config.rs` describes the packed fields."""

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
    num_spares: int = 0
    num_placed: int = 0
    num_rounds: int = 1
    prioritised: bool = False
    on_error: OnError = "raise"
    rounding: Rounding = "once"
    #: Whether a weighted dispatch also multiplies each row's token with a row of another array.
    with_products: bool = False
    #: Whether the tokens of the call are the parameters of experts that are lent.
    carries_experts: bool = False
    #: The `wire` of the exchanges that carry this one's cotangent. No back end reads it.
    grad_wire: Wire | None = None
    #: Whether the capacity is a default that is larger than a balanced load. Only the warning about
    #: a large buffer reads it.
    is_worst_case: bool = dataclasses.field(default=False, compare=False)

    @property
    def is_balanced(self) -> bool:
        """Whether an expert's rows may go to a rank other than its owner."""
        return self.num_spares + self.num_placed > 0

    @property
    def trims(self) -> bool:
        """Whether an overflow drops rows fairly. One that is flagged and not raised does so too."""
        is_flagged = self.on_overflow == "error" and self.on_error == "flag"
        return self.on_overflow == "trim" or is_flagged

    @property
    def num_queues(self) -> int:
        """What tokens are sorted by: the experts, or the ranks in the rank layout."""
        return self.num_experts if self.layout == "expert" else self.num_ranks

    @property
    def num_owned(self) -> int:
        """The queues that each rank owns, unless they are placed. The last ranks may own fewer."""
        return -(-self.num_queues // self.num_ranks)

    @property
    def num_local_buckets(self) -> int:
        """The runs of rows in a rank's buffer, which the API calls its groups."""
        return self.num_placed or self.num_owned + self.num_spares

    def pack(self, num_groups: int) -> list[int]:
        """The attribute of a custom call in a mesh of `num_groups` expert groups."""
        sizes = self.num_ranks, num_groups, self.num_experts, self.capacity, self.alignment
        layout = get_args(Layout).index(self.layout)
        on_overflow = get_args(OnOverflow).index(self.on_overflow)
        wire = (None, *get_args(Wire)).index(self.wire)
        counts = self.num_spares, self.num_placed, self.num_rounds
        reports = True  # A route gives all the arrays of `tables.plan_shapes`.
        flags = self.prioritised, self.on_error == "flag", reports
        sums = self.rounding == "twice", self.with_products
        return _native.pack_config(
            [*sizes, layout, on_overflow, self.weighted, wire, *counts, *flags, *sums]
        )


def accumulator(dtype: DTypeLike) -> np.dtype:
    """The dtype of weights and partial sums for rows of `dtype`."""
    return np.dtype(np.float64 if dtype == np.float64 else np.float32)
