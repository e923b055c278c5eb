"""The attention weights: the scores once more, less each row's logsumexp."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_sdpa.core import residuals
from jax_sdpa.core.operands import Operands, Results, WeightSums, map_present
from jax_sdpa.core.passes import Weights
from jax_sdpa.core.problem import Problem, Sizes
from jax_sdpa.xla import indexing, outputs, selected
from jax_sdpa.xla.blocks import Block
from jax_sdpa.xla.scores import Scorer


def find(
    problem: Problem, on_accelerator: bool, operands: Operands, results: Results
) -> WeightSums:
    sizes, empty = Sizes.of(operands), outputs.empty(problem, Weights(operands, results))
    shape = (*sizes.batch, sizes.queries, sizes.heads)
    if 0 in (*shape, sizes.keys):
        return empty
    results = map_present(lambda name, x: residuals.load(problem, x, shape, name), results)
    if operands.selection is None:
        return _dense(Scorer(problem, on_accelerator, operands), results, empty)

    def step(chunk: selected.Chunk, sums: WeightSums) -> WeightSums:
        own = Weights(chunk.operands(), chunk.results(results))
        every = dataclasses.replace(chunk.problem, weights="all")
        scorer = Scorer(every, on_accelerator, own.operands, chunk.positions)
        weights = _dense(scorer, own.results, outputs.empty(every, own)).all_weights
        places, terms = _terms(problem, chunk, weights)
        in_order = problem.config.deterministic
        return jax.tree.map(
            lambda x: indexing.add(x, len(sizes.batch), places, terms, in_order), sums
        )

    return selected.for_each_chunk(problem, on_accelerator, operands, step, empty)


def _terms(problem: Problem, chunk: selected.Chunk, weights: jax.Array) -> tuple[Any, jax.Array]:
    """What a chunk's weights [*batch, head, row, key] add to the result, and where."""
    heads, _, keys = chunk.scores
    if problem.weights == "all":
        return chunk.scores, weights
    if problem.weights == "keys":
        return (keys[..., 0, :], heads[..., 0, :]), weights.sum(-2)
    blocks = weights.sum((-3, -2)).reshape(*weights.shape[:-3], -1, problem.selection_block)
    return (chunk.lists[..., 0], chunk.groups[..., 0], chunk.places), blocks.sum(-1)


def _dense(scorer: Scorer, results: Results, sums: WeightSums) -> WeightSums:
    def query_step(rows: Block, sums: WeightSums) -> WeightSums:
        logsumexp, error = (rows.take(x, -2).mT[..., None] for x in results[1:3])
        query = scorer.queries(rows) * scorer.query_scale
        is_new = True if rows.first_new is None else rows.positions[:, None] >= rows.first_new

        def key_step(keys: Block, sums: WeightSums) -> WeightSums:
            scores, _ = scorer.scores(query, scorer.keys_and_values(keys)[0], rows, keys)
            # XLA may round a huge score differently than it did in the forward pass.
            weights = jnp.exp(jnp.where(scores > logsumexp, 0, scores - logsumexp) - error)
            counts = (scores != -jnp.inf) & lax.broadcast_to_rank(is_new, scores.ndim)
            weights = jnp.where(counts, weights, 0)
            if sums.key_weights is not None:
                return WeightSums(key_weights=keys.add(sums.key_weights, weights.sum(-2).mT, -2))
            corner = [jnp.int32(x) for x in (*[0] * (weights.ndim - 2), rows.start, keys.start)]
            weights += lax.dynamic_slice(sums.all_weights, corner, weights.shape)
            return WeightSums(lax.dynamic_update_slice(sums.all_weights, weights, corner))

        return scorer.over_keys(rows, key_step, sums)

    return scorer.query_axis.loop(0, scorer.visibility.query_end(), query_step, sums)
