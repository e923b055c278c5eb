"""How a capture travels: flat, as float32, int32 or bool, or whole if only JAX will read it."""

from typing import Any

import jax
import jax.numpy as jnp

from jax_sdpa.trace import rounding


def is_key(dtype: Any) -> bool:
    return jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


def stored(value: Any, keeps_64_bits: bool) -> jax.Array:
    """The value as it travels, differentiably. A random key or an int64 becomes its words."""
    value = jnp.asarray(value)
    if is_key(value.dtype):
        value = jax.random.key_data(value)
    if jnp.issubdtype(value.dtype, jnp.complexfloating):
        value = jnp.stack([value.real, value.imag], -1)
    is_float = jnp.issubdtype(value.dtype, jnp.floating)
    if keeps_64_bits and value.dtype.itemsize == 8:
        return value if is_float else jax.lax.bitcast_convert_type(value, jnp.int32)
    if value.dtype in (jnp.bfloat16, jnp.float16):
        # If the caller has just rounded it, XLA would drop both conversions.
        return rounding.narrowed(value.astype(jnp.float32), value.dtype)
    if is_float:
        return value.astype(jnp.float32)
    return value.astype(jnp.int32 if jnp.issubdtype(value.dtype, jnp.integer) else bool)


def restored(flat: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    """The inverse of keeping 64 bits in `stored`, and of flattening."""
    if is_key(dtype):
        return jax.random.wrap_key_data(flat.astype(jnp.uint32).reshape(*shape, -1), dtype=dtype)
    if jnp.issubdtype(dtype, jnp.complexfloating):
        flat = jax.lax.complex(flat[::2], flat[1::2])
    elif jnp.issubdtype(dtype, jnp.integer) and dtype.itemsize == 8:
        flat = jax.lax.bitcast_convert_type(flat.reshape(-1, 2), dtype)
    return flat.reshape(shape).astype(dtype)
