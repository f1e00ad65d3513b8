"""What `jax.vmap` makes of the primitives."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive

from moeway._config import Config

_MAX_UNROLLED_BATCH = 32


def batch(
    primitive: Primitive,
    moves_rows: bool,
    axis_data: Any,
    operands: Sequence[Any],
    dims: Sequence[int | None],
    *,
    config: Config,
) -> tuple[list[Any], list[int | None]]:
    """The batching rule of a primitive. `moves_rows` is true for dispatch and combine."""
    batched = {idx: dim for idx, dim in enumerate(dims) if dim is not None}

    def bind(changed: dict[int, Any]) -> list[Any]:
        arrays = [changed.get(idx, operand) for idx, operand in enumerate(operands)]
        return primitive.bind(*arrays, config=config)

    if not batched:
        results = bind({})
        return results, [None] * len(results)
    first_payload = 2 + config.weighted
    if moves_rows and min(batched) >= first_payload and not config.wire:
        # One routing serves the whole batch, which then only makes the rows wider.
        results = bind({idx: jnp.moveaxis(operands[idx], dim, 1) for idx, dim in batched.items()})
        return results, [None if dim is None else 1 for dim in dims[first_payload:]]
    stacked = {idx: jnp.moveaxis(operands[idx], dim, 0) for idx, dim in batched.items()}
    # Between CPU processes, XLA may mix the collectives of a loop with those beside it.
    is_short = isinstance(axis_data.size, int) and axis_data.size <= _MAX_UNROLLED_BATCH
    unroll = is_short and jax.distributed.is_initialized()
    _, results = jax.lax.scan(lambda _, item: (None, bind(item)), None, stacked, unroll=unroll)
    return results, [0] * len(results)
