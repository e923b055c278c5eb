"""Gathers and scatters on the axes that follow an array's batch axes."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax


def take(x: jax.Array, batch_rank: int, *indices: Any) -> jax.Array:
    """`x[*b, *indices]`, clipped. The indices have the batch's axes and the same further ones."""
    # XLA:CPU converts float8 and bfloat16 arrays before it gathers from them. It would move that
    # out of a loop, and so convert all of `x`, if `x` did not seem to change with the indices.
    x, indices = lax.optimization_barrier((x, indices))
    is_narrow = x.dtype.itemsize == 1 and x.dtype != bool
    words = lax.bitcast_convert_type(x, jnp.uint8) if is_narrow else x
    found = words.at[_full(x, batch_rank, indices)].get(mode="clip", wrap_negative_indices=False)
    return lax.bitcast_convert_type(found, x.dtype) if is_narrow else found


def add(
    x: jax.Array, batch_rank: int, indices: Sequence[Any], terms: jax.Array, in_order: bool
) -> jax.Array:
    """Adds `terms` where `take` would read them. A GPU adds in any order, unless `in_order`."""
    shape = terms.shape[: indices[0].ndim]
    places = [jnp.broadcast_to(i, shape).ravel() for i in _full(x, batch_rank, indices)]
    terms = terms.reshape(-1, *terms.shape[len(shape) :])
    if in_order:
        places, terms = _summed_runs(places, terms)
    return x.at[tuple(places)].add(terms, mode="drop", wrap_negative_indices=False)


def _full(x: jax.Array, batch_rank: int, indices: Sequence[Any]) -> tuple[jax.Array, ...]:
    """An index for each axis. That of an axis which broadcasts is 0."""
    rank = indices[0].ndim
    batch = (
        jnp.arange(size, dtype=jnp.int32).reshape(-1, *[1] * (rank - 1 - axis))
        for axis, size in enumerate(x.shape[:batch_rank])
    )
    pairs = zip((*batch, *indices), x.shape, strict=False)
    return tuple(lax.broadcast_to_rank(i * (size != 1), rank) for i, size in pairs)


def _summed_runs(places: list[jax.Array], terms: jax.Array) -> tuple[list[jax.Array], jax.Array]:
    """The same additions, with one for each place. The others go nowhere."""
    order = jnp.lexsort(places)
    places = [i[order] for i in places]
    starts = jnp.stack([i != jnp.roll(i, 1) for i in places]).any(0).at[0].set(True)

    def join(earlier: Any, later: Any) -> Any:
        return earlier[0] | later[0], jnp.where(later[0], later[1], earlier[1] + later[1])

    flags = starts.reshape(-1, *[1] * (terms.ndim - 1))
    _, sums = lax.associative_scan(join, (flags, terms[order]))
    return [jnp.where(jnp.roll(starts, -1), i, -1) for i in places], sums
