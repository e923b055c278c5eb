"""Float operations in JAX that round as they are written, which is how the kernels round them.

Left alone, XLA multiplies by a reciprocal, regroups constants, fuses a product into a sum, drops a
rounding to 16 bits and, on a GPU, approximates quotients and roots. Each changes the last bit, and
a comparison turns that into another set of keys.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_sdpa.trace.slopes import replaced

_FRACTION_BITS = 23
_LEADING_BIT = 1 << _FRACTION_BITS
_BIAS, _TOP_EXPONENT = 127, 255


def pinned(x: Any) -> jax.Array:
    """`x`, behind integer operations that neither XLA nor LLVM can see through, but both fuse.

    An optimization barrier would not do: it is gone by the time that LLVM contracts a * b + c.
    These only change one NaN of each sign into another.
    """
    bits = lax.stop_gradient(x)
    for kind in "iu":
        word = np.dtype(f"{kind}{x.dtype.itemsize}")
        bits = lax.min(lax.bitcast_convert_type(bits, word), word.type(np.iinfo(word).max - 1))
    return replaced(x, lax.bitcast_convert_type(bits, x.dtype))


def narrowed(x: Any, dtype: Any) -> jax.Array:
    """The nearest number that a narrower float holds, in the dtype of `x`."""
    info, value = jnp.finfo(dtype), lax.stop_gradient(x)
    rounded = lax.reduce_precision(value, info.nexp, info.nmant)
    if dtype != jnp.bfloat16:
        # reduce_precision has no subnormal numbers.
        step = float(info.smallest_subnormal)
        rounded = jnp.where(abs(value) < float(info.tiny), jnp.round(value / step) * step, rounded)
    return replaced(x, rounded)


def divide(x: Any, y: Any) -> jax.Array:
    x, y = jnp.broadcast_arrays(x, y)
    # A divisor that depends on x is neither a constant nor a broadcast.
    quotient = lax.div(x, jnp.where(jnp.isnan(x), x, y))
    return _corrected(quotient, _long_division, x, y)


def sqrt(x: Any) -> jax.Array:
    return _corrected(lax.sqrt(x), _integer_root, x)


def _corrected(near: jax.Array, exactly: Callable[..., Any], *operands: Any) -> jax.Array:
    """`exactly` takes each float32 as exponent and mantissa, and gives the result in that form."""
    if near.dtype != jnp.float32:
        return near
    words = [lax.bitcast_convert_type(lax.stop_gradient(x), jnp.int32) for x in operands]
    exponents = [(x >> _FRACTION_BITS) & _TOP_EXPONENT for x in words]
    mantissas = [(x & (_LEADING_BIT - 1)) | _LEADING_BIT for x in words]
    exponent, mantissa = exactly(*exponents, *mantissas)
    size = lax.bitcast_convert_type(((exponent - 1) << _FRACTION_BITS) + mantissa, jnp.float32)
    is_normal = ~jnp.isnan(near)
    for x in (exponent, *exponents):
        is_normal &= (x > 0) & (x < _TOP_EXPONENT)
    return replaced(near, jnp.where(is_normal, jnp.copysign(size, near), near))


def _long_division(x_exponent: Any, y_exponent: Any, x: Any, y: Any) -> tuple[Any, Any]:
    is_less = (x < y).astype(jnp.int32)
    rest, divisor = ((x << is_less) - y).astype(jnp.uint32), y.astype(jnp.uint32)
    quotient = jnp.ones_like(rest)
    for _ in range(3):
        quotient = (quotient << 8) + lax.div(rest << 8, divisor)
        rest = lax.rem(rest << 8, divisor)
    # It has one bit more than a mantissa, and no quotient lies halfway between two floats.
    return x_exponent - y_exponent + _BIAS - is_less, ((quotient + 1) >> 1).astype(jnp.int32)


def _integer_root(exponent: Any, x: Any) -> tuple[Any, Any]:
    x <<= ~exponent & 1
    root = lax.sqrt(x.astype(jnp.float32) * _LEADING_BIT).astype(jnp.int32)
    for _ in range(3):  # a GPU's root may be off by a few in the last place
        excess = (x << _FRACTION_BITS) - root * root  # both wrap round, but this is small
        root += (excess > root).astype(jnp.int32) - (excess <= -root).astype(jnp.int32)
    return (exponent + _BIAS) >> 1, root
