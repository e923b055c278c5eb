"""A traced window as a band: the least and the greatest `key - row` that a row sees.

A bound plus an offset overflows int32, and JAX has no wider type by default. So terms are split in
two digits, which are added apart.
"""

import jax
import jax.numpy as jnp

from jax_sdpa.core.operands import Shaped
from jax_sdpa.core.problem import FAR

_BASE = 1 << 16
_LARGEST_DIGIT = 1 << 28  # four of them fit an int32

Digits = tuple[Shaped, Shaped]


def of_window(left: Shaped, right: Shaped, static_offset: int, offset: Shaped) -> jax.Array:
    """Int32 [..., 2], with the axes of `offset`. A bound that is None hides nothing."""
    # An infinite bound must outweigh any offset.
    reach = _LARGEST_DIGIT * _BASE // 2
    static = divmod(max(-reach, min(static_offset, reach)), _BASE)
    terms = [static, _digits(offset)]

    def bound(reach: Shaped, sign: int) -> jax.Array:
        if reach is None:
            return jnp.full_like(offset, sign * FAR)
        signed = tuple(sign * x for x in _digits(reach))
        high, low = map(sum, zip(*terms, signed, strict=True))
        limit = FAR // _BASE + 4
        return jnp.clip(jnp.clip(high, -limit, limit) * _BASE + low, -FAR, FAR)

    return jnp.stack([bound(left, -1), bound(right, 1)], -1)


def _digits(x: Shaped) -> Digits:
    """The high and low digit of `floor(x)`, saturated. NaN is the lowest number."""
    if jnp.issubdtype(x.dtype, jnp.floating):
        limit = float(_LARGEST_DIGIT * _BASE)
        x = x.astype(jnp.promote_types(x.dtype, jnp.float32))
        x = jnp.floor(jnp.clip(jnp.nan_to_num(x, nan=-limit), -limit, limit))
        high = jnp.floor(x / _BASE)
        return high.astype(jnp.int32), (x - high * _BASE).astype(jnp.int32)
    if x.dtype.itemsize < 4:
        x = x.astype(jnp.int32)
    least = max(jnp.iinfo(x.dtype).min, -_LARGEST_DIGIT)
    high = jnp.clip(x // _BASE, least, _LARGEST_DIGIT)
    return high.astype(jnp.int32), (x % _BASE).astype(jnp.int32)
