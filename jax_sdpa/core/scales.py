"""The scales of eight-bit vectors. Along their last axis, each belongs to a block of columns."""

from typing import Any

import jax
import jax.numpy as jnp

from jax_sdpa.core.operands import Shaped

EXPONENT = "float8_e8m0fnu"  # back ends read scales of this dtype as they are


def is_by_block(scale: Shaped) -> bool:
    """Whether there is a scale, and it is more than one float32 for a vector."""
    return scale is not None and (scale.shape[-1] != 1 or scale.dtype.name == EXPONENT)


def apply(x: jax.Array, scale: Any) -> jax.Array:
    """The widened vectors `x`, times their scale if they have one."""
    if scale is None:
        return x
    scale, blocks = scale.astype(x.dtype), scale.shape[-1]
    if blocks == 1:
        return x * scale
    scaled = x.reshape(*x.shape[:-1], blocks, x.shape[-1] // blocks) * scale[..., None]
    return jnp.reshape(scaled, (*scaled.shape[:-2], x.shape[-1]))
