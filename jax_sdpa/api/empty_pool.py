"""A pool of no pages, which back ends get as one page that no sequence has."""

import jax.numpy as jnp

from jax_sdpa.core.operands import Operands

_POOLS = ("key", "value", "key_scale", "value_scale")


def with_a_page(arrays: Operands) -> Operands:
    """Back ends may clamp a page number and load it, so there must be a page to load."""
    if arrays.page_table is None or arrays.key.shape[0] != 0:
        return arrays
    pools = {name: getattr(arrays, name) for name in _POOLS}
    padded = {
        name: jnp.pad(x, [(0, 1), (0, 0), (0, 0), (0, 0)])
        for name, x in pools.items()
        if x is not None and x.shape[:-3] == (0,)
    }
    return arrays._replace(**padded, page_table=jnp.full_like(arrays.page_table, -1, jnp.int32))
