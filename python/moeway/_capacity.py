"""How many rows a rank's buffer gets."""

import dataclasses
import fractions
import functools
import math
import numbers
from typing import Any

from moeway import _checks, _native
from moeway._config import Config
from moeway._warn import warn

#: The size of a round of `on_overflow="repeat"` that is given none, as a `capacity_factor`.
_ROUND_FACTOR = 1.25
#: A default buffer of more bytes than this draws a warning.
_LARGE_BUFFER = 1 << 30


def choose(config: Config, shape: tuple[int, int], capacity: Any, factor: Any) -> Config:
    """Sets the capacity for ids of `shape`, from `route`'s two options."""
    if capacity is not None and factor is not None:
        raise ValueError("pass capacity or capacity_factor, not both")
    is_worst_case = False
    if factor is not None:
        capacity = _padded(config, math.ceil(_exact(factor) * math.prod(shape)))
    elif capacity is None:
        capacity = _safe(config, shape)
        is_worst_case = capacity > _padded(config, math.prod(shape))
    capacity = _checks.integer("capacity", capacity, 0, _native.MAX_ROWS)
    if capacity % config.alignment:
        raise ValueError(f"capacity={capacity} must be a multiple of alignment={config.alignment}")
    return dataclasses.replace(config, capacity=capacity, is_worst_case=is_worst_case)


def choose_rounds(config: Config, shape: tuple[int, int], capacity: Any, factor: Any) -> Config:
    """The same for `on_overflow="repeat"`, where those options give the size of one round. The
    capacity is then that of as many rounds as any ids could need."""
    is_default = capacity is None and factor is None
    size = choose(config, shape, capacity, _ROUND_FACTOR if is_default else factor).capacity
    safe = _safe(config, shape)
    if size >= safe:
        return dataclasses.replace(config, capacity=safe if is_default else size)
    if size == 0:
        raise ValueError('on_overflow="repeat" needs a capacity above 0')
    num_rounds = -(-_worst_case(config, shape) // size)
    capacity = _checks.integer("the rows of all rounds", num_rounds * size, 0, _native.MAX_ROWS)
    return dataclasses.replace(config, capacity=capacity, num_rounds=num_rounds)


def warn_if_large(config: Config, row_bytes: int) -> None:
    """Warns, once in a process, of a default buffer that is too large for a real job."""
    size = config.capacity * row_bytes
    if config.is_worst_case and size > _LARGE_BUFFER and not _warnings_given():
        _warnings_given().append(size)
        warn(
            f"moeway's default capacity is the worst case, here {config.capacity} rows, or "
            f"{size / 2**30:.1f} GiB on each device. To lose no token in less memory, pass "
            f'spares={config.num_owned}, or on_overflow="repeat" to moeway.moe. Or set '
            'capacity_factor, with a placement or on_overflow="trim". Passing capacity silences '
            "this."
        )


@functools.cache
def _warnings_given() -> list[int]:
    """The sizes that this process has warned of."""
    return []


def _safe(config: Config, shape: tuple[int, int]) -> int:
    """The least capacity that no ids can overflow."""
    if config.num_spares >= config.num_owned:
        return _padded(config, math.prod(shape))
    return _worst_case(config, shape)


def _worst_case(config: Config, shape: tuple[int, int]) -> int:
    """What a rank needs when every token asks for as many of its experts as it can."""
    num_tokens, top_k = shape
    per_token = min(top_k, config.num_placed or config.num_owned)
    return _padded(config, config.num_ranks * num_tokens * per_token)


def _padded(config: Config, num_rows: int) -> int:
    """The most that `num_rows` can come to once each group is aligned."""
    padded = num_rows + min(config.num_local_buckets, num_rows) * (config.alignment - 1)
    return padded - padded % config.alignment


def _exact(factor: Any) -> fractions.Fraction:
    """The factor as it was written, so that 1.1 times 10 rows is 11 and not 12."""
    if isinstance(factor, bool) or not isinstance(factor, numbers.Real):
        raise TypeError(f"capacity_factor must be a static number, not {factor!r}")
    if not 0 < float(factor) < math.inf:
        raise ValueError(f"capacity_factor must be positive and finite, not {factor}")
    return fractions.Fraction(str(factor))
