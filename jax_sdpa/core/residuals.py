"""Moves one number a row between [*b, T, N] and the caller's residual layout, in plain JAX."""

import functools

import jax
import numpy as np

from jax_sdpa.core.problem import Problem


def store(problem: Problem, rows: jax.Array, buffer: jax.Array | None) -> jax.Array:
    """`rows` in the problem's layout, written into `buffer` if there is one."""
    residual = rows.transpose(problem.residual_axes(rows.ndim - 2))
    if buffer is None:
        return residual
    update = functools.partial(
        jax.lax.dynamic_update_slice, start_indices=_corner(problem, rows.ndim)
    )
    if (sharding := jax.typeof(buffer).sharding).mesh.explicit_axes:
        # The window need not be sharded like the buffer.
        update = jax.sharding.auto_axes(update, out_sharding=sharding)
    return update(buffer, residual)


def load(problem: Problem, residual: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """The inverse of `store`: the rows, whose shape [*b, T, N] is given."""
    axes = problem.residual_axes(len(shape) - 2)
    corner = _corner(problem, len(shape))
    limits = [start + shape[axis] for start, axis in zip(corner, axes, strict=True)]
    return jax.lax.slice(residual, corner, limits).transpose(np.argsort(axes).tolist())


def _corner(problem: Problem, rank: int) -> tuple[int, ...]:
    start = problem.residual_start or ()
    return (0,) * (rank - len(start)) + start
