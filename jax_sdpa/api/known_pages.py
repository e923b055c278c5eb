"""Refuses a paged call that would read a missing key, where that is known while tracing."""

import numpy as np

from jax_sdpa.api import checks
from jax_sdpa.api.arguments import Arguments
from jax_sdpa.core.problem import Problem


def check(problem: Problem, arguments: Arguments) -> None:
    """Raises ValueError for a missing key that a query is sure to see. Back ends give NaN."""
    arrays = arguments.arrays
    table, starts = arrays.page_table, arrays.query_starts
    if checks.is_on_device(arrays.key_lengths) or checks.is_on_device(starts):
        return
    *batch, columns = table.shape
    (pages, page_size), queries = arrays.key.shape[:2], arrays.query.shape[-3]
    if not all(isinstance(x, int) for x in (*table.shape, pages, page_size, queries)):
        return  # symbolic sizes
    if starts is not None:
        queries = np.diff(np.maximum.accumulate(starts.clip(0, queries)))
    lengths = np.broadcast_to(arrays.key_lengths, batch).astype(np.int64) * (
        np.asarray(queries) > 0
    )
    if (too_long := np.argwhere(lengths > columns * page_size)).shape[0]:
        sequence = tuple(too_long[0].tolist())
        raise ValueError(
            f"sequence {list(sequence)} has {lengths[sequence]} keys, but the page table has room "
            f"for {columns} pages of {page_size}"
        )
    may_hide = problem.mask_mod or arguments.window or arrays.selection is not None
    if checks.is_on_device(table) or may_hide:
        return
    begin = 0 if problem.window_left is None else lengths - queries - problem.window_left
    end = lengths + min(problem.window_right or 0, 0)
    first_keys = np.arange(columns) * page_size
    is_seen = np.maximum(first_keys, np.expand_dims(begin, -1)) < np.minimum(
        first_keys + page_size, end[..., None]
    )
    if (missing := np.argwhere(is_seen & ((table < 0) | (table >= pages)))).shape[0]:
        place = tuple(missing[0].tolist())
        held = f"pages 0 to {pages - 1}" if pages else "no pages"
        raise ValueError(
            f"entry {list(place)} of the page table is {table[place]}, but the pool has {held}, "
            f"and that sequence's {lengths[place[:-1]]} keys reach this page of {page_size}"
        )
