"""`moeway.configure`, and the `MOEWAY_*` variables that give its starting values."""

import numbers
import os
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from moeway import _native

_MAX_TIMEOUT = 365 * 24 * 3600
_MAX_HEAP_SIZE = 1 << 44


class Settings(NamedTuple):
    """The settings of this process; see `configure`."""

    timeout: float
    heap_size: int | None
    interface: str | None


def configure(
    *,
    timeout: float | None = None,
    heap_size: int | str | None = None,
    interface: str | None = None,
) -> Settings:
    """Changes the settings that are given, and returns all of them.

        moeway.configure(timeout=600, heap_size="4G")

    The settings are those of this process. The environment variable that is named beside each gives
    its starting value.

    Args:
        timeout: How many seconds to wait for a peer (`MOEWAY_TIMEOUT`, 300). Make it longer than
            one process can lag behind another, as when it is still compiling.
        heap_size: The size of the memory through which rows pass between processes or GPUs, in
            bytes or as a string such as `"16G"` (`MOEWAY_HEAP_SIZE`). Set it before the first
            exchange is compiled, because a heap that already exists keeps its size.
        interface: The network interface for traffic between hosts, such as `"eth0"`
            (`MOEWAY_INTERFACE`). By default it is the one that reaches JAX's coordinator.
    """
    given = {"timeout": timeout, "heap_size": heap_size, "interface": interface}
    changes = {key: _PARSERS[key](key, value) for key, value in given.items() if value is not None}
    settings = Settings(*_native.get_settings())._replace(**changes)
    _native.set_settings(*settings)
    return settings


def parse_size(name: str, value: int | str) -> int:
    """Reads a count of bytes such as `4096`, `"512M"` or `"1.5GiB"`. Units are powers of 1024."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([KMGT])I?)?B?", str(value).strip().upper())
    size = int(float(match[1]) * 1024 ** " KMGT".index(match[2] or " ")) if match else 0
    if not 0 < size <= _MAX_HEAP_SIZE:
        raise ValueError(f"{name} must be a size from 1 byte to 16T, such as '16G', not {value!r}")
    return size


def _parse_timeout(name: str, value: float | str) -> float:
    try:
        seconds = float(value) if isinstance(value, str | numbers.Real) else 0
    except ValueError:
        seconds = 0
    if not 0 < seconds <= _MAX_TIMEOUT:
        raise ValueError(f"{name} must be positive seconds, at most a year's, not {value!r}")
    return seconds


def _parse_interface(name: str, value: str) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"[\w.:@-]+", value):
        raise ValueError(f"{name} must name a network interface, such as 'eth0', not {value!r}")
    return value


_PARSERS: dict[str, Callable[[str, Any], Any]] = {
    "timeout": _parse_timeout,
    "heap_size": parse_size,
    "interface": _parse_interface,
}

for _key, _parse in _PARSERS.items():
    _variable = f"MOEWAY_{_key.upper()}"
    if _text := os.environ.get(_variable):
        configure(**{_key: _parse(_variable, _text)})
