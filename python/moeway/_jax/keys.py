"""PRNG keys as the integers that they hold, for operations that take no keys."""

import jax
import jax.numpy as jnp


def unwrap(x: jax.Array) -> jax.Array:
    """The integers of an array of keys, on further last axes. Any other array stays as it is."""
    return jax.random.key_data(x) if _is_key(x) else x


def wrap_like(original: jax.Array, data: jax.Array) -> jax.Array:
    """Undoes `unwrap(original)` on `data`, whose first axes may have changed since."""
    if not _is_key(original):
        return data
    return jax.random.wrap_key_data(data, impl=jax.random.key_impl(original))


def _is_key(x: jax.Array) -> bool:
    return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
