"""The only module that uses JAX's private API: `jax.distributed`'s store, effects and hooks."""

import contextvars
import dataclasses
import functools
import inspect
import traceback
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
from jax._src import compiler, config, core, dispatch, distributed, effects, lib
from jax._src.interpreters import mlir, partial_eval
from jax._src.lax import control_flow
from jax.extend.core.primitives import jit_p

Effect = effects.Effect
#: The type of a value that holds nothing, and only orders operations.
TOKEN = core.abstract_token


class Directory(Protocol):
    """A store of small values through which the peers of a heap find each other.

    One that serves several hosts has the attribute `coordinator`: the `host:port` that keeps it.
    """

    def publish(self, key: str, value: bytes) -> None:
        """Stores a value. Each key is written once."""

    def lookup(self, key: str) -> bytes | None:
        """The value, if it has been published. It does not wait."""


class KeyValueStore:
    """The keys under `prefix` in the store that the processes of a `jax.distributed` job share."""

    def __init__(self, prefix: str) -> None:
        self._prefix = f"moeway/{prefix}/"
        self.coordinator = coordinator_address()

    def publish(self, key: str, value: bytes) -> None:
        _client().key_value_set_bytes(self._prefix + key, value)

    def lookup(self, key: str) -> bytes | None:
        try:
            return _client().key_value_try_get_bytes(self._prefix + key)
        except jax.errors.JaxRuntimeError as error:
            if "NOT_FOUND" in str(error):
                return None
            raise


def coordinator_address() -> str | None:
    """The `host:port` that was given to `jax.distributed.initialize`."""
    return distributed.global_state.coordinator_address


def distributed_place() -> tuple[int, int] | None:
    """This process's index and the number of processes, if `jax.distributed` runs.

    Unlike `jax.process_index`, it starts no back end.
    """
    state = distributed.global_state
    return None if state.client is None else (state.process_id, state.num_processes)


def is_tracing() -> bool:
    """Whether this thread is inside `jit` or another transformation."""
    return not core.trace_state_clean()


def checks_vma() -> bool:
    """The `check_vma` of the enclosing `shard_map`. It is false where there is none."""
    return config._check_vma.value


def vmapped_mesh_axes() -> tuple[frozenset[str], frozenset[str]]:
    """The mesh axes that split the batch of an enclosing `vmap`: those that it was given as
    `spmd_axis_name`, and the explicit ones that it found in its arguments' types."""
    axes = core.get_axis_env()
    return frozenset(axes.spmd_axis_names), frozenset(axes.explicit_mesh_axis_names)


def allow_effect_everywhere(effect: type[Effect]) -> None:
    """Lets an unordered effect into control flow, custom derivatives and `checkpoint`."""
    effects.lowerable_effects.add_type(effect)
    effects.control_flow_allowed_effects.add_type(effect)
    effects.custom_derivatives_allowed_effects.add_type(effect)
    effects.remat_allowed_effects.add_type(effect)
    effects.partial_eval_kept_effects.add_type(effect)


def after_lowering(effect: Effect, edit: Callable[[Any], None]) -> Callable[[], None]:
    """Lets `edit` change the module of each program that has `effect`, once JAX has lowered it.

    JAX has no hook for this, so its lowering function is wrapped. Every lowering rule with this
    effect must call the function that is returned, for two reasons. That marks the program for
    editing even if JAX has lost track of the effect, as it does inside a `composite`. And it raises
    if a later JAX lowers programs without calling the wrapper.
    """
    lower = mlir.lower_jaxpr_to_module
    needs_edit: contextvars.ContextVar[bool] = contextvars.ContextVar("needs_edit")

    @functools.wraps(lower)
    def lower_and_edit(name: str, jaxpr: Any, *args: Any, **options: Any) -> Any:
        outside = needs_edit.set(effect in jaxpr.effects)
        try:
            lowered = lower(name, jaxpr, *args, **options)
            if needs_edit.get():
                edit(lowered.module)
            return lowered
        finally:
            needs_edit.reset(outside)

    def ask_for_edit() -> None:
        if needs_edit.get(None) is None:
            raise NotImplementedError(
                f"moeway cannot keep its calls in order as JAX {jax.__version__} lowers this "
                "program; upgrade moeway, or report it"
            )
        needs_edit.set(True)

    mlir.lower_jaxpr_to_module = lower_and_edit  # type: ignore[assignment]
    return ask_for_edit


