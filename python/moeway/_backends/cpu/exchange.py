"""The custom calls of the verbs on the CPU. They are the same in one process and in several."""

import jax

from moeway import _native
from moeway._backends.cpu import sites
from moeway._backends.device import Arrays, Device, Types, per_device
from moeway._config import Verb
from moeway._jax import private

#: Whether this JAX lets moeway number the calls of a program that spans processes.
CAN_SPAN_PROCESSES = private.before_compiling(sites.number)


@per_device
def exchange(verb: Verb, device: Device, operands: Arrays, results: Types) -> Arrays:
    return device.call(f"moeway_{verb}", operands, results)


def _describe_job() -> tuple[int, int, private.Directory]:
    """What the first call across processes needs to know. It runs on a thread of XLA's."""
    return jax.process_index("cpu"), jax.process_count("cpu"), private.KeyValueStore("verbs")


_native.set_job_describer(_describe_job)
