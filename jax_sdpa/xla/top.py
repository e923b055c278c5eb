"""Choosing keys (core/top.py) and its gradient, for a block of rows at a time."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_sdpa.core import top
from jax_sdpa.core.operands import Operands, Results, map_present
from jax_sdpa.core.passes import Top
from jax_sdpa.core.problem import Problem, Sizes
from jax_sdpa.xla import indexing, outputs, passes
from jax_sdpa.xla.blocks import Axis, Block
from jax_sdpa.xla.scores import Scorer

# The scores, or the elements of gathered keys, that a block of rows may have.
_BLOCK_ELEMENTS = 1 << 24


def forward(problem: Problem, on_accelerator: bool, operands: Operands) -> Results:
    scorer, empty = Scorer(problem, on_accelerator, operands), outputs.empty(problem, Top(operands))
    sizes, block = scorer.sizes, problem.top_block
    if sizes.is_empty:
        return empty
    blocks = -(-sizes.keys // block)

    def query_step(rows: Block, results: Results) -> Results:
        ranks = _ranks(problem, scorer, operands, rows, blocks * block)
        ranks = ranks.swapaxes(-2, -3).reshape(*sizes.batch, rows.size, -1, blocks, block)
        first_keys = block * lax.broadcasted_iota(jnp.int32, ranks.shape[:-1], ranks.ndim - 2)
        keys = first_keys + lax.argmax(ranks, ranks.ndim - 1, jnp.int32)
        found = top.best(ranks.max(-1), keys, problem.top_k)
        if (sees := scorer.visibility.sees_past_table(rows)) is not None:
            scores = jnp.where(sees[..., None, None], jnp.nan, found.top_scores)
            found = found._replace(top_scores=scores)
        return map_present(lambda name, x: rows.put(x, getattr(found, name), -3), results)

    axis = _rows(sizes, sizes.keys, scorer.query_axis.block_size)
    return axis.loop(0, sizes.queries, query_step, empty)


def _ranks(problem: Problem, scorer: Scorer, operands: Operands, rows: Block, width: int) -> Any:
    """[*b, K, rows, width]."""
    sizes, visibility, query = scorer.sizes, scorer.visibility, scorer.queries(rows)
    weights = rows.take(operands.head_weights, -2).mT[..., None]

    def by_list(x: jax.Array) -> jax.Array:
        return x.reshape(*x.shape[:-3], sizes.key_heads, sizes.group, *x.shape[-2:])

    def key_step(keys: Block, ranks: jax.Array) -> jax.Array:
        products = scorer.times_transposed(query, scorer.keys_and_values(keys)[0])
        # On a CPU, XLA fuses jnp.maximum into one that drops a NaN.
        terms = weights * (jnp.where(products < 0, 0, products) if problem.top_relu else products)
        if (missing := visibility.missing_keys(keys)) is not None:
            terms = jnp.where(missing[..., None, None, :], jnp.nan, terms)
        visible = visibility.visible(rows, keys)
        visible = jnp.ones((1,) * terms.ndim, bool) if visible is None else visible
        if visible.shape[-3] > 1:
            terms, visible = jnp.where(visible, terms, 0), by_list(visible).any(-3)
        found = top.ranks_of(by_list(terms).sum(-3), visible)
        return keys.put(ranks, jnp.maximum(keys.take(ranks, -1), found), -1)

    shape = (*sizes.batch, sizes.key_heads, rows.size, sizes.keys)
    hidden = jnp.zeros(shape, f"uint{8 * scorer.dtype.itemsize}")
    ranks = scorer.over_keys(rows, key_step, hidden)
    return jnp.pad(ranks, [(0, 0)] * (ranks.ndim - 1) + [(0, width - sizes.keys)])


def backward(
    problem: Problem, on_accelerator: bool, operands: Operands, cotangents: Results
) -> Operands:
    sizes, dtype = Sizes.of(operands), cotangents.top_scores.dtype
    rank, sums = len(sizes.batch), passes.zero_gradients(problem, operands, dtype)
    precision = lax.Precision.HIGHEST if problem.full_precision else None
    key_heads = lax.broadcast_to_rank(jnp.arange(sizes.key_heads)[:, None], rank + 3)

    def scores_of(query: jax.Array, weights: jax.Array, keys: jax.Array) -> jax.Array:
        by_list = (*weights.shape[:-1], sizes.key_heads, sizes.group)
        query = query.reshape(*by_list, sizes.head_dim)
        products = jnp.einsum("...nh,...jh->...nj", query, keys, precision=precision)
        active = jax.nn.relu(products) if problem.top_relu else products
        return (weights.reshape(*by_list, 1) * active).sum(-2)

    def query_step(rows: Block, sums: Operands) -> Operands:
        def own(x: jax.Array) -> jax.Array:
            x = rows.take(x, rank)
            return jnp.broadcast_to(x, (*sizes.batch, *x.shape[rank:]))

        positions = own(operands.selection)
        exists = (positions >= 0) & (positions < sizes.keys)
        if rows.first_new is not None:
            is_new = (rows.positions >= rows.first_new)[:, None, None]
            exists &= lax.broadcast_to_rank(is_new, exists.ndim)
        keys = indexing.take(operands.key, rank, positions, key_heads).astype(dtype)
        # A row that chose nothing may be padding, and hold anything.
        is_real = jnp.repeat(exists.any(-1), sizes.group, -1)
        _, pull_back = jax.vjp(
            scores_of,
            jnp.where(is_real[..., None], own(operands.query).astype(dtype), 0),
            jnp.where(is_real, own(operands.head_weights), 0),
            jnp.where(exists[..., None], keys, 0),
        )
        d_query, d_weights, d_keys = pull_back(jnp.where(exists, own(cotangents.top_scores), 0))
        d_keys, in_order = jnp.where(exists[..., None], d_keys, 0), problem.config.deterministic
        places = jnp.clip(positions, 0, sizes.keys - 1), key_heads
        return Operands(
            rows.add(sums.query, d_query.astype(sums.query.dtype), rank),
            indexing.add(sums.key, rank, places, d_keys, in_order),
            head_weights=rows.add(sums.head_weights, d_weights, rank),
        )

    if not sizes.is_empty:
        axis = _rows(sizes, problem.top_k * max(sizes.head_dim, sizes.group), sizes.queries)
        sums = axis.loop(0, sizes.queries, query_step, sums)
    return map_present(lambda name, x: x.astype(getattr(operands, name).dtype), sums)


def _rows(sizes: Sizes, width: int, most: int) -> Axis:
    """In blocks whose lists may each have so many elements."""
    each = math.prod((*sizes.batch, sizes.key_heads, width))
    if not isinstance(each * sizes.queries, int):  # symbolic sizes
        return Axis(sizes.queries, sizes.queries)
    return Axis(sizes.queries, min(max(_BLOCK_ELEMENTS // each, 1), most))
