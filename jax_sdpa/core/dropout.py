"""The dropout pattern: a hash of a head's two seeds and an element's position.

It needs no state, so any back end regenerates any part of it in any order. The kernels compute
the same function.
"""

import jax
import jax.numpy as jnp
import numpy as np


def make_seeds(key: jax.Array, batch: tuple[int, ...], heads: int) -> jax.Array:
    return jax.random.bits(key, (*batch, heads, 2), jnp.uint32)


def threshold(rate: float) -> int:
    """An element is kept when its hash is at least this."""
    return min(round(rate * 2**32), 2**32 - 1)


def keep(seeds: jax.Array, rows: jax.Array, columns: jax.Array, rate: float) -> jax.Array:
    """Which elements survive, as bool [..., rows, columns], for seeds [..., 2]."""
    row_hash = _mix(seeds[..., :1] + _along_last(rows, seeds) * np.uint32(0x9E3779B9))
    column_hash = _mix(seeds[..., 1:] + _along_last(columns, seeds) * np.uint32(0x85EBCA6B))
    return _mix(row_hash[..., None] + column_hash[..., None, :]) >= np.uint32(threshold(rate))


def _along_last(positions: jax.Array, seeds: jax.Array) -> jax.Array:
    return jax.lax.broadcast_to_rank(positions.astype(jnp.uint32), seeds.ndim)


def _mix(x: jax.Array) -> jax.Array:
    x = (x ^ (x >> 16)) * np.uint32(0x7FEB352D)
    x = (x ^ (x >> 15)) * np.uint32(0x846CA68B)
    return x ^ (x >> 16)
