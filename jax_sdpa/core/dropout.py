"""The dropout pattern: a hash of a head's two seeds and an element's position.

It needs no state, so any back end regenerates any part of it in any order. The kernels compute
the same function.
"""

from collections.abc import Collection, Sequence

import jax
import jax.numpy as jnp
import numpy as np

_ROW_STEP, _COLUMN_STEP = np.uint32(0x9E3779B9), np.uint32(0x85EBCA6B)


def for_this_device(
    key: jax.Array, operands: Sequence[jax.Array], along_sequence: Collection[object]
) -> jax.Array:
    """Inside a shard_map or pmap, a key that differs wherever the operands do and `key` does not.

    Positions there are each device's own, so one key would drop the same elements on all. Along the
    axes that split a sequence they are global.
    """
    mesh = jax.sharding.get_abstract_mesh()
    names = [x for x in mesh.manual_axes if mesh.shape[x] > 1 and x not in along_sequence]
    indices = {x: jax.lax.axis_index(x) for x in names}
    axes = _varying(*operands) - _varying(key)
    # pmap and check_vma=False record nothing of what varies, not even of an axis's index. A lone
    # axis is there to split the work. Of several, any may hold replicas, which must agree.
    if len(indices) == 1 and not _varying(*indices.values()):
        axes = frozenset(indices)
    for name, index in indices.items():
        if name in axes:
            key = jax.random.fold_in(key, index)
    return key


def _varying(*arrays: jax.Array) -> frozenset[object]:
    return frozenset().union(*(jax.typeof(x).mat.varying for x in arrays))


def make_seeds(key: jax.Array, batch: tuple[int, ...], heads: int) -> jax.Array:
    return jax.random.bits(key, (*batch, heads, 2), jnp.uint32)


def moved(seeds: jax.Array, first_row: jax.Array, first_key: jax.Array) -> jax.Array:
    """The seeds whose pattern is that of `seeds` from this corner on. It has the batch's axes."""
    steps = first_row.astype(jnp.uint32) * _ROW_STEP, first_key.astype(jnp.uint32) * _COLUMN_STEP
    return seeds + jnp.stack(jnp.broadcast_arrays(*steps), -1)[..., None, :]


def threshold(rate: float) -> int:
    """An element is kept when its hash is at least this."""
    return min(round(rate * 2**32), 2**32 - 1)


def keep(seeds: jax.Array, rows: jax.Array, columns: jax.Array, rate: float) -> jax.Array:
    """Which elements survive, as bool [..., rows, columns], for seeds [..., 2]."""
    row_hash = _mix(seeds[..., :1] + _along_last(rows, seeds) * _ROW_STEP)
    column_hash = _mix(seeds[..., 1:] + _along_last(columns, seeds) * _COLUMN_STEP)
    return _mix(row_hash[..., None] + column_hash[..., None, :]) >= np.uint32(threshold(rate))


def _along_last(positions: jax.Array, seeds: jax.Array) -> jax.Array:
    return jax.lax.broadcast_to_rank(positions.astype(jnp.uint32), seeds.ndim)


def _mix(x: jax.Array) -> jax.Array:
    x = (x ^ (x >> 16)) * np.uint32(0x7FEB352D)
    x = (x ^ (x >> 15)) * np.uint32(0x846CA68B)
    return x ^ (x >> 16)
