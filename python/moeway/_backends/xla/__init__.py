"""The back end made of XLA's own collectives, which runs on every platform."""

import functools

from moeway._backends.device import Arrays, Device, Types, per_device
from moeway._backends.xla import faults, plan, rows, slices
from moeway._backends.xla.transport import Transport
from moeway._config import Config, Verb
from moeway._jax.compat import usual_promotion

#: The platforms whose compiler has `ragged_all_to_all`, and that can call back into Python.
ACCELERATORS = ("cuda", "rocm", "tpu")
_GPUS = ("cuda", "rocm")


@usual_promotion()
def exchange(
    verb: Verb,
    config: Config,
    operands: Arrays,
    results: Types,
    *,
    ragged: bool,
    report: faults.Report,
    on_gpus: bool = False,
) -> Arrays:
    """Computes any of the primitives. `for_platform` fixes the options."""
    slicing = slices.for_gpus(config.num_ranks) if on_gpus else slices.WHOLE

    def on_device(verb: Verb, device: Device, operands: Arrays, results: Types) -> Arrays:
        if verb == "route":
            return plan.route(config, device, operands, report)
        if verb == "verify":
            return plan.verify(config, device, operands, report)
        source, slots, *arrays = operands
        transport = Transport(config, ragged, device.place[0], source, slots, slicing)
        compute = {"dispatch": rows.dispatch, "combine": rows.combine, "dot": rows.dot}[verb]
        if config.carries_experts and ragged:
            return rows.in_strips(compute, transport, arrays, results)
        return compute(transport, arrays, results)

    # XLA can neither partition a ragged exchange nor a callback, so every axis is made manual.
    return per_device(on_device, verifies=True)(verb, config, operands, results)


def for_platform(platform: str | None, can_call_back: bool) -> functools.partial[Arrays]:
    """The back end with the best exchange, and the best way to raise, that a platform allows."""
    report: faults.Report = faults.by_nan_alone
    if platform == "cpu":
        report = faults.by_handler
    elif platform in ACCELERATORS and can_call_back:
        report = faults.by_callback
    ragged, on_gpus = platform in ACCELERATORS, platform in _GPUS
    return functools.partial(exchange, ragged=ragged, report=report, on_gpus=on_gpus)
