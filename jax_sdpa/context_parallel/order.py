"""The zigzag token order, which gives every shard the same share of causal work."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def chunks_of_shards(num_shards: int) -> np.ndarray:
    """[W, 2]: the chunks that each shard holds."""
    first = np.arange(num_shards, dtype=np.int32)
    return np.stack([first, 2 * num_shards - 1 - first], axis=1)


def reorder(x: Any, num_shards: int, axis: int, *, inverse: bool) -> Any:
    """Puts an axis of a JAX or NumPy array in zigzag order, or with `inverse` takes it out."""
    axis %= x.ndim
    count, length = 2 * num_shards, x.shape[axis]

    def permute(x: Any) -> Any:
        # With no indexing by array, whose gradient would be a scatter.
        xp: Any = np if isinstance(x, np.ndarray) else jnp
        grid = (num_shards, 2) if inverse else (2, num_shards)
        chunks = x.reshape(*x.shape[:axis], *grid, length // count, *x.shape[axis + 1 :])
        first, second = xp.moveaxis(chunks, axis + inverse, 0)
        return xp.stack([first, xp.flip(second, axis)], axis + (not inverse)).reshape(x.shape)

    if isinstance(x, jax.Array) and (sharding := jax.typeof(x).sharding).spec[axis] is not None:
        return jax.jit(jax.sharding.auto_axes(permute, out_sharding=sharding))(x)
    return permute(x)
