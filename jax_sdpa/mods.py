"""Ready-made functions for `score_mod` and `mask_mod`.

Their arrays may be traced. `b` counts batch rows, so an array with a batch axis has a row for each,
or one for all. A call raises ValueError if a table does not fit its batch, heads or positions.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_sdpa.api import checks, mod_arguments, mod_calls
from jax_sdpa.core.problem import FAR

ScoreMod = Callable[[Array, Array, Array, Array, Array], Array]
MaskMod = Callable[[Array, Array, Array, Array], Array]
_Mod = TypeVar("_Mod", ScoreMod, MaskMod)


def alibi_slopes(heads: int) -> np.ndarray:
    """ALiBi's standard slopes: `2 ** (-8 * (h + 1) / heads)` where `heads` is a power of two.

    Other counts take the slopes of the power of two below, then every other slope of the one above.
    """
    heads = mod_arguments.static_int("heads", heads, 1)
    power = 2 ** (heads.bit_length() - 1)
    steps = np.concatenate([np.arange(power) + 1, np.arange(heads - power) + 0.5])
    return np.exp2(-8 * steps / power).astype(np.float32)


def alibi(slopes: ArrayLike) -> ScoreMod:
    """Lowers a score by `slopes[h]` for each position between the query and the key."""
    slope = jnp.asarray(mod_arguments.with_rank("slopes", slopes, (1,), "[N]"), jnp.float32)

    def score_mod(score: Array, b: Array, h: Array, q_idx: Array, kv_idx: Array) -> Array:
        mod_calls.current().check_heads("alibi's slopes", slope.shape[0], h)
        return score - slope[h] * jnp.abs(_distance("alibi", q_idx, kv_idx).astype(jnp.float32))

    return score_mod


def relative_bias(table: ArrayLike) -> ScoreMod:
    """Adds `table[h, reach + kv_idx - q_idx]`, from a table of shape `[N, 2 * reach + 1]`.

    Keys further away than `reach` share the entries at the ends.
    """
    return _relative_bias("relative_bias", "[N, 2 * reach + 1]", table)


def _relative_bias(name: str, axes: str, table: ArrayLike) -> ScoreMod:
    bias = jnp.asarray(table, jnp.float32)
    if bias.ndim != 2 or bias.shape[1] % 2 == 0:
        raise ValueError(f"table must have the shape [N, 2 * reach + 1], but has {bias.shape}")
    reach = bias.shape[1] // 2

    def score_mod(score: Array, b: Array, h: Array, q_idx: Array, kv_idx: Array) -> Array:
        mod_calls.current().check_heads(f"{name}'s table, {axes},", bias.shape[0], h)
        return score + bias[h, jnp.clip(_distance(name, q_idx, kv_idx), -reach, reach) + reach]

    return score_mod


def _distance(name: str, q_idx: Array, kv_idx: Array) -> Array:
    call = mod_calls.current()
    call.counts_distance(name, q_idx)
    if (span := call.query_span(q_idx)) and span[0].min() < -FAR:
        raise ValueError(f"{name} needs a query_offset of at least {-FAR}, got {span[0].min()}")
    return kv_idx - q_idx


def t5_bias(table: ArrayLike, *, max_distance: int = 128, bidirectional: bool = True) -> ScoreMod:
    """Adds T5's bias, from a table of shape `[N, buckets]`.

    Near keys have a bucket each, and far ones share buckets that widen up to `max_distance`. With
    `bidirectional`, the second half of the buckets is for later keys; without, those use bucket 0.
    """
    bias = jnp.asarray(mod_arguments.with_rank("table", table, (2,), "[N, buckets]"))
    max_distance = mod_arguments.static_int("max_distance", max_distance, 1)
    buckets = bias.shape[-1] // 2 if bidirectional else bias.shape[-1]
    near = buckets // 2
    if not 0 < near < max_distance:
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
    return _relative_bias("t5_bias", "[N, buckets]", bias[:, bucket])


def causal() -> MaskMod:
    """A query sees the keys up to its own position. This is `is_causal`, to use in `any_of`."""
    return lambda b, h, q_idx, kv_idx: _as_causal(kv_idx <= q_idx)


def _as_causal(result: Array) -> Array:
    mod_calls.current().causal_results.append(result)
    return result


def sliding_window(left: int, right: int = 0) -> MaskMod:
    """A query sees `left` keys before its own and `right` after. This is `local_window_size`."""
    before, after = mod_arguments.bound("left", left), mod_arguments.bound("right", right)

    def is_within(q_idx: Array, kv_idx: Array) -> Array:
        are_ints = isinstance(before, int) and isinstance(after, int)
        if are_ints and 0 <= before <= FAR and abs(after) <= FAR:
            return (q_idx - before <= kv_idx) & (kv_idx - after <= q_idx)
        # A position less any other bound could wrap round. This difference saturates.
        behind = jnp.maximum(q_idx, kv_idx + checks.INT32.min) - kv_idx
        return (behind <= _saturated(before)) & (-_saturated(after) <= behind)

    def mask_mod(b: Array, h: Array, q_idx: Array, kv_idx: Array) -> Array:
        call = mod_calls.current()
        call.counts_distance("sliding_window", q_idx)
        if checks.is_on_device(after) or after >= 1:
            call.look_aheads.append("sliding_window")
            return is_within(q_idx, kv_idx)
        return _as_causal(is_within(q_idx, kv_idx))

    return mask_mod


def _saturated(bound: Any) -> Any:
    most = checks.INT32.max
    if checks.is_on_device(bound):
        return jnp.maximum(bound, -most) if bound.dtype == jnp.int32 else bound
    return math.floor(max(-most, min(bound, most)))


def prefix_lm(prefix_lengths: ArrayLike) -> MaskMod:
    """Causal, but every query sees the whole prefix. Its length is one int, or one for each row."""
    lengths = jnp.asarray(
        mod_arguments.counts("prefix_lengths", prefix_lengths, (0, 1), "[] or [B]")
    )

    def mask_mod(b: Array, h: Array, q_idx: Array, kv_idx: Array) -> Array:
        call = mod_calls.current()
        call.check_batch("prefix_lm's prefix_lengths", lengths.size, b)
        call.look_aheads.append("prefix_lm")
        return (kv_idx <= q_idx) | (kv_idx < (lengths[b] if lengths.ndim else lengths))

    return mask_mod


def bidirectional_spans(span_ids: ArrayLike) -> MaskMod:
    """Tokens with the same positive id in `span_ids`, `[B, S]`, see each other, as in an image.

    Other tokens see nothing, so join this to a rule for text: `any_of(causal(), ...)`.
    """
    ids = mod_arguments.labels("span_ids", span_ids, (2,), "[B, S]")
    name = "bidirectional_spans' span_ids"

    def mask_mod(b: Array, h: Array, q_idx: Array, kv_idx: Array) -> Array:
        call = mod_calls.current()
        call.check_batch(name, ids.shape[0], b)
        call.check_keys(name, ids.shape[1], kv_idx)
        call.look_aheads.append("bidirectional_spans")
        shares_span = (ids[b, q_idx] > 0) & (ids[b, q_idx] == ids[b, kv_idx])
        return _only_if(call.covers_queries(name, ids.shape[1], q_idx), shares_span)

    return mask_mod


def _only_if(condition: Any, result: Array) -> Array:
    return result if condition is True else condition & result


def chunks(size: int) -> MaskMod:
    """A query sees the keys in its own chunk of `size` positions."""
    size = mod_arguments.size("size", size)

    def mask_mod(b: Array, h: Array, q_idx: Array, kv_idx: Array) -> Array:
        mod_calls.current().counts_distance("chunks", q_idx)
        return q_idx // size == kv_idx // size

    return mask_mod


def causal_by_position(
    key_positions: ArrayLike, query_positions: ArrayLike | None = None, *, window: int | None = None
) -> MaskMod:
    """Causal by the positions given for each token: `[B, S]` for keys, and `[B, T]` for queries.

    A key with a negative position is hidden, as an empty slot of a ring buffer. Tokens that share a
    position see each other, which makes a mask block-causal. `query_positions` has an entry for
    each row of the query, whatever its offset, and is `[total]` in a ragged step. It defaults to
    `q_idx`. With `window`, a query sees only that many positions, its own included.
    """
    keys = mod_arguments.labels("key_positions", key_positions, (2,), "[B, S]")
    queries = None
    if query_positions is not None:
        queries = mod_arguments.labels("query_positions", query_positions, (1, 2), "[B, T]")
        queries = jnp.atleast_2d(queries)
    window = None if window is None else mod_arguments.size("window", window)
    of_keys, of_queries = (f"causal_by_position's {x}_positions" for x in ("key", "query"))

    def mask_mod(b: Array, h: Array, q_idx: Array, kv_idx: Array) -> Array:
        call = mod_calls.current()
        call.check_batch(of_keys, keys.shape[0], b)
        call.check_keys(of_keys, keys.shape[1], kv_idx)
        call.look_aheads.append("causal_by_position")
        if queries is None:
            call.counts_distance("causal_by_position", q_idx)
            query = q_idx
        else:
            call.check_batch(of_queries, queries.shape[0], b)
            query = queries[b, call.row(of_queries, queries.shape, q_idx)]
        key = keys[b, kv_idx]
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
    shape = tuple(mod_arguments.static_int("each size in shape", x, 1) for x in shape)
    if math.prod(shape) > checks.INT32.max:
        raise ValueError(f"shape must hold at most 2**31 - 1 tokens, but is {shape}")
    radii: Any = radius if np.iterable(radius) else [radius] * len(shape)
    radii = [
        x if checks.is_on_device(x) else min(mod_arguments.static_int("radius", x, 0), FAR)
        for x in radii
    ]
    if len(radii) != len(shape):
        raise ValueError(f"radius must be an int, or one for each axis of {shape}, but is {radius}")

    def mask_mod(b: Array, h: Array, q_idx: Array, kv_idx: Array) -> Array:
        call = mod_calls.current()
        call.check_keys(f"neighborhood's shape {shape}", math.prod(shape), kv_idx, but_padding=True)
        call.counts_distance("neighborhood", q_idx)
        if any(checks.is_on_device(x) or x for x in radii):
            call.look_aheads.append("neighborhood")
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
    axes = "[B, N, query blocks, key blocks], or its last axes"
    blocks = jnp.array(
        mod_arguments.with_rank("table", table, (0, 1, 2, 3, 4), axes), bool, ndmin=4
    )
    pair: Any = block_size if np.iterable(block_size) else (block_size, block_size)
    if len(pair) != 2:
        raise ValueError(f"block_size must be an int or a pair, but is {block_size}")
    rows, columns = (mod_arguments.static_int("block_size", x, 1) for x in pair)
    name = f"block_sparse's table {list(blocks.shape)} of {rows} x {columns} blocks"

    def mask_mod(b: Array, h: Array, q_idx: Array, kv_idx: Array) -> Array:
        call, is_covered = mod_calls.current(), True
        call.check_batch(name, blocks.shape[0], b)
        call.check_heads(name, blocks.shape[1], h)
        if blocks.shape[3] != 1:
            call.check_keys(name, blocks.shape[3] * columns, kv_idx)
        if blocks.shape[2] != 1:
            is_covered = call.covers_queries(name, blocks.shape[2] * rows, q_idx)
        # JAX clamps an index, so an axis of size 1 serves them all.
        return _only_if(is_covered, blocks[b, h, q_idx // rows, kv_idx // columns])

    return mask_mod


class _Draft:
    """The checked arguments of a draft tree."""

    def __init__(self, parents: ArrayLike, start: ArrayLike) -> None:
        parent = mod_arguments.counts("parents", parents, (1, 2), "[D] or [B, D]")
        first = mod_arguments.counts("start", start, (0, 1), "[] or [B]")
        self.size = size = parent.shape[-1]
        if not size:
            raise ValueError(f"parents must hold at least one token, but has shape {parent.shape}")
        is_known = not checks.is_on_device(parent)
        if is_known and (parent >= size).any():
            raise ValueError(
                f"each of the {size} parents must be a token's number, or -1, but they "
                f"are {parent.tolist()}"
            )
        self.is_chain = is_known and (parent == np.arange(size) - 1).all()
        self.looks_ahead = is_known and (parent > np.arange(size)).any()
        self.end = None if checks.is_on_device(first) else np.ravel(first).astype(np.int64) + size
        self.first = jnp.array(first, ndmin=1)
        sees = jax.nn.one_hot(jnp.array(parent, ndmin=2), size, dtype=bool)
        sees |= jnp.eye(size, dtype=bool)[None]
        for _ in range((size - 1).bit_length()):  # each pass doubles the generations covered
            sees = sees @ sees
        self.sees = sees

    def check(self, name: str, b: Array) -> None:
        mod_calls.current().check_batch(f"{name}'s parents", self.sees.shape[0], b)
        mod_calls.current().check_batch(f"{name}'s start", self.first.shape[0], b)


def draft_tree(parents: ArrayLike, start: ArrayLike) -> MaskMod:
    """For speculative decoding: a draft token sees the context, its ancestors and itself.

    Draft token n lies in slot `start + n`, and `parents[n]` is the number of its parent, or -1 for
    a root. `parents` is `[D]` or `[B, D]`, and `start` is one int or `[B]`. Queries before `start`
    are causal, and those past the draft see nothing. A window or a bias goes through `by_depth`.
    """
    draft = _Draft(parents, start)

    def mask_mod(b: Array, h: Array, q_idx: Array, kv_idx: Array) -> Array:
        call = mod_calls.current()
        draft.check("draft_tree", b)
        call.has_branching_draft |= not draft.is_chain
        query, key = q_idx - draft.first[b], kv_idx - draft.first[b]
        in_draft = (query >= 0) & (key < draft.size) & draft.sees[b, query, jnp.maximum(key, 0)]
        result = jnp.where(key < 0, kv_idx <= q_idx, in_draft)
        if not call.ends_before(f"draft_tree's draft of {draft.size}", draft.end, q_idx):
            result &= query < draft.size
        if draft.looks_ahead:
            call.look_aheads.append("draft_tree")
            return result
        return _as_causal(result)

    return mask_mod


def by_depth(mod: _Mod, parents: ArrayLike, start: ArrayLike) -> _Mod:
    """A `score_mod` or `mask_mod` that takes a draft token's position to be `start` + its depth.

    That is where the token would lie if it were accepted. The last two arguments are
    `draft_tree`'s. A window is `all_of(draft_tree(*tree), by_depth(sliding_window(left), *tree))`.
    """
    draft = _Draft(parents, start)
    depths = draft.sees.sum(-1, dtype=jnp.int32) - 1

    def at_depth(*arguments: Array) -> Array:
        *others, b, h, q_idx, kv_idx = arguments
        draft.check("by_depth", b)

        def position(slot: Array) -> Array:
            first = draft.first[b]
            is_draft = (first <= slot) & (slot - first < draft.size)
            return jnp.where(is_draft, first + depths[b, jnp.maximum(slot - first, 0)], slot)

        function: Any = mod
        return function(*others, b, h, position(q_idx), position(kv_idx))

    return at_depth


def all_of(*masks: MaskMod) -> MaskMod:
    """A query sees a key if every mask allows it."""
    return _joined(masks, operator.and_, True, any)


def any_of(*masks: MaskMod) -> MaskMod:
    """A query sees a key if any mask allows it."""
    return _joined(masks, operator.or_, False, all)


def _joined(
    masks: Sequence[MaskMod],
    join: Callable[..., Array],
    empty: bool,
    causal_if: Callable[..., bool],
) -> MaskMod:
    def mask_mod(b: Array, h: Array, q_idx: Array, kv_idx: Array) -> Array:
        call = mod_calls.current()
        earlier, result, are_causal = len(call.look_aheads), jnp.bool_(empty), []
        for mask in masks:
            result = join(result, part := mask(b, h, q_idx, kv_idx))
            are_causal.append(call.is_causal(part))
        if not causal_if(are_causal):
            return result
        del call.look_aheads[earlier:]
        return _as_causal(result)

    return mask_mod
