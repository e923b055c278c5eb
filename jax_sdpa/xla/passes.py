"""The two passes. Each loops over blocks of queries, and within that over the keys they may see."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_sdpa.core import residuals, result_types
from jax_sdpa.core.merging import split_out
from jax_sdpa.core.operands import SPECS, Operands, Results, map_present
from jax_sdpa.core.problem import Problem, Sizes, result_dtype
from jax_sdpa.trace import narrowed
from jax_sdpa.xla.blocks import Block
from jax_sdpa.xla.scores import Scorer


def forward(
    problem: Problem, on_accelerator: bool, operands: Operands, key_positions: Any = None
) -> Results:
    """`key_positions` are the Scorer's."""
    scorer = Scorer(problem, on_accelerator, operands, key_positions)
    sizes = scorer.sizes
    row_shape = (*sizes.batch, sizes.queries, sizes.heads)

    def query_step(rows: Block, results: Results) -> Results:
        found = _attend_rows(scorer, operands, rows)
        found = split_out(found, results.out.dtype, "out_error" in problem.results)
        token_axis = len(sizes.batch)
        return map_present(
            lambda name, x: rows.put(
                x, getattr(found, name).swapaxes(token_axis, token_axis + 1), token_axis
            ),
            results,
        )

    results = of_empty_rows(problem, operands)
    if 0 not in row_shape:
        end = scorer.visibility.query_end()
        results = scorer.query_axis.loop(0, end, query_step, results)
    return in_layout(problem, operands, results)


def of_empty_rows(problem: Problem, operands: Operands) -> Results:
    """The results of rows that see nothing, with residuals as [*batch, T, N]."""
    sizes = Sizes.of(operands)

    def full(name: str) -> jax.Array:
        shape = (*sizes.batch, *map(sizes.length, SPECS[name].axes))
        filler = -jnp.inf if name in ("residual", "max_logit") else 0
        return jnp.full(shape, filler, result_dtype(name, operands.query.dtype))

    return Results(**{name: full(name) for name in problem.results})


def in_layout(problem: Problem, operands: Operands, results: Results) -> Results:
    def store(name: str, x: jax.Array) -> jax.Array:
        buffer = operands.residual_out if name == "residual" else None
        return residuals.store(problem, x, buffer, name) if SPECS[name].layout else x

    return map_present(store, results)


def _attend_rows(scorer: Scorer, operands: Operands, rows: Block) -> Results:
    """The online softmax: a block's results, head-major and wide."""
    sizes = scorer.sizes
    query = scorer.queries(rows) * scorer.query_scale

    def key_step(keys: Block, state: tuple[Any, ...]) -> tuple[Any, ...]:
        old_largest, total, excess, out, max_logit = state
        key, value = scorer.keys_and_values(keys)
        scores, _ = scorer.scores(query, key, rows, keys)
        max_logit = jnp.maximum(max_logit, lax.stop_gradient(scores).max(-1))
        largest = jnp.maximum(old_largest, max_logit)
        shift = _finite(largest)
        weights = jnp.exp(scores - shift[..., None])
        decay = jnp.exp(old_largest - shift)
        total = total * decay + weights.sum(-1)
        if excess is not None:
            rounded = narrowed(weights, jnp.bfloat16)
            weights, excess = rounded, excess * decay + (rounded - weights).sum(-1)
        out = out * decay[..., None] + scorer.times(scorer.kept(weights, rows, keys), value)
        return largest, total, excess, out, max_logit

    shape = query.shape[:-1]
    sink = max_logit = jnp.full(shape, -jnp.inf, scorer.dtype)
    if operands.sinks is not None:
        sink = jnp.broadcast_to(operands.sinks[..., None].astype(scorer.dtype), shape)
        if (real := scorer.visibility.real_queries(rows)) is not None:
            sink = jnp.where(real[..., None, :], sink, -jnp.inf)
    largest = lax.stop_gradient(sink)
    total = jnp.where(sink == -jnp.inf, 0, jnp.exp(jnp.where(jnp.isinf(sink), 0, sink - largest)))
    out = jnp.zeros((*shape, sizes.value_dim), scorer.dtype)
    # What rounding adds to the sum of the weights. The output is divided by their sum as they were
    # multiplied, or a part that all values share would not cancel between dP and delta.
    excess = jnp.zeros_like(total) if scorer.rounds_weights else None
    if sizes.keys != 0:
        state: tuple[Any, ...] = (largest, total, excess, out, max_logit)
        largest, total, excess, out, max_logit = scorer.over_keys(rows, key_step, state)

    if (sees := scorer.visibility.sees_past_table(rows)) is not None:
        total = jnp.where(sees[..., None, :], jnp.nan, total)
    empty = total == 0
    total = jnp.where(empty, 1, total)
    logsumexp = largest + jnp.log(total)
    error = jnp.where(empty, 0, (largest - logsumexp) + jnp.log(total))
    divisor = total if excess is None else total + excess
    out = jnp.where(empty[..., None], 0, scorer.amplified(out) / divisor[..., None])
    return Results(out, logsumexp, lax.stop_gradient(error), max_logit=max_logit)


