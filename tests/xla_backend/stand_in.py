"""Runs the ragged path on the CPU, whose compiler lacks `ragged_all_to_all`.

As a pytest plugin (`-p xla_backend.stand_in`) it gives that one primitive a CPU lowering, and
makes the XLA back end use it. Everything around the primitive is what a GPU or TPU is given.
"""

import functools

import jax
import jax.numpy as jnp
from jax._src.lax.parallel import ragged_all_to_all_p
from jax.interpreters import mlir

from moeway._backends import xla
from moeway._backends.xla import slices
from moeway._jax.compat import usual_promotion

#: What fills the result of a call that XLA leaves undefined.
GARBAGE = 91


@usual_promotion()
def _ragged_all_to_all(
    operand, output, input_offsets, send_sizes, output_offsets, recv_sizes, *, axis_name, **options
):
    """Slice `i` goes to rank `i // slices_per_rank`, and lands where its sender says."""
    assert options == {"axis_index_groups": None}
    assert (operand.dtype, operand.shape[1:]) == (output.dtype, output.shape[1:])
    tables = jnp.stack([input_offsets, send_sizes, output_offsets], axis=1)
    begin, size, landing = jax.lax.all_to_all(tables, axis_name, 0, 0, tiled=True).T
    slices_per_rank = len(size) // jax.lax.axis_size(axis_name)

    rows = jnp.arange(len(output))
    covers = (landing[:, None] <= rows) & (rows < (landing + size)[:, None])
    nth = covers.argmax(0)
    received = jax.lax.all_gather(operand, axis_name)[
        nth // slices_per_rank, begin[nth] + rows - landing[nth]
    ]
    result = jnp.where(covers.any(0).reshape(-1, *[1] * (output.ndim - 1)), received, output)

    in_bounds = (begin + size <= len(operand)) & (landing + size <= len(output))
    defined = (size == recv_sizes) & (begin >= 0) & (size >= 0) & (landing >= 0) & in_bounds
    defined = defined.all() & (covers.sum(0) <= 1).all()
    return jnp.where(defined, result, jnp.asarray(GARBAGE).astype(result.dtype))


def install_primitive():
    rule = mlir.lower_fun(_ragged_all_to_all, multiple_results=False)
    mlir.register_lowering(ragged_all_to_all_p, rule, platform="cpu")


def pytest_configure():
    install_primitive()
    real = xla.for_platform
    xla.for_platform = lambda *args: functools.partial(real(*args), ragged=True, on_gpus=True)
    # The rows of tests are too short to be cut otherwise.
    slices.WITHIN_A_PROCESS = slices.Slicing(min_bytes=1, max_per_peer=3)
