"""Custom calls that touch the memory of other ranks.

They have an effect, so JAX never drops or repeats them, under any transformation. `order` keeps
them in the order written.
"""

import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import ad, mlir
from jax.sharding import PartitionSpec as P

from moeway._jax import compat, order, private


class PeerMemory(private.Effect):
    """The effect of `moeway.shmem` and `moeway.mori`."""

    # Exported programs store the full name of the class.
    __module__ = "moeway._effects"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PeerMemory)

    def __hash__(self) -> int:
        return 0


PEER_MEMORY = PeerMemory()
private.allow_effect_everywhere(PeerMemory)
_ask_for_chain = private.after_lowering(PEER_MEMORY, order.chain)


def finish() -> None:
    """Waits for the programs with effects that this thread has launched.

    An error belongs to its program's results, and is raised there. It is logged too, since a
    program that only writes to other ranks may have no result that anybody reads.
    """
    for token in private.take_effect_tokens():
        try:
            token.block_until_ready()
        except jax.errors.JaxRuntimeError as error:
            if "the exit of the process ended the wait" not in str(error):
                logging.getLogger("moeway").warning("An earlier program failed: %s", error)


class Call:
    """A primitive with the `PeerMemory` effect, which lowers to one custom call.

    The custom call's first operand and last result are tokens, which order it.
    """

    def __init__(self, name: str, target: Callable[[str | None], str], no_derivative: str) -> None:
        """`target(platform)` names the custom call. Differentiating raises `no_derivative`."""
        self._target, self._no_derivative = target, no_derivative
        self._primitive = primitive = Primitive(name)
        primitive.multiple_results = True
        primitive.def_impl(self._run_eagerly)
        primitive.def_effectful_abstract_eval(_abstract_eval)
        ad.primitive_jvps[primitive] = self._jvp
        private.keep_in_loops(primitive)
        for platform in ("cpu", "rocm", None):
            rule = functools.partial(self._lower, platform)
            mlir.register_lowering(primitive, rule, platform=platform)

    def __call__(
        self,
        operands: Sequence[Any],
        results: Sequence[jax.ShapeDtypeStruct],
        **attributes: Sequence[int],
    ) -> list[jax.Array]:
        """Makes the call. Each attribute is an array of int32."""
        if manual_axes := jax.sharding.get_abstract_mesh().manual_axes:
            operands = compat.unify(operands, manual_axes)
        return self._primitive.bind(
            *operands,
            results=tuple((result.shape, result.dtype) for result in results),
            attributes=tuple((key, tuple(values)) for key, values in attributes.items()),
        )

    def _run_eagerly(self, *operands: Any, **params: Any) -> Any:
        with jax.disable_jit(False):
            return _program(self._primitive, **params)(*operands)

    def _jvp(self, primals: Any, tangents: Any, **params: Any) -> Any:
        for primal, tangent in zip(primals, tangents, strict=True):
            if not isinstance(tangent, ad.Zero) and jnp.issubdtype(primal.dtype, jnp.inexact):
                raise TypeError(self._no_derivative)
        results = self._primitive.bind(*primals, **params)
        return results, [ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results]

    def _lower(self, platform: str | None, ctx: Any, *operands: Any, **params: Any) -> Any:
        _ask_for_chain()
        if getattr(ctx.module_context.axis_context, "num_devices", 1) > 1:
            return self._lower_for_each_process(ctx, *operands, **params)
        lower = jax.ffi.ffi_lowering(self._target(platform), has_side_effect=True)
        arrays = {key: np.array(values, np.int32) for key, values in params["attributes"]}
        with_tokens = ctx.replace(
            avals_in=[private.TOKEN, *ctx.avals_in], avals_out=[*ctx.avals_out, private.TOKEN]
        )
        return list(lower(with_tokens, stablehlo.create_token(), *operands, **arrays))[:-1]

    def _lower_for_each_process(self, ctx: Any, *operands: Any, **params: Any) -> Any:
        """Lowers the call in a program of global arrays, where each process acts on its own copy.

        The call goes in a `shard_map` over all axes. There XLA leaves each process's copy of a
        replicated operand alone, even if the copies differ.
        """
        program = ctx.module_context.axis_context
        if jax.local_device_count(ctx.module_context.backend) > 1:
            raise ValueError(
                f"{self._primitive.name} acts for one rank, but its program spans several devices; "
                "give it arrays of one device, or give each process only one device"
            )
        meshes = [jax.sharding.get_abstract_mesh(), *(x.sharding.mesh for x in ctx.avals_in)]
        mesh = next((mesh for mesh in meshes if mesh.size == program.num_devices), None)
        mesh = mesh or jax.sharding.AbstractMesh((program.num_devices,), ("rank",))

        def on_own_copy(*arrays: jax.Array) -> list[jax.Array]:
            call = functools.partial(self._primitive.bind, **params)
            with jax.sharding.use_abstract_mesh(mesh):
                mapped = jax.shard_map(call, in_specs=P(), out_specs=P(), check_vma=False)
                return mapped(*compat.unify(arrays, ()))

        return mlir.lower_fun(on_own_copy, multiple_results=True)(ctx, *operands)


@functools.lru_cache(256)
def _program(primitive: Primitive, **params: Any) -> Any:
    return jax.jit(functools.partial(primitive.bind, **params))


def _abstract_eval(*operands: Any, results: Any, **_: Any) -> Any:
    return [compat.like(operands[-1], *result) for result in results], {PEER_MEMORY}
