"""mori's dispatch and combine, under plain `jax.jit`, with one process or thread per rank."""

import itertools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from moeway import _native, shmem
from moeway._config import FLOATS
from moeway._jax import effects
from moeway.mori import shmem as mori_shmem
from moeway.mori.cpp import EpDispatchCombineConfig
from moeway.shmem import _gpu

_op_numbers = itertools.count()


def shmem_init_attr(
    rank: int, world_size: int, sync_name: str = "mori/unique_id", timeout_ms: int = 5_000
) -> None:
    """Connects the ranks of a `jax.distributed` job, which must all call it.

    `timeout_ms` is ignored; the wait has the timeout of `moeway.configure`.
    """
    shmem.init(pe=rank, n_pes=world_size, heap_size=mori_shmem._heap_size(), name=sync_name)


def shmem_finalize() -> None:
    """Waits for all ranks, and frees the heap. Compiled programs work again after the next init."""
    shmem.finalize()


class EpDispatchCombineOp:
    """Sends tokens to the ranks of their experts, and sums what comes back.

        op = mori.jax.EpDispatchCombineOp(config)
        rows, row_ids, count, row_weights, _ = op.dispatch(x, weights, None, ids)
        out, _ = op.combine(experts(rows, row_ids, row_weights), None, row_ids)

    Call it under plain `jax.jit`, outside `shard_map`. All ranks make the same calls in the same
    order, but each may have any number of tokens T up to M = `max_num_inp_token_per_rank`. Below,
    H is `hidden_dim`, K is `num_experts_per_token` and R is `max_num_tokens_to_recv()`.

    `block_num`, `rdma_block_num` and `warp_per_block` change no result. There are no derivatives.
    """

    def __init__(self, config: EpDispatchCombineConfig) -> None:
        self.config = config
        self._number = next(_op_numbers) % (1 << 31)
        self._attributes()

    def dispatch(
        self,
        input: ArrayLike,
        weights: ArrayLike | None,
        scales: ArrayLike | None,
        indices: ArrayLike,
        block_num: int = -1,
        rdma_block_num: int = -1,
        warp_per_block: int = -1,
    ) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array | None, jax.Array | None]:
        """Sends each token once to each rank that holds one of its experts.

        Takes `input` `[T, H]`, `weights` and `indices` `[T, K]`, and `scales` `[T, scale_dim]`.
        `weights` and `scales` may be `None`. An index that is negative or too large is skipped.

        Returns the rows `[R, H]`, their indices `[R, K]`, the count of rows in use, their weights
        `[R, K]` and their scales `[R, scale_dim]`. The rows are ordered by source rank and then
        token. In the unused rows, the indices are -1 and everything else is zero.
        """
        config, attributes = self.config, self._attributes(block_num, warp_per_block)
        rows, top_k = _matrix("input", input, None, config.hidden_dim), config.num_experts_per_token
        num_tokens, limit = len(rows), config.max_num_inp_token_per_rank
        if num_tokens > limit:
            raise ValueError(
                f"input has {num_tokens} tokens, but max_num_inp_token_per_rank={limit}"
            )
        operands = [
            rows,
            _ids(indices, num_tokens, top_k),
            _matrix("weights", weights, num_tokens, top_k).astype(jnp.float32),
            _matrix("scales", scales if config.scale_dim else None, num_tokens, config.scale_dim),
        ]
        results = [_with_rows(operand, config.max_num_tokens_to_recv()) for operand in operands]
        results.append(jax.ShapeDtypeStruct((), jnp.int32))
        rows, ids, got_weights, got_scales, count = _dispatch(operands, results, **attributes)
        return rows, ids, count, _unless_absent(got_weights), _unless_absent(got_scales)

    def combine(
        self,
        input: ArrayLike,
        weights: ArrayLike | None,
        indices: ArrayLike,
        block_num: int = -1,
        rdma_block_num: int = -1,
        warp_per_block: int = -1,
        call_reset: bool = False,
    ) -> tuple[jax.Array, jax.Array | None]:
        """Sends the rows of this op's latest dispatch back, and sums each token's in float32.

        Takes `input` `[R, H]` and `weights` `[R, K]`, and gives their sums, `[M, H]` and `[M, K]`.
        It does not multiply the rows by the weights. The op remembers where the rows came from, so
        `indices` may be either this rank's own or those that it received. `call_reset` is ignored.
        """
        config, attributes = self.config, self._attributes(block_num, warp_per_block)
        rows, top_k = _matrix("input", input, None, config.hidden_dim), config.num_experts_per_token
        if not jnp.issubdtype(rows.dtype, jnp.floating):
            raise TypeError(f"combine sums floating-point rows, not {rows.dtype}")
        ids = _ids(indices, None, top_k)
        operands = [
            rows if rows.dtype in FLOATS else rows.astype(jnp.float32),
            _matrix("weights", weights, None, top_k).astype(jnp.float32),
        ]
        results = [_with_rows(operand, config.max_num_inp_token_per_rank) for operand in operands]
        sums, weight_sums = _combine([*operands, ids], results, **attributes)
        return sums.astype(rows.dtype), _unless_absent(weight_sums)

    def get_dispatch_src_token_pos(self, total_recv_token_num: ArrayLike) -> jax.Array:
        """Where each row of the latest dispatch came from: `rank * (world_size * M) + token`.

        Takes that dispatch's count. Returns `[R]` int32, with -1 past the count.
        """
        result = jax.ShapeDtypeStruct((self.config.max_num_tokens_to_recv(),), jnp.int32)
        count = jnp.asarray(total_recv_token_num).astype(jnp.int32).reshape(())
        return _source([count], [result], **self._attributes())[0]

    def _attributes(self, block_num: int = -1, warp_per_block: int = -1) -> dict[str, list[int]]:
        packed = _native.mori_unpack_config(self.config.to_packed_array(), True)
        grid = [min(max(operator.index(n), -1), (1 << 31) - 1) for n in (block_num, warp_per_block)]
        return {"config": packed, "options": [self._number, *grid]}


