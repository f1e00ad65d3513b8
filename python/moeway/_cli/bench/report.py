"""What the benchmark prints."""

import dataclasses
import os
import platform
import re
import shutil
import sys
from pathlib import Path
from typing import Any

import jax

import moeway

Row = dict[str, Any]


@dataclasses.dataclass
class Table:
    """Rows of figures. A column's name ends in its unit, as in `"moeway ms"`."""

    #: Its name in the JSON.
    key: str
    title: str
    rows: list[Row]
    #: What was left out and why, or how to read it.
    note: str = ""

    def __str__(self) -> str:
        names = list(dict.fromkeys(name for row in self.rows for name in row))
        cells = [names, *([_cell(row.get(name)) for name in names] for row in self.rows)]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = ["  ".join(map(str.rjust, line, widths)) for line in cells]
        return "\n".join(filter(None, [self.title, *lines, self.note]))


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.{0 if abs(value) >= 100 else 1 if abs(value) >= 10 else 2}f}"
    return "-" if value is None else str(value)


def progress(text: str) -> None:
    """Says on standard error what is running: on a terminal, in place of the last such line."""
    if sys.stderr.isatty():
        sys.stderr.write(f"\r\033[K{text[: shutil.get_terminal_size().columns - 1]}")
    elif text:
        sys.stderr.write(f"... {text}\n")
    sys.stderr.flush()


def machine() -> Row:
    """What the figures depend on."""
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "processor": model[1] if model else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "jax": jax.__version__,
        "moeway": moeway.__version__,
    }
