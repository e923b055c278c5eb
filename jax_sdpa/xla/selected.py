"""The two passes of any call. With a selection, they loop over chunks of its lists.

A chunk is a dense call with a batch entry for each list and each pack of heads that shares it. Its
keys are gathered, and all that hides them but a `mask_mod` is its mask.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_sdpa.core import dropout, residuals, scales, selection
from jax_sdpa.core.operands import SPECS, Operands, Results, map_present
from jax_sdpa.core.problem import Problem, Sizes, accumulator_dtype
from jax_sdpa.xla import indexing, passes
from jax_sdpa.xla.blocks import Block
from jax_sdpa.xla.visibility import Visibility

# The elements of a chunk's keys, values and mask, on a CPU and on an accelerator.
_CHUNK_ELEMENTS = (1 << 21, 1 << 26)


def forward(problem: Problem, on_accelerator: bool, operands: Operands) -> Results:
    if operands.selection is None or Sizes.of(operands).is_empty:
        return passes.forward(problem, on_accelerator, operands)

    def step(chunk: Chunk, results: Results) -> Results:
        found = passes.forward(chunk.problem, on_accelerator, chunk.operands(), chunk.positions)
        return map_present(lambda name, x: chunk.put_rows(x, getattr(found, name)), results)

    empty = passes.of_empty_rows(problem, operands)
    results = for_each_chunk(problem, on_accelerator, operands, step, empty)
    if (sees := Visibility(problem, operands).sees_past_table(_all_rows(operands))) is not None:
        out, residual = (
            jnp.where(sees.reshape(*sees.shape, *[1] * (x.ndim - sees.ndim)), jnp.nan, x)
            for x in results[:2]
        )
        results = results._replace(out=out, residual=residual)
    return passes.in_layout(problem, operands, results)


def backward(
    problem: Problem,
    on_accelerator: bool,
    operands: Operands,
    results: Results,
    cotangents: Results,
) -> Operands:
    sizes = Sizes.of(operands)
    if operands.selection is None or sizes.is_empty:
        return passes.backward(problem, on_accelerator, operands, results, cotangents)

    def load(name: str, x: jax.Array) -> jax.Array:
        shape = (*sizes.batch, sizes.queries, sizes.heads)
        return residuals.load(problem, x, shape, name) if SPECS[name].layout else x

    tables = map_present(load, results), map_present(load, cotangents)

    def step(chunk: Chunk, sums: Operands) -> Operands:
        own, given = (chunk.results(table) for table in tables)
        found = passes.backward(
            chunk.problem, on_accelerator, chunk.operands(), own, given, chunk.positions
        )
        return map_present(lambda name, x: chunk.add(name, x, getattr(found, name)), sums)

    sums = passes.zero_gradients(problem, operands, accumulator_dtype(operands.query.dtype))
    sums = for_each_chunk(problem, on_accelerator, operands, step, sums)
    return map_present(lambda name, total: total.astype(getattr(operands, name).dtype), sums)


def for_each_chunk(
    problem: Problem,
    on_accelerator: bool,
    operands: Operands,
    step: Callable[["Chunk", Any], Any],
    carry: Any,
) -> Any:
    sizes, (*_, lists, _, picks) = Sizes.of(operands), operands.selection.shape
    pack = selection.pack_of(operands)
    columns = sizes.head_dim + sizes.value_dim + problem.selection_rows * pack
    each = math.prod((*sizes.batch, sizes.heads // pack, picks, problem.selection_block, columns))
    if not isinstance(each * lists, int):  # symbolic sizes
        return step(Chunk(problem, operands, 0, lists), carry)
    chunks = -(-lists // max(_CHUNK_ELEMENTS[on_accelerator] // each, 1))
    size = -(-lists // chunks)
    return lax.fori_loop(
        0, chunks, lambda i, x: step(Chunk(problem, operands, i * size, size), x), carry
    )


def _all_rows(operands: Operands) -> Block:
    return Block(0, operands.query.shape[-3])


class Chunk:
    """So many lists from the `first` on. Its batch is [*b, lists, packs].

    Attributes:
      positions: Of the keys, as [*batch, keys].
      is_named: Whether each is a live key that the list names there first.
      places: For each block of them, its entry's place in the list.
    """

    def __init__(self, problem: Problem, operands: Operands, first: Any, count: int) -> None:
        self._whole, self._sizes = operands, Sizes.of(operands)
        self._columns, self._visibility = problem.value_columns, Visibility(problem, operands)
        self._rank, self._pack = len(self._sizes.batch), selection.pack_of(operands)
        self.problem = dataclasses.replace(
            problem,
            window_left=None,
            window_right=None,
            residual_start=None,
            value_columns=None,
            residual_layout="BTN",
            residual_error_layout=problem.residual_error_layout and "BTN",
        )
        sizes, block, rows = self._sizes, problem.selection_block, problem.selection_rows
        self._batch = (*sizes.batch, count, sizes.heads // self._pack)
        # These three have the axes [*batch, row, head].
        self.lists = jnp.int32(first) + self._counting(count, -4)
        self._rows = self.lists * rows + self._counting(rows, -2)
        first_heads = self._counting(self._batch[-1], -3) * self._pack
        self._heads = first_heads + self._counting(self._pack, -1)

        self.groups = first_heads // (sizes.heads // operands.selection.shape[-2])
        entries = self._take(operands.selection, self.lists[..., 0, 0], self.groups[..., 0, 0])
        entries, self.places = selection.in_order(entries, -(-sizes.keys // block))
        keys = lax.collapse(entries[..., None] * block + self._counting(block, -1), -2)
        self._key_heads = first_heads[..., 0] // sizes.group
        self.is_named = (keys >= 0) & (keys < sizes.keys)
        if operands.key_lengths is not None:
            self.is_named &= keys < operands.key_lengths[..., None, None, None]
        if operands.page_table is not None and self._visibility.lowest is not None:
            self.is_named &= keys >= self._visibility.lowest[..., None, None, None]
        self.positions = jnp.broadcast_to(
            jnp.where(self.is_named, keys, 0), (*self._batch, keys.shape[-1])
        )

    def operands(self) -> Operands:
        whole = self._whole

        def of_heads(x: jax.Array) -> jax.Array:
            return self._take(x, self._heads[..., 0, :])

        def spread(x: jax.Array) -> jax.Array:
            return jnp.expand_dims(x, (self._rank, self._rank + 1))

        convert: dict[str, Callable[[jax.Array], jax.Array]] = {
            **dict.fromkeys(("query", "query_scale"), self._take_rows),
            **dict.fromkeys(("sinks", "head_ids", "dropout_seeds"), of_heads),
            **dict.fromkeys(("scale", "batch_ids", "key_origin", "capture_bounds"), spread),
            **dict.fromkeys(("float_captures", "word_captures", "bool_captures"), spread),
            "bias": lambda x: self._take(x, *self.scores).astype(self._dtype),
        }
        own = map_present(lambda name, x: convert[name](x) if name in convert else None, whole)
        first_rows = self._rows[..., 0, 0]
        if own.dropout_seeds is not None:
            seeds = dropout.moved(own.dropout_seeds, first_rows, jnp.zeros_like(first_rows))
            own = own._replace(dropout_seeds=seeds)
        if "q" in self.problem.mod_arguments:
            origin = 0 if whole.query_origin is None else spread(whole.query_origin)
            own = own._replace(query_origin=origin + first_rows)
        key, value = self._keys_and_values()
        lengths = self._live_rows[..., 0, 0] - first_rows
        return own._replace(key=key, value=value, mask=self._mask(), query_lengths=lengths)

    def results(self, whole: Results) -> Results:
        """The chunk's part of the results or their cotangents. Rows past the end are empty."""
        own = map_present(lambda _, x: self._take_rows(x), whole)
        if own.residual is None:
            return own
        exists = self._rows < self._sizes.queries
        return own._replace(residual=jnp.where(exists, own.residual, -jnp.inf))

    def put_rows(self, whole: jax.Array, own: jax.Array) -> jax.Array:
        # From [*b, lists, packs, row, head] to [*b, lists * row, packs * head].
        at = self._rank
        own = lax.collapse(lax.collapse(own.swapaxes(at + 1, at + 2), at + 2, at + 4), at, at + 2)
        return whole.at[(slice(None),) * at + (self._rows.ravel(),)].set(own, mode="drop")

    def add(self, name: str, total: jax.Array, gradient: jax.Array) -> jax.Array:
        """Adds the chunk's gradient of an operand to the whole call's."""
        lists, in_order = self._rank, self.problem.config.deterministic
        if name == "query":
            return self.put_rows(total, gradient)
        if name in ("key", "value"):
            terms = jnp.where(self.is_named[..., None], gradient[..., 0, :], 0)
            return indexing.add(total, lists, (self.positions, self._key_heads), terms, in_order)
        if name == "bias":
            return indexing.add(total, lists, self.scores, gradient, in_order)
        if name == "sinks":
            return total + lax.collapse(gradient.sum(lists), -2)
        return total + gradient.sum((lists, lists + 1))

    @property
    def scores(self) -> tuple[jax.Array, ...]:
        """The head, row and key of each score, broadcasting to [*batch, head, row, key]."""
        return (
            self._heads.mT[..., None],
            self._rows.mT[..., None],
            self.positions[..., None, None, :],
        )

    @property
    def _dtype(self) -> Any:
        return accumulator_dtype(self._whole.query.dtype)

    @property
    def _live_rows(self) -> jax.Array:
        """How many rows are real, with the rank of `_rows`."""
        lengths, queries = self._whole.query_lengths, self._sizes.queries
        if lengths is None:
            return jnp.full((1,) * (self._rank + 4), queries, jnp.int32)
        return jnp.clip(lengths, 0, queries)[..., None, None, None, None]

    def _counting(self, count: int, axis: int) -> jax.Array:
        shape = [1] * (self._rank + 4)
        shape[axis] = count
        return jnp.arange(count, dtype=jnp.int32).reshape(shape)

    def _take(self, x: jax.Array, *indices: jax.Array) -> jax.Array:
        return indexing.take(x, self._rank, *indices)

    def _take_rows(self, x: jax.Array) -> jax.Array:
        return self._take(x, self._rows, self._heads)

    def _keys_and_values(self) -> tuple[jax.Array, jax.Array]:
        """Wide, and 0 where no key is named. A key whose page is missing is NaN."""
        whole, place, is_there = self._whole, (self.positions,), self.is_named
        if whole.page_table is not None:
            pages, page_size = whole.key.shape[-4:-2]
            page = self._take(whole.page_table, self.positions // page_size)
            place = (page, self.positions % page_size)  # type: ignore[assignment]
            is_there &= (page >= 0) & (page < pages)

        def gather(x: jax.Array, scale: Any) -> jax.Array:
            x = self._take(x, *place, self._key_heads).astype(self._dtype)
            x = x if scale is None else scales.apply(x, self._take(scale, *place, self._key_heads))
            return jnp.where(is_there[..., None], x, 0)[..., None, :]

        key = gather(whole.key, whole.key_scale)
        value = gather(whole.key if self._columns else whole.value, whole.value_scale)
        if self._columns:
            key, value = key[..., : self._sizes.head_dim], value[..., slice(*self._columns)]
        return jnp.where((self.is_named & ~is_there)[..., None, None], jnp.nan, key), value

    def _mask(self) -> jax.Array:
        whole, (_, row, key) = self._whole, self.scores
        visible = self.is_named[..., None, None, :]
        if (lowest := self._visibility.lowest) is not None:
            visible &= key - row >= lowest[..., None, None, None, None, None]
        if (highest := self._visibility.highest) is not None:
            visible &= key - row <= highest[..., None, None, None, None, None]
        if whole.query_segments is not None:
            visible &= self._take(whole.query_segments, row) == self._take(whole.key_segments, key)
        return visible if whole.mask is None else visible & self._take(whole.mask, *self.scores)
