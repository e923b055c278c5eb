"""The checked arrays of a call, and their conversion to the operands that back ends take."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_sdpa.api import band, checks, empty_pool
from jax_sdpa.core import captures, dropout, latent, ragged, scales
from jax_sdpa.core.operands import SPECS, Operands, Shaped, axes_after_batch, map_present
from jax_sdpa.core.problem import Problem, Sizes, accumulator_dtype


class Arguments(NamedTuple):
    """A call's arrays, in the caller's shapes and dtypes."""

    arrays: Operands
    # These become operands of another form.
    window: tuple[Shaped, Shaped] | None = None  # the traced bounds, if either is
    dropout_key: Shaped = None
    captures: tuple[Shaped, ...] = ()  # the score_mod's and then the mask_mod's, each flat

    def replace(self, **arrays: Shaped) -> "Arguments":
        return self._replace(arrays=self.arrays._replace(**arrays))


def batch_rank_of(*arrays: Shaped) -> int:
    """The batch axes of queries, keys and values. A call with none gets one of size 1."""
    return max(1, *(len(x.shape) - 3 for x in arrays))


def padded_shape(x: Shaped, rank: int) -> tuple[int, ...]:
    return (1,) * (rank - len(x.shape)) + tuple(x.shape)


def to_operands(problem: Problem, arguments: Arguments) -> Operands:
    """Gives every array the same batch axes and its back-end dtype. Traceable."""
    a = empty_pool.with_a_page(arguments.arrays)
    paged = a.page_table is not None
    if problem.value_columns:
        begin, end = problem.value_columns
        a = a._replace(value=latent.stand_in(a.key, end - begin, paged))
    if a.selection is not None and a.selection.shape[-1] == 0:
        a = a._replace(selection=jnp.full((*a.selection.shape[:-1], 1), -1))
    batch_rank = batch_rank_of(a.query) if paged else batch_rank_of(a.query, a.key, a.value)
    wide = accumulator_dtype(checks.dtype_of(a.query))

    def convert(name: str, x: Shaped) -> jax.Array:
        spec = SPECS[name]
        if spec.dtype == "index" and x.dtype != jnp.int32:
            x = checks.to_int32(x)
        is_wide = spec.dtype == "wide" or (
            spec.dtype == "float" and x.dtype.name not in checks.FLOATS
        )
        is_wide |= spec.dtype == "scale" and x.dtype.name != scales.EXPONENT
        # Naming the dtype also drops a weak type.
        x = jnp.asarray(x, wide if is_wide else jnp.int32 if spec.dtype == "int32" else x.dtype)
        if spec.layout:
            has_batch = a.query.ndim > 3
            return x if has_batch else jnp.expand_dims(x, getattr(problem, spec.layout).index("B"))
        rank = batch_rank + len(axes_after_batch(name, a))
        return x.reshape(padded_shape(x, rank)[-rank:])  # a scale may have any axes of size 1

    along_sequence = problem.shards.axes if problem.shards else ()
    query_ids, key_ids = _narrow_segments(a.query_segments, a.key_segments, along_sequence)
    a = a._replace(query_segments=query_ids, key_segments=key_ids)
    operands = map_present(convert, a._replace(**captures.pack(problem, arguments.captures)))
    if arguments.dropout_key is not None:
        *batch, _, heads, _ = operands.query.shape
        key = dropout.for_this_device(
            arguments.dropout_key, jax.tree.leaves(operands), along_sequence
        )
        seeds = dropout.make_seeds(key, tuple(batch), heads)
        operands = operands._replace(dropout_seeds=seeds)
    if paged:
        operands = _at_sequence_ends(operands)
    if (window := arguments.window) is not None:
        offset = operands.query_offset
        if offset is None:
            offset = jnp.zeros((1,) * batch_rank, jnp.int32)
        operands = operands._replace(band=band.of_window(*window, problem.query_offset, offset))
    return _with_mod_indices(problem, operands)


def _with_mod_indices(problem: Problem, operands: Operands) -> Operands:
    """Adds the indices that a score_mod or a mask_mod uses."""
    batch, heads = Sizes.of(operands).batch, operands.query.shape[-2]
    ones, used, offset = (1,) * len(batch), problem.mod_arguments, operands.query_offset
    if "b" in used:
        operands = operands._replace(batch_ids=_counting(batch))
    if "h" in used:
        operands = operands._replace(head_ids=_counting((*ones, heads)))
    if "q" in used and offset is not None:
        operands = operands._replace(query_origin=offset)
    elif "q" in used and problem.query_offset:
        operands = operands._replace(query_origin=jnp.full(ones, problem.query_offset, jnp.int32))
    return operands


def _counting(shape: Sequence[Any]) -> jax.Array:
    return jnp.arange(math.prod(shape), dtype=jnp.int32).reshape(shape)


def abstract_operands(problem: Problem, arguments: Arguments) -> Operands:
    """The operands' shapes and dtypes, with nothing computed."""
    return jax.eval_shape(lambda arrays: to_operands(problem, arrays), arguments)


def _narrow_segments(
    query_ids: Shaped, key_ids: Shaped, along_sequence: Sequence[Any]
) -> tuple[Shaped, Shaped]:
    """Replaces 64-bit ids by their ranks among the keys' ids, which fit 32 bits."""
    if query_ids is None or max(query_ids.dtype.itemsize, key_ids.dtype.itemsize) <= 4:
        return query_ids, key_ids
    if 0 in key_ids.shape:
        return query_ids, key_ids
    query_ids, key_ids = query_ids.astype(jnp.int64), key_ids.astype(jnp.int64)
    known = key_ids
    for name in along_sequence:
        known = jax.lax.all_gather(known, name, axis=known.ndim - 1, tiled=True)
    known = jnp.sort(known)
    rank = jnp.vectorize(jnp.searchsorted, signature="(s),(t)->(t)")
    count = jnp.vectorize(
        lambda known, ids: jnp.searchsorted(known, ids, side="right"), signature="(s),(t)->(t)"
    )
    ranks = rank(known, query_ids)
    return jnp.where(count(known, query_ids) > ranks, ranks, -1), rank(known, key_ids)


def _at_sequence_ends(operands: Operands) -> Operands:
    """Makes the queries of a paged call the last positions of their sequences."""
    lengths = jnp.maximum(operands.key_lengths, 0)
    is_ragged = operands.query_starts is not None
    queries = ragged.rows_of(operands)[1] if is_ragged else operands.query.shape[-3]
    return operands._replace(query_offset=lengths - queries)
