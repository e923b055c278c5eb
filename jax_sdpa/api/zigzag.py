"""`zigzag` and `unzigzag`, which put a sequence in the order that balances causal work."""

import numbers
from typing import Any

from jax.typing import ArrayLike

from jax_sdpa.api import checks
from jax_sdpa.context_parallel import order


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
    return order.reorder(x, num_shards, axis, inverse=inverse)