def before_compiling(edit: Callable[[Any, Sequence[jax.Device]], Any]) -> bool:
    """Makes JAX compile `edit(module, devices)` in place of each module, and says whether it will.

    JAX has no hook for this, so its function is wrapped, unless a later JAX has changed that.
    """
    compile = getattr(compiler, "compile_or_get_cached", None)
    expected = ["backend", "computation", "devices"]
    if compile is None or [*inspect.signature(compile).parameters][:3] != expected:
        return False

    @functools.wraps(compile)
    def edit_and_compile(
        backend: Any, computation: Any, devices: Any, *args: Any, **options: Any
    ) -> Any:
        return compile(backend, edit(computation, [*devices.flat]), devices, *args, **options)

    compiler.compile_or_get_cached = edit_and_compile
    return True


def lower_jits_named(name: str, lower: Callable[[Any, Sequence[Any], Any], Any]) -> None:
    """Lowers each inner `jit` called `name` with `lower(ctx, operands, jaxpr)`.

    If `lower` returns `None`, the `jit` is lowered as usual.

    JAX has no hook for this, so its rule is wrapped, unless a later JAX keeps it elsewhere.
    """
    entry = getattr(mlir, "_lowerings", {}).get(jit_p)
    if entry is None or not hasattr(entry, "rule"):
        return
    usual = entry.rule

    def rule(ctx: Any, *operands: Any, **params: Any) -> Any:
        results = lower(ctx, operands, params["jaxpr"]) if params.get("name") == name else None
        return usual(ctx, *operands, **params) if results is None else results

    mlir._lowerings[jit_p] = dataclasses.replace(entry, rule=rule)


def around_making_the_cpu_client(wrap: Callable[[Callable[[], Any], int, int | None], Any]) -> None:
    """Makes JAX call `wrap(make, processes, devices)` for its CPU client, if JAX allows."""
    module = getattr(lib, "xla_client", None)
    if (make := getattr(module, "make_cpu_client", None)) is None:
        return

    @functools.wraps(make)
    def make_wrapped(*args: Any, **options: Any) -> Any:
        counts = options.get("num_nodes", 1), options.get("num_devices")
        return wrap(lambda: make(*args, **options), *counts)

    module.make_cpu_client = make_wrapped  # type: ignore[union-attr]


def keep_in_loops(primitive: core.Primitive) -> None:
    """Keeps a primitive inside a `scan` that is differentiated.

    JAX moves an operation out of the loop if it depends on neither the carry nor the step, even if
    it has an effect. That pass uses partial evaluation, as linearisation does, so the rule below
    looks at the call stack to tell which of the two is running. If a later JAX renames the pass,
    the rule raises an error, since it could no longer tell.
    """

    def rule(trace: Any, *tracers: Any, **params: Any) -> Any:
        hoisting = getattr(getattr(control_flow, "loops", None), "_scan_known_hoisting", None)
        if hoisting is None:
            raise NotImplementedError(
                f"moeway cannot keep {primitive.name} inside a loop that JAX {jax.__version__} "
                "differentiates; upgrade moeway, or report it"
            )
        code = inspect.unwrap(hoisting).__code__
        if any(frame.f_code is code for frame, _ in traceback.walk_stack(None)):
            tracers = tuple(map(trace.instantiate_const, tracers))
        return trace.default_process_primitive(primitive, tracers, params)

    partial_eval.custom_partial_eval_rules[primitive] = rule


def take_effect_tokens() -> list[Any]:
    """Takes the tokens that `jax.effects_barrier` would wait for.

    Each stands for this thread's last launch with effects on one device. They are removed from
    JAX's list, or JAX would raise the error of a failed launch again and again.
    """
    tokens = dispatch.runtime_tokens.output_runtime_tokens
    return [tokens.pop(device) for device in list(tokens)]


def _client() -> Any:
    if distributed.global_state.client is None:
        raise RuntimeError("jax.distributed is not running; call jax.distributed.initialize first")
    return distributed.global_state.client
