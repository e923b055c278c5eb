"""A call's `score_mod` and `mask_mod`, on one block of scores. `keys` are positions [*b, keys]."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_sdpa import trace
from jax_sdpa.core import captures
from jax_sdpa.core.operands import Operands
from jax_sdpa.core.problem import Problem
from jax_sdpa.xla.blocks import Block


def modified(
    problem: Problem, operands: Operands, scores: jax.Array, rows: Block, keys: jax.Array, live: Any
) -> jax.Array:
    assert problem.score_mod
    own = captures.unpack(captures.places(problem)[0], operands)
    b, h, q, kv = _indices(operands, rows, keys)
    found = trace.evaluate(
        problem.score_mod, own, scores.astype(problem.score_mod.score_dtype), b, h, q, kv, live
    )
    return jnp.broadcast_to(found.astype(scores.dtype), scores.shape)


def unmasked(problem: Problem, operands: Operands, rows: Block, keys: jax.Array) -> jax.Array:
    """Bool, broadcasting to [*b, N, rows, keys]."""
    assert problem.mask_mod
    own = captures.unpack(captures.places(problem)[1], operands)
    return trace.evaluate(problem.mask_mod, own, None, *_indices(operands, rows, keys))


def _indices(operands: Operands, rows: Block, keys: jax.Array) -> list[jax.Array]:
    """b, h, q_idx and kv_idx, with the scores' rank."""
    rank = operands.query.ndim

    def spread(x: Any) -> jax.Array:
        x = jnp.zeros((), jnp.int32) if x is None else x
        return x.reshape(*x.shape, *[1] * (rank - x.ndim))

    # XLA:GPU (JAX 0.11.2) simplifies some quotients and remainders of an iota wrongly.
    row, key = lax.optimization_barrier((rows.positions, keys))
    return [
        spread(operands.batch_ids),
        spread(operands.head_ids),
        spread(operands.query_origin) + lax.broadcast_to_rank(row[:, None], rank),
        spread(operands.key_origin) + key[..., None, None, :],
    ]