def backward(
    problem: Problem,
    on_accelerator: bool,
    operands: Operands,
    results: Results,
    cotangents: Results,
    key_positions: Any = None,
) -> Operands:
    scorer = Scorer(problem, on_accelerator, operands, key_positions)
    sizes = scorer.sizes
    row_shape = (*sizes.batch, sizes.queries, sizes.heads)
    logsumexp = residuals.load(problem, results.residual, row_shape)
    d_out, d_logsumexp, error = cotangents.out, None, None
    if cotangents.residual is not None:
        d_logsumexp = residuals.load(problem, cotangents.residual, row_shape)
    if results.residual_error is not None:
        error = residuals.load(problem, results.residual_error, row_shape, "residual_error")

    def query_step(rows: Block, sums: Operands) -> Operands:
        def per_row(x: jax.Array) -> jax.Array:
            return rows.take(x, -2).mT[..., None].astype(scorer.dtype)

        def per_channel(x: jax.Array) -> jax.Array:
            return rows.take(x, -3).swapaxes(-2, -3).astype(scorer.dtype)

        # Empty rows have no gradient, whatever their cotangents hold, and rows that the block
        # before this one covered must not count twice.
        live = per_row(logsumexp) != -jnp.inf
        if rows.first_new is not None:
            live &= lax.broadcast_to_rank(rows.positions[:, None] >= rows.first_new, live.ndim)
        d_rows = jnp.where(live, per_channel(d_out), 0)
        # The softmax's Jacobian takes this from the gradient of each of a row's probabilities.
        out = per_channel(results.out)
        if results.out_error is not None:
            out += per_channel(results.out_error)
        delta = (d_rows * out).sum(-1, keepdims=True)
        if d_logsumexp is not None:
            delta -= jnp.where(live, per_row(d_logsumexp), 0)
        shift = jnp.where(live, per_row(logsumexp), jnp.inf)

        def probabilities(scores: jax.Array) -> jax.Array:
            # XLA may round a huge score differently than it did in the forward pass.
            below = scores - shift
            below -= lax.stop_gradient(jnp.maximum(below, 0))
            return jnp.exp(below if error is None else below - per_row(error))

        query = scorer.queries(rows)
        scaled_query = query * scorer.query_scale

        def key_step(keys: Block, sums: Operands) -> Operands:
            key, value = scorer.keys_and_values(keys)
            scores, pull_back = scorer.scores(scaled_query, key, rows, keys)
            weights = probabilities(scores)
            d_weights = scorer.drop(scorer.times_transposed(d_rows, value), rows, keys)
            d_products, d_scores, d_captures = pull_back(weights * (d_weights - delta))
            if sums.float_captures is not None:
                sums = sums._replace(float_captures=sums.float_captures + d_captures)
            d_value = scorer.transposed_times(scorer.drop(weights, rows, keys), d_rows)
            d_key = scorer.transposed_times(d_products, scaled_query) * scorer.product_scale
            return sums._replace(
                query=sums.query + scorer.times(d_products, key),
                key=keys.add(sums.key, d_key, -3),
                value=keys.add(sums.value, d_value, -3),
                bias=None if sums.bias is None else _add_to_bias(sums.bias, d_scores, rows, keys),
            )

        # Inside the loop, `query` is the gradient of this block's scaled queries.
        inner = sums._replace(query=jnp.zeros_like(query))
        if sizes.keys != 0:
            inner = scorer.over_keys(rows, key_step, inner)
        d_query = (inner.query * scorer.scale).swapaxes(-2, -3).astype(sums.query.dtype)
        sums = inner._replace(query=rows.add(sums.query, d_query, -3))
        if operands.scale is not None:
            sums = sums._replace(scale=sums.scale + (inner.query * query).sum((-3, -2, -1)))
        if operands.sinks is not None:
            share = probabilities(operands.sinks[..., None, None].astype(scorer.dtype))
            sums = sums._replace(sinks=sums.sinks - (share * delta).sum((-2, -1)))
        return sums

    sums = zero_gradients(problem, operands, scorer.dtype)
    if 0 not in row_shape:
        sums = scorer.query_axis.loop(0, scorer.visibility.query_end(), query_step, sums)
    return map_present(lambda name, total: total.astype(getattr(operands, name).dtype), sums)


def zero_gradients(problem: Problem, operands: Operands, dtype: Any) -> Operands:
    def zeros(name: str) -> jax.Array:
        shape = result_types.gradient_shape(problem, operands, name)
        # Each row of dQ is finished in one step, so it needs no wide copy. Captures are wide.
        is_own = name in ("query", "float_captures")
        return jnp.zeros(shape, getattr(operands, name).dtype if is_own else dtype)

    return Operands(**{name: zeros(name) for name in problem.gradients(operands)})


def _add_to_bias(d_bias: jax.Array, d_scores: jax.Array, rows: Block, keys: Block) -> jax.Array:
    shared = tuple(axis for axis, size in enumerate(d_bias.shape) if size == 1)
    part = d_scores.sum(shared, keepdims=True)
    # Both axes are sliced at once, or every step would copy a whole strip of rows.
    corner = [0] * (d_bias.ndim - 2) + [rows.start, keys.start]
    corner = [jnp.asarray(0 if axis in shared else x, jnp.int32) for axis, x in enumerate(corner)]
    part += lax.dynamic_slice(d_bias, corner, part.shape)
    return lax.dynamic_update_slice(d_bias, part, corner)


def _finite(largest: jax.Array) -> jax.Array:
    """A shift that keeps `exp(-inf - shift)` at 0 in rows that have seen nothing yet."""
    return jnp.where(largest == -jnp.inf, 0, largest)
