"""Ragged calls: all sequences' queries lie end to end, and `query_starts` says whose is which.

The sequences are the last batch axis. The queries and the results have size 1 on it.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_sdpa.core.operands import Operands
from jax_sdpa.core.passes import Outputs, Pass
from jax_sdpa.core.problem import Problem, Sizes


def rows_of(operands: Operands) -> tuple[jax.Array, jax.Array]:
    """Each sequence's first row and how many it has. common/work_list.cu clamps alike."""
    starts = jnp.clip(operands.query_starts, 0, operands.query.shape[-3])
    starts = lax.cummax(starts, starts.ndim - 1).squeeze(-2)
    return starts[..., :-1], starts[..., 1:] - starts[..., :-1]


def one_by_one(run: Callable[[Problem, Pass], Outputs], problem: Problem, arrays: Pass) -> Any:
    """Runs each of the calls that `vmap` has stacked, since back ends plan one at a time."""
    mapped = Sizes.of(arrays.operands).batch[: problem.mapped_axes]

    def one(flat: jax.Array) -> Outputs:
        def pick(x: jax.Array) -> jax.Array:
            for index in jnp.unravel_index(flat, mapped):
                x = x[0] if len(x) == 1 else x[index]
            return x

        return run(dataclasses.replace(problem, mapped_axes=0), jax.tree.map(pick, arrays))

    stacked = lax.map(one, jnp.arange(math.prod(mapped)))
    return jax.tree.map(lambda x: x.reshape(*mapped, *x.shape[1:]), stacked)
