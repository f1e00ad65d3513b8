"""mori's config and its enums."""

import dataclasses
import enum
import operator
from collections.abc import Iterable
from typing import Self

from moeway import _native

_VERSION = 1
#: The position in the packed form of `max_total_recv_tokens`, which the old layout lacks.
_MAX_TOTAL_RECV_TOKENS = 10


class EpDispatchCombineKernelType(enum.IntEnum):
    """mori's kinds of kernel. moeway accepts any, and chooses its own by where the ranks are."""

    IntraNode = 0
    InterNode = 1
    InterNodeV1 = 2
    InterNodeV1LL = 3
    AsyncLL = 4
    IntraNodeLL = 5


class EpDispatchCombineQuantType(enum.IntEnum):
    """How combine quantises a row for sending. The blockwise types cut a row into 56 blocks."""

    None_ = 0
    #: Saturates to e4m3, with no scale.
    Fp8DirectCast = 1
    #: e4m3, with a scale in the blocks that would saturate.
    Fp8BlockwiseQuant = 2
    #: e2m1, with each block's largest magnitude scaled to 6.
    Fp4BlockwiseQuant = 3


@dataclasses.dataclass(eq=False)
class EpDispatchCombineConfig:
    """The sizes of an `EpDispatchCombineOp`, with mori's fields in mori's order.

    The values are checked when an op is made from it. The fields that only tune mori's kernels and
    buffers are accepted, and change no result.
    """

    rank: int = 0
    world_size: int = 0
    hidden_dim: int = 0
    scale_dim: int = 0
    scale_type_size: int = 0
    max_token_type_size: int = 0
    max_num_inp_token_per_rank: int = 0
    num_experts_per_rank: int = 0
    num_experts_per_token: int = 0
    max_total_recv_tokens: int = 0
    warp_num_per_block: int = 0
    block_num: int = 0
    use_external_inp_buf: bool = True
    kernel_type: EpDispatchCombineKernelType = EpDispatchCombineKernelType.IntraNode
    gpu_per_node: int = 8
    rdma_block_num: int = 0
    num_qp_per_pe: int = 1
    quant_type: EpDispatchCombineQuantType = EpDispatchCombineQuantType.None_

    def max_num_tokens_to_send_per_rank(self) -> int:
        """The most tokens that a rank sends to one other."""
        return self.max_num_inp_token_per_rank

    def max_num_tokens_to_send(self) -> int:
        """The most rows that a rank sends. A row's source position is `rank * this + token`."""
        return self.world_size * self.max_num_tokens_to_send_per_rank()

    def max_num_tokens_to_recv_per_rank(self) -> int:
        """Each sender's share of the receive buffer. One may send more, if the total fits."""
        if self.max_total_recv_tokens <= 0:
            return self.max_num_inp_token_per_rank
        share = -(-self.max_total_recv_tokens // self.world_size)
        return min(share, self.max_num_inp_token_per_rank)

    def max_num_tokens_to_recv(self) -> int:
        """The number of rows in the arrays that dispatch returns, used or not."""
        return self.world_size * self.max_num_tokens_to_recv_per_rank()

    def to_packed_array(self, *, old_layout: bool = False) -> list[int]:
        """The int32 values of the config: the version, the fields in order, and `enable_sdma`.

        The old layout, that of the binding's first release, lacks `max_total_recv_tokens`.
        """
        values = [_int32(field.name, getattr(self, field.name)) for field in _FIELDS]
        packed = [_VERSION, *values, 0]
        if old_layout and packed.pop(_MAX_TOTAL_RECV_TOKENS):
            raise ValueError("the old layout cannot hold max_total_recv_tokens")
        return packed

    @classmethod
    def from_packed_array(cls, packed: Iterable[int]) -> Self:
        """Reads a packed config, old or new. A wrong version, length or value is a `ValueError`."""
        values = _native.mori_unpack_config([_int32("a value", value) for value in packed], False)
        pairs = zip(_FIELDS, values[1:-1], strict=True)
        return cls(*(type(field.default)(value) for field, value in pairs))  # type: ignore


_FIELDS = dataclasses.fields(EpDispatchCombineConfig)


def _int32(name: str, value: int) -> int:
    try:
        number = int(operator.index(value))
    except TypeError:
        raise TypeError(f"bad config: {name} must be an integer, not {value!r}") from None
    if not -(1 << 31) <= number < 1 << 31:
        raise ValueError(f"bad config: {name} is {number}, which does not fit in int32")
    return number
