"""Ready-made functions for `score_mod` and `mask_mod`.

Each factory is a few lines of plain JAX, to use as it is or to copy and change. Its arrays may be
traced. `b` counts batch rows, so an array with a batch axis has a row for each.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

ScoreMod = Callable[[Array, Array, Array, Array, Array], Array]
MaskMod = Callable[[Array, Array, Array, Array], Array]


def alibi_slopes(heads: int) -> np.ndarray:
    """ALiBi's standard slopes: `2 ** (-8 * (h + 1) / heads)` where `heads` is a power of two.

    Other counts take the slopes of the power of two below, then every other slope of the one above.
    """
    power = 2 ** (heads.bit_length() - 1)
    steps = np.concatenate([np.arange(power) + 1, np.arange(heads - power) + 0.5])
    return np.exp2(-8 * steps / power).astype(np.float32)


def alibi(slopes: ArrayLike) -> ScoreMod:
    """Lowers a score by `slopes[h]` for each position between the query and the key."""
    slope = jnp.asarray(slopes, jnp.float32)

    def score_mod(score: Array, b: Array, h: Array, q_idx: Array, kv_idx: Array) -> Array:
        return score - slope[h] * jnp.abs((kv_idx - q_idx).astype(jnp.float32))

    return score_mod


def relative_bias(table: ArrayLike) -> ScoreMod:
    """Adds `table[h, reach + kv_idx - q_idx]`, from a table of shape `[N, 2 * reach + 1]`.

    Keys further away than `reach` share the entries at the ends.
    """
    bias = jnp.asarray(table, jnp.float32)
    if bias.ndim != 2 or bias.shape[1] % 2 == 0:
        raise ValueError(f"table must have the shape [N, 2 * reach + 1], but has {bias.shape}")
    reach = bias.shape[1] // 2

    def score_mod(score: Array, b: Array, h: Array, q_idx: Array, kv_idx: Array) -> Array:
        return score + bias[h, jnp.clip(kv_idx - q_idx, -reach, reach) + reach]

    return score_mod


def t5_bias(table: ArrayLike, *, max_distance: int = 128, bidirectional: bool = True) -> ScoreMod:
    """Adds T5's bias, from a table of shape `[N, buckets]`.

    Near keys have a bucket each, and far ones share buckets that widen up to `max_distance`. With
    `bidirectional`, the second half of the buckets is for later keys; without, those use bucket 0.
    """
    bias = jnp.asarray(table)
    buckets = bias.shape[-1] // 2 if bidirectional else bias.shape[-1]
    near = buckets // 2
    if bias.ndim != 2 or not 0 < near < max_distance:
        raise ValueError(
            "table must have the shape [N, buckets], with two or more buckets for each direction "
            f"and fewer than 2 * max_distance, but has {bias.shape} for {max_distance=}"
        )
    offset = np.arange(-max_distance, max_distance + 1)
    distance = np.abs(offset) if bidirectional else np.maximum(-offset, 0)
    growth = np.log(np.maximum(distance, near) / near) / math.log(max_distance / near)
    # The small term keeps rounding from moving a distance that starts a bucket.
    far = np.minimum(near + (growth * (buckets - near) + 1e-9).astype(int), buckets - 1)
    bucket = np.where(distance < near, distance, far) + buckets * (bidirectional & (offset > 0))
    # Looking up each distance once spares the kernel a logarithm for each score.
    return relative_bias(bias[:, bucket])


def causal() -> MaskMod:
    """A query sees the keys up to its own position. This is `is_causal`, to use in `any_of`."""
    return lambda b, h, q_idx, kv_idx: kv_idx <= q_idx


def sliding_window(left: int, right: int = 0) -> MaskMod:
    """A query sees `left` keys before its own and `right` after. This is `local_window_size`."""
    return lambda b, h, q_idx, kv_idx: (q_idx - left <= kv_idx) & (kv_idx - right <= q_idx)


def prefix_lm(prefix_lengths: ArrayLike) -> MaskMod:
    """Causal, but every query sees the whole prefix. Its length is one int, or one for each row."""
    lengths = jnp.asarray(prefix_lengths, jnp.int32)

    def mask_mod(b: Array, h: Array, q_idx: Array, kv_idx: Array) -> Array:
        return (kv_idx <= q_idx) | (kv_idx < (lengths[b] if lengths.ndim else lengths))

    return mask_mod


def bidirectional_spans(span_ids: ArrayLike) -> MaskMod:
    """Tokens with the same positive id in `span_ids`, `[B, S]`, see each other, as in an image.

    Other tokens see nothing, so join this to a rule for text: `any_of(causal(), ...)`.
    """
    ids = jnp.asarray(span_ids, jnp.int32)

    def mask_mod(b: Array, h: Array, q_idx: Array, kv_idx: Array) -> Array:
        return (ids[b, q_idx] > 0) & (ids[b, q_idx] == ids[b, kv_idx])

    return mask_mod


def chunks(size: int) -> MaskMod:
    """A query sees the keys in its own chunk of `size` positions."""
    return lambda b, h, q_idx, kv_idx: q_idx // size == kv_idx // size


def causal_by_position(
    key_positions: ArrayLike, query_positions: ArrayLike | None = None, *, window: int | None = None
) -> MaskMod:
    """Causal by the positions given for each token: `[B, S]` for keys, and `[B, T]` for queries.

    A key with a negative position is hidden, as an empty slot of a ring buffer. Tokens that share a
    position see each other, which makes a mask block-causal. `query_positions` is indexed by
    `q_idx`, and defaults to `q_idx` itself. With `window`, a query sees only that many positions,
    its own included.
    """
    keys = jnp.asarray(key_positions, jnp.int32)
    queries = None if query_positions is None else jnp.asarray(query_positions, jnp.int32)

    def mask_mod(b: Array, h: Array, q_idx: Array, kv_idx: Array) -> Array:
        query, key = q_idx if queries is None else queries[b, q_idx], keys[b, kv_idx]
        first = 0 if window is None else jnp.maximum(query - (window - 1), 0)
        return (first <= key) & (key <= query)

    return mask_mod


def neighborhood(
    shape: Sequence[int], radius: int | Sequence[int], *, shift_at_edges: bool = False
) -> MaskMod:
    """Tokens lie on a grid in row-major order, and see those within `radius` along every axis.

    A window is cut off at an edge. With `shift_at_edges` it moves inwards and keeps its size, as in
    neighborhood attention (NATTEN).
    """
    radii = [radius] * len(shape) if isinstance(radius, int | np.integer) else list(radius)
    if len(radii) != len(shape):
        raise ValueError(f"radius must be an int, or one for each axis of {shape}, but is {radius}")

    def mask_mod(b: Array, h: Array, q_idx: Array, kv_idx: Array) -> Array:
        is_near = jnp.bool_(True)
        for axis, (size, reach) in enumerate(zip(shape, radii, strict=True)):
            stride = math.prod(shape[axis + 1 :])
            query, key = q_idx // stride, kv_idx // stride
            if axis:
                query, key = query % size, key % size
            if shift_at_edges:
                query = jnp.clip(query, reach, max(size - 1 - reach, reach))
            is_near &= jnp.abs(query - key) <= reach
        return is_near

    return mask_mod


def block_sparse(table: ArrayLike, block_size: int | tuple[int, int]) -> MaskMod:
    """A query sees a key where the bool `table` is true for their blocks.

    `table` broadcasts to `[B, N, query blocks, key blocks]`. `block_size` is one int, or a pair for
    queries and keys.
    """
    blocks = jnp.array(table, bool, ndmin=4)
    rows, columns = block_size if isinstance(block_size, Sequence) else (block_size, block_size)

    def mask_mod(b: Array, h: Array, q_idx: Array, kv_idx: Array) -> Array:
        # JAX clamps an index, so an axis of size 1 serves every b or h.
        return blocks[b, h, q_idx // rows, kv_idx // columns]

    return mask_mod


def draft_tree(parents: ArrayLike, start: ArrayLike) -> MaskMod:
    """For speculative decoding: a draft token sees the context, its ancestors and itself.

    Draft token n lies at position `start + n`, and `parents[n]` is the number of its parent, or -1
    for a root. `parents` is `[D]` or `[B, D]`, and `start` is one int or `[B]`. Queries before
    `start` are causal.
    """
    parent = jnp.array(parents, jnp.int32, ndmin=2)
    first = jnp.array(start, jnp.int32, ndmin=1)
    size = parent.shape[1]
    sees = jax.nn.one_hot(parent, size, dtype=bool) | jnp.eye(size, dtype=bool)[None]
    for _ in range((size - 1).bit_length()):  # each pass doubles the generations covered
        sees = sees @ sees

    def mask_mod(b: Array, h: Array, q_idx: Array, kv_idx: Array) -> Array:
        query, key = q_idx - first[b], kv_idx - first[b]
        in_draft = (query >= 0) & (key < size) & sees[b, query, jnp.maximum(key, 0)]
        return jnp.where(key < 0, kv_idx <= q_idx, in_draft)

    return mask_mod


def all_of(*masks: MaskMod) -> MaskMod:
    """A query sees a key if every mask allows it."""
    return lambda *at: functools.reduce(operator.and_, (x(*at) for x in masks), jnp.bool_(True))


def any_of(*masks: MaskMod) -> MaskMod:
    """A query sees a key if any mask allows it."""
    return lambda *at: functools.reduce(operator.or_, (x(*at) for x in masks), jnp.bool_(False))
