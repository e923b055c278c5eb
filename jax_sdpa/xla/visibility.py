"""Which keys each query sees."""

import functools
import operator
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_sdpa.core.operands import Operands
from jax_sdpa.core.problem import FAR, Problem, Sizes
from jax_sdpa.xla import mods
from jax_sdpa.xla.blocks import Block

INT32 = jnp.iinfo(jnp.int32)


class Visibility:
    """The window, lengths, segments and masks of a call, one block at a time."""

    def __init__(self, problem: Problem, operands: Operands, key_positions: Any = None) -> None:
        self._problem, self._operands, self._key_positions = problem, operands, key_positions
        self._sizes = sizes = Sizes.of(operands)
        self._rank = len(sizes.batch) + 3
        # Row i sees key j when lowest <= j - i <= highest. Each is [*b], or None for no bound.
        left, right = problem.window_left, problem.window_right
        self.lowest = None if left is None else self._diagonal(problem.query_offset - left)
        self.highest = None if right is None else self._diagonal(problem.query_offset + right)
        if operands.band is not None:
            low, high = operands.band[..., 0], operands.band[..., 1]
            self.lowest = low if self.lowest is None else jnp.maximum(self.lowest, low)
            self.highest = high if self.highest is None else jnp.minimum(self.highest, high)

    def _diagonal(self, static: int) -> jax.Array:
        """`static` plus the offset operand, saturating where it would overflow."""
        low, high = -FAR, FAR
        offset = self._operands.query_offset
        if offset is None:
            return jnp.full((1,) * len(self._sizes.batch), min(max(static, low), high), jnp.int32)
        first, last = (min(max(x - static, INT32.min), INT32.max) for x in (low, high))
        return jnp.clip(offset, first, last) - first + min(max(first + static, low), high)

    def positions(self, keys: Block) -> jax.Array:
        """Int32 [*b, keys]: where the keys lie in their sequences."""
        if self._key_positions is None:
            return lax.broadcast_to_rank(keys.positions, self._rank - 2)
        return keys.take(self._key_positions, -1)

    def query_end(self) -> Any:
        """No query from here on is real, in any batch entry."""
        return _longest(self._operands.query_lengths, self._sizes.queries)

    def key_range(self, rows: Block) -> tuple[Any, Any]:
        """A range that holds every key that any of `rows` sees."""
        begin: Any = 0
        end = _longest(self._operands.key_lengths, self._sizes.keys)
        if self.lowest is not None:
            begin = jnp.maximum(rows.start + self.lowest.min(), 0)
        if self.highest is not None:
            end = jnp.minimum(rows.start + rows.size + self.highest.max(), end)
        for seen in self._maybe_seen(rows):
            positions = lax.iota(jnp.int32, seen.size)
            begin = jnp.maximum(jnp.where(seen, positions, FAR).min(), begin)
            end = jnp.minimum(jnp.where(seen, positions + 1, 0).max(), end)
        return begin, end

    def _maybe_seen(self, rows: Block) -> Iterator[jax.Array]:
        """For the segments and the mask, bool [S]: false for keys hidden from all of `rows`."""
        operands = self._operands
        if operands.query_segments is not None:
            ids, key_ids = rows.take(operands.query_segments, -1), operands.key_segments
            lowest, highest = ids.min(-1, keepdims=True), ids.max(-1, keepdims=True)
            yield _any_along_keys((lowest <= key_ids) & (key_ids <= highest))
        if operands.mask is not None and operands.mask.shape[-1] != 1:
            yield _any_along_keys(rows.take(operands.mask, -2))

    def real_queries(self, rows: Block) -> jax.Array | None:
        """Bool [*b, rows], false on padding. None where there is none."""
        return _within(rows, self._operands.query_lengths)

    def real_keys(self, keys: Block) -> Any:
        real = _within(keys, self._operands.key_lengths)
        if self._operands.page_table is None or self.lowest is None:
            return real
        # The pages behind the first query's window may have been freed.
        return real & ~_within(keys, self.lowest)

    def missing_keys(self, keys: Block) -> Any:
        """Bool [*b, keys], true where a key's page is not in the pool. None without pages."""
        if (table := self._operands.page_table) is None:
            return None
        pages, page_size = self._operands.key.shape[-4:-2]
        entries = table[..., keys.positions // page_size]
        return (entries < 0) | (entries >= pages)

    def sees_past_table(self, rows: Block) -> Any:
        """Bool [*b, rows]: whether a row sees keys that its table is too short for, or None."""
        if self._operands.page_table is None:
            return None
        sees = (self._operands.key_lengths > self._sizes.keys)[..., None]
        if self.highest is not None:
            sees &= ~_within(rows, self._sizes.keys - self.highest)
        return sees

    def visible(self, rows: Block, keys: Block) -> jax.Array | None:
        """Bool, broadcasting to [*b, N, rows, keys]. None where everything is visible."""
        operands = self._operands
        row = lax.broadcast_to_rank(rows.positions[:, None], self._rank)
        key = lax.broadcast_to_rank(keys.positions, self._rank)
        terms = []
        if self.lowest is not None:
            terms.append(key - row >= self.lowest[..., None, None, None])
        if self.highest is not None:
            terms.append(key - row <= self.highest[..., None, None, None])
        if keys.first_new is not None:
            terms.append(key >= keys.first_new)
        if (real := self.real_queries(rows)) is not None:
            terms.append(real[..., None, :, None])
        if (real := self.real_keys(keys)) is not None:
            terms.append(real[..., None, None, :])
        if operands.query_segments is not None:
            query_ids = rows.take(operands.query_segments, -1)[..., None, :, None]
            terms.append(query_ids == keys.take(operands.key_segments, -1)[..., None, None, :])
        if operands.mask is not None:
            terms.append(keys.take(rows.take(operands.mask, -2), -1))
        if self._problem.mask_mod:
            terms.append(mods.unmasked(self._problem, operands, rows, self.positions(keys)))
        return functools.reduce(operator.and_, terms) if terms else None

    def seen_keys(self, rows: Block, keys: Block) -> jax.Array:
        """Bool, broadcasting to [keys]: whether any of `rows` sees it, in any entry and head."""
        visible = self.visible(rows, keys)
        return jnp.bool_(True) if visible is None else _any_along_keys(visible)


def _any_along_keys(x: jax.Array) -> jax.Array:
    return x.any(tuple(range(x.ndim - 1)))


def _longest(lengths: jax.Array | None, size: int) -> Any:
    return size if lengths is None else jnp.clip(lengths.max(), 0, size)


def _within(block: Block, lengths: jax.Array | None) -> Any:
    if lengths is None:
        return None
    return lax.broadcast_to_rank(block.positions, lengths.ndim + 1) < lengths[..., None]
