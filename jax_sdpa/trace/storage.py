"""How a capture travels: flat, as float32, int32 or bool."""

from typing import Any

import jax
import jax.numpy as jnp


def is_key(dtype: Any) -> bool:
    return jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


def widened(value: Any) -> jax.Array:
    """The value in one of the three types, differentiably. A random key becomes its words."""
    value = jnp.asarray(value)
    if is_key(value.dtype):
        value = jax.random.key_data(value)
    if jnp.issubdtype(value.dtype, jnp.complexfloating):
        value = jnp.stack([value.real, value.imag], -1)
    if jnp.issubdtype(value.dtype, jnp.floating):
        return value.astype(jnp.float32)
    return value.astype(jnp.int32 if jnp.issubdtype(value.dtype, jnp.integer) else bool)


def restored(flat: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    """The inverse of `widened` and of flattening."""
    if is_key(dtype):
        return jax.random.wrap_key_data(flat.astype(jnp.uint32).reshape(*shape, -1), dtype=dtype)
    if jnp.issubdtype(dtype, jnp.complexfloating):
        flat = jax.lax.complex(flat[::2], flat[1::2])
    return flat.reshape(shape).astype(dtype)
