"""The checked arrays of a call, and their conversion to the operands that back ends take."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_sdpa.api import band, checks
from jax_sdpa.core import dropout
from jax_sdpa.core.problem import Operands, Problem, Shaped, accumulator_dtype


class Arguments(NamedTuple):
    """A call's arrays, in the caller's shapes and dtypes. An absent feature is None."""

    query: Shaped
    key: Shaped
    value: Shaped
    bias: Shaped = None
    mask: Shaped = None
    scale: Shaped = None
    query_offset: Shaped = None
    window: tuple[Shaped, Shaped] | None = None  # the traced bounds, if either is
    query_lengths: Shaped = None
    key_lengths: Shaped = None
    query_segments: Shaped = None
    key_segments: Shaped = None
    sinks: Shaped = None
    dropout_key: Shaped = None
    page_table: Shaped = None
    residual_out: Shaped = None


def batch_rank_of(*arrays: Shaped) -> int:
    """The batch axes of queries, keys and values. A call with none gets one of size 1."""
    return max(1, *(len(x.shape) - 3 for x in arrays))


def padded_shape(x: Shaped, rank: int) -> tuple[int, ...]:
    return (1,) * (rank - len(x.shape)) + tuple(x.shape)


def to_operands(problem: Problem, arguments: Arguments) -> Operands:
    """Gives every array the same batch axes and its back-end dtype. Traceable."""
    a = arguments
    paged = a.page_table is not None
    batch_rank = batch_rank_of(a.query) if paged else batch_rank_of(a.query, a.key, a.value)

    def padded(x: Shaped, rank: int, dtype: Shaped = None) -> Shaped:
        if x is None:
            return None
        # Naming the dtype also drops a weak type.
        return jnp.asarray(x, dtype or x.dtype).reshape(padded_shape(x, batch_rank + rank))

    def counts(x: Shaped, rank: int = 0) -> Shaped:
        if x is not None and x.dtype != jnp.int32:
            x = checks.to_int32(x)
        return padded(x, rank)

    query = padded(a.query, 3)
    wide = accumulator_dtype(query.dtype)
    query_segments, key_segments = _narrow_segments(a.query_segments, a.key_segments)
    is_wide_float = a.bias is not None and a.bias.dtype.name in checks.FLOATS
    operands = Operands(
        query=query,
        key=padded(a.key, 4 if paged else 3),
        value=padded(a.value, 4 if paged else 3),
        bias=padded(a.bias, 3, None if is_wide_float else wide),
        mask=padded(a.mask, 3),
        scale=None if a.scale is None else padded(a.scale.reshape(()), 0, wide),
        query_offset=counts(a.query_offset),
        query_lengths=counts(a.query_lengths),
        key_lengths=counts(a.key_lengths),
        query_segments=padded(query_segments, 1, jnp.int32),
        key_segments=padded(key_segments, 1, jnp.int32),
        sinks=padded(a.sinks, 1, wide),
        page_table=counts(a.page_table, 1),
        residual_out=None if a.residual_out is None else a.residual_out.astype(wide),
    )
    if a.dropout_key is not None:
        seeds = dropout.make_seeds(a.dropout_key, query.shape[:-3], query.shape[-2])
        operands = operands._replace(dropout_seeds=seeds)
    if a.residual_out is not None and a.query.ndim == 3:
        buffer = jnp.expand_dims(operands.residual_out, problem.residual_layout.index("B"))
        operands = operands._replace(residual_out=buffer)
    if paged:
        operands = _at_sequence_ends(operands)
    if a.window is not None:
        offset = operands.query_offset
        if offset is None:
            offset = jnp.zeros((1,) * batch_rank, jnp.int32)
        operands = operands._replace(band=band.of_window(*a.window, problem.query_offset, offset))
    return operands


def abstract_operands(problem: Problem, arguments: Arguments) -> Operands:
    """The operands' shapes and dtypes, with nothing computed."""
    return jax.eval_shape(lambda arrays: to_operands(problem, arrays), arguments)


def _narrow_segments(query_ids: Shaped, key_ids: Shaped) -> tuple[Shaped, Shaped]:
    """Replaces 64-bit ids by their ranks among the keys' ids, which fit 32 bits."""
    if query_ids is None or max(query_ids.dtype.itemsize, key_ids.dtype.itemsize) <= 4:
        return query_ids, key_ids
    if 0 in key_ids.shape:
        return query_ids, key_ids
    query_ids, key_ids = query_ids.astype(jnp.int64), key_ids.astype(jnp.int64)
    known = jnp.sort(key_ids)
    rank = jnp.vectorize(jnp.searchsorted, signature="(s),(t)->(t)")
    count = jnp.vectorize(
        lambda known, ids: jnp.searchsorted(known, ids, side="right"), signature="(s),(t)->(t)"
    )
    ranks = rank(known, query_ids)
    return jnp.where(count(known, query_ids) > ranks, ranks, -1), rank(known, key_ids)


def _at_sequence_ends(operands: Operands) -> Operands:
    """Makes the queries of a paged call the last positions of their sequences."""
    capacity = operands.page_table.shape[-1] * operands.key.shape[-3]
    lengths = jnp.clip(operands.key_lengths, 0, capacity)
    return operands._replace(key_lengths=lengths, query_offset=lengths - operands.query.shape[-3])