def _matrix(name: str, value: Any, num_rows: int | None, width: int) -> jax.Array:
    """Checks an operand. One that is left out travels as rows of no elements."""
    if value is None and name in ("weights", "scales"):
        return jnp.zeros((num_rows or 0, 0), jnp.float32)
    array = jnp.asarray(value)
    if array.shape[1:] != (width,) or num_rows not in (None, len(array)):
        wanted = f"[{'rows' if num_rows is None else num_rows}, {width}]"
        raise ValueError(f"{name} must have the shape {wanted}, not {list(array.shape)}")
    if array.dtype != bool and jax.dtypes.itemsize_bits(array.dtype) * width % 8:
        raise ValueError(f"the rows of {name} must be whole bytes, not {width} of {array.dtype}")
    return array


def _ids(value: Any, num_rows: int | None, top_k: int) -> jax.Array:
    """The indices as int32, with -1 for one that does not fit."""
    if isinstance(value, np.ndarray) and value.dtype in (np.int64, np.uint64):
        # Without `jax_enable_x64`, JAX would keep only the low 32 bits.
        value = np.where(value.astype(np.int32) == value, value.astype(np.int32), -1)
    ids = _matrix("indices", value, num_rows, top_k)
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise TypeError(f"indices must be integers, not {ids.dtype}")
    narrow = ids.astype(jnp.int32)
    # An id that wrapped could pass for an expert's.
    return (
        narrow if ids.dtype.itemsize < 8 else jnp.where(narrow.astype(ids.dtype) == ids, narrow, -1)
    )


def _with_rows(array: jax.Array, num_rows: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((num_rows, array.shape[1]), array.dtype)


def _unless_absent(array: jax.Array) -> jax.Array | None:
    return array if array.shape[1] else None


def _target(call: str, platform: str | None) -> str:
    """The custom call that serves a platform."""
    if on_gpu := _gpu.target(platform, f"mori_{call}"):
        return on_gpu
    if platform == "cpu":
        return f"moeway_mori_{call}"
    raise NotImplementedError("moeway.mori does not run on this platform; moeway.dispatch does")


def _new_call(call: str) -> effects.Call:
    return effects.Call(
        f"moeway_mori_{call}",
        lambda platform: _target(call, platform),
        f"mori's {call} has no derivative: give it a jax.custom_vjp, or use moeway.dispatch and "
        "moeway.combine, which have one",
    )


_dispatch, _combine, _source = map(_new_call, ("dispatch", "combine", "source"))
