"""The keys stay where they are. Every rank has all queries, and their results are merged."""

from typing import Any

import jax
import jax.numpy as jnp

from jax_sdpa.context_parallel import positions
from jax_sdpa.context_parallel.positions import RunPass
from jax_sdpa.context_parallel.ranks import Ranks
from jax_sdpa.core import top
from jax_sdpa.core.merging import join_out, merge_results, split_out
from jax_sdpa.core.operands import Operands
from jax_sdpa.core.passes import Forward, Outputs, Pass, Top, map_arrays
from jax_sdpa.core.problem import Problem


def run(
    ranks: Ranks, pages: int | None, run_pass: RunPass, problem: Problem, arrays: Pass
) -> Outputs:
    """`pages` is the pool's number of them, if it ends in padding."""
    operands: Any = arrays.operands
    if operands.sinks is not None:  # they count once
        sinks = jnp.where(ranks.index() == 0, operands.sinks, -jnp.inf)
        arrays = arrays._replace(operands=operands._replace(sinks=sinks))
    keys, is_paged = operands.key.shape[-3], operands.page_table is not None
    first: Any = 0 if is_paged else ranks.index() * keys
    if is_paged:
        own = arrays._replace(operands=_on_own_pages(ranks, pages, arrays.operands))
    else:
        own = map_arrays(positions.columns_from(first, keys), arrays)
        own = positions.moved(problem, own, 0, first)
    outputs = run_pass(problem, own)
    if isinstance(arrays, Top):
        found = outputs._replace(
            top_keys=jnp.where(outputs.top_keys < 0, -1, outputs.top_keys + first)
        )
        return top.merged(jax.tree.map(ranks.stack, found), problem.top_block)
    if not isinstance(arrays, Forward):
        # Given the merged results, a rank's gradients or weights are its exact share of the whole.
        if is_paged:
            return outputs
        return positions.with_all_columns(outputs, first, operands, ranks.count * keys)
    merged = merge_results([join_out(outputs)], ranks)
    return split_out(merged, outputs.out.dtype, outputs.out_error is not None)


def _on_own_pages(ranks: Ranks, pages: int | None, operands: Operands) -> Operands:
    """Masks the keys of other ranks' pages. A page that no rank has stays a missing one."""
    table, (own_pages, page_size) = operands.page_table, operands.key.shape[-4:-2]
    exists = (table >= 0) & (table < (pages or ranks.count * own_pages))
    is_own = exists & (table // own_pages == ranks.index())
    mask = jnp.repeat(is_own | ~exists, page_size, -1)[..., None, None, :]
    return operands._replace(page_table=jnp.where(is_own, table % own_pages, -1), mask=mask)
