"""A pass of a ragged call, as a loop over sequences and blocks of their rows."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_sdpa.core import ragged
from jax_sdpa.core.operands import SPECS, map_present
from jax_sdpa.core.passes import Outputs, Pass, map_arrays
from jax_sdpa.core.problem import Problem, Sizes
from jax_sdpa.xla import outputs

_ROWS = 32  # few, since most sequences of a step have one


def run(run_pass: Callable[[Problem, Pass], Outputs], problem: Problem, arrays: Pass) -> Any:
    """`run_pass` takes a call that is not ragged."""
    sizes, empty = Sizes.of(arrays.operands), outputs.empty(problem, arrays)
    if 0 in (sizes.queries, sizes.heads, *sizes.batch):
        return empty
    starts, counts = ragged.rows_of(arrays.operands)
    arrays = arrays._replace(operands=arrays.operands._replace(query_starts=None))
    size = min(_ROWS, sizes.queries)

    def sequence_step(b: jax.Array, whole: Outputs) -> Outputs:
        own = map_arrays(
            lambda _, x: x if len(x) == 1 else lax.dynamic_slice_in_dim(x, b, 1), arrays
        )

        def block_step(index: jax.Array, whole: Outputs) -> Outputs:
            first = starts[b] + index * size
            count = jnp.minimum(counts[b] - index * size, size)
            at = first + jnp.arange(size)
            found = run_pass(problem, _block(own, at, index * size, count))
            at = jnp.where(at < first + count, at, sizes.queries)

            def put(name: str, x: jax.Array) -> jax.Array:
                part = getattr(found, name)
                if not (axis := _row_axis(name)):
                    return x.at[b].add(part[0])
                return x.at[(*[slice(None)] * axis, at)].set(part, mode="drop")

            return map_present(put, whole)

        return lax.fori_loop(0, -(-counts[b] // size), block_step, whole)

    return lax.fori_loop(0, sizes.batch[0], sequence_step, empty)


def _row_axis(name: str) -> int:
    """Of an array with one batch axis. 0 stands for none."""
    return SPECS[name].axes.find("T") + 1


def _block(own: Pass, rows: jax.Array, before: jax.Array, count: jax.Array) -> Pass:
    """The arrays of `count` of a sequence's rows, which follow `before` others."""

    def adapt(name: str, x: jax.Array) -> jax.Array:
        if (axis := _row_axis(name)) and x.shape[axis] > 1:
            return x.take(rows, axis, mode="clip")
        return x + before if name in ("query_offset", "query_origin", "band") else x

    block = map_arrays(adapt, own)
    return block._replace(operands=block.operands._replace(query_lengths=jnp.int32(count)[None]))
