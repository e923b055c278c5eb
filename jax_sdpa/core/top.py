"""Choosing keys: the order of scores, and the best of them, in plain JAX.

A key's score is the sum, over the heads of its list, of `head_weight * activation(q . key)`. The
caller has put the scale into the weights. Scores are compared as ranks, which are unsigned integers
in the same order. NaN is the highest, and 0 stands for a key that is hidden.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jax_sdpa.core.operands import Results


def ranks_of(scores: jax.Array, is_visible: jax.Array) -> jax.Array:
    """top/ranks.h makes the same."""
    bits = lax.bitcast_convert_type(scores, f"uint{8 * scores.dtype.itemsize}")
    sign = _sign_bit(bits)
    ranks = jnp.where(bits > sign, ~bits, bits | sign)  # which makes the two zeros equal
    return jnp.where(is_visible, jnp.where(jnp.isnan(scores), sign | ~sign, ranks), 0)


def best(ranks: jax.Array, keys: jax.Array, k: int) -> Results:
    """The k best along the last axis, in their order there. A tie goes to the earlier one."""
    sign = _sign_bit(ranks)

    # Counting finds the kth rank a bit at a time, in far less time than a sort.
    def refine(bit: jax.Array, least: jax.Array) -> jax.Array:
        tried = least | sign >> bit.astype(ranks.dtype)
        return jnp.where((ranks >= tried).sum(-1, jnp.int32, keepdims=True) >= k, tried, least)

    least = lax.fori_loop(0, 8 * ranks.dtype.itemsize, refine, jnp.zeros_like(ranks[..., :1]))
    is_above, is_tied = ranks > least, (ranks == least) & (least > 0)
    room = k - is_above.sum(-1, jnp.int32, keepdims=True)
    taken = (is_above | (is_tied & (is_tied.cumsum(-1, jnp.int32) <= room))).cumsum(-1, jnp.int32)
    counts = jnp.arange(1, k + 1, dtype=jnp.int32)
    places = jnp.vectorize(lambda x: jnp.searchsorted(x, counts), signature="(s)->(k)")(taken)
    ranks, keys = (jnp.take_along_axis(x, places, -1, "clip") for x in (ranks, keys))
    bits = jnp.where(ranks >= sign, ranks ^ sign, ~ranks)
    scores = lax.bitcast_convert_type(bits, f"float{8 * bits.dtype.itemsize}")
    exists = places < taken.shape[-1]
    return Results(
        top_scores=jnp.where(exists, scores, -jnp.inf), top_keys=jnp.where(exists, keys, -1)
    )


def merged(parts: Results, block: int) -> Results:
    """Joins the results for parts of the keys, on the first axis. Parts may share a block."""
    scores, keys = (
        lax.collapse(jnp.moveaxis(x, 0, -2), -2) for x in (parts.top_scores, parts.top_keys)
    )
    falling = ~ranks_of(scores, keys >= 0)
    blocks, falling, keys = lax.sort((keys // block, falling, keys), num_keys=3)
    before = jnp.concatenate([jnp.full_like(blocks[..., :1], -1), blocks[..., :-1]], -1)
    return best(jnp.where(blocks == before, 0, ~falling), keys, parts.top_keys.shape[-1])


def _sign_bit(bits: jax.Array) -> jax.Array:
    return jnp.asarray(1 << (8 * bits.dtype.itemsize - 1), bits.dtype)
