"""Warnings that point at the caller's own code."""

import contextlib
import os
import sys
import traceback
import warnings

import jax

_NOT_THE_CALLERS = (
    os.path.dirname(__file__) + os.sep,
    os.path.dirname(jax.__file__) + os.sep,
    contextlib.__file__,
)


def warn(message: str) -> None:
    """Warns at the nearest line outside moeway and JAX, however deep in them the cause is seen."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
    levels = (level for level, name in enumerate(files, 1) if not name.startswith(_NOT_THE_CALLERS))
    warnings.warn(message, stacklevel=next(levels, 1))
