"""The forward pass of a ragged call, as a loop over sequences and blocks of their rows."""

import jax
import jax.numpy as jnp
from jax import lax

from jax_sdpa.core import ragged
from jax_sdpa.core.operands import Operands, Results, map_present
from jax_sdpa.core.problem import Problem, Sizes, result_dtype
from jax_sdpa.xla import selected

_ROWS = 32  # few, since most sequences of a step have one


def forward(problem: Problem, on_accelerator: bool, operands: Operands) -> Results:
    """The forward pass of any call."""
    if operands.query_starts is None:
        return selected.forward(problem, on_accelerator, operands)
    sizes, dtype = Sizes.of(operands), operands.query.dtype
    rows = (1, sizes.queries, sizes.heads)
    results = Results(
        jnp.zeros((*rows, sizes.value_dim), result_dtype("out", dtype)),
        jnp.full(rows, -jnp.inf, result_dtype("residual", dtype)),
    )
    if 0 in (*rows, *sizes.batch):
        return results
    starts, counts = ragged.rows_of(operands)
    size = min(_ROWS, sizes.queries)

    def sequence_step(b: jax.Array, results: Results) -> Results:
        own = map_present(
            lambda _, x: x if len(x) == 1 else lax.dynamic_slice_in_dim(x, b, 1),
            operands._replace(query_starts=None),
        )

        def block_step(index: jax.Array, results: Results) -> Results:
            first = starts[b] + index * size
            count = jnp.minimum(counts[b] - index * size, size)
            at = first + jnp.arange(size)
            found = selected.forward(problem, on_accelerator, _block(own, at, index * size, count))
            at = jnp.where(at < first + count, at, sizes.queries)
            return jax.tree.map(lambda x, y: x.at[:, at].set(y, mode="drop"), results, found)

        return lax.fori_loop(0, -(-counts[b] // size), block_step, results)

    return lax.fori_loop(0, sizes.batch[0], sequence_step, results)


def _block(own: Operands, rows: jax.Array, before: jax.Array, count: jax.Array) -> Operands:
    """The operands of `count` of a sequence's rows, which follow `before` others."""

    def adapt(name: str, x: jax.Array) -> jax.Array:
        if name in ("query", "query_scale", "selection") and x.shape[1] > 1:
            return x.take(rows, 1, mode="clip")
        return x + before if name in ("query_offset", "query_origin", "band") else x

    return map_present(adapt, own)._replace(query_lengths=jnp.int32(count)[None])
