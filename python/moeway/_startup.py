"""What `import moeway` does: check the JAX version, and register handlers and hooks.

It is imported first, so that a JAX that is too old gives the error below and not an AttributeError.
"""

import atexit
import re
import signal
import sys

import jax

from moeway import _native
from moeway._backends.gpu import install as rocm_install

OLDEST_JAX = (0, 9, 1)

if tuple(map(int, re.findall(r"\d+", jax.__version__)[:3])) < OLDEST_JAX:
    _oldest = ".".join(map(str, OLDEST_JAX))
    raise ImportError(
        f"moeway needs JAX {_oldest} or newer, but this is JAX {jax.__version__}. "
        f"Run: pip install --upgrade 'jax>={_oldest}'"
    )


def register_targets() -> None:
    """Registers every handler, so that exported programs run too. It starts no back end."""
    name, type_id, type_info = _native.site_type()
    jax.ffi.register_ffi_type(name, {"type_id": type_id, "type_info": type_info}, platform="cpu")
    for name, on_host, handler in _native.targets():
        first_stage, platform = ("instantiate", "cpu") if on_host else ("initialize", "ROCM")
        stages = {first_stage: handler, "execute": handler}
        jax.ffi.register_ffi_target(name, stages, platform=platform)


def find_rocm() -> None:
    """Tells the extension in which folders to look for HIP, which it loads only when a GPU is
    needed."""
    _native.rocm_set_library_folders([root / "lib" for root in rocm_install.roots()])


def register_hooks() -> None:
    """Gives XLA's CPU client enough threads, lets an error wait for running host callbacks, and
    lets Ctrl-C and the interpreter's exit end a wait for a peer."""
    from moeway._jax import census, pool  # An old JAX may lack what these import.

    pool.widen()
    _native.set_census(census)
    # A program with a handler of its own, say to save a checkpoint, wants its step to finish.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        _native.end_waits_on_ctrl_c()
    atexit.register(_wind_down)


def _wind_down() -> None:
    _native.wind_down()
    # JAX's own hook, which comes later, would print the error of a launch that the exit has ended.
    if effects := sys.modules.get("moeway._jax.effects"):
        effects.finish()
