"""Chooses the back end that a primitive lowers to on each platform."""

import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from moeway._backends import xla
from moeway._backends.cpu import exchange as cpu
from moeway._backends.cpu import hosts as cpu_hosts
from moeway._backends.gpu import exchange as gpu
from moeway._backends.gpu import hosts as gpu_hosts
from moeway._backends.gpu import topology as gpu_topology
from moeway._backends.gpu import world as gpu_world
from moeway._config import Config, Verb
from moeway._jax.compat import with_all_manual_axes


class Implementation(Protocol):
    """A back end: a traceable function that computes any of the primitives inside `shard_map`."""

    def __call__(
        self,
        verb: Verb,
        config: Config,
        operands: Sequence[jax.Array],
        results: Sequence[jax.ShapeDtypeStruct],
        /,
    ) -> Sequence[jax.Array]: ...


_VERBS: dict[Primitive, Verb] = {}

#: Ends a call: it takes what was in flight, and gives the primitive's results.
Finish = Callable[[list[jax.Array]], Sequence[jax.Array]]
#: Begins a call, from its operands and the types of its results. Nothing but the `Finish` that it
#: gives may read the arrays that it gives.
Begin = Callable[
    [Sequence[jax.Array], Sequence[jax.ShapeDtypeStruct]], tuple[list[jax.Array], Finish]
]


def in_two_phases(
    platform: str | None, primitive: Primitive, config: Config, module: Any
) -> Begin | None:
    """The function that begins a primitive so that it can be finished later, or `None` if its back
    end cannot do that."""
    if (verb := _VERBS.get(primitive)) not in ("dispatch", "combine"):
        return None
    whole = choose(platform, config, module)
    if not isinstance(whole, functools.partial) or whole.func is not gpu.exchange:
        return None
    begin = functools.partial(gpu.begin, verb, config, **whole.keywords)
    return jax.named_scope(f"moeway.{verb}")(begin)


def _native_or_reason(platform: str | None, config: Config, module: Any) -> Implementation | str:
    """The native back end for a platform, or the reason why none can serve the current mesh."""
    if platform == "cpu" and gpu_world.is_emulated():
        return gpu_world.obstacle() or _on_gpus(platform, config, module)
    if platform == "cpu" and not cpu.CAN_SPAN_PROCESSES and jax.process_count() > 1:
        return f"this release cannot match calls between processes on JAX {jax.__version__}"
    if platform == "cpu" and config.backend == "auto":
        return cpu_hosts.obstacle(cpu_hosts.processes_of(module)) or cpu.exchange
    if platform == "cpu":
        return cpu.exchange
    if platform == "rocm":
        return gpu_world.obstacle() or _on_gpus(platform, config, module)
    return f"there are no native kernels for {platform or 'this platform'}"


def _on_gpus(platform: str, config: Config, module: Any) -> Implementation | str:
    """The back end for GPUs that are connected, or the reason why it cannot serve the current mesh.
    On the CPU platform, the GPUs are the emulator's."""
    topology = gpu_topology.of_lowering(module, config)
    name = "rocm" if platform == "rocm" else "emulated"
    if topology is None:
        return functools.partial(gpu.exchange, platform=name)
    if isinstance(topology, str):
        return topology
    return functools.partial(
        gpu_hosts.exchange,
        platform=name,
        topology=topology,
        collectives=xla.for_platform(platform, False),
    )


def choose(platform: str | None, config: Config, module: Any) -> Implementation:
    """The back end for a platform. `None` stands for any that has no rule of its own."""
    if config.backend != "xla":
        native = _native_or_reason(platform, config, module)
        if not isinstance(native, str):
            return native
        if config.backend == "native":
            raise ValueError(f'backend="native" cannot serve: {native}. backend="xla" can.')
        _log_fallback(native)
    return xla.for_platform(platform, _can_call_back(module))


@functools.cache
def _log_fallback(reason: str) -> None:
    message = 'moeway uses XLA\'s collectives: %s. Passing backend="xla" silences this.'
    logging.getLogger("moeway").warning(message, reason)


def _can_call_back(module: Any) -> bool:
    """JAX allows no Python callback in a program that is exported, or is for absent devices."""
    try:
        return not module.lowering_parameters.for_export and module.get_backend() is not None
    except (NotImplementedError, RuntimeError, ValueError):
        return False


def register(primitive: Primitive, verb: Verb) -> None:
    """Gives a primitive its lowering rules."""
    _VERBS[primitive] = verb

    def lower(platform: str | None, ctx: Any, *operands: Any, config: Config) -> Any:
        implementation = choose(platform, config, ctx.module_context)
        results = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in ctx.avals_out]

        def compute(*arrays: jax.Array) -> Sequence[jax.Array]:
            with jax.named_scope("moeway.weight_gradient" if verb == "dot" else f"moeway.{verb}"):
                return implementation(verb, config, arrays, results)

        return mlir.lower_fun(compute, multiple_results=True)(with_all_manual_axes(ctx), *operands)

    for platform in ("cpu", *xla.ACCELERATORS, None):
        rule = functools.partial(lower, platform)
        # Inlined copies of a TPU's callback would all claim one channel.
        inline = platform != "tpu" or verb not in ("route", "verify")
        mlir.register_lowering(primitive, rule, platform=platform, inline=inline)
