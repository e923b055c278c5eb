"""The zigzag token order, which gives every shard the same share of causal work."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_sdpa import checks


def zigzag(x: ArrayLike, num_shards: int, axis: int = 1) -> Any:
    """Reorders a sequence so that shard r of W holds its chunks r and 2W - 1 - r.

    Args:
      x: Any array with a sequence axis: tokens, positions, segment ids, activations. A NumPy array
        stays one.
      num_shards: W. Twice this must divide the sequence's length.
      axis: The sequence axis.
    """
    return _reorder(x, _check_count(num_shards), axis, inverse=False)


def unzigzag(x: ArrayLike, num_shards: int, axis: int = 1) -> Any:
    """The inverse of `zigzag`, with the same arguments."""
    return _reorder(x, _check_count(num_shards), axis, inverse=True)


def chunks_of_shards(num_shards: int) -> np.ndarray:
    """[W, 2]: the chunks that each shard holds."""
    first = np.arange(num_shards, dtype=np.int32)
    return np.stack([first, 2 * num_shards - 1 - first], axis=1)


def _check_count(num_shards: Any) -> int:
    if isinstance(num_shards, bool) or not isinstance(num_shards, numbers.Integral):
        raise TypeError(f"num_shards must be a static int, got {checks.describe(num_shards)}")
    if num_shards < 1:
        raise ValueError(f"num_shards must be at least 1, got {num_shards}")
    return int(num_shards)


def _reorder(x: Any, num_shards: int, axis: Any, inverse: bool) -> Any:
    x = checks.array("x", x)
    if not isinstance(axis, numbers.Integral):
        raise TypeError(f"axis must be a static int, got {checks.describe(axis)}")
    if not -x.ndim <= int(axis) < x.ndim:
        raise ValueError(f"axis={axis} is not an axis of x, which is {checks.describe(x)}")
    axis = int(axis) % x.ndim
    count, length = 2 * num_shards, x.shape[axis]
    if length % count:
        raise ValueError(
            f"zigzag order cuts a sequence into 2 * num_shards = {count} chunks, but axis {axis} "
            f"of x has length {length}: pad it to {-(-length // count) * count}"
        )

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
